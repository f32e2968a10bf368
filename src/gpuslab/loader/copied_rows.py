"""The memory of a private copy, which holds only the rows that were asked for."""

from __future__ import annotations

import mmap
import threading
import weakref

import numpy as np

from gpuslab.columns.checksums import row_checksums
from gpuslab.columns.dense import DenseColumn
from gpuslab.common.cached import cached_property
from gpuslab.common.ram import require_ram
from gpuslab.common.rows import as_slice, true_runs
from gpuslab.common.sizes import MiB
from gpuslab.errors import TooLargeError
from gpuslab.io.reads import read_samples
from gpuslab.loader.snapshot import Snapshot

_TRIM_BYTES = 64 * MiB
_MAP_NORESERVE = 0x4000  # which `mmap` names only from Python 3.13
_REMEDY = "To change data that is larger than RAM, write a new file with gpuslab.create."


class CopiedRows:
    """Address space for a whole array, which is lent as real ndarrays, so that any write to them is kept.

    Nothing tells of such a write, so each row has the checksum that it was read with. Rows that are unchanged and
    no longer lent are given up again, and a loop over a large array takes bounded memory.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self._stored = snapshot, snapshot.view
        self.whole: np.ndarray | None = None  # once every row was asked for together
        self._loans: list[tuple[weakref.ref[np.ndarray], range]] = []
        self._held_bytes, self._trim_at = 0, _TRIM_BYTES
        self._lock = threading.Lock()

    @cached_property
    def _memory(self) -> mmap.mmap:
        try:
            return mmap.mmap(-1, max(1, self._stored.nbytes), mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except OSError as error:
            raise TooLargeError(f"There is no address space for a copy of {self._stored}. {_REMEDY}") from error

    @cached_property
    def _checksums(self) -> np.ndarray:
        """0 for a row that is absent. It takes memory only where it is written to."""
        n_rows = self._stored.shape[0]
        return np.frombuffer(mmap.mmap(-1, 8 * max(1, n_rows), mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint64)[:n_rows]

    def _array(self) -> np.ndarray:
        """A new object, which every view of it keeps alive."""
        return np.ndarray(self._stored.shape, self._stored.dtype, self._memory)

    def lend(self, rows: range) -> np.ndarray:
        """An array of the whole shape, of which only these rows may be used."""
        with self._lock:
            return self._new_loan(rows) if self.whole is None else self.whole

    def _new_loan(self, rows: range) -> np.ndarray:
        if self._held_bytes + 1024 * len(self._loans) > self._trim_at:
            self._trim()
            require_ram(self._held_bytes, f"Changing more of {self._stored}", _REMEDY)
        array, is_whole = self._array(), len(rows) == self._stored.shape[0]
        if array.size and rows:
            self._fill(array, rows if rows.step > 0 else rows[::-1], is_whole)
        if is_whole or not array.size:
            self.whole = array
        else:
            self._loans.append((weakref.ref(array), rows))
        return array

    def _fill(self, array: np.ndarray, rows: range, is_whole: bool) -> None:
        runs = [rows]
        if self._held_bytes:
            runs = [rows[start:stop] for start, stop in true_runs(self._checksums[as_slice(rows)] == 0)]
        require_ram(sum(map(len, runs)) * self._stored.row_bytes, f"A copy of this much of {self._stored}", _REMEDY)
        for run in runs:
            column, place = DenseColumn(self.snapshot.checked()), as_slice(run)
            if run.step == 1:
                read_samples(column, run, array[place])
            else:
                array[place] = read_samples(column, run)
            if not is_whole:
                self._checksums[place] = row_checksums(array[place], len(run))
            self._held_bytes += len(run) * self._stored.row_bytes

    def is_as_stored(self, rows: range) -> bool:
        """Whether these rows may be read from the snapshot instead."""
        with self._lock:
            if self.whole is not None or not self._held_bytes:
                return self.whole is None
            self._trim()
            held = np.flatnonzero(self._checksums[as_slice(rows)]) * rows.step + rows.start
            return not self._are_changed(held).any()

    def _are_changed(self, rows: np.ndarray) -> np.ndarray:
        array, changed = self._array(), np.zeros(len(rows), bool)
        step = max(1, MiB // self._stored.row_bytes)
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            changed[start : start + step] = row_checksums(array[some], len(some)) != self._checksums[some]
        return changed

    def _trim(self) -> None:
        self._loans = [(array, rows) for array, rows in self._loans if array() is not None]
        is_kept, row_bytes = np.zeros(self._stored.shape[0], bool), self._stored.row_bytes
        for _, rows in self._loans:
            is_kept[as_slice(rows)] = True
        held = np.flatnonzero(self._checksums)
        returned = held[~is_kept[held]]
        is_changed = self._are_changed(returned)
        is_kept[returned[is_changed]] = True
        self._checksums[returned[~is_changed]] = 0
        for start, stop in true_runs(~is_kept):
            first, end = -(-start * row_bytes // mmap.PAGESIZE), stop * row_bytes // mmap.PAGESIZE
            if first < end:
                self._memory.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE)
        self._held_bytes = int(is_kept.sum()) * row_bytes
        self._trim_at = max(_TRIM_BYTES, 2 * (self._held_bytes + 1024 * len(self._loans)))
