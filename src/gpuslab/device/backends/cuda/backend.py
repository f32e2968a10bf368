"""The CUDA back end: transfers on a stream of their own, from page-locked memory into the driver's own."""

from __future__ import annotations

import collections
import contextlib
import math
from typing import Any, Callable, Sequence

import numpy as np
import theano
from pygpu.gpuarray import GpuArray, GpuArrayException, GpuContext

from gpuslab.common import settings
from gpuslab.common.sizes import MiB
from gpuslab.device.backends import kernels
from gpuslab.device.backends.cpu import Fence, HostArray, RowMover, Slots
from gpuslab.device.backends.cuda.driver import NO_TIMING, NON_BLOCKING, Driver
from gpuslab.device.backends.cuda.memory import DriverMemory, SlotRing
from gpuslab.device.backends.cuda.native import Native
from gpuslab.device.backends.cuda.page_locks import PageLocks, lock_of_buffer
from gpuslab.device.backends.cuda.row_mover import CudaRowMover
from gpuslab.device.backends.gpuarray import GpuArrayBackend
from gpuslab.io.buffer_pool import BufferPool, Pinner
from gpuslab.runtime import owned

_SMALLEST_OWN_BATCH = MiB
_N_TRANSFERS = 12  # the host may be ahead of the card by all but one of them


class _Transfer:
    """Some copies and kernels, and what they use. It keeps both ends from being used again too soon."""

    def __init__(self, event: int) -> None:
        self.event = event
        self.sources: list[np.ndarray] = []  # until the host has seen the event
        self.destinations: list[GpuArray] = []  # until Theano's stream waits for it
        self.bytes_so_far = 0  # of the pool's buffers, in this transfer and all before it


class CudaBackend(GpuArrayBackend):
    """A CUDA card. The methods for transfers run in every step, so they call the driver and few other functions."""

    counts_allocations = True
    overlaps = True
    pinner: Pinner

    def __init__(self, context: GpuContext) -> None:
        super().__init__(context)
        self.bus_id, self.context = context.unique_id, context
        self._driver = driver = Driver(context)
        self._memory, self._native = DriverMemory(driver), Native(driver)
        self._locks = PageLocks(driver, self._native)
        self.pinner = self._locks.new_buffer
        self._stream = driver.theanos_stream  # of the open transfer
        self._copy_stream = driver.create("cuStreamCreate", NON_BLOCKING)
        self._kernels_so_far = driver.create("cuEventCreate", NO_TIMING)
        # Transfer number k is at k % _N_TRANSFERS. Those between `_retired` and `_open` may still run.
        self._transfers = [_Transfer(driver.create("cuEventCreate", NO_TIMING)) for _ in range(_N_TRANSFERS)]
        self._retired, self._open = 0, 1
        self._bytes_queued = self._bytes_retired = self._most_bytes_queued = 0
        self._spent: collections.deque[list[np.ndarray]] = collections.deque()
        # Otherwise libgpuarray copies on a second stream, which can't be made to wait. So the host waits instead,
        # before and after each transfer, and nothing overlaps.
        self._has_one_stream = theano.config.gpuarray.single_stream

    def free_bytes(self) -> int:
        return self._context.free_gmem + self._memory.cached_block()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        """An array from the driver, since libgpuarray never gives memory back."""
        if self._memory.fits_preallocated(math.prod(shape) * dtype.itemsize):
            return super().empty(shape, dtype)
        return self._memory.allocate(shape, dtype)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        """An array for a batch. A large one is the driver's, or libgpuarray would keep it when its dataset is gone."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALLEST_OWN_BATCH or self._memory.fits_preallocated(nbytes):
            return super().empty(shape, dtype)
        return self._memory.recycled(shape, dtype).array

    def slots(self, row_shape: tuple[int, ...], dtype: np.dtype) -> Slots:
        return SlotRing(self, row_shape, dtype, self._memory)

    def free_unused(self) -> None:
        with self.context, contextlib.suppress(GpuArrayException):  # the next call will tell of a lost context
            while self._retired + 1 < self._open:
                self._retire()
        self.drop_spent_buffers()
        owned(BufferPool).trim()
        self._locks.free_unused()
        self._memory.free_unused()

    def staged(self, values: np.ndarray) -> HostArray:
        """The values in the pool's memory. Other memory is copied: if its owner page-locked it, it is read late."""
        self._most_bytes_queued = settings.host_memory() // 16
        if (page_lock := lock_of_buffer(values)) is None:
            copy = owned(BufferPool).empty(values.shape, values.dtype, self.pinner)
            copy[...] = values
            values, page_lock = copy, lock_of_buffer(copy)
        return HostArray(values, values.ctypes.data, page_lock)

    def indices(self, *vectors: np.ndarray) -> HostArray:
        """The integers in host memory, where the kernel reads them. An upload would queue behind the next piece."""
        buffer = owned(BufferPool).empty((sum(map(len, vectors)),), np.dtype(np.int64), self.pinner)
        return HostArray(np.concatenate(vectors, out=buffer), buffer.ctypes.data, lock_of_buffer(buffer))

    def borrow(self, array: np.ndarray) -> HostArray:
        return HostArray(array, array.ctypes.data, self._locks.borrow(array))

    def refiller(self, array: HostArray, n_rows: int) -> tuple[GpuArray, Callable[[int, int, bool], int]] | None:
        if not self._has_one_stream:
            return None
        slot = self._memory.recycled((n_rows, *array.values.shape[1:]), array.values.dtype)
        return slot.array, self._native.refiller(slot, array.address, array.values[:1].nbytes)

    def row_mover(self, table: HostArray, resident: Sequence[GpuArray]) -> RowMover | None:
        if not self._has_one_stream:
            return None
        row_bytes = table.values[:1].nbytes
        word = kernels.widest_word(row_bytes | table.address)
        _, threads, blocks = self._launch_sizes(row_bytes // word, len(table.values), reads_host=True)
        kernel = self._kernel("move_rows", word, n_arrays=4, n_sizes=6)
        return CudaRowMover(self, self._driver, self._locks, table, resident, (kernel, *blocks, *threads))

    def upload_waiter(self) -> Callable[[], object]:
        return self._native.await_copies

    def begin(self, ahead: bool = False) -> None:
        driver, transfer = self._driver, self._transfers[self._open % _N_TRANSFERS]
        if transfer.sources or transfer.destinations:  # it was interrupted
            self.end()
        if not self._has_one_stream:
            driver.call("cuCtxSynchronize")
        self._stream = self._copy_stream if ahead else driver.theanos_stream
        if ahead:
            status = driver.quick.cuEventRecord(self._kernels_so_far, driver.theanos_stream)
            if status := status or driver.quick.cuStreamWaitEvent(self._copy_stream, self._kernels_so_far, 0):
                raise driver.error("cuStreamWaitEvent", status)

    def end(self) -> Fence:
        fence, transfers = self._open, self._transfers
        transfer = transfers[fence % _N_TRANSFERS]
        if not self._has_one_stream and self._stream != self._copy_stream:
            self._driver.call("cuCtxSynchronize")
        if not (transfer.sources or transfer.destinations):
            return 0
        if status := self._driver.quick.cuEventRecord(transfer.event, self._stream):
            raise self._driver.error("cuEventRecord", status)
        transfer.bytes_so_far = self._bytes_queued
        # For room in the pool the host waits only for what the kernels wait for anyway, or the overlap would end.
        while self._retired + 1 < fence:
            is_awaited = not transfers[(self._retired + 1) % _N_TRANSFERS].destinations
            is_too_much = self._bytes_queued - self._bytes_retired > self._most_bytes_queued
            if fence - self._retired < _N_TRANSFERS and not (is_too_much and is_awaited):
                break
            self._retire()
        self._open = fence + 1
        return fence

    def wait(self, fence: Fence) -> None:
        transfer = self._transfers[fence % _N_TRANSFERS]
        if fence <= self._retired or not transfer.destinations:
            return
        if not self._has_one_stream:
            self.finish(fence)
        elif status := self._driver.quick.cuStreamWaitEvent(self._driver.theanos_stream, transfer.event, 0):
            raise self._driver.error("cuStreamWaitEvent", status)
        for earlier in range(self._retired + 1, fence + 1):
            self._transfers[earlier % _N_TRANSFERS].destinations = []

    def finish(self, fence: Fence) -> None:
        driver, event = self._driver, self._transfers[fence % _N_TRANSFERS].event
        is_running = fence > self._retired and driver.quick.cuEventQuery(event)
        if is_running and (status := driver.blocking.cuEventSynchronize(event)):
            raise driver.error("cuEventSynchronize", status)

    def _retire(self) -> None:
        """Wait for the oldest transfer, after which its buffers may be filled again."""
        fence = self._retired + 1
        self.finish(fence)
        if fence > self._retired:  # unless a garbage collection has come between
            transfer = self._transfers[fence % _N_TRANSFERS]
            self._spent += [transfer.sources]
            transfer.sources, transfer.destinations = [], []
            self._retired, self._bytes_retired = fence, transfer.bytes_so_far

    def drop_spent_buffers(self) -> None:
        self._spent.clear()

    def write(self, destination: GpuArray, parts: Sequence[HostArray]) -> None:
        transfer, address = self._transfers[self._open % _N_TRANSFERS], destination.gpudata
        if self._stream == self._copy_stream:
            transfer.destinations += [destination]
        with self._locks.mutex:
            for values, host_address, page_lock in parts:
                nbytes = values.nbytes
                is_locked = page_lock is not None and (page_lock.is_locked or page_lock.request(nbytes))
                if page_lock is not None:
                    transfer.sources += [values]
                    self._bytes_queued += 0 if page_lock.is_borrowed else nbytes
                # Pageable memory has been read when the call returns, which for much of it takes long.
                functions = self._driver.quick if is_locked or nbytes < MiB else self._driver.blocking
                if nbytes and (status := functions.cuMemcpyHtoDAsync_v2(address, host_address, nbytes, self._stream)):
                    raise self._driver.error("cuMemcpyHtoDAsync", status)
                address += nbytes

    def _kernel(self, name: str, word: int, n_arrays: int, n_sizes: int) -> int:
        if (name, word) not in self._kernels:
            self._kernels[name, word] = self._driver.compile(kernels.source_code(name, word), name, n_arrays, n_sizes)
        return self._kernels[name, word]

    def _launch(
        self,
        name: str,
        word: int,
        arrays: Sequence[Any],
        sizes: Sequence[int],
        blocks: Sequence[int],
        threads: Sequence[int],
    ) -> None:
        kernel = self._kernels.get((name, word)) or self._kernel(name, word, len(arrays), len(sizes))
        transfer, arguments, copies = self._transfers[self._open % _N_TRANSFERS], [], []
        with self._locks.mutex:
            for array in arrays:
                if type(array) is not HostArray:
                    arguments += [array.gpudata, 0]
                elif array.page_lock and (array.page_lock.is_locked or array.page_lock.request(array.values.nbytes)):
                    transfer.sources += [array.values]
                    arguments += [array.address + array.page_lock.device_offset, 0]
                else:
                    copies.append(self.empty(array.values.shape, array.values.dtype))
                    self.write(copies[-1], [array])
                    arguments += [copies[-1].gpudata, 0]
            if self._stream == self._copy_stream:
                transfer.destinations += [arrays[0]]
            driver = self._driver
            driver.kernel_arguments[: 2 * len(arrays) + len(sizes)] = [*arguments, *sizes]
            launch = driver.quick.cuLaunchKernel
            if status := launch(kernel, *blocks, *threads, 0, self._stream, driver.argument_addresses, None):
                raise driver.error("cuLaunchKernel", status)
