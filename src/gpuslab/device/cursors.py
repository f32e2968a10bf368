"""The place that a graph's calls have reached in a stream of foreseen rows: of a scan, or of a permutation."""

from __future__ import annotations

import numpy as np

from gpuslab.device.backends.cpu import DeviceArray
from gpuslab.device.planner import Reading
from gpuslab.device.route import Route
from gpuslab.device.stream import DeviceStream
from gpuslab.io.read_plan import plan_batches
from gpuslab.sampling.detectors import growing_sizes, requests_of


class ScanCursor:
    """The consecutive pieces of a scan. Unlike a feed's they needn't match the batches, which may overlap."""

    def __init__(self, route: Route, rows: range, batch_rows: int) -> None:
        self.stream = DeviceStream([route], rows, growing_sizes(batch_rows, route.slots.capacity))
        self.first = self.frontier = rows.start  # the rows between are on the device
        self._stop = rows.stop
        self._pieces: list[tuple[range, DeviceArray]] = []

    def pieces_with(self, start: int, stop: int) -> list[tuple[range, DeviceArray]]:
        """The pieces that hold these rows, the first of which is from `first` to `frontier`. Earlier pieces go."""
        while self._pieces and self._pieces[0][0].stop <= start:
            del self._pieces[0]
        while self.frontier < stop:
            rows, ((array,),), _ = self.stream.take()
            assert type(rows) is range
            self._pieces += [(rows, array)]
            self.frontier = rows.stop
            if self.frontier == self._stop:
                self.stream.close()
        self.first = self._pieces[0][0].start
        return self._pieces


class PermutationCursor:
    """The batches of a longer vector. That is only a guess: a batch is served only if its rows are those asked for."""

    def __init__(self, route: Route, coming: np.ndarray, batch_rows: int) -> None:
        most_rows, reading = route.slots.capacity, None
        if route.column and route.needs_reading():
            reading = Reading([0], [route.column], plan_batches([route.column], most_rows * route.row_bytes))
        requests = requests_of(coming, growing_sizes(batch_rows, most_rows))
        self.stream = DeviceStream([route], requests, growing_sizes(batch_rows, most_rows), reading)
        self._coming, self._batch_rows, self._done = coming, batch_rows, 0
        self._piece: DeviceArray | None = None
        self._piece_start = self._piece_stop = 0

    def foresees(self, index: np.ndarray) -> bool:
        expected = self._coming[self._done : self._done + self._batch_rows]
        is_alike = index.shape == expected.shape and index.size > 0 and index.dtype.kind in "iu"
        return is_alike and index.astype(np.int64, copy=False).tobytes() == expected.tobytes()

    def take(self) -> DeviceArray:
        """The next batch. No other call gets its rows of the piece, so the caller may write to them."""
        if self._done == self._piece_stop:
            self._piece = None
            rows, ((self._piece,),), _ = self.stream.take()
            self._piece_start, self._piece_stop = self._done, self._done + len(rows)
        assert self._piece is not None
        start, self._done = self._done, min(self._done + self._batch_rows, self._piece_stop)
        batch = self._piece[start - self._piece_start : self._done - self._piece_start]
        if self._done == len(self._coming):
            self._piece = None
            self.stream.close()
        return batch
