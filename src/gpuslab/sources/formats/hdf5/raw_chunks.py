"""A chunked dataset whose stored bytes gpuslab sees before HDF5 does."""

from __future__ import annotations

import contextlib
import math
from typing import Callable, ContextManager, NamedTuple, TypeVar

import h5py
import numpy as np

from gpuslab.errors import UnreadableError
from gpuslab.sources.formats.hdf5.chunk_index import filters_edge_chunks
from gpuslab.sources.formats.hdf5.filters import Filter, filters_of, most_stored, unfiltered
from gpuslab.sources.formats.hdf5.library import LibrarySource, is_stored_as_numpy
from gpuslab.sources.formats.hdf5.streams import LIBRARY_LOCK, already_fetched, locate_chunk, uncollected
from gpuslab.sources.storage.files import File

Result = TypeVar("Result")


class _StoredChunk(NamedTuple):
    skipped_filters: int  # a bit for each
    data: bytes
    for_hdf5: ContextManager[None] = contextlib.nullcontext()  # in which HDF5 needn't fetch it again


class RawChunkSource(LibrarySource):
    """A chunk source that undoes the usual filters outside h5py's lock, and checks sizes before HDF5 undoes others."""

    chunks: tuple[int, ...]

    def __init__(self, dataset: h5py.Dataset, name: str, file: File | None) -> None:
        super().__init__(dataset, name, dataset.chunks, file)
        self._filters, self._filters_edges = filters_of(dataset), filters_edge_chunks(dataset)
        self._chunk_bytes = math.prod(dataset.chunks) * dataset.id.get_type().get_size()
        self._stored_dtype = dataset.dtype.base if is_stored_as_numpy(dataset) else None

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        corner = tuple(i * n for i, n in zip(index[: self._rank], self.chunks))
        try:
            found = self._stored(corner)
            data = None if found is None else unfiltered(found.data, self._applied(corner, found), self._chunk_bytes)
            if data is not None and self._stored_dtype is not None:
                return self._as_meant(data.view(self._stored_dtype).reshape(self.chunks))
            with found.for_hdf5 if found else contextlib.nullcontext():
                return super().read_chunk(index, out)
        finally:
            self.require_unchanged()

    def _values(self, region: tuple[slice, ...]) -> np.ndarray:
        return self._unchecked_values(region)  # a remote file's check is a request, which the lock mustn't wait for

    def _applied(self, corner: tuple[int, ...], chunk: _StoredChunk) -> list[Filter]:
        if not self._filters_edges and any(at + size > n for at, size, n in zip(corner, self.chunks, self.shape)):
            return []
        return [each for position, each in enumerate(self._filters) if not chunk.skipped_filters >> position & 1]

    def _stored(self, corner: tuple[int, ...]) -> _StoredChunk | None:
        """A chunk's stored bytes. None if it is absent, or the index damaged: HDF5 knows which, and what to give."""
        file = self.file
        if file and file.is_remote:
            place = _unless_absent(lambda: locate_chunk(file, self.array, corner, most_stored(self._chunk_bytes)))
            if place:
                skipped_filters, offset, size = place
                stored = file.read(offset, size)
                return _StoredChunk(skipped_filters, stored, already_fetched(file, offset, stored))
        with uncollected(file), LIBRARY_LOCK:  # a remote chunk gets here if it is absent, or too large to be right
            if self.borrowed and self.array.shape != self.shape[: self._rank]:
                return None
            found = _unless_absent(lambda: self.array.id.read_direct_chunk(corner))
        return _StoredChunk(*found) if found and found[1] else None


def _unless_absent(read: Callable[[], Result]) -> Result | None:
    """The read's result, or None for an absent chunk, for which h5py raises errors of many kinds, even MemoryError."""
    try:
        return read()
    except UnreadableError:
        raise
    except Exception:
        return None
