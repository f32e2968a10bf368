"""One dataset's device memory, which serves any of its rows to `load` and to `Feed`."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NamedTuple, Sequence, cast

import numpy as np

from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.watched import is_slow_to_check, watch
from gpuslab.common.row_set import RowSet
from gpuslab.common.rows import Rows, as_vector, simplified
from gpuslab.device.backend import Backend
from gpuslab.device.ledger import Allowance, Need, ledger
from gpuslab.device.limits import require_whole_fits, too_large
from gpuslab.device.misses import Misses
from gpuslab.device.permutation_uploader import LongerVector, PermutationUploader, unknown
from gpuslab.device.resident import ResidentRows
from gpuslab.device.scan_uploader import ScanUploader
from gpuslab.errors import warn_once
from gpuslab.planning.slab_size import PIECE_BYTES, SMALL_BATCH_BYTES, SlabPlan
from gpuslab.sources.view import View


class _Ready(NamedTuple):
    """Rows on the device from which slices can be served with no more to do."""

    start: int = 0
    stop: int = 0
    array: Any = None
    most_rows: int = 0  # of a slice that is known to be within the limits
    must_copy: bool = False


class _Contents:
    """All that a slab has on the device. The ledger owns it."""

    def __init__(self, backend: Backend, need: Need, plan: SlabPlan) -> None:
        self.resident = ResidentRows(backend, need, plan)
        self.nbytes = plan.resident_rows * plan.row_bytes
        self.view: View | None = None  # whose rows it has
        self.ready = _Ready()

    def show(self, column: DenseColumn, backend: Backend, n_resident: int) -> None:
        self.resident.present = RowSet(n_resident)
        self.scans, self.permutations = ScanUploader(column, backend), PermutationUploader(column, backend)
        self.view = column.view

    def stop_reading(self) -> None:
        self.ready = _Ready()
        if self.view:
            self.scans.close()
            self.permutations.close()

    def close(self) -> None:
        self.stop_reading()
        self.resident.close()


class Slab:
    """The first rows stay resident. Others are uploaded when asked for, or before if the calls reveal an order."""

    def __init__(self, view: View, backend: Backend, allowance: Allowance) -> None:
        self._backend, self._ledger = backend, ledger()
        self._show(view)
        self._entry = self._ledger.add(self, backend, self._need(), allowance, partial(_Contents, backend))
        self._is_lent = False

    def _show(self, view: View) -> None:
        self._requested, self._view = view, view.narrowest()
        self.watch = watch(DenseColumn(self._view))  # through which all rows of a borrowed array must come
        self._column = cast(DenseColumn, self.watch or DenseColumn(self._view))
        self._misses = Misses(self._column, self._backend)

    def _need(self) -> Need:
        return Need(self._view.shape[0], self._view.shape[1:], self._view.dtype)

    def swap(self, view: View) -> None:
        """Serve other data from now on, in the same memory where that suits it."""
        with self._ledger.lock:
            self._show(view)
            entry, old, new = self._entry, self._entry.need, self._need()
            suits = not self._is_lent and old[1:] == new[1:] and old.n_rows // 8 < new.n_rows <= old.n_rows
            may_fit_now = entry.plan.resident_rows < new.n_rows < old.n_rows
            if suits and entry.contents and not may_fit_now:
                entry.contents.stop_reading()
                entry.contents.view = None
            else:
                self._ledger.change_need(entry, new)
                self._is_lent = False

    def drop_outdated_rows(self) -> None:
        if self.watch and self.watch.is_outdated:
            self.swap(self._requested)

    def fits(self) -> bool:
        return self._ledger.would_fit(self._entry)

    def hit(self, rows: range) -> Any:
        """What `fetch` would lend, if these consecutive rows are ready. Else None."""
        with self._ledger.lock:
            if (contents := self._entry.contents) is None or not self._ledger.is_settled(self._entry):
                return None
            first, last, array, most_rows, must_copy = contents.ready
            start, stop = rows.start, rows.stop
            if not first <= start < stop <= min(last, start + most_rows):
                return None
            if self.watch and self.watch.has_changed(rows):
                return None
            contents.scans.detector.observe(start, stop)
            batch = array[start - first : stop - first]
            return self._backend.copy(batch, self._requested.dtype) if must_copy else batch

    def fetch(self, rows: Rows, longer_vector: LongerVector = unknown, may_lend: bool = False) -> Any:
        """These rows, for the caller to keep and to write to. With `may_lend`, perhaps a view for one call to read."""
        view, dtype = self._view, self._requested.dtype
        if len(rows) * view.row_bytes == 0:
            return self._backend.empty((len(rows), *view.shape[1:]), dtype)
        with self._ledger.lock:
            limit = self._ledger.largest_request(self._entry)
            if len(rows) * self._requested.row_bytes > limit:
                raise too_large(self._requested, len(rows), limit)
            if not (isinstance(rows, range) and rows.step == 1):
                rows = simplified(rows)
            self._entry.batch_bytes = len(rows) * view.row_bytes
            return self._checked(rows, partial(self._fetch, rows, longer_vector, may_lend))

    def _fetch(self, rows: Rows, longer_vector: LongerVector, may_lend: bool) -> Any:
        contents, dtype = self._contents(), self._requested.dtype
        try:
            if isinstance(rows, range) and rows.step == 1:
                return self._fetch_run(contents, rows.start, rows.stop, may_lend)
            return self._fetch_vector(contents, as_vector(rows), longer_vector).astype(dtype, "C", copy=False)
        except BaseException:
            contents.stop_reading()
            raise

    def _checked(self, rows: Rows, serve: Callable[[], Any]) -> Any:
        """What `serve` gives, once that is what the borrowed array holds."""
        if self.watch is None:
            return serve()
        if is_slow_to_check(self._column, len(rows), 1):
            warn_once(
                f"{self._view} may be written to, so each batch is read again to check it, which is slow in chunks. "
                "If you don't change it, open it read-only or pass its path.",
                about=f"checks of {self._view}",
            )
        try:
            batch = serve()
            if self.watch.has_changed(rows):
                del batch
                self.swap(self._requested)
                batch = serve()
                self.watch.has_changed(rows)  # notes the rows that were uploaded as they lie
        except BaseException:
            self.swap(self._requested)  # some rows may have arrived unnoted
            raise
        return batch

    def whole(self, companions: Sequence[View] = (), needed_by: str = "") -> Any:
        """All rows, which must not be written to. `companions` are other datasets that are needed whole with it."""
        n_rows = self._view.shape[0]
        if self._view.nbytes == 0:
            return self.fetch(range(n_rows))
        with self._ledger.lock:
            limit = self._ledger.largest_request(self._entry)
            require_whole_fits(self._requested, limit, companions, needed_by)
            if self._entry.need != self._need() and self._entry.need.nbytes > limit:
                self._ledger.change_need(self._entry, self._need())
            array = self._checked(range(n_rows), self._fill_whole)
            if array.dtype != self._requested.dtype:
                return array.astype(self._requested.dtype)
            self._is_lent = True  # a copy would double the memory; instead this allocation is never refilled
            return array

    def _fill_whole(self) -> Any:
        resident = self._contents(whole=True).resident
        self._misses.fill_run(resident, 0, self._view.shape[0])
        (array,) = resident.views(0, self._view.shape[0])
        return array

    def fill(self) -> None:
        """Upload the absent rows now, if all rows can be resident. Hold the ledger's lock."""
        n_rows, present = self._view.shape[0], self.resident_rows()
        if present.n_rows == n_rows and not present.is_full:
            self._checked(range(n_rows), lambda: self._misses.fill_run(self._contents().resident, 0, n_rows))

    def as_one_array(self) -> Any:
        """All rows, for a kernel that is launched under the lock. None unless one allocation can hold them."""
        n_rows = self._view.shape[0]
        if min(self.resident_rows().n_rows, self._entry.plan.rows_per_allocation) < n_rows:
            return None
        self.fill()
        return next(self._contents().resident.views(0, n_rows))

    def resident_rows(self) -> RowSet:
        """It is another object whenever the rows are lost. Hold the ledger's lock."""
        return self._contents().resident.present

    def assemble(self, rows: np.ndarray, is_uploaded: np.ndarray, uploaded: Any) -> Any:
        """These rows in the stored dtype, from those that were uploaded and the resident ones. Hold the lock."""
        resident, others = self._contents().resident, rows[~is_uploaded]
        if others.max(initial=-1) >= resident.present.n_rows:  # they weren't foreseen, or the slab has shrunk since
            is_uploaded = rows >= resident.present.n_rows
            uploaded, others = self._misses.upload_rows(rows[is_uploaded], len(rows)), rows[~is_uploaded]
        elif uploaded is not None and not resident.present.is_full:
            resident.scatter(rows[is_uploaded], uploaded)
        if len(others) == 0:
            return uploaded
        self._misses.fill_rows(resident, others)
        batch = self._backend.empty((len(rows), *self._view.shape[1:]), self._view.dtype)
        resident.gather(rows, batch, is_uploaded, uploaded)
        return batch

    def _contents(self, whole: bool = False) -> _Contents:
        contents = self._ledger.provide(self._entry, whole)
        if contents.view is None:
            contents.show(self._column, self._backend, min(self._entry.plan.resident_rows, self._view.shape[0]))
        return contents

    def _fetch_vector(self, contents: _Contents, rows: np.ndarray, longer_vector: LongerVector) -> Any:
        if piece := contents.permutations.foreseen(rows):
            return self.assemble(rows, piece.is_uploaded, piece.arrays[0] if piece.arrays else None)
        batch = self.assemble(rows, np.zeros(len(rows), bool), None)
        contents = self._contents()  # others, if the slab's share has changed meanwhile
        contents.permutations.observe(rows, longer_vector, contents.resident.present)
        return batch

    def _fetch_run(self, contents: _Contents, start: int, stop: int, may_lend: bool) -> Any:
        resident, present, dtype = contents.resident, contents.resident.present, self._requested.dtype
        split = min(max(start, present.n_rows), stop)  # the rows before it belong to the resident part
        contents.ready = _Ready()  # its piece's memory may be needed for the next
        pieces = self._scanned_pieces(contents, start, split, stop)
        for rows, array in pieces:
            if not present.holds_run(rows.start, min(rows.stop, present.n_rows)):
                resident.write(rows.start, array, from_host=False)
        must_copy = dtype != self._view.dtype
        if pieces and pieces[0][0].start <= start and stop <= pieces[0][0].stop:
            rows, array = pieces[0]
            if not contents.scans.drop_if_done(stop):
                contents.ready = _Ready(rows.start, rows.stop, array, stop - start, must_copy)
            views = [array[start - rows.start : stop - rows.start]]
        else:
            self._misses.fill_run(resident, start, split)
            views = list(resident.views(start, split))
            # With allow_gc=False a function keeps its view, and so the allocation after the ledger has freed it.
            must_copy = must_copy or (start < split and not self._ledger.has_room_for(contents.nbytes))
            if split == stop and present.is_full:
                contents.ready = self._ready_rows(resident, start, stop, must_copy)
            for rows, array in pieces:
                if split < (end := min(stop, rows.stop)):
                    views.append(array[max(split - rows.start, 0) : end - rows.start])
        if views and len(views[0]) == stop - start:
            return views[0] if may_lend and not must_copy else self._backend.copy(views[0], dtype)
        batch, done = self._backend.empty((stop - start, *self._view.shape[1:]), self._view.dtype), 0
        for view in views:
            batch[done : done + len(view)] = view
            done += len(view)
        if start + done < stop:
            self._misses.upload_run(batch[done:], start + done)
        return batch.astype(dtype, "C", copy=False)

    def _ready_rows(self, resident: ResidentRows, start: int, stop: int, must_copy: bool) -> _Ready:
        """Where others follow the resident rows, only half the way there: a scan must begin to read those in time."""
        n_resident, first = resident.present.n_rows, start - start % self._entry.plan.rows_per_allocation
        array = next(
            resident.views(first, n_resident if n_resident == self._view.shape[0] else (stop + n_resident) // 2)
        )
        return _Ready(first, first + len(array), array, stop - start, must_copy)

    def _scanned_pieces(self, contents: _Contents, start: int, split: int, stop: int) -> list[tuple[range, Any]]:
        present, row_bytes = contents.resident.present, self._view.row_bytes
        is_small = (stop - start) * row_bytes < SMALL_BATCH_BYTES
        is_all_resident = present.holds_all_of(self._view.shape[0])
        if is_all_resident or (self._misses.at_hand is not None and not (is_small and self._backend.is_gpu)):
            return []
        # The slab's window is room for two pieces. A batch that is larger is a piece of its own.
        window_rows = self._entry.plan.window_rows or min(PIECE_BYTES // row_bytes, present.n_rows // 8)
        most_rows = max(window_rows // 2, stop - start)
        absent = split if present.holds_run(start, split) else start
        return contents.scans.pieces(start, stop, absent, present, most_rows)
