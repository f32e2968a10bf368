"""A true shuffle of more rows than RAM holds, in two passes."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Callable, Iterator

import numpy as np

from gpuslab.common import settings
from gpuslab.common.rows import groups
from gpuslab.common.sizes import MiB
from gpuslab.io.scan import scan
from gpuslab.sampling.permutations import key_of, permuted
from gpuslab.sources.view import View

_BYTES_OF_BOOKKEEPING = 64  # for each row that is being placed


def shuffled_places(rows: np.ndarray, n_rows: int, seed: int) -> np.ndarray:
    """These rows' places, which depend on the seed and the number of rows alone."""
    return permuted(rows, n_rows, key_of(seed, "convert"))


def shuffled_pieces(view: View, seed: int, folder: Path, advance: Callable[[int], object]) -> Iterator[np.ndarray]:
    """All rows, shuffled. One pass deals them into buckets of consecutive places, and the second sorts each."""
    n_rows, cost = view.shape[0], view.row_bytes + _BYTES_OF_BOOKKEEPING
    record = np.dtype([("place", np.int64), ("row", view.dtype, view.shape[1:])])
    bucket_rows = max(1, min(settings.host_memory() // 6, 256 * MiB) // cost)
    step = max(1, min(bucket_rows, 8 * MiB // cost))
    ends = list(range(0, n_rows, bucket_rows))
    with tempfile.TemporaryFile(dir=folder) as file:
        for first, piece in scan(view):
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
