"""A source with its axes in another order."""

from __future__ import annotations

import math
from typing import Sequence, cast

import numpy as np

from gpuslab.common.sizes import MiB
from gpuslab.pickles import stable_name
from gpuslab.sources.protocol import Source, Wrapped
from gpuslab.sources.regions import Region, StorageLayout
from gpuslab.sources.wrappers.elementwise import Elementwise


def permuted(source: Source, order: Sequence[int]) -> Source:
    if list(order) == sorted(order):
        return source
    return source.permuted(order) if hasattr(source, "permuted") else Permuted(source, order)


def is_rows_permuted(source: object) -> bool:
    """Whether its chunks are only runs of a row source's rows, and needn't be read whole."""
    source = source.inner if isinstance(source, Elementwise) else source
    return isinstance(source, Permuted) and source.inner.chunks is None


@stable_name
class Permuted:
    """A chunk source with the axes of `inner` in this order. A row source's runs of rows become the chunks."""

    def __init__(self, inner: Source, order: Sequence[int]) -> None:
        self.inner, self.order = cast(Wrapped, inner), order
        self.name, self.dtype, self.borrowed = inner.name, inner.dtype, inner.borrowed
        row = [max(1, length) for length in inner.shape[1:]]
        self._stored_chunks = inner.chunks or (max(1, MiB // (math.prod(row) * inner.dtype.itemsize)), *row)
        self.shape = tuple(inner.shape[axis] for axis in order)
        self.chunks = tuple(self._stored_chunks[axis] for axis in order)

    def __setstate__(self, state: dict[str, object]) -> None:
        """The first release's pickles have `_order`."""
        vars(self).update({"order" if name == "_order" else name: value for name, value in state.items()})

    def permuted(self, order: Sequence[int]) -> Source:
        return permuted(self.inner, [self.order[axis] for axis in order])

    def layout(self) -> StorageLayout | None:
        stored = self.inner.layout()
        return stored and stored._replace(strides=[stored.strides[axis] for axis in self.order])

    def read_region(self, region: Region, out: np.ndarray) -> int:
        """Fills `out` from a region on all axes. `inner` must be a row source."""
        back = np.argsort(self.order).tolist()
        return self.inner.read_region([region[axis] for axis in back], out.transpose(back))

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        inner, stored_index = self.inner, tuple(index[self.order.index(axis)] for axis in range(len(index)))
        if inner.chunks:
            return inner.read_chunk(stored_index, None).transpose(self.order)
        start = stored_index[0] * self._stored_chunks[0]
        rows = np.empty((min(self._stored_chunks[0], inner.shape[0] - start), *inner.shape[1:]), inner.dtype)
        inner.read_region([range(start, start + len(rows))], rows)
        return rows.transpose(self.order)
