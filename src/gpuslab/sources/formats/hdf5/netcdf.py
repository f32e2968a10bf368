"""netCDF-4's unlimited dimensions. Each is as long as its longest variable, and the others end in fill values."""

from __future__ import annotations

import bisect
from typing import Hashable, Iterator, cast

import h5py
import numpy as np

from gpuslab.errors import UnreadableError
from gpuslab.sources.formats.hdf5.chunk_index import count_chunks
from gpuslab.sources.formats.hdf5.conventions import is_bookkeeping
from gpuslab.sources.names import plain_text
from gpuslab.sources.protocol import ChunkSource, Details, Source, Wrapped, chunk_region, details_of
from gpuslab.sources.regions import Region, StorageLayout, by_runs, on_all_axes
from gpuslab.sources.wrappers.cf_encoding import default_fill


def is_variable(dataset: h5py.Dataset) -> bool:
    """Whether it is a variable of netCDF's. Plain HDF5 has dimension scales too, which lengthen no dataset."""
    if "_Netcdf4Dimid" in dataset.attrs or "_Netcdf4Coordinates" in dataset.attrs:
        return True
    scales = [scale for axis in range(dataset.ndim) if (scale := _scale(dataset, axis)) is not None]
    is_marked = any("_Netcdf4Dimid" in scale.attrs or is_bookkeeping("", scale) for scale in scales)
    return is_marked or (bool(scales) and "_NCProperties" in dataset.file.attrs)


def dimension_keys(dataset: h5py.Dataset) -> list[str | None]:
    """The key of each axis's dimension scale, or else its label. Empty if no axis has either."""
    scales = [_scale(dataset, axis) for axis in range(dataset.ndim)]
    labels = [*np.ravel(dataset.attrs.get("DIMENSION_LABELS", [])), *[""] * dataset.ndim]
    keys = [
        plain_text(label) if scale is None else (scale.name or "").strip("/") for scale, label in zip(scales, labels)
    ]
    return [key or None for key in keys] if any(keys) else []


def at_full_length(dataset: h5py.Dataset, source: Source, strict: bool) -> Source:
    """A variable's source, in the shape of its dimensions."""
    lengths = {_dimension(dataset, axis): dataset.shape[axis] for axis in _unlimited_axes(dataset.id)}
    lengths.pop(None, None)
    for other in _datasets_under(dataset.file["/"].id, set()) if lengths else ():
        for axis in _unlimited_axes(other):
            if other.shape[axis] > min(lengths.values()):  # seldom, which saves reading the attributes
                variable = h5py.Dataset(other)
                if (dimension := _dimension(variable, axis)) in lengths and not is_bookkeeping("", variable):
                    lengths[dimension] = max(lengths[dimension], other.shape[axis])
    shape = list(source.shape)
    for axis in _unlimited_axes(dataset.id):
        shape[axis] = max(shape[axis], lengths.get(_dimension(dataset, axis), 0))
    if tuple(shape) == source.shape:
        return source
    if strict:
        raise UnreadableError(
            f"{source.name} was written up to {source.shape} of its dimensions' {tuple(shape)}, and strict=True "
            "forbids the fill value in the rest."
        )
    return PaddedSource(dataset, source, tuple(shape))


def _unlimited_axes(dataset: h5py.h5d.DatasetID) -> list[int]:
    longest = dataset.get_space().get_simple_extent_dims(True) or ()
    return [axis for axis, length in enumerate(longest) if length == h5py.h5s.UNLIMITED]


def _datasets_under(group: h5py.h5g.GroupID, seen: set[object]) -> Iterator[h5py.h5d.DatasetID]:
    """All datasets under a group. h5py's `visit` would read each one's whole chunk index."""
    seen.add(group)
    for name in group:
        if group.links.get_info(name).type == h5py.h5l.TYPE_HARD:
            member = h5py.h5o.open(group, name)
            if isinstance(member, h5py.h5d.DatasetID):
                yield member
            elif isinstance(member, h5py.h5g.GroupID) and member not in seen:
                yield from _datasets_under(member, seen)


def _scale(dataset: h5py.Dataset, axis: int) -> h5py.Dataset | None:
    if "DIMENSION_LIST" not in dataset.attrs:
        return dataset if axis == 0 and dataset.is_scale else None
    try:
        return dataset.file[dataset.attrs["DIMENSION_LIST"][axis][-1]]
    except (LookupError, OSError, TypeError, ValueError):  # none, or the dataset was copied without it
        return None


def _dimension(dataset: h5py.Dataset, axis: int) -> Hashable:
    """What tells this axis's dimension from the file's others. Older files have no numbers for them."""
    if (scale := _scale(dataset, axis)) is not None:
        return int(np.ravel(scale.attrs["_Netcdf4Dimid"])[0]) if "_Netcdf4Dimid" in scale.attrs else scale.id
    numbers = np.ravel(dataset.attrs.get("_Netcdf4Coordinates", []))
    return int(numbers[axis]) if dataset.is_scale and axis < len(numbers) else None


def _fill_value(dataset: h5py.Dataset) -> np.generic:
    if dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        return dataset.fillvalue
    return np.ravel(dataset.attrs.get("_FillValue", default_fill(dataset.dtype) or 0))[0]


class PaddedSource:
    """A source that goes on in fill values, along any axes. A row source or a chunk source, as `inner` is."""

    def __init__(self, dataset: h5py.Dataset, inner: Source, shape: tuple[int, ...]) -> None:
        self.inner, self.shape, self.fill_value = cast(Wrapped, inner), shape, _fill_value(dataset)
        self._stored_chunks = dataset.chunks or shape  # which `inner` may not read by
        self.name, self.dtype, self.chunks, self.borrowed = inner.name, inner.dtype, inner.chunks, inner.borrowed

    def details(self) -> Details:
        own, chunks = details_of(self.inner), self._stored_chunks
        added = count_chunks(self.shape, chunks) - count_chunks(self.inner.shape, chunks)
        return own._replace(
            fill_value=self.fill_value,
            has_known_gaps=lambda: True,
            count_absent=lambda: None if (absent := own.count_absent()) is None else absent + added,
        )

    def layout(self) -> StorageLayout | None:
        return self.inner.layout()

    def read_region(self, region: Region, out: np.ndarray) -> int:
        out[...] = self.fill_value
        nbytes = 0
        for box, to in by_runs(on_all_axes(region, self.shape), out):
            written = [taken[: bisect.bisect_left(taken, length)] for taken, length in zip(box, self.inner.shape)]
            if all(written):
                nbytes += self.inner.read_region(written, to[tuple(slice(len(taken)) for taken in written)])
        return nbytes

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        region = chunk_region(cast(ChunkSource, self), index)
        if all(part.stop <= length for part, length in zip(region, self.inner.shape)):
            return self.inner.read_chunk(index, out)
        chunk = np.full([part.stop - part.start for part in region], self.fill_value, self.dtype)
        written = self._written(region)
        if chunk[written].size:
            chunk[written] = self.inner.read_chunk(index, None)[written]
        return chunk

    def _written(self, region: tuple[slice, ...]) -> tuple[slice, ...]:
        """The part of a region that `inner` has, counted from the region's corner."""
        return tuple(slice(max(0, min(part.stop, n) - part.start)) for part, n in zip(region, self.inner.shape))
