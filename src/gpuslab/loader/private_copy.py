"""What `get_value` gives without `borrow=True`."""

from __future__ import annotations

import collections.abc
import functools
import operator
import weakref
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from gpuslab.common.sizes import MiB
from gpuslab.errors import TooLargeError
from gpuslab.loader import indexing
from gpuslab.loader.copied_rows import CopiedRows
from gpuslab.loader.indexing import is_integer
from gpuslab.loader.lazy import LazyArray
from gpuslab.loader.snapshot import Snapshot, copied, viewing
from gpuslab.pickles import stable_name
from gpuslab.sources.view import View

_BLOCK_BYTES = 4 * MiB
_MOST_WASTED_BYTES = 64 * MiB
_WRITING_FUNCTIONS = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)
_SAVING_FUNCTIONS = (np.save, np.savez, np.savez_compressed)


class _Row(NamedTuple):
    """One that indexing has handed out."""

    number: int
    array: weakref.ref[np.ndarray]


@stable_name
class PrivateCopy(LazyArray):
    """A lazy array that can be changed as an ndarray can, while the data that it was taken from stays as it is.

    Its slices and rows are views of it. Rows are read into RAM when they are written to or handed out.
    """

    def __init__(self, view: View) -> None:
        self._copied = CopiedRows(Snapshot(view))
        self._stored, self._rows = self._copied.snapshot.view, range(view.shape[0])
        self._slices: tuple[Any, ...] = ()  # that lead from the whole copy to this part of it
        self._latest_rows: tuple[_Row, ...] = ()
        self._displaced: tuple[int, _Row, np.ndarray] | None = None

    @property
    def _view(self) -> View:  # type: ignore[override]
        if self._copied.is_as_stored(self._rows):
            self._copied.snapshot.checked()
            return self._stored
        return viewing(self._array(), True, (self.dtype,))

    def _array(self, rows: range | None = None) -> np.ndarray:
        """With only some `rows` of the whole copy, no others may be used."""
        return functools.reduce(operator.getitem, self._slices, self._copied.lend(self._rows if rows is None else rows))

    def _lent(self, rows: range, index: Any, nbytes: int, read: Callable[[], Any]) -> Any:
        """A view for someone who may never write to it. Where that costs too much, read-only values."""
        wasted = len(rows) * self._copied.snapshot.view.row_bytes - nbytes
        if wasted <= max(nbytes, _MOST_WASTED_BYTES) or self._copied.whole is not None:
            try:
                return self._array(rows)[index]
            except TooLargeError:
                pass
        values = read()
        values.flags.writeable = False
        return values

    @property
    def shape(self) -> tuple[int, ...]:
        return self._stored.shape

    @property
    def dtype(self) -> np.dtype:
        return self._stored.dtype

    def __repr__(self) -> str:
        return f"<gpuslab lazy array: a private copy of {self._stored}>"

    def __reduce__(self) -> tuple[Any, ...]:
        view = self._view
        return PrivateCopy, (view if view is self._stored else copied(view),)

    def __getitem__(self, index: Any) -> Any:
        self._displaced = None
        if not (is_integer(index) and self._copied.whole is not None and -len(self) <= index < len(self)):
            result = self._indexed(index)
        else:  # the quick way, for a shuffle
            result = self._array()[index]
        is_row = is_integer(index) and self.ndim > 1
        self._latest_rows = (*self._latest_rows[-1:], _Row(index, weakref.ref(result))) if is_row else ()
        return result

    def _indexed(self, index: Any) -> Any:
        entries = indexing.normalised(index, self.shape)
        if (view := indexing.as_view(self._stored, entries)) is not None:
            part = object.__new__(PrivateCopy)
            vars(part).update(vars(self), _stored=view, _slices=(*self._slices, tuple(entries)), _latest_rows=())
            part._rows = self._rows[next(entry for entry in entries if entry is not Ellipsis)]
            return part
        if any(isinstance(entry, np.ndarray) for entry in entries):
            return indexing.read_indexed(self._view, entries)
        first = next(entry for entry in entries if entry is not None and entry is not Ellipsis)
        if isinstance(first, int):
            first = int(indexing.checked(np.asarray(first), len(self)))
        rows = self._rows[slice(first, first + 1) if isinstance(first, int) else first]
        blank = np.broadcast_to(np.zeros((), self.dtype), self.shape)[tuple(entries)]
        if not isinstance(blank, np.ndarray):
            return indexing.read_indexed(self._view, entries)
        return self._lent(rows, tuple(entries), blank.nbytes, lambda: indexing.read_indexed(self._view, entries))

    def __setitem__(self, index: Any, value: Any) -> None:
        """NumPy shuffles all but an ndarray by `a[i], a[j] = a[j], a[i]`, which on views would lose row i."""
        array, rows, displaced = self._array(), self._latest_rows, self._displaced
        self._latest_rows, self._displaced = (), None
        if is_integer(index):
            if displaced and displaced[0] == index and displaced[1].array() is value:
                is_untouched = np.asarray(value).tobytes() == array[index].tobytes()
                value = displaced[2] if is_untouched else value
            elif len(rows) == 2 and rows[0].array() is value and rows[1].number == index:
                self._displaced = rows[0].number, rows[1], array[index].copy()
        array[index] = value

    def __iter__(self) -> Iterator[Any]:
        row_bytes, band = max(1, self._copied.snapshot.view.row_bytes), self._stored.band_rows
        step = band * max(1, _BLOCK_BYTES // (band * row_bytes))
        for start in range(0, len(self), step):
            yield from np.asarray(self[start : start + step])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy:
            return super().__array__(dtype)
        values = self._array() if copy is False else self._lent(self._rows, ..., self.nbytes, self.copy)
        return values if dtype is None else values.astype(dtype, copy=False)

    def _writable(self) -> np.ndarray:
        return self._array()

    def __array_function__(self, function: Any, types: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Some of NumPy's functions write to real ndarrays only."""
        if function in _WRITING_FUNCTIONS and arguments and isinstance(arguments[0], PrivateCopy):
            arguments = (arguments[0]._array(), *arguments[1:])
        if function in _SAVING_FUNCTIONS:  # they empty their file first, and the rows may lie in it
            arguments = tuple(map(_read, arguments))
            options = {name: _read(value) for name, value in options.items()}
        if isinstance(options.get("out"), PrivateCopy):
            options = {**options, "out": options["out"]._array()}
        others = tuple(kind for kind in types if kind is not PrivateCopy)
        return np.empty(0).__array_function__(function, others, arguments, options)

    def __getattr__(self, name: str) -> Any:
        if name in ("flat", "flags", "strides", "view"):
            return getattr(np.asarray(self), name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("flat", "imag", "real"):
            setattr(self._array(), name, value)
        else:
            object.__setattr__(self, name, value)


def _read(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, LazyArray) else value


collections.abc.Sequence.register(PrivateCopy)  # or NumPy warns that a shuffle may give duplicates
