"""Device memory from the driver itself, which unlike libgpuarray's can be given back, and the ring of slots in it.

libgpuarray's separate blocks never merge either. Only the parts of the block of `gpuarray.preallocate` do, so that is
used where it has room.
"""

from __future__ import annotations

import math
from ctypes import c_uint
from typing import NamedTuple

import numpy as np
import pygpu
import theano
from pygpu.gpuarray import GpuArray

from gpuslab.device.backends.cpu import Backend, Slots
from gpuslab.device.backends.cuda.driver import Driver
from gpuslab.planning.slab_size import PIECE_BYTES

UNUSED_SLOT = 2  # references: the allocation's own, and that of the slot's array
_MOST_SLOTS = 4


class _Allocation(NamedTuple):
    record: int  # libgpuarray's
    references: c_uint  # to the record
    address: int
    nbytes: int
    lender: GpuArray | None  # where the memory is libgpuarray's after all


class Slot(NamedTuple):
    array: GpuArray
    references: c_uint  # to its memory


class DriverMemory:
    """The allocations from the driver.

    One is unused once no array points into it. Queued kernels may, but all later work waits for those.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver, self._context = driver, driver.context
        self._allocations: dict[int, _Allocation] = {}  # by record

    def cached_block(self) -> int:
        """The unused part of `gpuarray.preallocate`, which the driver counts as used.

        `largest_memblock` is the larger of the biggest cached block and a quarter of what the driver has free.
        """
        largest = self._context.largest_memblock
        return largest if largest > self._context.free_gmem * 0.26 else 0

    def fits_preallocated(self, nbytes: int) -> bool:
        """Whether Theano's block has room. Only there do freed parts merge."""
        return theano.config.gpuarray.preallocate > 0 and nbytes <= self.cached_block()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        return self._lend(self._new(math.prod(shape) * dtype.itemsize, from_theano=False), shape, dtype).array

    def recycled(self, shape: tuple[int, ...], dtype: np.dtype) -> Slot:
        """An array in an unused allocation of about its size, or else in a new one."""
        nbytes = math.prod(shape) * dtype.itemsize
        unused = self._take_unused()
        fitting = [each for each in unused if nbytes <= each.nbytes <= 2 * nbytes]
        best = min(fitting, key=lambda each: each.nbytes, default=None)
        self._allocations.update((each.record, each) for each in unused if each is not best)
        if best:
            return self._lend(best, shape, dtype)
        if sum(each.nbytes for each in unused) > 2 * PIECE_BYTES:
            self.free_unused()
        from_theano = self.fits_preallocated(nbytes) or nbytes + PIECE_BYTES > self._context.free_gmem
        return self._lend(self._new(nbytes, from_theano), shape, dtype)

    def free_unused(self) -> None:
        for each in self._take_unused():
            self._driver.release(each.record)
            if each.lender is None:
                self._driver.attempt("cuMemFree_v2", each.address)  # which waits for the kernels

    def _new(self, nbytes: int, from_theano: bool) -> _Allocation:
        lender = pygpu.empty(nbytes, np.uint8, context=self._context) if from_theano else None
        address = self._driver.create("cuMemAlloc_v2", nbytes) if lender is None else lender.gpudata
        record = self._driver.adopt(address, nbytes)
        return _Allocation(record, self._driver.references(record), address, nbytes, lender)

    def _lend(self, allocation: _Allocation, shape: tuple[int, ...], dtype: np.dtype) -> Slot:
        array = self._driver.array(allocation.record, shape, dtype)
        self._allocations[allocation.record] = allocation
        return Slot(array, allocation.references)

    def _take_unused(self) -> list[_Allocation]:
        """The unused allocations. They leave the table, since a collection may call `free_unused` at any moment."""
        table = self._allocations
        return [table.pop(record) for record in list(table) if record in table and table[record].references.value == 1]


class SlotRing(Slots):
    """Slots that are allocated once and take turns.

    One that a batch still refers to is passed over. So the graph gets a piece as it is, and no refill changes a batch.
    """

    def __init__(self, backend: Backend, row_shape: tuple[int, ...], dtype: np.dtype, memory: DriverMemory) -> None:
        super().__init__(backend, row_shape, dtype)
        self._memory = memory
        self._slots: list[Slot] = []

    def claim(self, n_rows: int) -> GpuArray:
        for array, references in self._slots:
            if references.value == UNUSED_SLOT and n_rows <= array.shape[0]:
                return array[:n_rows]
        slot = self._memory.recycled((max(n_rows, self.capacity), *self.row_shape), self.dtype)
        self._slots = [slot, *self._slots][:_MOST_SLOTS]
        return slot.array[:n_rows]

    def clear(self) -> None:
        self._slots = []
