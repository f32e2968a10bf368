"""A function's graph before any rewrite."""

from __future__ import annotations

from typing import Any, NamedTuple


class SourceGraph(NamedTuple):
    inputs: list[Any]
    outputs: list[Any]
    updates: dict[int, Any]  # by the place of the input
