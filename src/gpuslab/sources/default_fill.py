"""Noticing netCDF's default fill value. No attribute tells whether a variable holds it, so what is read is searched."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuslab.sources.meaning import default_fill, reserves_default_fill, warn_of_meaning
from gpuslab.sources.protocol import chunk_region, details_of


def searched_for_default_fill(source: Any) -> Any:
    return FillSearch(source) if reserves_default_fill(details_of(source), source.dtype) else source


class FillSearch:
    """A row source or a chunk source, as `inner` is."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.name, self.shape, self.dtype = inner, inner.name, inner.shape, inner.dtype
        self.chunks, self.borrowed, self.is_remote = inner.chunks, inner.borrowed, getattr(inner, "is_remote", False)
        self._sought = default_fill(self.dtype)
        if hasattr(inner, "gather"):
            self.gather = self._gather

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        self.inner.read(start, stop, out)
        self.search(out)

    def _gather(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.inner.gather(rows, out)
        self.search(out)

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        chunk = self.inner.read_chunk(index, out)
        # Past the array's edge, a stored chunk is all fill values.
        self.search(chunk[tuple(slice(part.stop - part.start) for part in chunk_region(self, index))])
        return chunk

    def search(self, values: np.ndarray) -> None:
        if self._sought is not None and (values == self._sought).any():
            self._sought = None
            warn_of_meaning(self, with_default_fill=True)
