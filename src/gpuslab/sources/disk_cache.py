"""A folder of bytes that were fetched from servers, which several processes may share.

An entry is one file: a CRC of the rest, a line of JSON with the object's version, and the bytes.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Dict, Iterator, NamedTuple, Tuple

from isal.isal_zlib import crc32

from gpuslab.common import settings
from gpuslab.common.sizes import KiB
from gpuslab.errors import warn_once
from gpuslab.runtime import owned
from gpuslab.sources.remote_versions import ObjectVersion

_FOLDER = "gpuslab-cache-1"  # the number is the format's version; nothing outside this folder is ever deleted
_PAGE = 4 * KiB
_IN_USE_SECONDS = 3600
_SECONDS_BETWEEN_SWEEPS = 60  # while they free nothing
_SECONDS_FOR_THE_LOCK = 30
_MOST_REMEMBERED = 50_000  # entries, at about 500 bytes each


class _Entry(NamedTuple):
    inode: int
    size: int
    modified: int
    offset: int  # of the bytes
    version: ObjectVersion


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
    """Once it is full it keeps what is in use, since eviction by age never hits under repeated epochs."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._began, self._next_sweep = time.time(), 0.0
        self._sound: dict[str, _Entry] = {}  # by path
        self.lock = threading.Lock()

    def recall(
        self, url: str, part: object, start: int = 0, out: memoryview | None = None
    ) -> tuple[ObjectVersion, Any] | None:
        """The bytes from `start` on, perhaps in `out`. None for an entry that is absent or damaged."""
        path = self._path(url, part)
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                entry = self._checked(path, descriptor)
                offset = entry.offset + start
                if out is None:
                    data: Any = os.pread(descriptor, entry.size - offset, offset)
                    return (entry.version, data) if len(data) == entry.size - offset else None
                return (entry.version, out) if os.preadv(descriptor, [out], offset) == len(out) else None
            finally:
                os.close(descriptor)
        except (OSError, TypeError, ValueError):
            return None

    def _checked(self, path: str, descriptor: int) -> _Entry:
        """Its checksum is worked out once, for as long as the file stays the same."""
        status, entry = os.fstat(descriptor), self._sound.get(path)
        if entry is None or entry[:3] != (status.st_ino, status.st_size, status.st_mtime_ns):
            with open(descriptor, "rb", closefd=False) as file:
                checksum, header, data = file.read(4), file.readline(KiB), file.read()
            if checksum != _checksum(header, data):
                raise ValueError("damaged, as by a power cut")
            version = ObjectVersion(*json.loads(header))
            entry = _Entry(status.st_ino, status.st_size, status.st_mtime_ns, 4 + len(header), version)
        if status.st_mtime < max(self._began, time.time() - _IN_USE_SECONDS / 6):
            with contextlib.suppress(OSError):
                entry = entry._replace(modified=_mark_as_used(path))
        if len(self._sound) < _MOST_REMEMBERED or path in self._sound:
            self._sound[path] = entry
        return entry

    def remember(self, url: str, part: object, version: ObjectVersion, data: bytes) -> None:
        """A cache that can't be written costs a warning, and not the run."""
        path, header = self._path(url, part), json.dumps(version, default=str).encode() + b"\n"
        draft = f"{path}.{uuid.uuid4().hex}"
        try:
            if self._reserve(draft, 4 + len(header) + len(data)):
                with contextlib.suppress(FileNotFoundError):  # another process has swept it away
                    with open(draft, "r+b") as file:
                        file.writelines([_checksum(header, data), header, data])
                    _mark_as_used(draft)
                    os.replace(draft, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.remove(draft)
            message = f"The cache in {self._folder.parent} can't be written ({error}), so data is fetched anew."
            warn_once(f"{message} Free some disk, or choose another folder.", about=f"the cache {self._folder}")

    def _path(self, url: str, part: object) -> str:
        name = hashlib.blake2b(repr((url, part)).encode(), digest_size=16).hexdigest()
        return f"{self._folder}/{name[:2]}/{name[2:]}"

    def _reserve(self, draft: str, nbytes: int) -> bool:
        """Count the bytes, and make the file at its full size. A kill can only leave the count too high."""
        from filelock import FileLock

        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        count, needed = self._folder / "bytes", _in_pages(nbytes)
        with self.lock, FileLock(self._folder / "lock").acquire(_SECONDS_FOR_THE_LOCK, poll_interval=0.002):
            text = count.read_bytes() if count.exists() else b""
            total = int(text) if text.isdigit() else None
            if total is None or (total + needed > self._most_bytes and time.monotonic() >= self._next_sweep):
                total = self._sweep(self._most_bytes - max(needed, self._most_bytes // 10))
                is_full = total + needed > self._most_bytes
                self._next_sweep = time.monotonic() + _SECONDS_BETWEEN_SWEEPS * is_full
            elif total + needed > self._most_bytes:
                return False
            has_room = total + needed <= self._most_bytes
            with open(os.open(count, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:  # truncating would flush the disk
                file.write(b"%020d" % (total + needed * has_room))
            if has_room:
                Path(draft).parent.mkdir(exist_ok=True)
                with open(draft, "xb") as file:
                    file.truncate(nbytes)
            return has_room

    def _sweep(self, down_to: int) -> int:
        """Delete what was used longest ago, and give the bytes left. What is in use stays, up to the cache's size."""
        entries = sorted(self._entries())
        total, in_use_since = sum(entry[1] for entry in entries), max(self._began, time.time() - _IN_USE_SECONDS)
        for used_at, nbytes, path in entries:
            if total <= (down_to if used_at < in_use_since else self._most_bytes):
                break
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)
                total -= nbytes
        return total

    def _entries(self) -> Iterator[tuple[float, int, Path]]:
        for path in self._folder.glob("??/*"):
            try:
                status = path.stat()
            except FileNotFoundError:  # a draft that has just got its name
                if not (path := path.with_suffix("")).exists():
                    continue
                status = path.stat()
            yield status.st_mtime, _in_pages(status.st_size), path


def _mark_as_used(path: str) -> int:
    now = time.time_ns()  # by this clock, since a file system's own lags behind it
    os.utime(path, ns=(now, now))
    return now


def _checksum(header: bytes, data: bytes) -> bytes:
    return crc32(data, crc32(header)).to_bytes(4, "little")


def _in_pages(nbytes: int) -> int:
    return -(-nbytes // _PAGE) * _PAGE
