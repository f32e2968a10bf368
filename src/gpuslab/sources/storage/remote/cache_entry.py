"""One file of the disk cache: some bytes of one version of an object, of which any blocks may be absent.

It holds a CRC of the next line, a line of JSON with the version and the size, a CRC for each block, and the bytes.
A block counts only if it matches its CRC, so no kill, power cut or second writer can make it wrong.
"""

from __future__ import annotations

import contextlib
import json
import os
import time

from isal.isal_zlib import crc32

from gpuslab.common.sizes import KiB
from gpuslab.sources.storage.remote.object_version import ObjectVersion
from gpuslab.sources.storage.targets import Targets

BLOCK_BYTES = 256 * KiB
_CRC_BYTES = 4
_UNWRITTEN = bytes(_CRC_BYTES)


def blocks_of(start: int, stop: int) -> range:
    """The numbers of those that these bytes lie in."""
    return range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))


def header_of(version: ObjectVersion, size: int) -> tuple[bytes, int]:
    """With the size of the whole file."""
    line = json.dumps([size, *version], default=str).encode() + b"\n"
    return _checksum(line) + line, _CRC_BYTES + len(line) + _CRC_BYTES * len(blocks_of(0, size)) + size


class EntryState:
    """What is known of an entry, for as long as only this process writes to it."""

    __slots__ = ("checksums_offset", "data_offset", "is_sound", "size", "stamp", "version", "writers")

    def __init__(self, descriptor: int, status: os.stat_result) -> None:
        head = os.pread(descriptor, KiB, 0)
        line = head[_CRC_BYTES : head.index(b"\n", _CRC_BYTES) + 1]
        if head[:_CRC_BYTES] != _checksum(line):
            raise ValueError("the header is damaged")
        self.size, *version = json.loads(line)
        self.version, self.is_sound = ObjectVersion(*version), bytearray(len(blocks_of(0, self.size)))
        self.checksums_offset = _CRC_BYTES + len(line)
        self.data_offset = self.checksums_offset + _CRC_BYTES * len(self.is_sound)
        if status.st_size != self.data_offset + self.size:
            raise ValueError("the entry is truncated")
        self.stamp = status.st_ino, status.st_size, status.st_mtime_ns
        self.writers: set[CacheEntry] = set()

    def describes(self, status: os.stat_result) -> bool:
        is_same_file = self.stamp[:2] == (status.st_ino, status.st_size)
        return is_same_file and (bool(self.writers) or self.stamp[2] == status.st_mtime_ns)


class CacheEntry:
    """An open entry. Its modification time says when it was last used, and is renewed if it lies before `stale`."""

    def __init__(self, descriptor: int, known: EntryState | None, stale: float) -> None:
        status, self._descriptor = os.fstat(descriptor), descriptor
        self.state = known if known and known.describes(status) else EntryState(descriptor, status)
        if status.st_mtime < stale:
            with contextlib.suppress(OSError):
                self._mark_as_used()

    def is_for(self, version: ObjectVersion, size: int) -> bool:
        return self.state.size == size and self.state.version.confirms(version)

    def absent_blocks(self, start: int, stop: int) -> list[int]:
        blocks, is_sound = blocks_of(start, stop), self.state.is_sound
        if is_sound.find(0, blocks.start, blocks.stop) < 0:
            return []
        for number in blocks:
            if not is_sound[number] and self._matches_its_checksum(number):
                is_sound[number] = True
        return [number for number in blocks if not is_sound[number]]

    def read_into(self, buffer: memoryview, start: int) -> bool:
        """Gives whether that worked. Only the blocks that weren't absent before it count."""
        try:
            return os.preadv(self._descriptor, [buffer], self.state.data_offset + start) == len(buffer)
        except OSError:
            return False

    def scatter(self, targets: Targets, start: int, stop: int, offset: int) -> bool:
        """Gives whether all their bytes were there."""
        end = offset + (stop - start) * targets.size
        if end > self.state.size or self.absent_blocks(offset, end):
            return False
        try:
            targets.read(self._descriptor, start, stop, self.state.data_offset + offset)
        except OSError:
            return False
        return True

    def read_whole(self) -> bytes | None:
        size = self.state.size
        data = None if self.absent_blocks(0, size) else self._read(self.state.data_offset, size)
        return data if data is not None and len(data) == size else None

    def write(self, start: int, data: bytes | memoryview) -> None:
        """Whole blocks, of which the entry's last may be short."""
        state, data, first = self.state, memoryview(data), start // BLOCK_BYTES
        checksums = [_checksum(data[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES)]
        state.writers.add(self)
        try:
            self._write(state.data_offset + start, data)
            self._write(state.checksums_offset + _CRC_BYTES * first, memoryview(b"".join(checksums)))
            self._mark_as_used()
        finally:
            state.writers.discard(self)
        state.is_sound[first : first + len(checksums)] = b"\1" * len(checksums)

    def _matches_its_checksum(self, number: int) -> bool:
        checksum = self._read(self.state.checksums_offset + _CRC_BYTES * number, _CRC_BYTES)
        offset = self.state.data_offset + number * BLOCK_BYTES
        return checksum != _UNWRITTEN and checksum == _checksum(self._read(offset, BLOCK_BYTES))

    def _read(self, offset: int, count: int) -> bytes:
        try:
            return os.pread(self._descriptor, count, offset)
        except OSError:
            return b""

    def _write(self, offset: int, data: memoryview) -> None:
        while data:
            count = os.pwrite(self._descriptor, data, offset)
            offset, data = offset + count, data[count:]

    def _mark_as_used(self) -> None:
        self.state.stamp = (*self.state.stamp[:2], mark_as_used(self._descriptor))


def mark_as_used(file: int | os.PathLike[str]) -> int:
    now = time.time_ns()  # by this clock, since a file system's own lags behind it
    os.utime(file, ns=(now, now))
    return now


def _checksum(data: bytes | memoryview) -> bytes:
    return crc32(data).to_bytes(_CRC_BYTES, "little")
