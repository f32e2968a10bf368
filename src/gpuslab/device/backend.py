"""The few operations that a slab needs from a device. The base class does them for Theano's CPU back end."""

from __future__ import annotations

import sys
import time
from typing import Any, Iterable

import numpy as np

from gpuslab import framework
from gpuslab.columns.ragged import pad_sequences
from gpuslab.common import counters
from gpuslab.common.ram import available_ram
from gpuslab.errors import GpuslabError
from gpuslab.io.buffer_pool import Pinner

_COPIED_ALONE_BYTES = 8192

Fence = int  # stands for an upload and all earlier ones; 0 is for those that have ended already


class Backend:
    """Only the thread that calls Theano may use it: libgpuarray has no locks."""

    is_gpu = False
    counts_allocations = True  # what exists already is not in `free_bytes`
    overlaps = False  # an upload can run beside the kernels
    pinner: Pinner | None = None
    bus_id: str | None = None

    def free_bytes(self) -> int:
        return available_ram() * 2 // 3  # the page cache and other programs live here too

    def largest_allocation(self) -> int:
        """For a slab."""
        return sys.maxsize

    def largest_array(self) -> int:
        """For Theano."""
        return sys.maxsize

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) and not isinstance(error, GpuslabError)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """An array for a batch or a piece. Its memory is used again once nothing refers to it."""
        return np.empty(shape, dtype)

    def copy(self, array: Any, dtype: np.dtype) -> Any:
        return array.astype(dtype, order="C")

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """An array for a slab. Once nothing refers to it, `free_unused` gives its memory back."""
        return self.empty(shape, dtype)

    def free_unused(self) -> None:
        pass

    def as_shared(self, array: Any) -> Any:
        variable = framework.fw.shared_on_host(array[:0], "gpuslab slab")
        variable.container.storage[0] = array  # past DebugMode's check for NaNs, since nothing is written yet
        return variable

    def contiguous(self, array: Any) -> Any:
        return np.ascontiguousarray(array)

    def upload(self, destination: Any, values: np.ndarray) -> Fence:
        """Begin to copy contiguous values, after all that was queued so far. Use the result only after `wait`."""
        assert destination.shape == values.shape  # a device compares byte counts only
        started = time.perf_counter()
        fence = self._write(destination, values)
        counters.spent("uploading", started)
        counters.totals().bytes_uploaded += values.nbytes
        return fence

    def upload_new(self, parts: Iterable[np.ndarray], n_rows: int, capacity: int) -> tuple[Any, Fence]:
        """One array of host buffers that the caller gives up, which have `n_rows` in all.

        It is cut from one of `capacity` rows, so that pieces of different lengths can have the same memory in turn.
        """
        array, done, fence = None, 0, 0
        for part in parts:
            if not self.is_gpu and len(part) == n_rows:
                counters.totals().bytes_uploaded += part.nbytes
                return part, 0
            if array is None:
                array = self.empty((max(1, n_rows, capacity), *part.shape[1:]), part.dtype)[:n_rows]
            if len(part):
                fence = max(fence, self.upload(array[done : done + len(part)], part))
            done += len(part)
        return array, fence

    def wait(self, fence: Fence) -> None:
        """Make the kernels that are queued from now on wait for an upload. The host goes on."""

    def _write(self, destination: Any, values: np.ndarray) -> Fence:
        destination[...] = values
        return 0

    def copy_rows(self, destination: Any, to: np.ndarray, source: Any, rows: np.ndarray, other: Any = None) -> None:
        """`destination[to] = source[rows]`, for C-contiguous arrays and `to` ascending.

        The rows -1, -2 and so on, in this order, stand for all the rows of `other`.
        """
        if other is not None:
            destination[to[rows < 0]] = other
            to, rows = to[rows >= 0], rows[rows >= 0]
        if to[-1] - to[0] == len(to) - 1:
            source.take(rows, axis=0, out=destination[to[0] : to[-1] + 1], mode="clip")  # with no temporary
        else:
            destination[to] = source[rows]

    def cut(
        self, destination: Any, to: np.ndarray, source: Any, starts: np.ndarray, shape: list[int], strides: list[int]
    ) -> None:
        """Fill `destination[to]` with arrays that begin at `starts` in the C-contiguous `source`. All count values."""
        size, rows = source.itemsize, destination.reshape(len(destination), *shape)
        before = sum((length - 1) * min(0, stride) for length, stride in zip(shape, strides))
        extent = sum((length - 1) * abs(stride) for length, stride in zip(shape, strides))
        steps = [size, *(size * stride for stride in strides)]
        each: np.ndarray = np.ndarray((source.size - extent, *shape), source.dtype, source, -before * size, steps)
        if rows[0].nbytes < _COPIED_ALONE_BYTES:
            rows[to] = each[starts + before]
        else:
            for position, start in zip(to.tolist(), (starts + before).tolist()):
                rows[position] = each[start]

    def pad(self, destination: Any, mask: Any, source: Any, lengths: np.ndarray, time_major: bool) -> None:
        """Lay out sequences that lie end to end, each followed by zeros, and their mask."""
        pad_sequences(destination, mask, source, lengths, time_major)


CPU = Backend()
