"""A set of row numbers, at one bit for each row."""

from __future__ import annotations

import numpy as np

_ROWS_LOOKED_AT = 2**18


class RowSet:
    """A set of row numbers below `n_rows`, which is empty at first."""

    def __init__(self, n_rows: int) -> None:
        self.n_rows = self._n_absent = n_rows
        self._bits = np.zeros(n_rows // 8 + 1, np.uint8)

    @property
    def is_full(self) -> bool:
        return self._n_absent == 0

    def holds_all_of(self, n_rows: int) -> bool:
        """Whether no row of an array of this length is missing."""
        return self.is_full and self.n_rows == n_rows

    def copy(self) -> RowSet:
        copy = RowSet(self.n_rows)
        copy._bits, copy._n_absent = self._bits.copy(), self._n_absent
        return copy

    def holds(self, rows: np.ndarray) -> np.ndarray:
        """For each of these rows, whether it is in the set."""
        if self.is_full:
            return rows < self.n_rows
        rows = np.minimum(rows, self.n_rows)  # whose bit is never set
        return (self._bits[rows >> 3] >> (rows & 7) & 1).astype(bool)

    def holds_run(self, start: int, stop: int) -> bool:
        return start >= stop or self.is_full or bool(self.flags(start, stop).all())

    def end_of_run(self, start: int, stop: int) -> int:
        """The first absent row from `start` on, or a present one where looking further would take long."""
        return start + int(np.append(self.flags(start, min(stop, start + _ROWS_LOOKED_AT)), False).argmin())

    def flags(self, start: int, stop: int) -> np.ndarray:
        bits = np.unpackbits(self._bits[start >> 3 : (stop >> 3) + 1], bitorder="little")
        return bits[start & 7 :][: stop - start].view(bool)

    def add(self, rows: np.ndarray) -> None:
        rows = np.unique(rows[(rows < self.n_rows) & ~self.holds(rows)])
        for bit in range(8):
            self._bits[rows[rows & 7 == bit] >> 3] |= 1 << bit
        self._n_absent -= len(rows)

    def add_run(self, start: int, stop: int) -> None:
        place = slice(start >> 3, (stop >> 3) + 1)
        bits = np.unpackbits(self._bits[place], bitorder="little")
        run = bits[start & 7 :][: stop - start]
        n_new, run[:] = len(run) - np.count_nonzero(run), 1
        self._bits[place] = np.packbits(bits, bitorder="little")
        self._n_absent -= n_new  # last, so that an interrupt can't make the set seem full
