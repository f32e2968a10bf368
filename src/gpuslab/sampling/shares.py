"""Dividing an epoch's stream among ranks, mixing each stretch in shuffle buffers, and dividing the rest anew."""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np

from gpuslab.sampling.order import Order
from gpuslab.sampling.permutations import key_of, shuffled
from gpuslab.sampling.streams import Stream, stream_of


def split_epoch(order: Order, epoch: int, world: int, earlier: Sequence[Sequence[int]] = ()) -> Split:
    """An epoch's split. `earlier` has a (world, rows that each rank took) for each run of it with other ranks."""
    stream = stream_of(order, epoch, earlier[0][0] if earlier else world)
    for stage, (earlier_world, rows_taken) in enumerate(earlier):
        stream = _Remainder(Split(stream, order, epoch, stage, earlier_world), rows_taken)
    return Split(stream, order, epoch, len(earlier), world)


def share_size(n_rows: int, rank: int, world: int, equal_shards: bool) -> int:
    return n_rows // world + (not equal_shards and rank < n_rows % world)


class Split:
    """A stream's division: each rank has one stretch, which fills shuffle buffers of nearly equal size."""

    def __init__(self, stream: Stream, order: Order, epoch: int, stage: int, world: int) -> None:
        self.world = world
        self._stream = stream
        self._order = order
        self._key = key_of(order.seed, epoch, stage, "windows")
        # The rows that equal shares leave over: a gap in the stream that moves with the epoch.
        self.gap = stream.length % world if order.equal_shards else 0
        self._dealt = stream.length - self.gap
        self._gap_start = self._dealt - epoch * self.gap % (self._dealt + 1)

    def size(self, rank: int) -> int:
        return share_size(self._dealt, rank, self.world, equal_shards=False)

    def largest_buffer(self, rank: int) -> int:
        return -(-self.size(rank) // max(1, self._n_buffers(rank)))

    def left_over(self) -> np.ndarray:
        return self._stream.rows(self._gap_start, self._gap_start + self.gap)

    def unmixed(self, rank: int, start: int, stop: int) -> np.ndarray:
        """Part of a rank's stretch in the order of the stream."""
        first = rank * (self._dealt // self.world) + min(rank, self._dealt % self.world)
        start, stop = first + start, first + stop
        if self.gap == 0 or stop <= self._gap_start:
            return self._stream.rows(start, stop)
        split = max(start, self._gap_start)
        return np.concatenate([self._stream.rows(start, split), self._stream.rows(split + self.gap, stop + self.gap)])

    def buffers(self, rank: int, start: int, stop: int) -> Iterator[np.ndarray]:
        """The rank's rows from position `start` to `stop`, in the order that it serves them, a buffer at a time."""
        while start < stop:
            first, last = self._buffer_at(rank, start)
            yield self.unmixed(rank, first, last)[self._mixing(rank, first, last)[start - first : stop - first]]
            start = last

    def not_taken(self, rank: int, taken: int, start: int, stop: int) -> np.ndarray:
        """Part of what follows the rank's first `taken` rows, put back in the order of the stream."""
        first, last = self._buffer_at(rank, taken)
        start, stop = taken + start, taken + stop
        if start >= last:
            return self.unmixed(rank, start, stop)
        rest_of_buffer = self.unmixed(rank, first, last)[np.sort(self._mixing(rank, first, last)[taken - first :])]
        return np.append(rest_of_buffer[start - taken : stop - taken], self.unmixed(rank, last, max(last, stop)))

    def _n_buffers(self, rank: int) -> int:
        return -(-self.size(rank) // self._order.blocking.window_rows)

    def _buffer_at(self, rank: int, position: int) -> tuple[int, int]:
        size, count = self.size(rank), self._n_buffers(rank)
        number = ((position + 1) * count - 1) // size
        return number * size // count, (number + 1) * size // count

    def _mixing(self, rank: int, first: int, last: int) -> np.ndarray:
        return (
            shuffled(last - first, key_of(self._key, rank, first)) if self._order.shuffle else np.arange(last - first)
        )


class _Remainder:
    """The stream of the rows that no rank has served: each rank's rest in turn, then those left over."""

    def __init__(self, split: Split, taken: int) -> None:
        self._split = split
        self._taken = taken
        self._edges = np.cumsum([0, *(max(0, split.size(rank) - taken) for rank in range(split.world))]).tolist()
        self.length = self._edges[-1] + split.gap

    def rows(self, start: int, stop: int) -> np.ndarray:
        parts = [
            self._split.not_taken(rank, self._taken, max(start, first) - first, min(stop, last) - first)
            for rank, (first, last) in enumerate(zip(self._edges, self._edges[1:]))
            if max(start, first) < min(stop, last)
        ]
        end = self._edges[-1]
        left_over = self._split.left_over() if stop > end else np.empty(0, np.int64)
        return np.concatenate([*parts, left_over[max(0, start - end) : max(0, stop - end)]])
