"""A file of the disk cache: some blocks of one part of one version of an object.

It holds a header, a CRC for each block, and the blocks, with holes for those that were never fetched. The header is
written once, and a block counts only if it matches its CRC. So no kill, power cut or second writer can make it wrong.
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
import time
from pathlib import Path

from isal.isal_zlib import crc32

from gpuslab.common.sizes import MiB
from gpuslab.sources.storage.files import read_at
from gpuslab.sources.storage.versions import FileVersion

BLOCK_BYTES = MiB  # larger ones make a peek fetch more

# A CRC of the rest, the part's size, random bytes, and the version as JSON. The random bytes tell an entry from an
# earlier one that had the same inode and time.
_HEADER = struct.Struct("<4sQ8s236s")
_CRC_BYTES = 4
_MOST_REMEMBERED = 1_000_000  # blocks whose CRC was checked, at about 100 bytes each


def blocks_of(start: int, stop: int) -> range:
    """The numbers of the blocks that these bytes lie in."""
    return range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))


def first_block_at(size: int) -> int:
    """The place of the first block in the file of a part of this size."""
    return _HEADER.size + _CRC_BYTES * len(blocks_of(0, size))


def _crc(data: bytes | memoryview, prefix: bytes = b"") -> bytes:
    return crc32(data, crc32(prefix)).to_bytes(_CRC_BYTES, "little")


def create_entry(path: str, version: FileVersion, size: int) -> None:
    """Put an entry without blocks in the place of any other."""
    rest = _HEADER.pack(b"", size, os.urandom(8), json.dumps(version).encode())[_CRC_BYTES:]
    Path(path).unlink(missing_ok=True)  # not truncated, since another process may be reading it
    Path(path).parent.mkdir(exist_ok=True)
    with open(path, "xb") as file:
        file.write(_crc(rest) + rest)
        file.truncate(first_block_at(size) + size)


class CacheEntry:
    """An open entry. Opening raises OSError if it is absent, has a damaged header, or is of another version.

    `checked` is the process's memory of the headers and blocks that were found sound. Any change of the file voids it.
    """

    def __init__(self, path: str, version: FileVersion, checked: set[int], flags: int = os.O_RDONLY) -> None:
        self.descriptor, self._checked = os.open(path, flags), checked
        try:
            self._status, self._header = os.fstat(self.descriptor), os.pread(self.descriptor, _HEADER.size, 0)
            self._stamp = hash((self._status.st_size, self._status.st_mtime_ns, self._header, version))
            if self._stamp not in checked:
                self._require_header_of(version)
                self._note_as_checked(self._stamp)
        except BaseException:
            self.close()
            raise
        self.size: int = _HEADER.unpack(self._header)[1]
        self.first_block_at = first_block_at(self.size)

    def _require_header_of(self, version: FileVersion) -> None:
        if len(self._header) < _HEADER.size or self._header[:_CRC_BYTES] != _crc(self._header[_CRC_BYTES:]):
            raise OSError("the entry's header is damaged")
        _, size, _, text = _HEADER.unpack(self._header)
        if self._status.st_size != first_block_at(size) + size:
            raise OSError("the entry has another size than its header says")
        if not FileVersion(*json.loads(text.rstrip(b"\0"))).confirms(version):
            raise OSError("the entry is of another version")

    def _note_as_checked(self, stamp: int) -> None:
        if len(self._checked) >= _MOST_REMEMBERED:
            self._checked.clear()
        self._checked.add(stamp)

    def holds(self, start: int, stop: int) -> bool:
        """Whether these bytes of the part are there, and undamaged."""
        for number in blocks_of(start, stop):
            if (stamp := self._stamp + 1 + number) not in self._checked:
                if not self._matches_its_crc(number):
                    return False
                self._note_as_checked(stamp)
        return stop <= self.size

    def _matches_its_crc(self, number: int) -> bool:
        stored = os.pread(self.descriptor, _CRC_BYTES, _HEADER.size + _CRC_BYTES * number)
        if not any(stored):  # a hole, which isn't worth reading
            return False
        block = os.pread(self.descriptor, BLOCK_BYTES, self.first_block_at + number * BLOCK_BYTES)
        return stored == self._crc_of(number, block)

    def _crc_of(self, number: int, block: bytes | memoryview) -> bytes:
        return _crc(block, self._header + b"%d" % number)

    def read_whole(self) -> bytes | None:
        if not self.holds(0, self.size):
            return None
        data = read_at(self.descriptor, self.first_block_at, self.size)
        return data if len(data) == self.size else None

    def read_into(self, buffer: memoryview, start: int) -> bool:
        """Fill `buffer` with the part's bytes from `start`, and give whether they are all there."""
        if not self.holds(start, start + len(buffer)):
            return False
        return os.preadv(self.descriptor, [buffer], self.first_block_at + start) == len(buffer)

    def write(self, start: int, data: memoryview) -> None:
        """Store whole blocks, which begin at this byte of the part."""
        for number in blocks_of(start, start + len(data)):
            block = data[number * BLOCK_BYTES - start :][:BLOCK_BYTES]
            os.pwrite(self.descriptor, block, self.first_block_at + number * BLOCK_BYTES)
            os.pwrite(self.descriptor, self._crc_of(number, block), _HEADER.size + _CRC_BYTES * number)
        os.utime(self.descriptor, ns=(time.time_ns(),) * 2)  # a file system's own clock lags behind this one

    def note_use(self, unless_used_since: float) -> None:
        """Set the access time, by which a sweep chooses."""
        if self._status.st_atime < unless_used_since:
            with contextlib.suppress(OSError):  # the cache may be read-only
                os.utime(self.descriptor, ns=(time.time_ns(), self._status.st_mtime_ns))

    def close(self) -> None:
        os.close(self.descriptor)
