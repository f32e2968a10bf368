"""Uploading the rows of known requests, one piece ahead of their use."""

from __future__ import annotations

import collections
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from gpuslab.columns.column import Column
from gpuslab.common.row_set import RowSet
from gpuslab.common.rows import as_vector
from gpuslab.device.backend import Backend, Fence
from gpuslab.io.prefetcher import Batch, Prefetcher
from gpuslab.io.read_plan import ReadPlan
from gpuslab.sampling.request import Request

_MOST_LISTED_ROWS = 2**21  # whose numbers are worked out ahead


class Piece(NamedTuple):
    """One or more batches that go to the device together."""

    rows: np.ndarray
    is_uploaded: np.ndarray  # for each row; the others are resident
    arrays: Sequence[Any]  # the uploaded rows of each array, on the device; none if there are no such rows
    fence: Fence


class Target(NamedTuple):
    """Where one of a batch's arrays goes."""

    backend: Backend
    capacity: int  # the greatest length that it has in a piece


class Uploader:
    """Owns a prefetcher, which it asks only for the rows that aren't resident.

    Args:
        piece_sizes: The rows of each piece, which together are those of the requests.
        resident: For each column, the rows that it has or will keep. None leaves the requests' batches as they are.
        finish: As for the prefetcher.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        targets: Sequence[Target],
        requests: Iterator[Request],
        plan: ReadPlan,
        piece_sizes: Iterator[int],
        resident: Sequence[RowSet] | None,
        finish: Callable[[Batch], None] | None = None,
    ) -> None:
        self._targets = targets
        self._cutter = _Cutter(requests, piece_sizes, resident)
        self._most_parts = max(4, min(256, _MOST_LISTED_ROWS // max(1, plan.window_rows)))
        pinner = next((target.backend.pinner for target in targets if target.backend.pinner), None)
        self._prefetcher = Prefetcher(columns, self._cutter.requests(), plan, finish, pinner)
        self._next: Piece | Exception | None = None

    @property
    def is_abandoned(self) -> bool:
        return self._prefetcher.is_abandoned

    def take(self, epoch: int, upload_next: bool) -> Piece:
        """The next piece, ready for kernels. With `upload_next`, the one after it crosses the bus while they run."""
        piece, self._next = self._next or self._upload(epoch), None
        if isinstance(piece, Exception):
            raise piece
        if upload_next:
            try:
                self._next = self._upload(epoch)
            except Exception as error:  # it belongs to the next piece
                self._next = error
        for target in self._targets:
            target.backend.wait(piece.fence)
        return piece

    def close(self) -> None:
        self._prefetcher.close()
        self._next = None

    def _upload(self, epoch: int) -> Piece:
        def go_on(latest: Request) -> bool:
            return latest.epoch <= epoch and len(self._cutter.listed) < self._most_parts

        rows, is_uploaded = self._cutter.next_piece()
        self._prefetcher.read_ahead(go_on)
        parts = list(self._prefetcher.read(np.count_nonzero(is_uploaded), go_on))
        sent = [
            target.backend.upload_new(each, sum(map(len, each)), target.capacity)
            for target, each in zip(self._targets, zip(*parts))
        ]
        return Piece(rows, is_uploaded, [array for array, _ in sent], max((fence for _, fence in sent), default=0))


class _Cutter:
    """Cuts requests into pieces for the uploader, and leaves the resident rows out of them for the prefetcher."""

    def __init__(self, requests: Iterator[Request], sizes: Iterator[int], resident: Sequence[RowSet] | None) -> None:
        self._requests, self._sizes = requests, sizes
        self._expected = None if resident is None else [rows.copy() for rows in resident]
        self._left = 0  # of the piece that the latest request ended in
        self._unread: collections.deque[Request] = collections.deque()
        # For each request, its parts: their rows, which of those are uploaded, and whether a piece ends there.
        self.listed: collections.deque[collections.deque[tuple[np.ndarray, np.ndarray, bool]]] = collections.deque()

    def requests(self) -> Iterator[Request]:
        while self._unread or self._cut_next():
            yield self._unread.popleft()

    def next_piece(self) -> tuple[np.ndarray, np.ndarray]:
        parts: list[tuple[np.ndarray, np.ndarray, bool]] = []
        while not (parts and parts[-1][2]):
            if not self.listed:
                self._cut_next()
            parts.append(self.listed[0].popleft())
            if not self.listed[0]:
                self.listed.popleft()
        rows, masks, _ = zip(*parts)
        return (rows[0], masks[0]) if len(parts) == 1 else (np.concatenate(rows), np.concatenate(masks))

    def _cut_next(self) -> bool:
        if (request := next(self._requests, None)) is None:
            return False
        rows = as_vector(request.rows)
        is_uploaded = np.full(len(rows), self._expected is None)
        for expected in self._expected or ():
            is_uploaded |= ~expected.holds(rows)
            if not expected.is_full:
                expected.add(rows)
        self.listed.append(collections.deque())
        start, edges = 0, [0]
        while start < len(rows):
            self._left = self._left or next(self._sizes)
            part = slice(start, min(start + self._left, len(rows)))
            start, self._left = part.stop, self._left - (part.stop - start)
            self.listed[-1].append((rows[part], is_uploaded[part], self._left == 0))
            if count := np.count_nonzero(is_uploaded[part]):
                edges.append(edges[-1] + count)
        self._unread.append(
            request if self._expected is None else request._replace(rows=rows[is_uploaded], edges=edges)
        )
        return True
