"""Decoding chunks within a share of `host_memory`, and remembering the latest."""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import weakref
from typing import Iterator

import numpy as np

from gpuslab.common import counters, settings
from gpuslab.common.sizes import format_size
from gpuslab.errors import TooLargeError
from gpuslab.runtime import owned
from gpuslab.sources.formats.foreign import ForeignSource
from gpuslab.sources.protocol import ChunkSource, Source

# Of host_memory, at most. The rest is for the buffer pool.
_DECODING_SHARE = 1 / 4
_CACHE_SHARE = 1 / 8
_BOOKKEEPING_BYTES = 512  # of a cached chunk, which may itself be tiny


def chunk_bytes(source: Source) -> int:
    return math.prod(source.chunks) * source.dtype.itemsize if source.chunks else 0


def bytes_reserved(largest_chunk: int, threads: int) -> int:
    """The part of `host_memory` that decoding and remembering chunks of this size can take."""
    total = settings.host_memory()
    decoding = min(2 * largest_chunk * threads, max(total * _DECODING_SHARE, 2 * largest_chunk))
    return int(min(decoding + total * _CACHE_SHARE, total * 3 / 4))


def has_room(nbytes: int) -> bool:
    """Whether this much can be remembered at once."""
    return nbytes <= settings.host_memory() * _CACHE_SHARE


def require_chunk_fits(source: ChunkSource) -> None:
    if chunk_bytes(source) > settings.host_memory():
        raise TooLargeError(
            f"One chunk of {source.name} (shape {source.chunks}) takes {format_size(chunk_bytes(source))}, and "
            f"host_memory is {format_size(settings.host_memory())}. Raise it with gpuslab.configure(host_memory=...), "
            "or store the array in smaller chunks."
        )


class _Decoding:
    """The process's account of the chunks that are being decoded, and its cache of the latest."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # `with` on a Condition keeps its lock if a Ctrl-C cuts in
        self._changed = threading.Condition(self._lock)
        self._bytes_in_use = 0
        self._cache: collections.OrderedDict[tuple[weakref.ref, tuple[int, ...]], np.ndarray]
        self._cache = collections.OrderedDict()
        self._cached_bytes = 0
        self._locks: weakref.WeakValueDictionary[tuple[int, tuple[int, ...]], threading.RLock]
        self._locks = weakref.WeakValueDictionary()

    after_fork = __init__

    @contextlib.contextmanager
    def room_for(self, source: ChunkSource) -> Iterator[None]:
        """Wait until one more chunk, stored and decoded, fits. One alone always may go."""
        needed, allowed = 2 * chunk_bytes(source), settings.host_memory() * _DECODING_SHARE
        with self._lock:
            self._changed.wait_for(lambda: self._bytes_in_use == 0 or self._bytes_in_use + needed <= allowed)
            self._bytes_in_use += needed
        try:
            yield
        finally:
            with self._lock:
                self._bytes_in_use -= needed
                self._changed.notify_all()

    def lock_for(self, source: object, index: tuple[int, ...]) -> threading.RLock:
        with self._lock:
            return self._locks.setdefault((id(source), index), threading.RLock())

    def recall(self, source: ChunkSource, index: tuple[int, ...]) -> np.ndarray | None:
        key = (weakref.ref(source), index)
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)

    def remember(self, source: ChunkSource, index: tuple[int, ...], chunk: np.ndarray) -> None:
        key, allowed = (weakref.ref(source), index), settings.host_memory() * _CACHE_SHARE
        with self._lock:
            if key not in self._cache:
                self._cache[key] = chunk
                self._cached_bytes += chunk.nbytes + _BOOKKEEPING_BYTES
            while self._cached_bytes > allowed:
                self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes + _BOOKKEEPING_BYTES


def room_for(source: ChunkSource) -> contextlib.AbstractContextManager[None]:
    # Foreign arrays are read one at a time anyway, and one that reads a lazy array would wait for its own room.
    return contextlib.nullcontext() if is_foreign(source) else owned(_Decoding).room_for(source)


def is_foreign(source: object) -> bool:
    return isinstance(source, ForeignSource) or (hasattr(source, "inner") and is_foreign(source.inner))


def one_at_a_time(source: object, index: tuple[int, ...]) -> contextlib.AbstractContextManager[object]:
    """A lock for work on a part of a source whose result other threads can use, so that they don't repeat it."""
    return owned(_Decoding).lock_for(source, index)


def decode(source: ChunkSource, index: tuple[int, ...], out: np.ndarray | None, keep: bool) -> np.ndarray:
    """The decoded chunk, perhaps in `out`. `keep` is for a chunk whose other rows may be asked for soon."""
    keep = keep and not source.borrowed
    with one_at_a_time(source, index) if keep and not is_foreign(source) else contextlib.nullcontext():
        chunk = owned(_Decoding).recall(source, index)
        if chunk is None:
            chunk = source.read_chunk(index, out)
            counters.count_read(chunk.nbytes)
            if keep and chunk is not out:
                owned(_Decoding).remember(source, index, chunk)
    return chunk
