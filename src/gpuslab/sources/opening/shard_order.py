"""Whether arrays whose rows belong together have their numbered shards in the same order."""

from __future__ import annotations

import re
from typing import Iterable

from gpuslab.errors import ArgumentError
from gpuslab.sources.derived.joined import Joined
from gpuslab.sources.derived.prepared import OfOneView
from gpuslab.sources.names import in_natural_order, without_secrets
from gpuslab.sources.view import View


def _parts_of(view: View) -> list[View]:
    if isinstance(view.source, (Joined, OfOneView)):
        return [part for each in view.source.views for part in _parts_of(each)]
    return [view]


def require_same_shard_order(views: Iterable[View]) -> None:
    """Raises if arrays of as many rows in as many numbered files, which belong together, have other orders."""
    first: dict[tuple[int, int], tuple[list[str], list[int]]] = {}
    for view in views:
        paths = [without_secrets(path) for part in _parts_of(view) if part.location for path in part.location.paths]
        if len(paths) < 2 or len({re.sub(r"\d+", "0", path) for path in paths}) > 1:
            continue
        ranks = {path: rank for rank, path in enumerate(in_natural_order(paths))}
        order = [ranks[path] for path in paths]
        other_paths, other_order = first.setdefault((len(paths), view.source.shape[0]), (paths, order))
        for path, other, rank, other_rank in zip(paths, other_paths, order, other_order):
            if rank != other_rank:
                raise ArgumentError(
                    f"{path} would be read beside {other}, since the shards of the two arrays come in different "
                    "orders. Give both as patterns, which read 2 before 10, or both as lists in one order."
                )
