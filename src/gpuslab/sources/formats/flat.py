"""Uncompressed values that lie in one stretch of a file: npy and raw files, and contiguous HDF5 datasets."""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING, Sequence, Union

import numpy as np

from gpuslab.common.rows import as_vector, is_run, runs_of
from gpuslab.common.sizes import KiB, MiB
from gpuslab.sources.formats.strided import Strided
from gpuslab.sources.protocol import Details, Source, details_of
from gpuslab.sources.regions import Region, StorageLayout
from gpuslab.sources.storage import batched_reads
from gpuslab.sources.storage.files import File, OpenFile
from gpuslab.sources.storage.targets import Run, Targets

if TYPE_CHECKING:
    from gpuslab.sources.storage.checksums import Checksum

_PAGE = 4 * KiB

Integers = Union[Sequence[int], np.ndarray]


def flat_source(file: File, name: str, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> FlatRows:
    return (RowMajorFile if isinstance(file, OpenFile) else FlatRows)(file, name, offset, shape, dtype)


class FlatRows:
    """A row source whose values lie in one stretch of a file."""

    chunks = None
    borrowed = False
    inner: Source | None = None  # the source that knows the details
    checksum: Checksum | None = None  # of the zip member that holds the values

    def __init__(self, file: File, name: str, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        file.require_size(offset + math.prod(shape) * dtype.itemsize)
        self.file = file
        self.name = name
        self.offset = offset
        self.shape = shape
        self.dtype = dtype
        self.is_remote = file.is_remote
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def layout(self) -> StorageLayout:
        return Strided.of(self).layout()

    def of_field(self, field: str) -> Strided:
        return Strided.of(self, field)

    def merged(self, n_axes: int) -> FlatRows:
        """The same values with the first axes as one."""
        rows = copy.copy(self)
        rows.shape = (math.prod(self.shape[:n_axes]), *self.shape[n_axes:])
        rows._row_bytes = math.prod(rows.shape[1:]) * self.dtype.itemsize
        return rows

    def read_region(self, region: Region, out: np.ndarray) -> int:
        rows = region[0]
        if len(region) > 1 or not out.flags.c_contiguous or (self.is_remote and not is_run(rows)):
            return Strided.of(self).read_region(region, out)
        if is_run(rows):
            self._read_bytes(bytes_of(out), self.offset + rows[0] * self._row_bytes)
        else:
            self._gather(as_vector(rows), out)
        self.end_read(out.nbytes)
        return out.nbytes

    def _gather(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fills `out` with these rows, reading all gaps or none. `plan_reads` would add a sort and a copy."""
        row_bytes, first, last = self._row_bytes, int(rows.min()), int(rows.max())
        edges = np.flatnonzero(np.concatenate([[True], rows[1:] - rows[:-1] != 1, [True]]))  # of the runs
        if (last + 1 - first) * row_bytes <= min((len(edges) - 1) * _PAGE, 4 * MiB):  # one read is cheaper
            span = np.empty((last + 1 - first, *self.shape[1:]), self.dtype)
            self._read_bytes(bytes_of(span), self.offset + first * row_bytes)
            np.take(span, rows - first, axis=0, out=out, mode="clip")
        else:
            self.read_stretches(self.offset + rows[edges[:-1]] * row_bytes, np.diff(edges) * row_bytes, out)

    def read_stretches(self, offsets: Integers, lengths: Integers, out: np.ndarray) -> None:
        """Fill `out` with these stretches of the file, end to end. Call `end_read` after it."""
        buffer, done = bytes_of(out), 0
        for offset, length in zip(map(int, offsets), map(int, lengths)):
            self._read_bytes(buffer[done : done + length], offset)
            done += length

    def prepare_scatter(self, rows: range, n_wanted: int) -> bool:
        """Gives whether `scatter` is the best way to read so many of these rows."""
        first, last = sorted((rows[0], rows[-1]))
        start, stop = self.offset + first * self._row_bytes, self.offset + (last + 1) * self._row_bytes
        return self.file.prepare_scatter(start, stop, n_wanted * self._row_bytes)

    def scatter(self, rows: np.ndarray, addresses: np.ndarray) -> None:
        """Read each row to its own address, where the caller keeps room for it. A run of rows is one read."""
        self.file.scatter(self._locate(rows, runs_of(rows)), Targets(addresses, self._row_bytes))
        self.end_read(len(rows) * self._row_bytes)

    def end_read(self, nbytes: int) -> None:
        """Raises unless what was just read can be trusted."""
        self.file.require_unchanged()
        if self.checksum:
            self.checksum.count(self.file, nbytes)

    def _locate(self, rows: np.ndarray, runs: list[tuple[int, int]]) -> list[Run]:
        offsets = (self.offset + rows[[start for start, _ in runs]] * self._row_bytes).tolist()
        return [(start, stop, offset) for (start, stop), offset in zip(runs, offsets)]

    def _read_bytes(self, buffer: memoryview, offset: int) -> None:
        self.file.read_into(buffer, offset)
        if self.checksum:
            self.checksum.note(offset, buffer)


class RowMajorFile(FlatRows):
    """Flat rows in a local file. They are read with `pread`, since a mapped file counts as the process's memory."""

    file: OpenFile

    def permuted(self, order: Sequence[int]) -> TransposedFile:
        return TransposedFile(self, order)

    def read_stretches(self, offsets: Integers, lengths: Integers, out: np.ndarray) -> None:
        if len(offsets) > 1:
            self.file.announce(int(offsets[0]), zip(offsets, lengths))
        if len(offsets) >= batched_reads.FEWEST_READS and not self.checksum:
            vectors = np.asarray(offsets, np.int64), np.asarray(lengths, np.int64)
            if batched_reads.read_stretches(self.file.descriptor, *vectors, out):
                return
        super().read_stretches(offsets, lengths, out)

    def _locate(self, rows: np.ndarray, runs: list[tuple[int, int]]) -> list[Run]:
        """The runs with their offsets, which are also announced to the disk."""
        located, row_bytes = super()._locate(rows, runs), self._row_bytes
        self.file.announce(located[0][2], ((at, (stop - start) * row_bytes) for start, stop, at in located))
        return located


class TransposedFile:
    """A flat file in Fortran order, or with its samples along a later axis. It is mapped for each read."""

    chunks = None
    borrowed = False

    def __init__(self, inner: RowMajorFile, order: Sequence[int]) -> None:
        self.inner, self.order = inner, order
        self.name, self.dtype = inner.name, inner.dtype
        self.shape = tuple(inner.shape[axis] for axis in order)
        self._strided = Strided.of(inner).mapped_in(order)

    def permuted(self, order: Sequence[int]) -> RowMajorFile | TransposedFile:
        combined = [self.order[axis] for axis in order]
        return self.inner if combined == sorted(combined) else TransposedFile(self.inner, combined)

    def details(self) -> Details:
        return details_of(self.inner)._replace(is_transposed=self.order[0] != 0)

    def layout(self) -> StorageLayout:
        return self._strided.layout()

    def of_field(self, field: str) -> Strided:
        return Strided.of(self.inner, field).mapped_in(self.order)

    def read_region(self, region: Region, out: np.ndarray) -> int:
        return self._strided.read_region(region, out)


def bytes_of(array: np.ndarray) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8).data
