"""Reading a small Zarr array whole: a coordinate, a mask, or names, which no dataset is made of."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

import numpy as np

from gpuslab.common.sizes import MiB
from gpuslab.sources.formats.zarr.chunks import ABSENT
from gpuslab.sources.formats.zarr.grid import read_object
from gpuslab.sources.protocol import ChunkSource, chunk_region
from gpuslab.sources.storage.stores import Store, joined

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
        (length,), sharding = metadata["shape"], None
        if "codecs" in metadata:
            (size,) = metadata["chunk_grid"]["configuration"]["chunk_shape"]
            encoding = metadata["chunk_key_encoding"]
            prefix = "c" + encoding.get("configuration", {}).get("separator", "/") if encoding["name"] != "v2" else ""
            codecs = metadata["codecs"]
            if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
                sharding = codecs[0]["configuration"]
                codecs = sharding["codecs"]
            names = [codec["name"] for codec in codecs if codec["name"] != "bytes"]
            dtype = "O" if "vlen-utf8" in names else f"<U{metadata['data_type']['configuration']['length_bytes'] // 4}"
        else:
            (size,), prefix, dtype = metadata["chunks"], "", metadata["dtype"]
            names = [codec["id"] for codec in [*(metadata.get("filters") or []), metadata["compressor"]] if codec]
        if _SAFE_CODECS.issuperset(names):
            keys = (joined(key, f"{prefix}{number}") for number in range(-(-length // size)))
            chunks = [read_object(store, each, _MOST_CHUNK_BYTES) for each in keys]
            if sharding:
                n_chunks, size = size // sharding["chunk_shape"][0], sharding["chunk_shape"][0]
                chunks = [chunk for shard in chunks for chunk in _chunks_in(shard, n_chunks, sharding)]
            texts = [text for chunk in chunks for text in (_texts_in(chunk, names, dtype) if chunk else [""] * size)]
            return np.array(texts[:length], object)
    return None


def _chunks_in(shard: bytes | None, count: int, sharding: dict[str, Any]) -> list[bytes | None]:
    if shard is None:
        return [None] * count
    nbytes = 16 * count + 4 * any(codec["name"] == "crc32c" for codec in sharding["index_codecs"])
    index = shard[:nbytes] if sharding.get("index_location") == "start" else shard[-nbytes:]
    spans = np.frombuffer(index, "<u8", 2 * count).reshape(count, 2).tolist()
    return [None if start == ABSENT else shard[start : start + length] for start, length in spans]


def _texts_in(data: Any, codec_names: list[str], dtype: str) -> list[Any]:
    import numcodecs

    for name in reversed(codec_names):
        data = numcodecs.get_codec({"id": name}).decode(data)
    return list(data) if np.dtype(dtype).hasobject else np.frombuffer(data, dtype).tolist()
