"""A folder of bytes that were fetched from servers, which several processes may share.

An entry holds a Zarr chunk, or a segment of any other file. Its access time says when it was last used.

diskcache would replace only the lock and the count. It has no checksums, evicts by age, unpickles what its database
tells it to, and keeps that in SQLite's WAL mode, which doesn't work on a network's file system.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import time
from pathlib import Path
from typing import Callable, Dict, Iterator, Tuple, TypeVar

from gpuslab.common import cancellation, settings
from gpuslab.common.locks import file_lock
from gpuslab.common.sizes import KiB
from gpuslab.errors import warn_once
from gpuslab.runtime import owned
from gpuslab.sources.storage.remote.cache_entry import CacheEntry, create_entry, first_block_at
from gpuslab.sources.storage.versions import FileVersion

_FOLDER = "gpuslab-cache-1"  # nothing outside this folder is ever deleted
_PAGE = 4 * KiB
_IN_USE_SECONDS = 3600
_SECONDS_BETWEEN_SWEEPS = 60  # while they free nothing
_SECONDS_FOR_THE_LOCK = 30
_SECONDS_AFTER_A_FAILURE = 300  # without another attempt to write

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
        self._was_made = False  # whether the folder has ever been there
        self._checked: set[int] = set()  # see `CacheEntry`
        self._admitted: dict[str, int] = {}  # the sizes of files, by URL
        self.lock = threading.Lock()

    def bytes_of(self, url: str, part: object) -> int:
        """The room that this part takes on the disk, in whatever version."""
        try:
            return _bytes_on_disk(os.stat(self._path(url, part)))
        except OSError:
            return 0

    def open(self, url: str, part: object, version: FileVersion) -> CacheEntry:
        """This version's entry. Raises OSError if it is absent or damaged."""
        entry = CacheEntry(self._path(url, part), version, self._checked)
        entry.note_use(unless_used_since=max(self._began, time.time() - _IN_USE_SECONDS / 6))
        return entry

    def read_whole(self, url: str, part: object, version: FileVersion) -> bytes | None:
        with Entries(self, url, version) as entries:
            return entries.read(part, CacheEntry.read_whole)

    def write(self, url: str, part: object, version: FileVersion, size: int, data: memoryview, start: int = 0) -> None:
        """Store whole blocks of a part of this size, if there is room. They begin at its byte `start`."""
        needed = _in_pages(first_block_at(size) + len(data))
        with self._warning_of_failure(), self._room_for(needed) as count:
            if count is None:
                return
            self._set_count(count)  # first, so that a kill can only leave it too high
            before = self.bytes_of(url, part)
            with contextlib.closing(self._open_to_write(self._path(url, part), version, size)) as entry:
                entry.write(start, data)
            if (excess := self.bytes_of(url, part) - before - needed) > 0:  # as where files can't have holes
                self._set_count(count + excess)

    def _open_to_write(self, path: str, version: FileVersion, size: int) -> CacheEntry:
        """The entry of this version and size, which is made if there is none. Call it with the locks."""
        with contextlib.suppress(OSError):
            entry = CacheEntry(path, version, self._checked, os.O_RDWR)
            if entry.size == size:
                return entry
            entry.close()
        create_entry(path, version, size)
        return CacheEntry(path, version, self._checked, os.O_RDWR)

    def make_room(self, nbytes: int) -> bool:
        """Sweep if that is needed, and give whether so many bytes can be written now."""
        with self._warning_of_failure(), self._room_for(_in_pages(first_block_at(nbytes) + nbytes)) as count:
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

    @contextlib.contextmanager
    def _room_for(self, needed: int) -> Iterator[int | None]:
        """Hold the locks, and give the count of bytes with so many more. None if they don't fit."""
        with cancellation.holding(self.lock):
            if needed > self._most_bytes or time.monotonic() < self._next_write:
                yield None
                return
            try:
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                self._was_made = True
                with self._lock_the_folder():
                    count = self._count_after_sweep(needed) + needed
                    yield count if count <= self._most_bytes else None
            except TimeoutError:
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
            if isinstance(error, FileNotFoundError) and self._was_made:
                return  # the user has just deleted the cache, and the next write makes it again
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
                yield max(status.st_atime, status.st_mtime), _bytes_on_disk(status), path


class Entries:
    """One thread's reader of an object's entries. The latest stays open, since opening costs more than a read does."""

    def __init__(self, cache: DiskCache, url: str, version: FileVersion) -> None:
        self._cache, self._url, self._version = cache, url, version
        self._part: object = None
        self._entry: CacheEntry | None = None

    def read(self, part: object, reader: Callable[[CacheEntry], Result]) -> Result | None:
        """The result of `reader` for this part's entry. None if that is absent or damaged, or on any OSError."""
        try:
            if self._entry is None or part != self._part:
                self._close()
                self._part, self._entry = part, self._cache.open(self._url, part, self._version)
            return reader(self._entry)
        except OSError:
            return None

    def _close(self) -> None:
        entry, self._entry = self._entry, None
        if entry:
            entry.close()

    def __enter__(self) -> Entries:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()


def _bytes_on_disk(status: os.stat_result) -> int:
    return max(_PAGE, status.st_blocks * 512)


def _in_pages(nbytes: int) -> int:
    return -(-nbytes // _PAGE) * _PAGE
