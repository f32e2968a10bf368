"""The settings that fix the order of rows, and their defaults for a storage layout."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import numpy as np

from gpuslab.columns.column import Column, RowLocality
from gpuslab.common.sizes import GOOD_READ_BYTES, MiB
from gpuslab.pickles import stable_name
from gpuslab.sampling.draws import Draws

# These decide the default order, so they stay as they are.
_BUFFER_BYTES = (64 * MiB, 192 * MiB)
_MOST_BUFFER_ROWS = 2**20  # or the shuffle buffer's row numbers would outweigh its rows
_BLOCKS_WANTED = 96
_BLOCKS_WHERE_ROWS_ARE_FREE = 256

# With fewer in a buffer, batches from a file sorted into ten classes have under 97% of a true shuffle's entropy.
BLOCKS_NEEDED = 16


@stable_name
class Blocking(NamedTuple):
    """A shuffle's sizes. It reads blocks of consecutive rows, and mixes `window_rows` rows in a shuffle buffer."""

    block_rows: int
    block_offset: int  # the first row that starts a block; not 0 for a slice that begins inside a chunk
    window_rows: int


@stable_name
class Order(NamedTuple):
    """All that the rows of each epoch, and their order, depend on."""

    n_rows: int  # of an epoch
    subset: np.ndarray | None
    shuffle: bool
    seed: int
    blocking: Blocking
    equal_shards: bool
    draws: Draws | None = None  # each epoch's own choice among the rows, or among `subset`
    places: Callable[[np.ndarray], np.ndarray] | None = None  # of rows in storage, if not their numbers


def leading_layout(layouts: Sequence[RowLocality]) -> RowLocality:
    """The array that blocks must suit. A small one, such as the labels, is cheap to read in any order."""
    largest = max(layout.row_bytes for layout in layouts)
    large = [layout for layout in layouts if layout.row_bytes * 4 >= largest]
    return max(large, key=lambda layout: (layout.band_rows, not layout.in_ram, layout.row_bytes))


def leading_column(columns: Sequence[Column]) -> Column:
    layouts = [column.layout for column in columns]
    return columns[layouts.index(leading_layout(layouts))]


def default_blocking(
    layouts: Sequence[RowLocality], n_rows: int, world: int, block_rows: int | None, window_rows: int | None
) -> Blocking:
    lead, row_bytes = leading_layout(layouts), max(1, sum(layout.row_bytes for layout in layouts))
    if lead.compact:
        return _blocking_of_compact(layouts, n_rows, world, block_rows, window_rows)
    bands = 1 if lead.in_ram else -(-GOOD_READ_BYTES // max(1, lead.band_rows * lead.row_bytes))
    if window_rows is None:
        wanted = _BLOCKS_WANTED * (block_rows or lead.band_rows) * row_bytes
        buffer_bytes = min(max(wanted, _BUFFER_BYTES[0]), _BUFFER_BYTES[1])
        window_rows = max(1, min(buffer_bytes // row_bytes, _MOST_BUFFER_ROWS))
    if block_rows is not None:
        return Blocking(block_rows, 0, window_rows)
    # Ranks share chunks out whole, so that none decodes another's.
    if n_rows <= window_rows and (world == 1 or lead.band_rows == 1):
        return Blocking(1, 0, window_rows)
    mixed_rows = min(window_rows, n_rows // world)
    bands = max(1, min(bands, mixed_rows // (_BLOCKS_WHERE_ROWS_ARE_FREE * lead.band_rows)))
    if lead.band_rows > window_rows:
        return Blocking(window_rows, 0, window_rows)
    return Blocking(bands * lead.band_rows, lead.band_offset, window_rows)


def _blocking_of_compact(
    layouts: Sequence[RowLocality], n_rows: int, world: int, block_rows: int | None, window_rows: int | None
) -> Blocking:
    """The default sizes for compact rows. They go by the bytes that are held, and not by those that are served."""
    lead = leading_layout(layouts)
    compact = lead.compact
    assert compact is not None
    density = min(1, max(1, n_rows) / max(1, compact.n_rows))

    def held(count: float, block: int) -> float:
        return 1 + sum(
            e.compact.held_bytes(count, block, density) if e.compact else count * e.row_bytes for e in layouts
        )

    if block_rows is None and n_rows <= (window_rows or _MOST_BUFFER_ROWS) and held(n_rows, 1) <= _BUFFER_BYTES[0]:
        return Blocking(1, 0, window_rows or _MOST_BUFFER_ROWS)
    most_rows = min(window_rows or _MOST_BUFFER_ROWS // (_BLOCKS_WANTED // BLOCKS_NEEDED), n_rows // world)
    wanted = min(compact.enough_rows, most_rows / compact.fewest_blocks)
    block = block_rows or max(1, int(min(compact.block_rows, wanted / density)))
    while not (block_rows or window_rows) and block > 1:
        if held(block * density, block) * compact.fewest_blocks <= _BUFFER_BYTES[1]:
            break
        block -= -(-block // 16)
    if block_rows is None and block >= lead.band_rows:
        block -= block % lead.band_rows
    if window_rows is None:
        block_bytes = held(block * density, block)
        buffer_bytes = min(max(_BLOCKS_WANTED * block_bytes, _BUFFER_BYTES[0]), _BUFFER_BYTES[1])
        window_rows = max(1, min(int(buffer_bytes / block_bytes * block * density), _MOST_BUFFER_ROWS))
    return Blocking(block, 0 if block_rows or block < lead.band_rows else lead.band_offset, window_rows)
