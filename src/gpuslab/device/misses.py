"""Uploading rows that nothing foresaw, while the call waits."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from gpuslab.columns.dense import DenseColumn
from gpuslab.common.rows import Rows, true_runs
from gpuslab.device.backend import Backend
from gpuslab.device.resident import ResidentRows
from gpuslab.io.buffer_pool import BufferPool
from gpuslab.io.reads import read_samples
from gpuslab.io.scan import scan_column
from gpuslab.planning.slab_size import PIECE_BYTES
from gpuslab.runtime import owned

_MISSES_BEFORE_WHOLE_BANDS = 8


class Misses:
    """Reads the rows that are asked for and no others, until misses on chunks prove frequent."""

    def __init__(self, column: DenseColumn, backend: Backend) -> None:
        view = column.view
        self._view, self._column, self._backend = view, column, backend
        self._piece_rows = max(1, PIECE_BYTES // max(1, view.row_bytes))
        self._count = 0
        array = view.in_memory if view.is_verbatim and not backend.pinner else None
        # The user's own array, where rows can be uploaded from it as they lie.
        self.at_hand = array if array is not None and array.flags.c_contiguous and array.flags.aligned else None

    def upload_run(self, destination: Any, start: int) -> None:
        for row, values in self._read_run(start, start + len(destination)):
            self._backend.wait(self._backend.upload(destination[row - start : row - start + len(values)], values))

    def upload_rows(self, rows: np.ndarray, capacity: int) -> Any:
        array = self._backend.empty((capacity, *self._view.shape[1:]), self._view.dtype)[: len(rows)]
        for part in (slice(at, at + self._piece_rows) for at in range(0, len(rows), self._piece_rows)):
            self._backend.wait(self._backend.upload(array[part], self._read(rows[part])))
        return array

    def fill_run(self, resident: ResidentRows, start: int, stop: int) -> None:
        view, present = self._view, resident.present
        if present.holds_run(start, stop):
            return
        if self._wants_whole_bands():
            start, stop = max(0, view.band_start(start)), view.band_start(stop - 1) + view.band_rows
        for first, last in true_runs(~present.flags(start, min(stop, present.n_rows))):
            for row, values in self._read_run(start + first, start + last):
                resident.write(row, values, from_host=True)

    def fill_rows(self, resident: ResidentRows, rows: np.ndarray) -> None:
        view, present = self._view, resident.present
        if present.is_full or len(absent := rows[~present.holds(rows)]) == 0:
            return
        if self._wants_whole_bands():
            bands = np.unique(view.band_start(absent))[:, None] + np.arange(view.band_rows)
            absent = np.append(absent, bands.clip(0, present.n_rows - 1))
        absent = np.unique(absent[~present.holds(absent)])
        for some in (absent[at : at + self._piece_rows] for at in range(0, len(absent), self._piece_rows)):
            resident.scatter(some, self.upload_rows(some, len(some)))

    def _wants_whole_bands(self) -> bool:
        """Whether to keep all that a chunk held, rather than decode it again for each row."""
        self._count += 1
        return self._count > _MISSES_BEFORE_WHOLE_BANDS and 1 < self._view.band_rows <= self._piece_rows

    def _read(self, rows: Rows) -> np.ndarray:
        out = owned(BufferPool).empty((len(rows), *self._view.shape[1:]), self._view.dtype, self._backend.pinner)
        return read_samples(self._column, rows, out)

    def _read_run(self, start: int, stop: int) -> Iterable[tuple[int, np.ndarray]]:
        if self.at_hand is not None:
            return [(start, self.at_hand[start:stop])]
        if stop - start <= self._piece_rows:
            return [(start, self._read(range(start, stop)))]
        return scan_column(self._column, start, stop)
