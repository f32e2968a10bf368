"""Undoing a chunk's filters. HDF5 lets a chunk grow without limit, and hands out stray memory where one is short.

gzip, bzip2, shuffle and Fletcher-32 are undone here, outside h5py's global lock. With LZF, szip, rarer plug-ins and
virtual datasets, only HDF5 checks a chunk's decoded size.
"""

from __future__ import annotations

import bz2
import contextlib
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py.h5z import FILTER_DEFLATE, FILTER_FLETCHER32, FILTER_LZF, FILTER_SHUFFLE
from isal import igzip_lib
from numcodecs import Fletcher32

from gpuslab.errors import UnreadableError
from gpuslab.sources.formats.hdf5.handles import filter_plug_ins
from gpuslab.sources.storage.magic import zstd_frame_bytes

_BZIP2, _BLOSC, _LZ4, _BITSHUFFLE, _ZSTD = 307, 32001, 32004, 32008, 32015
_DECOMPRESSORS: dict[int, Any] = {
    FILTER_DEFLATE: lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB),
    _BZIP2: bz2.BZ2Decompressor,
}
_ADDED_BYTES = {FILTER_SHUFFLE: 0, FILTER_FLETCHER32: 4}  # by the filters that add a known number


class Filter(NamedTuple):
    code: int
    parameters: tuple[int, ...]
    label: str


def filters_of(dataset: h5py.Dataset) -> list[Filter]:
    """A dataset's filters, in the order in which they were applied."""
    layout = dataset.id.get_create_plist()
    names = {FILTER_DEFLATE: "gzip"}
    return [
        Filter(code, parameters, names.get(code) or name.decode(errors="replace").split(";")[0] or str(code))
        for code, _, parameters, name in map(layout.get_filter, range(layout.get_nfilters()))
    ]


def require_filters(filters: list[Filter], name: str) -> None:
    if any(each.code > 255 and each.code != FILTER_LZF for each in filters):  # not HDF5's own
        with contextlib.suppress(ImportError):
            filter_plug_ins()
    for code, _, label in filters:
        if not h5py.h5z.filter_avail(code):
            raise UnreadableError(
                f"{name} needs the HDF5 filter {label!r} ({code}). Install hdf5plugin, which has the usual ones, or "
                "point HDF5_PLUGIN_PATH at it."
            )


def most_stored(nbytes: int) -> int:
    """A bound on the bytes that any filter makes of a chunk of this size."""
    return 2 * nbytes + 2**16


def _wrong_size(nbytes: int, found: str = "more") -> OSError:
    return OSError(f"a chunk is damaged: it holds {found} bytes where {nbytes:,} belong")


def unfiltered(stored: bytes, filters: list[Filter], nbytes: int) -> np.ndarray | None:
    """A chunk's `nbytes`, or None where HDF5 must decode it. Raises where the chunk shows another size."""
    data, is_sound = np.frombuffer(stored, np.uint8), True
    if len(data) > most_stored(nbytes):
        raise _wrong_size(nbytes)
    for position in reversed(range(len(filters))):
        code, parameters, _ = filters[position]
        earlier = [_ADDED_BYTES.get(each.code, -1) for each in filters[:position]]
        size = None if -1 in earlier else nbytes + sum(earlier)  # of what this filter was given
        most = size or most_stored(nbytes)
        if code in _DECOMPRESSORS:
            decompressor = _DECOMPRESSORS[code]()
            data = np.frombuffer(decompressor.decompress(data.data, most + 1), np.uint8)
            if len(data) > most:
                raise _wrong_size(nbytes)
            if not decompressor.eof:
                raise OSError("a chunk is damaged: its compressed bytes end too soon")
        elif code == FILTER_SHUFFLE:
            data = _unshuffled(data, parameters[0])
        elif code == FILTER_FLETCHER32:
            is_sound &= _has_its_checksum(data)  # if not, HDF5 judges: it also knows the sums of its early releases
            data = data[:-4]
        else:
            claimed = _claimed_bytes(filters[position], data[:18].tobytes().ljust(18, b"\0"))
            if claimed is not None and (claimed > most or size not in (None, claimed)):
                raise _wrong_size(nbytes, f"{claimed:,}")
            return None
    if len(data) != nbytes:
        raise _wrong_size(nbytes, f"{len(data):,}")
    return data if is_sound else None


def _has_its_checksum(data: np.ndarray) -> bool:
    if len(data) <= 4:
        return False
    try:
        Fletcher32().decode(data)
    except RuntimeError:
        return False
    return True


def _claimed_bytes(plug_in: Filter, head: bytes) -> int | None:
    """What a plug-in would allocate, on the word of the chunk's header."""
    code, parameters, _ = plug_in
    if code == _BLOSC:
        return int.from_bytes(head[4:8], "little")
    if code == _LZ4 or (code == _BITSHUFFLE and any(parameters[4:5])):  # which is its compressor
        return int.from_bytes(head[:8], "big")
    return zstd_frame_bytes(head) if code == _ZSTD else None


def _unshuffled(data: np.ndarray, itemsize: int) -> np.ndarray:
    result, whole = np.empty_like(data), len(data) - len(data) % itemsize
    values = result[:whole].reshape(-1, itemsize)
    for byte, plane in enumerate(data[:whole].reshape(itemsize, len(values))):  # faster than one transposed copy
        values[:, byte] = plane
    result[whole:] = data[whole:]
    return result
