"""Columns of borrowed arrays, which can tell whether the copies that were read from them are still true.

Each read notes the checksums of the copy that it made. A checksum of the array itself wouldn't do: the user may write
to it between that and the copy, and may later undo the change.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Iterable, Iterator

import numpy as np

from gpuslab.columns.casts import converted
from gpuslab.columns.checksums import ChecksumTable, checksums_of, row_checksums
from gpuslab.columns.chunks import is_foreign
from gpuslab.columns.column import Column, Job
from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.ragged import RaggedColumn
from gpuslab.common.rows import Rows, as_slice, as_vector, is_run, pick, simplified
from gpuslab.common.sizes import KiB, MiB
from gpuslab.sources.derived import Derived
from gpuslab.sources.memory import array_under, is_writable

_MOST_CHECKSUMS = 2**23  # past this, short rows share one
_BLOCK_BYTES = KiB
_STEP_BYTES = MiB  # stays in the processor's cache between its copy and its checksum
_CALL_BYTES = 64 * KiB  # take as long to decode as one call of another library does
_CHEAP_BYTES = MiB


def watch(column: Column) -> Watch | None:
    """None for data that the user doesn't hold."""
    if not column.is_borrowed or 0 in column.shape:
        return None
    return _SequenceWatch(column) if isinstance(column, RaggedColumn) else _RowWatch(column)


def may_change(column: Column) -> bool:
    return column.is_borrowed and (column.view is None or is_writable(column.view.source))


def is_slow_to_check(column: Column, n_rows: int, n_runs: int) -> bool:
    """Whether reading these rows again costs far more than their bytes, as it does where they lie in chunks."""
    view = column.view
    if view is None or array_under(view.source) is not None or not may_change(column):
        return False
    if isinstance(view.source, Derived):
        return view.nbytes > _CHEAP_BYTES and any(map(_may_lie_in_chunks, view.source.borrowed_sources))
    read_bytes = min(view.nbytes, n_runs * max(_CALL_BYTES, view.band_rows * view.row_bytes))
    return read_bytes > max(_CHEAP_BYTES, 4 * n_rows * column.layout.row_bytes)


def _may_lie_in_chunks(source: Any) -> bool:
    """Another library's array needn't tell."""
    if isinstance(source, Derived):
        return any(map(_may_lie_in_chunks, source.borrowed_sources))
    return bool(source.chunks) or is_foreign(source)


class Watch:
    """A column in place of another, whose members it has. It checks nothing while that one is read-only."""

    def __init__(self, column: Column, n_blocks: int) -> None:
        self._column, self.is_on, self._table = column, may_change(column), ChecksumTable(n_blocks)
        self._aliases = column.view and (held := array_under(column.view.source)) and held.aliases

    def __getattr__(self, name: str) -> Any:
        return getattr(self._column, name)

    @property
    def is_outdated(self) -> bool:
        """Whether some copy is known to be untrue. Drop them all then, and make a new watch."""
        return self._table.has_differences or self._may_change() != self.is_on

    def has_changed(self, rows: Rows) -> bool:
        """Whether any copy of these rows differs from the array. Ask once the copies that will be used are made."""
        if self._may_change() != self.is_on:
            return True
        return self.is_on and not all(self._is_as_noted(rows[part]) for part in self._parts(rows))

    def read_jobs(self, rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterable[Job]:
        return self._noting_jobs(rows, out) if self.is_on else self._column.read_jobs(rows, out, keep_chunks)

    def _may_change(self) -> bool:
        """Every step asks, and most arrays have one flag to look at."""
        if self._aliases and len(self._aliases) == 1:
            return self._aliases[0].flags.writeable
        return may_change(self._column)

    def _parts(self, rows: Rows) -> Iterable[slice]:
        return [slice(None)]

    def _noting_jobs(self, rows: Rows, out: np.ndarray) -> Iterator[Job]:
        return (partial(self._read_and_note, rows[part], out[part]) for part in self._parts(rows))

    def _read_and_note(self, rows: Rows, out: np.ndarray) -> None:
        raise NotImplementedError

    def _is_as_noted(self, rows: Rows) -> bool:
        raise NotImplementedError


class _RowWatch(Watch):
    """Its checksums are of blocks of rows in the stored dtype. A block is one row, unless there are very many."""

    def __init__(self, column: Any) -> None:
        view = column.view
        self._stored = DenseColumn(view.as_stored())
        n_rows, self._row_bytes = view.shape[0], self._stored.view.row_bytes
        self._block_rows = min(-(-n_rows // _MOST_CHECKSUMS), -(-_BLOCK_BYTES // self._row_bytes))
        super().__init__(column, -(-n_rows // self._block_rows))

    def narrowest(self) -> Watch:
        narrow = object.__new__(_RowWatch)
        vars(narrow).update(vars(self), _column=self._column.narrowest())
        return narrow

    def _parts(self, rows: Rows) -> Iterable[slice]:
        row_bytes = max(8, self._row_bytes) * (1 if is_run(rows) else self._block_rows)
        step = max(_STEP_BYTES // row_bytes, self._stored.view.band_rows)
        return (slice(start, start + step) for start in range(0, len(rows), step))

    def _read_and_note(self, rows: Rows, out: np.ndarray) -> None:
        view, (blocks, covered, positions) = self.view, self._blocks(rows)
        is_in_place = covered is rows and view.casts == self._stored.view.casts
        values = _read(self._stored, covered, out if is_in_place else None)
        self._table.note(blocks, row_checksums(values, len(blocks)))
        if not is_in_place:
            out[...] = converted(view, values[positions], pick(view.axes[0], rows))

    def _is_as_noted(self, rows: Rows) -> bool:
        blocks, covered, _ = self._blocks(rows)
        if (array := self._stored.view.in_memory) is None:
            values = _read(self._stored, covered)
        else:
            covered = simplified(covered)
            values = np.asarray(array[as_slice(covered) if isinstance(covered, range) else covered], self._stored.dtype)
        return self._table.note(blocks, row_checksums(values, len(blocks)))

    def _blocks(self, rows: Rows) -> tuple[Rows, Rows, Any]:
        """The blocks that hold these rows, all the rows of those, and where these are among them."""
        size, n_rows = self._block_rows, self._stored.shape[0]
        if size == 1:
            return rows, rows, slice(None)
        if is_run(rows) and (stop := (rows[-1] // size + 1) * size) <= n_rows:
            first, offset = divmod(rows[0], size)
            return range(first, stop // size), range(first * size, stop), slice(offset, offset + len(rows))
        numbers, offsets = np.divmod(as_vector(rows), size)
        blocks, places = np.unique(numbers, return_inverse=True)
        covered = np.minimum(blocks[:, None] * size + np.arange(size), n_rows - 1)  # the last row fills its block
        return blocks, covered.ravel(), places * size + offsets


class _SequenceWatch(Watch):
    def __init__(self, column: RaggedColumn) -> None:
        super().__init__(column, len(column.lengths))

    def _read_and_note(self, rows: Rows, out: np.ndarray) -> None:
        self._note(rows, _read(self._column, rows, out))

    def _is_as_noted(self, rows: Rows) -> bool:
        return self._note(rows, _read(self._column, rows))

    def _note(self, rows: Rows, values: np.ndarray) -> bool:
        edges = [0, *np.cumsum(self.lengths[as_vector(rows)]).tolist()]
        return self._table.note(rows, checksums_of(values[start:stop] for start, stop in zip(edges, edges[1:])))


def _read(column: Column, rows: Rows, out: np.ndarray | None = None) -> np.ndarray:
    if out is None:
        out = np.empty(column.buffer_shape(len(rows), rows), column.dtype)
    for job in column.read_jobs(rows, out, keep_chunks=False):
        job()
    return out
