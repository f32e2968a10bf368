"""One dataset's device memory, which serves any of its rows to `load` and to `Feed`."""

from __future__ import annotations

import contextlib
import weakref
from functools import partial
from typing import Callable, Sequence

import numpy as np

from gpuslab import framework
from gpuslab.columns.borrowed import are_as_noted, may_change, warn_if_slow_on_demand, write_flags
from gpuslab.columns.kinds import column_of
from gpuslab.common import counters
from gpuslab.common.rows import Rows, as_vector, is_run, simplified
from gpuslab.device.arithmetic import copier, widener
from gpuslab.device.backends.cpu import Backend, DeviceArray, Slots
from gpuslab.device.contents import SlabContents, joined
from gpuslab.device.cursors import PermutationCursor, ScanCursor
from gpuslab.device.ledger import MemoryLimit, SlabSpec, ledger
from gpuslab.device.limits import require_whole_fits, too_large
from gpuslab.device.published import Published, Run
from gpuslab.device.resident import ResidentRows
from gpuslab.device.route import Route, array_of
from gpuslab.device.stream import DeviceStream
from gpuslab.device.windows import Cutting, cutter_for
from gpuslab.errors import ArgumentError, GpuslabError
from gpuslab.planning.slab_size import INLINE_BYTES, PIECE_BYTES, SlabPlan, foreseen_piece_rows
from gpuslab.sampling.detectors import LongerVector, PermutationDetector, ScanDetector, unknown
from gpuslab.sources.derived.bus import Widening, for_the_bus
from gpuslab.sources.view import View


class Slab:
    """A dataset on one device.

    The first rows stay resident. Others are uploaded when asked for, or before if the calls reveal an order. Three
    kinds of data differ:

    - An array that the user may write to has no resident rows, and is never read ahead.
    - Windows have their source in slabs of its own while it fits, and after that they are plain rows.
    - A table, all of whose writes come through `write`, has resident rows on a card, and is never read ahead.
    """

    def __init__(
        self,
        view: View,
        backend: Backend,
        memory_limit: MemoryLimit,
        published: Published | None = None,
        is_table: bool = False,
    ) -> None:
        self._backend, self._memory_limit, self._ledger = backend, memory_limit, ledger()
        self._published = published or Published()
        self._release_page_lock: Callable[[], object] = lambda: None
        self._show(view, is_table)
        self._entry = self._ledger.add(self, backend, self._need(), memory_limit, self._allocator())
        self._is_lent = False  # `whole` has given its memory out

    def swap(self, view: View, is_table: bool = False) -> None:
        """Serve other data from now on, in the same memory where that suits it."""
        with self._ledger.lock:
            may_refill = self._keeps_rows and not self._is_lent
            self._show(view, is_table)
            entry, old, new = self._entry, self._entry.need, self._need()
            suits = may_refill and old[1:] == new[1:] and old.n_rows // 8 < new.n_rows <= old.n_rows
            may_fit_now = entry.plan.resident_rows < new.n_rows < old.n_rows
            if suits and entry.contents and not may_fit_now:
                entry.contents.forget_rows(min(entry.plan.resident_rows, new.n_rows))
                self._ledger.invalidate()
            else:
                self._renew_need()

    def lend(self, start: int, stop: int, is_awaited_later: bool = False) -> DeviceArray:
        """Consecutive rows that aren't published, for one call to read. Publishes those that are likely to follow.

        With `is_awaited_later`, the caller calls the back end's `upload_waiter` before the user's code runs again.
        """
        with self._ledger.lock:
            is_scan, contents = self._scans.observe(start, stop), self._settled(stop - start)
            self._published.run = None  # its piece's slot may be needed for the next
            if self._is_table and self._keeps_rows and stop <= contents.resident.present.n_rows:
                return self._lend_alone(contents, start, stop, is_scan)
            if self._may_change:
                return self._lend_in_place(contents, start, stop, is_awaited_later)
            scan = contents.scan
            if not (scan and scan.first <= start <= scan.frontier):
                contents = self._provide(stop - start, checks_free_memory=is_scan)
                scan = self._begin_scan(contents, start, stop) if is_scan else None
            batch = self._lend_scanned(contents, scan, start, stop) if scan else None
            return self._lend_alone(contents, start, stop, is_scan) if batch is None else batch

    def foreseen(self, index: np.ndarray) -> DeviceArray | None:
        """These rows, for the caller to keep and to write to, if they are next in a permutation that is under way."""
        with self._ledger.lock:
            contents = self._entry.contents
            if not (contents and contents.permutation and contents.permutation.foresees(index)):
                return None
            if self._generation != self._ledger.generation or not are_as_noted(self._flags):
                contents = self._provide(len(index))
            try:
                return self._widened(contents.permutation.take()) if contents.permutation else None
            except BaseException as error:
                _stop_after(error, contents)
                return None

    def fetch(self, rows: Rows, longer_vector: LongerVector = unknown) -> DeviceArray:
        """These rows, for the caller to keep and to write to."""
        if len(rows) * self._view.row_bytes == 0:
            return self._backend.empty((len(rows), *self._requested.shape[1:]), self._requested.dtype)
        if self._is_table:
            return self.fetch_of_a_table(as_vector(rows), waits=True)
        with self._ledger.lock:
            self._follow_flags()
            if is_run(rows := simplified(rows)) and not self._may_change:
                batch = self._published.hit(rows[0], rows[-1] + 1)
                batch = self.lend(rows[0], rows[-1] + 1) if batch is None else batch
                return batch if self._widen else joined(self._backend, [batch], len(rows))
            contents = self._provide(len(rows))
            batch = self._read(contents, rows)
            self._observe_permutation(contents, as_vector(rows), longer_vector)
            return batch

    def fetch_of_a_table(self, rows: np.ndarray, waits: bool) -> DeviceArray:
        """A copy of one or more rows of a table. Without `waits`, `write` must follow before the host changes it."""
        with self._ledger.lock:
            contents = self._settled(len(rows))
            if contents.mover is None:
                contents.fill_table(self._host)
            batch = contents.mover.load(rows, waits) if contents.mover else None
            return contents.read(rows) if batch is None else batch

    def write(self, array: np.ndarray, rows: np.ndarray, values: DeviceArray) -> None:
        """Write distinct rows of a table, to its array on the host and to the resident part."""
        values = values if values.flags.c_contiguous else values.copy("C")
        with self._ledger.lock:
            contents = self._entry.contents
            try:
                if not (contents and contents.mover and contents.mover.store(rows, values)):
                    array[rows] = np.asarray(values)
                    if contents:
                        contents.resident.overwrite(rows, values)
            except BaseException:  # the two may differ
                self.forget_rows()
                raise
        counters.totals().bytes_downloaded += len(rows) * self._view.row_bytes

    def forget_rows(self) -> None:
        """Make the resident rows absent, since the table has changed on the host."""
        with self._ledger.lock:
            if (contents := self._entry.contents) and contents.resident.present.n_rows:
                contents.forget_rows(contents.resident.present.n_rows)
                self._generation = -1

    def whole(self, companions: Sequence[View] = (), needed_by: str = "") -> DeviceArray:
        """All rows, which must not be written to. `companions` are other datasets that are needed whole with it."""
        n_rows = self._view.shape[0]
        if self._view.nbytes == 0:
            return self.fetch(range(n_rows))
        with self._ledger.lock:
            self._follow_flags()
            limit, need = self._ledger.largest_request(self._entry), self._need(whole=not self._cutter)
            require_whole_fits(self._requested, limit, companions, needed_by)
            if self._entry.need.n_rows < need.n_rows or self._entry.need.nbytes > limit:
                self._ledger.change_need(self._entry, need)
            contents = self._provide(n_rows) if self._cutter else self._provide(0, whole=True)
            if contents.resident.present.n_rows < n_rows:
                return self._read(contents, range(n_rows))
            contents.fill_run(0, n_rows)
            (array,) = contents.resident.views(0, n_rows)
            self._is_lent |= not self._widen  # a copy would double the memory; instead this is never refilled
            return self._widened(array)

    def fits(self) -> bool:
        """Whether all its rows, or the source of its windows, can stay on the device."""
        with self._ledger.lock:
            self._follow_flags()
            if self._cutter and not self._cutter.fits():
                self._stop_cutting()
            return bool(self._cutter) or (self._is_unchanging and self._ledger.would_fit(self._entry))

    def resident_rows(self, filled: bool = False) -> ResidentRows:
        """The resident part. Hold the ledger's lock. With `filled`, all rows are uploaded now if they fit."""
        contents, n_rows = self._provide(0, checks_free_memory=not filled), self._view.shape[0]
        if filled and contents.resident.present.n_rows == n_rows:
            contents.fill_run(0, n_rows)
        return contents.resident

    def settle(self) -> None:
        """Take its present share, which may cost its routes their rows. Hold the ledger's lock."""
        if not self._cutting():
            self.resident_rows()

    def route(self, slots: Slots, keeps_rows: bool, fills: bool = False) -> Route:
        """A way for its rows into these slots. Hold the ledger's lock.

        Args:
            keeps_rows: Use the resident part, or the source of its windows.
            fills: Upload all rows now if they fit.
        """
        self._follow_flags()
        cutting = self._cutting() if keeps_rows else None
        if not (keeps_rows and self._is_unchanging):
            return self._route(slots, None, cutting)
        if fills:
            with contextlib.suppress(ArgumentError):  # a value that the dtype can't hold may be in no wanted row
                self.resident_rows(filled=True)
        return self._route(slots, self.resident_rows(), None)

    def _show(self, view: View, is_table: bool) -> None:
        """Note all that follows from the data. `_requested` is what callers get, and `_view` what crosses the bus."""
        self._requested, self._is_table = view, is_table
        self._view, widening = self._for_the_bus(view)
        self._column = column = column_of(self._view)
        self._flags, self._may_change = write_flags(column), may_change(column)
        new_slab = partial(_WindowSourceSlab, backend=self._backend, memory_limit=self._memory_limit)
        self._cutter = cutter_for(self._view, new_slab)
        self._widen = widener(widening) if widening else None
        self._scans, self._permutations = ScanDetector(), PermutationDetector()
        self._generation, self._most_rows, self._published.run = -1, 0, None
        self._host = None if (array := array_of(column)) is None else self._backend.borrow(array)
        self._release_page_lock()
        if self._host and self._host.page_lock:
            self._release_page_lock = finalizer = weakref.finalize(self, self._host.page_lock.release)
            finalizer.atexit = False

    def _for_the_bus(self, view: View) -> tuple[View, Widening | None]:
        return for_the_bus(view)

    def _follow_flags(self) -> None:
        """Begin anew if the user has made an array under it writable or read-only."""
        if not are_as_noted(self._flags):
            self.swap(self._requested, self._is_table)

    @property
    def _is_unchanging(self) -> bool:
        return not (self._may_change or self._cutter)

    @property
    def _keeps_rows(self) -> bool:
        if self._is_table:  # unless the user has lifted its hold
            return self._backend.is_gpu and not any(is_writable for _, is_writable in self._flags)
        return self._is_unchanging

    def _need(self, whole: bool = False) -> SlabSpec:
        return SlabSpec(self._view.shape[0] if self._keeps_rows or whole else 0, self._view.shape[1:], self._view.dtype)

    def _allocator(self) -> Callable[[SlabSpec, SlabPlan], SlabContents]:
        return partial(SlabContents, self._backend, self._published, self._keeps_rows)

    def _renew_need(self) -> None:
        self._entry.allocate, self._is_lent = self._allocator(), False
        self._ledger.change_need(self._entry, self._need())

    def _cutting(self) -> Cutting | None:
        """The windows' last stage. If their source can't be on the device, they are plain rows from now on."""
        cutting = self._cutter.upload_source() if self._cutter else None
        if self._cutter and not cutting:
            self._stop_cutting()
        return cutting

    def _stop_cutting(self) -> None:
        self._cutter = None
        self._renew_need()

    def _settled(self, n_rows: int) -> SlabContents:
        """Its contents, for a batch of this many rows. The ledger is asked only if something has changed."""
        contents = self._entry.contents
        is_settled = self._generation == self._ledger.generation and n_rows <= self._most_rows
        if contents is None or not is_settled or (self._flags and not are_as_noted(self._flags)):
            return self._provide(n_rows)
        return contents

    def _provide(self, n_rows: int, whole: bool = False, checks_free_memory: bool = False) -> SlabContents:
        """Settle with the ledger for a batch of this many rows. Until its generation changes, nothing need be asked."""
        self._follow_flags()
        view, limit = self._view, self._ledger.largest_request(self._entry)
        if n_rows * self._requested.row_bytes > limit:
            raise too_large(self._requested, n_rows, limit)
        self._entry.batch_bytes = n_rows * view.row_bytes or self._entry.batch_bytes
        contents = self._ledger.provide(self._entry, whole, checks_free_memory)
        cutting = self._cutting() if self._cutter and self._cutter.is_due(n_rows * view.row_bytes) else None
        if self._entry.contents is None:  # the windows' source doesn't fit after all
            contents = self._ledger.provide(self._entry, whole)
        if contents.resident.present.n_rows > view.shape[0]:  # its memory was planned for earlier data
            contents.resident.forget(view.shape[0])
        if contents.view is None or contents.cutting is not cutting:
            misses = self._route(Slots(self._backend, view.shape[1:], view.dtype), contents.resident, cutting)
            contents.show(view, misses, cutting)
        if self._generation != self._ledger.generation:
            for stream in contents.streams:
                if stream.is_abandoned or stream.routes[0].is_outdated:
                    contents.stop_reading()
                self._allow_sending_ahead(stream)
        self._generation, self._most_rows = self._ledger.generation, limit // self._requested.row_bytes
        return contents

    def _route(self, slots: Slots, resident: ResidentRows | None, cutting: Cutting | None) -> Route:
        if cutting:
            return Route(None, slots, last_stage=cutting)
        host = self._host
        if host and resident and resident.present.n_rows == self._view.shape[0]:
            host = host._replace(page_lock=None)  # it is uploaded once, and locking takes as long as that
        return Route(self._column, slots, host, resident)

    def _may_stream(self, contents: SlabContents) -> bool:
        """Whether rows may be read ahead. Windows that are to be cut may not, until their source is there."""
        return self._is_unchanging or contents.cutting is not None

    def _streaming_route(self, contents: SlabContents, batch_rows: int) -> Route:
        view, slots = self._view, self._backend.slots(self._view.shape[1:], self._view.dtype)
        n_kept = view.shape[0] if contents.cutting else contents.resident.present.n_rows
        plan = self._entry.plan._replace(resident_rows=n_kept, row_bytes=view.row_bytes)
        slots.capacity = min(foreseen_piece_rows(plan, batch_rows, self._most_rows), view.shape[0])
        return self._route(slots, contents.resident, contents.cutting)

    def _allow_sending_ahead(self, stream: DeviceStream) -> None:
        piece_bytes = stream.routes[0].slots.capacity * self._view.row_bytes
        stream.sends_ahead = self._backend.overlaps and self._ledger.may_upload_ahead(piece_bytes)

    def _begin_scan(self, contents: SlabContents, start: int, stop: int) -> ScanCursor | None:
        """A scan from these rows on. If they are resident, None, and one is begun at the last batch that isn't."""
        present, size, n_rows = contents.resident.present, stop - start, self._view.shape[0]
        is_resident = stop <= present.n_rows and present.holds_run(start, stop)
        if not self._may_stream(contents) or (is_resident and (present.n_rows == n_rows or not present.is_full)):
            return None
        first = start + (present.n_rows - start) // size * size if is_resident else start
        if not (contents.scan and contents.scan.first == contents.scan.frontier == first):
            contents.stop_reading()
            contents.scan = ScanCursor(self._streaming_route(contents, size), range(first, n_rows), size)
            self._allow_sending_ahead(contents.scan.stream)
            contents.scan.stream.prepare()
        return None if is_resident else contents.scan

    def _observe_permutation(self, contents: SlabContents, rows: np.ndarray, longer_vector: LongerVector) -> None:
        # Until chunked rows are resident, filling them band by band beats reading them ahead one by one.
        if not (self._may_stream(contents) and (contents.resident.present.is_full or self._view.band_rows == 1)):
            return
        coming = self._permutations.observe(rows, longer_vector)
        if coming is not None and len(coming) and 0 <= coming.min() <= coming.max() < self._view.shape[0]:
            contents.stop_reading()
            self._permutations = PermutationDetector()
            contents.permutation = PermutationCursor(self._streaming_route(contents, len(rows)), coming, len(rows))
            self._allow_sending_ahead(contents.permutation.stream)
            contents.permutation.stream.prepare()

    def _lend_scanned(self, contents: SlabContents, scan: ScanCursor, start: int, stop: int) -> DeviceArray | None:
        try:
            pieces = scan.pieces_with(start, stop)
        except BaseException as error:
            _stop_after(error, contents)
            return None
        rows, array = pieces[0]
        if stop <= rows.stop:
            return self._publish(array, rows, start, stop, self._widen)
        views = [array[max(0, start - rows.start) : stop - rows.start] for rows, array in pieces if rows.start < stop]
        return self._widened(joined(self._backend, views, stop - start))

    def _lend_alone(self, contents: SlabContents, start: int, stop: int, is_scan: bool) -> DeviceArray:
        """Consecutive rows that no scan has."""
        resident, present = contents.resident, contents.resident.present
        contents.fill_run(start, stop)
        first = start - start % resident.rows_per_allocation
        last = min(first + resident.rows_per_allocation, present.n_rows)
        if stop > last:
            return self._widened(contents.read_run(start, stop))
        if not present.is_full:
            first, last = start, present.end_of_run(stop, last) if is_scan else stop
        # With allow_gc=False a function keeps its view, and so the allocation after the ledger has freed it.
        must_copy = not (framework.fw.core.config.allow_gc or self._ledger.has_room_for(contents.nbytes))
        convert = self._widen or (copier(self._requested.dtype) if must_copy else None)
        return self._publish(next(resident.views(first, last)), range(first, last), start, stop, convert)

    def _lend_in_place(self, contents: SlabContents, start: int, stop: int, is_awaited_later: bool) -> DeviceArray:
        """Rows that may change. Where it can, this publishes a slot that each later call refills."""
        host, size, row_bytes = self._host, stop - start, self._view.row_bytes
        is_direct = size * row_bytes <= INLINE_BYTES or (host and host.page_lock and host.page_lock.request(0))
        if host and is_direct and (refiller := self._backend.refiller(host, size)):
            (slot, refill), n_rows = refiller, self._view.shape[0]
            run = Run(slot, 0, n_rows, n_rows, size, self._ledger, self._generation, self._scans.latest, self._flags)
            self._published.run = run._replace(
                convert=self._widen,
                totals=counters.totals(),
                row_bytes=row_bytes,
                refill=refill,
                fewest_rows=1 if size * row_bytes <= PIECE_BYTES else max(1, size // 2),
            )
            if (batch := self._published.hit(start, stop, is_awaited_later)) is not None:
                return batch
        return self._read(contents, range(start, stop))

    def _publish(
        self,
        array: DeviceArray,
        rows: range,
        start: int,
        stop: int,
        convert: Callable[[DeviceArray], DeviceArray] | None,
    ) -> DeviceArray:
        """Publish an array of these rows, and give those from `start` to `stop`."""
        sizes = rows.start, rows.stop, self._view.shape[0], self._most_rows
        terms = self._ledger, self._generation, self._scans.latest, self._flags
        self._published.run = Run(array, *sizes, *terms, convert)
        batch = array[start - rows.start : stop - rows.start]
        return convert(batch) if convert else batch

    def _read(self, contents: SlabContents, rows: Rows) -> DeviceArray:
        if self._may_change:
            warn_if_slow_on_demand(self._column, len(rows), 1)
        return self._widened(contents.read(rows))

    def _widened(self, batch: DeviceArray) -> DeviceArray:
        return self._widen(batch) if self._widen else batch


class _WindowSourceSlab(Slab):
    """The slab of the arrays under some windows. Those are cut from its resident rows, so the rows aren't narrowed."""

    def _for_the_bus(self, view: View) -> tuple[View, None]:
        return view, None


def _stop_after(error: BaseException, contents: SlabContents) -> None:
    """Stop the streams. A piece's error may be of rows that nobody asks for, so the batch is then read alone."""
    contents.stop_reading()
    if not isinstance(error, GpuslabError):
        raise error
