"""Reading a reshaped view along one of its new axes."""

from __future__ import annotations

import math
from functools import partial
from typing import Iterator, cast

import numpy as np

from gpuslab.columns.column import Job
from gpuslab.columns.derived import Reader
from gpuslab.columns.read_jobs import ROW_JOB_BYTES, read_now
from gpuslab.common.rows import Rows, as_vector, runs_of
from gpuslab.sources.wrappers.folded import Folded


class FoldedReader(Reader):
    def jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterator[Job]:
        step = max(1, ROW_JOB_BYTES // max(1, self.view.row_bytes))
        for start in range(0, len(stored_rows), step):
            yield partial(self._read, as_vector(stored_rows[start : start + step]), out[start : start + step])

    def _read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """A run of its rows is one stretch of the original for each position along the axes before."""
        source = cast(Folded, self.view.source)
        (inner,), shape, axis = source.views, source.folded_shape, source.axis
        n_stretches, size, width = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]), math.prod(inner.shape[1:])
        for start, stop in runs_of(rows):
            first, count = int(rows[start]), stop - start
            if shape == inner.shape:
                part = inner.sliced([*[slice(None)] * axis, slice(first, first + count)])
                block = read_now(part, range(part.shape[0]))
            else:
                begins, length = (np.arange(n_stretches) * shape[axis] + first) * size, count * size
                lows, highs = begins // width, (begins + length - 1) // width + 1
                edges = np.cumsum([0, *(highs - lows)])
                covered = read_now(inner, np.repeat(lows - edges[:-1], highs - lows) + np.arange(edges[-1])).ravel()
                block = np.lib.stride_tricks.sliding_window_view(covered, length)[edges[:-1] * width + begins % width]
            out[start:stop] = np.moveaxis(block.reshape(*shape[:axis], count, *shape[axis + 1 :]), axis, 0)
