"""Arithmetic on selections of rows: a `range`, or a vector of row numbers."""

from __future__ import annotations

from typing import Iterator, Union

import numpy as np

from gpuslab.errors import RowIndexError

Rows = Union[range, np.ndarray]


def as_vector(rows: Rows) -> np.ndarray:
    return np.arange(rows.start, rows.stop, rows.step, dtype=np.int64) if isinstance(rows, range) else rows


def as_slice(rows: range) -> slice:
    if not rows:
        return slice(0, 0)
    return slice(rows.start, rows.stop if rows.stop >= 0 else None, rows.step)


def is_run(rows: Rows) -> bool:
    """Whether this is a range of consecutive, ascending rows."""
    return isinstance(rows, range) and (rows.step == 1 or len(rows) < 2)


def simplified(rows: Rows) -> Rows:
    """The same rows, as a range with step 1 where they are consecutive."""
    if len(rows) == 0:
        return range(0)
    first = int(rows[0])
    if rows[-1] - first == len(rows) - 1 and (isinstance(rows, range) or (np.diff(rows) == 1).all()):
        return range(first, first + len(rows))
    return rows


def checked(index: np.ndarray, length: int) -> np.ndarray:
    """Row numbers for an integer index that may count from the end."""
    if index.size == 0:
        return index.astype(np.int64)
    lowest, highest = int(index.min()), int(index.max())
    if lowest < -length or highest >= length:
        raise RowIndexError(f"index {highest if highest >= length else lowest} is out of bounds for {length} rows")
    index = index.astype(np.int64, copy=False)
    return np.where(index < 0, index + length, index) if lowest < 0 else index


def pick(rows: Rows, positions: Rows) -> Rows:
    """`rows[positions]`, without spelling a range out."""
    if isinstance(positions, range):
        return rows[as_slice(positions)]
    return rows.start + positions * rows.step if isinstance(rows, range) else rows[positions]


def groups(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value, ascending, with the positions that hold it."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    edges = [0, *(np.flatnonzero(np.diff(ordered)) + 1).tolist(), len(values)] if len(values) else []
    for start, stop in zip(edges, edges[1:]):
        yield int(ordered[start]), order[start:stop]


def true_runs(flags: np.ndarray) -> list[tuple[int, int]]:
    """The (start, stop) of each run of True."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2]))


def split_by_block(rows: Rows, block_rows: int) -> Iterator[tuple[int, slice | np.ndarray, slice | np.ndarray]]:
    """The number of each block of `block_rows` that holds some of `rows`, their positions, and their offsets in it."""
    if not isinstance(rows, range) and len(rows) and (rows[1:] > rows[:-1]).all():
        yield from _split_ascending(rows, block_rows)
        return
    if not isinstance(rows, range):
        for block, positions in groups(rows // block_rows):
            offsets = simplified(rows[positions] - block * block_rows)
            if isinstance(offsets, range) and isinstance(places := simplified(positions), range):
                yield block, as_slice(places), as_slice(offsets)  # slices copy faster, and may need no copy
            else:
                yield block, positions, as_vector(offsets)
        return
    position = 0
    while position < len(rows):
        block, offset = divmod(rows[position], block_rows)
        within = range(offset, block_rows if rows.step > 0 else -1, rows.step)[: len(rows) - position]
        yield block, slice(position, position + len(within)), as_slice(within)
        position += len(within)


def _split_ascending(rows: np.ndarray, block_rows: int) -> Iterator[tuple[int, slice, slice | np.ndarray]]:
    """`split_by_block` for ascending rows, as those of a shuffle buffer are."""
    blocks = rows // block_rows
    edges = np.flatnonzero(np.concatenate([[True], blocks[1:] != blocks[:-1], [True]]))
    columns = (edges[:-1], edges[1:], rows[edges[:-1]], rows[edges[1:] - 1])
    for start, stop, first, last in zip(*(column.tolist() for column in columns)):
        block, offset = divmod(first, block_rows)
        is_gapless = last - first == stop - start - 1
        within = slice(offset, offset + stop - start, 1) if is_gapless else rows[start:stop] - block * block_rows
        yield block, slice(start, stop), within


def sorting_order(rows: np.ndarray) -> np.ndarray:
    """A stable argsort of row numbers, 16 bits at a time: NumPy sorts such keys in linear time."""
    order = np.argsort(rows.astype(np.uint16), kind="stable")
    for shift in range(16, int(rows.max(initial=0)).bit_length(), 16):
        order = order[np.argsort((rows >> shift).astype(np.uint16)[order], kind="stable")]
    return order


def runs_of(rows: np.ndarray) -> list[tuple[int, int]]:
    """The (start, stop) positions of each run of consecutive rows."""
    edges = [0, *(np.flatnonzero(rows[1:] - rows[:-1] != 1) + 1).tolist(), len(rows)]
    return list(zip(edges, edges[1:]))


def split_at_edges(rows: Rows, edges: np.ndarray) -> Iterator[tuple[int, Rows, Rows]]:
    """For each of some arrays that stand end to end: its number, its own rows among `rows`, and their positions there.

    `edges` has each array's first row, and the last one's end. A run is split into ranges.
    """
    if not is_run(rows):
        vector = as_vector(rows)
        for number, positions in groups(np.searchsorted(edges, vector, "right") - 1):
            yield number, vector[positions] - edges[number], positions
        return
    first, last = np.searchsorted(edges, [rows[0], rows[-1]], "right") - 1
    for number in range(first, last + 1):
        base = int(edges[number])
        start, stop = max(int(rows[0]), base), int(min(rows[-1] + 1, edges[number + 1]))
        yield number, range(start - base, stop - base), range(start - rows[0], stop - rows[0])


def begins_read(starts: np.ndarray, stops: np.ndarray, largest_gap: float) -> np.ndarray:
    """For each of some ascending stretches, whether it begins a read. The others share one, with the gaps between."""
    return np.append(True, starts[1:] - stops[:-1] > largest_gap)
