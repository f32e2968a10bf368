"""Regions of a stored array, and the choice between reading a gap and making a second read.

`Costs` says which gaps are worth reading. By them `StorageLayout.tiles` cuts a region into jobs, and `plan_reads` gives
the reads of one job.
"""

from __future__ import annotations

import itertools
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from gpuslab.common.rows import Rows, as_slice, as_vector, begins_read, runs_of
from gpuslab.common.sizes import KiB, MiB

TILE_BYTES = 4 * MiB
_INDEX_BYTES = 32  # of scratch memory for each entry of a vector

# The positions taken along the first axis alone, for whole rows, or along every axis. All are ascending ranges, but
# for at most one vector, which may have any order and repeats.
Region = Sequence[Rows]


class Costs(NamedTuple):
    gap_bytes: int  # a gap up to this size is cheaper to read than to skip
    skip_bytes: int  # what skipping a wider one counts for


IN_RAM = Costs(0, 0)
MAPPED = Costs(2 * KiB, 256)
ON_DISK = Costs(8 * KiB, KiB)
ON_A_SERVER = Costs(256 * KiB, TILE_BYTES)  # a tile for each request, so that all wait side by side
ROWS_ON_A_SERVER = Costs(32 * KiB, TILE_BYTES)  # a batch has many rows, and their gaps add up on one network link


class StorageLayout(NamedTuple):
    """How a source's values lie in storage, and what a gap between them costs."""

    strides: Sequence[int]
    item_bytes: int
    costs: Costs

    def tiles(self, selection: Region) -> Iterator[tuple[slice, ...]]:
        """The places, in an ascending selection, of tiles that take about `TILE_BYTES` to read."""
        order = sorted(range(len(selection)), key=lambda axis: -self.strides[axis])
        order = [axis for axis in order if self.strides[axis]]
        places = [slice(None)] * len(selection)
        span = cost = self.item_bytes
        while order:
            axis = order.pop()
            taken, stride = selection[axis], self.strides[axis]
            if isinstance(taken, range):
                each = max(1, int(self._added_cost(taken.step * stride - span, cost)))
                edges: Sequence[int] = range(0, len(taken), max(1, 1 + (TILE_BYTES - cost) // each))
                cost += (len(taken) - 1) * each
            else:
                added = np.maximum(self._added_cost(np.diff(taken) * stride - span, cost), _INDEX_BYTES)
                totals = np.append(0, added.cumsum())
                edges = np.flatnonzero(np.diff(totals // TILE_BYTES, prepend=-1)).tolist()
                cost += int(totals[-1])
            span += int(taken[-1] - taken[0]) * stride
            if len(edges) > 1:
                break
        for corner in itertools.product(*(range(len(selection[slower])) for slower in order)):
            for slower, at in zip(order, corner):
                places[slower] = slice(at, at + 1)
            for start, stop in zip(edges, [*edges[1:], len(taken)]):
                places[axis] = slice(start, stop)
                yield tuple(places)

    def _added_cost(self, gaps: int | np.ndarray, cost: int) -> np.ndarray:
        return cost + np.where(gaps <= self.costs.gap_bytes, np.maximum(gaps, 0), self.costs.skip_bytes)


class Reads(NamedTuple):
    """The ascending reads that cover some stretches."""

    starts: np.ndarray
    lengths: np.ndarray
    places: np.ndarray  # where each stretch begins, once the reads stand end to end


def plan_reads(starts: np.ndarray, stops: np.ndarray, largest_gap: int) -> Reads:
    """The reads for these stretches, which may have any order and overlap. Those that lie close share one."""
    order = np.argsort(starts, kind="stable")
    ordered, reached = starts[order], np.maximum.accumulate(stops[order])
    is_first = begins_read(ordered, reached, largest_gap)
    firsts = ordered[is_first]
    lengths = reached[np.append(is_first[1:], True)] - firsts
    shifts = np.cumsum(lengths) - lengths - firsts
    return Reads(firsts, lengths, starts + shifts[np.searchsorted(firsts, starts, "right") - 1])


def on_all_axes(region: Region, shape: Sequence[int]) -> list[Rows]:
    return [*region, *map(range, shape[len(region) :])]


def by_runs(region: Region, out: np.ndarray) -> Iterator[tuple[list[range], np.ndarray]]:
    """The region as boxes of consecutive rows, each with its part of `out`."""
    for axis, taken in enumerate(region):
        if not isinstance(taken, range) or (axis == 0 and taken.step != 1):
            for start, stop in runs_of(as_vector(taken)):
                run, place = range(taken[start], taken[stop - 1] + 1), (*[slice(None)] * axis, slice(start, stop))
                yield from by_runs([*region[:axis], run, *region[axis + 1 :]], out[place])
            return
    yield [taken for taken in region if isinstance(taken, range)], out


def as_rows(array: np.ndarray, region: Region, out: np.ndarray) -> tuple[np.ndarray, slice | np.ndarray, np.ndarray]:
    """The region as `array[rows]`, and `out` to match."""
    array = array[tuple(as_slice(taken) if isinstance(taken, range) else slice(None) for taken in region)]
    for axis, taken in enumerate(region):
        if not isinstance(taken, range):
            return array.swapaxes(0, axis), taken, out.swapaxes(0, axis)
    return array, slice(None), out


def copy_region(array: np.ndarray, region: Region, out: np.ndarray) -> int:
    """Fills `out` from an array in RAM, and gives the bytes that were copied."""
    array, rows, out = as_rows(array, region, out)
    if isinstance(rows, np.ndarray) and array.flags.c_contiguous and array.flags.aligned and out.flags.c_contiguous:
        np.take(array, rows, axis=0, out=out, mode="clip")  # "raise" would go through a buffer
    else:
        out[...] = array[rows]  # take would first copy the whole array
    return out.nbytes
