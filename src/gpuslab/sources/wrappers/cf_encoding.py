"""The attributes that change what stored values mean, by the conventions of netCDF, CF and xarray."""

from __future__ import annotations

import base64
import contextlib
import functools
import math
import struct
from typing import Any, Iterator, Mapping, NamedTuple, Sequence, Union

import numpy as np

from gpuslab.sources.names import plain_text
from gpuslab.sources.protocol import Details
from gpuslab.sources.wrappers.annotations import is_categorical

Number = Union[int, float, np.integer, np.floating]

ATTRIBUTES = (
    *("scale_factor", "add_offset", "_Unsigned", "_FillValue", "missing_value"),
    *("valid_range", "valid_min", "valid_max"),
)
DEFAULT_FILL = "netCDF's default fill value"
_ARRAY_FILL = "a fill value"  # of the array itself, not in an attribute
_NO_CATEGORY = "AnnData's code for no category"
_DEFAULT_FILLS = {
    "i1": -127,
    "i2": -32767,
    "i4": -2147483647,
    "i8": -9223372036854775806,
    "u1": 255,
    "u2": 65535,
    "u4": 4294967295,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


def default_fill(dtype: np.dtype) -> Number | None:
    """What netCDF gives for a value that was never written, or written as masked. None for a dtype that it lacks."""
    value = _DEFAULT_FILLS.get(dtype.str[1:])
    return None if value is None else dtype.type(value)


class CFEncoding(NamedTuple):
    """How to get from stored values to meant ones. Numbers that are compared with values are in the values' dtype."""

    names: tuple[str, ...] = ()  # of what says so
    retyped: str | None = None  # the dtype of the other sign
    fill: tuple[Number, ...] = ()  # _FillValue
    missing: tuple[Number, ...] = ()  # all the values that stand for a missing one
    low: Number | None = None
    high: Number | None = None
    are_bounds_unpacked: bool = False
    scale: Number = 1
    offset: Number = 0

    @property
    def is_packed(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def tests(self, stored: np.ndarray, unpacked: np.ndarray) -> list[np.ndarray]:
        """Masks of the missing values."""
        bounded = unpacked if self.are_bounds_unpacked else stored
        tests = [stored == value for value in self.missing]
        if self.low is not None:
            tests.append(bounded < self.low)
        if self.high is not None:
            tests.append(bounded > self.high)
        return tests

    def __str__(self) -> str:
        parts = [f"x * {self.scale} + {self.offset}"] if self.is_packed else []
        if self.retyped:
            parts.append(f"as {self.retyped}")
        parts += [f"{value} is missing" for value in self.missing]
        parts += [f"valid {word} {at}" for word, at in (("from", self.low), ("up to", self.high)) if at is not None]
        return f"{' and '.join(self.names)}: {', '.join(parts)}" if self.names else "plain values"


def meaning_of(details: Details, dtype: np.dtype, with_default_fill: bool = False) -> CFEncoding:
    """The encoding that an array's attributes and fill value declare for values of this dtype."""
    attributes, is_retyped = details.attributes, _is_retyped(details, dtype)
    meant = np.dtype(f"{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}") if is_retyped else dtype
    as_values = functools.partial(_as_values, dtype=meant, is_retyped=is_retyped)
    # As floats, or small integers would overflow.
    packing = {
        name: value if isinstance(value, np.floating) else float(value)
        for name, neutral in (("scale_factor", 1), ("add_offset", 0))
        for value in numbers_in(attributes.get(name))[:1]
        if value != neutral
    }
    missing = {name: as_values(attributes.get(name)) for name in ("_FillValue", "missing_value")}
    bounds = _bounds_of(attributes, meant, is_retyped, packing)

    names = ["_Unsigned"] if is_retyped else []
    names += [*packing, *(name for name, values in missing.items() if values), *bounds.names]
    if "_FillValue" not in attributes:
        if with_default_fill or (names and reserves_default_fill(details, dtype)):
            name, value = DEFAULT_FILL, default_fill(dtype)
        elif follows_default_fill(details, dtype) and numbers_in(details.fill_value) == [default_fill(dtype)]:
            name, value = DEFAULT_FILL, None  # nobody chose it
        else:
            # xarray keeps _FillValue there in Zarr 2. Every writer puts 0 there unasked.
            is_meant = any(numbers_in(details.fill_value)) and ("_ARRAY_DIMENSIONS" in attributes or packing)
            name, value = _ARRAY_FILL, details.fill_value if is_meant else None
        missing[name] = as_values(value)
        names += [name] * len(missing[name])
    if dtype.kind == "i" and is_categorical(details):
        missing[_NO_CATEGORY], names = [-1], [*names, _NO_CATEGORY]
    return CFEncoding(
        tuple(names),
        meant.name if is_retyped else None,
        tuple(missing["_FillValue"]),
        tuple(dict.fromkeys(value for values in missing.values() for value in values)),
        bounds.low,
        bounds.high,
        bounds.are_unpacked,
        packing.get("scale_factor", 1),
        packing.get("add_offset", 0),
    )


class _Bounds(NamedTuple):
    """The range of the valid values."""

    names: list[str]  # of the attributes that give it; empty if it excludes nothing
    low: Number | None
    high: Number | None
    are_unpacked: bool


def _bounds_of(
    attributes: Mapping[str, Any], dtype: np.dtype, is_retyped: bool, packing: Mapping[str, Number]
) -> _Bounds:
    as_values = functools.partial(_as_values, dtype=dtype, is_retyped=is_retyped)
    limits: Sequence[Number | None] = _bounds_in(attributes.get("valid_range"))
    names = ["valid_range"]
    if len(limits) != 2:
        ends = {name: _bounds_in(attributes.get(name)) for name in ("valid_min", "valid_max")}
        limits = [numbers[0] if numbers else None for numbers in ends.values()]
        names = [name for name, numbers in ends.items() if numbers]
    # Some centres give a packed variable's bounds in its unpacked units, as floats.
    are_unpacked = bool(packing) and any(isinstance(at, (float, np.floating)) and not as_values(at) for at in limits)
    if not are_unpacked and _are_ambiguous(limits, dtype, packing):  # xarray applies no bounds at all
        limits = [None, None]
    low, high = (at if are_unpacked else next(iter(as_values(at)), at) for at in limits)
    widest = np.iinfo(dtype) if dtype.kind in "iu" and not are_unpacked else None
    low = None if low is None or low <= (widest.min if widest else -math.inf) else low
    high = None if high is None or high >= (widest.max if widest else math.inf) else high
    return _Bounds([] if low is None and high is None else names, low, high, are_unpacked)


def _is_retyped(details: Details, dtype: np.dtype) -> bool:
    return (dtype.kind, _text(details.attributes.get("_Unsigned", "")).lower()) in (("i", "true"), ("u", "false"))


def follows_default_fill(details: Details, dtype: np.dtype) -> bool:
    """Whether netCDF's default fill value marks missing values here: in a netCDF variable, or in a copy of one."""
    if default_fill(dtype) is None or "_FillValue" in details.attributes:
        return False
    # The largest unsigned number is anybody's choice.
    return details.is_netcdf or (dtype.kind != "u" and numbers_in(details.fill_value) == [default_fill(dtype)])


def reserves_default_fill(details: Details, dtype: np.dtype) -> bool:
    """Whether no true value equals it. Bytes use their whole range, and with the other sign it lies in the middle."""
    return dtype.itemsize > 1 and follows_default_fill(details, dtype) and not _is_retyped(details, dtype)


def has_default_filled_gaps(details: Details, dtype: np.dtype) -> bool:
    return follows_default_fill(details, dtype) and details.has_known_gaps()


def without_meaning(details: Details) -> Details:
    """The details less the attributes that have been applied, so that a copy isn't unpacked again."""
    return details._replace(attributes=_OtherAttributes(details.attributes), fill_value=None, is_netcdf=False)


def _are_ambiguous(limits: Sequence[Number | None], dtype: np.dtype, packing: Mapping[str, Number]) -> bool:
    """Whether they are whole floats that could bound the stored integers, or the values that those stand for."""
    given = [at for at in limits if at is not None]
    if dtype.kind not in "iu" or not (packing and given and all(isinstance(at, (float, np.floating)) for at in given)):
        return False
    scale, offset = float(packing.get("scale_factor", 1)), float(packing.get("add_offset", 0))
    least, most = sorted(end * scale + offset for end in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return all(least <= at <= most for at in given)


def _text(value: object) -> str:
    return plain_text(value).strip()


def numbers_in(attribute: Any) -> list[Number]:
    """The numbers that an attribute holds, in any writer's encoding. NaN is left out, since it speaks for itself."""
    found: list[Number] = []
    for value in attribute if isinstance(attribute, (list, tuple)) else np.ravel(attribute):
        if isinstance(value, (bytes, str)):
            value = _parsed(_text(value))
        if isinstance(value, int) and abs(value) >= 2**1023:  # JSON has no largest number
            value = math.inf if value > 0 else -math.inf
        if isinstance(value, (int, float, np.integer, np.floating)) and not math.isnan(value):
            found.append(value)
    return found


def _bounds_in(attribute: Any) -> list[Number]:
    """An attribute's numbers. As in netCDF4, text has none: no type tells if it bounds stored or unpacked values."""
    entries = attribute if isinstance(attribute, (list, tuple)) else np.ravel(attribute)
    return [] if any(isinstance(entry, (bytes, str)) for entry in entries) else numbers_in(attribute)


def _parsed(text: str) -> float | None:
    with contextlib.suppress(ValueError, struct.error):
        # xarray writes a float so in Zarr 3.
        return struct.unpack("<d", base64.b64decode(text))[0] if text.endswith("=") else float(text)
    return None


def _as_values(attribute: object, dtype: np.dtype, is_retyped: bool) -> list[Number]:
    """The values of this dtype that equal the attribute's numbers."""
    found = (_as_value(number, dtype, is_retyped) for number in numbers_in(attribute))
    return [value for value in found if value is not None]


def _as_value(number: Number, dtype: np.dtype, is_retyped: bool) -> Number | None:
    if dtype.kind in "fc":
        with np.errstate(over="ignore"):
            value = np.finfo(dtype).dtype.type(number)
        return value if math.isinf(value) == math.isinf(number) else None
    if dtype.kind not in "iu" or math.isinf(number) or number != int(number):
        return None
    whole, limits = int(number), np.iinfo(dtype)
    if is_retyped and -(2 ** (limits.bits - 1)) <= whole < 2**limits.bits:  # written with either sign
        whole = (whole - limits.min) % 2**limits.bits + limits.min
    return whole if limits.min <= whole <= limits.max else None


class _OtherAttributes(Mapping[str, Any]):
    """The attributes that aren't in `ATTRIBUTES`. Each is read when it is asked for, since h5py can't read some."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        self._attributes, self._names = attributes, [name for name in attributes if name not in ATTRIBUTES]

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._attributes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
