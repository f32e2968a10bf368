"""Which values a figure spans, and which it marks as missing."""

from __future__ import annotations

import contextlib
from typing import NamedTuple, Sequence

import numpy as np

from gpuslab.sources.protocol import details_of
from gpuslab.sources.view import View

_FAR = 5  # times the spread of the other values
# Taken for fill values without being declared, as are all beyond 2**63. A sensor's 255 or 65,535 is a value.
_USUAL_FILLS = (999, 9999, 99999, 999999, -99, -999, -9999, -99999, -999999, -32767, -32768, 1 - 2**31, -(2**31))
_HUGE = 1e300  # counts as infinite, since a range would overflow
_MOST_SORTED = 2**18
_FEW_CLASSES, _MOST_CLASSES = 8, 64


class Scale(NamedTuple):
    """The values at the two ends of a panel's shades, and those that count as missing."""

    low: float
    high: float
    fills: tuple[float, ...]  # stand for missing values
    classes: tuple[float, ...] = ()  # all the values of a mask, which get evenly spaced shades
    is_clipping: bool = False  # some values lie beyond `low` and `high`

    def with_nans(self, values: np.ndarray) -> np.ndarray:
        """The values as floats, with NaN for those that are missing."""
        wide = values.astype(float)
        is_there = (np.abs(wide) < _HUGE) & ~np.isin(wide, self.fills)
        return np.where(is_there, values if values.dtype == np.float32 else wide, np.nan)

    def shares(self, values: np.ndarray) -> np.ndarray:
        """Each value's place on the scale: 0 at `low`, and 1 at `high`."""
        if self.classes:
            values = self.with_nans(values)
            return np.where(np.isnan(values), np.nan, np.searchsorted(self.classes, values) / (len(self.classes) - 1))
        return (self.with_nans(values).astype(float) - self.low) / (self.high - self.low)

    def __str__(self) -> str:
        if len(self.classes) > 2:
            return "the classes " + ", ".join(f"{each:.10g}" for each in self.classes)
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


def scale_of(drawn: np.ndarray, declared: Sequence[float], is_image: bool = False) -> Scale:
    """The range of all but the outermost values. An image keeps its type's usual range, where it fills some of that."""
    values, fills = _present(drawn.ravel(), declared)
    if not len(values):
        return Scale(0, 1, fills)
    least, most = float(values.min()), float(values.max())
    if is_image and (classes := _classes(drawn, values)):
        return Scale(least, most, fills, classes)
    if is_image and drawn.dtype == np.uint8:
        return Scale(0, 255, fills)
    for white in (1, 255) if is_image else ():
        if 0 <= least < white / 4 and (0.1 if white == 1 else 128) < most <= white:
            return Scale(0, white, fills)
    low, high = _middle(values)
    low, high = (low, high) if low < high else (least, most)
    margin = 0 if low < high else max(1, abs(low) / 100)
    return Scale(low - margin, high + margin, fills, is_clipping=least < low or most > high)


def _present(values: np.ndarray, declared: Sequence[float]) -> tuple[np.ndarray, tuple[float, ...]]:
    """The values that aren't missing, and the fill values: those declared, and usual ones far from all others."""
    fills = list(declared)
    if values.dtype.kind == "f":
        values = values[np.abs(values) < _HUGE if values.itemsize > 4 else np.isfinite(values)]
    values = values[~np.isin(values, fills)] if fills else values
    while len(values) and values.dtype.kind in "fi":
        ends = (values.min(), values.max())
        if (fill := next((end for end in ends if _is_usual_fill(end) and _lies_apart(end, values)), None)) is None:
            break
        fills.append(float(fill))
        values = values[values != fill]
    return values, tuple(fills)


def _is_usual_fill(value: float) -> bool:
    return int(value) in _USUAL_FILLS or abs(float(value)) >= 2**63


def _lies_apart(end: float, values: np.ndarray) -> bool:
    others = values[values != end]
    others = others[others != others.min()] if len(others) and _is_usual_fill(others.min()) else others
    others = others[others != others.max()] if len(others) and _is_usual_fill(others.max()) else others
    if not len(others):
        return abs(float(end)) != 999  # which is also the last of 1,000 classes
    low, high = _middle(others)
    gap = min(abs(float(end) - float(nearest)) for nearest in (others.min(), others.max()))
    return gap > _FAR * max(high - low, 1)


def _middle(values: np.ndarray) -> tuple[float, float]:
    """The ends of the middle 99%."""
    low, high = np.percentile(_some(values).astype(float), [0.5, 99.5])
    return float(low), float(high)


def _some(values: np.ndarray) -> np.ndarray:
    is_large = len(values) > _MOST_SORTED
    return values[np.random.default_rng(0).integers(len(values), size=_MOST_SORTED)] if is_large else values


def _classes(drawn: np.ndarray, values: np.ndarray) -> tuple[float, ...]:
    """The values of grey images that are masks: a few whole numbers, or more that are small or lie in flat regions."""
    is_grey = drawn.ndim == 3 or (drawn.shape[3] == 3 and (drawn == drawn[..., :1]).all())  # as `convert` writes it
    if not is_grey or len(np.unique(_some(values))) > _MOST_CLASSES:
        return ()
    classes = np.unique(values).astype(float)
    if not 1 < len(classes) <= _MOST_CLASSES or (classes % 1).any():
        return ()
    is_mask = len(classes) <= _FEW_CLASSES or classes[-1] < _MOST_CLASSES or _is_flat(drawn)
    return tuple(classes.tolist()) if is_mask else ()


def _is_flat(images: np.ndarray) -> bool:
    return images.shape[2] > 1 and bool(np.mean(images[:, :, 1:] == images[:, :, :-1]) > 0.75)
