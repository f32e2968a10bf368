"""Whether the values of two shards mean the same."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from gpuslab.errors import UnreadableError, warn_once
from gpuslab.sources.meaning import Meaning, labels_of, meaning_of
from gpuslab.sources.options import Opened
from gpuslab.sources.protocol import details_of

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


class Agreement:
    """What the first shard says of its values. Another may differ in spelling, and in its attributes' dtypes."""

    def __init__(self, opened: Opened, is_unpacked: bool) -> None:
        details = details_of(opened.source)
        self._name, self._is_unpacked = opened.source.name, is_unpacked
        self._meaning = Meaning() if is_unpacked else meaning_of(details, opened.source.dtype)
        self._key = re.sub(r"\d+", "0", opened.key or "")  # shards may be numbered inside too
        self._labels = labels_of(details.attributes)
        self.difference: str | None = None  # the latest that was warned of

    def check(self, opened: Opened) -> None:
        """Refuses another name or packing. Warns of the rest, which may be harmless, as only the user can tell."""
        other = Agreement(opened, self._is_unpacked)
        mine, theirs = self._meaning, other._meaning
        is_missing_alike = set(mine.missing) == set(theirs.missing)
        is_packed_alike = _alike(mine.scale, theirs.scale) and _alike(mine.offset, theirs.offset)
        if self._key != other._key or not is_packed_alike or not (is_missing_alike or mine.fill == theirs.fill):
            cure = "with unpack=True, which gives each its own packing" if self._key == other._key else "apart"
            raise UnreadableError(
                f"{other._name} is no shard of the same array as {self._name}: it has another name or packing "
                f"({other._described()} against {self._described()}). Open them {cure}."
            )
        differences = {
            name: f"{name} ({other._labels[name]!r} against {label!r})"
            for name, label in self._labels.items()
            if _usual_spelling(label) != _usual_spelling(other._labels[name])
        }
        are_bounds_alike = _alike(mine.low, theirs.low) and _alike(mine.high, theirs.high)
        if not (is_missing_alike and are_bounds_alike and mine.retyped == theirs.retyped):
            differences["values"] = f"what its values mean ({other._described()} against {self._described()})"
        if differences:
            self.difference = f"{other._name} differs from {self._name} in {' and '.join(differences.values())}"
            cure = "with unpack=True" if list(differences) == ["values"] else "apart"
            warn_once(
                f"{self.difference}, and gpuslab joins their values as they are. "
                f"Open them {cure}, unless they mean the same.",
                about=f"the {list(differences)} of the shards after {self._name}",
            )

    def _described(self) -> str:
        meaning = self._meaning
        return f"{' and '.join(meaning.names)}: {meaning.advice()}" if meaning.names else "plain values"


def _alike(a: Any, b: Any) -> bool:
    """0.1 is the same number in float32, in float64, and widened from one to the other."""
    if a is None or b is None or a == b:
        return a == b
    with np.errstate(over="ignore"):
        narrow = np.float32(a)
    is_float = not isinstance(a, int) and not isinstance(b, int)
    return is_float and {float(a), float(b)} <= {float(narrow), float(str(narrow))}


def _usual_spelling(text: str) -> list[Any]:
    """Knows the commonest only. An unknown one costs a warning."""
    unit, _, origin = _USUAL.get(text.lower(), text).partition(" since ")
    factors: list[Any] = []
    for divides, word, power in re.findall(r"(/?)\s*([^\s/*^.\d-]+|\d[\d.]*)(?:\^|\*\*)?(-?\d+)?", unit):
        factors.append((_USUAL.get(word.lower(), word), int(power or 1) * (-1 if divides else 1)))
    # A date's trailing zeros are its time of day, and its zone.
    date = [float(number) for number in re.findall(r"(?:(?<=\s)-|(?<=:\d\d)-)?\d+\.?\d*", f" {origin}")]
    return [*(factors if "(" in unit else sorted(factors)), *np.trim_zeros(date, "b")]
