"""A folder of bytes that were fetched from servers, which several processes may share.

An entry is a file with one part of one version of an object: a Zarr chunk, or a block of any other file. It holds a
CRC of the rest, the version, and the bytes. It is written once and counts only if it matches its CRC, so no kill, power
cut or second writer can make it wrong. Its access time says when it was last used.

diskcache would replace only the lock and the count. It has no checksums, evicts by age, unpickles what its database
tells it to, and keeps that in SQLite's WAL mode, which doesn't work on a network's file system.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import threading
import time
from pathlib import Path
from typing import BinaryIO, Callable, Dict, Iterator, Tuple, TypeVar

from isal.isal_zlib import crc32

from gpuslab.common import cancellation, settings
from gpuslab.common.locks import file_lock
from gpuslab.common.sizes import KiB
from gpuslab.errors import warn_once
from gpuslab.runtime import owned
from gpuslab.sources.storage.versions import FileVersion

_FOLDER = "gpuslab-cache-1"  # nothing outside this folder is ever deleted
_CRC_BYTES, HEADER_BYTES = 4, 256
_PAGE = 4 * KiB
_IN_USE_SECONDS = 3600
_SECONDS_BETWEEN_SWEEPS = 60  # while they free nothing
_SECONDS_FOR_THE_LOCK = 30
_SECONDS_AFTER_A_FAILURE = 300  # without another attempt to write
_MOST_REMEMBERED = 1_000_000  # entries whose CRC was checked, at about 100 bytes each

Result = TypeVar("Result")


class _Caches(Dict[Tuple[str, int], "DiskCache"]):
    def after_fork(self) -> None:
        for cache in self.values():
            cache.lock = threading.Lock()


def disk_cache() -> DiskCache | None:
    if (folder := settings.cache()) is None:
        return None
    caches, key = owned(_Caches), (folder, settings.cache_size())
    return caches.get(key) or caches.setdefault(key, DiskCache(Path(folder) / _FOLDER, key[1]))


class DiskCache:
    """The entries in one folder. Once full it keeps those in use, since eviction by age never hits in epochs."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._began, self._next_sweep, self._next_write = time.time(), 0.0, 0.0
        self._sound: set[int] = set()  # a `_stamp` for each entry that needs no further check
        self._admitted: dict[str, int] = {}  # the sizes of files, by URL
        self.lock = threading.Lock()

    def has(self, url: str, part: object) -> bool:
        """Whether there is an entry, of whatever version."""
        return os.path.exists(self._path(url, part))

    def open(self, url: str, part: object, version: FileVersion) -> tuple[int, int]:
        """A descriptor of this version's entry, and the count of its bytes, which begin at `HEADER_BYTES`.

        Raises OSError if the entry is absent or damaged.
        """
        path = self._path(url, part)
        descriptor = os.open(path, os.O_RDONLY)
        try:
            status, header = os.fstat(descriptor), os.pread(descriptor, HEADER_BYTES, 0)
            if (stamp := _stamp(path, status, header, version)) not in self._sound:
                if not _holds(os.pread(descriptor, status.st_size, 0), version):
                    raise OSError("the entry is damaged, or of another version")
                self._note_as_sound(stamp)
            if status.st_atime < max(self._began, time.time() - _IN_USE_SECONDS / 6):
                with contextlib.suppress(OSError):  # the cache may be read-only
                    os.utime(descriptor, ns=(time.time_ns(), status.st_mtime_ns))
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor, status.st_size - HEADER_BYTES

    def read_whole(self, url: str, part: object, version: FileVersion) -> bytes | None:
        def reader(descriptor: int, size: int) -> bytes | None:
            data = os.pread(descriptor, size, HEADER_BYTES)
            return data if len(data) == size else None

        with Entries(self, url, version) as entries:
            return entries.read(part, reader)

    def write(self, url: str, part: object, version: FileVersion, data: bytes | memoryview) -> None:
        """Make an entry, if there is room."""
        text = json.dumps(version).encode().ljust(HEADER_BYTES - _CRC_BYTES)
        header, path = crc32(data, crc32(text)).to_bytes(_CRC_BYTES, "little") + text, self._path(url, part)
        with self._warning_of_failure():
            if file := self._create(Path(path), HEADER_BYTES + len(data)):
                with file:
                    file.seek(HEADER_BYTES)
                    file.write(data)
                    file.seek(0)
                    file.write(header)  # last, since it is a part of the stamp by which others know a sound entry
                    file.flush()
                    os.utime(file.fileno(), ns=(time.time_ns(),) * 2)  # a file system's own clock lags behind this one
                    self._note_as_sound(_stamp(path, os.fstat(file.fileno()), header, version))

    def make_room(self, nbytes: int) -> bool:
        """Sweep if that is needed, and give whether an entry of so many bytes can be written now."""
        with self._warning_of_failure(), self._room_for(HEADER_BYTES + nbytes) as count:
            return count is not None
        return False

    def admit(self, url: str, size: int, absent_bytes: int) -> bool:
        """Make room for the rest of a file, and give whether it fits beside the files that were admitted before."""
        admitted = {**self._admitted, url: size}
        if sum(admitted.values()) > self._most_bytes or (absent_bytes and not self.make_room(absent_bytes)):
            return False
        self._admitted = admitted
        return True

    def _path(self, url: str, part: object) -> str:
        name = hashlib.blake2b(repr((url, part)).encode(), digest_size=16).hexdigest()  # a URL may hold a secret
        return f"{self._folder}/{name[:2]}/{name[2:]}"

    def _note_as_sound(self, stamp: int) -> None:
        if len(self._sound) < _MOST_REMEMBERED:
            self._sound.add(stamp)

    def _create(self, path: Path, size: int) -> BinaryIO | None:
        """A new file of zeros, which is counted already. None if there is no room."""
        with self._room_for(size) as count:
            if count is None:
                return None
            self._set_count(count)  # first, so that a kill can only leave it too high
            path.unlink(missing_ok=True)  # not truncated, since another process may be reading it
            path.parent.mkdir(exist_ok=True)
            file = path.open("xb")
            file.truncate(size)
            return file

    @contextlib.contextmanager
    def _room_for(self, size: int) -> Iterator[int | None]:
        """Hold the locks, and give the count of bytes with a further file of this size. None if that doesn't fit."""
        needed = _in_pages(size)
        with cancellation.holding(self.lock):
            if needed > self._most_bytes or time.monotonic() < self._next_write:
                yield None
                return
            try:
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                with self._lock_the_folder():
                    count = self._count_after_sweep(needed) + needed
                    yield count if count <= self._most_bytes else None
            except OSError:
                self._stop_writing()  # before the next thread's turn, which would wait as long for a stuck lock
                raise

    def _stop_writing(self) -> None:
        self._next_write = time.monotonic() + _SECONDS_AFTER_A_FAILURE

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        """A block in which a failure to write costs a warning, and not the run."""
        try:
            yield
        except OSError as error:
            self._stop_writing()
            message = f"The cache in {self._folder.parent} can't be written ({error}), so data is fetched anew."
            warn_once(f"{message} Free some disk, or choose another folder.", about=f"the cache {self._folder}")

    def _lock_the_folder(self) -> contextlib.AbstractContextManager[object]:
        """The lock against other processes. filelock's own wait can't be cancelled in the versions for Python 3.8."""
        import filelock
        import tenacity

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(filelock.Timeout),
            stop=tenacity.stop_after_delay(_SECONDS_FOR_THE_LOCK),
            wait=tenacity.wait_fixed(0.002),
            sleep=cancellation.sleep,
            reraise=True,
        )
        return retrying(file_lock(self._folder / "lock").acquire, timeout=0)

    def _count_after_sweep(self, needed: int) -> int:
        """The bytes of all entries, after a sweep if the count is damaged or leaves no room for `needed` more."""
        count = self._folder / "bytes"
        text = count.read_bytes() if count.exists() else b""
        if text.isdigit() and (int(text) + needed <= self._most_bytes or time.monotonic() < self._next_sweep):
            return int(text)
        total = self._sweep(self._most_bytes - max(needed, self._most_bytes // 10))
        if total + needed > self._most_bytes:
            self._next_sweep = time.monotonic() + _SECONDS_BETWEEN_SWEEPS
        self._set_count(total)
        return total

    def _set_count(self, total: int) -> None:
        descriptor = os.open(self._folder / "bytes", os.O_WRONLY | os.O_CREAT, 0o600)  # truncating would flush the disk
        with open(descriptor, "wb") as file:
            file.write(b"%020d" % total)

    def _sweep(self, down_to: int) -> int:
        """Delete what was used longest ago, and give the bytes left. What is in use stays, up to the cache's size."""
        entries = sorted(self._entries())
        total, in_use_since = sum(entry[1] for entry in entries), max(self._began, time.time() - _IN_USE_SECONDS)
        for used_at, nbytes, path in entries:
            if total <= (down_to if used_at < in_use_since else self._most_bytes):
                break
            path.unlink(missing_ok=True)
            total -= nbytes
        return total

    def _entries(self) -> Iterator[tuple[float, int, Path]]:
        for path in self._folder.glob("??/*"):
            with contextlib.suppress(FileNotFoundError):  # the user may delete entries at any time
                status = path.stat()
                yield max(status.st_atime, status.st_mtime), _in_pages(status.st_size), path


class Entries:
    """One thread's reader of an object's entries. The latest stays open, since opening costs more than a read does."""

    def __init__(self, cache: DiskCache, url: str, version: FileVersion) -> None:
        self._cache, self._url, self._version = cache, url, version
        self._part: object = None
        self._opened: tuple[int, int] | None = None

    def read(self, part: object, reader: Callable[[int, int], Result]) -> Result | None:
        """The result of `reader(descriptor, size)`. None if the entry is absent or damaged, or on any OSError."""
        try:
            if self._opened is None or part != self._part:
                self._close()
                self._part, self._opened = part, self._cache.open(self._url, part, self._version)
            return reader(*self._opened)
        except OSError:
            return None

    def _close(self) -> None:
        opened, self._opened = self._opened, None
        if opened:
            os.close(opened[0])

    def __enter__(self) -> Entries:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()


def _stamp(path: str, status: os.stat_result, header: bytes, version: FileVersion) -> int:
    """A number that changes with the entry's file, and with the version that is asked for."""
    return hash((path, status.st_ino, status.st_size, status.st_mtime_ns, header, version))


def _holds(entry: bytes, version: FileVersion) -> bool:
    """Whether an entry's bytes are undamaged, and of this version."""
    checksum = crc32(memoryview(entry)[_CRC_BYTES:]).to_bytes(_CRC_BYTES, "little")
    if len(entry) < HEADER_BYTES or entry[:_CRC_BYTES] != checksum:
        return False
    return FileVersion(*json.loads(entry[_CRC_BYTES:HEADER_BYTES])).confirms(version)


def _in_pages(nbytes: int) -> int:
    return -(-nbytes // _PAGE) * _PAGE
