"""Whether the values of two shards mean the same."""

from __future__ import annotations

import itertools
import re
from typing import Any, Sequence

import numpy as np

from gpuslab.errors import UnreadableError
from gpuslab.sources.names import plain_text
from gpuslab.sources.protocol import Source, details_of, dtype_metadata
from gpuslab.sources.wrappers.annotations import Labels, axis_labels, axis_names
from gpuslab.sources.wrappers.cf_encoding import meaning_of

_FLAGS = ("flag_values", "flag_masks", "flag_meanings")
_FLOAT32_ROUNDING = 2**-22
_SPELLINGS = {
    "standard": "gregorian standard",
    "noleap": "365_day",
    "all_leap": "366_day",
    "K": "kelvin degk deg_k degree_k degrees_k",
    "degC": "celsius degc deg_c degree_c degrees_c degree_celsius degrees_celsius \N{DEGREE SIGN}c",
    "degrees_north": "degree_north degree_n degrees_n",
    "degrees_east": "degree_east degree_e degrees_e",
    "m": "meter metre",
    "kg": "kilogram",
    "Pa": "pascal",
    "%": "percent",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    "d": "day",
}
_USUAL = {other + end: usual for usual, others in _SPELLINGS.items() for other in others.split() for end in ("", "s")}


class ShardCheck:
    """What the first shard says of its values. Another may differ in spelling, and in its attributes' dtypes."""

    def __init__(self, source: Source, sample_axis: int, taken: Sequence[range] | None = None) -> None:
        """`taken` has the positions along each axis, where the user has chosen columns."""
        details = details_of(source)
        self._name, self._meaning = source.name, meaning_of(details, source.dtype)
        self._labels = [Labels(name, _listed(details.attributes.get(name))) for name in _FLAGS]
        for name, usual in (("units", ""), ("calendar", "standard")):
            self._labels.append(Labels(name, plain_text(details.attributes.get(name, usual)).strip()))
        if members := dtype_metadata(source.dtype).get("enum"):
            self._labels.append(Labels("its enum", [f"{name}={members[name]}" for name in sorted(members)]))
        along_axes = axis_labels(details, sample_axis, source.name)
        if taken is None:
            self._labels += [*axis_names(details, sample_axis), *along_axes]
        elif sample_axis == 0:
            for what, values, axis in along_axes:
                if axis is not None and values is not None and len(values) == source.shape[axis]:
                    self._labels.append(Labels(what, np.asarray(values)[taken[axis]]))

    def require_same_packing(self, other: ShardCheck) -> None:
        """Raises unless both are packed alike, as values that are given as stored must be."""
        mine, theirs = self._meaning, other._meaning
        numbers = [(getattr(mine, name), getattr(theirs, name)) for name in ("scale", "offset", "low", "high")]
        is_missing_alike = (set(mine.missing), mine.retyped) == (set(theirs.missing), theirs.retyped)
        if not (is_missing_alike and all(itertools.starmap(_alike, numbers))):
            raise UnreadableError(
                f"{other._name} has another packing than {self._name} ({theirs} against {mine}). Leave unpack=False "
                "out, which gives each its own packing."
            )

    def require_same_labels(self, other: ShardCheck) -> None:
        theirs = {what: values for what, values, _ in other._labels}
        for what, values, _ in self._labels:
            if what in theirs and (difference := _difference(theirs[what], values)):
                raise UnreadableError(
                    f"{other._name} differs from {self._name} in {what}: {difference}. So their rows can't be joined. "
                    "Open them apart, or correct the file if they mean the same."
                )


def _listed(attribute: Any) -> list[object]:
    """An attribute's numbers, or its words."""
    entries = [] if attribute is None else np.ravel(attribute).tolist()
    return [part for entry in entries for part in (plain_text(entry).split() if _is_text(entry) else [entry])]


def _is_text(value: object) -> bool:
    return isinstance(value, (bytes, str))


def _difference(one: Any, other: Any) -> str | None:
    """The first difference between two labels' values, in words."""
    if one is None or other is None:
        return None if one is other else "one of them can't be read"
    if isinstance(one, str):
        return None if _usual_spelling(one) == _usual_spelling(other) else f"{one!r} against {other!r}"
    one, other = (_comparable(np.ravel(each)) for each in (one, other))
    if len(one) != len(other):
        return f"{len(one):,} entries against {len(other):,}"
    if "f" in (one.dtype.kind, other.dtype.kind) and "O" not in (one.dtype.kind, other.dtype.kind):
        is_same = np.isclose(one, other, rtol=_FLOAT32_ROUNDING, atol=0, equal_nan=True)
        if one.itemsize == other.itemsize == 8 and len(steps := np.diff(np.unique(one[np.isfinite(one)]))):
            is_same &= ~(abs(one - other) > steps.min() / 1000)  # far from zero, float32's rounding is whole cells
    else:
        is_same = one.astype(object) == other.astype(object)
    if is_same.all():
        return None
    at = int(is_same.argmin())
    return f"entry {at:,} is {one[at : at + 1].tolist()[0]!r} against {other[at : at + 1].tolist()[0]!r}"


def _comparable(values: np.ndarray) -> np.ndarray:
    return values if values.dtype.kind in "biuf" else np.array(list(map(plain_text, values.tolist())), object)


def _alike(a: float | None, b: float | None) -> bool:
    """Whether they are one number, as 0.1 is in float32, in float64, and widened from one to the other."""
    if a is None or b is None or a == b:
        return a == b
    with np.errstate(over="ignore"):
        narrow = np.float32(a)
    is_float = not isinstance(a, int) and not isinstance(b, int)
    return is_float and {float(a), float(b)} <= {float(narrow), float(str(narrow))}


def _usual_spelling(text: str) -> list[object]:
    """A unit's factors and its date of origin, in which the commonest spellings agree. Others count as other units."""
    unit, _, origin = _USUAL.get(text.lower(), text).partition(" since ")
    factors: list[tuple[str, int]] = []
    for divides, word, power in re.findall(r"(/?)\s*([^\s/*^.\d-]+|\d[\d.]*)(?:\^|\*\*)?(-?\d+)?", unit):
        factors.append((_USUAL.get(word.lower(), word), int(power or 1) * (-1 if divides else 1)))
    # A date's trailing zeros are its time of day, and its zone.
    date = [float(number) for number in re.findall(r"(?:(?<=\s)-|(?<=:\d\d)-)?\d+\.?\d*", f" {origin}")]
    return [*(factors if "(" in unit else sorted(factors)), *np.trim_zeros(date, "b")]
