"""The base of the wrappers that give each stored value another."""

from __future__ import annotations

from typing import cast

import numpy as np

from gpuslab.sources.protocol import Source, Wrapped
from gpuslab.sources.regions import Region, StorageLayout


class Elementwise:
    """A row source or a chunk source, as `inner` is."""

    dtype: np.dtype

    def __init__(self, inner: Source) -> None:
        self.inner, self.name, self.shape = cast(Wrapped, inner), inner.name, inner.shape
        self.chunks, self.borrowed, self.is_remote = inner.chunks, inner.borrowed, getattr(inner, "is_remote", False)

    def convert(self, stored: np.ndarray, out: np.ndarray) -> None:
        """Fills `out` with what the stored values stand for. Both may have any strides."""
        raise NotImplementedError

    def layout(self) -> StorageLayout | None:
        return self.inner.layout()

    def read_region(self, region: Region, out: np.ndarray) -> int:
        stored = np.empty_like(out, self.inner.dtype)
        nbytes = self.inner.read_region(region, stored)
        self.convert(stored, out)
        return nbytes

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        stored = self.inner.read_chunk(index, None)
        if out is None or out.shape != stored.shape:
            out = np.empty_like(stored, self.dtype)
        self.convert(stored, out)
        return out
