"""The CUDA back end: uploads on a stream of their own, and slabs whose memory really goes back to the driver."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from typing import Any, Iterator

import numpy as np
import theano
from pygpu.gpuarray import GpuArray, GpuArrayException

from gpuslab.common import settings
from gpuslab.common.sizes import MiB
from gpuslab.device.backend import Fence
from gpuslab.device.cuda_driver import NO_TIMING, NON_BLOCKING, Driver
from gpuslab.device.cuda_memory import DriverMemory
from gpuslab.device.gpuarray import GpuArrayBackend
from gpuslab.device.pinning import PinnedMemory, is_pinned
from gpuslab.io.buffer_pool import BufferPool
from gpuslab.planning.slab_size import PIECE_BYTES
from gpuslab.runtime import owned

_SMALLEST_OWN_BATCH = MiB
_MOST_TRANSFERS = 16  # that the host may be ahead of the card


@dataclasses.dataclass
class _Transfer:
    """The card's reading of a host buffer. It keeps both ends from being used again too soon."""

    stream: int
    event: int
    values: np.ndarray
    destination: GpuArray | None  # None once Theano's stream waits for the event
    is_recorded: bool = False


class CudaBackend(GpuArrayBackend):
    counts_allocations = True
    overlaps = True
    pinner: PinnedMemory

    def __init__(self, context: Any) -> None:
        super().__init__(context)
        self.bus_id = context.unique_id
        self._driver = Driver(context)
        self.pinner = PinnedMemory(self._driver)
        self._copy_stream = self._driver.create("cuStreamCreate", NON_BLOCKING)
        self._queued_so_far = self._driver.create("cuEventCreate", NO_TIMING)
        self._spare_events: list[int] = []
        self._transfers: dict[Fence, _Transfer] = {}
        self._fences = itertools.count(1)
        self._memory = DriverMemory(self._driver, context)
        # Otherwise libgpuarray copies on a second stream, which knows nothing of this one.
        self._has_one_stream = theano.config.gpuarray.single_stream

    def free_bytes(self) -> int:
        return self._context.free_gmem + self._cached_block()

    def _cached_block(self) -> int:
        """The unused part of `gpuarray.preallocate`, which the driver counts as used.

        `largest_memblock` is the larger of the biggest cached block and a quarter of what the driver has free.
        """
        largest = self._context.largest_memblock
        return largest if largest > self._context.free_gmem * 0.26 else 0

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        """From the driver, since libgpuarray never gives memory back. Only in its preallocated block do parts merge."""
        if self._fits_preallocated(math.prod(shape) * dtype.itemsize):
            return super().empty(shape, dtype)
        return self._memory.allocate(shape, dtype)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        """Large batches are from the driver too, or libgpuarray would keep them when their dataset is gone."""
        nbytes = math.prod(shape) * dtype.itemsize
        is_small = nbytes < _SMALLEST_OWN_BATCH or self._fits_preallocated(nbytes)
        array = None if is_small else self._memory.recycled(shape, dtype)
        return super().empty(shape, dtype) if array is None else array

    def copy(self, array: GpuArray, dtype: np.dtype) -> GpuArray:
        copy = self.empty(array.shape, dtype)
        copy[...] = array
        return copy

    def _fits_preallocated(self, nbytes: int) -> bool:
        return theano.config.gpuarray.preallocate > 0 and nbytes <= self._cached_block()

    def free_unused(self) -> None:
        for fence in [fence for fence, each in self._transfers.copy().items() if each.is_recorded]:
            with contextlib.suppress(GpuArrayException):  # the next call will tell of a lost context
                self._retire(fence)
        owned(BufferPool).trim()
        self.pinner.free_unused()
        self._memory.free_unused()

    def _write(self, destination: GpuArray, values: np.ndarray) -> Fence:
        if not self._has_one_stream:
            destination.sync()
        self._driver.call("cuEventRecord", self._queued_so_far, self._driver.theanos_stream)
        self._driver.call("cuStreamWaitEvent", self._copy_stream, self._queued_so_far, 0)
        if is_pinned(values):
            return self._copy(destination, 0, values)
        as_bytes, fence = values.reshape(-1).view(np.uint8), 0
        step = max(1, min(PIECE_BYTES, settings.host_memory() // 8))
        for start in range(0, len(as_bytes), step):
            part = as_bytes[start : start + step]
            if (staged := self._pinned_copy(part)) is not None:
                fence = self._copy(destination, start, staged)
            else:  # the user may have pinned it, and then it is read after the call returns
                self._retire(self._copy(destination, start, part))
            if start + step < len(as_bytes):
                self.wait(fence)  # so that its buffer can be used again
        return fence

    def _pinned_copy(self, values: np.ndarray) -> np.ndarray | None:
        staged = owned(BufferPool).empty(values.shape, values.dtype, self.pinner)
        if not is_pinned(staged):
            return None
        staged[...] = values
        return staged

    def _copy(self, destination: GpuArray, offset: int, values: np.ndarray) -> Fence:
        assert destination.flags.c_contiguous and values.flags.c_contiguous
        address = destination.gpudata + offset
        with self._transfer(self._copy_stream, values, destination) as fence:
            self._driver.call("cuMemcpyHtoDAsync_v2", address, values.ctypes.data, values.nbytes, self._copy_stream)
        return fence

    @contextlib.contextmanager
    def _transfer(self, stream: int, values: np.ndarray, destination: GpuArray | None) -> Iterator[Fence]:
        """For the work that is queued within the block. Both ends are held first, in case of an interrupt."""
        earlier = self._transfers.copy().items()
        awaited = [(fence, each.values.nbytes) for fence, each in earlier if each.destination is None]
        event = self._spare_events.pop() if self._spare_events else self._driver.create("cuEventCreate", NO_TIMING)
        fence = next(self._fences)
        self._transfers[fence] = transfer = _Transfer(stream, event, values, destination)
        yield fence
        self._record(transfer)
        # The host waits only for what the kernels wait for anyway. Waiting for more would end the overlap.
        most_bytes = settings.host_memory() // 16
        while len(awaited) > _MOST_TRANSFERS or sum(nbytes for _, nbytes in awaited) > most_bytes:
            self._retire(awaited.pop(0)[0])

    def _record(self, transfer: _Transfer) -> None:
        self._driver.call("cuEventRecord", transfer.event, transfer.stream)
        transfer.is_recorded = True

    def _retire(self, fence: Fence) -> None:
        """Wait on the host, after which the buffer may be filled again."""
        if transfer := self._transfers.get(fence):
            if not transfer.is_recorded:
                self._record(transfer)
            self._driver.call("cuEventSynchronize", transfer.event)
            if self._transfers.pop(fence, None):
                self._spare_events.append(transfer.event)

    def wait(self, fence: Fence) -> None:
        transfer = self._transfers.get(fence)
        if transfer is None or transfer.destination is None:
            return
        if self._has_one_stream:
            self._driver.call("cuStreamWaitEvent", self._driver.theanos_stream, transfer.event, 0)
        else:
            self._retire(fence)
        for earlier, transfer in self._transfers.copy().items():
            if earlier <= fence:
                transfer.destination = None

    @contextlib.contextmanager
    def _indices(self, vector: np.ndarray) -> Iterator[GpuArray]:
        """The kernel reads them from host memory. An upload would queue behind that of the next batch."""
        if (staged := self._pinned_copy(vector.astype(np.int64, copy=False))) is None:
            with super()._indices(vector) as array:
                yield array
            return
        record = self._driver.adopt(staged.ctypes.data, staged.nbytes)
        array = self._driver.array(record, staged.shape, staged.dtype)
        self._driver.release(record)
        with self._transfer(self._driver.theanos_stream, staged, None):
            yield array
