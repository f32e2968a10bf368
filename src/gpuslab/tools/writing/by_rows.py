"""Putting the entries of a sparse matrix of any format and size in the order of its rows, by way of a file."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import numpy as np

from gpuslab.columns.casts import converted
from gpuslab.columns.sparse.entries import Entries, checked_indices, extents, make_dense, summed
from gpuslab.common import settings
from gpuslab.common.rows import groups, sorting_order
from gpuslab.common.sizes import MiB
from gpuslab.io.reads import read_rows
from gpuslab.sources.formats.sparse import SparseMatrix
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.composite import Composite
from gpuslab.tools.writing.shuffling import shuffled_places

_BYTES_OF_AN_ENTRY = 256  # with all its copies while it is being placed, and as much again to spare
_MOST_CELLS = 2**18
_POINTERS_AT_ONCE = 2**16


class _Triples(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


def sparse_pieces(view: View, seed: int | None, folder: Path) -> Iterator[Entries]:
    """All rows of a whole matrix, in the view's dtype, each with distinct and ascending columns.

    One pass counts the entries in each cell of consecutive places, from which buckets of a bearable size are made.
    The next deals the entries into those, and the last sorts each bucket. A seed shuffles as `shuffled_pieces` does.
    """
    n_rows, most = view.shape[0], max(1, min(settings.host_memory(), 512 * MiB) // _BYTES_OF_AN_ENTRY)
    position = np.int32 if max(view.shape) < 2**31 else np.int64
    dtype = view.source.dtype.name
    record = np.dtype([("place", position), ("row", position), ("column", position), ("value", dtype)])

    def places_of(rows: np.ndarray) -> np.ndarray:
        if seed is None:
            return rows
        distinct, numbers = np.unique(rows, return_inverse=True)
        return shuffled_places(distinct, n_rows, seed)[numbers]

    cell_rows = max(1, -(-n_rows // _MOST_CELLS))
    counts = np.zeros(-(-n_rows // cell_rows), np.int64)
    for rows, _, _ in _triples(view.source, most, with_values=False):
        counts += np.bincount(places_of(rows) // cell_rows, minlength=len(counts))
    _, first_cells, bucket_of = np.unique((counts + cell_rows).cumsum() // most, return_index=True, return_inverse=True)
    starts = np.append(0, counts.cumsum())[[*first_cells, len(counts)]].tolist()
    with tempfile.TemporaryFile(dir=folder) as file:
        ends = starts[:-1]
        for rows, columns, values in _triples(view.source, most, with_values=True):
            records, places = np.empty(len(rows), record), places_of(rows)
            records["place"], records["row"], records["column"], records["value"] = places, rows, columns, values
            for bucket, positions in groups(bucket_of[places // cell_rows].astype(np.min_scalar_type(len(ends)))):
                file.seek(ends[bucket] * record.itemsize)
                file.write(records.take(positions).view(np.uint8).data)
                ends[bucket] += len(positions)
        file.seek(0)
        edges = [*(first_cells * cell_rows).tolist(), n_rows]
        for first, stop, count in zip(edges, edges[1:], np.diff(starts).tolist()):
            yield _sorted(view, np.frombuffer(file.read(count * record.itemsize), record), range(first, stop))


def _sorted(view: View, records: np.ndarray, places: range) -> Entries:
    """One bucket's entries in the order of their places and columns, with duplicates summed."""
    records = records.take(sorting_order(records["place"] - places.start))
    width, values, rows = max(1, view.shape[1]), records["value"], records["row"]
    keys = (records["place"] - places.start).astype(np.int64) * width + records["column"]
    if not (keys[1:] > keys[:-1]).all():
        row_at = np.empty(len(places), rows.dtype)
        row_at[keys // width] = rows
        keys, values = summed(keys, values)
        rows = row_at[keys // width]
    numbers, columns = np.divmod(keys, width)
    return Entries(
        np.bincount(numbers, minlength=len(places)), columns, converted(view, values, rows).astype(view.dtype)
    )


def dense_pieces(view: View, seed: int | None, folder: Path) -> Iterator[np.ndarray]:
    step = max(1, min(settings.host_memory() // 16, 4 * MiB) // view.row_bytes)
    for counts, columns, values in sparse_pieces(view, seed, folder):
        edges = np.append(0, counts.cumsum())
        for start in range(0, len(counts), step):
            some = edges[start : start + step + 1]
            out = np.empty((len(some) - 1, view.shape[1]), view.dtype)
            make_dense(columns, values, some[:-1], some[1:], out)
            yield out


def _triples(source: Any, most: int, with_values: bool) -> Iterator[_Triples]:
    """The entries in storage order, about `most` at a time."""
    if isinstance(source, Composite):
        for shard_read in source.split_by_shard(range(source.shape[0])):
            for each in _triples(shard_read.source(), most, with_values) if len(shard_read.rows) else ():
                yield each._replace(rows=each.rows + shard_read.positions[0])
        return
    read = {"coo": _coordinate_triples, "dia": _diagonal_triples}.get(source.format, _compressed_triples)
    for rows, columns, values in read(source, most, with_values):
        yield _Triples(columns, rows, values) if source.is_transposed else _Triples(rows, columns, values)


def _parts(start: int, stop: int, step: int) -> Iterator[range]:
    return (range(first, min(first + step, stop)) for first in range(start, stop, step))


def _indices(matrix: SparseMatrix, key: str, view: View, part: range, length: int) -> np.ndarray:
    return checked_indices(matrix, key, read_rows(view, part), length).astype(np.int64)


def _compressed_triples(matrix: SparseMatrix, most: int, with_values: bool) -> Iterator[_Triples]:
    """The entries of CSR, of CSC, which is its transpose, and of BSR, which stores blocks."""
    (data, indices, pointers), is_csc = matrix.views, matrix.format == "csc"
    height, width = data.shape[1:] or (1, 1)
    n_minor = matrix.stored_shape[0 if is_csc else 1] // width
    for majors in _parts(0, pointers.shape[0] - 1, _POINTERS_AT_ONCE):
        starts, stops = extents(matrix, majors)
        for part in _parts(int(starts[0]), int(stops[-1]), max(1, most // (height * width))):
            counts = stops.clip(part.start, part.stop) - starts.clip(part.start, part.stop)
            major = np.repeat(np.arange(majors.start, majors.stop), counts)
            minor = _indices(matrix, "indices", indices, part, n_minor)
            if matrix.format == "bsr":
                down, across = np.indices((height, width)).reshape(2, -1)
                major, minor = (major[:, None] * height + down).ravel(), (minor[:, None] * width + across).ravel()
            values = read_rows(data, part).ravel() if with_values else np.empty(0)
            yield _Triples(minor, major, values) if is_csc else _Triples(major, minor, values)


def _coordinate_triples(matrix: SparseMatrix, most: int, with_values: bool) -> Iterator[_Triples]:
    (data, rows, columns), (n_rows, n_columns) = matrix.views, matrix.stored_shape
    for part in _parts(0, data.shape[0], most):
        yield _Triples(
            _indices(matrix, "row", rows, part, n_rows),
            _indices(matrix, "col", columns, part, n_columns),
            read_rows(data, part) if with_values else np.empty(0),
        )


def _diagonal_triples(matrix: SparseMatrix, most: int, with_values: bool) -> Iterator[_Triples]:
    """The entries of DIA. A diagonal's value number j lies in column j."""
    (data, offsets), (n_rows, n_columns) = matrix.views, matrix.stored_shape
    for number, offset in enumerate(map(int, read_rows(offsets, range(offsets.shape[0])))):
        for part in _parts(max(0, offset), min(n_rows + offset, n_columns, data.shape[1]), most):
            columns = np.arange(part.start, part.stop)
            values = read_rows(data.sliced([slice(None), slice(part.start, part.stop)]), range(number, number + 1))
            yield _Triples(columns - offset, columns, values[0])
