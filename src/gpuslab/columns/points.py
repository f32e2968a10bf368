"""Reading scattered points of a view, without all that lies between them."""

from __future__ import annotations

import math
from functools import partial
from typing import Callable, Iterable, Iterator, cast

import numpy as np

from gpuslab.columns.casts import converted
from gpuslab.columns.column import Job
from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.nested import NestedColumn
from gpuslab.columns.read_jobs import job_slices
from gpuslab.common import counters
from gpuslab.common.rows import Rows, as_slice, as_vector, groups, pick
from gpuslab.common.sizes import KiB, MiB, c_strides
from gpuslab.sources.derived.folded import Merged, stored_points
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.axes import is_rows_permuted

WIDEST_BOX = 64 * KiB  # of a stored row, between two points that are read together
BLOCK_BYTES = 4 * MiB


class MergedColumn(NestedColumn):
    """Rows that are the points of a view's first axes."""

    def uncast_jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterable[Job]:
        source = cast(Merged, self.view.source)
        n_axes = source.n_axes
        view = source.views[0].sliced([*[slice(None)] * n_axes, *map(as_slice, self.view.axes[1:])])
        points = np.stack(np.unravel_index(as_vector(stored_rows), view.shape[:n_axes]))
        if view.in_memory is not None:
            return (
                partial(_copy, view, points[:, part], out[part]) for part in job_slices(len(out), self.view.row_bytes)
            )
        n_stored = view.kept_axes[n_axes - 1] + 1
        if stored := stored_points(view, n_stored):
            along = dict(zip(view.kept_axes, points))
            positions = [pick(view.axes[k], along[k]) if k in along else view.axes[k][0] for k in range(n_stored)]
            rows = np.ravel_multi_index(positions, view.source.shape[:n_stored])
            return self.column_of(stored).read_jobs(rows, out, keep_chunks)
        return PointReader(view, list(range(n_axes)), points, out, self.column_of).jobs()


def _copy(view: View, points: np.ndarray, out: np.ndarray) -> None:
    values = cast(np.ndarray, view.in_memory)[tuple(points)]
    counters.count_read(values.nbytes)
    out[...] = converted(view, values, pick(view.axes[0], points[0]))


class PointReader:
    """The jobs that fill `out` with points of a view. Those that lie close together are read as one box.

    `points` has a line of positions for each of the axes `picked`. `out` has the points first, then the other axes.
    """

    def __init__(
        self,
        view: View,
        picked: list[int],
        points: np.ndarray,
        out: np.ndarray,
        column_of: Callable[[View], DenseColumn],
    ) -> None:
        self._column_of = column_of
        self._view, self._picked, self._points, self._out = view, picked, points, out
        source = view.source
        self._chunks = None if is_rows_permuted(source) else source.chunks
        stored_strides = c_strides(self._chunks or source.shape, source.dtype.itemsize)
        strides = [abs(view.axes[k].step) * stored_strides[k] for k in view.kept_axes]
        self._strides = np.array(strides)[picked]
        self._widest = WIDEST_BOX * (16 if view.is_remote or source.chunks else 1)

    def jobs(self) -> Iterator[Job]:
        waiting = self._by_chunk()
        while waiting:
            numbers = waiting.pop()
            some = self._points[:, numbers]
            low, high = some.min(1), some.max(1)
            widths = (high - low) * self._strides
            if widths.sum() > min(self._widest * (len(numbers) - 1), BLOCK_BYTES):
                widest = widths.argmax()
                is_low = some[widest] <= (low[widest] + high[widest]) // 2
                waiting += [numbers[~is_low], numbers[is_low]]
                continue
            for block in self._blocks(int(np.prod(high - low + 1)), len(numbers)):
                yield partial(self._read, numbers, low.tolist(), high.tolist(), block)

    def _by_chunk(self) -> list[np.ndarray]:
        """The points' numbers, in groups that no box may join: it would decode the chunks between them."""
        view, source = self._view, self._view.source
        if self._chunks is None:
            return [np.arange(self._points.shape[1])]
        keys = np.zeros(self._points.shape[1], np.int64)
        for axis, at in zip((view.kept_axes[k] for k in self._picked), self._points):
            keys = keys * source.shape[axis] + as_vector(pick(view.axes[axis], at)) // self._chunks[axis]
        return [numbers for _, numbers in groups(keys)][::-1]

    def _blocks(self, box_size: int, n_points: int) -> Iterator[tuple[slice, ...]]:
        """The parts of the sliced axes that one job each reads."""
        lengths, nbytes = self._out.shape[1:], max(box_size, n_points) * self._out.itemsize
        steps = [max(1, BLOCK_BYTES // (nbytes * math.prod(lengths[k + 1 :]))) for k in range(len(lengths))]
        for corner in np.ndindex(*(-(-length // step) for length, step in zip(lengths, steps))):
            yield tuple(slice(at * step, (at + 1) * step) for at, step in zip(corner, steps))

    def _read(self, numbers: np.ndarray, low: list[int], high: list[int], block: tuple[slice, ...]) -> None:
        index = list(block)
        for axis, first, last in zip(self._picked, low, high):
            index.insert(axis, slice(first, last + 1))
        box = self._view.sliced(index)
        values = self._column_of(box).read_now(range(box.shape[0]))
        within = self._points[:, numbers] - np.array(low)[:, None]
        values = np.moveaxis(values, self._picked, range(len(low)))
        place = (numbers, *block)
        self._out[place] = values[tuple(within)]
