"""Where a Zarr array's chunks lie in its store: each under its own key, or in shards, which may be nested."""

from __future__ import annotations

import math
import re
from typing import Sequence, Tuple

import numpy as np

from gpuslab.common import settings
from gpuslab.common.sizes import MiB, format_size
from gpuslab.sources.formats.zarr.chunks import ABSENT, ShardIndex
from gpuslab.sources.formats.zarr.metadata import ZarrLayout
from gpuslab.sources.storage.stores import Folder, Store, Zipped, joined

Span = Tuple[int, int]  # an offset and a length

_INDEXES_KEPT = 16 * MiB
_BOOKKEEPING_BYTES = 512  # of a kept index


def read_object(store: Store, key: str, most: int) -> bytes | None:
    """A key's bytes. A local file, which may be sparse or deflated, is cut off one byte after `most`."""
    return store.read(key, 0, most + 1) if isinstance(store, (Folder, Zipped)) else store.read(key)


def most_metadata_bytes() -> int:
    """The limit on the size of one JSON document or one shard index."""
    return max(64 * MiB, settings.host_memory() // 4)


class ChunkGrid:
    """The stored bytes of a Zarr array's chunks, by index.

    Every answer rests on a read of the chunk's own key, since it is the store that notices a change.
    """

    def __init__(self, store: Store, key: str, layout: ZarrLayout, may_change: bool) -> None:
        self._store, self._key, self._layout, self._may_change = store, key, layout, may_change
        self._tables, self._most = layout.shard_indexes, layout.decoder.stored_size.most
        self._counts = [-(-length // size) for length, size in zip(layout.shape, layout.decoder.shape)]
        # How many chunks lie along each axis of a stored object, of a shard in that, and so on down to one.
        self._spans = [(1,) * len(layout.shape)]
        for table in reversed(self._tables):
            self._spans.insert(0, tuple(count * span for count, span in zip(table.counts, self._spans[0])))
        self._kept: dict[tuple[str, int, Span | None], np.ndarray] = {}
        self._kept_bytes = 0

    def key_of(self, place: Sequence[int]) -> str:
        parts = [*self._layout.key_prefix, *map(str, place)] or ["0"]  # of a single value
        return joined(self._key, self._layout.key_separator.join(parts))

    def stored(self, index: tuple[int, ...]) -> bytes | None:
        """A chunk's bytes, or None if it is absent."""
        if not self._tables:
            return read_object(self._store, self.key_of(index), self._most)
        place, index = zip(*map(divmod, index, self._spans[0]))
        key, span = self.key_of(place), None
        for level, table in enumerate(self._tables):
            place, index = zip(*map(divmod, index, self._spans[level + 1]))
            was_kept = (key, level, span) in self._kept
            if (entries := self._entries(key, level, span)) is None:
                return None
            if (span := _within(span, table, entries[place])) is None:
                if was_kept:
                    self._part(key, 0, 1)
                return None
        assert span is not None
        if span[1] > self._most:
            raise self._layout.decoder.stored_size.excess()
        return self._part(key, *span)

    def allow_repair(self, index: tuple[int, ...]) -> None:
        if isinstance(self._store, Folder) and not self._tables:
            self._store.allow_repair(self.key_of(index))

    def _part(self, key: str, start: int, count: int) -> bytes:
        """Some bytes of a shard that was there."""
        stored = self._store.read(key, start, count)
        if stored is None:
            raise OSError(f"the shard {key} was deleted after the store was opened; open it again")
        if len(stored) != count:
            raise OSError(f"the shard {key} is truncated")
        return stored

    def _entries(self, key: str, level: int, span: Span | None) -> np.ndarray | None:
        """The index of the shard at `key`, or of the one that lies at `span` in it."""
        if (entries := self._kept.get((key, level, span))) is not None:
            return entries
        table = self._tables[level]
        if table.nbytes > most_metadata_bytes() and self._store.exists(key):
            raise OSError(
                f"the index of the shard {key} takes {format_size(table.nbytes)}, which is over a quarter of "
                "host_memory. Raise that with gpuslab.configure(host_memory=...)"
            )
        if span is not None:
            stored = self._part(key, span[0] + table.start_in(span[1]), table.nbytes)
        elif (found := self._store.read(key, -table.nbytes if table.is_at_end else 0, table.nbytes)) is None:
            return None
        elif len(stored := found) < table.nbytes:
            raise OSError(f"the shard {key} is truncated")
        entries = table.decoder.decode(stored)
        if not self._may_change:
            if self._kept_bytes > _INDEXES_KEPT:
                self._kept, self._kept_bytes = {}, 0
            self._kept[key, level, span] = entries
            self._kept_bytes += table.nbytes + _BOOKKEEPING_BYTES
        return entries

    def count_absent(self) -> int:
        """The number of absent chunks in a local store. It takes as long as listing those that are stored."""
        store, layout = self._store, self._layout
        assert isinstance(store, (Folder, Zipped))
        parts = [*layout.key_prefix, *["(0|[1-9][0-9]*)"] * len(layout.shape)]
        pattern, stored = re.compile(re.escape(layout.key_separator).join(parts)), 0
        for name in store.keys_under(self._key, len(parts) if layout.key_separator == "/" else 1):
            if match := pattern.fullmatch(name):
                left = _left(self._counts, list(map(int, match.groups())), self._spans[0])
                key = joined(self._key, name)
                # A shrunk array leaves chunks beyond its edge. Reading a link to nothing raises.
                if min(left) > 0 and (store.exists(key) or store.read(key, 0, 1) is not None):
                    stored += self._count_in(key, 0, None, left) if self._tables else 1
        return math.prod(self._counts) - stored

    def _count_in(self, key: str, level: int, span: Span | None, left: Sequence[int]) -> int:
        """The chunks in a shard, of which the first `left` along each axis are in the array."""
        table, spans = self._tables[level], self._spans[level + 1]
        if (entries := self._entries(key, level, span)) is None:
            return 0
        entries = entries[tuple(slice(-(-count // each)) for count, each in zip(left, spans))]
        is_there = (entries != np.uint64(ABSENT)).any(-1)
        if level + 1 < len(self._tables):
            return sum(
                self._count_in(key, level + 1, _within(span, table, entries[tuple(at)]), _left(left, at, spans))
                for at in np.argwhere(is_there).tolist()
            )
        if len(there := entries[is_there]) and (last := _within(span, table, there[there[:, 0].argmax()])):
            self._part(key, sum(last) - 1, 1)  # finds a truncated shard
        return len(there)


def _within(shard: Span | None, table: ShardIndex, entry: np.ndarray) -> Span | None:
    """An entry's span in the stored object. The offsets in a nested shard count from its own start."""
    span = table.span(entry, shard and shard[1])
    return (shard[0] + span[0], span[1]) if shard and span else span


def _left(counts: Sequence[int], place: Sequence[int], spans: Sequence[int]) -> list[int]:
    return [count - k * span for count, k, span in zip(counts, place, spans)]
