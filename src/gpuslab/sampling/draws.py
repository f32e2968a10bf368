"""Which rows make up an epoch that isn't one pass: draws by weight, or the next stretch of endless shuffled passes."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from gpuslab.pickles import stable_name
from gpuslab.sampling.permutations import key_of, permuted, random_bits

_RANGE_DRAWS_BITS = 14  # decides the order, so it stays as it is
_AT_ONCE = 2**15


@stable_name
class Draws:
    """Each epoch's choice of `size` candidates, which are all rows or the entries of a subset.

    `weights` has one for each candidate. They are finite, none is negative, and one at least is positive.
    """

    _latest: tuple[tuple[int, int, bool], np.ndarray] | None = None

    def __init__(self, n_candidates: int, size: int, weights: np.ndarray | None) -> None:
        self.n_candidates, self.size = n_candidates, size
        self.edges = None if weights is None else _edges(weights)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_latest": None}

    def of_epoch(self, seed: int, epoch: int, shuffle: bool) -> np.ndarray:
        """The candidates' numbers. They ascend, except where passes in stored order begin again."""
        if (latest := self._latest) is None or latest[0] != (seed, epoch, shuffle):
            self._latest = latest = None  # or two lists are alive at once
            if self.edges is not None:
                chosen = _by_weight(self.edges, self.size, key_of(seed, epoch, "draws"))
            elif shuffle:
                chosen = _of_shuffled_passes(self.n_candidates, epoch * self.size, self.size, seed)
            else:
                chosen = (np.arange(self.size) + epoch * self.size % self.n_candidates) % self.n_candidates
            chosen.flags.writeable = False
            self._latest = latest = (seed, epoch, shuffle), chosen
        return latest[1]


def _edges(weights: np.ndarray) -> np.ndarray:
    """Where each candidate's part of the numbers from 0 to 1 ends. A weight of 0 has an empty part."""
    with np.errstate(under="ignore"):
        edges = np.divide(weights, weights.max(), dtype=np.result_type(weights, np.float64)).astype(float, copy=False)
        np.cumsum(edges, out=edges)  # of values up to 1, so it can't overflow
        edges /= edges[-1]
    return edges


def _by_weight(edges: np.ndarray, size: int, key: int) -> np.ndarray:
    """Draws by weight. Each is a point from 0 to 1, and gets one of some equal ranges first, to spare a long sort."""
    range_bits = (size >> _RANGE_DRAWS_BITS).bit_length()
    counts = np.zeros(2**range_bits, np.int64)
    for positions in _parts(0, size):
        counts += np.bincount(random_bits(positions, range_bits, key), minlength=len(counts))
    chosen, start, bits = np.empty(size, np.int64), 0, 53 - range_bits
    for number, stop in enumerate(np.cumsum(counts).tolist()):
        within = random_bits(np.arange(start, stop), bits, key_of(key, "within"))
        within = within[np.argsort((within >> (bits - 16)).astype(np.uint16), kind="stable")]  # for a quick search
        first, last = edges.searchsorted(np.array([number, number + 1]) / len(counts), "right")
        found = edges[first:last].searchsorted((within + (number << bits)) * 2.0**-53, "right")
        chosen[start:stop], start = first + np.sort(found, kind="stable"), stop
    return chosen


def _of_shuffled_passes(length: int, start: int, size: int, seed: int) -> np.ndarray:
    """Positions `start` to `start + size` of endless permutations of `range(length)`, sorted."""
    n_first = min(size, -start % length)
    n_whole, n_last = divmod(size - n_first, length)
    parts = [np.arange(length).repeat(n_whole)] if n_whole else []
    for begin, count in (start, n_first), (start + size - n_last, n_last):
        number, first = divmod(begin, length)
        parts += [permuted(some, length, key_of(seed, number, "pass")) for some in _parts(first, first + count)]
    chosen = np.concatenate(parts)
    chosen.sort()
    return chosen


def _parts(start: int, stop: int) -> Iterator[np.ndarray]:
    """These positions, in parts whose temporaries stay in the processor's cache."""
    return (np.arange(at, min(at + _AT_ONCE, stop)) for at in range(start, stop, _AT_ONCE))
