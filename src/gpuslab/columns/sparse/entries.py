"""The stored values of some rows of a sparse matrix: reading them, checking them, and making them dense."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuslab.columns import chunks
from gpuslab.columns.casts import converted
from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.read_jobs import rows_in
from gpuslab.common import counters
from gpuslab.common.rows import Rows, as_vector
from gpuslab.common.sizes import MiB
from gpuslab.sources.formats.sparse import SparseMatrix
from gpuslab.sources.regions import ON_A_SERVER, plan_reads
from gpuslab.sources.view import View

_CHECKED_AT_ONCE = 2**20  # entries of indptr
# From these lengths on, a call for each stretch costs less than a vector of all positions.
_LONG_IN_RAM, _LONG_IN_A_FILE = 64, 1024
_BYTES_AT_ONCE = MiB  # of dense rows, which stay in the processor's cache between their zeros and their values


class Entries(NamedTuple):
    """The stored values of some rows, one after another. A row's columns are distinct, and may be in any order."""

    counts: np.ndarray
    columns: np.ndarray
    values: np.ndarray


def extents(matrix: SparseMatrix, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Where the entries of these rows start and stop."""
    pointers, vector = matrix.views[2], as_vector(rows)
    # A damaged stretch may look right from within, so much more is checked than is asked for, once.
    for number in set(np.unique(vector // _CHECKED_AT_ONCE).tolist()) - matrix.checked_stretches:
        with chunks.one_at_a_time(matrix, (number,)):
            if number not in matrix.checked_stretches:
                around = range(pointers.shape[0])[max(0, number * _CHECKED_AT_ONCE - 1) :][: _CHECKED_AT_ONCE + 3]
                values = _integers(matrix, "indptr", DenseColumn(pointers).read_now(around))
                _require_pointers(matrix, around[:-1], values[:-1], values[1:])
                matrix.checked_stretches.add(number)
    first, last = int(vector.min()), int(vector.max())
    if last - first < 8 * len(vector):
        between = DenseColumn(pointers).read_now(range(first, last + 2))
        values = between[rows_in(vector - first, vector - first + 2)]
    else:
        values = _stretches(pointers, vector, vector + 2)
    values = _integers(matrix, "indptr", values).astype(np.int64, copy=False)
    _require_pointers(matrix, vector, values[::2], values[1::2])
    return values[::2], values[1::2]


def _require_pointers(matrix: SparseMatrix, rows: Rows, starts: np.ndarray, stops: np.ndarray) -> None:
    length = matrix.views[0].shape[0]
    is_wrong = (starts < 0) | (stops < starts) | (stops > length) | ((as_vector(rows) == 0) & (starts > 0))
    if is_wrong.any():
        at = int(is_wrong.argmax())
        raise matrix.damaged(
            f"indptr must rise from 0 to at most {length:,}, the length of its data, but indptr[{rows[at]}] is "
            f"{starts[at]} and the next is {stops[at]}"
        )


def _integers(matrix: SparseMatrix, key: str, values: np.ndarray) -> np.ndarray:
    """Positions as integers. Some programs write them as floats."""
    if values.dtype.kind != "f":
        return values
    if (is_wrong := ~(np.abs(values) < 2**62) | (values != np.floor(values))).any():
        raise matrix.damaged(f"its {key} holds {values[is_wrong][0]}, which is no position")
    return values.astype(np.int64)


def checked_indices(matrix: SparseMatrix, key: str, values: np.ndarray, length: int) -> np.ndarray:
    indices = _integers(matrix, key, values)
    highest = int(indices.view(f"u{indices.itemsize}").max(initial=0))  # one pass: a negative one is very high
    if highest >= min(length, np.iinfo(indices.dtype).max + 1) and len(indices):
        wrong = indices.min() if indices.min() < 0 else indices.max()
        raise matrix.damaged(f"the index {wrong} in its {key} is out of range for the shape {matrix.stored_shape}")
    return indices


def read_entries(
    view: View,
    matrix: SparseMatrix,
    rows: Rows,
    starts: np.ndarray,
    stops: np.ndarray,
    room: tuple[np.ndarray | None, np.ndarray | None] = (None, None),
) -> Entries:
    """These rows' entries in the view's columns and dtype. `room` may take the columns and the values."""
    (data, indices, _), taken = matrix.views, view.axes[1]
    counts = stops - starts
    values = _stretches(data, starts, stops, room[1])
    columns = checked_indices(matrix, "indices", _stretches(indices, starts, stops, room[0]), matrix.shape[1])
    if taken != range(matrix.shape[1]):
        places = columns.astype(np.int64) - taken.start
        places, between = (places, 0) if taken.step == 1 else np.divmod(places, taken.step)
        kept = np.flatnonzero((places >= 0) & (places < len(taken)) & (between == 0))
        counts, columns, values = np.diff(np.searchsorted(kept, counts.cumsum()), prepend=0), places[kept], values[kept]
    if _has_repeats(counts, columns, len(taken)):
        places, values = summed(_places(counts, columns, len(taken)), values)
        counts, columns = np.bincount(places // len(taken), minlength=len(counts)), places % len(taken)
    if view.casts != (values.dtype,):
        values = converted(view, values, np.repeat(as_vector(rows), counts))
    return Entries(counts, columns, values)


def _stretches(view: View, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """These stretches of a vector, end to end, perhaps in `out`."""
    is_first = np.append(True, starts[1:] != stops[:-1])
    starts, stops = starts[is_first], stops[np.append(is_first[1:], True)]
    total, array = int((stops - starts).sum()), view.in_memory
    if array is not None:
        counters.count_read(total * array.itemsize)
        return _joined([array], starts, stops)[0].astype(view.dtype, copy=False)
    out = np.empty(total, view.dtype) if out is None or out.dtype != view.dtype else out
    if len(starts) > 1 and view.is_remote and not view.source.chunks:
        firsts, lengths, places = plan_reads(starts, stops, ON_A_SERVER.gap_bytes // view.dtype.itemsize)
        covered = _read_each(view, firsts, firsts + lengths, np.empty(lengths.sum(), view.dtype))
        out[...] = _joined([covered], places, places + stops - starts)[0]
        return out
    if len(starts) > 1 and total < _LONG_IN_A_FILE * len(starts):
        return DenseColumn(view).read_now(rows_in(starts, stops), out)
    return _read_each(view, starts, stops, out)


def _read_each(view: View, starts: np.ndarray, stops: np.ndarray, out: np.ndarray) -> np.ndarray:
    """`out`, filled by a read for each of these stretches."""
    column, done = DenseColumn(view), 0
    for start, stop in zip(starts.tolist(), stops.tolist()):
        column.read_now(range(start, stop), out[done : done + stop - start])
        done += stop - start
    return out


def _joined(arrays: list[np.ndarray], starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
    """The same stretches of each of some vectors in RAM, copied."""
    if (stops - starts).sum() < _LONG_IN_RAM * len(starts) or not all(array.flags.c_contiguous for array in arrays):
        positions = rows_in(starts, stops)
        return [array[positions] for array in arrays]
    # NumPy's concatenate lets go of the GIL for each stretch, and getting it back takes longer than the copy.
    parts = list(map(slice, starts.tolist(), stops.tolist()))
    return [np.frombuffer(b"".join(map(array.data.__getitem__, parts)), array.dtype) for array in arrays]


def _places(counts: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
    """The positions of the entries in the flat form of their dense rows."""
    size = len(counts) * width
    firsts = np.arange(0, size, width, np.uint32 if size < 2**32 else np.int64).repeat(counts)
    return np.add(firsts, columns, np.empty(len(firsts), np.intp), dtype=firsts.dtype, casting="unsafe")


def _has_repeats(counts: np.ndarray, columns: np.ndarray, width: int) -> bool:
    """Whether a row has a column twice. It needs no sort, which would take longer than all else."""
    edges, is_rising = np.append(0, counts.cumsum()), np.empty(len(columns) + 1, bool)
    np.greater(columns[1:], columns[:-1], out=is_rising[1:-1])
    is_rising[edges] = True
    if is_rising.all():
        return False
    step = max(1, _BYTES_AT_ONCE // width)
    for start in range(0, len(counts), step):
        some = counts[start : start + step]
        is_taken = np.zeros(len(some) * width, bool)
        is_taken[_places(some, columns[edges[start] : edges[start + len(some)]], width)] = True
        if np.count_nonzero(is_taken) < some.sum():
            return True
    return False


def summed(places: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each place once, ascending, with its values added in their order and dtype, as SciPy's `toarray` does."""
    distinct, numbers = np.unique(places, return_inverse=True)
    sums = np.zeros(len(distinct), values.dtype)
    with np.errstate(all="ignore"):
        np.add.at(sums, numbers, values)
    return distinct, sums


def make_dense(columns: np.ndarray, values: np.ndarray, starts: np.ndarray, stops: np.ndarray, out: np.ndarray) -> None:
    """Fill each row of the C-contiguous `out` with a stretch of the entries."""
    if not out.size:
        return
    counts, width = stops - starts, out.shape[1]
    step = max(1, _BYTES_AT_ONCE // out[0].nbytes)
    for first in range(0, len(out), step):
        rows = slice(first, first + step)
        some_columns, some_values = _joined([columns, values], starts[rows], stops[rows])
        places, flat = _places(counts[rows], some_columns, width), out[rows].reshape(-1)
        flat.view(np.uint8)[...] = 0
        flat[places] = some_values
