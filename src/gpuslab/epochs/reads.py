"""The requests of some epochs, and the plan by which a prefetcher reads them."""

from __future__ import annotations

import math
from typing import Iterator, Sequence

from gpuslab.columns.column import Column
from gpuslab.columns.ragged import RaggedColumn
from gpuslab.common import settings
from gpuslab.common.sizes import MiB
from gpuslab.io.read_plan import (
    ReadMethod,
    ReadPlan,
    allowance,
    is_remote,
    part_of_band,
    plan_batches,
    plan_windows,
    require_window_fits,
)
from gpuslab.sampling.bucket_sampler import BucketSampler
from gpuslab.sampling.epoch_sampler import Position, Sampler
from gpuslab.sampling.order import leading_column
from gpuslab.sampling.request import Request

_SEQUENTIAL_BYTES = 16 * MiB
_SEQUENTIAL_ROWS = 2**18
_SEQUENTIAL_BLOCKS = 4


def epoch_reads(
    columns: Sequence[Column], sampler: Sampler, position: Position, batch_rows: int, has_transform: bool
) -> tuple[Iterator[Request], ReadPlan]:
    """`batch_rows` is the size of the host buffers: a batch's, or that of the batches that are uploaded together."""
    if isinstance(sampler, BucketSampler):
        return sampler.requests(position, 0, int), plan_batches(columns, _largest_padded_bytes(columns, sampler))
    require_windows_fit(columns, sampler, position)
    order, lead = sampler.order, leading_column(columns)
    window_rows = sampler.largest_window(position) if order.shuffle else _sequential_rows(columns, lead, order.n_rows)
    # One window that holds all the data is better kept. Draws have gaps and repeats, and each would end a read.
    may_scatter = window_rows < order.n_rows and order.draws is None
    batch_rows = min(batch_rows, order.n_rows)
    epoch_rows = sampler.n_rows(Position())
    plan = plan_windows(columns, window_rows, batch_rows, order.shuffle, may_scatter, not has_transform, epoch_rows)
    # What is read for an epoch that never comes is lost. So the second is read only once the first has ended, and
    # where a window costs requests or much decoding, each only once it is begun.
    decodes_more = ReadMethod.BUFFERED in plan.methods and bool(order.draws or lead.layout.compact)
    plan = plan._replace(last_awaited_epoch=math.inf if decodes_more or is_remote(columns) else position.epoch + 1)
    return sampler.requests(position, window_rows, lead.view.band_start if lead.view else lambda rows: rows), plan


def require_windows_fit(columns: Sequence[Column], sampler: Sampler, position: Position) -> None:
    if sampler.order.shuffle and not isinstance(sampler, BucketSampler):
        require_window_fits(columns, sampler.largest_window(position))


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
