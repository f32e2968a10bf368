"""How some arrays will lie in a card's memory: the ledger's arithmetic, ahead of time."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import NamedTuple, Sequence

import numpy as np

from gpuslab.pickles import stable_name
from gpuslab.planning.budget import default_budget, slab_shares
from gpuslab.planning.slab_size import LARGEST_ALLOCATION, SlabPlan, batches_per_piece, plan_slab

_NARROWER = {"float64": "float32", "float32": "float16", "int64": "int32", "int32": "int16"}


@stable_name
class Array(NamedTuple):
    """An array's name, shape and dtype, without its values."""

    name: str
    shape: tuple[int, ...]
    dtype: str  # as it is held on the device

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.row_bytes

    @property
    def narrower(self) -> Array:
        return self._replace(dtype=_NARROWER.get(self.dtype, self.dtype))


@stable_name
class Card(NamedTuple):
    """A device's name and memory."""

    name: str
    total_bytes: int
    free_bytes: int
    largest_allocation: int = LARGEST_ALLOCATION


@dataclasses.dataclass(frozen=True, repr=False)
class Sizes:
    """Attributes:
    fits: Whether all the data stays on the device.
    dataset_bytes: Of all arrays together. Windows count as their source, where that fits.
    budget_bytes: For all slabs: the free memory, less `model_bytes`.
    slab_bytes: The most that a run on these arrays holds. With a batch size, that includes a `Feed`'s batches.
    rows_per_slab, batches_per_slab, n_slabs: The rows on the device at one time, in whole batches, and how many such
        slabs an epoch has. Of several arrays, the one that has the fewest rows there counts.
    batch_fits, max_batch_size: Whether the budget allows `batch_size`, and the most that it does.
    total_bytes, other_bytes, model_bytes, free_bytes: The card, and its parts beside the slab.
    """

    fits: bool
    dataset_bytes: int
    budget_bytes: int
    slab_bytes: int
    rows_per_slab: int
    batches_per_slab: int
    n_slabs: int
    batch_size: int | None
    batch_fits: bool
    max_batch_size: int
    total_bytes: int
    other_bytes: int
    model_bytes: int
    free_bytes: int


def plan_sizes(
    arrays: Sequence[Array], card: Card, batch_size: int | None, reserve: int | None, n_values: Sequence[int] = ()
) -> Sizes:
    """The sizes of a run on these arrays and this card.

    `n_values` has, for each array that is windows, the size of the source that they can be cut from, and else 0.
    """
    budget = default_budget(card.free_bytes) if reserve is None else max(0, card.free_bytes - reserve)
    largest = min(card.largest_allocation, LARGEST_ALLOCATION)

    sources = [array._replace(shape=(n,)) if n else array for array, n in itertools.zip_longest(arrays, n_values)]
    shares = slab_shares(budget, budget, [source.nbytes for source in sources])
    held = [s if s.nbytes <= min(share, largest) else a for s, a, share in zip(sources, arrays, shares)]

    def slabs(left: int) -> list[SlabPlan]:
        shares = slab_shares(budget, left, [array.nbytes for array in held])
        return [plan_slab(a.shape[0], a.row_bytes, share, largest) for a, share in zip(held, shares)]

    row_bytes = [array.row_bytes for array in arrays if array.row_bytes]
    max_batch_size = min([budget // max(1, sum(row_bytes)), *(largest // each for each in row_bytes)])
    plans, n_rows = slabs(budget), max(array.shape[0] for array in arrays)
    slab_bytes = sum(plan.slab_bytes for plan in plans)
    streamed = [(a, p) for a, p in zip(held, plans) if a.nbytes and p.resident_rows < a.shape[0]]
    rows = min((plan.resident_rows + plan.stream_rows for _, plan in streamed), default=n_rows)
    size = min(batch_size or 1, max(1, n_rows))
    if batch_size and row_bytes and size <= max_batch_size:
        piece = min(-(-n_rows // size), batches_per_piece(size * sum(row_bytes), budget)) * size * sum(row_bytes)
        slab_bytes = max(slab_bytes, piece + sum(plan.slab_bytes for plan in slabs(budget - piece)))
        rows = max(size, rows - rows % size) if streamed else rows
    epoch_rows = max((array.shape[0] for array, _ in streamed), default=n_rows)
    return Sizes(
        fits=not streamed,
        dataset_bytes=sum(array.nbytes for array in held),
        budget_bytes=budget,
        slab_bytes=slab_bytes,
        rows_per_slab=rows,
        batches_per_slab=rows // size if streamed else -(-rows // size),
        n_slabs=-(-epoch_rows // rows) if rows else 0,
        batch_size=batch_size,
        batch_fits=size <= max_batch_size,
        max_batch_size=max_batch_size,
        total_bytes=card.total_bytes,
        other_bytes=card.total_bytes - card.free_bytes,
        model_bytes=card.free_bytes - budget,
        free_bytes=budget - slab_bytes,
    )


def n_allocations(arrays: Sequence[Array], n_values: Sequence[int], card: Card) -> int:
    """The most allocations that any of these arrays takes, if all of it is on the device."""
    largest = min(card.largest_allocation, LARGEST_ALLOCATION)
    stored = (
        a
        for a, n in itertools.zip_longest(arrays, n_values)
        if a.nbytes and not 0 < (n or 0) * np.dtype(a.dtype).itemsize <= largest
    )
    return max((-(-array.shape[0] // max(1, largest // array.row_bytes)) for array in stored), default=1)
