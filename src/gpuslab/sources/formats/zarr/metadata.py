"""What the metadata of a Zarr array says, in format 2 or 3."""

from __future__ import annotations

import base64
from typing import Any, NamedTuple, Sequence

import numpy as np

from gpuslab.errors import WrongTypeError
from gpuslab.sources.formats.zarr import extensions
from gpuslab.sources.formats.zarr.chunks import ChunkDecoder, ShardIndex
from gpuslab.sources.formats.zarr.codecs import TEXT_CODECS
from gpuslab.sources.formats.zarr.pipelines import SHARDING, Named, format_2_decoder, format_3_decoder, lengths

_TIMES = ("numpy.datetime64", "numpy.timedelta64")


class ZarrLayout(NamedTuple):
    shape: tuple[int, ...]
    fill_value: np.ndarray
    key_prefix: tuple[str, ...]
    key_separator: str
    decoder: ChunkDecoder  # it has the chunks' shape and dtype
    shard_indexes: Sequence[ShardIndex] = ()  # that lead to a chunk, outermost first


def layout_of_numbers(metadata: dict[str, Any], is_format_3: bool) -> ZarrLayout:
    """The layout of an array of numbers, bools or records. Raises WrongTypeError for any other."""
    if not is_format_3:
        described = metadata["dtype"]
        dtype = np.dtype(described if isinstance(described, str) else [tuple(field) for field in described])
        if dtype.kind not in "biufcV":
            raise _not_numeric("object (Python objects, which gpuslab never loads)" if dtype.hasobject else dtype)
        return _format_2(metadata, dtype, _fill_value(metadata["fill_value"], dtype))

    if (type_name := extensions.name_of(metadata["data_type"])) in (*extensions.TEXT_TYPES, *_TIMES):
        raise _not_numeric(type_name)
    extensions.require_understood(metadata)
    dtype = np.dtype(extensions.named(metadata["data_type"], extensions.DATA_TYPES, "data type")[0])
    stated = metadata["fill_value"]
    fill_value = _fill_value(stated, dtype)
    if dtype.kind in "biu" and stated is not None and not isinstance(stated, str) and fill_value.item() != stated:
        raise ValueError(f"its fill value {stated!r} is no {dtype}")
    return _format_3(metadata, fill_value)


def layout_of_text(metadata: dict[str, Any], is_format_3: bool) -> ZarrLayout:
    """The layout of an array of text. Its dtype is object where the entries may have any length."""
    if is_format_3:
        extensions.require_understood(metadata)
        name, configuration = extensions.named(metadata["data_type"], extensions.TEXT_TYPES, "data type")
        is_of_bytes = name.endswith("bytes")
        if "length_bytes" not in configuration:
            dtype = np.dtype(object)
        else:
            nbytes = configuration["length_bytes"]
            dtype = np.dtype(f"S{nbytes}" if is_of_bytes else f"U{nbytes // 4}")
    else:
        dtype, first = np.dtype(metadata["dtype"]), next((name for name, _ in _codecs(metadata)), None)
        if first in TEXT_CODECS:
            dtype = np.dtype(object)
        elif dtype.kind not in "SU":
            raise ValueError("it holds no text")
        is_of_bytes = dtype.kind == "S" or first == "vlen-bytes"
    stated = metadata.get("fill_value")
    text = stated if isinstance(stated, str) else ""  # zarr-python 2 puts 0 there unasked
    fill_value = np.array(base64.b64decode(text) if is_of_bytes else text, dtype)
    return _format_3(metadata, fill_value) if is_format_3 else _format_2(metadata, dtype, fill_value)


def _format_2(metadata: dict[str, Any], dtype: np.dtype, fill_value: np.ndarray) -> ZarrLayout:
    if metadata.get("zarr_format", 2) != 2:
        raise ValueError(f"its .zarray is of Zarr format {metadata['zarr_format']!r}")
    shape = lengths(metadata["shape"], least=0)
    chunks = lengths(metadata["chunks"], least=1, rank=len(shape))
    decoder = format_2_decoder(_codecs(metadata), dtype, chunks, metadata["order"])
    separator = _separator(metadata.get("dimension_separator") or ".")
    return ZarrLayout(shape, fill_value, (), separator, decoder)


def _format_3(metadata: dict[str, Any], fill_value: np.ndarray) -> ZarrLayout:
    _, grid = extensions.named(metadata["chunk_grid"], extensions.CHUNK_GRIDS, "chunk grid")
    shape = lengths(metadata["shape"], least=0)
    chunks = lengths(grid["chunk_shape"], least=1, rank=len(shape))
    name, encoding = extensions.named(metadata["chunk_key_encoding"], extensions.KEY_ENCODINGS, "chunk key encoding")
    prefix, separator = {"default": (("c",), "/"), "v2": ((), ".")}[name]
    separator = _separator(encoding.get("separator", separator))
    indexes, decoder = format_3_decoder(_codecs(metadata), chunks, fill_value)
    return ZarrLayout(shape, fill_value.astype(decoder.dtype), prefix, separator, decoder, indexes)


def codec_names(metadata: dict[str, Any]) -> list[str]:
    names = []
    for name, options in _codecs(metadata):
        if name == SHARDING:
            names += [*codec_names(options), "sharded"]
        elif name != "bytes":
            names.append(f"{name} {options.get('cname', '')}".strip())
    return names


def _codecs(metadata: dict[str, Any]) -> list[Named]:
    if metadata.get("zarr_format") != 2 and "codecs" in metadata:
        return extensions.named_codecs(metadata["codecs"])
    return [(codec["id"], codec) for codec in [*(metadata.get("filters") or []), metadata["compressor"]] if codec]


def _not_numeric(dtype: object) -> WrongTypeError:
    return WrongTypeError(f"it has dtype {dtype}, and gpuslab reads numbers and bools. Convert it to a numeric array.")


def _separator(separator: str) -> str:
    if separator not in (".", "/"):
        raise ValueError(f"{separator!r} is not a key separator")
    return separator


def _fill_value(value: Any, dtype: np.dtype) -> np.ndarray:
    if value is None:
        return np.zeros((), dtype)
    if dtype.kind == "V":
        return np.frombuffer(base64.b64decode(value), dtype).reshape(())
    if dtype.kind == "c" and isinstance(value, list):
        parts = [_fill_value(half, np.dtype(f"f{dtype.itemsize // 2}")) for half in value]
        return np.stack(parts).view(dtype.newbyteorder("=")).reshape(()).astype(dtype)
    if isinstance(value, (dict, list)):
        raise ValueError(f"its fill value {value!r} is no {dtype}")
    if isinstance(value, str) and value.startswith("0x"):
        return np.array(int(value, 16), f"u{dtype.itemsize}").view(dtype.newbyteorder("=")).astype(dtype)
    if isinstance(value, str):
        value = int(value) if dtype.kind in "iu" and value.lstrip("-").isdecimal() else float(value)  # "NaN"
    return np.array(value, dtype)
