"""What the writers need from a storage format."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Protocol

import numpy as np


class OutputLayout(NamedTuple):
    """How one array is to be stored."""

    row_shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int
    compression: str
    fill_value: Any = None
    flat_rows: int | None = None  # the number of rows, where it is known and nothing asks for chunks

    def padded(self, block: np.ndarray) -> np.ndarray:
        """The block with zeros up to a whole chunk, as it is stored."""
        missing = self.chunk_rows - len(block)
        return np.concatenate([block, np.zeros((missing, *self.row_shape), self.dtype)]) if missing else block


class Sink(NamedTuple):
    """The functions that store one array."""

    write: Callable[[int, np.ndarray], None]  # a chunk's first row and its rows; on several threads at once
    finish: Callable[[int], None]  # the number of rows


class Container(Protocol):
    """A file or a store that takes arrays."""

    def add(self, key: str, layout: OutputLayout) -> Sink: ...

    def add_scalar(self, key: str, value: np.ndarray) -> None: ...

    def set_attribute(self, key: str, name: str, value: Any) -> None:
        """Store an attribute. Raises TypeError or ValueError for what the format can't hold."""

    def close(self) -> None: ...
