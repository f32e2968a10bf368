"""Reading past the page cache, which only costs time where a file is too large to stay in it."""

from __future__ import annotations

import mmap
import os
import threading
import weakref

import numpy as np

from gpuslab.common.ram import available_ram
from gpuslab.common.sizes import GiB, KiB, MiB
from gpuslab.sources.storage.files import OpenFile

SMALLEST_READ = 128 * KiB
_ALIGNMENT = 4 * KiB  # of offsets, lengths and memory
_BOUNCE_BYTES = 2 * MiB

_threads = threading.local()


def direct_reader(file: OpenFile, nbytes: int) -> DirectReader | None:
    """None for data that RAM can cache, and on file systems without direct I/O."""
    if nbytes < GiB or nbytes <= available_ram():
        return None
    try:
        return DirectReader(file)
    except OSError:
        return None


class DirectReader:
    def __init__(self, file: OpenFile) -> None:
        self._descriptor = os.open(f"/proc/self/fd/{file.descriptor}", os.O_RDONLY | getattr(os, "O_DIRECT", 0))
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.read_into(np.empty(1, np.uint8), 0)  # some file systems refuse only now

    def read_into(self, out: np.ndarray, offset: int) -> None:
        """Fill these bytes. Rows aren't aligned as the disk demands, so they pass through a buffer that is."""
        if not hasattr(_threads, "bounce"):
            _threads.bounce = np.frombuffer(mmap.mmap(-1, _BOUNCE_BYTES, mmap.MAP_PRIVATE), np.uint8)
        while len(out):
            skipped = offset % _ALIGNMENT
            wanted = min(_BOUNCE_BYTES, -(-(skipped + len(out)) // _ALIGNMENT) * _ALIGNMENT)
            count = min(os.preadv(self._descriptor, [_threads.bounce[:wanted]], offset - skipped) - skipped, len(out))
            if count <= 0:
                raise OSError(f"the file is truncated: it ends before byte {offset + len(out):,}")
            out[:count] = _threads.bounce[skipped : skipped + count]
            out, offset = out[count:], offset + count
