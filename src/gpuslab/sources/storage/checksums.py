"""Checking the CRC of a stored zip member that is read in pieces, in any order."""

from __future__ import annotations

import bisect
import threading

from isal import isal_zlib

from gpuslab.common.locks import LockPerProcess
from gpuslab.common.sizes import KiB, MiB
from gpuslab.sources.storage.files import File

_SMALLEST_PIECE = 32 * KiB  # smaller ones cost more to keep track of than to read again
_MOST_STRETCHES = 2**16


class Checksum:
    """The CRC check of a zip member that is read in pieces.

    Gives its verdict in the read that brings the bytes served to `due`, and in each read after it.

    So whatever reads the whole member gets the verdict, and a small read pays nothing. The CRCs of large pieces are
    noted on their way and joined. The verdict reads only what those leave out, which after a scan is nearly nothing.
    """

    def __init__(self, start: int, size: int, crc: int, due: int) -> None:
        self._start, self._stop, self._crc, self._due = start, start + size, crc, due
        self._stretches: list[tuple[int, int, int]] = []  # start, stop and CRC; in order and apart
        self._is_right: bool | None = None
        self._locks = LockPerProcess(threading.Lock)

    def note(self, offset: int, data: memoryview | bytes) -> None:
        """Notes the CRC of bytes that were read from this offset in the file."""
        if self._is_right is not None or len(data) < _SMALLEST_PIECE or len(self._stretches) >= _MOST_STRETCHES:
            return
        start, stop, crc = offset, offset + len(data), isal_zlib.crc32(data)
        with self._locks.own():
            stretches = self._stretches
            first = last = bisect.bisect(stretches, (start,))
            if (first and stretches[first - 1][1] > start) or (last < len(stretches) and stretches[last][0] < stop):
                return
            if first and stretches[first - 1][1] == start:
                first -= 1
                start, crc = stretches[first][0], isal_zlib.crc32_combine(stretches[first][2], crc, len(data))
            if last < len(stretches) and stretches[last][0] == stop:
                _, end, following = stretches[last]
                stop, crc, last = end, isal_zlib.crc32_combine(crc, following, end - stop), last + 1
            stretches[first:last] = [(start, stop, crc)]

    def count(self, file: File, nbytes: int) -> None:
        """Counts the bytes of a read that has ended, and raises if the member is known to be damaged."""
        if self._is_right is None:
            with self._locks.own():
                self._due -= nbytes
                if self._due <= 0 and self._is_right is None:
                    crc = self._crc_of_all(file)
                    file.require_unchanged()
                    self._is_right, self._stretches = crc == self._crc, []
        if self._is_right is False:
            raise OSError("the member's checksum doesn't match, so some of its values are damaged. Copy the file again")

    def _crc_of_all(self, file: File) -> int:
        crc, done = 0, self._start
        for start, stop, known in [*self._stretches, (self._stop, self._stop, 0)]:
            for at in range(done, start, 4 * MiB):
                crc = isal_zlib.crc32(file.read(at, min(4 * MiB, start - at)), crc)
            crc, done = isal_zlib.crc32_combine(crc, known, stop - start), stop
        return crc
