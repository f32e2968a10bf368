"""Mapping a file while the kernel keeps others from truncating it, so that NumPy can copy from it without SIGBUS.

Many short stretches are copied five times faster so than by the kernel (`mapped`), or by `pread`.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import signal
import weakref
from typing import Iterator, cast

import numpy as np

from gpuslab.common.ram import available_ram
from gpuslab.runtime import owned
from gpuslab.sources.formats.flat import RowMajorFile, TransposedFile
from gpuslab.sources.formats.ndarray import MemorySource
from gpuslab.sources.protocol import Source
from gpuslab.sources.storage.files import OpenFile


def may_be_leased(source: Source) -> bool:
    """Whether it lies flat in a local file, and has no checksum to keep."""
    if isinstance(source, MemorySource):
        return source.mapping is not None and source.mapping.filename is not None
    flat = source.inner if isinstance(source, TransposedFile) else source
    return isinstance(flat, RowMajorFile) and flat.checksum is None


@contextlib.contextmanager
def leased_array(source: Source) -> Iterator[np.ndarray | None]:
    """The stored array, for the length of the block. None if the file is another user's, or is open for writing."""
    if isinstance(source, MemorySource):
        assert source.mapping is not None
        with _lease(str(source.mapping.filename)) as is_held:
            source.require_file_unchanged()
            yield source.array if is_held else None
        return
    flat = source.inner if isinstance(source, TransposedFile) else cast(RowMajorFile, source)
    with _lease(f"/proc/self/fd/{flat.file.descriptor}") as is_held:
        flat.file.require_unchanged()
        if not is_held:
            yield None
            return
        stored: np.ndarray = np.ndarray(flat.shape, flat.dtype, owned(_Mappings).of(flat.file), flat.offset)
        yield stored.transpose(source.order) if isinstance(source, TransposedFile) else stored


class _Mappings:
    """The mappings that are kept, up to a quarter of the free RAM, since they count as the process's memory.

    Mapping a crop's pages anew takes longer than copying it.
    """

    def __init__(self) -> None:
        self._kept: weakref.WeakKeyDictionary[OpenFile, mmap.mmap] = weakref.WeakKeyDictionary()
        self._most_bytes = available_ram() // 4

    def of(self, file: OpenFile) -> mmap.mmap:
        if (mapping := self._kept.get(file)) is None:
            mapping = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ)
            kept = [each for reference in self._kept.keyrefs() if (each := reference())]
            if sum(each.size for each in kept) + file.size <= self._most_bytes:
                self._kept[file] = mapping
        return mapping


@contextlib.contextmanager
def _lease(path: str) -> Iterator[bool]:
    """Hold a read lease on the file, and give whether it was granted.

    Meanwhile, whoever opens the file for writing waits.

    If this process opens a leased HDF5 file for writing, it may wait the kernel's `lease-break-time` for the refusal.
    """
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            stack.callback(os.close, descriptor)
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored; SIGIO would end the process
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            stack.callback(_release, descriptor)
            is_held = True
        except OSError:
            is_held = False
        yield is_held


def _release(descriptor: int) -> None:
    """Ends a lease. Closing wouldn't, if a forked child has the descriptor too."""
    with contextlib.suppress(OSError):  # the kernel has taken it back
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
