"""NumPy's .npz files."""

from __future__ import annotations

import io
import math
import os
import threading
import zipfile
import zlib
from typing import Any

import numpy as np

from gpuslab.common.sizes import KiB, MiB
from gpuslab.errors import UnreadableError
from gpuslab.sources import npy
from gpuslab.sources.files import File
from gpuslab.sources.flat import flat_source
from gpuslab.sources.keys import no_such_key, only_key
from gpuslab.sources.options import Opened
from gpuslab.sources.protocol import Details, Source
from gpuslab.sources.zips import Archive

_MOST_BOOKMARKS = 1024  # of about 100 KiB each
_SPARSE_MEMBERS = {"format", "shape", "data"}


def open_npz(archive: Archive, key: str | None) -> Opened:
    file, keys = archive.file, [name[: -len(".npy")] for name in archive.members if name.endswith(".npy")]
    if key in (None, "data") and set(keys) > _SPARSE_MEMBERS:
        raise UnreadableError(f"{file.path} is a SciPy sparse matrix. Write its rows with gpuslab.create.")
    key = only_key(file.path, keys) if key is None else key.lstrip("/")
    member = archive.members.get(f"{key}.npy") or archive.members.get(key)
    if member is None:
        raise no_such_key(file.path, key, keys)
    name, start = f"{file.path}:/{key}", archive.offset_of(member)

    def rows(offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Source:
        if offset + math.prod(shape) * dtype.itemsize > member.file_size:
            raise UnreadableError(f"{name} is truncated: its header claims more than it holds. Save it again.")
        if member.compress_type:
            return _Deflated(file, name, member, start, offset, shape, dtype)
        return flat_source(file, name, start + offset, shape, dtype)

    try:
        head = (
            io.BytesIO(_Inflater(file, start).read(min(member.file_size, 64 * KiB))) if member.compress_type else None
        )
    except (OSError, zlib.error) as error:
        raise UnreadableError(f"{name} is damaged ({error}). Copy the file again.") from error
    return Opened(npy.from_header(head or file.stream(start), name, rows), key)


class _Inflater:
    def __init__(self, file: File, position: int, state: Any = None) -> None:
        self._file, self._position, self._state = file, position, state or zlib.decompressobj(-15)

    def copy(self) -> _Inflater:
        return _Inflater(self._file, self._position, self._state.copy())

    def read(self, count: int) -> bytes:
        parts = []
        while count:
            stored = self._file.read(self._position, MiB if count > MiB else 64 * KiB)
            parts.append(self._state.decompress(stored, count))
            if not parts[-1] and (self._state.eof or not stored):
                raise OSError("the compressed data ends early")
            self._position += len(stored) - len(self._state.unconsumed_tail)
            count -= len(parts[-1])
        return b"".join(parts)


class _Deflated:
    """Deflate can't seek. So the first read goes through the whole member, checks it, and leaves bookmarks."""

    borrowed = False

    def __init__(
        self,
        file: File,
        name: str,
        member: zipfile.ZipInfo,
        start: int,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
    ) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype
        self._file, self._member, self._start, self._offset = file, member, start, offset
        self._row_bytes = max(1, math.prod(shape[1:]) * dtype.itemsize)
        rows = max(1, MiB // self._row_bytes, -(-shape[0] // _MOST_BOOKMARKS))
        self.chunks = tuple(max(1, length) for length in (min(rows, shape[0]), *shape[1:]))
        self._bookmarks: list[_Inflater] = []
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork may copy one that is held

    def details(self) -> Details:
        return Details(compression="deflate")

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            self._bookmarks = self._bookmarks or self._scan()
        n_rows = min(self.chunks[0], self.shape[0] - index[0] * self.chunks[0])
        data = self._bookmarks[index[0]].copy().read(n_rows * self._row_bytes)
        self._file.require_unchanged()
        return np.frombuffer(data, self.dtype).reshape(n_rows, *self.shape[1:])

    def _scan(self) -> list[_Inflater]:
        inflater, bookmarks, done, checksum = _Inflater(self._file, self._start), [], 0, 0
        starts = [self._offset + row * self._row_bytes for row in range(0, self.shape[0], self.chunks[0])]
        for stop in [*starts, self._member.file_size]:
            while done < stop:
                data = inflater.read(min(stop - done, 4 * MiB))
                done, checksum = done + len(data), zlib.crc32(data, checksum)
            bookmarks.append(inflater.copy())
        if checksum != self._member.CRC:
            raise OSError("the member's checksum doesn't match")
        return bookmarks
