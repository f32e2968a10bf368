"""Writing a CSR matrix as `scipy.sparse.save_npz` does, uncompressed, so that any row can be read alone."""

from __future__ import annotations

import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any, Iterable

import numpy as np

from gpuslab.columns.sparse.entries import Entries
from gpuslab.common.sizes import MiB
from gpuslab.sources.formats.flat import bytes_of
from gpuslab.sources.view import View


class NpzFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def add_matrix(self, view: View, pieces: Iterable[Entries], most_entries: int) -> None:
        """A member's header needs its length, so each array goes through a file of its own."""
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

    def set_attribute(self, key: str, name: str, value: Any) -> None:
        raise TypeError("an npz file has no attributes")

    def close(self) -> None:
        pass


def _move_in(archive: zipfile.ZipFile, key: str, file: IO[bytes], dtype: np.dtype) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": (file.tell() // dtype.itemsize,)}
    with file, archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, header)
        file.seek(0)
        shutil.copyfileobj(file, member, MiB)
