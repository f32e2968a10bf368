"""A dataset that HDF5 itself reads and decodes, one thread at a time."""

from __future__ import annotations

import os

import h5py
import numpy as np

from gpuslab.sources.formats.hdf5.chunk_index import count_absent_chunks
from gpuslab.sources.formats.hdf5.conventions import is_bookkeeping, meant_dtype
from gpuslab.sources.formats.hdf5.filters import filters_of
from gpuslab.sources.formats.hdf5.netcdf import dimension_keys, is_variable
from gpuslab.sources.formats.hdf5.streams import uncollected
from gpuslab.sources.formats.sliceable import SliceableSource
from gpuslab.sources.protocol import Details, Neighbour
from gpuslab.sources.storage.files import File, OpenFile

_MOST_VISITED = 10**7  # places in a chunk index: about a second


def is_stored_as_numpy(dataset: h5py.Dataset) -> bool:
    """Whether the stored bytes are those of the dataset's dtype. If not, HDF5 converts what it reads."""
    dtype = dataset.dtype
    return not dtype.hasobject and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)


def _known_by_name(file: h5py.File) -> list[File]:
    """The file to watch for a driver that doesn't tell which it has open: the one of that name. It is never read."""
    is_watched = file.mode == "r" and file.driver in ("stdio", "direct") and os.path.isfile(file.filename)
    return [OpenFile(os.path.abspath(file.filename))] if is_watched else []


def _groups_of(file: h5py.File) -> dict[str, h5py.AttributeManager]:
    names: list[str] = []
    file.visit(names.append)
    return {name: file[name].attrs for name in names if file.get(name, getclass=True) is h5py.Group}


class LibrarySource(SliceableSource):
    """A dataset that is read through h5py's slicing."""

    def __init__(self, dataset: h5py.Dataset, name: str, chunks: tuple[int, ...] | None, file: File | None) -> None:
        super().__init__(dataset, name, chunks, borrowed=dataset.file.mode != "r")
        self.file = file
        self.watched = [file] if file else _known_by_name(dataset.file)
        self.other_files: list[str] = []
        self._is_netcdf = is_variable(dataset)
        self._rank = len(self.shape)
        # An element may be an array itself.
        self.shape, self.chunks = self.shape + self.dtype.shape, chunks and chunks + self.dtype.shape
        self.dtype = meant_dtype(dataset).base

    def details(self) -> Details:
        dataset = self.array
        parts = (dataset.name or "").split("/")
        groups = ["/".join(parts[1:depth]) for depth in range(1, len(parts))]
        is_set = dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
        return Details(
            compression=", ".join(each.label for each in filters_of(dataset)) or None,
            attributes=dataset.attrs,
            groups=lambda: {group: dataset.file[group or "/"].attrs for group in groups},
            all_groups=lambda: _groups_of(dataset.file),
            fill_value=dataset.fillvalue if is_set and dataset.dtype.kind in "biufc" else None,
            other_files=[*self.other_files, *([self.file.path] if self.file else [])],
            count_absent=self.count_absent,
            is_netcdf=self._is_netcdf,
            has_known_gaps=lambda: not (self.file and self.file.is_remote) and self.count_absent() != 0,
            key=(dataset.name or "").strip("/"),
            dimensions=lambda: dimension_keys(dataset),
            neighbour=self._neighbour,
        )

    def _neighbour(self, key: str) -> Neighbour | None:
        with uncollected(self.file):
            member = self.array.file.get(key or "/")
        if not isinstance(member, h5py.Dataset):
            return None if member is None else Neighbour(member.attrs)

        def values() -> np.ndarray:
            with uncollected(self.file):
                return np.asarray(member[()])

        return None if is_bookkeeping("", member) else Neighbour(member.attrs, lambda: dimension_keys(member), values)

    def count_absent(self, most_visited: float = _MOST_VISITED) -> int | None:
        dataset = self.array
        if dataset.chunks is not None:
            with uncollected(self.file):
                return count_absent_chunks(dataset, most_visited)
        is_elsewhere = dataset.is_virtual or dataset.external
        return int(dataset.size > 0 and not is_elsewhere and not dataset.id.get_storage_size())

    def _values(self, region: tuple[slice, ...]) -> np.ndarray:
        try:
            return self._unchecked_values(region)
        finally:
            self.require_unchanged()  # HDF5 reads past a truncated file's end as zeros

    def _unchecked_values(self, region: tuple[slice, ...]) -> np.ndarray:
        with uncollected(self.file):
            return self._as_meant(self.array[region[: self._rank]])

    def require_unchanged(self) -> None:
        for file in self.watched:
            file.require_unchanged()

    def _as_meant(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.names and self.dtype.kind == "c":
            complex_values = values["real"].astype(self.dtype)
            complex_values.imag = values["imag"]
            return complex_values
        return values != 0 if self.dtype.kind == "b" else values
