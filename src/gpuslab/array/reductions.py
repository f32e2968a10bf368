"""NumPy's reductions, streamed a piece at a time."""

from __future__ import annotations

import math
from typing import Any, Iterator, Mapping, NamedTuple, Optional, Tuple, Union

import numpy as np

from gpuslab.array.operations import filled
from gpuslab.common.moments import Moments
from gpuslab.common.ram import require_ram
from gpuslab.common.shown import as_html, as_text
from gpuslab.common.sizes import MiB
from gpuslab.errors import ArgumentError, WrongTypeError
from gpuslab.io.scan import scan
from gpuslab.pickles import stable_name
from gpuslab.sources.view import View

Axes = Optional[Union[int, Tuple[int, ...]]]

_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}


def reduce(view: View, name: str, axis: Axes, out: np.ndarray | None, keepdims: bool, **options: Any) -> Any:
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
    return result[()] if out is None else filled(out, result)


def _blocks(view: View) -> Iterator[np.ndarray]:
    step = max(1, 2 * MiB // view.row_bytes)  # a piece can be a whole band, and the temporaries are wider still
    for _, piece in scan(view):
        for start in range(0, len(piece), step):
            yield piece[start : start + step]


def _within_rows(
    view: View, name: str, axes: tuple[int, ...], dtype: np.dtype, options: Mapping[str, object]
) -> np.ndarray:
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
    working = np.promote_types(view.dtype, np.float64)
    if name == "mean":
        return _combined(view, "sum", axes, working) / math.prod(view.shape[axis] for axis in axes)
    total = Moments(np.zeros(()), np.zeros((), working), 0)
    for block in _blocks(view):
        mean = block.mean(axis=axes, dtype=working, keepdims=True)
        squares = np.square(abs(block - mean)).sum(axis=axes, keepdims=True)
        total = total.pooled(Moments(squares, mean, math.prod(block.shape[axis] for axis in axes)))
    variance = total.squares / max(total.n_values - ddof, 0)
    return np.sqrt(variance) if name == "std" else variance


@stable_name
class Description(NamedTuple):
    """An array's figures, each with the axes that weren't reduced. NaNs are counted, and left out of the others."""

    min: np.ndarray
    max: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    nans: np.ndarray

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def describe(view: View, axis: Axes) -> Description:
    if view.dtype.kind == "c":
        raise WrongTypeError(f"{view} is complex, and has no least or largest value. Use mean() and std().")
    axes = _reduced_axes(view, axis)
    shape = [1 if each in axes else length for each, length in enumerate(view.shape)]
    require_ram(math.prod(shape) * 8 * len(Description._fields), f"This description of {view}", "Reduce more axes.")
    least, most, mean, squares = np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(shape), np.zeros(shape)
    count, done = np.zeros(shape, np.int64), 0
    with np.errstate(all="ignore"):
        for block in _blocks(view) if view.nbytes else ():
            at = slice(None) if 0 in axes else slice(done, done + len(block))
            np.fmin(least[at], np.fmin.reduce(block, axes, keepdims=True), out=least[at])
            np.fmax(most[at], np.fmax.reduce(block, axes, keepdims=True), out=most[at])
            so_far = Moments(squares[at], mean[at], count[at])
            squares[at], mean[at], count[at] = so_far.pooled(_moments_without_nans(block, axes))
            done += len(block)
        mean[count == 0] = np.nan
        std = np.sqrt(np.divide(squares, count, out=squares), out=squares)
    nans = np.subtract(math.prod(view.shape[each] for each in axes), count, out=count)
    return Description(*(figure.squeeze(axes)[()] for figure in (least, most, mean, std, nans)))


def _reduced_axes(view: View, axis: Axes) -> tuple[int, ...]:
    rank = len(view.shape)
    given = range(rank) if axis is None else axis if isinstance(axis, (tuple, list)) else [axis]
    if any(isinstance(each, bool) or not isinstance(each, (int, np.integer)) for each in given):
        raise WrongTypeError(f"axis={axis!r} is not an integer, a tuple of integers or None.")
    axes = {int(each) % rank for each in given if -rank <= each < rank}
    if len(axes) < len(given):
        raise ArgumentError(f"axis={axis!r} repeats an axis, or names one that {view} doesn't have.")
    return tuple(axes)


def _moments_without_nans(block: np.ndarray, axes: tuple[int, ...]) -> Moments:
    values, is_nan = block.astype(np.float64), block != block
    count = math.prod(block.shape[each] for each in axes)
    if has_nans := is_nan.any():
        count -= is_nan.sum(axes, keepdims=True)
        np.putmask(values, is_nan, 0)
    mean = values.sum(axes, keepdims=True) / np.maximum(count, 1)
    values -= mean
    if has_nans:
        np.putmask(values, is_nan, 0)
    return Moments(np.square(values, out=values).sum(axes, keepdims=True), mean, count)
