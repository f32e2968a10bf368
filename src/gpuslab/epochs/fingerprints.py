"""What tells one array's values from another's in a feed's state. They are the same in any format and at any path.

Saved states depend on every number here.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import math
import os
from functools import partial
from typing import Any, Callable, Iterator

import numpy as np
from isal.isal_zlib import crc32

from gpuslab.columns.column import Column
from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.kinds import column_of
from gpuslab.columns.ragged import RaggedColumn
from gpuslab.common.sizes import KiB, MiB
from gpuslab.errors import GpuslabError, UnreadableError
from gpuslab.io.reads import read_rows, read_samples
from gpuslab.io.scan import scan
from gpuslab.pickles import stable_name
from gpuslab.sources.derived.prepared import Computed, Concatenated, OfOneView, Subset
from gpuslab.sources.derived.windows import Windows
from gpuslab.sources.names import is_url
from gpuslab.sources.opening.open_in_turn import OpenInTurn
from gpuslab.sources.storage.versions import FileVersion
from gpuslab.sources.view import View

_WHOLE_BYTES = 16 * MiB
_N_PLACES = 64
_PLACE_BYTES = 128 * KiB
_PLACE_SEQUENCES = 16  # those of a list are read one by one
_ROW_PART_BYTES = 16 * KiB
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly and match no period in the data


@stable_name
class Fingerprint:
    """One array's checksum. It is worked out when it is first asked for, and each time if the user holds the array."""

    _is_unknown = False  # that of a closed feed which the first release pickled

    def __init__(self, column: Column | None) -> None:
        self._column, self._is_unknown = column, column is None
        self._value: str | None = None
        self.first: str | None = None
        self._reopen: Callable[[], View] | None = None

    def value(self, may_read: bool = True) -> str | None:
        """The checksum, or None if it needs a read that isn't allowed. A signal's handler may have interrupted one."""
        column = self._column
        if column is not None and (self._value is None or column.is_borrowed):
            if not (may_read or (isinstance(column, DenseColumn) and column.view.in_memory is not None)):
                return None
            self._value = fingerprint(column)
            self.first = self.first or self._value
        if not may_read or self._is_unknown:
            return self._value
        if self._value is None and self._reopen:
            with contextlib.suppress(GpuslabError, OSError):
                self._value = fingerprint(column_of(self._reopen()))
        if self._value is None:
            message = "A closed feed's data has changed or can't be read, so no state can tell that data from other."
            raise UnreadableError(f"{message} Call state_dict() before close().")
        return self._value

    def follow(self, view: View) -> None:
        """Forget the stored fingerprint, since `set_value` has replaced the data."""
        if self._column is not None and self._column.view is not view:
            self._column, self._value = column_of(view), None

    def close(self) -> None:
        """Let go of the data. A file is opened again if the value is asked for, which few programs do."""
        column = self._column
        with contextlib.suppress(GpuslabError, OSError):
            if isinstance(column, DenseColumn) and not column.is_borrowed:
                self._reopen = _reopener(column.view)
            if column is not None and self._reopen is None:
                self._value = self.value()
        self._column = None


def _reopener(view: View) -> Callable[[], View] | None:
    """A function that opens the view's files again and holds none of them open. None where it has no files."""
    source = view.source
    if not isinstance(source, Windows):
        return _Reopener(view) if view.location else None
    parts = [part for part in map(_reopener, source.views) if part]
    windowing, selection = (source.axes, source.size, source.corners), (view.axes, view.dropped, view.casts)
    return partial(_reopen_windows, parts, windowing, selection) if len(parts) == len(source.views) else None


@stable_name
def _reopen_windows(parts: list[Callable[[], View]], windowing: tuple[Any, ...], selection: tuple[Any, ...]) -> View:
    source = Windows(OpenInTurn(part() for part in parts), *windowing)
    return View(source, None, *selection)


@stable_name
class _Reopener:
    """Opens a view's files again, if they are as they were."""

    def __init__(self, view: View) -> None:
        assert view.location
        self._paths = [path for path in view.location.paths if not is_url(path)]  # a URL may hold a credential
        self._recipe = view.__reduce__()
        self._versions = self._versions_now()

    def _versions_now(self) -> list[tuple[object, ...]]:
        """The versions of the local files. The pickles of earlier releases list URLs too."""
        return [tuple(FileVersion.of(os.stat(path))) for path in self._paths if not is_url(path)]

    def __call__(self) -> View:
        if self._versions_now() != self._versions:
            raise OSError("the data has changed since the feed was closed")
        reopen, arguments = self._recipe
        return reopen(*arguments)


def fingerprint(column: Column) -> str:
    """A checksum of all values of a small array, and of many places in a large one."""
    checksum = 0
    for values in _sampled_sequences(column) if isinstance(column, RaggedColumn) else _sampled_rows(column):
        checksum = crc32(_little_endian(values).data, checksum)
    return f"{checksum:08x}"


def _sampled_rows(column: Column) -> Iterator[np.ndarray]:
    assert column.view is not None
    # No cast is checked, since a value that doesn't fit may lie in a row that the feed leaves out.
    casts, view = column.view.casts, column.view
    stored = dataclasses.replace(view, casts=(np.dtype(view.source.dtype.name),), checks_missing=False)
    places = [[slice(None)]] if view.nbytes <= _WHOLE_BYTES else [_place(view, k) for k in range(_N_PLACES)]
    yield from _operations(view) if len(places) > 1 else ()
    for part in map(stored.sliced, places):
        for values in (values for _, values in scan(part)) if part.in_memory is None else [part.in_memory]:
            with np.errstate(all="ignore"):
                for dtype in casts:
                    values = (values if dtype.kind == "c" else values.real).astype(dtype, copy=False)
            yield values


def _operations(view: View) -> Iterator[np.ndarray]:
    """The chosen rows and the operands of a large array, since two may differ only where no place is sampled."""
    source = view.source
    if isinstance(source, Subset):
        yield source.rows
    elif isinstance(source, Computed):
        yield from (step.operand for step in source.steps if step.operand is not None)
    if isinstance(source, (OfOneView, Concatenated)):
        for part in source.views:
            yield np.array([(taken.start, len(taken), taken.step) for taken in part.axes], np.int64)
            yield from _operations(part)


def _place(view: View, number: int) -> list[slice]:
    """Some rows, from the array's first to its last, and of long rows a part that moves from place to place."""
    index, row_bytes = [], view.row_bytes
    for axis, length in enumerate(view.shape[1:], 1):
        kept = min(length, max(1, length * _ROW_PART_BYTES // row_bytes))
        start = int((number * axis * _GOLDEN + 0.5) % 1 * (length - kept + 1))
        index.append(slice(start, start + kept))
        row_bytes = row_bytes // length * kept
    n_rows = min(view.shape[0], _PLACE_BYTES // row_bytes)
    start = (view.shape[0] - n_rows) * number // (_N_PLACES - 1)
    return [slice(start, start + n_rows), *index]


def _sampled_sequences(column: RaggedColumn) -> Iterator[np.ndarray]:
    yield column.lengths
    n_rows = len(column.lengths)
    count = min(max(1, n_rows * _PLACE_BYTES // max(1, column.nbytes)), _PLACE_SEQUENCES)
    if column.nbytes <= _WHOLE_BYTES and n_rows <= _N_PLACES * _PLACE_SEQUENCES:
        count = n_rows
    for start in sorted({(n_rows - count) * number // (_N_PLACES - 1) for number in range(_N_PLACES)}):
        yield read_samples(column, range(start, start + count))


def fingerprint_of_version_1(column: Column) -> str:
    """A hash of about 1 KiB from the middle of four rows."""
    rows = np.unique([(column.shape[0] - 1) * k // 3 for k in range(4)])
    if isinstance(column, RaggedColumn):
        return digest(column.lengths) + digest(read_samples(column, rows))
    view = column.view
    assert view is not None
    view = view.unchecked()
    for axis in range(1, len(view.shape)):
        length = view.shape[axis]
        kept = min(length, max(1, length * KiB // max(1, view.row_bytes)))
        view = view.sliced([*[slice(None)] * axis, slice((length - kept) // 2, (length + kept) // 2)])
    return digest(read_rows(view, rows))


def digest(array: np.ndarray) -> str:
    return hashlib.blake2b(_little_endian(array).data, digest_size=8).hexdigest()


def _little_endian(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
