"""Writing Zarr format 2, which every release of zarr-python reads."""

from __future__ import annotations

import collections
import json
import re
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
from isal import isal_zlib

from gpuslab.common.atomic import begin_sync
from gpuslab.tools.writing.sink import OutputLayout, Sink
from gpuslab.tools.writing.texts import encoded

_ODD_BYTE = re.compile("[\udc80-\udcff]")


def _plain(value: object) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.names and value.dtype.char not in "gG":
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")


def _fill(value: object) -> Any:
    if isinstance(value, complex):
        return [_fill(value.real), _fill(value.imag)]
    return json.dumps(value) if isinstance(value, float) and not np.isfinite(value) else value


def _write_metadata(
    folder: Path,
    shape: list[int],
    chunks: list[int],
    dtype: np.dtype,
    codec: Any = None,
    fill_value: Any = None,
    filters: Any = None,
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


class ZarrFolder:
    def __init__(self, path: Path) -> None:
        self._root = path
        self._attributes: dict[str, dict[str, Any]] = collections.defaultdict(dict)

    def add(self, key: str, layout: OutputLayout) -> Sink:
        folder, compression = self._new_folder(key), layout.compression
        codec = (
            numcodecs.Zlib(1)
            if compression == "gzip"
            else None
            if compression == "none"
            else numcodecs.Blosc(compression, 5 if compression == "lz4" else 3)
        )

        filters = [{"id": "vlen-utf8"}] if layout.dtype.hasobject else []

        def write(row: int, block: np.ndarray) -> None:
            if layout.dtype.hasobject:
                if _ODD_BYTE.search("".join(block)):
                    filters[0]["id"] = "vlen-bytes"  # zarr-python would fail on it as UTF-8
                texts = np.array([*map(encoded, block), *[b""] * (layout.chunk_rows - len(block))], object)
                block = np.frombuffer(numcodecs.VLenBytes().encode(texts), np.uint8)
            else:
                block = layout.padded(block)
            stored = (
                isal_zlib.compress(block.data, 2)
                if compression == "gzip"
                else codec.encode(block)
                if codec
                else block.data
            )
            with open(folder / f"{row // layout.chunk_rows}{'.0' * len(layout.row_shape)}", "wb") as file:
                begin_sync(file.fileno(), 0, file.write(stored))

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

    def set_attribute(self, key: str, name: str, value: Any) -> None:
        self._attributes[key][name] = json.loads(json.dumps(value, default=_plain))

    def close(self) -> None:
        for key, attributes in self._attributes.items():
            (self._root / key / ".zattrs").write_text(json.dumps(attributes, indent=2))
