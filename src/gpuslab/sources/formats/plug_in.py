"""Formats that other packages register. Their sources give whole rows or chunks."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from gpuslab.sources.protocol import Source
from gpuslab.sources.regions import Region, by_runs

ENTRY_POINTS = "gpuslab.formats"


def open_by_plug_in(path: str, key: str | None) -> Source | None:
    """The source from the first plug-in that knows the file."""
    import importlib.metadata

    for distribution in importlib.metadata.distributions():
        for entry in distribution.entry_points:
            if entry.group == ENTRY_POINTS and (source := entry.load()(path, key)) is not None:
                return source if source.chunks else _PlugInRows(source)
    return None


class _RunSource(Source, Protocol):
    """A plug-in's source that has no chunks."""

    def read(self, start: int, stop: int, out: np.ndarray) -> None: ...


class _PlugInRows:
    """A row source around a plug-in's `read(start, stop, out)`."""

    chunks = None

    def __init__(self, inner: _RunSource) -> None:
        self.inner, self.name, self.borrowed = inner, inner.name, inner.borrowed
        self.shape, self.dtype = inner.shape, inner.dtype

    def layout(self) -> None:
        return None

    def read_region(self, region: Region, out: np.ndarray) -> int:
        for (rows,), to in by_runs(region, out):
            self.inner.read(rows.start, rows.stop, to)
        return out.nbytes
