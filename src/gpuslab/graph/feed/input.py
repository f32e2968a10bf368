"""The inputs of a feed's function: each array's shared variable with its room in the budget, and the index."""

from __future__ import annotations

import sys
from typing import NamedTuple

import numpy as np

from gpuslab.device.backends.choice import backend_for
from gpuslab.device.backends.cpu import CPU, DeviceArray, Slots
from gpuslab.device.ledger import MemoryLimit, SlabSpec, ledger
from gpuslab.framework import fw
from gpuslab.pickles import stable_name


class _Contents(NamedTuple):
    """The ledger's hold on a feed's pieces."""

    cell: list[DeviceArray]
    nothing: DeviceArray
    slots: Slots
    nbytes: int = 0  # slots are allocated when they are first filled

    def close(self) -> None:
        self.cell[0] = self.nothing
        self.slots.clear()


class FeedInput:
    """One of a feed's variables. For sequences a row is an element, and the variable has two `leading` axes.

    Attributes:
        cell: The variable's storage, for the present piece. `set_value`'s checks would take longer than a small step.
    """

    def __init__(
        self, row_shape: tuple[int, ...], dtype: np.dtype, memory_limit: MemoryLimit, on_host: bool, leading: int = 1
    ) -> None:
        self.backend, self._ledger = CPU if on_host else backend_for(dtype), ledger()
        self.need, self.slots = SlabSpec(0, row_shape, dtype), self.backend.slots(row_shape, dtype)
        self.nothing = self.backend.empty((1,) * leading + row_shape, dtype)[:0]
        self.variable = self.backend.as_shared(self.nothing)
        self.cell = self.variable.container.storage
        self._contents = contents = _Contents(self.cell, self.nothing, self.slots)
        self.is_budgeted = not (on_host and backend_for().is_gpu)  # the budget is the card's
        self._entry = self._ledger.add(self, self.backend, self.need, memory_limit, lambda need, plan: contents)

    @property
    def largest_request(self) -> int:
        return self._ledger.largest_request(self._entry) if self.is_budgeted else sys.maxsize

    def resize(self, n_rows: int) -> None:
        """Ask for room for a piece of this many rows."""
        if n_rows != self.need.n_rows:
            self.need = self.need._replace(n_rows=n_rows)
            self.slots.clear()
            if self.is_budgeted:
                self._entry.batch_bytes = self.need.nbytes
                self._ledger.change_need(self._entry, self.need, whole=True)
        self.slots.capacity = n_rows

    def take_room(self) -> None:
        """Take its share of the budget. Until `give_way`, its piece stays even if another takes that share."""
        with self._ledger.lock:
            self._ledger.provide(self._entry, whole=self.is_budgeted)
            self._entry.is_in_use = True

    def give_way(self) -> None:
        """Let the ledger free the piece when its memory is wanted."""
        with self._ledger.lock:
            self._entry.is_in_use = False
            if self._entry.plan.slab_bytes == 0 and self.is_budgeted:
                self._entry.release()

    def close(self) -> None:
        self._contents.close()
        self._ledger.remove(self._entry)


def index_variable() -> fw.TensorVariable:
    """An `lscalar` that takes an int without the framework's checks, which cost more than the rest of a feed's step."""
    own_type = fw.TensorType("int64", ())  # a subclass wouldn't equal lscalar
    own_type.filter = filter_index
    return own_type("index")


@stable_name
def filter_index(value: object, strict: bool = False, allow_downcast: bool | None = None) -> np.ndarray:
    if type(value) is int and not strict:
        return np.array(value, np.int64)
    return fw.T.lscalar.filter(value, strict, allow_downcast)
