"""Cutting appended rows into chunks, which the worker threads encode and write."""

from __future__ import annotations

import collections
import threading
from functools import partial
from typing import Callable

import numpy as np

from gpuslab.common import settings
from gpuslab.io.workers import Task
from gpuslab.tools.writing.sink import OutputLayout, Sink


class _Write:
    """A chunk's write. Whoever waits for it does it, if no worker has begun: all may be waiting to append."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._write: Callable[[], None] | None = write
        self._error: BaseException | None = None
        self._lock = threading.RLock()  # a signal handler may cancel it on the thread that writes
        Task([self._run], urgent=True)

    def _run(self) -> None:
        with self._lock:
            write, self._write = self._write, None
            try:
                if write:
                    write()
            except BaseException as error:
                self._error = error

    def wait(self) -> None:
        self._run()
        if self._error is not None:
            raise self._error

    def cancel(self) -> None:
        with self._lock:
            self._write = None


class Appender:
    """The rows of one array on their way to its sink. It is for one thread at a time."""

    def __init__(self, sink: Sink, layout: OutputLayout) -> None:
        self._sink, self._layout = sink, layout
        self._chunk, self._filled, self.n_rows = self._empty(), 0, 0
        self._writes: collections.deque[_Write] = collections.deque()
        self._room = settings.host_memory() // 16 // max(1, self._chunk.nbytes)  # in chunks that wait
        self._most_writes = min(2 * settings.threads(), self._room)

    def _empty(self) -> np.ndarray:
        return np.empty((self._layout.chunk_rows, *self._layout.row_shape), self._layout.dtype)

    def append(self, rows: np.ndarray) -> None:
        while len(rows):
            count = min(len(rows), len(self._chunk) - self._filled)
            self._chunk[self._filled : self._filled + count] = rows[:count]
            rows, self._filled, self.n_rows = rows[count:], self._filled + count, self.n_rows + count
            if self._filled == len(self._chunk):
                self._hand_over(self._most_writes)

    def take(self, rows: np.ndarray) -> None:
        """Append rows that nothing else will change. They aren't copied, and are written while the caller goes on."""
        size = len(self._chunk)
        self._most_writes = max(self._most_writes, min(len(rows) // size + 2, self._room))
        rows, start = np.ascontiguousarray(rows, self._layout.dtype), -self._filled % size
        self.append(rows[:start])
        while start + size <= len(rows):
            self.n_rows += size
            self._write(rows[start : start + size], self._most_writes)
            start += size
        self.append(rows[start:])

    def _hand_over(self, most_writes: int) -> None:
        self._write(self._chunk[: self._filled], most_writes)
        self._chunk, self._filled = self._empty(), 0

    def _write(self, last_rows: np.ndarray, most_writes: int) -> None:
        if last_rows.size:
            self._writes.append(_Write(partial(self._sink.write, self.n_rows - len(last_rows), last_rows)))
        while len(self._writes) > most_writes:
            self._writes[0].wait()
            self._writes.popleft()

    def flush(self) -> None:
        """Write all rows, after the last has been appended. Their memory is then free."""
        self._hand_over(0)

    def finish(self) -> None:
        self.flush()
        self._sink.finish(self.n_rows)

    def abandon(self) -> None:
        """Cancel the writes that wait, and return once no thread writes any more."""
        for write in self._writes:
            write.cancel()
