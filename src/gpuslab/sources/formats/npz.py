"""NumPy's .npz files."""

from __future__ import annotations

import copy
import io
import itertools
import math
import threading
import zipfile
import zlib
from typing import Sequence

import numpy as np

from gpuslab.common.locks import LockPerProcess
from gpuslab.common.sizes import KiB, MiB
from gpuslab.errors import NoKeysError, UnreadableError
from gpuslab.sources.formats.flat import flat_source
from gpuslab.sources.formats.keys import no_such_key, only_key
from gpuslab.sources.formats.npy_header import FileNotes, read_header
from gpuslab.sources.formats.sparse import PARTS, SparseMatrix
from gpuslab.sources.options import Opened
from gpuslab.sources.protocol import Details, Source, chunk_region
from gpuslab.sources.storage.checksums import Checksum
from gpuslab.sources.storage.files import File
from gpuslab.sources.storage.zips import Archive
from gpuslab.sources.wrappers.axes import Permuted

_MOST_BOOKMARKS = 1024  # of about 100 KiB each
_LARGEST_WHOLE_ROW = 4 * MiB
_SPARSE_MEMBERS = {"format", "shape", "data"}


def open_npz(archive: Archive, key: str | None, notes: FileNotes) -> Opened:
    file, keys = archive.file, [name[: -len(".npy")] for name in archive.members if name.endswith(".npy")]
    key = (key or "").strip("/")
    if not key and set(keys) > _SPARSE_MEMBERS and (matrix := _sparse_matrix(archive, notes)):
        return Opened(matrix)
    key = key or only_key(file.path, keys)
    member = archive.members.get(f"{key}.npy") or archive.members.get(key)
    if member is None and set(keys) > _SPARSE_MEMBERS and _sparse_matrix(archive, notes):
        raise NoKeysError(f"{file.path} is one sparse matrix. Leave the key {key!r} out.")
    if member is None:
        raise no_such_key(file.path, key, keys)
    name, start = f"{file.path}:/{key}", archive.offset_of(member)

    try:
        head = (
            io.BytesIO(_Inflater(file, start).read(min(member.file_size, 64 * KiB))) if member.compress_type else None
        )
    except (OSError, zlib.error) as error:
        raise UnreadableError(f"{name} is damaged ({error}). Copy the file again.") from error
    header = read_header(head or file.stream(start), name)

    def rows(shape: tuple[int, ...]) -> Source:
        if header.end > member.file_size:
            raise UnreadableError(f"{name} is truncated: its header claims more than it holds. Save it again.")
        if member.compress_type:
            return _Deflated(file, name, member, start, header.nbytes, shape, header.dtype)
        source = flat_source(file, name, start + header.nbytes, shape, header.dtype)
        due = header.end - header.nbytes
        source.checksum = notes.checksums.setdefault(name, Checksum(start, member.file_size, member.CRC, due))
        return source

    source = header.source(name, rows)
    if header.end < member.file_size:
        raise UnreadableError(
            f"{name} holds {member.file_size - header.end:,} bytes after its array of shape {header.shape}. "
            f"Unpack {member.filename} from the zip file, and open that to learn what they are."
        )
    return Opened(source, key)


def _sparse_matrix(archive: Archive, notes: FileNotes) -> SparseMatrix | None:
    """What `scipy.sparse.save_npz` wrote, or None for other arrays of the same names."""

    def part(key: str) -> Source | None:
        return open_npz(archive, key, notes).source if f"{key}.npy" in archive.members else None

    mark = _small_array(archive, "format")
    format = mark.item() if mark is not None and mark.size == 1 and mark.dtype.kind in "SU" else None
    format = format.decode(errors="replace") if isinstance(format, bytes) else format
    return SparseMatrix(archive.file.path, format, _small_array(archive, "shape"), part) if format in PARTS else None


def _small_array(archive: Archive, key: str) -> np.ndarray | None:
    member, name = archive.members[f"{key}.npy"], f"{archive.file.path}:/{key}"
    if member.file_size > 4 * KiB:
        return None
    try:
        stream = io.BytesIO(archive.read(member))
        header = read_header(stream, name)
        return None if header.dtype.hasobject else np.frombuffer(stream.read(), header.dtype).reshape(header.shape)
    except (OSError, ValueError) as error:
        raise UnreadableError(f"{name} is damaged ({error}). Copy the file again.") from error


class _Inflater:
    """A position in a deflated stream, from which it can be read on."""

    def __init__(self, file: File, position: int, state: zlib._Decompress | None = None) -> None:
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
    """A deflated npz member as a chunk source.

    Deflate can't seek. So the first read goes through the whole member, checks it, and leaves bookmarks.
    """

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
        self.chunks = self._whole_rows()
        if self.chunks[0] == 1 and math.prod(shape[1:]) * dtype.itemsize > _LARGEST_WHOLE_ROW:
            size = max(MiB // dtype.itemsize, math.prod(shape) // _MOST_BOOKMARKS)
            self.chunks = tuple(min(n, max(1, size // math.prod(shape[k + 1 :]))) or 1 for k, n in enumerate(shape))
        self._bookmarks: list[_Inflater] = []
        self._locks = LockPerProcess(threading.Lock)

    def _whole_rows(self) -> tuple[int, ...]:
        n_rows, *row = self.shape
        rows = max(1, MiB // max(1, math.prod(row) * self.dtype.itemsize), -(-n_rows // _MOST_BOOKMARKS))
        return tuple(max(1, length) for length in (min(rows, n_rows), *row))

    def permuted(self, order: Sequence[int]) -> Source:
        """The source with its axes in this order. The new first stays uncut, since a seed's order depends on that."""
        whole = copy.copy(self)
        whole.chunks = tuple(
            uncut if axis >= order[0] else cut for axis, (cut, uncut) in enumerate(zip(self.chunks, self._whole_rows()))
        )
        return Permuted(whole, order)

    def details(self) -> Details:
        return Details(compression="deflate")

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        with self._locks.own():
            self._bookmarks = self._bookmarks or self._scan()
        shape = [part.stop - part.start for part in chunk_region(self, index)]
        number = np.ravel_multi_index(index, [-(-length // size) for length, size in zip(self.shape, self.chunks)])
        data = self._bookmarks[number].copy().read(math.prod(shape) * self.dtype.itemsize)
        self._file.require_unchanged()
        return np.frombuffer(data, self.dtype).reshape(shape)

    def _scan(self) -> list[_Inflater]:
        inflater, bookmarks, done, checksum = _Inflater(self._file, self._start), [], 0, 0
        corners = itertools.product(*(range(0, length, size) for length, size in zip(self.shape, self.chunks)))
        starts = [self._offset + int(np.ravel_multi_index(at, self.shape)) * self.dtype.itemsize for at in corners]
        for stop in [*starts, self._member.file_size]:
            while done < stop:
                data = inflater.read(min(stop - done, 4 * MiB))
                done, checksum = done + len(data), zlib.crc32(data, checksum)
            bookmarks.append(inflater.copy())
        if checksum != self._member.CRC:
            raise OSError("the member's checksum doesn't match")
        return bookmarks
