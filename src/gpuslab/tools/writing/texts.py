"""How each format holds a vector of text."""

from __future__ import annotations

from typing import Iterable

import numpy as np

from gpuslab.errors import WrongTypeError

TEXT = np.dtype(object)  # of any length, as HDF5 and Zarr store it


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
