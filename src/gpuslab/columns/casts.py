"""Converting stored values to the requested dtype without changing what they mean."""

from __future__ import annotations

from typing import Iterable, cast

import numpy as np

from gpuslab.common.rows import Rows
from gpuslab.errors import ArgumentError
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.missing import MissingCheck

_COMPARED_AT_ONCE = 2**17  # values, so that they stay in the cache and a misfit is soon found


def converted(view: View, values: np.ndarray, stored_rows: Rows) -> np.ndarray:
    """`values` after each of the view's casts that could change one. Assigning the result does any other."""
    if view.must_check:  # only now, so that a missing value's neighbours in a chunk can be read
        values = cast(MissingCheck, view.source).checked(values, stored_rows)
    for dtype in view.casts:
        if not np.can_cast(values.dtype, dtype):
            values = checked_cast(values, dtype, view.source.name, stored_rows)
        elif dtype is not view.dtype:
            values = values.astype(dtype)
    return values


def checked_cast(values: np.ndarray, dtype: np.dtype, name: str, stored_rows: Rows) -> np.ndarray:
    to_real = values.dtype.kind == "c" and dtype.kind != "c"
    with np.errstate(all="ignore"):
        result = (values.real if to_real else values).astype(dtype)
        if dtype.kind in "fc":
            changed = np.isinf(result)
            if changed.any():
                changed &= np.isfinite(values)
        else:
            # The second test catches what a comparison in float64 hides, such as -1 against the largest uint64.
            changed = (result != values) | (result.astype(values.dtype) != values)
        if to_real:
            changed |= values.imag != 0
    if changed.any():
        where = np.unravel_index(changed.argmax(), changed.shape)
        raise ArgumentError(
            f"Row {stored_rows[int(where[0])]} of {name} holds {values[where]}, which {dtype} can't hold. "
            "Choose a dtype that can, or cast in the graph if the change is meant."
        )
    return result


def narrowed(values: np.ndarray, dtypes: Iterable[np.dtype]) -> np.ndarray:
    """The values, C-contiguous, in the narrowest of `dtypes` that gives each back bit for bit, or else in their own."""
    values = np.require(values, values.dtype.name, ["C", "A"])
    flat, bits = values.reshape(-1), f"u{min(8, values.itemsize)}"
    for dtype in sorted(dict.fromkeys(dtypes), key=lambda dtype: dtype.itemsize):
        if dtype.itemsize >= values.itemsize or values.dtype.kind == "c" or not np.can_cast(dtype, values.dtype):
            continue
        narrow = np.empty(flat.shape, dtype)
        for start in range(0, flat.size, _COMPARED_AT_ONCE):
            part, own = flat[start : start + _COMPARED_AT_ONCE], narrow[start : start + _COMPARED_AT_ONCE]
            with np.errstate(all="ignore"):
                own[...] = part
            if not np.array_equal(own.astype(values.dtype).view(bits), part.view(bits)):
                break
        else:
            return narrow.reshape(values.shape)
    return values
