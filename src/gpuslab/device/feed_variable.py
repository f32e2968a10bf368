"""The shared variable through which a feed's function reads its batches."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, NamedTuple

import numpy as np

from gpuslab.device.choice import backend_for
from gpuslab.device.ledger import Allowance, Need, ledger


class _Shown(NamedTuple):
    """For the ledger, which counts the piece. The back end recycles its memory."""

    close: Callable[[], None]
    nbytes: int = 0


class FeedVariable:
    """`variable` points at the present piece of one array. No piece is ever refilled, so a batch can be a view of it.

    For sequences a row is an element, and the variable has two `leading` axes.
    """

    def __init__(self, row_shape: tuple[int, ...], dtype: np.dtype, allowance: Allowance, leading: int = 1) -> None:
        self.backend, self._ledger = backend_for(dtype), ledger()
        self.need = Need(0, row_shape, dtype)
        nothing = self.backend.empty((1,) * leading + row_shape, dtype)[:0]
        self.variable = self.backend.as_shared(nothing)
        self._cell = self.variable.container.storage  # set_value's checks would take longer than a small step
        self._shown = shown = _Shown(partial(self._cell.__setitem__, 0, nothing))
        self._entry = self._ledger.add(self, self.backend, self.need, allowance, lambda need, plan: shown)

    @property
    def largest_request(self) -> int:
        return self._ledger.largest_request(self._entry)

    def resize(self, n_rows: int) -> None:
        if n_rows != self.need.n_rows:
            self.need = self.need._replace(n_rows=n_rows)
            self._entry.batch_bytes = self.need.nbytes
            self._ledger.change_need(self._entry, self.need, whole=True)

    def empty(self, leading: tuple[int, ...]) -> Any:
        """Cut from an array of the largest piece's size, so that all pieces can have the same memory in turn."""
        largest = self.backend.empty((self.need.n_rows, *self.need.row_shape), self.need.dtype)
        return largest[: math.prod(leading)].reshape(leading + self.need.row_shape)

    def make_room(self) -> None:
        with self._ledger.lock:
            self._ledger.provide(self._entry, whole=True)

    def show(self, array: Any) -> None:
        with self._ledger.lock:
            self.make_room()
            self._cell[0], self._entry.is_in_use = array, True

    def give_way(self) -> None:
        """From now on, the piece goes when its memory is wanted."""
        with self._ledger.lock:
            self._entry.is_in_use = False
            if self._entry.plan.slab_bytes == 0:
                self._entry.release()

    def hide(self) -> None:
        self.give_way()
        self._shown.close()

    def close(self) -> None:
        self._ledger.remove(self._entry)
