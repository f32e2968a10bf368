"""The checks of `weights=` and `epoch_size=`."""

from __future__ import annotations

import numbers
from typing import Any, Mapping

import numpy as np

from gpuslab.array.lazy import LazyArray
from gpuslab.array.opening import open_view
from gpuslab.common.arguments import whole_number
from gpuslab.common.ram import require_ram
from gpuslab.errors import ArgumentError
from gpuslab.sampling.draws import Draws

_LARGEST_EPOCH = 10**8
_BYTES_TO_LIST_A_ROW = 24
_ADVICE = "Pass a smaller epoch_size, and run through many epochs with steps()."


def checked_weights(given: Any, n_rows: int, storage_options: Mapping[str, Any] | None) -> np.ndarray:
    """A finite number from 0 for each row."""
    stored = _opened(given, storage_options)
    if stored.shape != (n_rows,) or stored.dtype.kind not in "biuf":
        raise ArgumentError(
            f"weights= must be a vector with one real number for each of the arrays' {n_rows:,} rows, also where rows= "
            f"chooses some. It is {stored.dtype} {stored.shape}."
        )
    weights = np.asarray(stored)
    if len(faulty := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ArgumentError(
            f"weights= must be finite and not negative, but that of row {faulty[0]} is {weights[faulty[0]]}. "
            "To leave a row out, give it 0."
        )
    return weights


def _opened(given: Any, storage_options: Mapping[str, Any] | None) -> LazyArray | np.ndarray:
    if type(given) is np.ndarray:
        return given
    if isinstance(given, (list, tuple, range)) and all(isinstance(each, numbers.Real) for each in given):
        try:
            return np.array(given, float)
        except OverflowError as error:
            raise ArgumentError(f"weights= must fit float64: {error}. Divide all by the same number.") from None
    try:
        return LazyArray(open_view(given, storage_options=storage_options))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"weights= must be a vector of numbers, or a file that holds one. {error}") from error


def choose_draws(n_rows: int, subset: np.ndarray | None, weights: np.ndarray | None, epoch_size: Any) -> Draws | None:
    """None where an epoch is one pass."""
    n_candidates = n_rows if subset is None else len(subset)
    size = n_candidates if epoch_size is None else whole_number(epoch_size, "epoch_size", 1)
    if n_candidates == 0 or (weights is None and size == n_candidates):
        return None
    if size > max(_LARGEST_EPOCH, 0 if weights is None else n_candidates):
        raise ArgumentError(f"An epoch's rows are listed, and epoch_size={size} is over {_LARGEST_EPOCH:,}. {_ADVICE}")
    require_ram(size * _BYTES_TO_LIST_A_ROW, f"The list of an epoch's {size:,} rows", _ADVICE)
    if weights is not None:
        weights = weights if subset is None else weights[subset]
        if not weights.any():
            among = "" if subset is None else " for the rows that rows= chooses"
            raise ArgumentError(f"weights= are all zero{among}, so no row can be drawn.")
    return Draws(n_candidates, size, weights)
