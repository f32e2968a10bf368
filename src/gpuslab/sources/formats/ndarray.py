"""An ndarray or memmap that the user holds."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import sys
from typing import Any, Sequence, cast

import numpy as np

from gpuslab.pickles import stable_name
from gpuslab.sources import regions
from gpuslab.sources.absent import AbsentSource
from gpuslab.sources.holds import is_writable_unless_held
from gpuslab.sources.protocol import Details, InMemory, Source
from gpuslab.sources.regions import Region, StorageLayout
from gpuslab.sources.storage import mapped
from gpuslab.sources.storage.files import OpenFile
from gpuslab.sources.storage.versions import FileVersion, Versions
from gpuslab.sources.view import Derived


@stable_name
class MemorySource(InMemory):
    """An ndarray or a memmap, as a row source."""

    chunks = None

    def __init__(self, array: np.ndarray, borrowed: bool = True) -> None:
        self.array = np.asarray(array)
        self.shape = self.array.shape
        self.dtype = self.array.dtype
        self.borrowed = borrowed
        self.aliases = _aliases_of(array)
        self.mapping = _mapping_under(array)
        self.name = "an ndarray" if self.mapping is None else f"a memmap of {self.mapping.filename}"
        self._version: FileVersion | None = None
        if self.mapping is not None and self.mapping.mode in ("r", "c"):
            self._note_version()

    def _note_version(self) -> None:
        if self._version is None and self.mapping is not None and self.mapping.filename:
            # It may have been deleted or renamed since it was mapped.
            with contextlib.suppress(OSError), open(self.mapping.filename, "rb") as file:
                self._version = FileVersion.with_checksum(file.fileno(), Versions(checksum_bytes=1))

    def as_of_now(self) -> MemorySource:
        """The same array, for which any later change of its file is an error, whatever the memmap's mode."""
        source = self._with(self.array)
        source._note_version()
        return source

    def of_field(self, field: str) -> MemorySource:
        return self._with(self.array[field])

    def merged(self, n_axes: int) -> MemorySource | None:
        """The same memory with its first axes as one, unless that takes a copy."""
        shape = (math.prod(self.shape[:n_axes]), *self.shape[n_axes:])
        return self._with(self.array.reshape(shape)) if self.array.flags.c_contiguous else None

    def _with(self, array: np.ndarray) -> MemorySource:
        source = object.__new__(type(self))
        vars(source).update(vars(self), array=array, shape=array.shape, dtype=array.dtype)
        return source

    def layout(self) -> StorageLayout:
        strides = [max(1, abs(each)) for each in self.array.strides]
        return StorageLayout(strides, self.dtype.itemsize, regions.IN_RAM if self.mapping is None else regions.MAPPED)

    def read_region(self, region: Region, out: np.ndarray) -> int:
        if self.mapping is None:
            return regions.copy_region(self.array, region, out)
        nbytes = mapped.copy_mapped(self.array, region, out)
        self.require_file_unchanged()
        return nbytes

    def copy_mapped(self, part: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
        """`out[...] = part[rows]`, where `part` is any view of this memmap."""
        mapped.copy_mapped(part, [rows], out)
        self.require_file_unchanged()

    def require_file_unchanged(self) -> None:
        """Raises if a memmap's file was written to. A writable one changes it itself, and any keeps a replaced one."""
        assert self.mapping is not None
        mapped.require_mapped(cast(mmap.mmap, self.mapping.base), self.mapping.offset + self.mapping.nbytes)
        if self._version:
            path = str(self.mapping.filename)
            try:
                status = os.stat(path)
            except OSError:
                return
            if status.st_ino == self._version.tag and not self._version.describes(status):
                with open(path, "rb") as file:
                    self._version = self._version.confirmed(file.fileno(), path)

    def permuted(self, order: Sequence[int]) -> MemorySource:
        permuted = MemorySource(self.array.transpose(order), self.borrowed)
        permuted._version = self._version
        permuted.aliases = [permuted.array, *self.aliases]  # NumPy's chain of bases skips the user's own view
        return permuted

    def details(self) -> Details:
        return Details(other_files=[] if self.mapping is None else [str(self.mapping.filename)])

    def __reduce__(self) -> tuple[object, ...]:
        mapping = self.mapping
        # A copy-on-write map holds changes that its file doesn't.
        if mapping is None or mapping.mode == "c" or not mapping.filename or not os.path.exists(mapping.filename):
            return MemorySource, (self.array, self.borrowed)
        offset = mapping.offset + self.array.ctypes.data - mapping.ctypes.data
        end = mapping.offset + mapping.nbytes
        return _map_again, (os.fspath(mapping.filename), end, self.shape, self.dtype, offset, self.array.strides)


def array_under(source: Source) -> MemorySource | None:
    if isinstance(source, MemorySource):
        return source
    inner = getattr(source, "inner", None)
    return None if inner is None else array_under(inner)


def is_writable(source: Source) -> bool:
    """Whether a borrowed source can be written to. An ndarray can be marked otherwise at any time."""
    if isinstance(source, Derived):
        return any(map(is_writable, source.borrowed_sources))
    held = array_under(source)
    return held is None or any(map(is_writable_unless_held, held.aliases))


def is_of_ndarrays(source: Source) -> bool:
    """Whether all that the user holds of a borrowed source is ndarrays."""
    if isinstance(source, Derived):
        return all(map(is_of_ndarrays, source.borrowed_sources))
    return array_under(source) is not None


def aliases_under(source: Source) -> list[np.ndarray]:
    """The ndarrays whose flags decide `is_writable`."""
    if isinstance(source, Derived):
        return [array for each in source.borrowed_sources for array in aliases_under(each)]
    held = array_under(source)
    return [] if held is None else held.aliases


def _aliases_of(array: Any) -> list[np.ndarray]:
    """The array, and those that it is a view of if the program may have them: a read-only view changes with them."""
    found, is_reachable = [array], False
    while getattr(array, link := "obj" if isinstance(array, memoryview) else "base", None) is not None:
        is_reachable |= sys.getrefcount(getattr(array, link)) > 2  # the view's reference, and the argument's
        array = getattr(array, link)
        if is_reachable and isinstance(array, np.ndarray):
            found.append(array)
    return found


def _mapping_under(array: object) -> np.memmap | None:
    """The memmap that `array` is a view of. Only that one's `offset` is right: its slices inherit it unchanged."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


@stable_name
def _map_again(
    path: str, end: int, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...]
) -> MemorySource | AbsentSource:
    try:
        OpenFile(path).require_size(end)
    except OSError as error:
        recipe = _map_again, (path, end, shape, dtype, offset, strides)
        return AbsentSource(f"a memmap of {path}", shape, dtype, error, recipe)
    return MemorySource(np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides))
