"""Uploading the rows that `x[perm[a:b]]` is about to ask for."""

from __future__ import annotations

import itertools
from typing import Callable, Optional

import numpy as np

from gpuslab.columns.dense import DenseColumn
from gpuslab.common.row_set import RowSet
from gpuslab.device.backend import Backend
from gpuslab.device.ledger import ledger
from gpuslab.device.uploader import Piece, Target, Uploader
from gpuslab.io.read_plan import plan_batches
from gpuslab.sampling.detectors import PermutationDetector
from gpuslab.sampling.request import Request

LongerVector = Callable[[], Optional[np.ndarray]]  # gives the vector that an index may be a slice of


def unknown() -> None:
    """A `LongerVector` where there is none."""


class PermutationUploader:
    """The longer vector is only a guess at what comes: a piece is served only if its rows are those asked for."""

    def __init__(self, column: DenseColumn, backend: Backend) -> None:
        self._column, self._view, self._backend, self._detector = column, column.view, backend, PermutationDetector()
        self._uploader: Uploader | None = None
        self._coming, self._size = np.empty(0, np.int64), 0

    def foreseen(self, rows: np.ndarray) -> Piece | None:
        uploader, size = self._uploader, self._size
        if uploader is None or uploader.is_abandoned or not np.array_equal(self._coming[:size], rows):
            return None
        self._coming, self._detector = self._coming[size:], PermutationDetector()
        piece = uploader.take(0, len(self._coming) > 0 and ledger().may_upload_ahead(size * self._view.row_bytes))
        if len(self._coming) == 0:
            self.close()
        return piece

    def observe(self, rows: np.ndarray, longer_vector: LongerVector, present: RowSet) -> None:
        """Note rows that weren't foreseen, once they have been served."""
        view, size = self._view, len(rows)
        # Until chunked rows are resident, filling them band by band beats reading them ahead one by one.
        is_worthwhile = present.n_rows < view.shape[0] if present.is_full else view.band_rows == 1
        coming = self._detector.observe(rows, longer_vector) if is_worthwhile else None
        if coming is not None and len(coming) and 0 <= coming.min() <= coming.max() < view.shape[0]:
            self.close()
            requests = (Request(coming[at : at + size], (0, size)) for at in range(0, len(coming), size))
            sizes = itertools.chain(itertools.repeat(size, len(coming) // size), [len(coming) % size])
            columns, targets = [self._column], [Target(self._backend, size)]
            plan = plan_batches(columns, size * view.row_bytes)
            self._uploader = Uploader(columns, targets, requests, plan, sizes, [present])
            self._coming, self._size = coming, size

    def close(self) -> None:
        if self._uploader:
            self._uploader.close()
        self._uploader = None
