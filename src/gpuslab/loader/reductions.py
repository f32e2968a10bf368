"""NumPy's reductions, streamed a piece at a time."""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple

import numpy as np

from gpuslab.common.ram import require_ram
from gpuslab.common.sizes import MiB
from gpuslab.errors import WrongTypeError
from gpuslab.io.scan import scan
from gpuslab.pickles import stable_name
from gpuslab.sources.view import View

_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}


def reduce(view: View, name: str, axis: Any, out: np.ndarray | None, keepdims: bool, **options: Any) -> Any:
    """What `ndarray.<name>` gives. Floats are summed across rows in double precision."""
    if view.nbytes == 0:
        return getattr(np.empty(view.shape, view.dtype), name)(axis=axis, out=out, keepdims=keepdims, **options)
    # NumPy checks the arguments and names the result's dtype.
    trial = {**options, "ddof": 0} if "ddof" in options else options
    dtype = getattr(np.ones((1,) * len(view.shape), view.dtype), name)(axis=axis, keepdims=True, **trial).dtype
    rank = len(view.shape)
    axes = tuple(range(rank)) if axis is None else tuple(int(number) % rank for number in np.atleast_1d(axis))

    if 0 not in axes:
        result = _within_rows(view, name, axes, dtype, options)
    elif name in _COMBINE:
        result = _combined(view, name, axes, dtype)
    else:
        result = _moment(view, name, axes, options.get("ddof", 0))
    result = result.astype(dtype, copy=False)
    result = result if keepdims else result.squeeze(axes)
    if out is None:
        return result[()]
    out[...] = result
    return out


def _blocks(view: View) -> Iterator[np.ndarray]:
    step = max(1, 2 * MiB // view.row_bytes)  # a piece can be a whole band, and the temporaries are wider still
    for _, piece in scan(view):
        for start in range(0, len(piece), step):
            yield piece[start : start + step]


def _within_rows(view: View, name: str, axes: tuple[int, ...], dtype: np.dtype, options: dict[str, Any]) -> np.ndarray:
    shape = [1 if axis in axes else length for axis, length in enumerate(view.shape)]
    require_ram(math.prod(shape) * dtype.itemsize, f"This {name} of {view}", "Take it in batches: array[start:stop].")
    result, done = np.empty(shape, dtype), 0
    for block in _blocks(view):
        result[done : done + len(block)] = getattr(block, name)(axis=axes, keepdims=True, **options)
        done += len(block)
    return result


def _combined(view: View, name: str, axes: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    working = np.promote_types(dtype, np.float64) if name == "sum" and dtype.kind in "fc" else dtype
    combine = _COMBINE[name]
    parts = (combine.reduce(block, axis=axes, dtype=working, keepdims=True) for block in _blocks(view))
    result = next(parts)
    for part in parts:
        combine(result, part, out=result)
    return result


def _moment(view: View, name: str, axes: tuple[int, ...], ddof: float) -> np.ndarray:
    """Merges each block's mean and squared deviations, which stays accurate where a sum of squares cancels."""
    working = np.promote_types(view.dtype, np.float64)
    if name == "mean":
        return _combined(view, "sum", axes, working) / math.prod(view.shape[axis] for axis in axes)
    count, mean, squares = 0, np.zeros((), working), np.zeros(())
    for block in _blocks(view):
        added = math.prod(block.shape[axis] for axis in axes)
        block_mean = block.mean(axis=axes, dtype=working, keepdims=True)
        shift = block_mean - mean
        squares = squares + np.square(abs(block - block_mean)).sum(axis=axes, keepdims=True)
        squares += np.square(abs(shift)) * (count * added / (count + added))
        mean = mean + shift * (added / (count + added))
        count += added
    variance = squares / max(count - ddof, 0)
    return np.sqrt(variance) if name == "std" else variance


@stable_name
class Description(NamedTuple):
    """Each has the shape of a row. NaNs are counted, and left out of the other figures."""

    min: np.ndarray
    max: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    nans: np.ndarray


def describe(view: View, by_column: bool = True) -> Description:
    if view.dtype.kind == "c":
        raise WrongTypeError(f"{view} is complex, and has no least or largest value. Use mean() and std().")
    shape, axis = (view.shape[1:], 0) if by_column else ((), None)
    least, most, mean, squares = np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(shape), np.zeros(shape)
    count = np.zeros(shape, np.int64)
    with np.errstate(all="ignore"):
        for block in _blocks(view) if view.nbytes else ():
            least, most = np.fmin(least, np.fmin.reduce(block, axis)), np.fmax(most, np.fmax.reduce(block, axis))
            values, is_there = block.astype(np.float64), block == block
            added = is_there.sum(axis)
            block_mean = values.sum(axis, where=is_there) / np.maximum(added, 1)
            shift, weight = block_mean - mean, added / np.maximum(count + added, 1)
            squares = squares + np.square(values - block_mean).sum(axis, where=is_there) + shift**2 * count * weight
            mean, count = mean + shift * weight, count + added
        nans = (view.shape[0] if by_column else math.prod(view.shape)) - count
        return Description(least, most, np.where(count, mean, np.nan)[()], np.sqrt(squares / count), nans)
