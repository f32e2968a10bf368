"""One field of a source with a structured dtype."""

from __future__ import annotations

import math
from typing import cast

import numpy as np

from gpuslab.common.cached import cached_property
from gpuslab.errors import ArrayKeyError
from gpuslab.pickles import stable_name
from gpuslab.sources import regions
from gpuslab.sources.protocol import RowSource, Source, Wrapped
from gpuslab.sources.regions import Region, StorageLayout


@stable_name
class FieldSource:
    """A row source or a chunk source, as `records` is. A field that is itself an array adds its axes."""

    def __init__(self, records: Source, field: str) -> None:
        names = records.dtype.names or ()
        if field not in names:
            raise ArrayKeyError(f"{records.name} has no field {field!r}. Its fields: {', '.join(names) or 'none'}.")
        self.inner = cast(Wrapped, records)
        self._field = field
        self.name = f"field {field!r} of {records.name}"
        self.shape = records.shape + records.dtype[field].shape
        self.dtype = records.dtype[field].base
        self.chunks = records.chunks and records.chunks + records.dtype[field].shape
        self.borrowed = records.borrowed

    @property
    def field(self) -> str:
        return self._field

    @cached_property
    def _alone(self) -> RowSource | None:
        """The field as a source of its own, where the storage can read it without the rest of the records."""
        return self.inner.of_field(self._field) if hasattr(self.inner, "of_field") else None

    def __reduce__(self) -> tuple[object, ...]:
        return FieldSource, (self.inner, self._field)

    def layout(self) -> StorageLayout | None:
        if self._alone is not None:
            return self._alone.layout()
        records = self.inner.layout()  # a record is read whole, so the field's own axes are never cut
        return records and records._replace(strides=[*records.strides, *[0] * self.inner.dtype[self._field].ndim])

    def read_region(self, region: Region, out: np.ndarray) -> int:
        if len(region) > 1:
            return self._read_tile(region, out)
        rows, step = region[0], max(1, regions.TILE_BYTES // max(1, self._bytes_read_for_a_row()))
        return sum(self._read_tile([rows[at : at + step]], out[at : at + step]) for at in range(0, len(rows), step))

    def _bytes_read_for_a_row(self) -> int:
        """The most bytes that reading one row takes. A record can be far larger than its field."""
        whole = math.prod(self.inner.shape[1:]) * self.inner.dtype.itemsize
        if self._alone is not None and (layout := self.layout()):
            return min(whole, math.prod(self.shape[1:]) * (layout.item_bytes + layout.costs.gap_bytes))
        return whole

    def _read_tile(self, region: Region, out: np.ndarray) -> int:
        if self._alone is not None:
            return self._alone.read_region(region, out)
        rank = len(self.inner.shape)
        records = np.empty(out.shape[:rank], self.inner.dtype)
        nbytes = self.inner.read_region(region[:rank], records)
        regions.copy_region(records[self._field], [*map(range, records.shape), *region[rank:]], out)
        return nbytes

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        return self.inner.read_chunk(index[: len(self.inner.shape)], None)[self._field].copy()
