"""What HDF5 knows of a dataset's chunks, and h5py doesn't pass on."""

from __future__ import annotations

import ctypes
import math
from typing import Sequence

import h5py

from gpuslab.errors import UnreadableError
from gpuslab.sources.formats.hdf5.streams import LIBRARY_LOCK

_HDF5 = ctypes.PyDLL(h5py.h5p.__file__)  # finds the copy of HDF5 that h5py is linked to
_IMPLICIT, _FIXED_ARRAY, _EXTENSIBLE_ARRAY = 2, 3, 4  # of H5D_chunk_index_t
_DONT_FILTER_PARTIAL_CHUNKS = 2
_SMALL_INDEX_BYTES = 2**17  # an extensible array of this size ends within some ten million chunks


def _ask(function: str, about: h5py.h5d.DatasetID | h5py.h5p.PropDCID) -> int:
    answer = ctypes.c_uint()
    with LIBRARY_LOCK:
        if getattr(_HDF5, function)(ctypes.c_int64(about.id), ctypes.byref(answer)) < 0:
            raise UnreadableError(f"HDF5's {function} failed. The file may be damaged.")
    return answer.value


def filters_edge_chunks(dataset: h5py.Dataset) -> bool:
    """Whether a chunk that reaches past the dataset's end is filtered too. Its filter mask doesn't tell."""
    return not _ask("H5Pget_chunk_opts", dataset.id.get_create_plist()) & _DONT_FILTER_PARTIAL_CHUNKS


def count_chunks(shape: Sequence[int], chunks: Sequence[int]) -> int:
    return math.prod(-(-length // size) for length, size in zip(shape, chunks))


def count_absent_chunks(dataset: h5py.Dataset, most_visited: float) -> int | None:
    """The number of chunks that were never written, or None where HDF5 would visit more places than that.

    In an index that is an array, it visits the empty places too.
    """
    kind, declared = _ask("H5Dget_chunk_index_type", dataset.id), count_chunks(dataset.shape, dataset.chunks)
    if kind == _IMPLICIT:  # all are allocated at once
        return 0
    if kind in (_FIXED_ARRAY, _EXTENSIBLE_ARRAY):
        places = count_chunks([most or length for most, length in zip(dataset.maxshape, dataset.shape)], dataset.chunks)
        if places > most_visited and h5py.h5o.get_info(dataset.id).meta_size.obj.index_size > _SMALL_INDEX_BYTES:
            return None
    return declared - dataset.id.get_num_chunks()
