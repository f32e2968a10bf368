"""A function's graph before any rewrite."""

from __future__ import annotations

from typing import Any, NamedTuple


class SourceGraph(NamedTuple):
    inputs: list[Any]
    outputs: list[Any]
    updates: dict[int, Any]  # by the place of the input


class _LeftOutOfPickles(tuple):
    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[()]]:
        return tuple, ()


def attach_source(graph: Any, source: SourceGraph | None, in_pickles: bool) -> None:
    """Notes on a compiled graph what it was made from. A table beside the graphs would free their data later."""
    graph.gpuslab_source = (tuple if in_pickles else _LeftOutOfPickles)(source or ())


def attached_source(graph: Any) -> SourceGraph | None:
    parts = getattr(graph, "gpuslab_source", ())
    return SourceGraph(*parts) if parts else None
