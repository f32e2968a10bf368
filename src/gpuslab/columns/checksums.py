"""Checksums of rows, and a table of those that were seen."""

from __future__ import annotations

import threading
from typing import Iterable

import numpy as np
from isal.isal_zlib import crc32

from gpuslab.common.rows import Rows, as_slice
from gpuslab.runtime import owned

_SHORT_ROW_BYTES = 1024  # up to here, one call for each row would cost more than the arithmetic
# Words of 32 bits times random factors of 64: whatever the change to a row, its sum stays with a chance of 2**-32.
_FACTORS = np.random.PCG64(0).random_raw(_SHORT_ROW_BYTES) | np.uint64(1)
_UNSEEN, _DIFFERING, _IS_CHECKSUM = map(np.uint64, range(3))  # the last is a bit that every checksum has


def row_checksums(values: np.ndarray, n_rows: int) -> np.ndarray:
    """Of the bytes, so that NaN equals itself and -0.0 doesn't equal 0.0."""
    rows = np.ascontiguousarray(values).reshape(n_rows, -1).view(np.uint8)
    if rows.shape[1] > _SHORT_ROW_BYTES:
        return checksums_of(rows)
    words = rows if rows.shape[1] % 4 else rows.view(np.uint32)
    return np.einsum("ij,j->i", words, _FACTORS[: words.shape[1]]) | _IS_CHECKSUM


def checksums_of(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.fromiter(map(crc32, arrays), np.uint64) << _IS_CHECKSUM | _IS_CHECKSUM


class _TableLock:
    def __init__(self) -> None:
        self.lock = threading.Lock()

    after_fork = __init__


class ChecksumTable:
    """For each block of rows, the checksum that it had whenever it was read, or a mark that those differed."""

    def __init__(self, n_blocks: int) -> None:
        self._table = np.zeros(n_blocks, np.uint64)  # takes memory only where it is written to
        self.has_differences = False

    def note(self, blocks: Rows, checksums: np.ndarray) -> bool:
        """Gives whether all these blocks have always had these checksums."""
        table, index = self._table, as_slice(blocks) if isinstance(blocks, range) else blocks
        with owned(_TableLock).lock:
            known = table[index]
            if known.tobytes() == checksums.tobytes():
                return True
            table[index] = np.where(known == _UNSEEN, checksums, known)
            differs = table[index] != checksums
            if not differs.any():
                return True
            self.has_differences = True
            table[np.asarray(blocks)[differs]] = _DIFFERING
            return False
