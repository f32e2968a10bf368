"""Which values a figure spans, and which it marks as missing."""

from __future__ import annotations

import contextlib
from typing import NamedTuple, Sequence

import numpy as np

from gpuslab.sources.protocol import details_of
from gpuslab.sources.view import View

_FAR = 5  # times the spread of the other values
_LEAST_FILL = 99  # in magnitude, of a value that is taken for a fill value without being declared as one
_MOST_SORTED = 2**18


class Scale(NamedTuple):
    low: float
    high: float
    fills: tuple[float, ...]  # stand for missing values

    def with_nans(self, values: np.ndarray) -> np.ndarray:
        """Floats, with NaN for all that is missing."""
        values = values.astype(float)
        return np.where(np.isfinite(values) & ~np.isin(values, self.fills), values, np.nan)

    def shares(self, values: np.ndarray) -> np.ndarray:
        """0 at `low`, and 1 at `high`."""
        return (self.with_nans(values) - self.low) / (self.high - self.low)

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
    values = values[np.isfinite(values) & ~np.isin(values, fills)]
    if not len(values):
        return Scale(0, 1, tuple(fills))
    if is_image and sample.dtype == np.uint8 and (values.max() > 20 or sample.shape[-1] == 3):  # else a mask's classes
        return Scale(0, 255, tuple(fills))
    for _ in range(2):
        for end in (values.min(), values.max()):
            if _lies_apart(end, values):
                fills += [end] * bool(abs(end) >= _LEAST_FILL and (values == end).sum() > 1)
                values = values[values != end]
    least, most = values.min(), values.max()
    for white in (1, 255) if is_image else ():
        if 0 <= least < white / 4 and (0.1 if white == 1 else 128) < most <= white:
            return Scale(0, white, tuple(fills))
    low, high = np.percentile(values, [0.5, 99.5])
    low, high = (low, high) if low < high else (least, most)
    margin = 0 if low < high else max(1, abs(low) / 100)
    return Scale(float(low - margin), float(high + margin), tuple(fills))


def _lies_apart(end: float, values: np.ndarray) -> bool:
    others = values[values != end]
    if not len(others):
        return False
    spread = np.ptp(np.percentile(others, [0.5, 99.5]))
    return bool(spread > 0 and np.abs(others - end).min() > _FAR * spread)
