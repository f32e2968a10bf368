"""Values that lie apart in a flat file: parts of rows, a field of records, or rows along a later axis."""

from __future__ import annotations

import math
import mmap
from typing import Any, NamedTuple, Protocol, Sequence, cast

import numpy as np

from gpuslab.common.rows import as_vector
from gpuslab.common.sizes import c_strides
from gpuslab.sources import regions
from gpuslab.sources.regions import Costs, Region, StorageLayout
from gpuslab.sources.storage.files import File, OpenFile
from gpuslab.sources.storage.mapped import copy_mapped


class FlatFile(Protocol):
    """An array in C order that begins at `offset` of its file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int

    @property
    def file(self) -> File: ...

    def read_stretches(self, offsets: Sequence[int], lengths: Sequence[int], out: np.ndarray) -> None: ...

    def end_read(self, nbytes: int) -> None: ...


class Strided(NamedTuple):
    """Where an array, or a field of one, lies in a flat file."""

    flat: FlatFile
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    strides: tuple[int, ...]
    is_mapped: bool = False

    @classmethod
    def of(cls, flat: FlatFile, field: str | None = None) -> Strided:
        dtype, within = (flat.dtype, 0) if field is None else cast(Any, flat.dtype.fields)[field][:2]
        strides = c_strides(flat.shape, flat.dtype.itemsize) + c_strides(dtype.shape, dtype.base.itemsize)
        return cls(flat, flat.shape + dtype.shape, dtype.base, flat.offset + within, strides)

    def mapped_in(self, order: Sequence[int]) -> Strided:
        """The same with its first axes in this order. A row is then too scattered for `pread`."""
        axes = [*order, *range(len(order), len(self.shape))]
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides, is_mapped=True)

    @property
    def costs(self) -> Costs:
        if self.is_mapped:
            return regions.MAPPED
        return regions.ON_A_SERVER if self.flat.file.is_remote else regions.ON_DISK

    def layout(self) -> StorageLayout:
        return StorageLayout(self.strides, self.dtype.itemsize, self.costs)

    def read_region(self, region: Region, out: np.ndarray) -> int:
        if self.is_mapped:
            nbytes = self._read_mapped(region, out)
        else:
            nbytes = self._read_stretches(regions.on_all_axes(region, self.shape), out)
        n_elements = -(-out.size // max(1, math.prod(self.shape[len(self.flat.shape) :])))
        self.flat.end_read(n_elements * self.flat.dtype.itemsize)  # a field stands for its records
        return nbytes

    def _read_mapped(self, region: Region, out: np.ndarray) -> int:
        file = cast(OpenFile, self.flat.file)
        file.require_unchanged()
        mapping = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ)
        stored: np.ndarray = np.ndarray(self.shape, self.dtype, mapping, self.offset, self.strides)
        # Or the touched pages add up to the whole file.
        return copy_mapped(stored, region, out, lambda: mapping.madvise(mmap.MADV_DONTNEED))

    def _read_stretches(self, region: Region, out: np.ndarray) -> int:
        """Fills `out` by `pread`. The last axes with narrow gaps make a cell, and cells that lie close share a read."""
        gap_bytes = self.costs.gap_bytes
        n_outer, span = len(region), out.itemsize
        steps: list[int] = []
        while n_outer and isinstance(taken := region[n_outer - 1], range):
            step = taken.step * self.strides[n_outer - 1] if len(taken) > 1 else 0
            if step - span > gap_bytes:
                break
            n_outer, span, steps = n_outer - 1, span + (len(taken) - 1) * step, [step, *steps]
        first = self.offset + sum(int(taken[0]) * stride for taken, stride in zip(region, self.strides))
        if not n_outer:
            in_place = span == out.nbytes and out.flags.c_contiguous
            buffer = out if in_place else np.empty(span, np.uint8)
            self.flat.read_stretches([first], [span], buffer)
            if not in_place:
                out[...] = np.ndarray(out.shape, out.dtype, buffer, 0, steps)
            return span

        cells = np.array(first)
        for taken, stride in zip(region[:n_outer], self.strides):
            cells = np.add.outer(cells, (as_vector(taken) - taken[0]) * stride)
        reads = regions.plan_reads(cells.ravel(), cells.ravel() + span, gap_bytes)
        buffer = np.empty(reads.lengths.sum(), np.uint8)
        self.flat.read_stretches(reads.starts.tolist(), reads.lengths.tolist(), buffer)
        places = reads.places.reshape(cells.shape)
        shape = (len(buffer) - span + 1, *out.shape[n_outer:])
        out[...] = np.ndarray(shape, out.dtype, buffer, 0, (1, *steps))[places]  # which has a cell at each byte
        return len(buffer)
