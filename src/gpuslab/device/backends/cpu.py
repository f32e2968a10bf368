"""The operations that gpuslab needs from a device. The base class does them for Theano's CPU back end."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable, ContextManager, NamedTuple, Protocol, Sequence

import numpy as np

from gpuslab import framework
from gpuslab.columns.ragged import pad_sequences
from gpuslab.columns.windows.geometry import copy_windows
from gpuslab.common.ram import available_ram
from gpuslab.io.buffer_pool import Pinner
from gpuslab.sampling.crops import RandomCrop, crop_images

DeviceArray = Any  # a GpuArray, or an ndarray on the CPU back end
Fence = int  # the number of a transfer; 0 where there is nothing to wait for


class PageLock(Protocol):
    """The lock that lets a card read a range of host memory while the host goes on."""

    is_borrowed: bool  # the memory is a user's array
    is_locked: bool
    is_refused: bool
    device_offset: int  # from the host's addresses to the kernels'

    def request(self, nbytes: int) -> bool:
        """Whether the memory is locked now that the card is to read this much of it."""

    def release(self) -> None:
        """Undo one `Backend.borrow`. Any thread may."""


class HostArray(NamedTuple):
    """C-contiguous host memory that a device is to read."""

    values: np.ndarray
    address: int = 0
    page_lock: PageLock | None = None


class Gather(NamedTuple):
    """The rows that one kernel copies. Row -1 - k stands for row k of a second source."""

    indices: HostArray  # of int64
    start: int  # of the rows, in `indices`
    n_rows: int
    has_places: bool = False  # the rows are followed by their places in the destination, which else are 0, 1, 2...


class RowMover(Protocol):
    """The device's own reads and writes of a table's rows."""

    def load(self, rows: np.ndarray, waits: bool) -> DeviceArray | None:
        """These rows in a new array. None where it can't reach the host's array for now."""

    def finish(self) -> None:
        """Wait until the host's array has been read. `store` does too. Call it before the mover is dropped."""

    def store(self, rows: np.ndarray, values: DeviceArray) -> bool:
        """Write distinct rows from a C-contiguous array, to the host and to the resident part, if it can."""


class Slots:
    """The device memory of one array's pieces. Here each piece has a new array, which goes with its last reader."""

    def __init__(self, backend: Backend, row_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.backend, self.row_shape, self.dtype = backend, row_shape, dtype
        self.capacity = 1  # the rows of the longest piece that is expected

    def claim(self, n_rows: int) -> DeviceArray:
        """An array to fill, which no batch refers to."""
        # Without rows it is a slice, since BLAS refuses the strides of an array that was made empty.
        return self.backend.empty((n_rows or 1, *self.row_shape), self.dtype)[:n_rows]

    def clear(self) -> None:
        pass


class Backend:
    """One kind of device. Only the thread that calls Theano may use it, except where a method says otherwise.

    Copies and kernels are queued as transfers: within `context`, between `begin` and `end`.
    """

    is_gpu = False
    counts_allocations = True  # what exists already is not in `free_bytes`
    overlaps = False  # an upload can run beside the kernels
    allocation_errors: tuple[type[Exception], ...] = (MemoryError,)  # that a refused allocation may raise
    pinner: Pinner | None = None
    bus_id: str | None = None
    context: ContextManager[object] = contextlib.nullcontext()

    def free_bytes(self) -> int:
        return available_ram() * 2 // 3  # the page cache and other programs live here too

    def largest_allocation(self) -> int:
        """The most bytes in one allocation of a slab."""
        return sys.maxsize

    def largest_array(self) -> int:
        """The most bytes in one array of Theano's."""
        return sys.maxsize

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        """An array for a batch. Its memory is used again once nothing refers to it."""
        return np.empty(shape, dtype)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        """An array for a slab. Once nothing refers to it, `free_unused` gives its memory back."""
        return self.empty(shape, dtype)

    def slots(self, row_shape: tuple[int, ...], dtype: np.dtype) -> Slots:
        return Slots(self, row_shape, dtype)

    def free_unused(self) -> None:
        pass

    def as_shared(self, array: DeviceArray) -> Any:
        variable = framework.fw.shared_on_host(array[:0], "gpuslab slab")
        variable.container.storage[0] = array  # past DebugMode's check for NaNs, since nothing is written yet
        return variable

    def staged(self, values: np.ndarray) -> HostArray:
        """Values that nobody writes to any more, ready for `write`. Any thread may ask."""
        return HostArray(values)

    def indices(self, *vectors: np.ndarray) -> HostArray:
        """These integers end to end, ready for a kernel. Any thread may ask."""
        return HostArray(np.concatenate(vectors, dtype=np.int64))

    def borrow(self, array: np.ndarray) -> HostArray:
        """A user's array, with a page lock if the device can read it where it lies. That must be released."""
        return HostArray(array)

    def refiller(self, array: HostArray, n_rows: int) -> tuple[DeviceArray, Callable[[int, int, bool], int]] | None:
        """A slot for so many rows of a user's array, and a C function that queues the copy of a run of them into it."""
        return None

    def row_mover(self, table: HostArray, resident: Sequence[DeviceArray]) -> RowMover | None:
        """A mover for a table whose first rows are all in `resident`. It must be dropped before those arrays are."""
        return None

    def upload_waiter(self) -> Callable[[], object]:
        """A function that returns once those copies have ended."""
        return int

    def begin(self, ahead: bool = False) -> None:
        """Open a transfer that follows all kernels so far. With `ahead`, later kernels run beside it until `wait`."""

    def end(self) -> Fence:
        return 0

    def wait(self, fence: Fence) -> None:
        """Make the kernels that are queued from now on wait for a transfer. The host goes on."""

    def finish(self, fence: Fence) -> None:
        """Wait on the host until a transfer has read all its sources."""

    def drop_spent_buffers(self) -> None:
        """Give the pool the host buffers of ended transfers. Any thread may do that."""

    def write(self, destination: DeviceArray, parts: Sequence[HostArray]) -> None:
        """Fill a C-contiguous array with these rows, end to end."""
        np.concatenate([part.values for part in parts], out=destination)

    def copy_rows(self, destination: DeviceArray, gather: Gather, source: DeviceArray, other: DeviceArray) -> None:
        """Copy rows of two C-contiguous arrays. Only on CUDA may those of `other` be any but all, in their order."""
        indices, start, n_rows, has_places = gather
        rows = indices.values[start : start + n_rows]
        if not has_places and other is source:
            source.take(rows, axis=0, out=destination, mode="clip")  # with no temporary
            return
        places = indices.values[start + n_rows : start + 2 * n_rows] if has_places else np.arange(n_rows)
        if other is not source:
            destination[places[rows < 0]] = other
            places, rows = places[rows >= 0], rows[rows >= 0]
        destination[places] = source[rows]

    def cut(
        self,
        destination: DeviceArray,
        places: np.ndarray,
        source: DeviceArray,
        starts: np.ndarray,
        shape: list[int],
        strides: list[int],
    ) -> None:
        """Fill `destination[places]` with arrays that begin at `starts` in a C-contiguous source. All count values."""
        size, rows = source.itemsize, destination.reshape(len(destination), *shape)
        before = sum((length - 1) * min(0, stride) for length, stride in zip(shape, strides))
        extent = sum((length - 1) * abs(stride) for length, stride in zip(shape, strides))
        steps = [size, *(size * stride for stride in strides)]
        each: np.ndarray = np.ndarray((source.size - extent, *shape), source.dtype, source, -before * size, steps)
        copy_windows(each, (starts + before)[:, None], rows, places)

    def crop(
        self, destination: DeviceArray, source: DeviceArray, gather: Gather | None, crop: RandomCrop, key: int
    ) -> None:
        """Fill a C-contiguous array with the crops of another's rows: those of a gather without places, or all."""
        rows = gather.indices.values[gather.start : gather.start + gather.n_rows] if gather else None
        crop_images(crop, key, source, destination, rows)

    def pad(
        self, destination: DeviceArray, mask: DeviceArray, source: DeviceArray, lengths: np.ndarray, time_major: bool
    ) -> None:
        """Lay out sequences that lie end to end, each followed by zeros, and their mask."""
        pad_sequences(destination, mask, source, lengths, time_major)


CPU = Backend()
