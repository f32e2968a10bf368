"""Putting the results of a pass's pieces together, on the host."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from gpuslab.common.moments import Moments

ADD, ARGMAX, DEVIATIONS, LOG_SUM_EXP = "add", "argmax", "deviations", "logaddexp"


class Total:
    """A reduction so far. `kind` is ARGMAX, DEVIATIONS or the name of a ufunc. The result is the first of `parts`.

    ARGMAX's parts are the positions and the values there. Those of DEVIATIONS are `Moments`.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.parts: Sequence[Any] = ()

    def add(self, parts: Sequence[Any]) -> None:
        """The parts of a single piece stay where they are, which may be the device."""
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


def _larger(position: Any, value: Any, other_position: Any, other: Any) -> list[Any]:
    """As in NumPy, NaN is the largest, and of equal values the first counts."""
    is_nan, other_is_nan = value != value, other != other
    is_tie = (other == value) | (is_nan & other_is_nan)
    wins = np.where(is_tie, other_position < position, (other > value) | other_is_nan)
    return [np.where(wins, other_position, position), np.where(wins, other, value)]
