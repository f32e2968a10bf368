"""Reading a remote file through the disk cache.

The file is cut into segments, each of which is an entry. Long ones are read as fast as a local file, but count at their
full size from their first block on. So a peek, and a file that is larger than the cache, have segments of one block.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import weakref
from typing import Callable, Iterator, Sequence

import numpy as np

from gpuslab.common import cancellation, settings
from gpuslab.common.rows import runs_of
from gpuslab.common.sizes import KiB, MiB
from gpuslab.sources.storage.remote.cache_entry import BLOCK_BYTES, CacheEntry, blocks_of
from gpuslab.sources.storage.remote.disk_cache import DiskCache
from gpuslab.sources.storage.remote.object_version import ObjectVersion
from gpuslab.sources.storage.targets import Run, Targets

_SEGMENT_BYTES = (64 * MiB, 4 * MiB)  # few sizes, so that another cache_size mostly finds the same entries
_FEWEST_SEGMENTS = 12  # that a cache has room for
_STRETCH_BYTES = (4 * MiB, MiB)  # fetched in one request
_LARGEST_PEEK = 64 * KiB  # a header, an index or a single row, whose neighbours may never be wanted

_stretch_locks: weakref.WeakValueDictionary[tuple[int, str, int], threading.Lock] = weakref.WeakValueDictionary()


class CachedFile:
    """`fetch(offset, count)` gives bytes of this version, or raises."""

    def __init__(
        self, cache: DiskCache, url: str, version: ObjectVersion, fetch: Callable[[int, int], bytes], long: bool = True
    ) -> None:
        self._cache, self._url, self._version, self._fetch = cache, url, version, fetch
        self._size = version.size or 0
        is_long = long and self._size <= cache.most_bytes
        self._segment_bytes = (
            _largest_of(_SEGMENT_BYTES, cache.most_bytes // _FEWEST_SEGMENTS) if is_long else BLOCK_BYTES
        )

    def read_into(self, buffer: memoryview, offset: int) -> None:
        absent = self._read_present(offset, offset + len(buffer), buffer)
        if absent and len(buffer) <= _LARGEST_PEEK and self._segment_bytes > BLOCK_BYTES:
            CachedFile(self._cache, self._url, self._version, self._fetch, long=False).read_into(buffer, offset)
            return
        for start, data in self._fetch_blocks(absent):
            first, last = max(start, offset), min(start + len(data), offset + len(buffer))
            buffer[first - offset : last - offset] = data[first - start : last - start]

    def reserve(self, start: int, stop: int) -> bool:
        """Make long segments for all these bytes, and give whether that worked."""
        if self._segment_bytes == BLOCK_BYTES or self._cache.is_read_only:
            return False
        return all(self._make_entry(number) for number, _, _ in self._by_segment(start, stop))

    def try_scatter(self, runs: Sequence[Run], targets: Targets) -> list[Run]:
        """Fill the targets of these runs from the cache, and give the runs that can't be served so."""
        if not (left := self._scatter_present(runs, targets)):
            return []
        stretch = self._stretch_bytes()
        extents = ((offset, offset + (stop - start) * targets.size) for start, stop, offset in left)
        for number in sorted({k for start, stop in extents for k in range(start // stretch, -(-stop // stretch))}):
            self._cache_stretch(number * stretch, min((number + 1) * stretch, self._size))
        return self._scatter_present(left, targets)

    def _scatter_present(self, runs: Sequence[Run], targets: Targets) -> list[Run]:
        """Gives the runs that are absent, or lie across two segments."""
        left = []
        for number, group in itertools.groupby(runs, lambda run: run[2] // self._segment_bytes):
            with self._entry(number) as entry:
                for start, stop, offset in group:
                    if not (entry and entry.scatter(targets, start, stop, offset % self._segment_bytes)):
                        left.append((start, stop, offset))
        return left

    def _read_present(self, start: int, stop: int, out: memoryview | None = None) -> list[int]:
        """Read the cached blocks among these bytes into `out`, and give the numbers of the absent ones."""
        absent: list[int] = []
        for number, first, last in self._by_segment(start, stop):
            origin, blocks = number * self._segment_bytes, blocks_of(first, last)
            with self._entry(number) as entry:
                missing = entry.absent_blocks(first, last) if entry else blocks
                if entry and out is not None and len(missing) < len(blocks):
                    was_read = entry.read_into(out[origin + first - start : origin + last - start], first)
                    missing = missing if was_read else blocks
            absent += [origin // BLOCK_BYTES + block for block in missing]
        return absent

    def _stretch_bytes(self) -> int:
        most = settings.host_memory() // settings.threads(remote=True)
        return _largest_of(_STRETCH_BYTES, min(self._segment_bytes, most))

    def _cache_stretch(self, start: int, stop: int) -> None:
        """Only if it can be kept, and once for all threads that want it."""
        cancellation.check()
        if self._make_entry(start // self._segment_bytes):
            lock = _stretch_locks.setdefault((os.getpid(), self._url, start), threading.Lock())
            with cancellation.job.awaiting_server(), cancellation.holding(lock):
                self._fetch_blocks(self._read_present(start, stop))

    def _fetch_blocks(self, blocks: list[int]) -> list[tuple[int, memoryview]]:
        """The offset and bytes of each run of these blocks, which are cached where there is room."""
        fetched = []
        for first, last in runs_of(np.array(blocks)) if blocks else ():
            start, stop = blocks[first] * BLOCK_BYTES, min((blocks[last - 1] + 1) * BLOCK_BYTES, self._size)
            data = memoryview(self._fetch(start, stop - start))
            fetched.append((start, data))
            for number, begin, end in self._by_segment(start, stop):
                part, data = data[: end - begin], data[end - begin :]
                self._cache.remember(self._url, self._part(number), self._version, part, begin, self._size_of(number))
        return fetched

    def _by_segment(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The number of each segment that these bytes lie in, and where they begin and end in it."""
        size = self._segment_bytes
        for number in range(start // size, -(-stop // size)):
            yield number, max(start - number * size, 0), min(stop - number * size, size)

    def _make_entry(self, number: int) -> bool:
        return self._cache.make_entry(self._url, self._part(number), self._version, self._size_of(number))

    @contextlib.contextmanager
    def _entry(self, number: int) -> Iterator[CacheEntry | None]:
        with self._cache.entry(self._url, self._part(number)) as entry:
            yield entry if entry and entry.is_for(self._version, self._size_of(number)) else None

    def _part(self, number: int) -> tuple[int, int]:
        return self._segment_bytes, number

    def _size_of(self, number: int) -> int:
        return min(self._segment_bytes, self._size - number * self._segment_bytes)


def _largest_of(sizes: Sequence[int], most: int) -> int:
    return next((size for size in sizes if size <= most), BLOCK_BYTES)
