"""The warning for a loop that reads random rows of a chunked array."""

from __future__ import annotations

import contextlib
import math
from typing import Dict, Iterator, Tuple

from gpuslab.common import counters
from gpuslab.common.sizes import MiB, format_size
from gpuslab.errors import warn_once
from gpuslab.runtime import owned
from gpuslab.sources.derived.prepared import split
from gpuslab.sources.view import View

_FEWEST_READS = 8
_WORST_FACTOR = 4
_LEAST_BYTES, _NOTICEABLE_BYTES = MiB, 256 * MiB  # of decoding; between them, twice the array's size counts as much


class _Totals(Dict[str, Tuple[int, int, int]]):
    """By a source's name: the reads, the bytes of the rows that they named, and the bytes that they decoded."""


@contextlib.contextmanager
def watching(view: View, n_rows: int) -> Iterator[None]:
    """Measures a read of so many rows, and warns once if such reads have decoded far more than they gave."""
    before = counters.totals().bytes_read
    yield
    if view.band_rows == 1 or not n_rows:
        return
    source, totals = split(view)[0].source, owned(_Totals)
    row_bytes = math.prod(source.shape[1:]) * source.dtype.itemsize
    spent = min(counters.totals().bytes_read - before, n_rows * view.band_rows * row_bytes)  # a feed may read meanwhile
    n_reads, wanted, decoded = totals.get(source.name, (0, 0, 0))
    totals[source.name] = n_reads, wanted, decoded = n_reads + 1, wanted + n_rows * row_bytes, decoded + spent
    is_much = decoded > max(_LEAST_BYTES, min(2 * source.shape[0] * row_bytes, _NOTICEABLE_BYTES))
    if n_reads >= _FEWEST_READS and is_much and decoded > _WORST_FACTOR * wanted:
        warn_once(
            f"Reading random rows of {source.name} has decoded {decoded / wanted:.0f} times as much as was asked for "
            f"({format_size(decoded)} for {format_size(wanted)}), since a chunk is decoded whole for any of its rows. "
            "Loop over gpuslab.batches(array, batch_size=...), which shuffles by chunks; with Keras, pass its steps() "
            "to fit_generator. Or store the array as npy with gpuslab convert.",
            about=f"random rows of {source.name}",
        )
