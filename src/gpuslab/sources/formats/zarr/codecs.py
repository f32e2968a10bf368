"""Zarr's codecs by their names in numcodecs: how each is undone, and what it makes of a chunk's size and dtype.

A codec that another package adds to numcodecs can't be bounded, and is checked only after it has run.
"""

from __future__ import annotations

import bz2
import importlib.util
import lzma
from functools import partial
from typing import Any, Callable, NamedTuple, Optional

import google_crc32c
import numcodecs
import numpy as np
from isal import isal_zlib

from gpuslab.errors import NotInstalledError
from gpuslab.sources.formats.zarr.compressors import (
    Data,
    Size,
    unblosc,
    unlz4,
    unpcodec,
    unstream,
    unzfp,
    unzlib,
    unzstd,
)

# These build Python objects, and the first runs whatever code the file names.
OBJECT_CODECS = {"pickle", "json", "json2", "msgpack", "msgpack2", "vlen-array", "vlen-bytes", "vlen-utf8"}
TEXT_CODECS = ("vlen-bytes", "vlen-utf8")  # those of them that only build texts; both store the same bytes
FILTERS = ("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize")  # from numbers to numbers
SERIALISERS = ("pcodec", "zfpy")  # from numbers to bytes; each needs the package of its name
_CHECKSUMS = ("adler32", "crc32", "fletcher32", "jenkins_lookup3")
_FRAMING_BYTES = 64  # that a compressor adds to a tiny chunk

Decode = Callable[[Data, Size, Optional[np.ndarray]], Data]

_COMPRESSORS: dict[str, Decode] = {
    "blosc": unblosc,
    "bz2": partial(unstream, bz2.BZ2Decompressor),
    "gzip": partial(unstream, partial(isal_zlib.decompressobj, 31)),
    "lz4": unlz4,
    "zlib": unzlib,
    "zstd": unzstd,
}


class Codec(NamedTuple):
    """One codec at its place in a chain."""

    decode: Decode
    size: Size  # of what it was given
    stored_size: Size  # of what it made of that
    dtype: np.dtype | None = None  # a filter's; both are None for bytes
    stored_dtype: np.dtype | None = None

    def undo(self, data: Data, out: np.ndarray | None = None) -> Data:
        """The decoded bytes or values. `out` has their exact size, and is returned if it was filled."""
        decoded = self.decode(data, self.size, out)
        if decoded is not out:
            self.size.require_room(len(decoded) if isinstance(decoded, bytes) else decoded.nbytes)
        return decoded


def codec_for(name: str, configuration: dict[str, Any], size: Size, dtype: np.dtype | None) -> Codec:
    """The codec of this name, for an input of this size and dtype."""
    if name in OBJECT_CODECS:
        raise ValueError(f"its codec {name!r} stores Python objects, which gpuslab never loads")
    compressed, checked = Size(size.nbytes + _FRAMING_BYTES, False), size._replace(nbytes=size.nbytes + 4)
    if name in _COMPRESSORS:
        return Codec(_COMPRESSORS[name], size, compressed)
    if name == "lzma":
        options = {"format": configuration.get("format", lzma.FORMAT_XZ)}
        options["filters"] = configuration.get("filters") if options["format"] == lzma.FORMAT_RAW else None
        return Codec(partial(unstream, partial(lzma.LZMADecompressor, **options)), size, compressed)
    if name == "crc32c":
        return Codec(partial(_check_crc32c, configuration.get("location") == "start"), size, checked)
    if name in SERIALISERS:
        return _serialiser(name, size, dtype)
    if name == "bitround":  # it only zeroes bits
        return Codec(lambda data, size, out: data, size, size, dtype, dtype)
    codec = numcodecs.get_codec({**configuration, "id": name})

    def decode(data: Data, size: Size, out: np.ndarray | None) -> Data:
        decoded = codec.decode(data)
        return decoded if isinstance(decoded, bytes) else numcodecs.compat.ensure_ndarray(decoded)

    if name == "packbits":
        return Codec(decode, size, size._replace(nbytes=1 + -(-size.nbytes // 8)), np.dtype(bool), np.dtype(np.uint8))
    if name in FILTERS:
        given, stored = (codec.decode_dtype, codec.encode_dtype) if name == "astype" else (codec.dtype, codec.astype)
        if given.kind not in "biufc" or stored.kind not in "biufc":
            raise ValueError(f"its codec {name!r} turns {given} into {stored}, and both must be numeric")
        nbytes = -(-size.nbytes // given.itemsize) * stored.itemsize
        return Codec(decode, size, size._replace(nbytes=nbytes), given, stored)
    if name == "shuffle" or name in _CHECKSUMS:
        return Codec(decode, size, size if name == "shuffle" else checked)
    return Codec(decode, size, _wider(size))


def _wider(size: Size) -> Size:
    """The bound on the output of a codec that may store more than it is given."""
    return Size(8 * size.nbytes if size.is_exact else size.nbytes, False)


def _serialiser(name: str, size: Size, dtype: np.dtype | None) -> Codec:
    if not importlib.util.find_spec(name):
        raise NotInstalledError(f"its codec needs the package {name}. Run pip install {name}.")
    if name == "zfpy":
        return Codec(unzfp, size, _wider(size))
    # bitround hands floats on as integers.
    names = [f"{kind}{n}" for kind in "uif" for n in (1, 2, 4, 8) if (kind, n) != ("f", 1)]
    names = names if dtype is None else [dtype.name, f"i{min(dtype.itemsize, 8)}"]
    return Codec(partial(unpcodec, list(map(np.dtype, names))), size, Size(size.nbytes + _FRAMING_BYTES, False))


def _check_crc32c(is_at_start: bool, data: Data, size: Size, out: np.ndarray | None) -> bytes:
    stored = bytes(data)
    checksum, checked = (stored[:4], stored[4:]) if is_at_start else (stored[-4:], stored[:-4])
    if google_crc32c.value(checked).to_bytes(4, "little") != checksum:
        raise ValueError("a CRC-32C checksum doesn't match")
    return checked
