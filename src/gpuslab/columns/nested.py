"""The columns whose rows lie in other views: shards, joined views and a reshaped view."""

from __future__ import annotations

import dataclasses
import math
from functools import partial, reduce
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
    groups,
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
        if view.is_uncast:
            return self.uncast_jobs(stored_rows, out, keep_chunks)

        def read_and_convert(part: slice) -> None:
            values = np.empty(out[part].shape, view.source.dtype)
            run_here(self.uncast_jobs(stored_rows[part], values, keep_chunks=True))
            out[part] = converted(view, values, stored_rows[part])

        return (partial(read_and_convert, part) for part in job_slices(len(out), view.row_bytes))

    def uncast_jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterable[Job]:
        """Jobs like those of `_jobs`, for an `out` of the source's dtype."""
        raise NotImplementedError


class JoinedColumn(NestedColumn):
    """Rows of several files, or of views that stand end to end. A job reads some bands of one of these parts."""

    def _jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterator[Job]:
        def read(open_part: Callable[[], View], rows: Rows, positions: Rows) -> None:
            with naming_failures(self.view, pick(stored_rows, positions)):
                part = open_part()
            fill_at(out, positions, partial(self.column_of(part).read_now, rows, keep_chunks=keep_chunks))

        for open_part, rows, positions, jobs in self._parts(stored_rows):
            for chosen in jobs:
                yield partial(read, open_part, pick(rows, chosen), simplified(pick(positions, chosen)))

    def _parts(self, stored_rows: Rows) -> Iterator[tuple[Callable[[], View], Rows, Rows, Iterator[Rows]]]:
        """For each part: a call that opens it, its own rows, their positions in `stored_rows`, and `by_bands`."""
        source = self.view.source
        if isinstance(source, Joined):
            for number, rows, positions in split_at_edges(stored_rows, source.edges):
                part = source.views[number]
                jobs = by_bands(part.source, pick(part.axes[0], rows), part.is_remote)
                yield partial(self._view_of_part, part), rows, positions, jobs
        else:
            for open_shard, rows, positions in cast(Composite, source).split_by_shard(stored_rows):
                jobs = by_bands(source, rows, self.view.is_remote)
                yield partial(self._view_of_shard, open_shard), rows, positions, jobs

    def _view_of_part(self, part: View) -> View:
        """A joined view, with this one's slices and casts after its own."""
        return reduce(View.astype, self.view.casts, part.sliced([slice(None), *map(as_slice, self.view.axes[1:])]))

    def _view_of_shard(self, open_shard: Callable[[], Source]) -> View:
        """All rows of a file, with this view's slices and casts."""
        shard = open_shard()
        return dataclasses.replace(self.view, source=shard, axes=(range(shard.shape[0]), *self.view.axes[1:]))


def by_bands(source: Source, rows: Rows, is_remote: bool) -> Iterator[Rows]:
    """The positions in `rows` for each job. A job has whole bands, of about `ROW_JOB_BYTES` together."""
    band = source.chunks[0] if source.chunks else 1
    per_job = max(1, ROW_JOB_BYTES // (band * math.prod(source.shape[1:]) * source.dtype.itemsize))
    if isinstance(rows, range) or is_remote:  # on a server, bands that lie apart are waited for side by side
        for _, some, _ in split_by_block(rows, band * per_job):
            yield range(len(rows))[some] if isinstance(some, slice) else some
    else:
        _, numbers = np.unique(rows // band, return_inverse=True)
        yield from (positions for _, positions in groups(numbers // per_job))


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
