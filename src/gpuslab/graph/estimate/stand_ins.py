"""What an estimate assumes for a feed's variables, whose values change from batch to batch.

Each is called with a batch's rows and its sequences' lengths, or with None and () for the feed's largest batch.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from gpuslab.pickles import stable_name


@stable_name
def zero(rows: int | None, lengths: Sequence[int]) -> np.ndarray:
    return np.zeros((), np.int64)


@stable_name
class BatchSize(NamedTuple):
    """The stand-in for a feed's batch size."""

    usual: int

    def __call__(self, rows: int | None, lengths: Sequence[int]) -> np.ndarray:
        return np.array(rows or self.usual, np.int64)


@stable_name
class Staged(NamedTuple):
    """The stand-in for one of a feed's inputs. It gives the shape of a piece."""

    rows: int
    row_shape: tuple[int, ...]
    sequence: tuple[int, int] | None = None  # which of the feed's sequences this is, and its padded length
    time_major: bool = False

    def __call__(self, rows: int | None, lengths: Sequence[int]) -> tuple[int, ...]:
        leading = [rows or self.rows]
        if self.sequence:
            number, usual = self.sequence
            leading.insert(not self.time_major, lengths[number] if lengths else usual)
        return (*leading, *self.row_shape)
