"""Device memory from the driver itself, which unlike libgpuarray's can be given back."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from pygpu.gpuarray import GpuArray

from gpuslab.device.cuda_driver import Driver
from gpuslab.planning.slab_size import PIECE_BYTES


class _Allocation(NamedTuple):
    record: int  # libgpuarray's
    address: int
    nbytes: int


class DriverMemory:
    """An allocation is unused once no array points into it. Queued kernels may, but all later work waits for those."""

    def __init__(self, driver: Driver, context: Any) -> None:
        self._driver, self._context = driver, context
        self._allocations: dict[int, _Allocation] = {}  # by record

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        nbytes = math.prod(shape) * dtype.itemsize
        address = self._driver.create("cuMemAlloc_v2", nbytes)
        record = self._driver.adopt(address, nbytes)
        return self._lend(_Allocation(record, address, nbytes), shape, dtype)

    def recycled(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray | None:
        """In an unused allocation of about this size, or in a new one. None if the driver has no room."""
        nbytes = math.prod(shape) * dtype.itemsize
        unused = self._take_unused()
        best = min(
            (each for each in unused if nbytes <= each.nbytes <= 2 * nbytes), key=lambda each: each.nbytes, default=None
        )
        self._allocations.update((each.record, each) for each in unused if each is not best)
        if best:
            return self._lend(best, shape, dtype)
        if sum(each.nbytes for each in unused) > 2 * PIECE_BYTES:
            self.free_unused()
        return self.allocate(shape, dtype) if nbytes + PIECE_BYTES <= self._context.free_gmem else None

    def free_unused(self) -> None:
        for each in self._take_unused():
            self._driver.release(each.record)
            self._driver.attempt("cuMemFree_v2", each.address)  # which waits for the kernels

    def _lend(self, allocation: _Allocation, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        array = self._driver.array(allocation.record, shape, dtype)
        self._allocations[allocation.record] = allocation
        return array

    def _take_unused(self) -> list[_Allocation]:
        """They leave the table, since a garbage collection may call `free_unused` at any moment."""
        records = list(self._allocations)
        return [self._allocations.pop(r) for r in records if r in self._allocations and not self._driver.has_arrays(r)]
