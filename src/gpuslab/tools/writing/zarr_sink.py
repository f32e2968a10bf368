"""Writing Zarr format 2, which every release of zarr-python reads."""

from __future__ import annotations

import collections
import json
import re
from pathlib import Path

import numcodecs
import numpy as np
from isal import isal_zlib

from gpuslab.common.atomic import begin_sync
from gpuslab.tools.writing.sink import Container, OutputLayout, Sink, encoded

_ODD_BYTE = re.compile("[\udc80-\udcff]")


def _plain(value: object) -> object:
    """An attribute in the types of JSON."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.names and value.dtype.char not in "gG":
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")


def _fill(value: object) -> object:
    """A fill value as Zarr's metadata spells it."""
    if isinstance(value, complex):
        return [_fill(value.real), _fill(value.imag)]
    return json.dumps(value) if isinstance(value, float) and not np.isfinite(value) else value


def _codec(compression: str) -> numcodecs.abc.Codec | None:
    if compression == "none":
        return None
    if compression == "gzip":
        return numcodecs.Zlib(1)
    return numcodecs.Blosc(compression, 5 if compression == "lz4" else 3)


def _compressed(block: np.ndarray, codec: numcodecs.abc.Codec | None) -> bytes | memoryview:
    if isinstance(codec, numcodecs.Zlib):
        return isal_zlib.compress(block.data, 2)  # the same format, faster
    return codec.encode(block) if codec else block.data


def _write_metadata(
    folder: Path,
    shape: list[int],
    chunks: list[int],
    dtype: np.dtype,
    codec: numcodecs.abc.Codec | None = None,
    fill_value: object = None,
    filters: list[dict[str, str]] | None = None,
) -> None:
    metadata = {
        "zarr_format": 2,
        "shape": shape,
        "chunks": chunks,
        "dtype": dtype.str,
        "order": "C",
        "compressor": codec and codec.get_config(),
        "filters": filters,
        "fill_value": _fill(np.asarray(fill_value).item()),
    }
    (folder / ".zarray").write_text(json.dumps(metadata, indent=2))


class ZarrFolder(Container):
    def __init__(self, path: Path) -> None:
        self._root = path
        self._attributes: dict[str, dict[str, object]] = collections.defaultdict(dict)

    def add(self, key: str, layout: OutputLayout) -> Sink:
        folder, codec = self._new_folder(key), _codec(layout.compression)
        filters = [{"id": "vlen-utf8"}] if layout.dtype.hasobject else []

        def write(row: int, block: np.ndarray) -> None:
            if layout.dtype.hasobject:
                if _ODD_BYTE.search("".join(block)):
                    filters[0]["id"] = "vlen-bytes"  # zarr-python would fail on it as UTF-8
                texts = np.array([*map(encoded, block), *[b""] * (layout.chunk_rows - len(block))], object)
                block = np.frombuffer(numcodecs.VLenBytes().encode(texts), np.uint8)
            else:
                block = layout.padded(block)
            with open(folder / f"{row // layout.chunk_rows}{'.0' * len(layout.row_shape)}", "wb") as file:
                begin_sync(file.fileno(), 0, file.write(_compressed(block, codec)))

        def finish(n_rows: int) -> None:
            chunks = [layout.chunk_rows, *(max(1, length) for length in layout.row_shape)]
            _write_metadata(
                folder, [n_rows, *layout.row_shape], chunks, layout.dtype, codec, layout.fill_value, filters or None
            )

        return Sink(write, finish)

    def add_scalar(self, key: str, value: np.ndarray) -> None:
        folder = self._new_folder(key)
        (folder / "0").write_bytes(value.tobytes())
        _write_metadata(folder, [], [], value.dtype)

    def _new_folder(self, key: str) -> Path:
        (self._root / key).mkdir(parents=True)
        for group in Path(key).parents:
            (self._root / group / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
        return self._root / key

    def set_attribute(self, key: str, name: str, value: object) -> None:
        self._attributes[key][name] = json.loads(json.dumps(value, default=_plain))

    def close(self) -> None:
        for key, attributes in self._attributes.items():
            (self._root / key / ".zattrs").write_text(json.dumps(attributes, indent=2))
