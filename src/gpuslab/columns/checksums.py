"""Checksums of rows."""

from __future__ import annotations

import numpy as np
from isal.isal_zlib import crc32

_SHORT_ROW_BYTES = 1024  # up to here, one call for each row would cost more than the arithmetic
# Words of 32 bits times random factors of 64: whatever the change to a row, its sum stays with a chance of 2**-32.
_FACTORS = np.random.PCG64(0).random_raw(_SHORT_ROW_BYTES) | np.uint64(1)


def row_checksums(values: np.ndarray, n_rows: int) -> np.ndarray:
    """Of the bytes, so that NaN equals itself and -0.0 doesn't equal 0.0."""
    rows = np.ascontiguousarray(values).reshape(n_rows, -1).view(np.uint8)
    if rows.shape[1] > _SHORT_ROW_BYTES:
        return np.fromiter(map(crc32, rows), np.uint64)
    words = rows if rows.shape[1] % 4 else rows.view(np.uint32)
    return np.einsum("ij,j->i", words, _FACTORS[: words.shape[1]])
