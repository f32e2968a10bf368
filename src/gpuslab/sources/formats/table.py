"""The array of a table, which functions update, and its pickle."""

from __future__ import annotations

import os
from typing import Any, Iterable, Iterator, SupportsIndex

import numpy as np

from gpuslab.common.sizes import KiB
from gpuslab.pickles import stable_name
from gpuslab.sources.formats.ndarray import MemorySource

_PIECE_BYTES = 16 * KiB  # a pickler gathers a thousand items at a time


class TableSource(MemorySource):
    """An array that functions write to. It counts as the user's, so that no other reader keeps any of its rows."""

    @classmethod
    def of(cls, source: MemorySource) -> TableSource:
        table = object.__new__(cls)
        vars(table).update(vars(source), borrowed=True)
        return table

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """Its values, also where they lie in a file, since that goes on changing."""
        return _from_pieces, (_PieceWriter(self.array, int(protocol)),)


def is_file_of(mapping: np.memmap, path: str | os.PathLike[str]) -> bool:
    """Whether this may be the file that is mapped. One that has no name any more may be any."""
    try:
        return os.path.samefile(str(mapping.filename), path)
    except OSError:
        return True


class _PieceWriter:
    """An array that pickles as a `PieceReader` which is given its pieces."""

    def __init__(self, array: np.ndarray, protocol: int) -> None:
        self._array, self._protocol = array, protocol

    def __reduce__(self) -> tuple[object, ...]:
        return PieceReader, (self._array.shape, self._array.dtype), None, self._pieces()

    def _pieces(self) -> Iterator[bytes | int]:
        """The array's bytes as integers, since a pickler keeps every `bytes` until it is done: a second copy."""
        size = _PIECE_BYTES // self._array.itemsize
        elements: Any = self._array.reshape(-1) if self._array.flags.c_contiguous else self._array.flat
        for start in range(0, self._array.size, size):
            piece = elements[start : start + size].tobytes()
            # The final 1 marks its length. The first protocols would write an integer in decimals.
            yield int.from_bytes(piece + b"\x01", "little") if self._protocol >= 2 else piece


@stable_name
class PieceReader:
    """An array that an unpickler fills as it fills a list."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.array, self._done = np.empty(shape, dtype), 0

    def append(self, piece: bytes | int) -> None:
        if isinstance(piece, int):
            piece = piece.to_bytes(piece.bit_length() // 8 + 1, "little")[:-1]
        self.array.reshape(-1).view(np.uint8)[self._done : self._done + len(piece)] = np.frombuffer(piece, np.uint8)
        self._done += len(piece)

    def extend(self, pieces: Iterable[bytes | int]) -> None:
        for piece in pieces:
            self.append(piece)


@stable_name
def _from_pieces(reader: PieceReader) -> MemorySource:
    return MemorySource(reader.array)
