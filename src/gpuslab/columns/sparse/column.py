"""The column of a sparse matrix, or of shards that all are. Rows stay sparse until they go into a batch."""

from __future__ import annotations

import math
import threading
from functools import partial
from typing import Iterable, Iterator, cast

import numpy as np

from gpuslab.columns import chunks
from gpuslab.columns.column import CompactSize, Job, RowLocality, ShuffleBuffer, array_in
from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.nested import JoinedColumn
from gpuslab.columns.read_jobs import ROW_JOB_BYTES, fill_at, job_slices, naming_failures
from gpuslab.columns.sparse.entries import extents, make_dense, read_entries
from gpuslab.common import settings
from gpuslab.common.cached import cached_property
from gpuslab.common.rows import Rows, as_vector, pick, sorting_order
from gpuslab.common.sizes import KiB, format_size
from gpuslab.errors import warn_once
from gpuslab.sources.formats.sparse import SparseMatrix
from gpuslab.sources.regions import ON_A_SERVER
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.composite import Composite, ShardRead

# These decide the default order, so they stay as they are.
_ROW_BYTES = 16  # to note where a held row lies
_BLOCK_BYTES = 256 * KiB
_BLOCK_CHUNKS = 8  # rows don't end where chunks do, so a block decodes one chunk more than it holds
_FEWEST_BLOCKS = 32


class SparseColumn(DenseColumn):
    """The dense rows of a sparse matrix. Its casts are applied to the stored values alone."""

    def __init__(self, view: View) -> None:
        super().__init__(view)
        source = cast(SparseMatrix, view.source)  # or shards of such, which have `nnz` too
        self._first = cast(SparseMatrix, source.inner if isinstance(source, Composite) else source)
        self.index_dtype = np.dtype("u2" if source.shape[1] <= 2**16 else "u4" if source.shape[1] <= 2**32 else "i8")
        self._entry_bytes = source.dtype.itemsize + self.index_dtype.itemsize
        self._row_bytes = self._entry_bytes * source.nnz / max(1, source.shape[0]) + _ROW_BYTES
        chunk_entries = max((part.source.chunks or (0,))[0] for part in self._first.views[:2])
        self._chunk_bytes = chunk_entries * self._entry_bytes

    @cached_property
    def layout(self) -> RowLocality:
        if self.in_ram:
            return RowLocality(self.view.row_bytes, 1, 0, in_ram=True)
        block_rows = math.ceil(max(_BLOCK_BYTES, _BLOCK_CHUNKS * self._chunk_bytes) / self._row_bytes)
        lone_bytes = math.ceil(2 * self._row_bytes)  # chosen rows may be fuller than the average
        compact = CompactSize(self.shape[0], self._row_bytes, 0, lone_bytes, block_rows, _FEWEST_BLOCKS)
        return RowLocality(self.view.row_bytes, 1, 0, False, compact)

    def read_jobs(self, rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterable[Job]:
        if isinstance(self.view.source, Composite):
            return JoinedColumn(self.view, SparseColumn).read_jobs(rows, out, keep_chunks)
        return super().read_jobs(rows, out, keep_chunks)

    def _jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterator[Job]:
        self._first.require_rows()
        self._warn_of_large_chunks()
        rows, row_bytes = as_vector(stored_rows), self._row_bytes + self.view.row_bytes
        if not (self._chunk_bytes or self.view.is_remote):
            yield from (partial(self._read, rows[part], out[part]) for part in job_slices(len(rows), row_bytes))
        elif (rows[1:] >= rows[:-1]).all():
            yield from (partial(self._read, rows[part], out[part]) for part in self._cuts(rows, row_bytes))
        else:
            order = sorting_order(rows)
            for part in self._cuts(rows[order], row_bytes):
                yield partial(fill_at, out, order[part], partial(self._read, rows[order[part]]))

    def _warn_of_large_chunks(self) -> None:
        nbytes, name = sum(chunks.chunk_bytes(part.source) for part in self._first.views[:2]), self._first.name
        if nbytes > max(ROW_JOB_BYTES, settings.host_memory() // 8):
            warn_once(
                f"{name} lies in chunks of {format_size(nbytes)}, which are too large to be remembered, and will be "
                f"decoded again and again. Run gpuslab convert SRC rows.npz, or raise host_memory to "
                f"{format_size(16 * nbytes)}.",
                about=f"repeated decoding of {name}",
            )

    def _cuts(self, rows: np.ndarray, row_bytes: float) -> Iterator[slice]:
        """Slices of ordered rows, one for each job. A gap costs up to a chunk, and on a server another request."""
        most = ROW_JOB_BYTES if self.view.is_remote else self._chunk_bytes
        gaps = np.maximum(np.abs(np.diff(rows, prepend=rows[:1])) - 1, 0) * self._row_bytes
        if self.view.is_remote:
            gaps[gaps > max(self._chunk_bytes, ON_A_SERVER.gap_bytes)] = most
        totals = (np.minimum(gaps, most) + row_bytes).cumsum()
        # A cut inside a run would be inside a chunk, so only long runs get one.
        numbers, longest = np.arange(len(rows)), max(1, int(2 * ROW_JOB_BYTES / row_bytes))
        totals = totals[numbers - (numbers - np.maximum.accumulate(np.where(gaps > 0, numbers, 0))) % longest]
        edges = [*np.flatnonzero(np.diff(totals // ROW_JOB_BYTES, prepend=-1)).tolist(), len(rows)]
        return map(slice, edges, edges[1:])

    def _read(self, rows: np.ndarray, out: np.ndarray) -> None:
        counts, columns, values = read_entries(self.view, self._first, rows, *extents(self._first, rows))
        stops = counts.cumsum()
        make_dense(columns, values, stops - counts, stops, out)

    def shuffle_buffer(self, rows: np.ndarray, memory: np.ndarray, keep_chunks: bool) -> ShuffleBuffer:
        self._warn_of_large_chunks()
        return _EntryBuffer(self, rows, memory)

    def shard_reads(self, rows: np.ndarray) -> Iterator[ShardRead]:
        """The matrices that hold these rows, which are in order, in parts of a job's size."""
        source = self.view.source
        whole = (
            source.split_by_shard(rows)
            if isinstance(source, Composite)
            else [ShardRead(lambda: source, rows, range(len(rows)))]
        )
        for shard_read in whole:
            for part in self._cuts(as_vector(shard_read.rows), self._row_bytes):
                yield ShardRead(shard_read.source, shard_read.rows[part], as_vector(shard_read.positions[part]))


class _EntryBuffer:
    """A shuffle buffer of stored values, in the order that their jobs found room. Other rows are read when gathered."""

    def __init__(self, column: SparseColumn, rows: np.ndarray, memory: np.ndarray) -> None:
        self._column, self._view, self._rows = column, column.view, rows
        self._stored_rows = as_vector(pick(column.view.axes[0], rows))
        capacity = len(memory) // (self._view.dtype.itemsize + column.index_dtype.itemsize) // 8 * 8  # aligns both
        self._values = array_in(memory, (capacity,), self._view.dtype)
        self._columns = array_in(memory[self._values.nbytes :], (capacity,), column.index_dtype)
        self._starts, self._stops = np.full((2, len(rows)), -1)
        self._used, self._lock = 0, threading.Lock()

    def jobs(self) -> Iterator[Job]:
        return (partial(self._load, shard_read) for shard_read in self._column.shard_reads(self._stored_rows))

    def _load(self, shard_read: ShardRead) -> None:
        with naming_failures(self._view, self._stored_rows[shard_read.positions]):
            matrix = cast(SparseMatrix, shard_read.source())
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
            self._stored_rows[slots],
            starts[:n_rows],
            stops[:n_rows],
            (self._columns[part], self._values[part]),
        )
        self._columns[first : first + len(columns)], self._values[first : first + len(values)] = columns, values
        ends = first + counts.cumsum()
        self._starts[slots], self._stops[slots] = ends - counts, ends

    def gather(self, slots: np.ndarray, out: np.ndarray) -> None:
        starts, out = self._starts[slots], out.reshape(len(slots), len(self._view.axes[1]))
        make_dense(self._columns, self._values, starts, self._stops[slots], out)
        if len(absent := np.flatnonzero(starts < 0)):
            out[absent] = self._column.read_now(self._rows[slots[absent]]).reshape(len(absent), out.shape[1])
