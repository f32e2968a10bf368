"""One field of a source with a structured dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuslab.common.sizes import MiB
from gpuslab.errors import ArrayKeyError
from gpuslab.pickles import stable_name


@stable_name
class FieldSource:
    """A row source or a chunk source, as `records` is. A field that is itself an array adds its axes."""

    def __init__(self, records: Any, field: str) -> None:
        names = records.dtype.names or ()
        if field not in names:
            raise ArrayKeyError(f"{records.name} has no field {field!r}. Its fields: {', '.join(names) or 'none'}.")
        self.inner = records
        self._field = field
        self.name = f"field {field!r} of {records.name}"
        self.shape = records.shape + records.dtype[field].shape
        self.dtype = records.dtype[field].base
        self.chunks = records.chunks and records.chunks + records.dtype[field].shape
        self.borrowed = records.borrowed

    @property
    def field(self) -> str:
        return self._field

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        row = np.dtype((self.inner.dtype, self.inner.shape[1:]))
        step = max(1, MiB // row.itemsize)  # a record can be far larger than its field
        for first in range(start, stop, step):
            block = np.empty(min(step, stop - first), row)
            self.inner.read(first, first + len(block), block)
            out[first - start : first - start + len(block)] = block[self._field]

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        return self.inner.read_chunk(index[: len(self.inner.shape)], None)[self._field].copy()
