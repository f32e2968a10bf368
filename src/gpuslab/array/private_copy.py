"""The lazy arrays that can be changed: what `get_value` gives without `borrow=True`, and an operation's result."""

from __future__ import annotations

import collections.abc
import dataclasses
import functools
import operator
import weakref
from typing import TYPE_CHECKING, Any, Callable, Collection, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from gpuslab.array import indexing, operations
from gpuslab.array.copied_rows import Borrower, CopiedRows
from gpuslab.array.indexing import is_integer
from gpuslab.array.lazy import OF_NDARRAY, LazyArray, operator_change
from gpuslab.array.operations import Casting, Change, MemoryOrder
from gpuslab.array.snapshot import copied, unchanging, viewing
from gpuslab.common.sizes import MiB
from gpuslab.framework import share_as_ndarray
from gpuslab.pickles import stable_name
from gpuslab.sources.derived import prepared
from gpuslab.sources.formats.table import TableSource
from gpuslab.sources.view import View

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_BLOCK_BYTES = 4 * MiB
# What gives a view of an ndarray, through which a program may write.
_VIEWING_METHODS = ("diagonal", "ravel", "reshape", "transpose")
_VIEWING_FUNCTIONS = (
    np.atleast_1d,
    np.atleast_2d,
    np.atleast_3d,
    np.expand_dims,
    np.fliplr,
    np.flipud,
    np.ravel,
    np.rot90,
)


class _Row(NamedTuple):
    """A row that indexing has handed out."""

    number: int
    array: weakref.ref[np.ndarray]


class _HalfSwap(NamedTuple):
    """What `a[i], a[j] = a[j], a[i]` has yet to do, once its first write has overwritten row i."""

    target: int  # j
    overwritten: _Row
    old_values: np.ndarray


class _Selection(NamedTuple):
    """How a view of the copy, such as a slice, is taken: while the copy is lazy, and of its ndarray."""

    of_view: Callable[[View], Any]
    of_array: Callable[[np.ndarray], np.ndarray]


@stable_name
class PrivateCopy(LazyArray):
    """An array that can be changed as an ndarray can, while the data that it was taken from stays as it is.

    It is lazy until its first write, which reads it into RAM. Its slices and rows are views of it.
    """

    def __init__(self, view: View) -> None:
        self._attach(CopiedRows(view), (), range(view.shape[0]), view.shape, view.dtype)

    def _attach(
        self,
        copied: CopiedRows,
        selections: tuple[_Selection, ...],
        rows: range,
        shape: tuple[int, ...],
        dtype: np.dtype,
    ) -> None:
        """Make this array a part of `copied`, which lies in `rows` of it."""
        self._copied, self._rows, self._shape, self._dtype = copied, rows, shape, dtype
        self._selections = selections  # that lead from the whole copy to this part of it
        self._latest_rows: tuple[_Row, ...] = ()  # the last two, which may be about to be swapped
        self._displaced: _HalfSwap | None = None
        copied.parts[id(self)] = self

    @property
    def _view(self) -> View:  # type: ignore[override]
        if (snapshot := self._copied.snapshot) is None:
            return viewing(self._writable(), True, (self.dtype,))
        return functools.reduce(lambda view, each: each.of_view(view), self._selections, snapshot.checked())

    def _borrowed_view(self) -> View:
        view = self._view
        if self._copied.snapshot is None:
            return view
        self._copied.borrowers.add(borrower := Borrower(self, view.axes))
        return dataclasses.replace(view, borrower=borrower)

    def _writable(self) -> np.ndarray:
        self._copied.make_real()
        return self._taken_from(self._copied.array())

    def _taken_from(self, whole: np.ndarray) -> np.ndarray:
        return functools.reduce(lambda array, each: each.of_array(array), self._selections, whole)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    def __repr__(self) -> str:
        part = f"shape {self.shape} of " if self._selections else ""
        return f"<gpuslab lazy array: {part}a private copy of {self._copied.name}>"

    def __reduce__(self) -> tuple[type[PrivateCopy], tuple[View]]:
        view = self._view
        is_table = isinstance(view.source, TableSource) and view.shape == view.source.shape
        return type(self), (view if self._copied.snapshot and (is_table or not view.hold) else copied(view),)

    def __getitem__(self, index: Any) -> Any:
        self._displaced = None
        if is_integer(index) and self._copied.snapshot is None and -len(self) <= index < len(self):
            result = self._writable()[index]  # the quick way, for a shuffle
        else:
            result = self._indexed(index)
        is_row = is_integer(index) and self.ndim > 1
        self._latest_rows = (*self._latest_rows[-1:], _Row(index, weakref.ref(result))) if is_row else ()
        return result

    def _indexed(self, index: object) -> Any:
        entries = indexing.normalised(index, self.shape)
        if any(isinstance(entry, np.ndarray) for entry in entries):
            return indexing.read_indexed(self._view, entries)
        first = next(entry for entry in entries if entry is not None and entry is not Ellipsis)
        if isinstance(first, int):
            first = int(indexing.checked(np.asarray(first), len(self)))
        rows = self._rows[slice(first, first + 1) if isinstance(first, int) else first]
        blank = operations.blank(self.shape, self.dtype)
        if (sliced := indexing.as_view(viewing(blank, False, (self.dtype,)), entries)) is not None:
            of_view = functools.partial(indexing.as_view, entries=entries)
            return self._part(_Selection(of_view, operator.itemgetter(tuple(entries))), rows, sliced.shape)
        if not isinstance(chosen := blank[tuple(entries)], np.ndarray):
            return indexing.read_indexed(self._view, entries)
        return self._as_ndarray(rows, tuple(entries), chosen.nbytes)

    def _part(self, taken: _Selection, rows: range, shape: tuple[int, ...]) -> PrivateCopy:
        part = object.__new__(type(self))
        part._attach(self._copied, (*self._selections, taken), rows, shape, self.dtype)
        return part

    @property
    def _is_read(self) -> bool:
        return self._copied.snapshot is None

    def _rearranged(self, change: Change, move: Callable[[np.ndarray], np.ndarray]) -> LazyArray | np.ndarray:
        """A view of the copy wherever NumPy gives one, so that a write to either reaches the other."""
        if (view := self._view).hold:  # which gives way to the program's writes only for this copy's own views
            return move(np.asarray(self))
        row = self._taken_from(self._copied.array())[:1]
        if not np.may_share_memory(row, moved := move(row)):
            return self._changed(change)
        return self._part(_Selection(change, move), self._rows, (view.shape[0], *moved.shape[1:]))

    def subset(self, rows: object) -> LazyArray:
        return LazyResult(unchanging(prepared.subset(self._view, operations.row_numbers(rows, len(self)))))

    def astype(
        self,
        dtype: DTypeLike,
        order: MemoryOrder = "K",
        casting: Casting = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> LazyArray | np.ndarray:
        is_itself = not copy and order == "K" and np.dtype(dtype) == self.dtype
        return self if is_itself else super().astype(dtype, order, casting, subok, copy)

    def _as_ndarray(self, rows: range, index: object, nbytes: int) -> np.ndarray:
        """`self[index]` as an ndarray, where that lies in `rows` of the whole copy and has `nbytes`.

        It is a view of the copy. Where a view would need far more memory than that, it is read-only values.
        """
        shared = self._copied
        run = range(min(rows[0], rows[-1]), max(rows[0], rows[-1]) + 1) if rows else range(0)
        is_compact = len(run) < 2 or len(run) * shared.row_bytes <= 2 * nbytes + _BLOCK_BYTES
        is_all = is_compact and len(rows) == len(self) and sum(map(len, shared.rows_in_reach())) <= len(rows)
        if is_all and shared.may_change():
            shared.make_real()  # which reads no more
        if shared.snapshot is None or is_compact:
            return shared.lend(run, lambda whole: self._taken_from(whole)[index])
        values = np.asarray(LazyArray(self._view)[index])
        values.flags.writeable = False
        return values

    def __setitem__(self, index: Any, value: object) -> None:
        """Write. NumPy shuffles all but an ndarray by `a[i], a[j] = a[j], a[i]`, which on views would lose row i."""
        array, rows, displaced = self._writable(), self._latest_rows, self._displaced
        self._latest_rows, self._displaced = (), None
        if is_integer(index):
            if displaced and displaced.target == index and displaced.overwritten.array() is value:
                is_untouched = np.asarray(value).tobytes() == array[index].tobytes()
                value = displaced.old_values if is_untouched else value
            elif len(rows) == 2 and rows[0].array() is value and rows[1].number == index:
                self._displaced = _HalfSwap(rows[0].number, rows[1], array[index].copy())
        array[index] = value

    def __iter__(self) -> Iterator[Any]:
        row_bytes, band = max(1, self._copied.row_bytes), self._view.band_rows
        step = band * max(1, _BLOCK_BYTES // (band * row_bytes))
        for start in range(0, len(self), step):
            part = self[start : start + step]
            yield from part._as_ndarray(part._rows, ..., part.nbytes)

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray:
        if copy or (dtype is not None and dtype != self.dtype):
            return super().__array__(dtype)
        return self._as_ndarray(self._rows, ..., self.nbytes)

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        if function in _VIEWING_FUNCTIONS and arguments and isinstance(arguments[0], PrivateCopy):
            arguments = (PrivateCopy.__array__(arguments[0]), *arguments[1:])
        return super().__array_function__(function, types, arguments, options)

    def __getattr__(self, name: str) -> Any:
        if name in ("flat", "flags", "strides", "view"):
            return getattr(np.asarray(self), name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("flat", "imag", "real"):
            setattr(self._writable(), name, value)
        else:
            object.__setattr__(self, name, value)


@stable_name
class LazyResult(PrivateCopy):
    """The result of an operation on a lazy array. It stands in for the ndarray that NumPy would give.

    Reading it leaves it lazy, so `numpy.asarray` gives a copy until its first write.
    """

    def __init__(self, view: View) -> None:
        super().__init__(view)
        share_as_ndarray(LazyArray)  # also in a program that loads no dataset

    def __repr__(self) -> str:
        return f"<gpuslab lazy array: shape {self.shape}, {self.dtype}, made of {self._view.source.name}>"

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray:
        if self._is_read or copy is False:
            return super().__array__(dtype, copy)
        return LazyArray.__array__(self, dtype)

    def _on_values(self, name: str, arguments: Sequence[object], options: Mapping[str, object]) -> Any:
        if name in _VIEWING_METHODS:
            return getattr(super().__array__(), name)(*arguments, **options)
        return super()._on_values(name, arguments, options)

    def _change_in_place(self, name: str, other: object) -> bool:
        """Become a new lazy copy with the operator's values, unless a view or a feed would have to see them."""
        if self._is_read or not self._copied.has_one_user():
            return False
        if (change := operator_change(name, getattr(operator, f"__{name}__"), (self, other), 0)) is None:
            return False
        changed = change(self._view)
        if not np.can_cast(changed.dtype, self.dtype, "same_kind"):
            getattr(np.ones((), self.dtype), f"__i{name}__")(np.ones((), changed.dtype))  # NumPy's error, unread
            return False
        view = prepared.cast(changed, self.dtype)
        self._attach(CopiedRows(view), (), range(len(self)), self.shape, self.dtype)
        return True

    def __getattr__(self, name: str) -> Any:
        if name in ("byteswap", "ctypes", "data", "flat", "setflags", "view"):  # by which a program may write
            return getattr(self._writable(), name)
        if name in ("T", "imag", "real"):
            return getattr(super().__array__(), name)
        if name.startswith("_") or not hasattr(np.ndarray, name) or name in OF_NDARRAY:
            return super().__getattr__(name)
        return getattr(np.asarray(self), name)


collections.abc.Sequence.register(PrivateCopy)  # or NumPy warns that a shuffle may give duplicates
