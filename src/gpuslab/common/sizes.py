"""Byte sizes and shapes, from and to text."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any, Sequence, Union

import humanfriendly

from gpuslab.errors import ArgumentError

KiB = 2**10
MiB = 2**20
GiB = 2**30
GOOD_READ_BYTES = 256 * KiB  # it decides the default order of rows, so it stays as it is

Size = Union[int, float, str]

# humanfriendly looks at a unit's first letter only, and would take "4 gallons".
_SIZE = re.compile(r"\s*\d+(\.\d+)?\s*([kmgtp]i?b?|b|bytes?)?\s*", re.IGNORECASE)


def percentage(size: Size) -> float | None:
    match = re.fullmatch(r"\s*(\d+(\.\d+)?)\s*%\s*", size) if isinstance(size, str) else None
    return float(match[1]) if match and float(match[1]) <= 100 else None


def parse_size(size: Size, name: str, whole: int = 0) -> int:
    """A positive number of bytes, or a percentage of `whole`. GB and g are powers of 1000; GiB and Gi of 1024."""
    nbytes = 0
    if (share := percentage(size)) is not None:
        nbytes = int(whole * share / 100)
    elif isinstance(size, str) and _SIZE.fullmatch(size):
        nbytes = int(humanfriendly.parse_size(re.sub(r"(?i)i\s*$", "iB", size)))
    elif isinstance(size, numbers.Real) and not isinstance(size, bool) and math.isfinite(size):
        nbytes = int(size)
    if nbytes < 1:
        raise ArgumentError(f"{name}={size!r} is not a size. Give a positive number of bytes, or text such as '3GiB'.")
    return nbytes


def parse_shape(shape: Any, name: str = "shape") -> tuple[int, ...]:
    """A shape from numbers, or from text such as "34126x187500" and "(34126, 250, 250, 3)"."""
    text = str(shape) if isinstance(shape, (str, numbers.Integral)) else ",".join(map(str, shape))
    lengths = re.split(r"\s*[x\N{MULTIPLICATION SIGN}*,]\s*", text.lower().strip("()[] ").rstrip(", "))
    # "34,126x187,500" has thousands separators, and would pass for four axes.
    if not all(re.fullmatch(r"[1-9]\d{0,17}", n) for n in lengths) or (
        "," in text and re.search(r"[^\d,()[\] ]", text)
    ):
        raise ArgumentError(f"{name}={shape!r} is not a shape. Give positive lengths, such as 250x250.")
    return tuple(map(int, lengths))


def format_size(nbytes: int, binary: bool = True) -> str:
    return humanfriendly.format_size(nbytes, binary=binary)


def c_strides(shape: Sequence[int], item_bytes: int = 1) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * item_bytes for axis in range(len(shape)))
