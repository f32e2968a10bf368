"""Reading the rows of a sparse matrix, or of shards that all are. They stay sparse until they go into a batch."""

from __future__ import annotations

import math
import threading
from functools import partial
from typing import Any, Iterator, cast

import numpy as np

from gpuslab.columns import chunks
from gpuslab.columns.column import CompactSize, Job, Layout, array_in
from gpuslab.columns.derived import Reader
from gpuslab.columns.read_jobs import ROW_JOB_BYTES, naming_failures, read_now
from gpuslab.columns.sparse_entries import REMOTE_GAP_BYTES, extents, make_all_dense, make_dense, read_entries
from gpuslab.common import settings
from gpuslab.common.rows import Rows, as_vector, sorting_order
from gpuslab.common.sizes import KiB, format_size
from gpuslab.errors import warn_once
from gpuslab.sources.formats.sparse import SparseMatrix
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.composite import Composite, ShardRead

# These decide the default order, so they stay as they are.
_ROW_BYTES = 16  # to note where a held row lies
_BLOCK_BYTES = 256 * KiB
_BLOCK_CHUNKS = 8  # rows don't end where chunks do, so a block decodes one chunk more than it holds
_FEWEST_BLOCKS = 32


class SparseReader(Reader):
    converts = True

    def __init__(self, view: View) -> None:
        super().__init__(view)
        source: Any = view.source
        self._first = cast(SparseMatrix, source.inner if isinstance(source, Composite) else source)
        self.index_dtype = np.dtype("u2" if source.shape[1] <= 2**16 else "u4" if source.shape[1] <= 2**32 else "i8")
        self._entry_bytes = source.dtype.itemsize + self.index_dtype.itemsize
        self._row_bytes = self._entry_bytes * source.nnz / max(1, source.shape[0]) + _ROW_BYTES
        chunk_entries = max((part.source.chunks or (0,))[0] for part in self._first.views[:2])
        self._chunk_bytes = chunk_entries * self._entry_bytes

    def layout(self) -> Layout:
        if self.view.in_ram:
            return super().layout()
        block_rows = math.ceil(max(_BLOCK_BYTES, _BLOCK_CHUNKS * self._chunk_bytes) / self._row_bytes)
        lone_bytes = math.ceil(2 * self._row_bytes)  # chosen rows may be fuller than the average
        sharing = CompactSize(self.view.shape[0], self._row_bytes, 0, lone_bytes, block_rows, _FEWEST_BLOCKS)
        return super().layout()._replace(sharing=sharing)

    def jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterator[Job]:
        self._first.require_rows()
        self._warn_of_large_chunks()
        rows, row_bytes = as_vector(stored_rows), self._row_bytes + self.view.row_bytes
        if not (self._chunk_bytes or self.view.is_remote):
            step = max(1, int(ROW_JOB_BYTES / row_bytes))
            for start in range(0, len(rows), step):
                yield partial(self._read, rows[start : start + step], out[start : start + step])
            return
        order = None if (rows[1:] >= rows[:-1]).all() else sorting_order(rows)
        for part in self.cuts(rows if order is None else rows[order], row_bytes):
            if order is None:
                yield partial(self._read, rows[part], out[part])
            else:
                yield partial(self._read_to_positions, rows[order[part]], out, order[part])

    def _warn_of_large_chunks(self) -> None:
        nbytes, name = sum(chunks.chunk_bytes(part.source) for part in self._first.views[:2]), self._first.name
        if nbytes > max(ROW_JOB_BYTES, settings.host_memory() // 8):
            warn_once(
                f"{name} lies in chunks of {format_size(nbytes)}, which are too large to be remembered, and will be "
                f"decoded again and again. Run gpuslab convert SRC rows.npz, or raise host_memory to "
                f"{format_size(16 * nbytes)}.",
                about=f"repeated decoding of {name}",
            )

    def cuts(self, rows: np.ndarray, row_bytes: float) -> Iterator[slice]:
        """Slices of ordered rows, one for each job. A gap costs up to a chunk, and on a server another request."""
        most = ROW_JOB_BYTES if self.view.is_remote else self._chunk_bytes
        gaps = np.maximum(np.abs(np.diff(rows, prepend=rows[:1])) - 1, 0) * self._row_bytes
        if self.view.is_remote:
            gaps[gaps > max(self._chunk_bytes, REMOTE_GAP_BYTES)] = most
        totals = (np.minimum(gaps, most) + row_bytes).cumsum()
        # A cut inside a run would be inside a chunk, so only long runs get one.
        numbers, longest = np.arange(len(rows)), max(1, int(2 * ROW_JOB_BYTES / row_bytes))
        totals = totals[numbers - (numbers - np.maximum.accumulate(np.where(gaps > 0, numbers, 0))) % longest]
        edges = [*np.flatnonzero(np.diff(totals // ROW_JOB_BYTES, prepend=-1)).tolist(), len(rows)]
        return map(slice, edges, edges[1:])

    def _read(self, rows: np.ndarray, out: np.ndarray) -> None:
        make_all_dense(read_entries(self.view, self._first, rows, *extents(self._first, rows)), out)

    def _read_to_positions(self, rows: np.ndarray, out: np.ndarray, positions: np.ndarray) -> None:
        block = np.empty((len(rows), out.shape[1]), out.dtype)
        self._read(rows, block)
        out[positions] = block

    def hold(self, stored_rows: np.ndarray, memory: np.ndarray) -> _HeldEntries:
        self._warn_of_large_chunks()
        return _HeldEntries(self, stored_rows, memory)

    def shard_reads(self, rows: np.ndarray) -> Iterator[ShardRead]:
        """The matrices that hold these rows, which are in order, in parts of a job's size."""
        source: Any = self.view.source
        whole = (
            source.split_by_shard(rows)
            if isinstance(source, Composite)
            else [ShardRead(lambda: source, rows, range(len(rows)))]
        )
        for shard_read in whole:
            for part in self.cuts(as_vector(shard_read.rows), self._row_bytes):
                yield ShardRead(shard_read.source, shard_read.rows[part], as_vector(shard_read.positions[part]))


class _HeldEntries:
    """The entries of a window's rows, in the order that their jobs found room."""

    def __init__(self, reader: SparseReader, stored_rows: np.ndarray, memory: np.ndarray) -> None:
        self._reader, self._view, self._rows = reader, reader.view, stored_rows
        capacity = len(memory) // (self._view.dtype.itemsize + reader.index_dtype.itemsize) // 8 * 8  # aligns both
        self._values = array_in(memory, (capacity,), self._view.dtype)
        self._columns = array_in(memory[self._values.nbytes :], (capacity,), reader.index_dtype)
        self._starts, self._stops = np.full((2, len(stored_rows)), -1)
        self._used, self._lock = 0, threading.Lock()

    def jobs(self) -> Iterator[Job]:
        return (partial(self._load, shard_read) for shard_read in self._reader.shard_reads(self._rows))

    def _load(self, shard_read: ShardRead) -> None:
        with naming_failures(self._view, self._rows[shard_read.positions]):
            matrix: Any = shard_read.source()
        starts, stops = extents(matrix, shard_read.rows)
        ends = (stops - starts).cumsum()
        with self._lock:
            first, n_rows = self._used, int(np.searchsorted(ends, len(self._values) - self._used, "right"))
            if not n_rows:
                return
            self._used += int(ends[n_rows - 1])
        slots, part = shard_read.positions[:n_rows], slice(first, first + ends[n_rows - 1])
        counts, columns, values = read_entries(
            self._view,
            matrix,
            self._rows[slots],
            starts[:n_rows],
            stops[:n_rows],
            (self._columns[part], self._values[part]),
        )
        self._columns[first : first + len(columns)], self._values[first : first + len(values)] = columns, values
        ends = first + counts.cumsum()
        self._starts[slots], self._stops[slots] = ends - counts, ends

    def gather(self, slots: np.ndarray, out: np.ndarray) -> None:
        starts = self._starts[slots]
        make_dense(self._columns, self._values, starts, self._stops[slots], out)
        if len(absent := np.flatnonzero(starts < 0)):
            rows = self._view.axes[0]
            values = read_now(self._view, (self._rows[slots[absent]] - rows.start) // rows.step)
            out[absent] = values.reshape(len(absent), out.shape[1])
