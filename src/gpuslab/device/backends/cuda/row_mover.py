"""A table's rows, moved by one kernel that reads and writes its page-locked array where it lies.

Nothing is planned on the host, since a step on a table can't be foreseen and is often shorter than a plan would take.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np
from pygpu.gpuarray import GpuArray

from gpuslab.common import counters
from gpuslab.device.backends.cpu import Backend, HostArray
from gpuslab.device.backends.cuda.driver import Driver
from gpuslab.device.backends.cuda.page_locks import PageLocks

_N_ARGUMENTS = 14  # of `move_rows`
_NO_ROW = 2**63


class CudaRowMover:
    """The `RowMover` of one table.

    Args:
        kernel_and_sizes: The compiled `move_rows`, and the blocks and the threads of its launch.
    """

    def __init__(
        self,
        backend: Backend,
        driver: Driver,
        locks: PageLocks,
        table: HostArray,
        resident: Sequence[GpuArray],
        kernel_and_sizes: tuple[int, ...],
    ) -> None:
        self._backend, self._driver, self._locks, self._table = backend, driver, locks, table
        self._row_shape, self._dtype = table.values.shape[1:], table.values.dtype
        self._row_bytes, self._kernel_and_sizes = table.values[:1].nbytes, kernel_and_sizes
        edges = np.cumsum([0, *map(len, resident)]).tolist()
        self._parts = list(zip([each.gpudata for each in resident], edges, edges[1:])) or [(0, 0, 0)]
        self._n_resident, self._totals = edges[-1], counters.totals()
        # The numbers of the rows to load and of those to store, so that a store can be queued behind a load.
        self._numbers, self._is_running = [backend.indices(np.zeros(1, np.int64)) for _ in range(2)], False

    def load(self, rows: np.ndarray, waits: bool) -> GpuArray | None:
        if self._is_running:
            self.finish()
        batch = self._backend.empty((len(rows), *self._row_shape), self._dtype)
        if not self._move(rows, batch, is_store=False, waits=waits):
            return None
        nbytes = int(np.count_nonzero(rows >= self._n_resident)) * self._row_bytes
        self._totals.bytes_read += nbytes
        self._totals.bytes_uploaded += nbytes
        return batch

    def store(self, rows: np.ndarray, values: GpuArray) -> bool:
        return self._move(rows, values.copy() if values.offset else values, is_store=True, waits=True)

    def finish(self) -> None:
        if self._is_running:
            self._driver.attempt("cuStreamSynchronize", self._driver.theanos_stream)  # the next call tells of a fault
            self._is_running = False

    def _move(self, rows: np.ndarray, batch: GpuArray, is_store: bool, waits: bool) -> bool:
        n_rows, driver, table = len(rows), self._driver, self._table
        if n_rows > len(self._numbers[is_store].values):
            self._numbers[is_store] = self._backend.indices(rows, rows)  # with room to spare
        numbers, first_far = self._numbers[is_store], 0 if is_store else self._n_resident
        numbers.values[:n_rows] = rows
        with self._locks.mutex, driver.context:
            table_lock, rows_lock = table.page_lock, numbers.page_lock
            if not (table_lock and (table_lock.is_locked or table_lock.request(table.values.nbytes))):
                return False
            if not (rows_lock and (rows_lock.is_locked or rows_lock.request(0))):
                return False
            on_host = table.address + table_lock.device_offset, 0, numbers.address + rows_lock.device_offset, 0
            stream, status, self._is_running = driver.theanos_stream, 0, True
            try:
                for address, first, last in self._parts:
                    sizes = n_rows, is_store, first, last, first_far, self._row_bytes
                    driver.kernel_arguments[:_N_ARGUMENTS] = [batch.gpudata, 0, address, 0, *on_host, *sizes]
                    status = status or driver.quick.cuLaunchKernel(
                        *self._kernel_and_sizes, 0, stream, driver.argument_addresses, None
                    )
                    first_far = _NO_ROW
            finally:
                if waits:
                    status, self._is_running = driver.blocking.cuStreamSynchronize(stream) or status, False
        if status:
            raise driver.error("cuLaunchKernel", status)
        return True
