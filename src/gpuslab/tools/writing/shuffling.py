"""A true shuffle of more rows than RAM holds, in two passes."""

from __future__ import annotations

import math
import os
import tempfile
from pathlib import Path
from typing import Callable, Iterable, Iterator

import numpy as np

from gpuslab.array.text import BLOCK_ROWS, TextArray, as_text
from gpuslab.common import settings
from gpuslab.common.rows import groups
from gpuslab.common.sizes import MiB
from gpuslab.io.scan import scan
from gpuslab.sampling.permutations import key_of, permuted
from gpuslab.sources.view import View
from gpuslab.tools.writing.sink import TEXT, encoded

_BYTES_OF_BOOKKEEPING = 64  # for each row that is being placed


def shuffled_places(rows: np.ndarray, n_rows: int, seed: int) -> np.ndarray:
    """These rows' places, which depend on the seed and the number of rows alone."""
    return permuted(rows, n_rows, key_of(seed, "convert"))


def shuffled_pieces(view: View, seed: int, folder: Path, advance: Callable[[int], object]) -> Iterator[np.ndarray]:
    """All rows, shuffled."""
    return _shuffled(scan(view), view.shape, view.dtype, seed, folder, advance)


def shuffled_texts(texts: TextArray, seed: int, folder: Path) -> Iterator[np.ndarray]:
    """All texts, in the same order. They go to a file, and their places in it are shuffled."""

    def spans() -> Iterator[tuple[int, np.ndarray]]:
        first = 0
        for piece in texts.pieces():
            stored = list(map(encoded, piece))
            lengths = np.array(list(map(len, stored)), np.int64)
            yield first, np.stack([lengths, file.tell() + lengths.cumsum() - lengths], 1)
            file.write(b"".join(stored))
            first += len(piece)
        file.flush()

    with tempfile.TemporaryFile(dir=folder) as file:
        for piece in _shuffled(spans(), (len(texts), 2), np.dtype(np.int64), seed, folder, lambda nbytes: None):
            for start in range(0, len(piece), BLOCK_ROWS):
                some = piece[start : start + BLOCK_ROWS].tolist()
                yield np.array([as_text(os.pread(file.fileno(), *span)) for span in some], TEXT)


def _shuffled(
    pieces: Iterable[tuple[int, np.ndarray]],
    shape: tuple[int, ...],
    dtype: np.dtype,
    seed: int,
    folder: Path,
    advance: Callable[[int], object],
) -> Iterator[np.ndarray]:
    """One pass deals the rows into buckets of consecutive places, and the second sorts each."""
    n_rows, cost = shape[0], math.prod(shape[1:]) * dtype.itemsize + _BYTES_OF_BOOKKEEPING
    record = np.dtype([("place", np.int64), ("row", dtype, shape[1:])])
    bucket_rows = max(1, min(settings.host_memory() // 6, 256 * MiB) // cost)
    step = max(1, min(bucket_rows, 8 * MiB // cost))
    ends = list(range(0, n_rows, bucket_rows))
    with tempfile.TemporaryFile(dir=folder) as file:
        for first, piece in pieces:
            for start in range(0, len(piece), step):
                rows = piece[start : start + step]
                places = shuffled_places(np.arange(len(rows)) + first + start, n_rows, seed)
                for bucket, positions in groups(places // bucket_rows):
                    records = np.empty(len(positions), record)
                    records["place"], records["row"] = places[positions], rows[positions]
                    file.seek(ends[bucket] * record.itemsize)
                    file.write(records.view(np.uint8).data)
                    ends[bucket] += len(positions)
                advance(rows.nbytes)
            del piece, rows
        file.seek(0)
        for first in range(0, n_rows, bucket_rows):
            records = np.frombuffer(file.read(min(bucket_rows, n_rows - first) * record.itemsize), record)
            order = np.argsort(records["place"])
            yield from (records["row"][order[start : start + step]] for start in range(0, len(order), step))
            del records
