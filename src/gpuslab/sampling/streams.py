"""An epoch's rows in the order that they are read: block by block, before windows mix them."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from gpuslab.sampling.order import Order
from gpuslab.sampling.permutations import key_of, permuted, spread


class Stream(Protocol):
    length: int

    def rows(self, start: int, stop: int) -> np.ndarray: ...


def stream_of(order: Order, epoch: int) -> Stream:
    key = key_of(order.seed, epoch, "blocks")
    if not order.shuffle:
        return _Stored(order.n_rows) if order.subset is None else _Listed(order.subset)
    if order.blocking.block_rows == 1:
        return _Permuted(order, key)
    return _Blocks(order, key) if order.subset is None else _Listed(_subset_by_blocks(order.subset, order, key))


class _Stored:
    def __init__(self, length: int) -> None:
        self.length = length

    def rows(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop, dtype=np.int64)


class _Listed:
    def __init__(self, rows: np.ndarray) -> None:
        self.length = len(rows)
        self._rows = rows

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._rows[start:stop]


class _Permuted:
    def __init__(self, order: Order, key: int) -> None:
        self.length = order.n_rows
        self._subset = order.subset
        self._key = key

    def rows(self, start: int, stop: int) -> np.ndarray:
        chosen = permuted(np.arange(start, stop), self.length, self._key)
        return chosen if self._subset is None else self._subset[chosen]


class _Blocks:
    """Whole blocks in a spread order. The rows left at both ends form one short block, put in at a random place."""

    def __init__(self, order: Order, key: int) -> None:
        self.length = order.n_rows
        self._size, self._offset, _ = order.blocking
        self._key = key
        self._n_blocks, self._short_size = divmod(self.length, self._size)
        self._short_start = key_of(key, "short block") % (self._n_blocks + 1) * self._size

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
        shifts = (spread(turns, self._n_blocks, self._key) - turns) * self._size
        return np.arange(start, stop) + np.repeat(shifts, np.diff(edges.clip(start, stop)))


def _subset_by_blocks(subset: np.ndarray, order: Order, key: int) -> np.ndarray:
    """`subset` is sorted. A row's second copies form blocks of their own, and so on, or they would share a window."""
    positions = np.arange(len(subset))
    copy_number = positions - np.searchsorted(subset, subset)
    by_copy = np.argsort(copy_number, kind="stable")
    rows, copy_number = subset[by_copy], copy_number[by_copy]
    blocks = (rows - order.blocking.block_offset) // order.blocking.block_rows
    starts = np.flatnonzero(np.append(True, (np.diff(blocks) != 0) | (np.diff(copy_number) != 0)))
    drawn = spread(np.arange(len(starts)), len(starts), key)
    sizes = np.diff(starts, append=len(rows))[drawn]
    return rows[positions + np.repeat(starts[drawn] - (np.cumsum(sizes) - sizes), sizes)]
