"""`unpack=True`: the floats that stored values stand for, with NaN for those that are missing."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import numpy as np

from gpuslab.common.cached import cached_property
from gpuslab.errors import ArgumentError, UnreadableError, warn_once
from gpuslab.pickles import stable_name
from gpuslab.sources.meaning import (
    ATTRIBUTES,
    Meaning,
    has_default_filled_gaps,
    meaning_of,
    numbers_in,
    reserves_default_fill,
)
from gpuslab.sources.options import WHERE_PACKED
from gpuslab.sources.protocol import Details, details_of

_BLOCK = 2**16  # values, whose temporaries stay in the processor's cache


def unpacked(source: Any, unpack: bool | str) -> Any:
    """The source itself where there is nothing to do, which keeps its faster ways to read."""
    if not unpack or source.dtype.kind not in "iufc":
        return source
    details, is_optional = details_of(source), unpack == WHERE_PACKED
    if details.attributes is Details().attributes:  # its format has none
        if is_optional:
            return source
        raise ArgumentError(
            f"{source.name} has no attributes that could say how it is packed. Leave unpack= out, or open the netCDF, "
            "HDF5 or Zarr file that it came from."
        )
    result = Unpacked(source)
    if is_optional and source.dtype.kind in "iu":  # labels and times, unless something is known to be missing
        has_gaps = has_default_filled_gaps(details, source.dtype)
        is_plain = not meaning_of(details, source.dtype, has_gaps, zero_may_fill=True).names
    else:
        is_plain = not result.meaning.names and result.dtype.name == source.dtype.name
    return source if is_plain else result


def is_unpacked(source: Any) -> bool:
    """Of shards, whether the first is."""
    return isinstance(source, Unpacked) or (hasattr(source, "inner") and is_unpacked(source.inner))


@stable_name
class Unpacked:
    """A row source or a chunk source, as `inner` is."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.name, self.shape = inner, inner.name, inner.shape
        self.chunks, self.borrowed, self.is_remote = inner.chunks, inner.borrowed, getattr(inner, "is_remote", False)
        details = details_of(inner)
        with_default = reserves_default_fill(details, inner.dtype) or has_default_filled_gaps(details, inner.dtype)
        self.meaning = meaning_of(details, inner.dtype, with_default, zero_may_fill=True)
        self._scale, self._offset = (self._factor(details, name) for name in ("scale_factor", "add_offset"))
        factors = [each.dtype for each in (self._scale, self._offset) if each is not None]
        self.dtype = np.dtype(np.result_type(inner.dtype, np.float32, *factors).name)
        self._native = np.dtype(inner.dtype.name)
        _warn_of_doubtful_bounds(self.name, self.meaning, details, self._native)
        if hasattr(inner, "gather"):
            self.gather = self._gather

    def _factor(self, details: Details, name: str) -> np.floating | None:
        if name not in details.attributes:
            return None
        said = details.attributes[name]
        numbers = set(numbers_in(said))
        if len(numbers) != 1 or not np.isfinite(float(number := numbers.pop())):
            raise UnreadableError(
                f"{self.name} can't be unpacked: its {name} is {said!r:.80}, and not one finite number. "
                "Leave unpack= out, and scale its values yourself."
            )
        return number if isinstance(number, np.floating) else np.float64(number)

    def __reduce__(self) -> tuple[Any, ...]:
        return Unpacked, (self.inner,)

    def details(self) -> Details:
        """Without what has been applied, or a copy would be unpacked again."""
        own = details_of(self.inner)
        return own._replace(attributes=_OtherAttributes(own.attributes), fill_value=None, is_netcdf=False)

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        stored = np.empty(out.shape, self.inner.dtype)
        self.inner.read(start, stop, stored)
        self.unpack(stored, out)

    def _gather(self, rows: np.ndarray, out: np.ndarray) -> None:
        stored = np.empty(out.shape, self.inner.dtype)
        self.inner.gather(rows, stored)
        self.unpack(stored, out)

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        stored = self.inner.read_chunk(index, None)
        if out is None or out.shape != stored.shape:
            out = np.empty_like(stored, self.dtype)
        self.unpack(stored, out)
        return out

    def unpack(self, stored: np.ndarray, out: np.ndarray) -> None:
        """Both may have any strides."""
        with np.nditer(
            [stored, out],
            flags=["external_loop", "buffered", "zerosize_ok"],
            op_flags=[["readonly"], ["writeonly"]],
            op_dtypes=[self._native, self.dtype],
            buffersize=_BLOCK,
        ) as blocks:
            for values, floats in blocks:
                if values.itemsize <= 2:
                    self._table.take(values.view(f"u{values.itemsize}"), out=floats, mode="clip")
                else:
                    self._compute(values, floats)

    @cached_property
    def _table(self) -> np.ndarray:
        """The float for each pattern of 8 or 16 bits. Where many values are missing, it is 4 times as fast."""
        size = self._native.itemsize
        table = np.empty(256**size, self.dtype)
        self._compute(np.arange(len(table), dtype=f"u{size}").view(self._native), table)
        return table

    def _compute(self, values: np.ndarray, out: np.ndarray) -> None:
        meaning = self.meaning
        values = values.view(meaning.retyped or values.dtype)
        with np.errstate(all="ignore"):  # a fill value may overflow
            out[...] = values
            if self._scale is not None:
                out *= self._scale
            if self._offset is not None:
                out += self._offset
            bounded = out if meaning.are_bounds_unpacked else values
            tests = [values == value for value in meaning.missing]
            tests += [] if meaning.low is None else [bounded < meaning.low]
            tests += [] if meaning.high is None else [bounded > meaning.high]
            for is_missing in filter(np.any, tests):
                np.putmask(out, is_missing, np.nan)


def _warn_of_doubtful_bounds(name: str, meaning: Meaning, details: Details, dtype: np.dtype) -> None:
    """Whole floats could bound the stored integers, or the values that those stand for."""
    if dtype.kind not in "iu" or meaning.are_bounds_unpacked or (meaning.scale, meaning.offset) == (1, 0):
        return
    names = [each for each in meaning.names if each.startswith("valid_")]
    bounds = [bound for each in names for bound in numbers_in(details.attributes[each])]
    limits = np.iinfo(meaning.retyped or dtype)
    least, most = sorted(each * float(meaning.scale) + float(meaning.offset) for each in (limits.min, limits.max))
    if bounds and all(isinstance(bound, (float, np.floating)) and least <= bound <= most for bound in bounds):
        warn_once(
            f"{name} gives {' and '.join(names)} as floats, and gpuslab compares them with the stored integers, as "
            "netCDF4 does. If they bound the unpacked values, good ones become NaN: then leave unpack= out.",
            about=f"the bounds of {name}",
        )


class _OtherAttributes(Mapping[str, Any]):
    """Reads each when it is asked for, since h5py can't read some."""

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
