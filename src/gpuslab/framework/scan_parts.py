"""A scan, taken apart."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple


class ScanParts(NamedTuple):
    """A scan's inner graph and outer inputs, without the outputs that nothing uses."""

    inner_inputs: list[Any]  # in both lists of inputs, the non-sequences come last
    inner_outputs: list[Any]
    inputs: list[Any]
    places: dict[int, int]  # of the outputs that are kept
    op_for: Callable[[list[Any], list[Any]], Any]  # another inner graph, perhaps with other non-sequences
