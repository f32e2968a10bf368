"""The column whose samples are the rows of a stored array. The other columns of a view are its subclasses."""

from __future__ import annotations

from typing import Callable, Iterable

import numpy as np

from gpuslab import pickles
from gpuslab.columns.column import Job, RowLocality, ShuffleBuffer, array_in
from gpuslab.columns.read_jobs import read_jobs, run_here
from gpuslab.common.cached import cached_property
from gpuslab.common.rows import Rows, pick, simplified
from gpuslab.sources.view import View


class DenseColumn:
    """Samples of one shape, which are the rows of a view. `kinds.column_of` gives the class that suits a view."""

    def __init__(self, view: View) -> None:
        self.view, self.shape, self.dtype = view, view.shape, view.dtype

    @cached_property
    def layout(self) -> RowLocality:
        view = self.view
        return RowLocality(view.row_bytes, view.band_rows, view.band_start(0) % view.band_rows, self.in_ram)

    @property
    def is_borrowed(self) -> bool:
        return self.view.is_borrowed

    @property
    def in_ram(self) -> bool:
        return self.view.in_ram

    def __reduce__(self) -> tuple[Callable[[View], DenseColumn], tuple[View]]:
        return pickles.column_of, (self.view,)

    def __str__(self) -> str:
        return str(self.view)

    def narrowest(self) -> DenseColumn:
        return type(self)(self.view.narrowest())

    def buffer_shape(self, n_rows: int, rows: Rows) -> tuple[int, ...]:
        return (n_rows, *self.shape[1:])

    def read_jobs(self, rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterable[Job]:
        if out.size == 0:
            return ()
        axes = self.view.axes
        return self._jobs(simplified(pick(axes[0], rows)), out.reshape(len(rows), *map(len, axes[1:])), keep_chunks)

    def _jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterable[Job]:
        """The jobs for rows as the source numbers them, and for an `out` that has the view's dropped axes too."""
        return read_jobs(self.view, stored_rows, out, keep_chunks)

    def read_now(self, rows: Rows, out: np.ndarray | None = None, keep_chunks: bool = True) -> np.ndarray:
        """These rows, read on this thread. It is for a job that needs another column's rows."""
        if out is None:
            out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        run_here(self.read_jobs(rows, out, keep_chunks))
        return out

    def shuffle_buffer(self, rows: np.ndarray, memory: np.ndarray, keep_chunks: bool) -> ShuffleBuffer:
        """A buffer for these ascending rows, in the bytes `memory`."""
        return _RowBuffer(self, rows, memory, keep_chunks)

    def served(self, values: np.ndarray, rows: Rows, time_major: bool) -> list[np.ndarray]:
        return [values]


class _RowBuffer:
    """A shuffle buffer that holds its rows as they are served."""

    def __init__(self, column: DenseColumn, rows: np.ndarray, memory: np.ndarray, keep_chunks: bool) -> None:
        self._column, self._rows, self._keep_chunks = column, rows, keep_chunks
        self._values = array_in(memory, (len(rows), *column.shape[1:]), column.dtype)

    def jobs(self) -> Iterable[Job]:
        return self._column.read_jobs(simplified(self._rows), self._values, self._keep_chunks)

    def gather(self, slots: np.ndarray, out: np.ndarray) -> None:
        if self._values.dtype == out.dtype:
            self._values.take(slots, axis=0, out=out, mode="clip")  # "raise" would go through a temporary
        else:
            out[...] = self._values[slots]
