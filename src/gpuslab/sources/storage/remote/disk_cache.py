"""A folder of bytes that were fetched from servers, which several processes may share."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import time
from pathlib import Path
from typing import Dict, Iterator, Tuple

from gpuslab.common import cancellation, settings
from gpuslab.common.locks import file_lock
from gpuslab.common.sizes import KiB
from gpuslab.errors import warn_once
from gpuslab.runtime import owned
from gpuslab.sources.storage.remote.cache_entry import CacheEntry, EntryState, header_of, mark_as_used
from gpuslab.sources.storage.remote.object_version import ObjectVersion

_FOLDER = "gpuslab-cache-1"  # the number is the format's version; nothing outside this folder is ever deleted
_PAGE = 4 * KiB
_IN_USE_SECONDS = 3600
_SECONDS_BETWEEN_SWEEPS = 60  # while they free nothing
_SECONDS_FOR_THE_LOCK = 30
_SECONDS_AFTER_A_FAILURE = 300  # without another attempt to write
_MOST_REMEMBERED = 50_000  # entries, at about 500 bytes each


class _Caches(Dict[Tuple[str, int], "DiskCache"]):
    def after_fork(self) -> None:
        for cache in self.values():
            cache.lock, cache.known = threading.Lock(), {}


def disk_cache() -> DiskCache | None:
    if (folder := settings.cache()) is None:
        return None
    caches, key = owned(_Caches), (folder, settings.cache_size())
    return caches.get(key) or caches.setdefault(key, DiskCache(Path(folder) / _FOLDER, key[1]))


class DiskCache:
    """Once it is full it keeps what is in use, since eviction by age never hits under repeated epochs."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self.most_bytes = folder, most_bytes
        self._began, self._next_sweep, self._next_write = time.time(), 0.0, 0.0
        self.known: dict[str, EntryState] = {}  # by path
        self.lock = threading.Lock()

    @property
    def is_read_only(self) -> bool:
        return self._folder.exists() and not os.access(self._folder, os.W_OK)

    @property
    def is_failing(self) -> bool:
        return time.monotonic() < self._next_write

    @contextlib.contextmanager
    def entry(self, url: str, part: object, writes: bool = False) -> Iterator[CacheEntry | None]:
        """None for one that is absent or damaged."""
        path, descriptor, entry = self._path(url, part), None, None
        try:
            with contextlib.suppress(FileNotFoundError if writes else OSError, TypeError, ValueError):
                descriptor = os.open(path, os.O_RDWR if writes else os.O_RDONLY)
                entry = CacheEntry(
                    descriptor, self.known.get(path), max(self._began, time.time() - _IN_USE_SECONDS / 6)
                )
                if len(self.known) < _MOST_REMEMBERED or path in self.known:
                    self.known[path] = entry.state
            yield entry
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def recall(self, url: str, part: object) -> tuple[ObjectVersion, bytes] | None:
        """None unless all of the entry is there."""
        with self.entry(url, part) as entry:
            data = entry.read_whole() if entry else None
            return None if entry is None or data is None else (entry.state.version, data)

    def remember(
        self, url: str, part: object, version: ObjectVersion, data: bytes | memoryview, start: int = 0, size: int = 0
    ) -> None:
        """`data` is all of the entry, or whole blocks from `start` on in an entry of `size` bytes."""
        size = size or len(data)
        if self.make_entry(url, part, version, size):
            with self._warning_of_failure(), self.entry(url, part, writes=True) as entry:
                if entry and entry.is_for(version, size):  # or another process has swept it away
                    entry.write(start, data)

    def make_entry(self, url: str, part: object, version: ObjectVersion, size: int) -> bool:
        """Gives whether one for these bytes can be written now. It counts at its full size, however little it holds."""

        def exists() -> bool:
            with self.entry(url, part, writes=True) as entry:
                return entry is not None and entry.is_for(version, size)

        if self.is_failing:
            return False
        with self._warning_of_failure():
            if exists():
                return True
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with cancellation.holding(self.lock), self._warning_of_failure():  # noted before the next thread's turn
                if not self.is_failing:
                    with self._lock_the_folder():
                        return exists() or self._create(Path(self._path(url, part)), *header_of(version, size))
        return False

    def _lock_the_folder(self) -> contextlib.AbstractContextManager[object]:
        """Against other processes. filelock's own wait can't be cancelled in the versions for Python 3.8."""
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

    def _create(self, path: Path, header: bytes, file_bytes: int) -> bool:
        path.unlink(missing_ok=True)  # not truncated, since another process may be reading it
        if has_room := self._reserve(_in_pages(file_bytes)):
            path.parent.mkdir(exist_ok=True)
            with open(path, "xb") as file:
                file.truncate(file_bytes)
                file.write(header)
            mark_as_used(path)
        return has_room

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        """A cache that can't be written costs a warning, and not the run."""
        try:
            yield
        except OSError as error:
            self._next_write = time.monotonic() + _SECONDS_AFTER_A_FAILURE
            message = f"The cache in {self._folder.parent} can't be written ({error}), so data is fetched anew."
            warn_once(f"{message} Free some disk, or choose another folder.", about=f"the cache {self._folder}")

    def _path(self, url: str, part: object) -> str:
        name = hashlib.blake2b(repr((url, part)).encode(), digest_size=16).hexdigest()
        return f"{self._folder}/{name[:2]}/{name[2:]}"

    def _reserve(self, needed: int) -> bool:
        """Add to the count of bytes, if there is room. Hold the lock. A kill can only leave the count too high."""
        count = self._folder / "bytes"
        text = count.read_bytes() if count.exists() else b""
        total = int(text) if text.isdigit() else None
        if total is None or (total + needed > self.most_bytes and time.monotonic() >= self._next_sweep):
            total = self._sweep(self.most_bytes - max(needed, self.most_bytes // 10))
            is_full = total + needed > self.most_bytes
            self._next_sweep = time.monotonic() + _SECONDS_BETWEEN_SWEEPS * is_full
        elif total + needed > self.most_bytes:
            return False
        has_room = total + needed <= self.most_bytes
        with open(os.open(count, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:  # truncating would flush the disk
            file.write(b"%020d" % (total + needed * has_room))
        return has_room

    def _sweep(self, down_to: int) -> int:
        """Delete what was used longest ago, and give the bytes left. What is in use stays, up to the cache's size."""
        entries = sorted(self._entries())
        total, in_use_since = sum(entry[1] for entry in entries), max(self._began, time.time() - _IN_USE_SECONDS)
        for used_at, nbytes, path in entries:
            if total <= (down_to if used_at < in_use_since else self.most_bytes):
                break
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)
                total -= nbytes
        return total

    def _entries(self) -> Iterator[tuple[float, int, Path]]:
        for path in self._folder.glob("??/*"):
            with contextlib.suppress(FileNotFoundError):  # the user may delete entries at any time
                status = path.stat()
                yield status.st_mtime, _in_pages(status.st_size), path


def _in_pages(nbytes: int) -> int:
    return -(-nbytes // _PAGE) * _PAGE
