"""Places in memory that one vectored read fills."""

from __future__ import annotations

import ctypes
import errno
import os
from typing import Sequence, Tuple

import numpy as np

from gpuslab.sources.storage import batched_reads

MOST_TARGETS = 1024  # of one vectored read: the system's IOV_MAX

# The start and stop of some targets, and the offset from which their bytes lie end to end in a file.
Run = Tuple[int, int, int]

# os.preadv wants a Python object for each target, which costs more than copying a row does.
_preadv = ctypes.CDLL(None, use_errno=True).preadv
_preadv.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64]
_preadv.restype = ctypes.c_ssize_t
# ctypes.memmove gives up the GIL, and getting it back takes longer than the copy of a row.
_memmove = ctypes.PYFUNCTYPE(*[ctypes.c_void_p] * 3, ctypes.c_size_t)(("memmove", ctypes.PyDLL(None)))


class Targets:
    """The caller keeps `size` bytes of room at each of the addresses."""

    def __init__(self, addresses: np.ndarray, size: int) -> None:
        self.size = size
        self._table = np.empty((len(addresses), 2), np.uintp)
        self._table[:, 0], self._table[:, 1] = addresses, size
        self._table_address, self._entry_bytes = self._table.ctypes.data, self._table.strides[0]

    def read_all(self, descriptor: int, runs: Sequence[Run]) -> None:
        """Fill the targets of these runs from a file."""
        if len(runs) >= batched_reads.FEWEST_READS:
            starts, stops, offsets = np.array(runs, np.int64).T
            tables, counts = self._table_address + starts * self._entry_bytes, stops - starts
            fit, nbytes = counts.max() <= MOST_TARGETS, int(counts.sum()) * self.size
            if fit and batched_reads.read_vectored(descriptor, offsets, tables, counts, nbytes):
                return
        for run in runs:
            self.read(descriptor, *run)

    def read(self, descriptor: int, start: int, stop: int, offset: int) -> None:
        """Fill these targets from a file."""
        for first in range(start, stop, MOST_TARGETS):
            entries, count = self._table_address + first * self._entry_bytes, min(stop - first, MOST_TARGETS)
            attempts, nbytes = 0, count * self.size
            while (done := _preadv(descriptor, entries, count, offset)) != nbytes:
                if done < 0 and (code := ctypes.get_errno()) != errno.EINTR:
                    raise OSError(code, os.strerror(code))
                attempts += 1
                if attempts == 3:  # a signal can cut a read short, but not every time
                    raise OSError(f"the file is truncated: it ends before byte {offset + nbytes:,}")
            offset += nbytes

    def copy(self, data: np.ndarray, start: int, stop: int) -> None:
        """Fill these targets from contiguous bytes."""
        assert data.nbytes == (stop - start) * self.size
        origin = data.ctypes.data
        for number, address in enumerate(self._table[start:stop, 0].tolist()):
            _memmove(address, origin + number * self.size, self.size)
