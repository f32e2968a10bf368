"""An estimate as the user sees it."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple, Sequence

import theano

from gpuslab.common.shown import TextReprMixin
from gpuslab.graph.estimate.walk import Block, Usage
from gpuslab.graph.traversal import nearest_line
from gpuslab.pickles import stable_name

_LISTED = 10
_BOOKKEEPING_BYTES = 1024  # the error flags of the context and of kernels


@stable_name
class Allocation(NamedTuple):
    nbytes: int
    shape: tuple[int, ...]
    dtype: str
    name: str  # the shared variable's, or the Op's
    line: str  # "file:number: source" of the user's code that made it, or of the nearest that Theano remembers


@stable_name
@dataclasses.dataclass(frozen=True, repr=False)
class Estimate(TextReprMixin):
    """The device memory of one call. A dataset's slab is not part of it; its batch is.

    Attributes:
        peak_bytes: The most that is held at one time.
        shared_bytes: The part of that which exists before the call: parameters, optimizer state and constants.
        largest_bytes: The largest single allocation.
        allocations: The largest of those held at the peak.
        float64: The first float64 arrays of a float32 program, in the order that they are made.
        unknown: Inputs and Ops whose shapes are guessed. Unless this is empty, `peak_bytes` may be too low.
    """

    peak_bytes: int
    shared_bytes: int
    largest_bytes: int
    allocations: tuple[Allocation, ...]
    float64: tuple[Allocation, ...]
    unknown: tuple[str, ...]


def report(shared: list[Block], usage: Usage, guessed: Sequence[str]) -> Estimate:
    at_peak = sorted([*shared, *usage.at_peak], key=lambda block: -block.nbytes)
    everything = [*shared, *usage.all_blocks]
    is_float32 = theano.config.floatX == "float32" or any(block.dtype == "float32" for block in shared)
    doubles = [b for b in everything if is_float32 and b.dtype == "float64" and b.nbytes > 8 and not b.is_scratch]
    return Estimate(
        peak_bytes=sum(block.nbytes for block in at_peak) + _BOOKKEEPING_BYTES,
        shared_bytes=sum(block.nbytes for block in shared),
        largest_bytes=max((block.nbytes for block in everything), default=0),
        allocations=tuple(map(_described, at_peak[:_LISTED])),
        float64=tuple(map(_described, doubles[:_LISTED])),
        unknown=tuple(dict.fromkeys(guessed)),
    )


def _described(block: Block) -> Allocation:
    variable = block.variable
    name = str(variable.owner.op) if variable.owner else variable.name or type(variable).__name__
    return Allocation(*block[:3], f"scratch of {name}" if block.is_scratch else name, nearest_line(variable))
