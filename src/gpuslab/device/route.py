"""One array's way onto the device: where its rows come from, and the copies and kernels that make a piece of them."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Generator, NamedTuple, Protocol, Sequence

import numpy as np

from gpuslab.columns.column import Column
from gpuslab.columns.dense import DenseColumn
from gpuslab.common import counters
from gpuslab.common.rows import Rows, as_vector, is_run, simplified
from gpuslab.device.backends.cpu import DeviceArray, Gather, HostArray, Slots
from gpuslab.device.resident import ResidentRows
from gpuslab.io.buffer_pool import BufferPool, Pinner
from gpuslab.io.prefetcher import Prefetcher
from gpuslab.io.read_plan import plan_batches
from gpuslab.io.reads import read_samples
from gpuslab.io.scan import Scan
from gpuslab.planning.slab_size import INLINE_BYTES, PIECE_BYTES
from gpuslab.runtime import owned
from gpuslab.sampling.request import Request

_PART_BYTES = PIECE_BYTES // 4  # of rows that are read while the call waits: one crosses while the next is read


class LastStage(Protocol):
    """Work on the device that makes a piece's arrays: cutting windows, or padding sequences."""

    @property
    def is_outdated(self) -> bool:
        """Whether what it works from has left the device."""

    def plan(self, rows: Rows) -> Any:
        """The plan that `apply` needs for these rows. Any thread may ask."""

    def apply(self, plan: Any, uploaded: DeviceArray | None, slots: Slots) -> list[DeviceArray]: ...


class Load(NamedTuple):
    """The plan for some rows of one array."""

    rows: Rows
    absent: Rows  # those that cross the bus
    length: int  # of the array that they make; for sequences, their elements
    staged: Sequence[HostArray] | None = None  # their values, if they were read ahead
    in_place: bool = False  # the device reads them from the user's array
    gathers: Sequence[tuple[int, Gather]] = ()  # each with its resident allocation; the first takes the absent rows too
    is_kept: bool = False  # some of them belong to the resident part
    stage: Any = None  # the last stage's plan
    narrow: np.dtype | None = None  # the dtype of `staged`, if the device must widen it


class Ungathered(NamedTuple):
    """A piece's rows where they lie in the resident part."""

    source: DeviceArray
    gather: Gather


class Route:
    """One array's loads. Any thread plans them, and Theano's carries them out by `send` and then `complete`.

    Args:
        column: None where the rows are a transform's, or are made by the last stage.
        host: The user's array, where its rows are the column's byte for byte.

    Attributes:
        may_skip_gather: The kernel that follows finds rows itself, so a piece of resident rows may be `Ungathered`.
    """

    may_skip_gather = False

    def __init__(
        self,
        column: Column | None,
        slots: Slots,
        host: HostArray | None = None,
        resident: ResidentRows | None = None,
        last_stage: LastStage | None = None,
    ) -> None:
        self.column, self.slots, self.backend = column, slots, slots.backend
        self._host, self._resident, self._last_stage = host, resident, last_stage
        self._page_lock = host.page_lock if host else None
        self._present_at_first = resident.present if resident else None
        self.present = resident.present if resident and resident.present.n_rows else None
        self.row_bytes = math.prod(slots.row_shape) * slots.dtype.itemsize
        self.counters = owned(counters.Counters)
        self._totals = self.counters.totals
        self._scratch: HostArray | None = None
        self._narrow_slots: dict[np.dtype, Slots] = {}

    @property
    def keeps_rows(self) -> bool:
        """Whether it counts on a slab's share: for resident rows, or for the source of windows."""
        return self._resident is not None or self.column is None

    @property
    def is_outdated(self) -> bool:
        """Whether rows that it counts on have left the device."""
        has_lost_rows = self._resident and self._resident.present is not self._present_at_first
        return bool(has_lost_rows or (self._last_stage and self._last_stage.is_outdated))

    def needs_reading(self, of_runs: bool = False) -> bool:
        """Whether the workers must bring its rows into host buffers."""
        if self.column is None or (self.present and self.present.holds_all_of(self.column.shape[0])):
            return False
        return not self._may_read_in_place(of_runs)

    def _may_read_in_place(self, of_runs: bool) -> bool:
        if self._page_lock:
            return not self._page_lock.is_refused
        # OpenCL has read any memory when its call returns.
        return of_runs and self._host is not None and self.backend.is_gpu and not self.backend.overlaps

    def plan(self, rows: Rows, is_absent: np.ndarray | None = None, staged: Sequence[HostArray] | None = None) -> Load:
        """The load of these rows. Without `is_absent`, none is taken from the resident part."""
        stage = self._last_stage.plan(rows) if self._last_stage else None
        if self.column is None:
            return self._plan_transformed(rows, staged) if staged else Load(rows, range(0), 0, stage=stage)
        is_mixed = is_absent is not None and not is_absent.all()
        absent = as_vector(rows)[is_absent] if is_mixed else simplified(rows)
        length = self.column.buffer_shape(len(absent), absent)[0]
        is_worth_a_wait = length * self.row_bytes > (INLINE_BYTES if self._page_lock else 0)
        in_place = staged is None and is_worth_a_wait and self._may_read_in_place(is_run(absent))
        gathers: Sequence[tuple[int, Gather]] = ()
        if is_mixed:
            assert self._resident is not None and is_absent is not None
            numbers = as_vector(absent) if in_place else np.arange(len(absent))
            gathers = self._resident.gathers(as_vector(rows), is_absent, numbers)
        elif in_place and not is_run(absent):
            gathers = [(-1, Gather(self.backend.indices(-1 - as_vector(rows)), 0, len(rows)))]
        is_kept = length > 0 and self.present is not None and not self.present.is_full
        return Load(rows if is_mixed else absent, absent, length, staged, in_place, gathers, is_kept, stage)

    def _plan_transformed(self, rows: Rows, staged: Sequence[HostArray]) -> Load:
        """The load of a transform's results. They cross the bus in a narrower dtype if all of them came in that."""
        dtype, wide = staged[0].values.dtype, self.slots.dtype
        if any(part.values.dtype != dtype for part in staged):
            dtype, staged = wide, [self.backend.staged(part.values.astype(wide, copy=False)) for part in staged]
        return Load(rows, rows, len(rows), staged, narrow=None if dtype == wide else dtype)

    def plan_each(self, rows: np.ndarray, edges: list[int], is_absent: np.ndarray | None = None) -> list[Load]:
        """The load of each part of these rows, none of them staged. Where it can, it plans all at once."""
        parts = [slice(start, stop) for start, stop in zip(edges, edges[1:])]
        is_large = (edges[1] - edges[0]) * self.row_bytes > INLINE_BYTES
        is_gathered = is_large and self._may_read_in_place(of_runs=False)
        is_simple = self.column is not None and not self._last_stage and not is_run(simplified(rows))
        if is_simple and is_absent is None and not is_gathered and not self.present:
            return [Load(rows[part], rows[part], part.stop - part.start) for part in parts]
        if is_simple and (is_absent is None or is_gathered or not is_absent.any()):
            whole = self.plan(rows, is_absent)
            is_one_kernel = len(whole.gathers) == 1 and not whole.gathers[0][1].has_places
            if is_one_kernel and not whole.is_kept and (whole.in_place or whole.length == 0):
                return self._split(whole, parts, is_absent)
        return [self.plan(rows[part], None if is_absent is None else is_absent[part]) for part in parts]

    def _split(self, whole: Load, parts: list[slice], is_absent: np.ndarray | None) -> list[Load]:
        """The parts of a load that is one kernel's work."""
        ((allocation, gather),), loads, done = whole.gathers, [], 0
        counts = [part.stop - part.start if whole.length else 0 for part in parts]
        if is_absent is not None and whole.length:
            counts = np.add.reduceat(is_absent, [part.start for part in parts], dtype=np.int64).tolist()
        for part, count in zip(parts, counts):
            gathers = [(allocation, Gather(gather.indices, part.start, part.stop - part.start))]
            in_place = whole.in_place and count > 0
            loads.append(Load(whole.rows[part], whole.absent[done : done + count], count, None, in_place, gathers))
            done += count
        return loads

    def send(self, load: Load, array: DeviceArray | None = None) -> DeviceArray | None:
        """Queue the absent rows' upload, into `array` or a slot. If it is in place, it mixes the resident rows in."""
        rows, absent, length, staged, in_place, gathers, _, _, narrow = load
        if length == 0:
            return None
        nbytes = length * self.row_bytes
        if narrow is not None:
            nbytes, array = nbytes // self.slots.dtype.itemsize * narrow.itemsize, self._claim_narrow(narrow, length)
        self._totals.bytes_uploaded += nbytes
        if staged and not self.backend.is_gpu and len(staged) == 1:
            return staged[0].values
        if array is None:
            array = self.slots.claim(len(rows) if in_place and gathers else length)
        if staged:
            self.backend.write(array, staged)
        elif not in_place:
            self._read_now(array, absent, nbytes)
        elif self._page_lock and not (self._page_lock.is_locked or self._page_lock.request(nbytes)):
            self._read_now(array, rows, len(rows) * self.row_bytes)
        else:
            self._totals.bytes_read += nbytes
            if gathers:
                self._gather(array, gathers, self._host)
            elif self._host:
                values, address, page_lock = self._host
                part = HostArray(values[absent[0] : absent[-1] + 1], address + absent[0] * self.row_bytes, page_lock)
                self.backend.write(array, [part])
        return array

    def _claim_narrow(self, dtype: np.dtype, n_rows: int) -> DeviceArray:
        if dtype not in self._narrow_slots:
            self._narrow_slots[dtype] = self.backend.slots(self.slots.row_shape, dtype)
            self._narrow_slots[dtype].capacity = self.slots.capacity
        return self._narrow_slots[dtype].claim(n_rows)

    def complete(self, load: Load, array: DeviceArray | None) -> list[DeviceArray]:
        """The piece's arrays, from what `send` gave. It mixes resident rows in, and keeps those that are to stay."""
        if self._last_stage:
            return self._last_stage.apply(load.stage, array, self.slots)
        if load.narrow is not None and array is not None:
            return [array.astype(self.slots.dtype, "C")]
        if self.may_skip_gather and self._resident and load.length == 0 and len(self._resident.cells) == 1:
            return [Ungathered(self._resident.cells[0][0], load.gathers[0][1])]
        if load.gathers and not load.in_place:
            uploaded, array = array, self.slots.claim(len(load.rows))
            self._gather(array, load.gathers, uploaded)
        if load.is_kept and self._resident:
            self._resident.keep(load.rows, array)
        return [array]

    def _gather(
        self, array: DeviceArray, gathers: Sequence[tuple[int, Gather]], other: DeviceArray | HostArray | None
    ) -> None:
        for allocation, gather in gathers:
            source = self._resident.cells[allocation][0] if self._resident and allocation >= 0 else array
            self.backend.copy_rows(array, gather, source, source if other is None else other)
            other = None

    def _read_now(self, array: DeviceArray, rows: Rows, nbytes: int) -> None:
        backend, column = self.backend, self.column
        assert column is not None
        if self._host and nbytes <= (INLINE_BYTES if backend.overlaps else _PART_BYTES):
            self._take_from(self._host.values, array, rows if type(rows) is np.ndarray else as_vector(rows))
            self._totals.bytes_read += nbytes
        elif not backend.is_gpu and nbytes <= PIECE_BYTES:
            read_samples(column, rows, array)
        else:
            done = 0
            with contextlib.closing(self._parts(column, rows, nbytes)) as parts:
                for values in parts:
                    if done:  # so that the earlier parts' buffers can be used again
                        backend.end()
                        backend.drop_spent_buffers()
                    backend.write(array[done : done + len(values)], [backend.staged(values)])
                    done += len(values)

    def _take_from(self, values: np.ndarray, array: DeviceArray, rows: np.ndarray) -> None:
        """Upload a few rows from pageable memory, which has been read when the call returns. So nothing waits."""
        if not self.backend.is_gpu:
            values.take(rows, 0, array, "clip")  # "raise" would go through a buffer
            return
        if self._scratch is None or self._scratch.values.shape[0] != rows.shape[0]:
            scratch = np.empty(array.shape, array.dtype)
            self._scratch = HostArray(scratch, scratch.ctypes.data)
        values.take(rows, 0, self._scratch.values, "clip")
        self.backend.write(array, [self._scratch])

    def _parts(self, column: Column, rows: Rows, nbytes: int) -> Generator[np.ndarray, None, None]:
        """The rows' values in host buffers. The workers read the later ones while the earlier ones cross."""
        pinner = self.backend.pinner
        # A part of a chunk costs all its decoding.
        part_bytes = _PART_BYTES if column.layout.band_rows == 1 and self.backend.overlaps else PIECE_BYTES
        if nbytes <= part_bytes or not isinstance(column, DenseColumn):
            shape = column.buffer_shape(len(rows), rows)
            yield read_samples(column, rows, owned(BufferPool).empty(shape, column.dtype, pinner))
        elif isinstance(rows, range) and rows.step == 1:
            with contextlib.closing(scan_for_device(column, rows, pinner)) as scan:
                yield from (values for (values,) in scan.read(len(rows)))
        else:
            step = max(1, part_bytes // self.row_bytes)
            parts = (rows[start : start + step] for start in range(0, len(rows), step))
            requests = (Request(part, (0, len(part))) for part in parts)
            plan = plan_batches([column], step * self.row_bytes)
            with contextlib.closing(Prefetcher([column], requests, plan, None, pinner)) as prefetcher:
                yield from (values for (values,) in prefetcher.read(len(rows), lambda latest: True))


def scan_for_device(column: DenseColumn, rows: range, pinner: Pinner | None) -> Scan:
    """A scan in the pool's buffers. It recycles a large band's, since there may be room for one only."""
    has_large_bands = column.view.band_rows * column.view.row_bytes > 4 * PIECE_BYTES
    return Scan(column, rows, None if has_large_bands else pinner, recycles=has_large_bands)


def array_of(column: Column) -> np.ndarray | None:
    """The user's array in RAM, if its rows are the column's byte for byte and lie end to end."""
    array = column.view.in_memory if isinstance(column, DenseColumn) and column.view.is_verbatim else None
    return array if array is not None and array.flags.c_contiguous and array.flags.aligned else None
