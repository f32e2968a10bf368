"""One dataset's device memory, which serves any of its rows to `load` and to `Feed`."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from gpuslab.columns.dense import DenseColumn
from gpuslab.common.row_set import RowSet
from gpuslab.common.rows import Rows, as_vector, simplified, true_runs
from gpuslab.common.sizes import KiB
from gpuslab.device.backend import Backend
from gpuslab.device.ledger import Allowance, Need, ledger
from gpuslab.device.limits import require_whole_fits, too_large
from gpuslab.device.resident import ResidentRows
from gpuslab.device.scan_uploader import ScanUploader
from gpuslab.device.uploader import Target, Uploader
from gpuslab.io.buffer_pool import BufferPool
from gpuslab.io.changes import ChangeDetector
from gpuslab.io.read_plan import plan_batches
from gpuslab.io.reads import read_samples
from gpuslab.io.scan import scan
from gpuslab.planning.slab_size import PIECE_BYTES, SlabPlan
from gpuslab.runtime import owned
from gpuslab.sampling.detectors import PermutationDetector, ScanDetector
from gpuslab.sampling.request import Request
from gpuslab.sources.view import View

SMALL_BATCH_BYTES = 128 * KiB  # below this, a transfer's latency outweighs a copy on the device
_MISSES_BEFORE_WHOLE_BANDS = 8


class _Contents:
    """All that a slab has on the device. The ledger owns it."""

    def __init__(self, backend: Backend, need: Need, plan: SlabPlan) -> None:
        self.resident = ResidentRows(backend, need, plan)
        self.nbytes = plan.resident_rows * plan.row_bytes
        self.scan: ScanUploader | None = None
        self.permutation: Uploader | None = None
        self.coming_rows = np.empty(0, np.int64)  # of the permutation
        self.batch_rows = self.n_misses = 0

    def stop_reading(self) -> None:
        for reader in (self.scan, self.permutation):
            if reader:
                reader.close()
        self.scan = self.permutation = None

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
        self._column = DenseColumn(self._view)
        self._scans, self._permutations, self._last_stop = ScanDetector(), PermutationDetector(), -1
        self._changes: ChangeDetector | None = None

    def _need(self) -> Need:
        return Need(self._view.shape[0], self._view.shape[1:], self._view.dtype)

    def swap(self, view: View) -> None:
        """Serve other data from now on, in the same memory where that suits it."""
        with self._ledger.lock:
            self._show(view)
            entry, old, new = self._entry, self._entry.need, self._need()
            suits = not self._is_lent and old[1:] == new[1:] and old.n_rows // 8 < new.n_rows <= old.n_rows
            may_fit_now = entry.plan.resident_rows < new.n_rows < old.n_rows
            if suits and entry.contents is not None and not may_fit_now:
                entry.contents.stop_reading()
                entry.contents.resident.present = RowSet(min(entry.plan.resident_rows, new.n_rows))
            else:
                self._ledger.change_need(entry, new)
                self._is_lent = False

    def fetch(self, rows: Rows, longer_vector: Callable[[], np.ndarray | None] = lambda: None) -> Any:
        """A copy of these rows: no refill changes it, and nothing done to it changes the slab.

        `longer_vector` gives the vector that `rows` may be a slice of.
        """
        view, dtype = self._view, self._requested.dtype
        if len(rows) * view.row_bytes == 0:
            return self._backend.empty((len(rows), *view.shape[1:]), dtype)
        with self._ledger.lock:
            limit = self._ledger.largest_request(self._entry)
            if len(rows) * self._requested.row_bytes > limit:
                raise too_large(self._requested, len(rows), limit)
            if not (isinstance(rows, range) and rows.step == 1):
                rows = simplified(rows)
            self.notice_changes(int(rows[0]), len(rows))
            self._entry.batch_bytes = len(rows) * view.row_bytes
            contents = self._contents()
            try:
                if isinstance(rows, range) and rows.step == 1:
                    return self._fetch_run(contents, rows.start, rows.stop, dtype)
                return self._fetch_vector(contents, as_vector(rows), longer_vector).astype(dtype, "C", copy=False)
            except BaseException:
                contents.stop_reading()
                raise

    def whole(self, companions: Sequence[View] = ()) -> Any:
        """All rows, which must not be written to. `companions` are other datasets that are needed whole with it."""
        n_rows = self._view.shape[0]
        if self._view.nbytes == 0:
            return self.fetch(range(n_rows))
        with self._ledger.lock:
            limit = self._ledger.largest_request(self._entry)
            require_whole_fits(self._requested, limit, companions)
            if self._entry.need != self._need() and self._entry.need.nbytes > limit:
                self._ledger.change_need(self._entry, self._need())
            self.notice_changes(0, n_rows)
            contents = self._contents(whole=True)
            self._fill_run(contents, 0, n_rows)
            (array,) = contents.resident.views(0, n_rows)
            if array.dtype != self._requested.dtype:
                return array.astype(self._requested.dtype)
            self._is_lent = True  # a copy would double the memory; instead this allocation is never refilled
            return array

    def resident_rows(self) -> RowSet:
        """It is another object whenever the rows are lost. Hold the ledger's lock."""
        return self._contents().resident.present

    def assemble(self, rows: np.ndarray, is_uploaded: np.ndarray, uploaded: Any) -> Any:
        """These rows in the stored dtype, from those that were uploaded and the resident ones. Hold the lock."""
        contents = self._contents()
        resident, others = contents.resident, np.flatnonzero(~is_uploaded)
        if len(others) and rows[others].max() >= resident.present.n_rows:  # the slab has shrunk since the upload
            return self._fetch_unforeseen(contents, rows)
        if len(others) < len(rows) and not resident.present.is_full:
            resident.scatter(rows[is_uploaded], uploaded)
        if len(others) == 0:
            return uploaded
        batch = self._backend.empty((len(rows), *self._view.shape[1:]), self._view.dtype)
        self._fill_scattered(contents, rows[others])
        resident.gather(rows, batch, is_uploaded, uploaded)
        return batch

    def notice_changes(self, first_row: int = 0, n_rows: int = 0) -> None:
        """Forget the resident rows if the user has written to the array."""
        if self._changes is not None and self._changes.has_changed(first_row, n_rows):
            self.swap(self._requested)
        if self._changes is None and self._view.source.borrowed:
            self._changes = ChangeDetector(self._view, n_rows)

    def _contents(self, whole: bool = False) -> _Contents:
        contents = self._ledger.provide(self._entry, whole)
        if contents.resident.present.n_rows > self._view.shape[0]:  # room that larger data asked for
            contents.resident.present = RowSet(self._view.shape[0])
        return contents

    def _fetch_run(self, contents: _Contents, start: int, stop: int, dtype: np.dtype) -> Any:
        resident, present = contents.resident, contents.resident.present
        split = min(max(start, present.n_rows), stop)  # the rows before it belong to the resident part
        pieces = []
        if not (present.is_full and present.n_rows == self._view.shape[0]):
            follows, self._last_stop = start == self._last_stop, stop
            pieces = self._scanned_pieces(contents, start, stop, split if present.holds_run(start, split) else start)
            for rows, array in pieces:
                if not present.holds_run(rows.start, min(rows.stop, present.n_rows)):
                    resident.write(rows.start, array, from_host=False)
            if follows and contents.scan and len(pieces) == 1 and pieces[0][0] == range(start, stop):
                contents.scan.drop_before(stop)  # the piece is the batch, and needs no copy
                return pieces[0][1].astype(dtype, "C", copy=False)
            if not present.holds_run(start, split):
                self._fill_run(contents, start, split)
        views = list(resident.views(start, split))
        views += [
            a[max(split - r.start, 0) : min(stop, r.stop) - r.start] for r, a in pieces if split < min(stop, r.stop)
        ]
        if len(views) == 1 and len(views[0]) == stop - start:
            return views[0].astype(dtype, order="C")
        batch, done = self._backend.empty((stop - start, *self._view.shape[1:]), self._view.dtype), 0
        for view in views:
            batch[done : done + len(view)] = view
            done += len(view)
        for row, values in self._read_run(start + done, stop):
            self._backend.wait(self._backend.upload(batch[row - start : row - start + len(values)], values))
        return batch.astype(dtype, "C", copy=False)

    def _scanned_pieces(self, contents: _Contents, start: int, stop: int, absent: int) -> list[tuple[range, Any]]:
        """Follows a scan. Gives pieces that hold rows `absent` to `stop`, or none."""
        n_rows, size, present = self._view.shape[0], stop - start, contents.resident.present
        scanned, is_small = self._scans.observe(start, stop), size * self._view.row_bytes < SMALL_BATCH_BYTES
        if not scanned or (self._as_it_lies(start, stop) is not None and not (is_small and self._backend.is_gpu)):
            return []
        # Rows that are uploaded for nothing cost more than rows read for nothing, so this waits for more evidence.
        capacity = self._entry.plan.window_rows // 2 or PIECE_BYTES // 2 // self._view.row_bytes if is_small else size
        piece_rows = size * max(1, min(scanned - 2 * size, capacity) // size)
        first, horizon, uploader = absent if absent < stop else present.n_rows, stop + 2 * scanned, contents.scan
        if not (uploader and uploader.reaches(first)) and first < min(horizon, n_rows):
            is_just_ahead = uploader and absent < stop <= uploader.frontier < min(stop + 3 * piece_rows, n_rows)
            is_a_hole = first < present.n_rows and present.holds_run(stop, min(stop + size, present.n_rows))
            if not is_just_ahead and not is_a_hole and (absent < stop or present.is_full):
                contents.stop_reading()
                uploader = contents.scan = ScanUploader(self._view, self._backend, first)
        if uploader is None:
            return []
        uploader.scan.horizon = horizon
        uploader.drop_before(start)
        is_needed = absent < stop and uploader.reaches(absent)
        if is_needed and uploader.frontier < stop:
            end = start + piece_rows if uploader.frontier == absent else uploader.frontier + piece_rows
            uploader.upload(max(end, stop), capacity)
        if stop <= uploader.frontier < stop + piece_rows and self._uploads_ahead(size):
            uploader.upload_ahead(uploader.frontier - (uploader.frontier - stop) % size + piece_rows, capacity)
        elif stop <= uploader.frontier < min(horizon, n_rows):
            uploader.scan.read_ahead()
        return uploader.pieces(absent, stop) if is_needed else []

    def _uploads_ahead(self, n_rows: int) -> bool:
        return self._backend.overlaps and self._ledger.has_room_for_second_batch(n_rows * self._view.row_bytes)

    def _fetch_vector(self, contents: _Contents, rows: np.ndarray, longer: Callable[[], np.ndarray | None]) -> Any:
        present, coming, size = contents.resident.present, contents.coming_rows, contents.batch_rows
        uploader = contents.permutation
        if uploader and not uploader.is_abandoned and np.array_equal(coming[:size], rows):
            contents.coming_rows, self._permutations = coming[size:], PermutationDetector()
            piece = uploader.take(0, upload_next=len(coming) > size and self._uploads_ahead(size))
            if len(coming) <= size:
                contents.stop_reading()
            return self.assemble(piece.rows, piece.is_uploaded, piece.arrays[0] if piece.arrays else None)
        # Until chunked rows are resident, filling them band by band beats reading them ahead one by one.
        is_worthwhile = present.n_rows < self._view.shape[0] if present.is_full else self._view.band_rows == 1
        found = self._permutations.observe(rows, longer) if is_worthwhile else None
        batch = self._fetch_unforeseen(contents, rows)
        if found is not None and len(found) and 0 <= found.min() <= found.max() < self._view.shape[0]:
            contents.stop_reading()
            contents.coming_rows, contents.batch_rows, size = found, len(rows), len(rows)
            requests = (Request(found[at : at + size], (0, size)) for at in range(0, len(found), size))
            sizes = itertools.chain([size] * (len(found) // size), [len(found) % size])
            columns, targets = [self._column], [Target(self._backend, size)]
            plan = plan_batches(columns, size * self._view.row_bytes)
            contents.permutation = Uploader(columns, targets, requests, plan, sizes, [present])
        return batch

    def _fetch_unforeseen(self, contents: _Contents, rows: np.ndarray) -> Any:
        is_streamed = rows >= contents.resident.present.n_rows
        return self.assemble(rows, is_streamed, self._upload_rows(rows[is_streamed], len(rows)))

    def _upload_rows(self, rows: np.ndarray, capacity: int) -> Any:
        if len(rows) == 0:
            return None
        array = self._backend.empty((capacity, *self._view.shape[1:]), self._view.dtype)[: len(rows)]
        step = max(1, PIECE_BYTES // self._view.row_bytes)
        for at in range(0, len(rows), step):
            self._backend.wait(self._backend.upload(array[at : at + step], self._read(rows[at : at + step])))
        return array

    def _fill_run(self, contents: _Contents, start: int, stop: int) -> None:
        view, present = self._view, contents.resident.present
        if not present.is_full and self._wants_whole_bands(contents):
            start, stop = (
                max(0, view.band_start(start)),
                min(view.band_start(stop - 1) + view.band_rows, present.n_rows),
            )
        for first, last in () if present.is_full else true_runs(~present.flags(start, stop)):
            for row, values in self._read_run(start + first, start + last):
                contents.resident.write(row, values, from_host=True)

    def _fill_scattered(self, contents: _Contents, rows: np.ndarray) -> None:
        view, present = self._view, contents.resident.present
        if present.is_full or len(absent := rows[~present.holds(rows)]) == 0:
            return
        if self._wants_whole_bands(contents):
            bands = np.unique(view.band_start(absent))[:, None] + np.arange(view.band_rows)
            absent = np.append(absent, bands.clip(0, present.n_rows - 1))
        absent, step = np.unique(absent[~present.holds(absent)]), max(1, PIECE_BYTES // view.row_bytes)
        for some in (absent[at : at + step] for at in range(0, len(absent), step)):
            contents.resident.scatter(some, self._upload_rows(some, len(some)))

    def _wants_whole_bands(self, contents: _Contents) -> bool:
        """Once misses prove frequent, keep all that a chunk held rather than decode it again for each row."""
        contents.n_misses += 1
        is_frequent = contents.n_misses > _MISSES_BEFORE_WHOLE_BANDS
        return is_frequent and 1 < self._view.band_rows <= PIECE_BYTES // self._view.row_bytes

    def _read(self, rows: Rows) -> np.ndarray:
        out = owned(BufferPool).empty((len(rows), *self._view.shape[1:]), self._view.dtype, self._backend.pinner)
        return read_samples(self._column, rows, out)

    def _read_run(self, start: int, stop: int) -> Iterable[tuple[int, np.ndarray]]:
        if start >= stop:
            return []
        if (array := self._as_it_lies(start, stop)) is not None:
            return [(start, array)]
        is_one_piece = (stop - start) * self._view.row_bytes <= PIECE_BYTES
        return [(start, self._read(range(start, stop)))] if is_one_piece else scan(self._view, start, stop)

    def _as_it_lies(self, start: int, stop: int) -> np.ndarray | None:
        """These rows where they can be uploaded from the user's own array."""
        view = self._view
        if view.in_memory is None or not view.is_verbatim or self._backend.pinner:
            return None
        array = view.in_memory[start:stop]
        return (
            array.reshape(stop - start, *view.shape[1:]) if array.flags.c_contiguous and array.flags.aligned else None
        )
