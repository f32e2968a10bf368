"""Arrays read through their own library's slicing: whatever the faster sources don't know."""

from __future__ import annotations

import copy
from typing import Any, SupportsIndex, cast

import numpy as np

from gpuslab.common.sizes import c_strides
from gpuslab.pickles import stable_name
from gpuslab.sources import regions
from gpuslab.sources.absent import withheld
from gpuslab.sources.protocol import ChunkSource, Details, chunk_region
from gpuslab.sources.regions import Region, StorageLayout
from gpuslab.sources.secrets import may_hold_secrets


@stable_name
class SliceableSource:
    """A row source where `chunks` is None, else a chunk source."""

    _element_shape: tuple[int, ...] = ()  # where an element is itself an array, which the library gives whole

    def __init__(self, array: Any, name: str, chunks: tuple[int, ...] | None, borrowed: bool) -> None:
        self.array = array
        self.name = name
        self.shape = tuple(int(length) for length in array.shape)
        self.dtype = np.dtype(array.dtype)
        self._element_shape = self.dtype.shape
        self.chunks = chunks
        self.borrowed = borrowed

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if may_hold_secrets(self.array):
            return withheld, (self.name, self.shape, self.dtype)
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> SliceableSource:
        copied = object.__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    def details(self) -> Details:
        """A zarr array's attributes and fill value."""
        return Details(attributes=dict(self.array.attrs), fill_value=self.array.fill_value)

    def layout(self) -> StorageLayout | None:
        strides = c_strides(self.shape, self.dtype.itemsize)
        return StorageLayout(strides, self.dtype.itemsize, regions.IN_RAM) if self.takes_regions() else None

    def read_region(self, region: Region, out: np.ndarray) -> int:
        for box, to in regions.by_runs(regions.on_all_axes(region, self.shape), out):
            to[...] = self.region(tuple(map(_slice_of, box)))
        return out.nbytes

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        return self.region(chunk_region(cast(ChunkSource, self), index))

    def takes_regions(self) -> bool:
        """Whether the array can be sliced along every axis, with steps."""
        return True

    def region(self, region: tuple[slice, ...]) -> np.ndarray:
        values = np.asarray(self._values(region))
        shape = tuple(len(range(length)[part]) for length, part in zip(self.shape, region))
        rank = len(self.shape) - len(self._element_shape)
        if values.shape != shape[:rank] + self._element_shape:  # would broadcast in silence
            raise OSError(f"the array no longer has the shape {self.shape} that it was opened with")
        return values[(slice(None),) * rank + region[rank:]]

    def _values(self, region: tuple[slice, ...]) -> np.ndarray:
        return self.array[region]


def _slice_of(taken: range) -> slice:
    """A slice with a step only where it needs one, since some array-likes know none."""
    if taken.step == 1:
        return slice(taken.start, taken.stop)
    return slice(taken[0], taken[-1] + 1, taken.step)
