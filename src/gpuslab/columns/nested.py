"""The columns whose rows lie in other views: shards, joined views and a reshaped view."""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from typing import Callable, Iterable, Iterator, cast

import numpy as np

from gpuslab.columns.casts import converted
from gpuslab.columns.column import Job
from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.read_jobs import ROW_JOB_BYTES, fill_at, job_slices, naming_failures, rows_in, run_here
from gpuslab.common.rows import (
    Rows,
    as_slice,
    as_vector,
    pick,
    runs_of,
    simplified,
    split_at_edges,
    split_by_block,
)
from gpuslab.sources.derived.folded import Folded
from gpuslab.sources.derived.joined import Joined
from gpuslab.sources.protocol import Source
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.composite import Composite


class NestedColumn(DenseColumn):
    """A column that is read from other views. Those may be of any kind, so it is given `kinds.column_of`."""

    def __init__(self, view: View, column_of: Callable[[View], DenseColumn]) -> None:
        super().__init__(view)
        self.column_of = column_of

    def narrowest(self) -> DenseColumn:
        return self.column_of(self.view.narrowest())

    def _jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterable[Job]:
        view = self.view
        if view.casts == (view.source.dtype,):
            return self.uncast_jobs(stored_rows, out, keep_chunks)

        def read_and_convert(part: slice) -> None:
            values = np.empty(out[part].shape, view.source.dtype)
            run_here(self.uncast_jobs(stored_rows[part], values, keep_chunks=True))
            out[part] = converted(view, values, stored_rows[part])

        return (partial(read_and_convert, part) for part in job_slices(len(out), view.row_bytes))

    def uncast_jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterable[Job]:
        """Jobs like those of `_jobs`, for an `out` of the source's dtype."""
        raise NotImplementedError


class ShardedColumn(NestedColumn):
    """Rows of several files. A job opens its own file, which is read through the view's slices and casts."""

    def _jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterator[Job]:
        view, source = self.view, cast(Composite, self.view.source)

        def read(open_shard: Callable[[], Source], rows: Rows, positions: Rows) -> None:
            with naming_failures(view, pick(stored_rows, positions)):
                shard = open_shard()
            there = dataclasses.replace(view, source=shard, axes=(range(shard.shape[0]), *view.axes[1:]))
            fill_at(out, positions, partial(self.column_of(there).read_now, rows, keep_chunks=keep_chunks))

        band = source.chunks[0] if source.chunks else 1
        step = band * max(1, ROW_JOB_BYTES // (band * math.prod(source.shape[1:]) * source.dtype.itemsize))
        for open_shard, rows, positions in source.split_by_shard(stored_rows):
            for _, some, _ in split_by_block(rows, step):
                chosen = range(len(rows))[some] if isinstance(some, slice) else some
                yield partial(read, open_shard, pick(rows, chosen), simplified(pick(positions, chosen)))


class JoinedColumn(NestedColumn):
    """Rows of open views that stand end to end. A run is read by each view's own jobs, which know its chunks."""

    def uncast_jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterator[Job]:
        def read(number: int, rows: Rows, positions: Rows) -> None:
            out[positions] = self._part(number).read_now(rows)

        for number, rows, positions in split_at_edges(stored_rows, cast(Joined, self.view.source).edges):
            if isinstance(positions, range):
                yield from self._part(number).read_jobs(rows, out[as_slice(positions)], keep_chunks)
            else:
                yield partial(read, number, rows, positions)

    def _part(self, number: int) -> DenseColumn:
        part = cast(Joined, self.view.source).views[number]
        if not self.view.has_whole_rows:
            part = part.sliced([slice(None), *map(as_slice, self.view.axes[1:])])
        return self.column_of(part)


class FoldedColumn(NestedColumn):
    """Rows along one of the axes of a reshaped view."""

    def uncast_jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterator[Job]:
        for part in job_slices(len(out), self.view.row_bytes):
            yield partial(self._read, as_vector(stored_rows[part]), out[part])

    def _read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fill `out`. A run of its rows is one stretch of the original for each position along the axes before."""
        source = cast(Folded, self.view.source)
        (inner,), shape, axis = source.views, source.folded_shape, source.axis
        n_stretches, size, width = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]), math.prod(inner.shape[1:])
        for start, stop in runs_of(rows):
            first, count = int(rows[start]), stop - start
            if shape == inner.shape:
                part = inner.sliced([*[slice(None)] * axis, slice(first, first + count)])
                block = self.column_of(part).read_now(range(part.shape[0]))
            else:
                begins, length = (np.arange(n_stretches) * shape[axis] + first) * size, count * size
                lows, highs = begins // width, (begins + length - 1) // width + 1
                edges = np.cumsum([0, *(highs - lows)])
                covered = self.column_of(inner).read_now(rows_in(lows, highs)).ravel()
                block = np.lib.stride_tricks.sliding_window_view(covered, length)[edges[:-1] * width + begins % width]
            out[start:stop] = np.moveaxis(block.reshape(*shape[:axis], count, *shape[axis + 1 :]), axis, 0)
