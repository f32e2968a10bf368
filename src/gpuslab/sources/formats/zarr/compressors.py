"""Decompressors that stop at a bound, since a few stored bytes can stand for gigabytes.

Each takes the stored bytes, the `Size` that belongs in them, and perhaps an array of that size to decode into.
"""

from __future__ import annotations

import ctypes
import functools
import math
import re
from typing import Any, Callable, NamedTuple, Sequence, Union

import numcodecs
import numpy as np
from isal import isal_zlib
from numcodecs.compat import ensure_contiguous_ndarray

from gpuslab.common.sizes import KiB, MiB
from gpuslab.sources.storage.magic import zstd_frame_bytes

Data = Union[bytes, np.ndarray]  # between two codecs

_PADDING = re.compile(b"\0*")
_ZSTD_TARGET_TOO_SMALL = 70  # ZSTD_error_dstSize_tooSmall


class Size(NamedTuple):
    """How many bytes lie between two codecs. After a compressor that is only an estimate."""

    nbytes: int
    is_exact: bool = True

    @property
    def most(self) -> int:
        return self.nbytes if self.is_exact else 2 * self.nbytes + 4 * MiB

    def require_room(self, nbytes: int) -> None:
        if nbytes > self.most:
            raise self.excess()

    def excess(self) -> ValueError:
        return ValueError(f"a chunk holds more than the {self.most:,} bytes that belong in it, so it is damaged")


def as_bytes(data: Data) -> np.ndarray:
    return np.frombuffer(data, np.uint8) if isinstance(data, bytes) else ensure_contiguous_ndarray(data).view(np.uint8)


def unblosc(data: Data, size: Size, out: np.ndarray | None) -> Data:
    stored = as_bytes(data)
    # Blosc trusts its header, and would read past a truncated chunk.
    if len(stored) < 16 or int.from_bytes(stored.data[12:16], "little") > len(stored):
        raise ValueError("a Blosc chunk is truncated")
    size.require_room(claimed := int.from_bytes(stored.data[4:8], "little"))
    return numcodecs.blosc.decompress(stored, out if claimed == size.nbytes else None)


def unlz4(data: Data, size: Size, out: np.ndarray | None) -> Data:
    size.require_room(claimed := int.from_bytes(as_bytes(data).data[:4], "little"))
    return numcodecs.lz4.decompress(data, out if claimed == size.nbytes else None)


def unzstd(data: Data, size: Size, out: np.ndarray | None) -> Data:
    """Decodes any number of zstd frames, which may be skippable or leave their size out."""
    stored, target = as_bytes(data), np.empty(size.most, np.uint8) if out is None else out
    if zstd_frame_bytes(bytes(stored.data[:18])) == target.nbytes:
        numcodecs.zstd.decompress(stored, target)
        return target
    library = _zstd_library()
    count = library.ZSTD_decompress(target.ctypes.data, target.nbytes, stored.ctypes.data, len(stored))
    if library.ZSTD_isError(count):
        if library.ZSTD_getErrorCode(count) == _ZSTD_TARGET_TOO_SMALL:
            raise size.excess()
        raise ValueError(f"a zstd chunk is damaged ({library.ZSTD_getErrorName(count).decode()})")
    return target if count == target.nbytes else as_bytes(target)[:count]


@functools.lru_cache(maxsize=None)
def _zstd_library() -> ctypes.CDLL:
    """The libzstd in numcodecs, whose own wrapper refuses such frames (to 0.15) or decodes them without a bound."""
    library = ctypes.CDLL(numcodecs.zstd.__file__)
    library.ZSTD_decompress.argtypes = [ctypes.c_void_p, ctypes.c_size_t] * 2
    for function in (library.ZSTD_isError, library.ZSTD_getErrorCode, library.ZSTD_getErrorName):
        function.argtypes = [ctypes.c_size_t]
    library.ZSTD_decompress.restype, library.ZSTD_getErrorName.restype = ctypes.c_size_t, ctypes.c_char_p
    return library


def unzlib(data: Data, size: Size, out: np.ndarray | None) -> bytes:
    """Decodes one zlib stream. What follows it is left, as zlib leaves it."""
    stream = isal_zlib.decompressobj()
    decoded = stream.decompress(data, size.most + 1)
    size.require_room(len(decoded))
    if not stream.eof:
        raise ValueError("a compressed chunk is truncated")
    return decoded


def unstream(new_stream: Callable[[], Any], data: Data, size: Size, out: np.ndarray | None) -> bytes:
    """Decodes streams of gzip, bzip2 or LZMA that follow each other, perhaps with zeros between them."""
    stored, parts, nbytes = as_bytes(data).data, [], 0
    step = len(stored)
    while stored:
        stream = new_stream()
        while not stream.eof:
            if not (piece := stored[:step]):
                raise ValueError("a compressed chunk is truncated")
            parts.append(stream.decompress(piece, size.most + 1 - nbytes))
            size.require_room(nbytes := nbytes + len(parts[-1]))
            stored = stored[len(piece) - len(stream.unused_data) :]
        stored = stored[_PADDING.match(stored).end() :]  # type: ignore[union-attr]
        step = 16 * KiB  # each stream copies what it leaves unused
    return b"".join(parts)


def unpcodec(dtypes: Sequence[np.dtype], data: Data, size: Size, out: np.ndarray | None) -> np.ndarray:
    """Decodes pcodec, which keeps to a bound only in an array of the stored type. That is one of `dtypes`."""
    from pcodec import standalone  # type: ignore[import-not-found,unused-ignore]

    failures = []
    for dtype in dtypes:
        values = np.empty(size.most // dtype.itemsize, dtype)
        try:
            progress = standalone.simple_decompress_into(bytes(data), values)
        except (RuntimeError, TypeError) as error:
            failures.append(error)
            continue
        if not progress.finished:
            raise size.excess()
        return values[: progress.n_processed]
    raise ValueError(f"a pcodec chunk is damaged, or of a later version of pcodec ({failures[0]})")


def unzfp(data: Data, size: Size, out: np.ndarray | None) -> np.ndarray:
    """Decodes zfp, which never looks where its input ends. So it gets padding, on which no value may depend."""
    import zfpy  # type: ignore[import-not-found,unused-ignore]

    header = zfpy.header(bytes(data).ljust(32, b"\0"))
    lengths, itemsize = [header[axis] for axis in ("nx", "ny", "nz", "nw") if header[axis]], header["type"]().itemsize
    size.require_room(math.prod(lengths) * itemsize)
    least_bits = header["config"]["expert"]["minbits"]
    block_bytes = max(4 ** len(lengths) * (itemsize + 1) + 16, least_bits // 8 + 1)
    longest = math.prod(-(-length // 4) for length in lengths) * block_bytes + 32
    values, again = (zfpy.decompress_numpy(bytes(data).ljust(longest, padding)) for padding in (b"\0", b"\xff"))
    if not np.array_equal(as_bytes(values), as_bytes(again)):
        raise ValueError("a zfp chunk is truncated")
    return values
