"""A Zarr vector of text, in format 2 or 3."""

from __future__ import annotations

import base64
import contextlib
from typing import Any

import numpy as np

from gpuslab.common.sizes import MiB
from gpuslab.sources.formats.zarr.chunks import ABSENT
from gpuslab.sources.formats.zarr.grid import read_object
from gpuslab.sources.storage.stores import Store, joined

_MOST_CHUNK_BYTES = 256 * MiB
_OF_ANY_LENGTH = {"vlen-bytes", "vlen-utf8"}  # which store the same bytes
_SAFE_CODECS = {"blosc", "bz2", "crc32c", "gzip", "lz4", "lzma", "zlib", "zstd", *_OF_ANY_LENGTH}
_ERRORS = (LookupError, RuntimeError, TypeError, ValueError)


class ZarrTexts:
    """Its entries, which are str or bytes. A block is a chunk or a shard."""

    def __init__(self, store: Store, key: str, metadata_key: str, metadata: dict[str, Any]) -> None:
        self.name, self.key = f"{store.name}:/{key}" if key else store.name, key
        self._store, self._metadata_key, self._version = store, metadata_key, store.version(metadata_key)
        (self.length,), self._sharding, self._prefix = metadata["shape"], None, ""
        if "codecs" in metadata:
            (self.block_rows,) = metadata["chunk_grid"]["configuration"]["chunk_shape"]
            if (encoding := metadata["chunk_key_encoding"])["name"] != "v2":
                self._prefix = "c" + encoding.get("configuration", {}).get("separator", "/")
            codecs = metadata["codecs"]
            if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
                self._sharding = codecs[0]["configuration"]
                codecs = self._sharding["codecs"]
            self._codecs = [codec["name"] for codec in codecs if codec["name"] != "bytes"]
            self._dtype = np.dtype(object) if _OF_ANY_LENGTH & {*self._codecs} else _fixed(metadata, codecs[0])
        else:
            (self.block_rows,), self._dtype = metadata["chunks"], np.dtype(metadata["dtype"])
            self._codecs = [
                codec["id"] for codec in [*(metadata.get("filters") or []), metadata["compressor"]] if codec
            ]
        is_text = self._dtype.kind in "SU" or _OF_ANY_LENGTH & {*self._codecs}
        if not (is_text and _SAFE_CODECS.issuperset(self._codecs) and self.block_rows > 0 <= self.length):
            raise ValueError("no text, or stored in a way that isn't known here")
        fill = metadata.get("fill_value")
        fill = fill if isinstance(fill, str) else ""
        self._fill = base64.b64decode(fill) if self._dtype.kind == "S" or "vlen-bytes" in self._codecs else fill

    def read(self, start: int, stop: int) -> list[Any]:
        """The entries from one row to another, within one block."""
        number, size = start // self.block_rows, self.block_rows
        chunks = [read_object(self._store, joined(self.key, f"{self._prefix}{number}"), _MOST_CHUNK_BYTES)]
        if self._store.version(self._metadata_key) != self._version:
            raise OSError("the array was replaced or resized after it was opened; open it again")
        if self._sharding:
            size = self._sharding["chunk_shape"][0]
            chunks = _chunks_in(chunks[0], self.block_rows // size, self._sharding)
        texts = [text for chunk in chunks for text in ([self._fill] * size if chunk is None else self._decoded(chunk))]
        if len(texts) != self.block_rows:
            raise ValueError(f"chunk {number} has {len(texts):,} entries, and should have {self.block_rows:,}")
        return texts[start - number * self.block_rows : stop - number * self.block_rows]

    def _decoded(self, data: Any) -> list[Any]:
        import numcodecs

        for name in reversed(self._codecs):
            data = numcodecs.get_codec({"id": "vlen-bytes" if name in _OF_ANY_LENGTH else name}).decode(data)
        return list(data) if self._dtype.hasobject else np.frombuffer(data, self._dtype).tolist()

    def whole(self) -> np.ndarray | None:
        """All entries as str. None if they are damaged."""
        with contextlib.suppress(*_ERRORS):
            starts = range(0, self.length, self.block_rows)
            texts = [text for at in starts for text in self.read(at, min(at + self.block_rows, self.length))]
            return np.array([x.decode(errors="replace") if isinstance(x, bytes) else x for x in texts], object)
        return None


def texts_at(store: Store, key: str, metadata_key: str, metadata: dict[str, Any]) -> ZarrTexts | None:
    """None if the array is no vector of text, or is stored in a way that isn't known here."""
    with contextlib.suppress(*_ERRORS):
        return ZarrTexts(store, key, metadata_key, metadata)
    return None


def _fixed(metadata: dict[str, Any], codec: dict[str, Any]) -> np.dtype:
    kind, order = metadata["data_type"], ">" if codec.get("configuration", {}).get("endian") == "big" else "<"
    nbytes = kind["configuration"]["length_bytes"]
    return np.dtype(
        {"fixed_length_utf32": f"{order}U{nbytes // 4}", "null_terminated_bytes": f"S{nbytes}"}[kind["name"]]
    )


def _chunks_in(shard: bytes | None, count: int, sharding: dict[str, Any]) -> list[bytes | None]:
    if shard is None:
        return [None] * count
    nbytes = 16 * count + 4 * any(codec["name"] == "crc32c" for codec in sharding["index_codecs"])
    index = shard[:nbytes] if sharding.get("index_location") == "start" else shard[-nbytes:]
    spans = np.frombuffer(index, "<u8", 2 * count).reshape(count, 2).tolist()
    return [None if start == ABSENT else shard[start : start + length] for start, length in spans]
