"""Uploading the rows that a scan by slices is about to ask for."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Iterable

import numpy as np

from gpuslab.columns.dense import DenseColumn
from gpuslab.common.row_set import RowSet
from gpuslab.device.backend import Backend, Fence
from gpuslab.device.ledger import ledger
from gpuslab.io.scan import Scan
from gpuslab.planning.slab_size import PIECE_BYTES
from gpuslab.sampling.detectors import ScanDetector


class ScanUploader:
    """Keeps consecutive pieces on the device. Unlike a feed's they needn't match the batches, which may overlap."""

    def __init__(self, column: DenseColumn, backend: Backend) -> None:
        view = column.view
        self._column, self._view, self._backend, self.detector = column, view, backend, ScanDetector()
        # A piece would keep its whole band's buffer from being used again, and there may be room for one only.
        self._copies = view.band_rows * view.row_bytes > 4 * PIECE_BYTES
        self._scan: Scan | None = None
        self._pieces: collections.deque[tuple[range, Any, Fence]] = collections.deque()
        self._frontier = -1  # the first row that isn't uploaded

    def pieces(self, start: int, stop: int, absent: int, present: RowSet, most_rows: int) -> list[tuple[range, Any]]:
        """Note a slice. Gives pieces of up to `most_rows` that hold its rows from `absent` on, or none."""
        if not (scanned := self.detector.observe(start, stop)):
            return []
        size, horizon = stop - start, min(stop + 2 * scanned, self._view.shape[0])
        nbytes = size * self._view.row_bytes
        # Rows that are uploaded for nothing cost more than rows read for nothing, so pieces wait for more evidence.
        piece_rows = size * max(1, min(scanned - 2 * size, most_rows) // size)
        first = absent if absent < stop else present.n_rows
        if first < horizon and not self._reaches(first) and self._is_worth_moving(absent, stop, piece_rows, present):
            self.close()
            pinner = None if self._copies else self._backend.pinner
            self._scan = Scan(self._column, range(first, self._view.shape[0]), pinner, self._copies)
            self._frontier = first
        if self._scan is None:
            return []
        self._scan.horizon = horizon
        while self._pieces and self._pieces[0][0].stop <= start:
            self._pieces.popleft()
        # A batch that is partly resident takes a second array if it comes through a piece.
        is_needed = absent < stop and self._reaches(absent) and (absent == start or ledger().has_room_for(nbytes))
        if is_needed and self._frontier < stop:
            self._upload(max(stop, (start if self._frontier == absent else self._frontier) + piece_rows), most_rows)
        with contextlib.suppress(Exception):  # the call that needs these rows will meet the error again
            if stop <= self._frontier < stop + piece_rows and ledger().may_upload_ahead(nbytes):
                self._upload(self._frontier - (self._frontier - stop) % size + piece_rows, most_rows)
            elif stop <= self._frontier < horizon and not self._pieces:
                self._scan.read_ahead()
        needed = [piece for piece in self._pieces if is_needed and piece[0].start < stop and absent < piece[0].stop]
        self._backend.wait(needed[-1][2] if needed else 0)
        return [(rows, array) for rows, array, _ in needed]

    def drop_if_done(self, stop: int) -> bool:
        """Let go of the first piece if it ends here, and no slice of this scan overlaps another."""
        if is_done := self._pieces[0][0].stop == stop and self.detector.n_adjacent > 1:
            self._pieces.popleft()
        return is_done

    def close(self) -> None:
        if self._scan:
            self._scan.close()
        self._scan = None
        self._pieces.clear()

    def _reaches(self, row: int) -> bool:
        """Whether going on leads to this row. After an error, the scan is past the frontier."""
        oldest = self._pieces[0][0].start if self._pieces else self._frontier
        return self._scan is not None and oldest <= row <= self._frontier == self._scan.position

    def _is_worth_moving(self, absent: int, stop: int, piece_rows: int, present: RowSet) -> bool:
        if absent == stop:  # to where the resident rows end, if there is no gap before
            return present.is_full
        is_repeat = self._scan is not None and stop <= self._frontier < min(stop + 3 * piece_rows, self._view.shape[0])
        is_gap = absent < present.n_rows and present.holds_run(stop, min(2 * stop - absent, present.n_rows))
        return not (is_repeat or is_gap)

    def _upload(self, stop: int, capacity: int) -> None:
        n_rows = self._view.shape[0]
        rows = range(self._frontier, min(stop, n_rows))
        if not (self._scan and rows and self._reaches(rows.start)):
            return
        if self._backend.is_gpu or self._copies or len(rows) * self._view.row_bytes > PIECE_BYTES // 2:
            parts = (values.copy() if self._copies else values for (values,) in self._scan.read(len(rows)))
            self._add_piece(parts, len(rows), capacity)
        while self._frontier < rows.stop:  # on the CPU, a buffer of the prefetcher's is a piece as it is
            (values,) = next(self._scan.read(n_rows - self._frontier))
            self._add_piece([values], len(values), capacity)

    def _add_piece(self, parts: Iterable[np.ndarray], n_rows: int, capacity: int) -> None:
        rows = range(self._frontier, self._frontier + n_rows)
        self._pieces.append((rows, *self._backend.upload_new(parts, n_rows, capacity)))
        self._frontier = rows.stop
