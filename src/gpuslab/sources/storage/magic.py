"""How each format is known, without its library."""

from __future__ import annotations

import os

from gpuslab.sources.storage.files import File

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


def is_zarr(folder: str | os.PathLike[str]) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for name in ZARR_METADATA)


def is_hdf5(file: File) -> bool:
    after_user_blocks = (2**power for power in range(9, file.size.bit_length()))
    return any(file.read(offset, len(_HDF5_MAGIC)) == _HDF5_MAGIC for offset in (0, *after_user_blocks))


def zstd_frame_bytes(head: bytes) -> int | None:
    """What a zstd frame decodes to, where its first 18 bytes say so."""
    head = head.ljust(18, b"\0")
    is_one_segment = head[4] >> 5 & 1
    start, width = 6 - is_one_segment + (0, 1, 2, 4)[head[4] & 3], (is_one_segment, 2, 4, 8)[head[4] >> 6]
    if not (width and head.startswith(b"\x28\xb5\x2f\xfd")):
        return None
    return int.from_bytes(head[start : start + width], "little") + 256 * (width == 2)
