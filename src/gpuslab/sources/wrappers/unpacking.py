"""The floats that stored values stand for, with NaN for those that are missing."""

from __future__ import annotations

import numpy as np

from gpuslab.common.cached import cached_property
from gpuslab.errors import ArgumentError, UnreadableError
from gpuslab.pickles import stable_name
from gpuslab.sources.options import AS_MEANT, WHERE_PACKED
from gpuslab.sources.protocol import NO_ATTRIBUTES, Details, Source, details_of
from gpuslab.sources.wrappers.annotations import mask_of
from gpuslab.sources.wrappers.cf_encoding import (
    DEFAULT_FILL,
    CFEncoding,
    has_default_filled_gaps,
    meaning_of,
    numbers_in,
    reserves_default_fill,
    without_meaning,
)
from gpuslab.sources.wrappers.composite import Composite
from gpuslab.sources.wrappers.elementwise import Elementwise
from gpuslab.sources.wrappers.missing import MissingCheck

_BLOCK = 2**16  # values, whose temporaries stay in the processor's cache


def unpacked(source: Source, unpack: bool | str) -> Source:
    """The source of the values that `unpack` asks for. Where that is `source` itself, it keeps its faster reads."""
    if not unpack or source.dtype.kind not in "biufc":
        return source
    details, kind = details_of(source), source.dtype.kind
    if details.attributes is NO_ATTRIBUTES:
        if unpack is not True:
            return source
        raise ArgumentError(
            f"{source.name} has no attributes that could say how it is packed. Leave unpack= out, or open the netCDF, "
            "HDF5 or Zarr file that it came from."
        )
    if (mask := mask_of(details, source.shape, source.name)) is not None:
        return MissingCheck(source if unpack == AS_MEANT else Unpacked(source), CFEncoding(), mask)
    if kind == "b":
        return source
    floats = Unpacked(source)
    meaning = floats.meaning
    is_declared = bool(meaning.names) and (meaning.names != (DEFAULT_FILL,) or details.has_known_gaps())
    if kind in "iu" and not (unpack is True or meaning.is_packed or (unpack == WHERE_PACKED and is_declared)):
        return MissingCheck(source, meaning) if meaning.names else source  # labels and times
    return floats if meaning.names or (unpack is True and floats.dtype.name != source.dtype.name) else source


def has_meaning(source: Source) -> bool:
    """Whether `unpack=True` in a loader would give other values than this source does."""
    while isinstance(source, Composite):
        source = source.inner
    stored = source.inner if isinstance(source, MissingCheck) else source
    return not is_unpacked(stored) and is_unpacked(unpacked(stored, WHERE_PACKED))


def is_unpacked(source: Source) -> bool:
    """Whether the source gives unpacked values. Shards go by their first."""
    return isinstance(source, Unpacked) or (hasattr(source, "inner") and is_unpacked(source.inner))


@stable_name
class Unpacked(Elementwise):
    """A source's values after its scale and offset, with NaN for the missing ones."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        details = details_of(inner)
        with_default = reserves_default_fill(details, inner.dtype) or has_default_filled_gaps(details, inner.dtype)
        self.meaning = meaning_of(details, inner.dtype, with_default)
        self._scale, self._offset = (self._factor(details, name) for name in ("scale_factor", "add_offset"))
        factors = [each.dtype for each in (self._scale, self._offset) if each is not None]
        self.dtype = np.dtype(np.result_type(inner.dtype, np.float32, *factors).name)
        self._native = np.dtype(inner.dtype.name)

    def _factor(self, details: Details, name: str) -> np.floating | None:
        if name not in details.attributes:
            return None
        said = details.attributes[name]
        numbers = set(numbers_in(said))
        if len(numbers) != 1 or not np.isfinite(float(number := numbers.pop())):
            raise UnreadableError(
                f"{self.name} can't be unpacked: its {name} is {said!r:.80}, and not one finite number. "
                "Pass unpack=False, and scale its values yourself."
            )
        return number if isinstance(number, np.floating) else np.float64(number)

    def __reduce__(self) -> tuple[object, ...]:
        return Unpacked, (self.inner,)

    def details(self) -> Details:
        return without_meaning(details_of(self.inner))

    def convert(self, stored: np.ndarray, out: np.ndarray) -> None:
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
            for is_missing in filter(np.any, meaning.tests(values, out)):
                np.putmask(out, is_missing, np.nan)
