"""Views end to end."""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

import numpy as np

from gpuslab.errors import UnreadableError
from gpuslab.pickles import stable_name
from gpuslab.sources.protocol import Details, details_of
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.annotations import class_names
from gpuslab.sources.wrappers.composite import Composite
from gpuslab.sources.wrappers.derived import Derived
from gpuslab.sources.wrappers.shard_check import ShardCheck


@stable_name
class Joined(Derived):
    """Stands for `concatenate(views)`."""

    def __init__(self, views: Sequence[View]) -> None:
        self.edges = np.cumsum([0, *(view.shape[0] for view in views)])
        first = views[0]
        super().__init__(first.source.name, (int(self.edges[-1]), *first.shape[1:]), first.dtype, views)

    def __reduce__(self) -> tuple[Any, ...]:
        return Joined, (self.views,)

    def details(self) -> Details:
        return Details(attributes=details_of(self.views[0].source).attributes)


def joined_views(views: Sequence[View]) -> View:
    """As a list of paths is joined. Whole files that were opened alike are opened again as that list."""
    first = views[0]
    if len(views) == 1:
        return first
    if first.location and all(_is_a_whole_file(view, first) for view in views):
        paths = [path for view in views for path in view.location.paths]  # type: ignore[union-attr]
        shards = View.of(paths, first.location.options)
        return shards if first.casts == first.as_stored().casts else dataclasses.replace(shards, casts=first.casts)
    agreement = _agreement_of(first)
    for view in views[1:]:
        if (view.shape[1:], view.dtype) != (first.shape[1:], first.dtype):
            raise UnreadableError(
                f"{view} can't follow {first}. Arrays that are joined must agree in dtype and row shape."
            )
        agreement.require_same_labels(other := _agreement_of(view))
        agreement.require_same_packing(other)
        if _classes_of(view) != _classes_of(first):
            raise UnreadableError(
                f"{view} numbers its classes otherwise than {first}. Open the list of their paths, which maps their "
                "codes to the union of their names, and choose rows from that."
            )
    return View.whole(Joined(views))


def _is_a_whole_file(view: View, first: View) -> bool:
    if (
        not (view.location and first.location)
        or view.source.borrowed
        or view.location.options != first.location.options
    ):
        return False
    is_cast_alike = view.casts == first.casts or all(each.casts == each.as_stored().casts for each in (view, first))
    is_all = view.axes == tuple(map(range, view.source.shape)) and not view.dropped
    return is_all and is_cast_alike and not (view.location.options.split or isinstance(view.source, Composite))


def _agreement_of(view: View) -> ShardCheck:
    axis = view.location.options.axis if view.location else 0
    return ShardCheck(view.source, axis, None if view.has_whole_rows and not view.dropped else view.axes)


def _classes_of(view: View) -> list[str] | None:
    return class_names(details_of(view.source), view.source.name)
