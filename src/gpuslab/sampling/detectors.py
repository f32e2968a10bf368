"""Telling from a graph's calls which rows it will ask for next."""

from __future__ import annotations

from typing import Callable

import numpy as np


class ScanDetector:
    """Tells a scan by slices from random access."""

    def __init__(self) -> None:
        self._first_start = self._last_start = self._reached = -1
        self._advances = self._rows_scanned = 0
        self.n_adjacent = 0  # of the latest slices, those that began where the one before ended

    def observe(self, start: int, stop: int) -> int:
        """Note a slice. Gives the rows that the current scan has covered, or 0 where there is none.

        Slices may overlap or repeat. It takes three in a row, since two follow each other by chance once in every
        shuffled pass. A scan that goes back to its beginning is one at once.
        """
        self.n_adjacent = self.n_adjacent + 1 if start == self._reached else 0
        if start > self._reached or stop <= self._last_start:
            starts_over = start == self._first_start and self._advances > 2
            self._advances, self._rows_scanned = (2, 3 * (stop - start)) if starts_over else (0, 0)
            self._first_start, self._reached = start, stop
        elif stop > self._reached:
            self._advances += 1
            self._rows_scanned += stop - self._reached
            self._reached = stop
        self._last_start = start
        return self._rows_scanned if self._advances >= 2 else 0


class PermutationDetector:
    """Tells when index vectors are consecutive slices of a longer one, as in `x[perm[a:b]]`."""

    def __init__(self) -> None:
        self._previous = np.empty(0, np.int64)
        self._misses = 0

    def observe(self, rows: np.ndarray, longer_vector: Callable[[], np.ndarray | None]) -> np.ndarray | None:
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
