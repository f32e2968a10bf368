"""The column whose samples are sequences of different lengths. A buffer holds them end to end, with no padding."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Iterable, Union

import numpy as np

from gpuslab.columns.casts import checked_cast
from gpuslab.columns.column import Job, RowLocality
from gpuslab.columns.kinds import column_of
from gpuslab.columns.read_jobs import rows_in
from gpuslab.common import counters
from gpuslab.common.rows import Rows, as_vector
from gpuslab.common.sizes import format_size
from gpuslab.errors import UnreadableError
from gpuslab.pickles import stable_name
from gpuslab.sources.view import View


@stable_name
class InOneArray:
    """Elements that lie in one array. A sequence's place is its first row."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.name, self.shape, self.dtype = view.source.name, view.shape[1:], view.dtype

    @property
    def is_borrowed(self) -> bool:
        return self.view.source.borrowed

    @property
    def in_ram(self) -> bool:
        return self.view.in_memory is not None

    def read(self, places: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> None:
        column_of(self.view).read_now(rows_in(places, places + lengths), out)


@stable_name
class OneByOne:
    """Elements in a list of arrays, or in an HDF5 dataset of variable length. A sequence's place is its index."""

    view = None
    _check: Callable[[], None] | None = None

    def __init__(
        self, items: Any, name: str, shape: tuple[int, ...], dtype: np.dtype, check: Callable[[], None] | None = None
    ) -> None:
        """`items` is the list or the dataset, and `check` raises if their file has changed."""
        self._items, self._check = items, check
        self.name, self.shape, self.dtype = name, shape, dtype

    @property
    def is_borrowed(self) -> bool:
        return self.in_ram or self._items.file.mode != "r"

    @property
    def in_ram(self) -> bool:
        return isinstance(self._items, list)

    def _item(self, place: int) -> np.ndarray:
        try:
            return np.asarray(self._items[place])
        finally:
            if self._check:
                self._check()

    def read(self, places: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> None:
        done = 0
        for place, length in zip(places.tolist(), lengths.tolist()):
            try:
                item = self._item(place)
            except OSError as error:
                raise UnreadableError(f"Can't read sequence {place} of {self.name}: {error}") from error
            if len(item) != length or (length and item.shape[1:] != self.shape):
                raise UnreadableError(
                    f"Sequence {place} of {self.name} has shape {item.shape}, where {(length, *self.shape)} belongs."
                )
            if length:
                is_safe = np.can_cast(item.dtype, self.dtype)
                rows = np.broadcast_to(place, length)
                out[done : done + length] = item if is_safe else checked_cast(item, self.dtype, self.name, rows)
            done += length
        counters.count_read(out.nbytes)


Elements = Union[InOneArray, OneByOne]


@stable_name
class RaggedColumn:
    """Sequences, each with a place among the elements and a length."""

    def __init__(self, elements: Elements, places: np.ndarray, lengths: np.ndarray) -> None:
        self._elements, self._places, self.lengths = elements, places, lengths
        self.view, self.dtype = elements.view, elements.dtype
        self.shape = (len(lengths), None, *elements.shape)
        self.element_bytes = math.prod(elements.shape) * elements.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return int(self.lengths.sum()) * self.element_bytes

    @property
    def layout(self) -> RowLocality:
        return RowLocality(self.nbytes // max(1, len(self.lengths)), 1, 0, in_ram=False)

    @property
    def is_borrowed(self) -> bool:
        return self._elements.is_borrowed

    @property
    def in_ram(self) -> bool:
        return self._elements.in_ram

    def __str__(self) -> str:
        return f"sequences in {self._elements.name} (shape {self.shape}, {self.dtype}, {format_size(self.nbytes)})"

    def narrowest(self) -> RaggedColumn:
        return RaggedColumn(InOneArray(self.view.narrowest()), self._places, self.lengths) if self.view else self

    def buffer_shape(self, n_rows: int, rows: Rows) -> tuple[int, ...]:
        assert n_rows == len(rows)
        return (int(self.lengths[as_vector(rows)].sum()), *self._elements.shape)

    def read_jobs(self, rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterable[Job]:
        return [partial(self._elements.read, self._places[as_vector(rows)], self.lengths[as_vector(rows)], out)]

    def served(self, values: np.ndarray, rows: Rows, time_major: bool) -> list[np.ndarray]:
        """The batch with zeros after each sequence, and its mask."""
        lengths = self.lengths[as_vector(rows)]
        mask = np.empty(padded_shape(lengths, time_major), np.float32)
        padded = np.empty(mask.shape + values.shape[1:], values.dtype)
        pad_sequences(padded, mask, values, lengths, time_major)
        return [padded, mask]


def padded_shape(lengths: np.ndarray, time_major: bool) -> tuple[int, ...]:
    return (len(lengths), int(lengths.max(initial=1)))[:: -1 if time_major else 1]


def pad_sequences(
    padded: np.ndarray, mask: np.ndarray, values: np.ndarray, lengths: np.ndarray, time_major: bool
) -> None:
    if time_major:
        padded, mask = padded.swapaxes(0, 1), mask.T
    mask[...] = is_real = np.arange(mask.shape[1]) < lengths[:, None]
    padded[...] = 0
    padded[is_real] = values
