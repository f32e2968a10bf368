"""The columns of a subset, and of rows that are rearranged or computed."""

from __future__ import annotations

from functools import partial, reduce
from typing import Callable, Iterable, cast

import numpy as np

from gpuslab.columns.casts import converted
from gpuslab.columns.column import Job, RowLocality, ShuffleBuffer
from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.nested import NestedColumn, by_bands
from gpuslab.columns.read_jobs import fill_at
from gpuslab.common.cached import cached_property
from gpuslab.common.rows import Rows, as_slice, as_vector, pick, simplified
from gpuslab.sources.derived.bus import Tagged
from gpuslab.sources.derived.prepared import Computed, OfOneView, Rearranged, Subset, sliced_steps
from gpuslab.sources.derived.steps import applied
from gpuslab.sources.view import View


class PreparedColumn(NestedColumn):
    """Rows of which each is made of one row of the column `inner`. They lie together as those do."""

    @cached_property
    def _recipe(self) -> tuple[View, Callable[[np.ndarray, Rows], np.ndarray]]:
        """The view of `inner`, and a function from its values and their stored rows to this view's, uncast."""
        view, source = self.view, cast(OfOneView, self.view.source)
        within_rows = (slice(None), *map(as_slice, view.axes[1:]))
        if isinstance(source, Computed):
            inner, steps = sliced_steps(view)
            return inner, lambda values, rows: applied(steps, values)
        if isinstance(source, Subset):
            return source.views[0].sliced(within_rows), lambda values, rows: values
        inner = source.views[0].sliced([as_slice(view.axes[0])])
        if isinstance(source, Tagged):
            return inner, lambda values, rows: source.apply(values, as_vector(rows))[within_rows]
        return inner, lambda values, rows: cast(Rearranged, source).apply(values)[within_rows]

    @cached_property
    def inner(self) -> DenseColumn:
        return self.column_of(self._recipe[0])

    @cached_property
    def layout(self) -> RowLocality:
        return self.inner.layout._replace(row_bytes=self.view.row_bytes)

    def inner_rows(self, rows: Rows) -> Rows:
        source = self.view.source
        return pick(source.rows, pick(self.view.axes[0], rows)) if isinstance(source, Subset) else rows

    def read_jobs(self, rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterable[Job]:
        if out.size == 0:
            return ()
        inner, inner_rows = self.inner, simplified(self.inner_rows(rows))
        if isinstance(self.view.source, Subset):
            cast_inner = self.column_of(reduce(View.astype, self.view.casts, inner.view))
            return cast_inner.read_jobs(inner_rows, out.reshape(len(rows), *inner.shape[1:]), keep_chunks)

        def read(some: Rows, block: np.ndarray) -> None:
            self.finish(inner.read_now(some, keep_chunks=keep_chunks), some, block)

        jobs = by_bands(self.view.source, pick(self.view.axes[0], inner_rows), self.view.is_remote)
        return (partial(fill_at, out, simplified(at), partial(read, pick(inner_rows, at))) for at in jobs)

    def finish(self, values: np.ndarray, rows: Rows, out: np.ndarray) -> None:
        """Fill `out` with these rows, of which `values` are those of `inner`."""
        stored_rows = pick(self.view.axes[0], rows)
        out[...] = converted(self.view, self._recipe[1](values, stored_rows), stored_rows).reshape(out.shape)

    def shuffle_buffer(self, rows: np.ndarray, memory: np.ndarray, keep_chunks: bool) -> ShuffleBuffer:
        if self.layout.compact:
            return _InnerBuffer(self, rows, memory, keep_chunks)
        return super().shuffle_buffer(rows, memory, keep_chunks)


class _InnerBuffer:
    """A shuffle buffer that holds windows or sparse rows as compactly as their own does."""

    def __init__(self, column: PreparedColumn, rows: np.ndarray, memory: np.ndarray, keep_chunks: bool) -> None:
        held, self._slots = np.unique(as_vector(column.inner_rows(rows)), return_inverse=True)
        self._column, self._rows = column, rows
        self._buffer = column.inner.narrowest().shuffle_buffer(held, memory, keep_chunks)

    def jobs(self) -> Iterable[Job]:
        return self._buffer.jobs()

    def gather(self, slots: np.ndarray, out: np.ndarray) -> None:
        inner = self._column.inner
        self._buffer.gather(self._slots[slots], values := np.empty((len(slots), *inner.shape[1:]), inner.dtype))
        self._column.finish(values, self._rows[slots], out)
