"""Which values a figure spans, and which it marks as missing."""

from __future__ import annotations

import contextlib
from typing import NamedTuple, Sequence

import numpy as np

from gpuslab.sources.protocol import details_of
from gpuslab.sources.view import View

_FAR = 5  # times the spread of the other values
# Taken for fill values without being declared, in either sign, as are all from the largest on.
_USUAL_FILLS = (999, 9999, 99999, 999999, 32767, 32768, 65535, 2**31 - 1, 2**31, 2**32 - 1, 2**63)
_HUGE = 1e300  # counts as infinite, since a range would overflow
_MOST_SORTED = 2**18


class Scale(NamedTuple):
    low: float
    high: float
    fills: tuple[float, ...]  # stand for missing values

    def with_nans(self, values: np.ndarray) -> np.ndarray:
        """Floats, with NaN for all that is missing."""
        wide = values.astype(float)
        is_there = (np.abs(wide) < _HUGE) & ~np.isin(wide, self.fills)
        return np.where(is_there, values if values.dtype == np.float32 else wide, np.nan)

    def shares(self, values: np.ndarray) -> np.ndarray:
        """0 at `low`, and 1 at `high`."""
        return (self.with_nans(values).astype(float) - self.low) / (self.high - self.low)

    def __str__(self) -> str:
        digits = 3 + max(0, int(np.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        return " to ".join(f"{float(f'{end:.{digits}g}'):.{max(6, digits)}g}" for end in (self.low, self.high))


def declared_fills(view: View) -> list[float]:
    attributes, fills = details_of(view.source).attributes, []
    for name in ("_FillValue", "missing_value"):
        with contextlib.suppress(KeyError, OSError, OverflowError, TypeError, ValueError), np.errstate(all="ignore"):
            declared = np.ravel(attributes[name])
            stored = declared.astype(view.source.dtype if view.source.dtype.kind == "f" else float)
            fills += stored.astype(float).tolist()
    return fills


def scale_of(sample: np.ndarray, declared: Sequence[float], is_image: bool = False) -> Scale:
    """The range of all but the outermost values. An image keeps its type's usual range, where it fills some of that."""
    values = sample.ravel()
    if len(values) > _MOST_SORTED:
        values = values[np.random.default_rng(0).integers(len(values), size=_MOST_SORTED)]
    values, fills = values.astype(float), list(declared)
    values = values[(np.abs(values) < _HUGE) & ~np.isin(values, fills)]
    if not len(values):
        return Scale(0, 1, tuple(fills))
    if is_image and sample.dtype == np.uint8:
        most = values[values < 255].max(initial=0)
        is_mask = 0 < most <= 20 and sample.ndim == 3  # of classes, where 255 stands for none
        return Scale(0, most, (*fills, 255)) if is_mask else Scale(0, 255, tuple(fills))
    for _ in range(2):
        for end in (values.min(), values.max()):
            if _lies_apart(end, values):
                fills += [end] * _is_usual_fill(end)
                values = values[values != end]
    least, most = values.min(), values.max()
    for white in (1, 255) if is_image else ():
        if 0 <= least < white / 4 and (0.1 if white == 1 else 128) < most <= white:
            return Scale(0, white, tuple(fills))
    low, high = np.percentile(values, [0.5, 99.5])
    low, high = (low, high) if low < high else (least, most)
    margin = 0 if low < high else max(1, abs(low) / 100)
    return Scale(float(low - margin), float(high + margin), tuple(fills))


def _is_usual_fill(value: float) -> bool:
    return bool(int(abs(value)) in _USUAL_FILLS or abs(value) > _USUAL_FILLS[-1] or value == -99)


def _lies_apart(end: float, values: np.ndarray) -> bool:
    others = values[values != end]
    if not len(others):
        return False
    spread = np.ptp(np.percentile(others, [0.5, 99.5]))
    return bool(spread > 0 and np.abs(others - end).min() > _FAR * spread)
