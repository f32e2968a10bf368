"""Writing NumPy's formats: npy for rows, and npz for a sparse matrix."""

from __future__ import annotations

import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Iterable

import numpy as np

from gpuslab.columns.sparse.entries import Entries
from gpuslab.common.atomic import begin_sync
from gpuslab.common.sizes import MiB
from gpuslab.errors import ArgumentError
from gpuslab.sources.formats.flat import bytes_of
from gpuslab.sources.storage.magic import NPY_MAGIC
from gpuslab.sources.view import View
from gpuslab.tools.writing.sink import Container, OutputLayout, Sink


def _header(n_rows: int, layout: OutputLayout) -> bytes:
    """An npy header, which is as long for any number of rows."""
    text = repr({"descr": layout.dtype.str, "fortran_order": False, "shape": (n_rows, *layout.row_shape)})
    length = -(-(len(text) - len(str(n_rows)) + 32) // 64) * 64 - 10
    return NPY_MAGIC + b"\x01\x00" + length.to_bytes(2, "little") + f"{text:<{length - 1}}\n".encode()


class NpyFile(Container):
    """An npy file whose length is known only at the end."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115

    def add(self, key: str, layout: OutputLayout) -> Sink:
        offset = len(_header(0, layout))
        return Sink(
            lambda row, block: self._write(bytes_of(block), offset + row * block[:1].nbytes),
            lambda n_rows: self._write(memoryview(_header(n_rows, layout)), 0),
        )

    def _write(self, data: memoryview, offset: int) -> None:
        while len(data):
            count = os.pwrite(self._file.fileno(), data, offset)
            data, offset = data[count:], offset + count
            begin_sync(self._file.fileno(), offset - count, count)

    def close(self) -> None:
        self._file.close()


class NpzFile(Container):
    """A CSR matrix as `scipy.sparse.save_npz` writes it, uncompressed, so that any row can be read alone."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, key: str, layout: OutputLayout) -> Sink:
        raise ArgumentError("Only a converted sparse matrix is written to .npz. Write rows to .npy, .h5 or .zarr.")

    def add_matrix(self, view: View, pieces: Iterable[Entries], most_entries: int) -> None:
        """Write the matrix. A member's header needs its length, so each array goes through a file of its own."""
        index = np.dtype(np.int32 if max(*view.shape, most_entries) < 2**31 else np.int64)
        dtypes, done = {"data": view.dtype, "indices": index, "indptr": index}, 0
        files = {key: tempfile.TemporaryFile(dir=self._path.parent) for key in dtypes}  # noqa: SIM115
        with files["data"], files["indices"], files["indptr"]:
            files["indptr"].write(bytes(index.itemsize))
            for counts, columns, values in pieces:
                for key, array in zip(dtypes, (values, columns, done + counts.cumsum())):
                    files[key].write(bytes_of(np.ascontiguousarray(array, dtypes[key])))
                done += len(values)
            with zipfile.ZipFile(self._path, "w") as archive:
                for key, value in {"format": b"csr", "shape": view.shape}.items():
                    with archive.open(f"{key}.npy", "w") as member:
                        np.save(member, value)
                for key, file in files.items():
                    _move_in(archive, key, file, dtypes[key])


def _move_in(archive: zipfile.ZipFile, key: str, file: IO[bytes], dtype: np.dtype) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": (file.tell() // dtype.itemsize,)}
    with file, archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, header)
        file.seek(0)
        shutil.copyfileobj(file, member, MiB)
