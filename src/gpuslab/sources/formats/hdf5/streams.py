"""Letting HDF5 read a file through Python, and fetching a remote file's chunks outside h5py's global lock."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from typing import Callable, ClassVar, Iterator

import h5py
import numpy as np

from gpuslab.runtime import owned
from gpuslab.sources.storage.files import File

# HDF5 is not thread-safe, and older releases of h5py forget this lock in their calls on raw chunks.
LIBRARY_LOCK = h5py._objects.phil
# They also let a fork copy it while a worker holds it, and the child would wait for ever.
os.register_at_fork(
    before=LIBRARY_LOCK.acquire, after_in_parent=LIBRARY_LOCK.release, after_in_child=LIBRARY_LOCK.release
)


class Stream:
    """The file object that h5py is given."""

    # Sees each read first, as (offset, buffer), and tells whether it has dealt with it. LIBRARY_LOCK guards it.
    intercept: ClassVar[Callable[[int, np.ndarray], bool] | None] = None

    def __init__(self, file: File) -> None:
        self._buffered = file.stream()
        self.seek, self.tell, self.read = self._buffered.seek, self._buffered.tell, self._buffered.read

    def readinto(self, buffer: memoryview) -> int:
        if Stream.intercept and Stream.intercept(self.tell(), np.frombuffer(buffer, np.uint8)):
            return len(buffer)
        return self._buffered.readinto(buffer)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _intercepting(file: File, intercept: Callable[[int, np.ndarray], bool]) -> Iterator[None]:
    with uncollected(file), LIBRARY_LOCK:
        Stream.intercept = intercept
        try:
            yield
        finally:
            Stream.intercept = None


def locate_chunk(file: File, dataset: h5py.Dataset, corner: tuple[int, ...], most: int) -> tuple[int, int, int]:
    """The filter mask, offset and size of a remote chunk of at most `most` stored bytes. Only its index is read.

    HDF5 is asked to read the chunk, and that read is noted and not done. Its own answers won't do: `chunk_iter`,
    `get_chunk_info` and `get_chunk_info_by_coord` all walk the whole index, misplace the chunks of an extensible array
    whose unlimited axis isn't the first, and differ between versions on user blocks.
    """
    decoy, noted = np.empty(most, np.uint8), []

    def note(offset: int, buffer: np.ndarray) -> bool:
        if is_the_chunk := np.may_share_memory(buffer, decoy):
            noted.append((offset, len(buffer)))
        return is_the_chunk

    with _intercepting(file, note):
        skipped_filters, _ = dataset.id.read_direct_chunk(corner, out=decoy)
    [(offset, size)] = noted
    return skipped_filters, offset, size


def already_fetched(file: File, start: int, stored: bytes) -> contextlib.AbstractContextManager[None]:
    """A block in which HDF5 gets these bytes of a remote file without a request."""

    def serve(offset: int, buffer: np.ndarray) -> bool:
        if is_within := start <= offset <= start + len(stored) - len(buffer):
            buffer[:] = np.frombuffer(stored, np.uint8, len(buffer), offset - start)
        return is_within

    return _intercepting(file, serve)


class _Pauses:
    """The calls that keep the garbage collector off. The last to end turns it on, not the first."""

    def __init__(self) -> None:
        self.calls: set[object] = set()
        self.lock = threading.RLock()

    def after_fork(self) -> None:
        if self.calls:
            gc.enable()
        self.calls, self.lock = set(), threading.RLock()


@contextlib.contextmanager
def uncollected(file: File | None) -> Iterator[None]:
    """A block without garbage collection, if the file is remote.

    h5py holds its lock while it waits for fsspec's thread, which would wait for that lock to collect garbage.
    """
    if file is None or not file.is_remote:
        yield
        return
    pauses, call = owned(_Pauses), object()
    with pauses.lock:
        if pauses.calls or gc.isenabled():
            pauses.calls.add(call)
            gc.disable()
    try:
        yield
    finally:
        with pauses.lock:
            if pauses.calls == {call}:
                gc.enable()
            pauses.calls.discard(call)
