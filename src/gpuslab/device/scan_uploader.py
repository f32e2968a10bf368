"""Uploading the rows that a scan by slices is about to ask for."""

from __future__ import annotations

import collections
import contextlib
from typing import Any

from gpuslab.device.backend import Backend, Fence
from gpuslab.io.scan import Scan
from gpuslab.planning.slab_size import PIECE_BYTES
from gpuslab.sources.view import View


class ScanUploader:
    """Keeps consecutive pieces on the device. Unlike a feed's, they needn't match the slices, which may overlap."""

    def __init__(self, view: View, backend: Backend, start: int) -> None:
        self._backend, self._n_rows = backend, view.shape[0]
        # A piece would keep its whole band's buffer from being used again, and there may be room for one only.
        self._copies = view.band_rows * view.row_bytes > 4 * PIECE_BYTES
        self.scan = Scan(view, range(start, self._n_rows), None if self._copies else backend.pinner, self._copies)
        self._pieces: collections.deque[tuple[range, Any, Fence]] = collections.deque()
        self.frontier = start  # the first row that isn't uploaded

    def reaches(self, row: int) -> bool:
        """Whether going on leads to this row and those after it."""
        return (
            (self._pieces[0][0].start if self._pieces else self.frontier) <= row <= self.frontier == self.scan.position
        )

    def upload(self, stop: int, capacity: int) -> None:
        rows = range(self.frontier, min(stop, self._n_rows))
        if rows and self.reaches(rows.start):
            parts = [values.copy() if self._copies else values for (values,) in self.scan.read(len(rows))]
            self._pieces.append((rows, *self._backend.upload_new(parts, capacity)))
            self.frontier = rows.stop

    def upload_ahead(self, stop: int, capacity: int) -> None:
        with contextlib.suppress(Exception):  # the call that needs these rows will meet the error again
            self.upload(stop, capacity)

    def drop_before(self, row: int) -> None:
        while self._pieces and self._pieces[0][0].stop <= row:
            self._pieces.popleft()

    def pieces(self, start: int, stop: int) -> list[tuple[range, Any]]:
        """Those that hold some of these rows, ready for kernels."""
        found = [piece for piece in self._pieces if piece[0].start < stop and start < piece[0].stop]
        self._backend.wait(max((fence for _, _, fence in found), default=0))
        return [(rows, array) for rows, array, _ in found]

    def close(self) -> None:
        self.scan.close()
        self._pieces.clear()
