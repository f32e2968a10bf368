"""A file behind a URL, which is read by ranges, or in blocks through the disk cache."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import weakref
from functools import partial
from typing import Iterator, Sequence

import numpy as np

from gpuslab.common import cancellation, settings
from gpuslab.common.locks import LockPerProcess
from gpuslab.common.rows import runs_of
from gpuslab.errors import UnreadableError
from gpuslab.sources.storage.files import File
from gpuslab.sources.storage.remote.cache_entry import BLOCK_BYTES, CacheEntry, blocks_of
from gpuslab.sources.storage.remote.disk_cache import DiskCache, Entries
from gpuslab.sources.storage.remote.endpoints import Endpoint
from gpuslab.sources.storage.targets import Run, Targets
from gpuslab.sources.storage.versions import FileVersion, Versions, changed

# A segment is one entry of the cache. Smaller ones make a shuffle open more files, and larger ones are evicted whole.
SEGMENT_BYTES = 1024 * BLOCK_BYTES
_BLOCKS_AT_ONCE = 4  # that a shuffle fetches in one request, since it will want the others too

# By process, URL and block. A thread holds one while it fetches that block.
_fetching: weakref.WeakValueDictionary[tuple[int, str, int], threading.Lock] = weakref.WeakValueDictionary()
_claiming = LockPerProcess(threading.Lock)  # or two threads would share out a run of blocks, in several requests


class RemoteFile(File):
    """One version of an object. If `versions` has seen the URL before, it must be the same."""

    is_remote = True

    def __init__(self, endpoint: Endpoint, version: FileVersion, versions: Versions) -> None:
        if version.size < 0:
            raise UnreadableError(f"The server doesn't tell the size of {endpoint.name}. Download the file.")
        if versions.files.setdefault(endpoint.url, version).contradicts(version):
            raise changed(endpoint.name, "replaced")
        self._endpoint, self.path, self.size, self._version = endpoint, endpoint.name, version.size, version
        # Tokens for the latest fetch that didn't show the object's version, and for the latest that was checked since.
        self._doubtful = self._checked = object()

    def read(self, offset: int, count: int) -> bytes:
        count = max(0, min(count, self.size - offset))
        return self._fetch(offset, count) if count and self._cache() is None else super().read(offset, count)

    def read_into(self, buffer: memoryview, offset: int, blocks_at_once: int = 1) -> None:
        stop = offset + len(buffer)
        if stop > self.size:
            raise OSError(f"the file is truncated: it ends before byte {stop:,}")
        absent: Sequence[int] = blocks_of(offset, stop) if buffer else ()
        if absent and (cache := self._cache()) and (absent := self._read_cached(cache, absent, buffer, offset)):
            first, last = absent[0] // blocks_at_once, absent[-1] // blocks_at_once
            self._cache_blocks(cache, blocks_of(0, self.size)[first * blocks_at_once : (last + 1) * blocks_at_once])
            absent = self._read_cached(cache, absent, buffer, offset)
        for start, end in _spans(absent, offset, stop):
            buffer[start - offset : end - offset] = self._fetch(start, end - start)

    def prepare_scatter(self, start: int, stop: int, wanted_bytes: int) -> bool:
        """Whether most of these bytes are wanted, and fit the cache: `scatter` fetches them all, on few threads."""
        if (cache := self._cache()) is None or 2 * wanted_bytes < stop - start:
            return False
        segments = range(start // SEGMENT_BYTES, -(-stop // SEGMENT_BYTES))
        cached = sum(cache.bytes_of(self._endpoint.url, number) for number in segments)
        absent_share = max(0, 1 - cached / max(1, sum(map(self._size_of_segment, segments))))
        return cache.admit(self._endpoint.url, stop - start, int((stop - start) * absent_share))

    def scatter(self, runs: Sequence[Run], targets: Targets) -> None:
        if (cache := self._cache()) is None:
            return super().scatter(runs, targets)
        blocks_at_once = _BLOCKS_AT_ONCE
        if settings.host_memory() < _BLOCKS_AT_ONCE * BLOCK_BYTES * settings.threads(remote=True):
            blocks_at_once = 1
        absent: list[Run] = []
        cut = _cut_at_multiples(runs, targets.size, SEGMENT_BYTES)
        with self._entries(cache) as entries:
            for number, group in itertools.groupby(cut, lambda run: run[2] // SEGMENT_BYTES):
                in_segment = list(group)
                left = entries.read(number, partial(_scatter_from_entry, in_segment, targets))
                absent += in_segment if left is None else left
        for start, stop, offset in _cut_at_multiples(absent, targets.size, BLOCK_BYTES):
            cancellation.check()
            data = np.empty((stop - start) * targets.size, np.uint8)
            self.read_into(data.data, offset, blocks_at_once)
            targets.copy(data, start, stop)

    def require_unchanged(self) -> None:
        if (doubtful := self._doubtful) is not self._checked:
            found = self._endpoint.describe("")
            if found is None or self._version.contradicts(found.version):
                raise changed(self.path, "replaced" if found else "deleted")
            self._checked = doubtful

    def _fetch(self, offset: int, count: int) -> bytes:
        """These bytes from the server. Unless their response shows the version, `require_unchanged` will ask for it."""
        fetched = self._endpoint.ask("", lambda client: client.fetch("", offset, count))
        if fetched is None or len(fetched.data) != count:
            raise UnreadableError(f"{self.path} was deleted or truncated after it was opened.")
        shown = fetched.version
        if shown and shown.contradicts(self._version):  # asking again wouldn't show a stale replica
            raise UnreadableError(f"{changed(self.path, 'replaced, or its server gives two versions')}.")
        if not (shown and shown.confirms(self._version)):
            self._doubtful = object()
        return fetched.data

    def _cache(self) -> DiskCache | None:
        return self._endpoint.cache_for(self._version, self._endpoint.now())

    def _entries(self, cache: DiskCache) -> Entries:
        return Entries(cache, self._endpoint.url, self._version)

    def _size_of_segment(self, number: int) -> int:
        return min(SEGMENT_BYTES, self.size - number * SEGMENT_BYTES)

    def _read_cached(self, cache: DiskCache, blocks: Sequence[int], buffer: memoryview, offset: int) -> list[int]:
        """Fill the parts of `buffer` that lie in these blocks, and give the blocks that aren't cached."""
        absent = []
        with self._entries(cache) as entries:
            for number in blocks:
                start = max(offset, number * BLOCK_BYTES)
                part = buffer[start - offset : (number + 1) * BLOCK_BYTES - offset]
                segment, within = divmod(start, SEGMENT_BYTES)
                if not entries.read(segment, partial(CacheEntry.read_into, buffer=part, start=within)):
                    absent.append(number)
        return absent

    def _cache_blocks(self, cache: DiskCache, blocks: range) -> None:
        """Put these blocks into the cache as far as it has room. Each is fetched once for all threads that want it."""
        locks, claimed, absent = [], [], []
        with contextlib.ExitStack() as held, self._entries(cache) as entries:
            with _claiming.own():
                for number in blocks:
                    lock = _fetching.setdefault((os.getpid(), self._endpoint.url, number), threading.Lock())
                    locks.append(lock)
                    if lock.acquire(blocking=False):
                        held.callback(lock.release)
                        claimed.append(number)
            for number in claimed:
                segment, within = divmod(number * BLOCK_BYTES, SEGMENT_BYTES)
                if not entries.read(segment, partial(CacheEntry.holds, start=within, stop=within + 1)):
                    absent.append(number)
            for start, stop in _spans(absent, 0, self.size):
                if cache.make_room(stop - start):
                    self._cache_span(cache, start, stop)
        for lock in locks:
            with cancellation.job.awaiting_server(), cancellation.holding(lock):
                pass

    def _cache_span(self, cache: DiskCache, start: int, stop: int) -> None:
        data = memoryview(self._fetch(start, stop - start))
        try:
            self.require_unchanged()  # or another object's bytes would be kept under this version
        except UnreadableError:
            raise
        except OSError as error:
            raise UnreadableError(f"{error}.") from None
        for at in range(0, len(data), BLOCK_BYTES):
            segment, within = divmod(start + at, SEGMENT_BYTES)
            size, block = self._size_of_segment(segment), data[at : at + BLOCK_BYTES]
            cache.write(self._endpoint.url, segment, self._version, size, block, within)


def _spans(blocks: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of these blocks, as far as it lies between `start` and `stop`."""
    for first, last in runs_of(np.array(blocks)) if blocks else ():
        yield max(start, blocks[first] * BLOCK_BYTES), min(stop, (blocks[last - 1] + 1) * BLOCK_BYTES)


def _cut_at_multiples(runs: Sequence[Run], size: int, step: int) -> Iterator[Run]:
    """Runs that each lie between two multiples of `step`, or are a single target that lies across some."""
    for start, stop, offset in runs:
        while start < stop:
            count = min(stop - start, max(1, (step - offset % step) // size))
            yield start, start + count, offset
            start, offset = start + count, offset + count * size


def _scatter_from_entry(runs: Sequence[Run], targets: Targets, entry: CacheEntry) -> list[Run]:
    """Fill the targets of the runs that this segment's entry holds, and give the other runs."""
    held, absent = [], []
    for start, stop, offset in runs:
        within = offset % SEGMENT_BYTES
        if entry.holds(within, within + (stop - start) * targets.size):
            held.append((start, stop, entry.first_block_at + within))
        else:
            absent.append((start, stop, offset))
    targets.read_all(entry.descriptor, held)
    return absent
