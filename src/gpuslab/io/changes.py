"""Noticing that the user has changed a borrowed array, by comparing a sample of it."""

from __future__ import annotations

import math

import numpy as np

from gpuslab.common.sizes import KiB
from gpuslab.io.reads import read_rows
from gpuslab.sources.view import View

_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly and match no period in the data


class ChangeDetector:
    """Compares a large sample at each pass, and a small one at each jump, as shuffled passes have no visible start."""

    def __init__(self, view: View, rows_served: int) -> None:
        in_memory = view.in_memory is not None
        self._quick = _Sample(view, 16 * KiB, 512 if in_memory else 3)
        self._thorough = _Sample(view, 256 * KiB, 64 * KiB if in_memory else 16)
        self._n_rows = view.shape[0]
        self._rows_served = rows_served
        self._next_row = -1

    def has_changed(self, first_row: int, n_rows: int) -> bool:
        """Call before serving rows. After True, make a new detector."""
        continues, self._next_row = first_row == self._next_row, first_row + n_rows
        pass_is_over = self._rows_served >= self._n_rows
        self._rows_served = n_rows if pass_is_over else self._rows_served + n_rows
        if pass_is_over or first_row == 0:
            return self._thorough.differs()
        return not continues and self._quick.differs()


class _Sample:
    def __init__(self, view: View, nbytes: int, most_rows: int) -> None:
        n_rows = view.shape[0]
        count = min(max(16, nbytes // view.row_bytes), most_rows)
        spread = np.unique((np.arange(count) * _GOLDEN % 1 * (n_rows - 1)).astype(np.int64))
        self._rows = np.arange(n_rows) if n_rows <= count else np.append(spread, n_rows - 1)
        self._view = _thinned(view, max(nbytes // len(self._rows), 4 * KiB))
        self._values = self._read()

    def differs(self) -> bool:
        return self._read() != self._values

    def _read(self) -> bytes:
        array = self._view.in_memory
        return (read_rows(self._view, self._rows) if array is None else array[self._rows]).tobytes()


def _thinned(view: View, row_bytes: int) -> View:
    if view.source.chunks:  # one chunk's columns
        widths = [size for axis, size in enumerate(view.source.chunks) if axis and axis not in view.dropped]
        return view.sliced([slice(None), *map(slice, widths)])
    return middle_of_rows(view, row_bytes)


def middle_of_rows(view: View, row_bytes: int) -> View:
    """About this much of each row, from its middle, since images often have blank edges. Saved states depend on it."""
    for axis in range(1, len(view.shape)):
        length = view.shape[axis]
        kept = min(length, max(1, length * row_bytes // max(1, view.row_bytes)))
        view = view.sliced([*[slice(None)] * axis, slice((length - kept) // 2, (length + kept) // 2)])
    return view
