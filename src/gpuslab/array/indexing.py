"""NumPy's indexing, on a view."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from gpuslab.array import points
from gpuslab.array.random_reads import watching
from gpuslab.common.ram import require_ram
from gpuslab.common.rows import Rows, checked
from gpuslab.errors import RowIndexError
from gpuslab.io.reads import read_rows
from gpuslab.io.scan import scan
from gpuslab.sources.view import View

_ALL = slice(None)
LAZY_WAYS = (
    "Work on it in batches: gpuslab.batches(array) or array[start:stop]. These stay lazy: array.subset(rows), astype, "
    "reshape and transpose within rows, numpy.concatenate along the rows, and arithmetic with a number or one row."
)


def normalised(index: object, shape: tuple[int, ...]) -> list[Any]:
    """The index as slices, ints, None and integer or 0-d bool arrays. Ellipsis stays only where it covers no axis."""
    entries = [_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    spare = len(shape) - sum(map(_axes_consumed, entries))
    if spare < 0:
        raise RowIndexError(f"too many indices for an array of shape {shape}")
    if sum(entry is Ellipsis for entry in entries) > 1:
        raise RowIndexError("an index can only have a single ellipsis ('...')")
    result: list[Any] = []
    for entry in entries:
        if entry is Ellipsis and spare:
            result += [_ALL] * spare
        elif isinstance(entry, np.ndarray) and entry.dtype == bool and entry.ndim:
            axis = sum(map(_axes_consumed, result))
            if entry.shape != shape[axis : axis + entry.ndim]:
                raise RowIndexError(f"a mask of shape {entry.shape} doesn't match axis {axis} of shape {shape}")
            result += entry.nonzero()
        else:
            result.append(entry)
    return result + [_ALL] * (len(shape) - sum(map(_axes_consumed, result)))


def _entry(entry: object) -> Any:
    if entry is None or entry is Ellipsis or isinstance(entry, slice):
        return entry
    if isinstance(entry, (int, np.integer)) and not isinstance(entry, bool):
        return operator.index(entry)
    array = np.asarray(entry)
    if array.size == 0 and not isinstance(entry, np.ndarray):
        return array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise RowIndexError(f"an index must be made of integers, slices or bools, not {array.dtype}")
    return array


def _axes_consumed(entry: object) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if isinstance(entry, np.ndarray) and entry.dtype == bool else 1


def as_view(view: View, entries: list[Any]) -> View | None:
    """The result of a normalised index where it is still a slice of rows."""
    entries = [entry for entry in entries if entry is not Ellipsis]
    if isinstance(entries[0], slice) and all(isinstance(entry, (slice, int)) for entry in entries):
        return view.sliced(entries)
    return None


def read_indexed(view: View, entries: list[Any]) -> Any:
    """The result of any normalised index. Reads only the rows that it names."""
    if points.suits(view, entries):
        return points.read_points(view, entries)
    entries = list(entries)
    row_position, *later = [position for position, entry in enumerate(entries) if _axes_consumed(entry)]
    taken = []
    for axis, at in enumerate(later, 1):
        entry = entries[at]
        if isinstance(entry, int) and -view.shape[axis] <= entry < view.shape[axis]:
            taken.append(slice(entry, entry + 1 or None))
            entries[at] = 0
        else:
            taken.append(entry if isinstance(entry, slice) else _ALL)
            entries[at] = _ALL if isinstance(entry, slice) else entry
    view = view.sliced([_ALL, *taken])

    row_entry = entries[row_position]
    if isinstance(row_entry, slice):
        entries[row_position] = _ALL
        return _index_each_piece(view.sliced([row_entry]), entries)
    rows = checked(np.asarray(row_entry), view.shape[0])
    if rows.ndim and all(entry is _ALL for at, entry in enumerate(entries) if at != row_position):
        with watching(view, rows.size):
            return read_to_ram(view, rows.ravel()).reshape(rows.shape + view.shape[1:])
    distinct, positions = np.unique(rows, return_inverse=True)
    entries[row_position] = 0 if isinstance(row_entry, int) else positions.reshape(rows.shape)
    with watching(view, len(distinct)):
        block = read_to_ram(view, distinct)
    # NumPy would give a view here, and a write to it must not seem to have worked.
    block.flags.writeable = any(isinstance(entry, np.ndarray) for entry in entries)
    return block[tuple(entries)]


def _index_each_piece(view: View, entries: list[Any]) -> np.ndarray:
    """Index other axes than the rows, with no more than a piece of the unindexed rows in memory."""
    shapes = [np.broadcast_to(False, (n, *view.shape[1:]))[tuple(entries)].shape for n in (0, 1)]
    axis = next((axis for axis, (none, one) in enumerate(zip(*shapes)) if none != one), 0)
    shape = (*shapes[0][:axis], view.shape[0], *shapes[0][axis + 1 :])
    _require_ram_for(math.prod(shape) * view.dtype.itemsize, view)
    result = np.empty(shape, view.dtype)
    for start, piece in scan(view) if result.size else ():
        result[(_ALL,) * axis + (slice(start, start + len(piece)),)] = piece[tuple(entries)]
    return result


def read_to_ram(view: View, rows: Rows) -> np.ndarray:
    _require_ram_for(len(rows) * view.row_bytes, view)
    return read_rows(view, rows)


def _require_ram_for(nbytes: int, view: View) -> None:
    require_ram(nbytes, f"Reading this much of {view.source.name}", LAZY_WAYS)


def is_integer(index: object) -> bool:
    return isinstance(index, (int, np.integer)) and not isinstance(index, bool)
