"""What samplers give and the prefetcher takes."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from gpuslab.common.rows import Rows


class Request(NamedTuple):
    """Rows that are read together, in the order that they are served, and where batches begin among them.

    `edges` are positions in `rows`: where each batch begins, and where the last one ends. The first is negative if that
    batch began in an earlier request, and the last is past the end if that batch goes on in the next.
    """

    rows: Rows
    edges: Sequence[int]
    epoch: int = 0
    number: int = 0  # of the first batch, within its epoch
