"""Which of NumPy's operations stay lazy, and the RAM that the others need.

NumPy itself checks the arguments and names the result's dtype and shape, on a stand-in for the array.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Literal, Mapping, Sequence

import numpy as np

from gpuslab.array.indexing import LAZY_WAYS
from gpuslab.common.ram import require_ram
from gpuslab.common.rows import checked
from gpuslab.errors import ArgumentError, RowIndexError
from gpuslab.sources.derived import prepared
from gpuslab.sources.derived.steps import Step
from gpuslab.sources.view import View, numeric_dtype

Change = Callable[[View], View]
MemoryOrder = Literal["K", "A", "C", "F"]
Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]

_WRITING_FUNCTIONS = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)
OPERATOR_OF = {
    np.add: "add",
    np.subtract: "sub",
    np.multiply: "mul",
    np.true_divide: "truediv",
    np.power: "pow",
    np.floor_divide: "floordiv",
    np.remainder: "mod",
    np.negative: "neg",
    np.positive: "pos",
    np.absolute: "abs",
}


def blank(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array of ones that takes no memory."""
    return np.broadcast_to(np.ones((), dtype), shape)


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" and dtype.isnative


def arithmetic(
    shape: tuple[int, ...],
    dtype: np.dtype,
    name: str,
    operands: Sequence[object],
    is_reflected: bool,
    trial: Callable[[np.ndarray], np.ndarray],
) -> Change | None:
    """The change that an operator makes, or None if its operand differs by row. `trial` does it on an ndarray."""
    arrays = [np.asarray(each) for each in operands]
    for array in arrays:
        lengths = zip(array.shape[::-1], (1, *shape[1:])[::-1])
        if array.dtype.kind not in "biufc" or array.ndim > len(shape) or any(n not in (1, own) for n, own in lengths):
            return None
    with np.errstate(all="ignore"):
        result = trial(np.ones((1,) * len(shape), dtype)).dtype
        if not is_numeric(result) or (dtype.kind == "c" and result.kind != "c"):
            return None
        result = numeric_dtype(result)
        operand = np.array(arrays[0], result, order="C", ndmin=len(shape)) if arrays else None
    step = Step(name, result, operand, is_reflected)
    return lambda view: prepared.computed(prepared.cast(view, result), (step,))


def writes_to_first(function: object, arguments: Sequence[object], options: Mapping[str, object]) -> bool:
    """Whether this call of one of NumPy's functions changes its first argument."""
    if function is np.nan_to_num:
        return not (arguments[1] if len(arguments) > 1 else options.get("copy", True))
    return function in _WRITING_FUNCTIONS


def filled(out: np.ndarray, result: np.ndarray) -> np.ndarray:
    """The array that was given as `out=`, with the result in it."""
    if out.shape != result.shape:
        raise ArgumentError(f"out= has the shape {out.shape}, but the result has {result.shape}.")
    out[...] = result
    return out


def row_numbers(rows: object, n_rows: int) -> np.ndarray:
    """A new vector of the rows that a slice, a mask or a vector names."""
    index = np.arange(*rows.indices(n_rows)) if isinstance(rows, slice) else np.array(rows)
    if index.ndim != 1 or (index.size and index.dtype.kind not in "biu"):
        raise RowIndexError(f"subset takes a vector of row numbers or of bools, not {index.dtype} {index.shape}.")
    if index.dtype == bool and len(index) != n_rows:
        raise RowIndexError(f"subset was given a mask of {len(index):,} values, but the array has {n_rows:,} rows.")
    return np.flatnonzero(index) if index.dtype == bool else checked(index, n_rows)


def require_room(what: str, views: Sequence[View], result_bytes: int) -> None:
    """Raise before anything is read, unless these views and what is made of them fit in RAM together."""
    require_ram(sum(view.nbytes for view in views) + result_bytes, f"{what} of {views[0]}", LAZY_WAYS)


def broadcast_bytes(function: Callable[..., object], inputs: Sequence[Any]) -> int:
    """The size of an elementwise function's result. 0 where NumPy will refuse the inputs, or leave them to others."""
    if not all(np.isscalar(each) or isinstance(getattr(each, "dtype", None), np.dtype) for each in inputs):
        return 0
    try:
        small = [np.ones(1, each.dtype) if np.ndim(each) else each for each in inputs]
        with np.errstate(all="ignore"):
            return math.prod(np.broadcast_shapes(*map(np.shape, inputs))) * np.asarray(function(*small)).nbytes
    except (TypeError, ValueError, OverflowError):
        return 0


def method_bytes(view: View, name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> int:
    """The size of the result of one of ndarray's methods, where that is as large as the array."""
    size = math.prod(view.shape)
    if name == "repeat":
        return int(view.nbytes * np.mean(arguments[0] if arguments else options.get("repeats", 1))) if size else 0
    if name in ("argsort", "cumprod", "cumsum", "astype"):
        return size * getattr(np.ones((1,) * len(view.shape), view.dtype), name)(*arguments, **options).itemsize
    return view.nbytes if name in ("clip", "flatten", "round", "tobytes", "tolist") else 0
