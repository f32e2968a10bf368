"""Arrays read through their own library's slicing: whatever the faster sources don't know."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuslab.pickles import stable_name
from gpuslab.sources.protocol import Details, chunk_region


@stable_name
class SliceableSource:
    """A row source where `chunks` is None, else a chunk source."""

    def __init__(self, array: Any, name: str, chunks: Any, borrowed: bool) -> None:
        self.array = array
        self.name = name
        self.shape = tuple(int(length) for length in array.shape)
        self.dtype = np.dtype(array.dtype)
        self.chunks = chunks
        self.borrowed = borrowed

    def details(self) -> Details:
        """Those of a zarr array."""
        return Details(attributes=dict(self.array.attrs), fill_value=self.array.fill_value)

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        out[...] = self._region((slice(start, stop), *(slice(0, length) for length in self.shape[1:])))

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        return self._region(chunk_region(self, index))

    def _region(self, region: tuple[slice, ...]) -> np.ndarray:
        values = np.asarray(self._values(region))
        if values.shape != tuple(part.stop - part.start for part in region):  # would broadcast in silence
            raise OSError(f"the array no longer has the shape {self.shape} that it was opened with")
        return values

    def _values(self, region: tuple[slice, ...]) -> Any:
        return self.array[region]
