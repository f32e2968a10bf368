"""What the writers need from a storage format, and how the formats hold text."""

from __future__ import annotations

from typing import Callable, Iterable, NamedTuple

import numpy as np

from gpuslab.errors import WrongTypeError

TEXT = np.dtype(object)  # of any length, as HDF5 and Zarr store it


class OutputLayout(NamedTuple):
    """How one array is to be stored."""

    row_shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int
    compression: str
    fill_value: object = None
    flat_rows: int | None = None  # the number of rows, where it is known and nothing asks for chunks

    def padded(self, block: np.ndarray) -> np.ndarray:
        """The block with zeros up to a whole chunk, as it is stored."""
        missing = self.chunk_rows - len(block)
        return np.concatenate([block, np.zeros((missing, *self.row_shape), self.dtype)]) if missing else block


class Sink(NamedTuple):
    """The functions that store one array."""

    write: Callable[[int, np.ndarray], None]  # a chunk's first row and its rows; on several threads at once
    finish: Callable[[int], None]  # the number of rows


class Container:
    """A file or a store that takes arrays. NumPy's formats take neither single numbers nor attributes."""

    def add(self, key: str, layout: OutputLayout) -> Sink:
        raise NotImplementedError

    def add_scalar(self, key: str, value: np.ndarray) -> None:
        raise NotImplementedError

    def set_attribute(self, key: str, name: str, value: object) -> None:
        """Store an attribute. Raises TypeError or ValueError for what the format can't hold."""
        raise TypeError("this format has no attributes")

    def close(self) -> None:
        pass


def encoded(text: str) -> bytes:
    """UTF-8, with the odd bytes of a file's name as they were."""
    return text.encode(errors="surrogateescape")


def text_dtype(pieces: Iterable[np.ndarray], format: str, name: str) -> np.dtype:
    """The dtype in which this format holds all these texts. It reads them, and raises if one wouldn't come back."""
    longest = 1
    for piece in pieces:
        longest, joined = max(longest, *map(len, piece)), "\n".join(piece) + "\n"
        if format != "zarr" and ("\0\n" if format == "npy" else "\0") in joined:
            raise WrongTypeError(f"{name} has a NUL character, which {format} can't hold there. Write to .zarr.")
        try:
            encoded(joined)
        except UnicodeEncodeError as error:
            raise WrongTypeError(f"{name} has {joined[error.start]!r}, which is no character of Unicode.") from None
    return np.dtype(f"U{longest}") if format == "npy" else TEXT
