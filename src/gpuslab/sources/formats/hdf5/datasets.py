"""Choosing the fastest safe way to read a dataset."""

from __future__ import annotations

import math

import h5py

from gpuslab.common.sizes import MiB
from gpuslab.errors import UnreadableError, WrongTypeError
from gpuslab.sources.formats.flat import flat_source
from gpuslab.sources.formats.hdf5.conventions import meant_dtype
from gpuslab.sources.formats.hdf5.filters import filters_of, require_filters
from gpuslab.sources.formats.hdf5.library import LibrarySource, is_stored_as_numpy
from gpuslab.sources.formats.hdf5.linked import ExternalFiles, VirtualSource
from gpuslab.sources.formats.hdf5.raw_chunks import RawChunkSource
from gpuslab.sources.protocol import Source
from gpuslab.sources.storage.files import File

_LARGEST_PLAIN_CHUNK = 4 * MiB  # above this, HDF5 reads the wanted rows of an unfiltered chunk faster than all of it


def source_for(dataset: h5py.Dataset, name: str, file: File | None, strict: bool) -> Source:
    """The source of a dataset. `file` is the dataset's own, if nothing in this process can write to it."""
    if not dataset.shape:
        raise WrongTypeError(f"{name} is a single value, or none, and not an array of rows.")
    try:
        dtype = dataset.dtype
    except (TypeError, ValueError) as error:
        raise WrongTypeError(f"{name} has a type that NumPy lacks ({error}). Save it as float64.") from error
    filters = filters_of(dataset)
    require_filters(filters, name)
    if (dataset.is_virtual or dataset.external) and file and file.is_remote:
        raise UnreadableError(f"{name} keeps its values in other files. Download them all.")
    if dataset.is_virtual:
        return VirtualSource(dataset, name, file, strict, source_for)

    chunks = dataset.chunks
    is_huge = chunks and not filters and math.prod(chunks) * dtype.itemsize > _LARGEST_PLAIN_CHUNK
    # The size of a chunk of pointers isn't known, and a writable file's plain chunks have nothing to gain.
    is_raw = chunks and not is_huge and not dtype.hasobject and (filters or file)
    library: LibrarySource
    if is_raw:
        library = RawChunkSource(dataset, name, file)
    else:
        library = LibrarySource(dataset, name, None if is_huge else chunks, file)
    if dataset.external:
        file = ExternalFiles(dataset, name, file)
        library.other_files, library.watched = file.paths, [file]
    if strict and (absent := library.count_absent(math.inf)):
        raise UnreadableError(
            f"{absent:,} chunks of {name} were never written, and strict=True forbids their fill value."
        )

    is_as_numpy = dtype.kind in "biufc" and is_stored_as_numpy(dataset) and meant_dtype(dataset) == dtype
    if file is None or chunks or not is_as_numpy:
        return library
    offset = 0 if dataset.external else dataset.id.get_offset() if dataset.id.get_storage_size() else None
    if offset is None:
        return library
    flat = flat_source(file, name, offset, dataset.shape, dtype)
    flat.inner = library
    return flat
