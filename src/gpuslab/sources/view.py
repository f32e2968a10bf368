"""A slice of a source in a chosen dtype. Making one reads nothing."""

from __future__ import annotations

import dataclasses
import math
import os
from typing import Any, Sequence

import numpy as np

from gpuslab import pickles
from gpuslab.common.cached import cached_property
from gpuslab.common.rows import as_slice
from gpuslab.common.sizes import format_size
from gpuslab.errors import RowIndexError, WrongTypeError
from gpuslab.pickles import (
    __getattr__,  # noqa: F401 (the pickles of the first release look for `_reopen` here)
    stable_name,
)
from gpuslab.sources.holds import Hold
from gpuslab.sources.names import is_url
from gpuslab.sources.options import Location
from gpuslab.sources.protocol import InMemory, Source, details_of
from gpuslab.sources.wrappers.missing import MissingCheck


@stable_name
@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A slice of a source, in a chosen dtype."""

    source: Source
    location: Location | None
    axes: tuple[range, ...]  # the stored positions taken, for each stored axis
    dropped: frozenset[int]  # stored axes that an integer index removed
    casts: tuple[np.dtype, ...]  # applied in turn; all but the last lose precision, or they would be left out
    checks_missing: bool = True  # else an integer that stands for a missing value is given as it is
    hold: Hold | None = None  # keeps the borrowed arrays under it read-only, so that it can't change
    borrower: Any = None  # the `Borrower` of a private copy that was borrowed before its first write

    @classmethod
    def whole(cls, source: Source, location: Location | None = None) -> View:
        return cls(source, location, tuple(map(range, source.shape)), frozenset(), (_plain(source.dtype),))

    @property
    def is_borrowed(self) -> bool:
        """Whether the user has the source too, and no hold keeps writes out."""
        return self.source.borrowed and self.hold is None

    @property
    def kept_axes(self) -> list[int]:
        """The stored axis behind each of the view's axes."""
        return [axis for axis in range(len(self.axes)) if axis not in self.dropped]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.axes[axis]) for axis in self.kept_axes)

    @property
    def dtype(self) -> np.dtype:
        return self.casts[-1]

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.row_bytes

    @cached_property
    def is_verbatim(self) -> bool:
        """Whether a stored row is a row of this view, byte for byte."""
        return self.has_whole_rows and self.is_uncast and not self.must_check

    @cached_property
    def is_uncast(self) -> bool:
        """Whether its values are the stored ones, in the stored dtype and byte order."""
        return self.casts == (self.source.dtype,)

    @property
    def files(self) -> list[str]:
        """The files and stores that it reads, also through other views or a memmap."""
        names = [*(self.location.paths if self.location else ()), *details_of(self.source).other_files]
        source: object = self.source
        while source is not None:
            if name := getattr(getattr(source, "mapping", None), "filename", None):
                names.append(os.fspath(name))
            for view in getattr(source, "views", ()):
                names += view.files
            source = getattr(source, "inner", None)
        return names

    @property
    def must_check(self) -> bool:
        """Whether a read must look for integers that stand for missing values."""
        return self.checks_missing and isinstance(self.source, MissingCheck)

    @cached_property
    def has_whole_rows(self) -> bool:
        return all(taken == range(length) for taken, length in zip(self.axes[1:], self.source.shape[1:]))

    @cached_property
    def is_remote(self) -> bool:
        if isinstance(self.source, Derived):
            return self.source.is_remote
        return self.location is not None and any(map(is_url, self.location.paths))

    @cached_property
    def band_rows(self) -> int:
        """The most of these rows that share their chunks: a band is decoded whole for any one of them."""
        return -(-self.source.chunks[0] // abs(self.axes[0].step)) if self.source.chunks else 1

    def band_start(self, row: Any) -> Any:
        """The first row of the band that holds `row`, or each of a vector; negative if the view begins inside it."""
        if not self.source.chunks:
            return row
        taken, size = self.axes[0], self.source.chunks[0]
        offset = (taken.start + row * taken.step) % size
        return row - (offset if taken.step > 0 else size - 1 - offset) // abs(taken.step)

    @cached_property
    def in_memory(self) -> np.ndarray | None:
        """These rows in the stored dtype, where the source is an ndarray in RAM."""
        return self.held_array if getattr(self.source, "mapping", None) is None else None

    @property
    def in_ram(self) -> bool:
        return self.source.in_ram if isinstance(self.source, Derived) else self.in_memory is not None

    @property
    def held_array(self) -> np.ndarray | None:
        """These rows in the stored dtype, where the source is an ndarray or a memmap."""
        return self.taken_from(self.source.array) if isinstance(self.source, InMemory) else None

    @property
    def uncast_array(self) -> np.ndarray | None:
        """`held_array`, where it needs no conversion."""
        return self.held_array if self.is_uncast else None

    def taken_from(self, stored: np.ndarray) -> np.ndarray:
        """These rows of an array with the source's shape."""
        index = (taken[0] if axis in self.dropped else as_slice(taken) for axis, taken in enumerate(self.axes))
        return stored[tuple(index)]

    @cached_property
    def plain_array(self) -> np.ndarray | None:
        """`in_memory`, where it needs no conversion."""
        return self.in_memory if self.is_uncast else None

    def sliced(self, index: Sequence[slice | int]) -> View:
        """Apply a slice of the rows, then slices or integers on the following axes."""
        kept = self.kept_axes
        if len(index) > len(kept):
            raise RowIndexError(f"too many indices for an array of shape {self.shape}")
        axes, dropped = list(self.axes), set(self.dropped)
        for number, (axis, entry) in enumerate(zip(kept, index)):
            if isinstance(entry, slice):
                axes[axis] = axes[axis][entry]
            elif -len(axes[axis]) <= entry < len(axes[axis]):
                axes[axis] = range(axes[axis][entry], axes[axis][entry] + 1)
                dropped.add(axis)
            else:
                raise RowIndexError(f"index {entry} is out of bounds for axis {number} with size {len(axes[axis])}")
        return dataclasses.replace(self, axes=tuple(axes), dropped=frozenset(dropped))

    def astype(self, dtype: object) -> View:
        """The same rows in another dtype. An earlier cast that lost nothing is dropped."""
        earlier = self.casts[:-1] if is_exact(self._before_last_cast, self.dtype) else self.casts
        return dataclasses.replace(self, casts=(*earlier, numeric_dtype(dtype)))

    def unchecked(self) -> View:
        """The same view, which gives an integer that stands for a missing value as it is."""
        return dataclasses.replace(self, checks_missing=False)

    def as_stored(self) -> View:
        """The same rows with no conversion, other than to native byte order."""
        return dataclasses.replace(self, casts=(_plain(self.source.dtype),))

    def narrowest(self) -> View:
        """The same values in the smaller of the stored and the requested dtype: what should cross the bus."""
        before = self._before_last_cast
        if before.itemsize < self.dtype.itemsize and is_exact(before, self.dtype):
            return dataclasses.replace(self, casts=self.casts[:-1] or (before,))
        return self

    @property
    def _before_last_cast(self) -> np.dtype:
        return self.casts[-2] if len(self.casts) > 1 else _plain(self.source.dtype)

    def __str__(self) -> str:
        return f"{self.source.name} (shape {self.shape}, {self.dtype}, {format_size(self.nbytes)})"

    def __reduce__(self) -> tuple[Any, ...]:
        selection = (self.axes, self.dropped, self.casts)
        if self.location is None:
            return View, (self.source, None, *selection)
        return pickles._reopen, (self.location, self.source.shape, self.source.dtype, *selection)


class Derived:
    """A source whose rows are worked out from other views. `columns` knows how to read each kind."""

    chunks: tuple[int, ...] | None = None

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype, views: Sequence[View]) -> None:
        self.name, self.shape, self.dtype, self.views = name, shape, dtype, views
        self.borrowed_sources, self.is_remote, self.in_ram = [], False, True
        for view in views:
            if view.source.borrowed:
                self.borrowed_sources.append(view.source)
            self.is_remote |= view.is_remote
            self.in_ram &= view.in_ram
        self.borrowed = bool(self.borrowed_sources)


def numeric_dtype(dtype: Any) -> np.dtype:
    try:
        target = np.dtype(dtype)
    except (SyntaxError, TypeError, ValueError) as error:
        raise WrongTypeError(f"dtype={dtype!r} is not a NumPy dtype. Give one such as 'float32'.") from error
    if target.kind not in "biufc":
        raise WrongTypeError(f"dtype={dtype!r} is not numeric or bool. Give one such as 'float32'.")
    return _plain(target)


def _plain(dtype: np.dtype) -> np.dtype:
    """The dtype in native byte order and without h5py's metadata."""
    return np.dtype(dtype.name)


def is_exact(before: np.dtype, after: np.dtype) -> bool:
    """Whether a cast between these dtypes keeps every value."""
    rounds = before.kind in "iu" and before.itemsize == 8 and after.kind in "fc"  # NumPy calls this safe
    return bool(np.can_cast(before, after)) and not rounds
