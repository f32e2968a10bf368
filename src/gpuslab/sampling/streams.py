"""An epoch's rows in the order that they are read: block by block, before shuffle buffers mix them."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from gpuslab.common.cached import cached_property
from gpuslab.sampling.order import Order
from gpuslab.sampling.permutations import key_of, permuted, spread

# These decide the order, so they stay as they are. A shuffle buffer of draws has about this many portions.
_FEWEST_PORTIONS, _USUAL_PORTIONS, _MOST_PORTIONS = 16, 32, 256
_MOST_PLACED_ROWS = 2**22  # more windows than this lie so close that those with close numbers overlap too

_ROWS_AT_ONCE = 2**17  # each of NumPy's calls may have to wait for the GIL, so few and long ones are best
_TURNS_AT_ONCE = 2048  # several buffers' blocks, which take little longer to draw than one buffer's


class Stream(Protocol):
    """A list of rows, of which any part can be worked out alone."""

    length: int

    def rows(self, start: int, stop: int) -> np.ndarray: ...


def stream_of(order: Order, epoch: int, world: int) -> Stream:
    """An epoch's stream. `world` is the number of ranks that the epoch began with."""
    return _Drawn(order, epoch, world) if order.draws else _one_pass(order, key_of(order.seed, epoch, "blocks"))


def subset_of(order: Order, epoch: int) -> np.ndarray | None:
    """The rows of this epoch, or None for all. Under a shuffle they ascend."""
    if order.draws is None:
        return order.subset
    chosen = order.draws.of_epoch(order.seed, epoch, order.shuffle)
    return chosen if order.subset is None else order.subset[chosen]


def _one_pass(order: Order, key: int) -> Stream:
    if not order.shuffle:
        return _Stored(order.n_rows) if order.subset is None else _Listed(order.subset)
    if order.blocking.block_rows == 1:
        return _Permuted(order, key)
    if order.subset is None and not (order.places and order.n_rows <= _MOST_PLACED_ROWS):
        return _Blocks(order, key)
    return _Listed(_subset_by_blocks(np.arange(order.n_rows) if order.subset is None else order.subset, order, key))


class _Stored:
    """All rows in stored order."""

    def __init__(self, length: int) -> None:
        self.length = length

    def rows(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop, dtype=np.int64)


class _Listed:
    """The rows of a vector, in its order."""

    def __init__(self, rows: np.ndarray) -> None:
        self.length = len(rows)
        self._rows = rows

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._rows[start:stop]


class _Permuted:
    """A true permutation of all rows, or of a subset."""

    def __init__(self, order: Order, key: int) -> None:
        self.length = order.n_rows
        self._subset = order.subset
        self._key = key
        self._drawn = 0, np.empty(0, np.int64)  # a position, and the rows from that one on

    def rows(self, start: int, stop: int) -> np.ndarray:
        first, drawn = self._drawn
        if start < first or stop > first + len(drawn):
            positions = np.arange(start, min(max(stop, start + _ROWS_AT_ONCE), self.length))
            self._drawn = first, drawn = start, permuted(positions, self.length, self._key)
        chosen = drawn[start - first : stop - first]
        return chosen if self._subset is None else self._subset[chosen]


class _Blocks:
    """Whole blocks in a spread order. The rows left at both ends form one short block, put in at a random place."""

    def __init__(self, order: Order, key: int) -> None:
        self.length = order.n_rows
        self._size, self._offset, _ = order.blocking
        self._key = key
        self._n_blocks, self._short_size = divmod(self.length, self._size)
        self._short_start = key_of(key, "short block") % (self._n_blocks + 1) * self._size
        self._drawn = 0, np.empty(0, np.int64)  # a turn, and the blocks from that one on

    def rows(self, start: int, stop: int) -> np.ndarray:
        short_start, short_stop = self._short_start, self._short_start + self._short_size
        parts = [
            self._whole_blocks(start, min(stop, short_start)),
            np.arange(max(start, short_start), min(stop, short_stop)) - short_start + self._n_blocks * self._size,
            self._whole_blocks(max(start, short_stop) - self._short_size, stop - self._short_size),
        ]
        rows = np.concatenate(parts)
        return (rows + self._offset) % self.length if self._offset else rows

    def _whole_blocks(self, start: int, stop: int) -> np.ndarray:
        if start >= stop:
            return np.empty(0, np.int64)
        turns = np.arange(start // self._size, -(-stop // self._size))
        edges = np.append(turns, turns[-1] + 1) * self._size
        shifts = (self._blocks(int(turns[0]), int(turns[-1]) + 1) - turns) * self._size
        return np.arange(start, stop) + np.repeat(shifts, np.diff(edges.clip(start, stop)))

    def _blocks(self, start: int, stop: int) -> np.ndarray:
        """The blocks that are read in these turns."""
        first, blocks = self._drawn
        if start < first or stop > first + len(blocks):
            turns = np.arange(start, min(max(stop, start + _TURNS_AT_ONCE), self._n_blocks))
            self._drawn = first, blocks = start, spread(turns, self._n_blocks, self._key)
        return blocks[start - first : stop - first]


class _Drawn:
    """An epoch's draws. They are listed only when rows are asked for, since many callers want the length alone."""

    def __init__(self, order: Order, epoch: int, world: int) -> None:
        self.length = order.n_rows
        self._order, self._epoch, self._world = order, epoch, world

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._stream.rows(start, stop)

    @cached_property
    def _stream(self) -> Stream:
        order, key = self._order, key_of(self._order.seed, self._epoch, "blocks")
        order = order._replace(subset=subset_of(order, self._epoch))
        is_in_blocks = order.shuffle and order.blocking.block_rows > 1
        return _Portions(order, self._world, key) if is_in_blocks else _one_pass(order, key)


class _Portions:
    """Draws in a spread order of portions. A portion is a block's draws with their repeats, so it is decoded once.

    A heavy block would fill a buffer alone, so its draws are dealt in turn to several portions. Light blocks share one.
    """

    def __init__(self, order: Order, world: int, key: int) -> None:
        assert order.subset is not None and order.draws is not None
        self.length, self._rows, places = order.n_rows, order.subset, order.subset
        if order.places:
            by_place = np.argsort(places := order.places(self._rows), kind="stable")
            self._rows, places = self._rows[by_place], places[by_place]
        block_rows, offset, window_rows = order.blocking
        buffer_rows = min(window_rows, self.length // world)
        usual = block_rows * self.length // order.draws.n_candidates
        largest = min(usual * 3 // 2, max(block_rows * 3 // 2, buffer_rows // _FEWEST_PORTIONS))
        largest = max(1, largest, buffer_rows // _USUAL_PORTIONS)

        starts = _run_starts((places - offset) // block_rows)
        starts = starts[_run_starts(starts // max(1, buffer_rows // _MOST_PORTIONS))]
        sizes = np.diff(starts, append=self.length)
        counts = -(-sizes // largest)
        drawn = spread(np.arange(counts.sum()), int(counts.sum()), key)
        group = np.arange(len(counts)).repeat(counts)[drawn]
        turn = drawn - (np.cumsum(counts) - counts)[group]
        self._firsts, self._strides = starts[group] + turn, counts[group]
        self._edges = np.append(0, np.cumsum(-((turn - sizes[group]) // self._strides)))

    def rows(self, start: int, stop: int) -> np.ndarray:
        first, last = self._edges.searchsorted([start, stop], "right")
        edges, strides = self._edges[first - 1 : last], self._strides[first - 1 : last]
        sizes = np.diff(edges.clip(start), append=stop)[: len(strides)]
        origins = self._firsts[first - 1 : last] - edges[: len(strides)] * strides
        return self._rows[origins.repeat(sizes) + np.arange(start, stop) * strides.repeat(sizes)]


def _run_starts(values: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(True, values[1:] != values[:-1]))


def _subset_by_blocks(subset: np.ndarray, order: Order, key: int) -> np.ndarray:
    """A sorted subset in shuffled blocks. Second copies of rows have blocks of their own, or would share a buffer."""
    positions = np.arange(len(subset))
    copy_number = positions - np.searchsorted(subset, subset)
    places = order.places(subset) if order.places else subset
    by_copy = np.lexsort((places, copy_number)) if order.places else np.argsort(copy_number, kind="stable")
    rows, copy_number = subset[by_copy], copy_number[by_copy]
    blocks = (places[by_copy] - order.blocking.block_offset) // order.blocking.block_rows
    starts = np.flatnonzero(np.append(True, (np.diff(blocks) != 0) | (np.diff(copy_number) != 0)))
    drawn = spread(np.arange(len(starts)), len(starts), key)
    sizes = np.diff(starts, append=len(rows))[drawn]
    return rows[positions + np.repeat(starts[drawn] - (np.cumsum(sizes) - sizes), sizes)]
