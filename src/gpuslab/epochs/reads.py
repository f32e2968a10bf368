"""A prefetcher's work for some epochs: the requests, the plan by which they are read, and the user's transform."""

from __future__ import annotations

import math
from typing import Callable, Iterator, Sequence

import numpy as np

from gpuslab.columns.column import Column
from gpuslab.columns.ragged import RaggedColumn
from gpuslab.common import settings
from gpuslab.common.sizes import MiB
from gpuslab.errors import WrongTypeError
from gpuslab.io.prefetcher import Batch
from gpuslab.io.read_plan import (
    ReadMethod,
    ReadPlan,
    allowance,
    is_remote,
    part_of_band,
    plan_batches,
    plan_requests,
    require_buffer_fits,
)
from gpuslab.sampling.bucket_sampler import BucketSampler
from gpuslab.sampling.epoch_sampler import Position, Sampler
from gpuslab.sampling.order import leading_column
from gpuslab.sampling.permutations import key_of
from gpuslab.sampling.request import Request

_SEQUENTIAL_BYTES = 16 * MiB
_SEQUENTIAL_ROWS = 2**18
_SEQUENTIAL_BLOCKS = 4


def epoch_reads(
    columns: Sequence[Column], sampler: Sampler, position: Position, batch_rows: int, has_transform: bool
) -> tuple[Iterator[Request], ReadPlan]:
    """The requests from a position on, and their plan. `batch_rows` is a batch's, or those uploaded together."""
    if isinstance(sampler, BucketSampler):
        return sampler.requests(position, 0, int), plan_batches(columns, _largest_padded_bytes(columns, sampler))
    require_shuffle_fits(columns, sampler, position)
    order, lead = sampler.order, leading_column(columns)
    buffer_rows = sampler.largest_buffer(position) if order.shuffle else _sequential_rows(columns, lead, order.n_rows)
    # One buffer that holds all the data is better kept. Draws have gaps and repeats, and each would end a read.
    may_scatter = buffer_rows < order.n_rows and order.draws is None
    batch_rows = min(batch_rows, order.n_rows)
    epoch_rows = sampler.n_rows(Position())
    plan = plan_requests(columns, buffer_rows, batch_rows, order.shuffle, may_scatter, not has_transform, epoch_rows)
    # What is read for an epoch that never comes is lost. So the second is read only once the first has ended, and
    # where a buffer costs requests or much decoding, each only once it is begun.
    decodes_more = ReadMethod.BUFFERED in plan.methods and bool(order.draws or lead.layout.compact)
    plan = plan._replace(last_awaited_epoch=math.inf if decodes_more or is_remote(columns) else position.epoch + 1)
    return sampler.requests(position, buffer_rows, lead.view.band_start if lead.view else lambda rows: rows), plan


def require_shuffle_fits(columns: Sequence[Column], sampler: Sampler, position: Position) -> None:
    if sampler.order.shuffle and not isinstance(sampler, BucketSampler):
        require_buffer_fits(columns, sampler.largest_buffer(position))


def _sequential_rows(columns: Sequence[Column], lead: Column, n_rows: int) -> int:
    """Whole bands of the leading column, or else the largest part of one that fits."""
    row_bytes = max(1, sum(column.narrowest().layout.row_bytes for column in columns))
    band, usual = min(lead.layout.band_rows, n_rows), min(_SEQUENTIAL_BYTES, settings.host_memory() // 8) // row_bytes
    if compact := lead.layout.compact:  # some blocks, as far as they can be held
        held_bytes = sum(c.layout.compact.row_bytes if c.layout.compact else c.layout.row_bytes for c in columns)
        fitting = int(settings.host_memory() / 3 / held_bytes)
        return max(1, min(_SEQUENTIAL_BLOCKS * compact.block_rows, fitting, _SEQUENTIAL_ROWS, n_rows))
    if band <= max(1, usual) or lead.view is None:
        return max(band, min(usual, _SEQUENTIAL_ROWS, n_rows))
    return part_of_band(lead.view, band, row_bytes, allowance([lead], band * row_bytes))


def _largest_padded_bytes(columns: Sequence[Column], sampler: BucketSampler) -> int:
    """The most bytes of a batch as it is read, with its padded copy and its masks."""
    rows, lengths = sampler.buckets.extents()
    element_bytes = sum(2 * column.element_bytes + 4 for column in columns if isinstance(column, RaggedColumn))
    row_bytes = sum(column.layout.row_bytes for column in columns if not isinstance(column, RaggedColumn))
    return int((rows * (element_bytes * lengths.max(axis=1) + row_bytes)).max())


def apply_transform(transform: Callable[..., object], sampler: Sampler, time_major: bool, batch: Batch) -> None:
    """Replace a batch's arrays. The generator depends on the batch alone, and not on which thread runs it."""
    rng = np.random.default_rng(key_of(sampler.order.seed, batch.epoch, sampler.rank, batch.number, "transform"))
    result = transform(*batch.arrays, rng)
    arrays = [np.asarray(array) for array in (result if isinstance(result, (tuple, list)) else [result])]
    has_rows = [len(batch.rows) in array.shape[: 1 + time_major] and array.dtype.kind in "biufc" for array in arrays]
    if not arrays or not all(has_rows):
        found = ", ".join(f"{array.dtype} {array.shape}" for array in arrays) or "nothing"
        raise WrongTypeError(
            f"transform must return a numeric array, or a tuple of them, with the batch's {len(batch.rows)} rows. "
            f"It returned {found}."
        )
    batch.arrays = arrays
