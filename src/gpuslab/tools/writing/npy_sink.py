"""Writing an npy file whose length is known only at the end."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from gpuslab.sources.formats.flat import bytes_of
from gpuslab.sources.storage.magic import NPY_MAGIC
from gpuslab.tools.writing.sink import Layout, Sink


def _header(n_rows: int, layout: Layout) -> bytes:
    """As long for any number of rows."""
    text = repr({"descr": layout.dtype.str, "fortran_order": False, "shape": (n_rows, *layout.row_shape)})
    length = -(-(len(text) - len(str(n_rows)) + 32) // 64) * 64 - 10
    return NPY_MAGIC + b"\x01\x00" + length.to_bytes(2, "little") + f"{text:<{length - 1}}\n".encode()


class NpyFile:
    def __init__(self, path: Path) -> None:
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115

    def add(self, key: str, layout: Layout) -> Sink:
        offset = len(_header(0, layout))
        return Sink(
            lambda row, block: self._write(bytes_of(block), offset + row * block[:1].nbytes),
            lambda n_rows: self._write(memoryview(_header(n_rows, layout)), 0),
        )

    def _write(self, data: memoryview, offset: int) -> None:
        while len(data):
            count = os.pwrite(self._file.fileno(), data, offset)
            data, offset = data[count:], offset + count

    def set_attribute(self, key: str, name: str, value: Any) -> None:
        raise TypeError("an npy file has no attributes")

    def close(self) -> None:
        self._file.close()
