"""Reading an array's rows one after another."""

from __future__ import annotations

import weakref
from typing import Iterator, Sequence

import numpy as np

from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.kinds import column_of
from gpuslab.columns.windows.column import warn_of_repeated_decoding
from gpuslab.common import settings
from gpuslab.io.buffer_pool import BufferPool, Pinner
from gpuslab.io.prefetcher import Prefetcher
from gpuslab.io.read_plan import ReadMethod, ReadPlan, allowance, part_of_band
from gpuslab.io.reads import read_samples
from gpuslab.planning.slab_size import PIECE_BYTES
from gpuslab.runtime import owned
from gpuslab.sampling.request import Request
from gpuslab.sources.view import View

_DEPTH = 4


def scan(view: View) -> Iterator[tuple[int, np.ndarray]]:
    """All rows as (first row, values), each valid until the next is asked for."""
    column, rows, start = column_of(view), range(view.shape[0]), 0
    if view.nbytes <= min(PIECE_BYTES, settings.host_memory() // 8):
        yield from [(0, read_samples(column, rows))] if rows else ()
        return
    for (values,) in Scan(column, rows, recycles=True).read(len(rows)):
        yield start, values
        start += len(values)


class Scan:
    """A prefetcher of consecutive rows. Its pieces end where bands of chunks do, so each chunk is decoded once.

    Rows are read ahead up to `horizon`. A scan whose horizon is near begins with small pieces.
    """

    def __init__(self, column: DenseColumn, rows: range, pinner: Pinner | None = None, recycles: bool = False) -> None:
        self.position, self.horizon = rows.start, rows.stop
        self._column, self._stop, self._pinner, self.recycles = column, rows.stop, pinner, recycles
        self._prefetchers: list[Prefetcher] = []  # at most one; a list, so that the finalizer can see it
        self._sized_at: object = None
        self._sizes = 0, 0
        weakref.finalize(self, _close, self._prefetchers).atexit = False
        warn_of_repeated_decoding(column.view)

    def read(self, n_rows: int) -> Iterator[Sequence[np.ndarray]]:
        stop = self.position + n_rows
        while self.position < stop:
            try:
                part = next(self._prefetcher().read(stop - self.position, self._is_before_horizon))
            except BaseException:
                self.close()
                raise
            self.position += len(part[0])
            if self.position == self._stop:
                self.close()
            yield part
            del part

    def close(self) -> None:
        _close(self._prefetchers)

    def _is_before_horizon(self, latest: Request) -> bool:
        return latest.rows[-1] + 1 < self.horizon

    def _prefetcher(self) -> Prefetcher:
        """Its prefetcher, which is a new one after a fork, and when its share of `host_memory` has changed."""
        if self._prefetchers and self._prefetchers[0].is_abandoned:
            self.close()
        if not self._prefetchers or self._sized_at != (settings.revision(), owned(BufferPool).revision):
            view = self._column.view
            band = min(view.band_rows, view.shape[0])
            wanted = min(max(_DEPTH * PIECE_BYTES, 2 * band * view.row_bytes), 2 * view.nbytes)
            allowed = allowance([self._column], wanted, band * view.row_bytes, *self._prefetchers)
            rows = max(1, allowed // view.row_bytes)
            bands = max(1, min(PIECE_BYTES // view.row_bytes, rows // _DEPTH) // band)
            piece_rows = bands * part_of_band(view, band, view.row_bytes, allowed)
            depth = min(_DEPTH, rows // piece_rows)
            if not self._prefetchers or (piece_rows, depth) != self._sizes:
                self.close()
                plan = ReadPlan(
                    [ReadMethod.DIRECT], wanted, depth * piece_rows * view.row_bytes, depth, keeps_chunks=False
                )
                first_rows = max(1, self.horizon - self.position)
                requests = _pieces(view, range(self.position, self._stop), first_rows, piece_rows)
                self._prefetchers.append(Prefetcher([self._column], requests, plan, None, self._pinner, self.recycles))
            self._sizes, self._sized_at = (piece_rows, depth), (settings.revision(), owned(BufferPool).revision)
        return self._prefetchers[0]


def _pieces(view: View, rows: range, first_rows: int, most_rows: int) -> Iterator[Request]:
    """The requests of these rows. Each is twice as long as the one before, up to `most_rows`."""
    start, size = rows.start, first_rows
    while start < rows.stop:
        end = min(start + min(max(size, view.band_rows), most_rows), rows.stop)
        if end < rows.stop and view.band_start(end) > start:
            end = view.band_start(end)
        yield Request(range(start, end), (0, end - start))
        start, size = end, min(2 * size, most_rows)


def _close(prefetchers: list[Prefetcher]) -> None:
    while prefetchers:
        prefetchers.pop().close()
