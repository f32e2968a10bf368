"""Putting the results of a pass's pieces together, on the host."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from gpuslab.common.moments import Moments
from gpuslab.common.ram import require_ram

ADD, ARGMAX, DEVIATIONS, LOG_SUM_EXP, TOP = "add", "argmax", "deviations", "logaddexp", "top"


def total_for(kind: str) -> Total | Top:
    return Top() if kind == TOP else Total(kind)


class Total:
    """A reduction so far. `kind` is ARGMAX, DEVIATIONS or the name of a ufunc. The result is the first of `parts`.

    ARGMAX's parts are the positions and the values there. Those of DEVIATIONS are `Moments`.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.parts: Sequence[Any] = ()

    def add(self, parts: Sequence[Any]) -> None:
        """Add a piece's parts. Those of a single piece stay where they are, which may be the device."""
        if not self.parts:
            self.parts = parts
            return
        old, new = [list(map(np.asarray, each)) for each in (self.parts, parts)]
        with np.errstate(all="ignore"):  # Theano's reductions don't warn either
            if self._kind == ARGMAX:
                self.parts = _larger(*old, *new)
            elif self._kind == DEVIATIONS:
                self.parts = Moments(*old).pooled(Moments(*new))
            else:
                wide = np.promote_types(old[0].dtype, np.float64) if old[0].dtype.kind in "fc" else old[0].dtype
                self.parts = [getattr(np, self._kind)(old[0], new[0], dtype=wide)]


def _larger(position: np.ndarray, value: np.ndarray, other_position: np.ndarray, other: np.ndarray) -> list[np.ndarray]:
    """The position and value of the larger. As in NumPy, NaN is the largest, and the first of equals counts."""
    is_nan, other_is_nan = value != value, other != other
    is_tie = (other == value) | (is_nan & other_is_nan)
    wins = np.where(is_tie, other_position < position, (other > value) | other_is_nan)
    return [np.where(wins, other_position, position), np.where(wins, other, value)]


class Top:
    """The top rows so far. Its parts are the result, the values and the keys, with those rows last, and then k."""

    def __init__(self) -> None:
        self._pieces: list[list[np.ndarray]] = []
        self._k = self._n_rows = 0

    def add(self, parts: Sequence[Any]) -> None:
        piece, self._k = list(map(np.asarray, parts[:3])), int(parts[3])
        if not self._pieces and abs(self._k) > piece[0].shape[-1]:
            shape = (*piece[0].shape[:-1], abs(self._k))
            nbytes = 2 * math.prod(shape) * sum(part.itemsize for part in piece)
            require_ram(nbytes, f"The end of a sort, of shape {shape},", "Take fewer rows, or fewer queries at a time.")
        self._pieces.append(piece)
        self._n_rows += piece[0].shape[-1]
        if self._n_rows >= 2 * abs(self._k):  # no sooner, or a large k would be sorted again for each piece
            self._merge()

    @property
    def parts(self) -> Sequence[np.ndarray]:
        self._merge()
        return self._pieces[0]

    def _merge(self) -> None:
        if len(self._pieces) > 1:
            joined = [np.concatenate(each, -1) for each in zip(*self._pieces)]
            places = top_places(joined[1], joined[2], self._k)
            self._pieces, self._n_rows = [[np.take_along_axis(each, places, -1) for each in joined]], places.shape[-1]


def top_places(values: np.ndarray, keys: np.ndarray, k: int) -> np.ndarray:
    """The places of the k largest values along the last axis, or of the -k smallest, the most extreme first.

    NaN is the largest, and equal values are ordered by their keys.
    """
    *others, length = values.shape
    count = min(abs(k), length)
    if not count:
        return np.empty((*others, 0), np.int64)
    lines, keys = values.reshape(-1, length), np.broadcast_to(keys, values.shape).reshape(-1, length)
    rank = length - count if k > 0 else count - 1
    bound = np.partition(lines, rank)[:, [rank]]
    with np.errstate(invalid="ignore"):  # only what isn't beyond the bound is sorted, which includes its ties
        line, place = np.divmod(np.flatnonzero(~(lines < bound if k > 0 else lines > bound)), length)
    place = place[np.lexsort((keys[line, place], lines[line, place], line))]
    edges = np.searchsorted(line, np.arange(len(lines)), "right" if k > 0 else "left")[:, None]
    return place[edges - 1 - np.arange(count) if k > 0 else edges + np.arange(count)].reshape(*others, count)
