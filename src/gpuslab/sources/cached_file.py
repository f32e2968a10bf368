"""Reading a remote file through the disk cache.

The file is cut into segments, each of which is an entry, so that a file larger than the cache keeps a part there.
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
from gpuslab.sources.cache_entry import BLOCK_BYTES, Entry
from gpuslab.sources.disk_cache import DiskCache
from gpuslab.sources.remote_versions import ObjectVersion
from gpuslab.sources.targets import Run, Targets

_SEGMENT_BYTES = (64 * MiB, 4 * MiB)  # few sizes, so that another cache_size mostly finds the same entries
_FEWEST_SEGMENTS = 16  # that a cache has room for
_STRETCH_BYTES = (4 * MiB, MiB)  # fetched in one request
_LARGEST_PEEK = 64 * KiB  # a header, an index or a single row, whose neighbours may never be wanted

_stretch_locks: weakref.WeakValueDictionary[tuple[int, str, int], threading.Lock] = weakref.WeakValueDictionary()


class CachedFile:
    """`fetch(offset, count)` gives bytes of this version, or raises."""

    def __init__(self, cache: DiskCache, url: str, version: ObjectVersion, fetch: Callable[[int, int], bytes]) -> None:
        self._cache, self._url, self._version, self._fetch = cache, url, version, fetch
        self._size = version.size or 0
        self._segment_bytes = _largest_of(_SEGMENT_BYTES, cache.most_bytes // _FEWEST_SEGMENTS)

    @property
    def fits(self) -> bool:
        return self._size <= self._cache.most_bytes

    def read_into(self, buffer: memoryview, offset: int) -> None:
        absent = self._recall(offset, offset + len(buffer), buffer)
        if absent and self._fetch_neighbours(absent, len(buffer)):
            absent = self._recall(offset, offset + len(buffer), buffer)
        for start, data in self._fetch_blocks(absent):
            first, last = max(start, offset), min(start + len(data), offset + len(buffer))
            buffer[first - offset : last - offset] = data[first - start : last - start]

    def scatter(self, runs: Sequence[Run], targets: Targets) -> list[Run]:
        """Fill the targets of the runs that are cached within one segment, and give the others."""
        others = []
        for number, group in itertools.groupby(runs, lambda run: run[2] // self._segment_bytes):
            with self._entry(number) as entry:
                for start, stop, offset in group:
                    if not (entry and _scatter(entry, targets, start, stop, offset % self._segment_bytes)):
                        others.append((start, stop, offset))
        return others

    def _recall(self, start: int, stop: int, out: memoryview | None = None) -> list[int]:
        """The numbers of the absent blocks among these bytes. The others are read into `out`."""
        absent: list[int] = []
        for number, first, last in self._by_segment(start, stop):
            origin = number * self._segment_bytes
            blocks = range(first // BLOCK_BYTES, -(-last // BLOCK_BYTES))
            with self._entry(number) as entry:
                missing = entry.absent_blocks(first, last) if entry else blocks
                if entry and out is not None and len(missing) < len(blocks):
                    was_read = entry.read_into(out[origin + first - start : origin + last - start], first)
                    missing = missing if was_read else blocks
            absent += [origin // BLOCK_BYTES + block for block in missing]
        return absent

    def _fetch_neighbours(self, blocks: list[int], nbytes: int) -> bool:
        """Cache the stretches around the blocks of a read. An epoch wants them all, and needs fewer requests."""
        stretch = _largest_of(
            _STRETCH_BYTES, min(self._segment_bytes, settings.host_memory() // settings.threads(True))
        )
        if not _LARGEST_PEEK < nbytes <= stretch or self._cache.has_failed:
            return False
        for start in sorted({block * BLOCK_BYTES // stretch * stretch for block in blocks}):
            number = start // self._segment_bytes
            if self._cache.make_entry(self._url, self._part(number), self._version, self._size_of(number)):
                lock = _stretch_locks.setdefault((os.getpid(), self._url, start), threading.Lock())
                with cancellation.job.awaiting_server(), cancellation.holding(lock):
                    self._fetch_blocks(self._recall(start, min(start + stretch, self._size)))
        return True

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

    @contextlib.contextmanager
    def _entry(self, number: int) -> Iterator[Entry | None]:
        with self._cache.entry(self._url, self._part(number)) as entry:
            yield entry if entry and entry.is_for(self._version, self._size_of(number)) else None

    def _part(self, number: int) -> tuple[int, int]:
        return self._segment_bytes, number

    def _size_of(self, number: int) -> int:
        return min(self._segment_bytes, self._size - number * self._segment_bytes)


def _largest_of(sizes: Sequence[int], most: int) -> int:
    return next((size for size in sizes if size <= most), BLOCK_BYTES)


def _scatter(entry: Entry, targets: Targets, start: int, stop: int, offset: int) -> bool:
    end = offset + (stop - start) * targets.size
    if end > entry.contents.size or entry.absent_blocks(offset, end):
        return False
    try:
        targets.read(entry.descriptor, start, stop, entry.contents.data_offset + offset)
    except OSError:
        return False
    return True
