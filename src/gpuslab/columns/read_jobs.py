"""The jobs that read rows of a stored array, on several threads at once.

A source is read in runs of rows, in whole chunks, or in tiles where a part of a large row is wanted. Each chunk is
decoded once for a request.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from functools import partial
from typing import Any, Callable, Iterable, Iterator, Sequence, cast

import numpy as np

from gpuslab.columns import chunks
from gpuslab.columns.casts import converted
from gpuslab.columns.column import Job
from gpuslab.common import counters, settings
from gpuslab.common.rows import (
    Rows,
    as_slice,
    as_vector,
    groups,
    is_run,
    pick,
    sorting_order,
    split_by_block,
)
from gpuslab.common.sizes import KiB, MiB
from gpuslab.errors import AbsentDataError, GpuslabError, UnreadableError
from gpuslab.sources.formats.flat import FlatRows, RowMajorFile
from gpuslab.sources.formats.sliceable import SliceableSource
from gpuslab.sources.protocol import ChunkSource, RowSource
from gpuslab.sources.regions import ROWS_ON_A_SERVER, TILE_BYTES, StorageLayout
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.axes import is_rows_permuted
from gpuslab.sources.wrappers.fields import FieldSource

ROW_JOB_BYTES = 4 * MiB
# A large request has larger jobs, since each costs some work under the GIL.
_CHUNK_JOB_BYTES = (512 * KiB, 4 * MiB)
_SMALL_ROW_BYTES = KiB
_ROWS_WORTH_A_JOB = 64
_LARGEST_WHOLE_ROW_BYTES = 8 * KiB  # of one that is read whole for a part of it


def read_jobs(view: View, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterator[Job]:
    """Jobs that together fill the C-contiguous `out` from a source that has a read of its own."""
    if _is_read_in_parts(view) and (layout := cast(RowSource, view.source).layout()):
        return _part_jobs(view, layout, stored_rows, out)
    if view.source.chunks is None:
        is_scattered_on_a_server = getattr(view.source, "is_remote", False) and not is_run(stored_rows)
        if is_scattered_on_a_server and (layout := cast(RowSource, view.source).layout()):
            return _part_jobs(view, layout._replace(costs=ROWS_ON_A_SERVER), stored_rows, out)
        return _row_jobs(view, stored_rows, out)
    chunks.require_chunk_fits(cast(ChunkSource, view.source))
    return _chunk_jobs(view, stored_rows, out, keep_chunks)


def run_here(jobs: Iterable[Job]) -> None:
    for job in jobs:
        job()


def job_slices(n_rows: int, row_bytes: float) -> Iterator[slice]:
    """A slice of so many rows for each job."""
    step = max(1, int(ROW_JOB_BYTES // max(1, row_bytes)))
    return (slice(start, start + step) for start in range(0, n_rows, step))


def fill_at(out: np.ndarray, positions: Rows, fill: Callable[[np.ndarray], object]) -> None:
    """Fill `out[positions]` by a function that needs a C-contiguous array. A range must have the step 1."""
    if isinstance(positions, range):
        fill(out[as_slice(positions)])
    else:
        fill(block := np.empty((len(positions), *out.shape[1:]), out.dtype))
        out[positions] = block


def rows_in(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The rows of these stretches, end to end."""
    counts = stops - starts
    return np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts)


def prepare_scatter(view: View, epoch_rows: int) -> bool:
    """Whether `scatter_jobs` is the best way to read so many of its rows."""
    prepare = getattr(view.source, "prepare_scatter", None)
    if prepare is None or not view.is_verbatim or view.row_bytes < _SMALL_ROW_BYTES:
        return False
    return prepare(view.axes[0], epoch_rows)


def scatter_jobs(view: View, rows: np.ndarray, outs: Sequence[np.ndarray]) -> Iterator[Job]:
    """Jobs that fill the arrays `outs`, one after another, with `view[rows]`: read in storage order, copied once."""
    lengths, row_bytes = np.array([len(out) for out in outs]), view.row_bytes
    assert lengths.sum() == len(rows)
    assert all(out.flags.c_contiguous and out.nbytes == len(out) * row_bytes for out in outs)
    origins = np.array([out.ctypes.data for out in outs]) - (np.cumsum(lengths) - lengths) * row_bytes
    stored_rows = as_vector(pick(view.axes[0], rows))
    order = sorting_order(stored_rows)
    stored_rows, addresses = stored_rows[order], np.repeat(origins, lengths)[order] + order * row_bytes
    n_jobs = settings.threads() * (2 if view.is_remote else 1)  # a cache is filled by few, long requests
    step = max(1, ROW_JOB_BYTES // row_bytes, -(-len(rows) // n_jobs))
    for start in range(0, len(rows), step):
        yield partial(_scatter, view, stored_rows[start : start + step], addresses[start : start + step], outs)


def _scatter(view: View, stored_rows: np.ndarray, addresses: np.ndarray, kept_alive: object) -> None:
    with naming_failures(view, stored_rows):
        cast(FlatRows, view.source).scatter(stored_rows, addresses)
    counters.count_read(len(stored_rows) * view.row_bytes)


@contextlib.contextmanager
def naming_failures(view: View, stored_rows: Rows) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, (GpuslabError, MemoryError)) and not isinstance(error, OSError):
            raise
        if isinstance(error, AbsentDataError):  # no row is to blame
            raise
        rows = as_vector(stored_rows)
        raise UnreadableError(f"Can't read rows {rows.min()} to {rows.max()} of {view.source.name}: {error}") from error


def _is_read_in_parts(view: View) -> bool:
    """Whether whole rows would be much more than is asked for, or than a job should hold."""
    source = view.source
    if source.chunks and not is_rows_permuted(source):
        return False
    row_size = math.prod(source.shape[1:])
    row_bytes, is_cut = row_size * source.dtype.itemsize, math.prod(map(len, view.axes[1:])) < row_size
    if source.chunks:  # whole ones are remembered
        return chunks.chunk_bytes(source) > TILE_BYTES or (is_cut and row_bytes > _LARGEST_WHOLE_ROW_BYTES)
    if isinstance(source, FieldSource):
        return True
    if row_bytes <= _LARGEST_WHOLE_ROW_BYTES:
        return False
    # Dask would compute a large chunk anew for each tile.
    is_computed = isinstance(source, SliceableSource) and hasattr(source.array, "chunksize")
    return is_cut or (row_bytes > TILE_BYTES and not is_computed)


def _part_jobs(view: View, layout: StorageLayout, stored_rows: Rows, out: np.ndarray) -> Iterator[Job]:
    selection: list[Rows] = [stored_rows, *view.axes[1:]]
    steps = [-1 if isinstance(taken, range) and taken.step < 0 else 1 for taken in selection]
    selection = [taken[::step] for taken, step in zip(selection, steps)]
    out = out[tuple(slice(None, None, step) for step in steps)]
    order = None if isinstance(stored_rows, range) else sorting_order(stored_rows)
    if order is not None:
        selection[0] = cast(np.ndarray, stored_rows)[order].astype(np.int64, copy=False)
    for place in layout.tiles(selection):
        tile = [taken[part] for taken, part in zip(selection, place)]
        yield partial(_read_tile, view, tile, out, place if order is None else (order[place[0]], *place[1:]))


def _read_tile(view: View, tile: list[Rows], out: np.ndarray, place: tuple[slice | np.ndarray, ...]) -> None:
    in_place = isinstance(place[0], slice) and view.is_uncast and not view.must_check
    block = out[place] if in_place else np.empty(tuple(map(len, tile)), view.source.dtype)
    with naming_failures(view, tile[0]):
        counters.count_read(cast(RowSource, view.source).read_region(tile, block))
    if not in_place:
        out[place] = converted(view, block, tile[0])


def _row_jobs(view: View, stored_rows: Rows, out: np.ndarray) -> Iterator[Job]:
    stored_row_bytes = math.prod(view.source.shape[1:]) * view.source.dtype.itemsize
    step = max(1, ROW_JOB_BYTES // stored_row_bytes)
    is_many = not is_run(stored_rows) and stored_row_bytes < _SMALL_ROW_BYTES < len(stored_rows)
    if is_many and isinstance(view.source, RowMajorFile):  # which reads rows that lie far apart in one call
        is_many = len(stored_rows) * step >= _ROWS_WORTH_A_JOB * np.ptp(as_vector(stored_rows))
    if is_many and view.in_memory is None:
        # Many small rows: those in one stretch of the file share a read.
        vector = as_vector(stored_rows)
        for _, positions in groups(vector // step):
            yield partial(fill_at, out, positions, partial(_read_from_rows, view, vector[positions]))
        return
    for part in job_slices(len(stored_rows), stored_row_bytes):
        yield partial(_read_from_rows, view, stored_rows[part], out[part])


def _read_from_rows(view: View, stored_rows: Rows, out: np.ndarray) -> None:
    source = cast(RowSource, view.source)
    block = out if view.is_verbatim else np.empty((len(stored_rows), *source.shape[1:]), source.dtype)
    with naming_failures(view, stored_rows):
        source.read_region([stored_rows if is_run(stored_rows) else as_vector(stored_rows)], block)
    counters.count_read(block.nbytes)
    if block is not out:
        index = (slice(None), *map(as_slice, view.axes[1:]))
        out[...] = converted(view, block[index], stored_rows)


def _chunk_jobs(view: View, stored_rows: Rows, out: np.ndarray, keep: bool) -> Iterator[Job]:
    source = cast(ChunkSource, view.source)
    columns = [list(split_by_block(taken, size)) for taken, size in zip(view.axes[1:], source.chunks[1:])]
    parts = (
        tuple(zip(band, *column))
        for band in split_by_block(stored_rows, source.chunks[0])
        for column in itertools.product(*columns)
    )
    job_bytes = min(max(_CHUNK_JOB_BYTES[0], out.nbytes // (4 * settings.threads(view.is_remote))), _CHUNK_JOB_BYTES[1])
    per_job = max(1, job_bytes // max(chunks.chunk_bytes(source), 4 * KiB))
    while some := list(itertools.islice(parts, per_job)):
        yield partial(_read_from_chunks, view, stored_rows, some, out, keep)


def _read_from_chunks(view: View, stored_rows: Rows, parts: Sequence[Any], out: np.ndarray, keep: bool) -> None:
    """Fill `out`. Each part is a chunk's index, where its values go in `out`, and where they are in the chunk."""
    source = cast(ChunkSource, view.source)
    all_rows = slice(0, source.chunks[0], 1)
    in_place = view.is_verbatim and source.chunks[1:] == source.shape[1:]
    with chunks.room_for(source):
        for index, to, within in parts:
            takes_all_rows = isinstance(within[0], slice) and within[0] == all_rows
            destination = out[to] if in_place and takes_all_rows else None
            with naming_failures(view, stored_rows[to[0]]):
                chunk = chunks.decode(source, index, destination, keep and not (takes_all_rows and view.has_whole_rows))
            if chunk is not destination:
                out[to] = converted(view, chunk[within], stored_rows[to[0]])
            del chunk  # or two are alive while the next is decoded
