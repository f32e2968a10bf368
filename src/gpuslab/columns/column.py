"""What the pipeline needs to know of a kind of sample."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, NamedTuple, Protocol

import numpy as np

from gpuslab.common.rows import Rows
from gpuslab.sources.view import View

Job = Callable[[], None]


class CompactSize(NamedTuple):
    """The size of samples that a shuffle holds in fewer bytes than they have, since they overlap or are sparse.

    The shuffle's default sizes follow from it.
    """

    n_rows: int
    row_bytes: float  # held for each row of a long run
    run_bytes: int  # held once more for each run
    lone_bytes: int  # held for a row that is read alone
    block_rows: int  # the shortest run that wastes little of what is decoded for it
    fewest_blocks: int  # in a shuffle buffer; blocks are cut shorter until so many fit
    enough_rows: float = math.inf  # wanted of a block, past which that waste counts for nothing

    def held_bytes(self, n_rows: float, block_rows: int, density: float) -> float:
        """The bytes of this many rows, from blocks of which the share `density` is wanted."""
        n_blocks = n_rows / (block_rows * density)
        in_blocks = n_blocks * (block_rows * self.row_bytes + self.run_bytes)
        return min(in_blocks, n_rows * self.lone_bytes, self.whole_bytes)

    @property
    def whole_bytes(self) -> float:
        return self.n_rows * self.row_bytes + self.run_bytes


class RowLocality(NamedTuple):
    """Which samples lie together in storage."""

    row_bytes: int
    band_rows: int  # rows that are decoded together
    band_offset: int  # the first row that starts a band
    in_ram: bool  # or as good for a shuffle
    compact: CompactSize | None = None


class ShuffleBuffer(Protocol):
    """The rows that a shuffle mixes at a time, in RAM. Batches are gathered from it."""

    def jobs(self) -> Iterable[Job]:
        """Jobs that together fill it."""

    def gather(self, slots: np.ndarray, out: np.ndarray) -> None:
        """Once the jobs have run, fill `out` with the rows at these places among those held."""


class Column(Protocol):
    """The samples of one array. A sample's number is called its row."""

    @property
    def view(self) -> View | None:
        """The array that the values are read from, if they lie in one."""

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of all samples, with None for an axis whose length differs from sample to sample."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def layout(self) -> RowLocality: ...

    @property
    def is_borrowed(self) -> bool:
        """Whether the user holds the values too, and may write to them."""

    @property
    def in_ram(self) -> bool: ...

    def narrowest(self) -> Column:
        """The same values in the dtype that should cross the bus."""

    def buffer_shape(self, n_rows: int, rows: Rows) -> tuple[int, ...]:
        """The shape of a batch's buffer. Where all samples have one size, `rows` may be the batch's beginning only."""

    def read_jobs(self, rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterable[Job]:
        """Jobs that together fill `out`. `keep_chunks` is for chunks whose other rows may be asked for soon."""

    def served(self, values: np.ndarray, rows: Rows, time_major: bool) -> list[np.ndarray]:
        """The arrays that a NumPy program gets for a filled buffer."""


def array_in(memory: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array in the first of these bytes."""
    return memory[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
