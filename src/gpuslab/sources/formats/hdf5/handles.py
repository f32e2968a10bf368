"""h5py's handle on a file."""

from __future__ import annotations

import errno
import os
from types import ModuleType

import h5py

from gpuslab.common.sizes import KiB
from gpuslab.errors import UnreadableError
from gpuslab.sources.formats.hdf5.streams import Stream
from gpuslab.sources.storage.files import File, OpenFile
from gpuslab.sources.storage.magic import hdf5_superblock
from gpuslab.sources.storage.versions import Versions

_WRITER_FLAGS = 0b101  # open for writing, and for SWMR writing
_first_seen: dict[tuple[int, int], tuple[object, Versions]] = {}  # by device and inode, with HDF5's number for it


def open_file(file: File) -> h5py.File:
    try:
        try:
            return h5py.File(Stream(file) if file.is_remote else file.path, "r")
        except OSError as error:
            if file.is_remote or error.errno == errno.EAGAIN:  # a writer has the lock
                raise
            # The file system may have no locks, or this process has the file open without. Damage fails again.
            return h5py.File(file.path, "r", locking=False)
    except UnreadableError:
        raise
    except OSError as error:
        if error.errno == errno.EAGAIN or _is_marked_as_written(file):
            raise UnreadableError(
                f"Another process is writing {file.path}. Wait until it has closed the file; if it crashed, run "
                "h5clear -s on the file."
            ) from error
        raise UnreadableError(f"{file.path} can't be opened as HDF5: {error}.") from error


def _is_marked_as_written(file: File) -> bool:
    """Whether the superblock has a writer's flag, which HDF5 sets from its version 3 on."""
    version, _, _, flags = (hdf5_superblock(file) or b"").ljust(12, b"\0")[8:]
    return version >= 3 and bool(flags & _WRITER_FLAGS)


def descriptor_path(file: h5py.File) -> str | None:
    """A path to the very file that HDF5 has open, whatever has happened to its name."""
    return f"/proc/self/fd/{file.id.get_vfd_handle()}" if file.driver == "sec2" else None


def is_stale(file: h5py.File) -> bool:
    """Whether it was rewritten since HDF5 opened it. All handles on a file share what the first of them has cached."""
    if file.mode != "r" or file.swmr_mode or (path := descriptor_path(file)) is None:
        return False
    status, number = os.stat(path), file.id.fileno
    seen = _first_seen.get((status.st_dev, status.st_ino))
    if seen is None or seen[0] != number:
        seen = _first_seen[status.st_dev, status.st_ino] = number, Versions(checksum_bytes=64 * KiB)
    try:
        OpenFile(path, seen[1])  # notes the version, or compares it
    except UnreadableError:
        raise
    except OSError:
        return True
    return False


def stale_error(path: str) -> UnreadableError:
    return UnreadableError(
        f"{path} has changed since this process first opened it, and HDF5 would mix both versions. Delete the arrays "
        "and close the h5py files that use it, and open it again."
    )


def filter_plug_ins() -> ModuleType:
    """hdf5plugin, whose import registers its filters. netCDF4 advertises its own, built for another copy of HDF5."""
    for number in reversed(range(h5py.h5pl.size())):
        if b"netCDF4" in h5py.h5pl.get(number):
            h5py.h5pl.remove(number)
    import hdf5plugin

    return hdf5plugin
