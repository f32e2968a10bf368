"""Writing HDF5. gzip runs outside h5py's global lock, with a faster deflate."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from isal import isal_zlib

from gpuslab.common.atomic import begin_sync
from gpuslab.errors import NotInstalledError
from gpuslab.sources.formats.hdf5.handles import filter_plug_ins
from gpuslab.sources.formats.hdf5.streams import LIBRARY_LOCK
from gpuslab.tools.writing.sink import Container, OutputLayout, Sink, encoded


class _ErrorDeferringFile(io.FileIO):
    """Keeps a failed write from HDF5, which can't close a file after one, and may crash at exit.

    It ignores a forked child, which flushes its stale metadata when it ends, and shares the position in the file.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self.error: OSError | None = None
        self._owner = os.getpid()

    def seek(self, offset: int, whence: int = 0) -> int:
        return super().seek(offset, whence) if self._owner == os.getpid() else offset

    def write(self, data: Any) -> int:
        left = memoryview(data).cast("B")
        try:
            while len(left) and self._owner == os.getpid():
                left = left[(count := super().write(left)) :]
                begin_sync(self.fileno(), self.tell() - count, count)
        except OSError as error:
            self.error = error.with_traceback(None)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size) if self._owner == os.getpid() else 0
        except OSError as error:
            self.error = error.with_traceback(None)
            return 0

    def check(self) -> None:
        if self.error:
            raise self.error


def _filters(compression: str) -> dict[str, Any]:
    if compression not in ("lz4", "zstd"):
        return {} if compression == "none" else {"compression": compression, "shuffle": True}
    try:
        return dict(filter_plug_ins().Blosc(compression, 3))
    except ImportError as error:
        raise NotInstalledError(f"HDF5 with {compression} needs hdf5plugin. Install it, or use gzip.") from error


class Hdf5File(Container):
    def __init__(self, path: Path) -> None:
        self._stream = _ErrorDeferringFile(path)
        self._file = h5py.File(self._stream, "w", rdcc_nbytes=0)

    def add(self, key: str, layout: OutputLayout) -> Sink:
        if is_text := layout.dtype.hasobject:  # a filter would get the pointers alone
            layout = layout._replace(dtype=h5py.string_dtype(), compression="none")
        row_shape, is_flat = layout.row_shape, layout.flat_rows is not None
        options = {
            "chunks": (layout.chunk_rows, *row_shape),
            "maxshape": (None, *row_shape),
            **_filters(layout.compression),
        }
        shape = (layout.flat_rows or 0, *row_shape)
        dataset = self._file.create_dataset(
            key, shape, layout.dtype, fillvalue=layout.fill_value, **({} if is_flat else options)
        )

        def write(row: int, block: np.ndarray) -> None:
            block = np.array(list(map(encoded, block)), layout.dtype) if is_text else block
            deflated = _deflated(layout.padded(block)) if layout.compression == "gzip" else None
            with LIBRARY_LOCK:
                self._stream.check()
                if row + len(block) > len(dataset):
                    dataset.resize(row + len(block), axis=0)
                if deflated is None:
                    dataset[row : row + len(block)] = block
                else:
                    dataset.id.write_direct_chunk((row, *[0] * len(row_shape)), deflated)

        return Sink(write, lambda n_rows: None)

    def add_scalar(self, key: str, value: np.ndarray) -> None:
        self._file[key] = value

    def set_attribute(self, key: str, name: str, value: object) -> None:
        if re.search(r"<HDF5 (object|region) reference", repr(value)):
            raise TypeError("a reference would point into the other file")
        try:
            self._file[key or "/"].attrs[name] = value
        except (OSError, RuntimeError) as error:  # over 64 KiB
            raise ValueError(str(error)) from error

    def close(self) -> None:
        with self._stream:
            self._file.close()
        self._stream.check()


def _deflated(block: np.ndarray) -> bytes:
    """A chunk as HDF5's shuffle and gzip filters would store it."""
    shuffled = np.empty((block.itemsize, block.size), np.uint8)
    for byte, plane in enumerate(shuffled):
        plane[...] = block.reshape(-1).view(np.uint8)[byte :: block.itemsize]
    return isal_zlib.compress(shuffled.data, 2)
