"""Choosing the fastest safe way to read a dataset."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import h5py
import numpy as np
from isal import isal_zlib

from gpuslab.common.sizes import MiB
from gpuslab.errors import UnreadableError, WrongTypeError
from gpuslab.sources.files import File
from gpuslab.sources.flat import flat_source
from gpuslab.sources.hdf5.conventions import meant_dtype
from gpuslab.sources.hdf5.handles import LIBRARY_LOCK, filter_plug_ins, uncollected
from gpuslab.sources.hdf5.library import LibrarySource, filters_of
from gpuslab.sources.hdf5.linked import ExternalFiles, VirtualSource
from gpuslab.sources.protocol import Source

_OWN_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE}
_LARGEST_PLAIN_CHUNK = 4 * MiB  # above this, HDF5 reads the wanted rows of an unfiltered chunk faster than all of it


def source_for(dataset: h5py.Dataset, name: str, file: File | None, strict: bool) -> Source:
    """`file` is the dataset's own, if nothing in this process can write to it."""
    if not dataset.shape:
        raise WrongTypeError(f"{name} is a single value, or none, and not an array of rows.")
    try:
        dtype = dataset.dtype
    except (TypeError, ValueError) as error:
        raise WrongTypeError(f"{name} has a type that NumPy lacks ({error}). Save it as float64.") from error
    filters = filters_of(dataset)
    _require_filters(dataset, name, filters)
    if (dataset.is_virtual or dataset.external) and file and file.is_remote:
        raise UnreadableError(f"{name} keeps its values in other files. Download them all.")
    if dataset.is_virtual:
        return VirtualSource(dataset, name, file, strict, source_for)

    chunks = dataset.chunks
    is_huge = chunks and not filters and math.prod(chunks) * dtype.itemsize > _LARGEST_PLAIN_CHUNK
    library = LibrarySource(dataset, name, None if is_huge else chunks, file)
    if dataset.external:
        file = ExternalFiles(dataset, name)
        library.other_files = file.paths
    if strict and (absent := library.count_absent()):
        raise UnreadableError(
            f"{absent:,} chunks of {name} were never written, and strict=True forbids their fill value."
        )

    # Otherwise HDF5 converts what it reads, and the stored bytes aren't NumPy's.
    is_as_numpy = dtype.kind in "biufc" and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)
    if file is None or is_huge or not is_as_numpy or meant_dtype(dataset) != dtype:
        return library
    if chunks:
        return RawChunkSource(dataset, name, file, list(filters)) if set(filters) <= _OWN_FILTERS else library
    offset = 0 if dataset.external else dataset.id.get_offset() if dataset.id.get_storage_size() else None
    if offset is None:
        return library
    flat = flat_source(file, name, offset, dataset.shape, dtype)
    flat.inner = library
    return flat


def _require_filters(dataset: h5py.Dataset, name: str, filters: dict[int, str]) -> None:
    if any(code > 255 and code != h5py.h5z.FILTER_LZF for code in filters):  # not HDF5's own
        with contextlib.suppress(ImportError):
            filter_plug_ins()
    for code, label in filters.items():
        if not h5py.h5z.filter_avail(code):
            raise UnreadableError(
                f"{name} needs the HDF5 filter {label!r} ({code}). Install hdf5plugin, which has the usual ones, or "
                "point HDF5_PLUGIN_PATH at it."
            )


class RawChunkSource(LibrarySource):
    """HDF5 only fetches a chunk's bytes. They are decoded here, outside h5py's global lock, by a faster inflate."""

    file: File

    def __init__(self, dataset: h5py.Dataset, name: str, file: File, filters: list[int]) -> None:
        super().__init__(dataset, name, dataset.chunks, file)
        self._filters = filters
        self._chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        # Under that lock, requests to a server would go one at a time. Versions of HDF5 differ on user blocks.
        self._fetches = file.is_remote and not dataset.file.userblock_size and hasattr(dataset.id, "chunk_iter")
        self._places: dict[tuple[int, ...], tuple[int, int, int]] | None = None

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        try:
            chunk = self._decode(*self._stored(tuple(i * n for i, n in zip(index, self.chunks))))
        except UnreadableError:
            raise
        except Exception:  # never written, or damaged: HDF5 knows which, and what to give
            return super().read_chunk(index, out)
        self.file.require_unchanged()
        return chunk

    def _stored(self, corner: tuple[int, ...]) -> tuple[int, bytes]:
        if not self._fetches:
            with uncollected(self.file), LIBRARY_LOCK:
                return self.array.id.read_direct_chunk(corner)
        if self._places is None:
            with uncollected(self.file), LIBRARY_LOCK:
                self._places = self._places or self._list_chunks()
        skipped_filters, offset, size = self._places[corner]
        return skipped_filters, self.file.read(offset, size)

    def _list_chunks(self) -> dict[tuple[int, ...], tuple[int, int, int]]:
        found: list[Any] = []
        self.array.id.chunk_iter(found.append)
        return {chunk.chunk_offset: (chunk.filter_mask, chunk.byte_offset, chunk.size) for chunk in found}

    def _decode(self, skipped_filters: int, stored: bytes) -> np.ndarray:
        data = np.frombuffer(stored, np.uint8)
        for position, code in reversed(list(enumerate(self._filters))):
            if skipped_filters >> position & 1:
                continue
            if code == h5py.h5z.FILTER_DEFLATE:
                # With no room to spare the buffer is doubled at the end, in fresh pages that fault.
                data = np.frombuffer(isal_zlib.decompress(data.data, bufsize=self._chunk_bytes + 1), np.uint8)
            else:
                data = _unshuffle(data, self.dtype.itemsize)
        return data.view(self.dtype).reshape(self.chunks)


def _unshuffle(data: np.ndarray, itemsize: int) -> np.ndarray:
    values = np.empty((len(data) // itemsize, itemsize), np.uint8)
    for byte, plane in enumerate(data.reshape(itemsize, -1)):  # several times faster than one transposed copy
        values[:, byte] = plane
    return values.reshape(-1)
