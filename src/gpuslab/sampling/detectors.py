"""The samplers of `load`, which tell from a graph's calls which rows it will ask for next."""

from __future__ import annotations

from typing import Callable, Iterator, Optional

import numpy as np

from gpuslab.sampling.request import Request

LongerVector = Callable[[], Optional[np.ndarray]]  # gives the vector that an index may be a slice of


def unknown() -> None:
    """A `LongerVector` where there is none."""


class ScanDetector:
    """Tells a scan by slices from random access.

    Attributes:
        latest: The start and stop of the latest slice. One that was served without a word to this is put there too.
    """

    def __init__(self) -> None:
        self.latest = [-1, -1]
        self._origin, self._advances = -1, 0

    def observe(self, start: int, stop: int) -> bool:
        """Note a slice. Gives whether it is part of a scan.

        Slices may overlap or repeat. It takes three in a row, since two follow each other by chance once in every
        shuffled pass. A scan that goes back to its beginning is one at once.
        """
        latest_start, latest_stop = self.latest
        if start > latest_stop or stop <= latest_start:
            starts_over = start == self._origin and self._advances > 2
            self._origin, self._advances = start, 2 if starts_over else 0
        elif stop > latest_stop:
            self._advances += 1
        self.latest[:] = start, stop
        return self._advances >= 2


class PermutationDetector:
    """Tells when index vectors are consecutive slices of a longer one, as in `x[perm[a:b]]`."""

    def __init__(self) -> None:
        self._previous = np.empty(0, np.int64)
        self._misses = 0

    def observe(self, rows: np.ndarray, longer_vector: LongerVector) -> np.ndarray | None:
        """Note a vector that wasn't foreseen. Gives what follows it and the one before in the longer vector."""
        seen, self._previous = np.append(self._previous, rows), rows.copy()
        self._misses += 1
        # A search takes a pass over the longer vector, so it is tried at the second miss, the fourth, the eighth...
        if self._misses < 2 or self._misses & (self._misses - 1) or (vector := longer_vector()) is None:
            return None
        starts = np.flatnonzero(vector[: max(0, len(vector) - len(seen))] == seen[0])
        for offset, row in enumerate(seen[:8]):
            starts = starts[vector[starts + offset] == row]
        if len(starts) and np.array_equal(vector[starts[0] : starts[0] + len(seen)], seen):
            return vector[starts[0] + len(seen) :].astype(np.int64)
        return None


def growing_sizes(batch_rows: int, most_rows: int) -> Iterator[int]:
    """The rows of each piece of an order that is a guess: whole batches, and half as many as have come true."""
    done = 0
    while True:
        size = batch_rows * max(1, min(done // 2, most_rows) // batch_rows)
        yield size
        done += size


def requests_of(rows: np.ndarray, sizes: Iterator[int]) -> Iterator[Request]:
    """A request for each piece of these rows."""
    start = 0
    while len(part := rows[start : start + next(sizes)]):
        yield Request(part, (0, len(part)))
        start += len(part)
