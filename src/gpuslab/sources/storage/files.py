"""Files that several threads read at once, and that must stay as they were when opened."""

from __future__ import annotations

import io
import os
import weakref
from typing import IO, Any, Iterable, Sequence

import numpy as np

from gpuslab.common import cancellation
from gpuslab.common.sizes import KiB
from gpuslab.errors import MissingFileError, UnreadableError
from gpuslab.sources.storage.targets import Run, Targets
from gpuslab.sources.storage.versions import FileVersion, Versions, changed


class File:
    path: str  # fit for messages
    size: int
    is_remote = False
    versions: Versions | None = None  # for the files that this one refers to, too

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill `buffer`, or raise."""
        raise NotImplementedError

    def scatter(self, runs: Sequence[Run], targets: Targets) -> None:
        """Fill the targets of these runs, which ascend in the file, or raise."""
        for start, stop, offset in runs:
            cancellation.check()
            data = np.empty((stop - start) * targets.size, np.uint8)
            self.read_into(data.data, offset)
            targets.copy(data, start, stop)

    def prepare_scatter(self, start: int, stop: int, wanted_bytes: int) -> bool:
        """Gives whether `scatter` is the best way to read so many of the bytes from `start` to `stop`."""
        return False

    def require_unchanged(self) -> None:
        raise NotImplementedError

    def read(self, offset: int, count: int) -> bytes:
        """`count` bytes, or fewer where the file ends."""
        buffer = bytearray(max(0, min(count, self.size - offset)))
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def require_size(self, nbytes: int) -> None:
        if self.size < nbytes:
            raise UnreadableError(
                f"{self.path} is truncated: it should hold {nbytes:,} bytes and holds {self.size:,}. "
                "Copy or write it again."
            )

    def stream(self, start: int = 0) -> IO[bytes]:
        """A file object, for libraries that want one."""
        stream = io.BufferedReader(_Stream(self), 2**16 if self.is_remote else 2**12)
        stream.seek(start)
        return stream


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = memoryview(buffer).cast("B")[: max(0, self._file.size - self._position)]
        self._file.read_into(part, self._position)
        self._position += len(part)
        return len(part)


class OpenFile(File):
    """A local file. If `versions` has seen the path before, it must be the same file."""

    def __init__(self, path: str, versions: Versions | None = None) -> None:
        self.path = path
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise MissingFileError(f"{path} does not exist.") from None
        except OSError as error:
            raise UnreadableError(f"{path} can't be opened: {error.strerror}.") from error
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._versions = Versions(checksum_bytes=64 * KiB) if versions is None else versions
        self.versions = self._versions
        if path in self._versions.files:
            self.require_unchanged()
        else:
            self._versions.files[path] = FileVersion.with_checksum(self.descriptor, self._versions)
        self.size = self._versions.files[path].size

    def require_unchanged(self) -> None:
        version, status = self._versions.files[self.path], os.fstat(self.descriptor)
        if version.describes(status):
            return
        try:
            was_renamed, was_replaced = False, not os.path.samestat(status, os.stat(self.path))
        except OSError:
            was_renamed, was_replaced = True, False
        if was_replaced:
            raise changed(self.path, "replaced")
        self._versions.files[self.path] = version.confirmed(self.descriptor, self.path, was_renamed)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill `buffer`. Holds no lock and releases the GIL."""
        while len(buffer):
            count = os.preadv(self.descriptor, [buffer], offset)
            if count == 0:
                raise OSError(f"the file is truncated: it ends before byte {offset + len(buffer):,}")
            buffer, offset = buffer[count:], offset + count

    def prepare_scatter(self, start: int, stop: int, wanted_bytes: int) -> bool:
        return True

    def scatter(self, runs: Sequence[Run], targets: Targets) -> None:
        targets.read_all(self.descriptor, runs)

    def announce(self, first_offset: int, extents: Iterable[tuple[int, int]]) -> None:
        """Have the disk fetch all these (offset, length) at once, unless the first is in the page cache."""
        if not hasattr(os, "RWF_NOWAIT"):
            return
        try:
            os.preadv(self.descriptor, [bytearray(1)], first_offset, os.RWF_NOWAIT)
        except OSError:
            for offset, length in extents:
                os.posix_fadvise(self.descriptor, offset, length, os.POSIX_FADV_WILLNEED)

    def read(self, offset: int, count: int) -> bytes:
        return read_at(self.descriptor, offset, max(0, min(count, self.size - offset)))


def read_at(descriptor: int, offset: int, count: int) -> bytes:
    """`count` bytes of a file, or fewer where it ends. One call of the system gives 2 GiB at most."""
    data = os.pread(descriptor, count, offset)
    while len(data) < count and (more := os.pread(descriptor, count - len(data), offset + len(data))):
        data += more
    return data
