"""Turning the stored bytes of a Zarr chunk, or of a whole shard, into values."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import numcodecs
import numpy as np

from gpuslab.common.sizes import MiB
from gpuslab.sources.formats.zarr.codecs import Codec
from gpuslab.sources.formats.zarr.compressors import Data, Size, as_bytes

ABSENT = 2**64 - 1  # a shard index's mark for a chunk never written


class Transpose(NamedTuple):
    order: tuple[int, ...]

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values.transpose(sorted(range(values.ndim), key=self.order.__getitem__))


class Filter(NamedTuple):
    """A codec of format 3 from an array of this dtype and shape to another array."""

    codec: Codec
    dtype: np.dtype
    shape: tuple[int, ...]

    def undo(self, values: np.ndarray) -> np.ndarray:
        decoded = self.codec.undo(_retyped(np.ascontiguousarray(values).reshape(-1), self.codec.stored_dtype))
        return _retyped(np.asarray(decoded), self.dtype).reshape(self.shape)


def _retyped(values: np.ndarray, dtype: Any) -> np.ndarray:
    """The same bits in each number. An array of format 3 has no byte order until it is made bytes."""
    return values.astype(values.dtype.newbyteorder(dtype.byteorder.replace("|", "=")), copy=False).view(dtype)


class Plain(NamedTuple):
    """Values one after another, in C order."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def stored_size(self) -> Size:
        return Size(math.prod(self.shape) * self.dtype.itemsize)

    def values(self, data: Data, required: Sequence[int] | None) -> np.ndarray:
        stored = as_bytes(data)
        try:
            return stored.view(self.dtype).reshape(self.shape)
        except ValueError:
            raise ValueError(f"a chunk holds {len(stored):,} bytes where {self.stored_size.nbytes:,} belong") from None


class Texts(NamedTuple):
    """Texts of any lengths, each after its length and all after their count. They are given as bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype = np.dtype(object)
    stored_size: Size = Size(128 * MiB, is_exact=False)  # which the metadata doesn't tell, so this is only a bound

    def values(self, data: Data, required: Sequence[int] | None) -> np.ndarray:
        stored = as_bytes(data)
        if (count := int.from_bytes(stored.data[:4], "little")) != math.prod(self.shape):
            raise ValueError(f"a chunk holds {count:,} entries where {math.prod(self.shape):,} belong")
        return numcodecs.VLenBytes().decode(stored).reshape(self.shape)


class ShardIndex(NamedTuple):
    """Where a shard keeps the offset and length of each of its chunks."""

    counts: tuple[int, ...]  # of the chunks along each axis
    decoder: ChunkDecoder
    is_at_end: bool

    @property
    def nbytes(self) -> int:
        return self.decoder.stored_size.nbytes

    def start_in(self, shard_bytes: int) -> int:
        if shard_bytes < self.nbytes:
            raise ValueError("a shard is truncated")
        return shard_bytes - self.nbytes if self.is_at_end else 0

    def span(self, entry: np.ndarray, shard_bytes: int | None) -> tuple[int, int] | None:
        """The offset and length in an entry, or None for a chunk that is absent."""
        offset, count = entry.tolist()
        if offset == count == ABSENT:
            return None
        first = 0 if self.is_at_end else self.nbytes
        last = 2**63 - 1 if shard_bytes is None else shard_bytes - self.nbytes + first
        if offset < first or offset + count > last or not count:
            raise ValueError("a shard is truncated, or its index is damaged")
        return offset, count


class Shard(NamedTuple):
    """Values as smaller chunks and their index."""

    table: ShardIndex
    inner: ChunkDecoder
    fill_value: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return self.inner.dtype

    @property
    def stored_size(self) -> Size:
        return Size(math.prod(self.table.counts) * self.inner.stored_size.nbytes + self.table.nbytes, False)

    def values(self, data: Data, required: Sequence[int] | None) -> np.ndarray:
        stored, table, chunk = as_bytes(data), self.table, self.inner.shape
        entries = table.decoder.decode(stored[table.start_in(len(stored)) :][: table.nbytes])
        values = np.empty([count * length for count, length in zip(table.counts, chunk)], self.dtype)
        for place in np.ndindex(*table.counts):
            region = tuple(slice(k * length, (k + 1) * length) for k, length in zip(place, chunk))
            left = required and [length - part.start for length, part in zip(required, region)]
            if span := table.span(entries[place], len(stored)):
                values[region] = self.inner.decode(stored[span[0] :][: span[1]], None, left)
            elif left and min(left) > 0:
                raise OSError("a chunk in a shard is absent, and strict=True forbids its fill value")
            else:
                values[region] = self.fill_value
        return values


class ChunkDecoder:
    """Undoes a chain of codecs, which are given in the order in which they were applied."""

    def __init__(
        self,
        shape: tuple[int, ...],
        on_arrays: Sequence[Transpose | Filter],
        packing: Plain | Texts | Shard,
        on_bytes: Sequence[Codec],
    ) -> None:
        self.shape, self._on_arrays, self._packing, self._on_bytes = shape, on_arrays, packing, on_bytes
        self.dtype: np.dtype = next((step.dtype for step in on_arrays if isinstance(step, Filter)), packing.dtype)
        self.stored_size: Size = [packing, *on_bytes][-1].stored_size
        self._most_stored = self.stored_size.most
        self._can_fill = isinstance(packing, Plain) and not on_arrays

    def decode(self, data: Data, out: np.ndarray | None = None, required: Sequence[int] | None = None) -> np.ndarray:
        """The values, perhaps in `out`. No part of a shard may be absent within the lengths `required`."""
        if len(data) > self._most_stored:
            raise self.stored_size.excess()
        if out is not None and not (self._can_fill and (out.dtype, out.shape) == (self.dtype, self.shape)):
            out = None
        for codec in self._on_bytes[:0:-1]:
            data = codec.undo(data)
        if self._on_bytes:
            data = self._on_bytes[0].undo(data, out)
        if out is not None and data is out:
            return out
        values = self._packing.values(data, required and self._as_packed(required))
        for step in reversed(self._on_arrays):
            values = step.undo(values)
        return values

    def _as_packed(self, lengths: Sequence[int]) -> Sequence[int]:
        for step in self._on_arrays:
            if isinstance(step, Transpose):
                lengths = [lengths[axis] for axis in step.order]
            elif step.codec.dtype != step.dtype or step.dtype == bool:  # it may not keep each value in its place
                return [2**63] * len(self.shape)
        return lengths
