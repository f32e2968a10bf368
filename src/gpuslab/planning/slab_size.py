"""The size of one dataset's slab."""

from __future__ import annotations

from typing import NamedTuple

from gpuslab.common.sizes import GiB, KiB, MiB

# libgpuarray's kernels may address an allocation with 32 bits, and give wrong rows past that in silence.
LARGEST_ALLOCATION = 4 * GiB - 1
_MOST_PIECE_ROWS = 2**16  # or the numbers of tiny rows would outweigh them
PIECE_BYTES = 8 * MiB  # enough to reach the speed of the bus or the disk
INLINE_BYTES = 64 * KiB  # CUDA's driver takes so much from any memory at once, without a wait
SMALL_BATCH_BYTES = 128 * KiB  # below this, a transfer's latency counts as much as its bytes


class SlabPlan(NamedTuple):
    """The layout of one dataset's slab."""

    resident_rows: int  # the dataset's first rows, which stay once uploaded
    stream_rows: int  # room for the pieces in which a scan passes through the other rows
    rows_per_allocation: int
    row_bytes: int

    @property
    def slab_bytes(self) -> int:
        return (self.resident_rows + self.stream_rows) * self.row_bytes


NO_SLAB = SlabPlan(0, 0, 1, 0)


def plan_slab(n_rows: int, row_bytes: int, budget: int, largest_allocation: int = LARGEST_ALLOCATION) -> SlabPlan:
    """Lay a dataset out in `budget` bytes.

    What doesn't fit keeps a fixed part resident, since under a repeated scan eviction by age would never hit.
    """
    rows_per_allocation = largest_allocation // max(1, row_bytes)
    if row_bytes == 0 or rows_per_allocation == 0:
        return SlabPlan(0, 0, 1, row_bytes)
    capacity = budget // row_bytes
    if n_rows <= capacity:
        return SlabPlan(n_rows, 0, rows_per_allocation, row_bytes)
    stream_rows = min(capacity // 8, 2 * PIECE_BYTES // row_bytes, rows_per_allocation)
    return SlabPlan(capacity - stream_rows, stream_rows, rows_per_allocation, row_bytes)


def foreseen_piece_rows(plan: SlabPlan, batch_rows: int, most_rows: int) -> int:
    """The most rows in a piece of a scan or a permutation: whole batches, two pieces of which fit `stream_rows`."""
    stream_rows = plan.stream_rows or min(2 * PIECE_BYTES // plan.row_bytes, plan.resident_rows // 8, most_rows // 4)
    return batch_rows * max(1, min(stream_rows // 2, _MOST_PIECE_ROWS) // batch_rows)


def batches_per_piece(batch_bytes: int, budget: int) -> int:
    """How many of a feed's batches go to the device at once."""
    return max(1, min(PIECE_BYTES, budget // 8) // batch_bytes)
