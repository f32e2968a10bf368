"""How each format is known, without its library."""

from __future__ import annotations

import os
from typing import Literal

from gpuslab.sources.storage.files import File

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


def is_zarr(folder: str | os.PathLike[str]) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for name in ZARR_METADATA)


def format_of(file: File, head: bytes | None = None) -> Literal["npy", "zip", "hdf5"] | None:
    """A file's format by its content. `head` is its beginning, where that was read already."""
    head = file.read(0, len(NPY_MAGIC)) if head is None else head
    if head.startswith(NPY_MAGIC):
        return "npy"
    if head.startswith(ZIP_MAGICS):
        return "zip"
    return "hdf5" if is_hdf5(file) else None


def hdf5_superblock(file: File) -> bytes | None:
    """The first 12 bytes of an HDF5 file's superblock, which may follow a user block."""
    for offset in (0, *(2**power for power in range(9, file.size.bit_length()))):
        if (start := file.read(offset, 12)).startswith(_HDF5_MAGIC):
            return start
    return None


def is_hdf5(file: File) -> bool:
    return hdf5_superblock(file) is not None


def zstd_frame_bytes(head: bytes) -> int | None:
    """What a zstd frame decodes to, where its first 18 bytes say so."""
    head = head.ljust(18, b"\0")
    is_one_segment = head[4] >> 5 & 1
    start, width = 6 - is_one_segment + (0, 1, 2, 4)[head[4] & 3], (is_one_segment, 2, 4, 8)[head[4] >> 6]
    if not (width and head.startswith(b"\x28\xb5\x2f\xfd")):
        return None
    return int.from_bytes(head[start : start + width], "little") + 256 * (width == 2)
