"""Batches of sequences with like lengths.

Every epoch is cut into batches at the same places, so their number and the worst of them are known beforehand. What
changes is which sequences fall in each, and the order of the batches.
"""

from __future__ import annotations

import heapq
from typing import Iterator, Sequence

import numpy as np

from gpuslab.common.cached import cached_property
from gpuslab.pickles import stable_name
from gpuslab.sampling.draws import Draws
from gpuslab.sampling.permutations import key_of, shuffled

# These decide the order, so they stay as they are.
_UNIT, _JITTER = 1024, 41  # a sequence is sorted as if up to 4% longer
_MOST_WASTE = 20  # a twentieth of the elements, before the jitter's share
_FEWEST_TO_SPLIT = 8


@stable_name
class Buckets:
    """The division of sequences into batches of like lengths.

    `lengths` has a vector for each ragged array. With `drop`, those that fill no batch are drawn anew each epoch.
    """

    def __init__(
        self, lengths: Sequence[np.ndarray], shuffle: bool | str, batch_size: int, max_tokens: int | None, drop: bool
    ) -> None:
        self.lengths, self.shuffle, self.batch_size, self.max_tokens = lengths, shuffle, batch_size, max_tokens
        self._keys = np.maximum(np.max(lengths, axis=0), 1)
        self._n_dropped = self._n_rows % batch_size if drop else 0
        self.edges = _cut(self._bounds(self._keys), batch_size, max_tokens)
        if shuffle is True and not drop and len(self.edges) > _FEWEST_TO_SPLIT:
            self.edges = self._with_less_padding(self.edges)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def with_max_tokens(self, max_tokens: int) -> Buckets:
        return Buckets(self.lengths, self.shuffle, self.batch_size, max_tokens, False)

    @property
    def _n_rows(self) -> int:
        return len(self._keys)

    def _with_less_padding(self, edges: np.ndarray) -> np.ndarray:
        return _split_wasteful(self._keys[self._by_length], edges)

    def _unsorted(self, seed: int, epoch: int) -> np.ndarray:
        """The positions of an epoch's sequences, before like lengths are put together."""
        return shuffled(self._n_rows, key_of(seed, epoch, "rows")) if self.shuffle else np.arange(self._n_rows)

    @cached_property
    def _by_length(self) -> np.ndarray:
        return np.argsort(self._keys, kind="stable")

    def _bounds(self, lengths: np.ndarray) -> np.ndarray:
        """The greatest of these lengths that each position can have in any epoch."""
        if self.shuffle is not True:
            kept = lengths[: len(lengths) - self._n_dropped]
            return np.full_like(kept, lengths.max()) if self.shuffle else kept
        keys = self._keys[self._by_length]
        reach = np.searchsorted(keys, keys[self._n_dropped :] * (_UNIT + _JITTER) // _UNIT, "right")
        return np.maximum.accumulate(lengths[self._by_length])[reach - 1]

    def extents(self) -> tuple[np.ndarray, np.ndarray]:
        """Each batch's rows, and its greatest padded length in each array."""
        longest = [np.maximum.reduceat(self._bounds(lengths), self.edges[:-1]) for lengths in self.lengths]
        return np.diff(self.edges), np.maximum(np.transpose(longest), 1)

    def batch_order(self, seed: int, epoch: int) -> np.ndarray:
        return shuffled(len(self), key_of(seed, epoch, "batches")) if self.shuffle else np.arange(len(self))

    def batches(self, seed: int, epoch: int, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """The positions of the sequences in these batches."""
        order = self._unsorted(seed, epoch)[: self._n_rows - self._n_dropped]
        if self.shuffle is True:
            keys = self._keys[order]
            jitter = keys * _JITTER * (np.arange(len(order)) * _UNIT // len(order)) // _UNIT
            order = order[np.argsort(keys * _UNIT + jitter, kind="stable")]
        return (order[self.edges[number] : self.edges[number + 1]] for number in numbers)


@stable_name
class DrawnBuckets(Buckets):
    """The buckets of an epoch's draws. The longest sequence may fall in any batch, and so bounds the rows of all."""

    def __init__(
        self,
        draws: Draws,
        lengths: Sequence[np.ndarray],
        shuffle: bool | str,
        batch_size: int,
        max_tokens: int | None,
        drop: bool,
    ) -> None:
        self._draws = draws
        super().__init__(lengths, shuffle, batch_size, max_tokens, drop)

    def with_max_tokens(self, max_tokens: int) -> Buckets:
        return DrawnBuckets(self._draws, self.lengths, self.shuffle, self.batch_size, max_tokens, False)

    @property
    def _n_rows(self) -> int:
        return self._draws.size

    def _with_less_padding(self, edges: np.ndarray) -> np.ndarray:
        return edges

    def _unsorted(self, seed: int, epoch: int) -> np.ndarray:
        return self._draws.of_epoch(seed, epoch, bool(self.shuffle))[super()._unsorted(seed, epoch)]

    def _bounds(self, lengths: np.ndarray) -> np.ndarray:
        return np.broadcast_to(lengths.max(), self._n_rows - self._n_dropped)


def _cut(bounds: np.ndarray, batch_size: int, max_tokens: int | None) -> np.ndarray:
    if max_tokens is None:
        return np.append(np.arange(0, len(bounds), batch_size), len(bounds))
    edges = [0]
    while (start := edges[-1]) < len(bounds):
        longest = np.maximum.accumulate(bounds[start : start + min(batch_size, max_tokens // bounds[start])])
        edges.append(start + int(np.searchsorted(longest * np.arange(1, len(longest) + 1), max_tokens, "right")))
    return np.array(edges)


def _split_wasteful(keys: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The edges, with wasteful batches split. One of the longest sequences can hold most of an epoch's padding."""

    def best_split(start: int, stop: int) -> tuple[int, int, int, int]:
        saved = (keys[stop - 1] - keys[start:stop]) * np.arange(1, stop - start + 1)
        return -int(saved.max()), start, start + int(saved.argmax()) + 1, stop

    excess = int((keys[edges[1:] - 1] * np.diff(edges)).sum() - keys.sum() - keys.sum() // _MOST_WASTE)
    splits = sorted(map(best_split, edges[:-1], edges[1:])) if excess > 0 else []
    added = []
    while excess > 0:
        change, start, middle, stop = heapq.heappop(splits)
        excess += change
        added.append(middle)
        heapq.heappush(splits, best_split(start, middle))
        heapq.heappush(splits, best_split(middle, stop))
    return np.union1d(edges, np.array(added, np.int64))
