"""Reading a small Zarr array whole: a coordinate, a mask, or names, which no dataset is made of."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

import numpy as np

from gpuslab.common.sizes import MiB
from gpuslab.sources.protocol import ChunkSource, chunk_region
from gpuslab.sources.zarr_grid import read_object
from gpuslab.sources.zarr_stores import Store, joined

_MOST_CHUNK_BYTES = 256 * MiB
_SAFE_CODECS = {"blosc", "bz2", "crc32c", "gzip", "lz4", "lzma", "vlen-bytes", "vlen-utf8", "zlib", "zstd"}


def numbers_of(source: ChunkSource) -> np.ndarray:
    values = np.empty(source.shape, source.dtype)
    for index in itertools.product(*(range(-(-length // size)) for length, size in zip(source.shape, source.chunks))):
        region = chunk_region(source, index)
        values[region] = source.read_chunk(index, None)[tuple(slice(part.stop - part.start) for part in region)]
    return values


def texts_of(store: Store, key: str, metadata: dict[str, Any]) -> np.ndarray | None:
    """A vector of strings. None if it is stored in a way that isn't known here."""
    with contextlib.suppress(LookupError, RuntimeError, TypeError, ValueError):
        (length,) = metadata["shape"]
        if "codecs" in metadata:
            (size,) = metadata["chunk_grid"]["configuration"]["chunk_shape"]
            encoding = metadata["chunk_key_encoding"]
            prefix = "c" + encoding.get("configuration", {}).get("separator", "/") if encoding["name"] != "v2" else ""
            names = [codec["name"] for codec in metadata["codecs"] if codec["name"] != "bytes"]
            dtype = "O" if "vlen-utf8" in names else f"<U{metadata['data_type']['configuration']['length_bytes'] // 4}"
        else:
            (size,), prefix, dtype = metadata["chunks"], "", metadata["dtype"]
            names = [codec["id"] for codec in [*(metadata.get("filters") or []), metadata["compressor"]] if codec]
        if _SAFE_CODECS.issuperset(names):
            chunks = [_texts_in(store, joined(key, f"{prefix}{k}"), names, dtype) for k in range(-(-length // size))]
            return np.array([text for chunk in chunks for text in chunk or [""] * size][:length], object)
    return None


def _texts_in(store: Store, key: str, codec_names: list[str], dtype: str) -> list[Any] | None:
    import numcodecs

    if (data := read_object(store, key, _MOST_CHUNK_BYTES)) is None:
        return None
    for name in reversed(codec_names):
        data = numcodecs.get_codec({"id": name}).decode(data)
    return list(data) if np.dtype(dtype).hasobject else np.frombuffer(data, dtype).tolist()
