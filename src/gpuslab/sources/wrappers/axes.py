"""A source with its axes in another order."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from gpuslab.common.sizes import MiB
from gpuslab.sources.protocol import Source
from gpuslab.sources.wrappers.missing import MissingCheck
from gpuslab.sources.wrappers.unpacking import Unpacked


def permuted(source: Any, order: Sequence[int]) -> Source:
    if list(order) == sorted(order):
        return source
    return source.permuted(order) if hasattr(source, "permuted") else Permuted(source, order)


def is_rows_permuted(source: object) -> bool:
    """Whether its chunks are only runs of a row source's rows, and needn't be read whole."""
    source = source.inner if isinstance(source, (MissingCheck, Unpacked)) else source
    return isinstance(source, Permuted) and source.inner.chunks is None


class Permuted:
    """A chunk source. Of a row source, each run of rows becomes a chunk."""

    def __init__(self, inner: Any, order: Sequence[int]) -> None:
        self.inner, self.order = inner, order
        self.name, self.dtype, self.borrowed = inner.name, inner.dtype, inner.borrowed
        row = [max(1, length) for length in inner.shape[1:]]
        self._stored_chunks = inner.chunks or (max(1, MiB // (math.prod(row) * inner.dtype.itemsize)), *row)
        self.shape = tuple(inner.shape[axis] for axis in order)
        self.chunks = tuple(self._stored_chunks[axis] for axis in order)

    def permuted(self, order: Sequence[int]) -> Source:
        return permuted(self.inner, [self.order[axis] for axis in order])

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        inner, stored_index = self.inner, tuple(index[self.order.index(axis)] for axis in range(len(index)))
        if inner.chunks:
            return inner.read_chunk(stored_index, None).transpose(self.order)
        start = stored_index[0] * self._stored_chunks[0]
        rows = np.empty((min(self._stored_chunks[0], inner.shape[0] - start), *inner.shape[1:]), inner.dtype)
        inner.read(start, start + len(rows), rows)
        return rows.transpose(self.order)
