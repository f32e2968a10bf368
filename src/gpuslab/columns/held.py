"""The rows of a shuffle's window in RAM, from which batches are gathered."""

from __future__ import annotations

from typing import Iterable

import numpy as np

from gpuslab.columns.casts import converted
from gpuslab.columns.column import Column, Job, ShuffleBuffer, array_in
from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.derived import reader_of
from gpuslab.common.rows import as_vector, pick, simplified
from gpuslab.sources.view import View


def hold(column: Column, rows: np.ndarray, memory: np.ndarray, keep_chunks: bool) -> ShuffleBuffer:
    """`rows` ascend, and `memory` is bytes."""
    if column.layout.sharing is None:
        return _AsRows(column, rows, memory, keep_chunks)
    if not isinstance(column, DenseColumn):  # a watch must see each row as it is served
        return _NotHeld(column, rows)
    return _InOwnForm(column.view, rows, memory)


class _AsRows:
    def __init__(self, column: Column, rows: np.ndarray, memory: np.ndarray, keep_chunks: bool) -> None:
        self._column, self._rows, self._keep_chunks = column, rows, keep_chunks
        self._values = array_in(memory, (len(rows), *column.shape[1:]), column.dtype)

    def jobs(self) -> Iterable[Job]:
        return self._column.read_jobs(simplified(self._rows), self._values, self._keep_chunks)

    def gather(self, slots: np.ndarray, out: np.ndarray) -> None:
        if self._values.dtype == out.dtype:
            self._values.take(slots, axis=0, out=out, mode="clip")  # "raise" would go through a temporary
        else:
            out[...] = self._values[slots]


class _NotHeld:
    def __init__(self, column: Column, rows: np.ndarray) -> None:
        self._column, self._rows = column, rows

    def jobs(self) -> Iterable[Job]:
        return ()

    def gather(self, slots: np.ndarray, out: np.ndarray) -> None:
        values = out if out.dtype == self._column.dtype else np.empty(out.shape, self._column.dtype)
        for job in self._column.read_jobs(self._rows[slots], values, keep_chunks=True):
            job()
        if values is not out:
            out[...] = values


class _InOwnForm:
    """What a derived source's reader holds, in the view's dtype and shape."""

    def __init__(self, view: View, rows: np.ndarray, memory: np.ndarray) -> None:
        self._view, self._stored_rows = view, as_vector(pick(view.axes[0], rows))
        reader = reader_of(view)
        self._held, self._converts = reader.hold(self._stored_rows, memory), reader.converts

    def jobs(self) -> Iterable[Job]:
        return self._held.jobs()

    def gather(self, slots: np.ndarray, out: np.ndarray) -> None:
        view = self._view
        out = out.reshape(len(slots), *map(len, view.axes[1:]))
        is_in_place = self._converts or view.casts == (view.source.dtype,) == (out.dtype,)
        values = out if is_in_place else np.empty(out.shape, view.source.dtype)
        self._held.gather(slots, values)
        if not is_in_place:
            out[...] = converted(view, values, self._stored_rows[slots])
