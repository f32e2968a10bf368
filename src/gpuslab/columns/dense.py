"""The column whose samples are the rows of an array."""

from __future__ import annotations

from typing import Iterable

import numpy as np

from gpuslab.columns.column import Job, Layout
from gpuslab.columns.derived import reader_of
from gpuslab.columns.read_jobs import read_jobs
from gpuslab.common.cached import cached_property
from gpuslab.common.rows import Rows
from gpuslab.pickles import stable_name
from gpuslab.sources.formats.sparse import is_sparse
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.derived import Derived


@stable_name
class DenseColumn:
    def __init__(self, view: View) -> None:
        self.view, self.shape, self.dtype = view, view.shape, view.dtype

    @cached_property
    def layout(self) -> Layout:
        view = self.view
        if isinstance(view.source, Derived) or is_sparse(view.source):
            return reader_of(view).layout()
        return Layout(view.row_bytes, view.band_rows, view.band_start(0) % view.band_rows, self.in_ram)

    @property
    def is_borrowed(self) -> bool:
        return self.view.is_borrowed

    @property
    def in_ram(self) -> bool:
        return self.view.in_ram

    def __reduce__(self) -> tuple[type, tuple[View]]:
        return DenseColumn, (self.view,)

    def __str__(self) -> str:
        return str(self.view)

    def narrowest(self) -> DenseColumn:
        return DenseColumn(self.view.narrowest())

    def buffer_shape(self, n_rows: int, rows: Rows) -> tuple[int, ...]:
        return (n_rows, *self.shape[1:])

    def read_jobs(self, rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterable[Job]:
        return read_jobs(self.view, rows, out, keep_chunks)

    def served(self, values: np.ndarray, rows: Rows, time_major: bool) -> list[np.ndarray]:
        return [values]
