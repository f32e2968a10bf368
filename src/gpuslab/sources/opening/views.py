"""Views of what the user passed: of one array or file, of several end to end, or of what a pickle names."""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import Any, Sequence

import numpy as np

from gpuslab.common.rows import as_slice
from gpuslab.errors import ArrayKeyError, UnreadableError, WrongTypeError
from gpuslab.pickles import stable_name
from gpuslab.sources.absent import AbsentSource
from gpuslab.sources.derived.joined import Joined
from gpuslab.sources.names import FSSPEC_CACHE, without_secrets
from gpuslab.sources.opening.detect import open_source
from gpuslab.sources.options import Location, Options
from gpuslab.sources.protocol import details_of
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.annotations import class_names
from gpuslab.sources.wrappers.composite import Composite, Picked
from gpuslab.sources.wrappers.shard_check import ShardCheck


def view_of(data: object, options: Options) -> View:
    """The view of all of an array or a file, or of the rows of its split."""
    (source, _, rows), location = open_source(data, options)
    if source.dtype.names:
        raise WrongTypeError(f"{source.name} has the fields {', '.join(source.dtype.names)}. Choose one by field=.")
    if source.dtype.kind not in "biufc":
        raise WrongTypeError(
            f"{source.name} has dtype {source.dtype}, and gpuslab reads numbers and bools. "
            "Convert it to a numeric array. For rows of different lengths, see gpuslab.sequences."
        )
    if math.prod(filter(None, source.shape)) * source.dtype.itemsize > sys.maxsize:
        raise UnreadableError(f"{source.name} claims the shape {source.shape}, which is over 8 EiB. It is damaged.")
    if isinstance(rows, np.ndarray):
        source, rows = Picked(source, rows), None
    whole = View.whole(source, location)
    return whole if rows is None else whole.sliced([as_slice(rows)])


@stable_name
def _reopen(location: Location, shape: tuple[int, ...], dtype: np.dtype, *selection: Any) -> View:
    location = _without_fsspecs_caches(location)
    try:
        whole = view_of(*location)
    except (OSError, ArrayKeyError) as error:
        name = without_secrets(location.paths[0])
        return View(AbsentSource(name, shape, dtype, error), location, *selection)
    if (whole.source.shape, whole.source.dtype) != (shape, dtype):
        raise UnreadableError(
            f"{whole} had shape {shape} and dtype {dtype} when it was pickled. Load it anew, "
            "or move it away to open the pickle without its data."
        )
    return View(whole.source, whole.location, *selection)


def _without_fsspecs_caches(location: Location) -> Location:
    """The location less an fsspec cache, which old pickles may name. They then have their options by protocol."""
    paths = tuple(FSSPEC_CACHE.sub("", path) for path in location.paths)
    if paths == location.paths:
        return location
    by_protocol = location.options.storage_options or {}
    options = dataclasses.replace(location.options, storage_options=by_protocol.get(paths[0].partition("://")[0]))
    return Location(paths[0] if isinstance(location.path, str) else paths, options)


def joined_views(views: Sequence[View]) -> View:
    """The views end to end, checked as a list of paths is. Whole files that were opened alike become that list."""
    first = views[0]
    if len(views) == 1:
        return first
    if first.location and all(_is_a_whole_file(view, first) for view in views):
        paths = [path for view in views for path in view.location.paths]  # type: ignore[union-attr]
        shards = view_of(paths, first.location.options)
        return shards if first.casts == first.as_stored().casts else dataclasses.replace(shards, casts=first.casts)
    check = _check_of(first)
    for view in views[1:]:
        if (view.shape[1:], view.dtype) != (first.shape[1:], first.dtype):
            raise UnreadableError(
                f"{view} can't follow {first}. Arrays that are joined must agree in dtype and row shape."
            )
        check.require_same_labels(other := _check_of(view))
        check.require_same_packing(other)
        if _classes_of(view) != _classes_of(first):
            raise UnreadableError(
                f"{view} numbers its classes otherwise than {first}. Open the list of their paths, which maps their "
                "codes to the union of their names, and choose rows from that."
            )
    return View.whole(Joined(views))


def _is_a_whole_file(view: View, first: View) -> bool:
    """Whether the view is all of a file that was opened as the first was."""
    if view.location is None or first.location is None:
        return False
    if view.source.borrowed or view.location.options != first.location.options:
        return False
    is_cast_alike = view.casts == first.casts or all(each.casts == each.as_stored().casts for each in (view, first))
    is_all = view.axes == tuple(map(range, view.source.shape)) and not view.dropped
    return is_all and is_cast_alike and not (view.location.options.split or isinstance(view.source, Composite))


def _check_of(view: View) -> ShardCheck:
    axis = view.location.options.axis % len(view.source.shape) if view.location else 0
    return ShardCheck(view.source, axis, None if view.has_whole_rows and not view.dropped else view.axes)


def _classes_of(view: View) -> list[str] | None:
    return class_names(details_of(view.source), view.source.name)
