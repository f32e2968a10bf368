"""The lazy array that `gpuslab.open` and `get_value(borrow=True)` give."""

from __future__ import annotations

import functools
import math
import operator
import os
import types
from typing import TYPE_CHECKING, Any, Callable, Collection, Iterator, Literal, Mapping, Sequence, TypeVar

import numpy as np

from gpuslab import pickles
from gpuslab.array import indexing, operations
from gpuslab.array.operations import Casting, Change, MemoryOrder
from gpuslab.array.preview import PreviewMixin
from gpuslab.array.reductions import Axes, Description, describe, reduce
from gpuslab.array.snapshot import unchanging
from gpuslab.common.arguments import unnamed_in_errors
from gpuslab.errors import ArgumentError, ReadOnlyError
from gpuslab.io.scan import scan
from gpuslab.pickles import stable_name
from gpuslab.sources.derived import prepared
from gpuslab.sources.formats.ndarray import MemorySource
from gpuslab.sources.formats.table import TableSource, is_file_of
from gpuslab.sources.protocol import details_of
from gpuslab.sources.view import View, numeric_dtype

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

Values = TypeVar("Values")

# ndarray's members that change nothing. These read the whole array first.
_READ_WHOLE = {
    *("T", "flatten", "ravel", "repeat"),
    *("argmax", "argmin", "argpartition", "argsort", "choose", "compress", "nonzero", "searchsorted"),
    *("clip", "conj", "conjugate", "cumprod", "cumsum", "diagonal", "dot", "imag", "prod", "real", "round", "trace"),
    *("item", "tobytes", "tofile", "tolist"),
}
_WRITING = {"fill", "itemset", "partition", "put", "resize", "setfield", "sort"}
OF_NDARRAY = _READ_WHOLE | _WRITING
_UNSTREAMED_OPTIONS = {"initial", "mean", "where"}  # with which a reduction reads the whole array
_SAVING_FUNCTIONS = (np.save, np.savez, np.savez_compressed)
_JOINING_FUNCTIONS = (np.concatenate, np.vstack, np.hstack, np.dstack, np.stack, np.column_stack)


@stable_name
@unnamed_in_errors
class LazyArray(PreviewMixin):
    """A read-only array that stays where it is stored.

    As with a memmap, a slice of rows is another lazy array, and any other index reads the rows that it names.
    `sum`, `mean`, `var`, `std`, `min`, `max`, `any` and `all` stream in bounded memory. `subset`, `astype`, `reshape`
    and `transpose` within rows, `numpy.concatenate` along the rows, and arithmetic with a number or one row's values
    give a lazy array. Everything else that NumPy does with it reads it whole, and is refused if it wouldn't fit in RAM.
    """

    def __init__(self, view: View) -> None:
        self._view = view

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype:
        return self._view.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The stored array's attributes, without those that were applied. `classes` names the codes of labels."""
        return types.MappingProxyType(details_of(self._view.source).attributes)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<gpuslab lazy array: {self._view}>"

    def __getitem__(self, index: object) -> Any:
        entries = indexing.normalised(index, self.shape)
        view = indexing.as_view(self._view, entries)
        return indexing.read_indexed(self._view, entries) if view is None else type(self)(view)

    def __iter__(self) -> Iterator[Any]:
        for _, piece in scan(self._view):
            for row in piece:
                yield row.copy()

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ArgumentError("A lazy array has no memory to share. Leave copy=False out.")
        if dtype is not None and dtype != self.dtype:
            operations.require_room(
                f"An array of {np.dtype(dtype)}", [self._view], self.size * np.dtype(dtype).itemsize
            )
        values = indexing.read_to_ram(self._view, range(len(self)))
        return values if dtype is None else values.astype(dtype, copy=False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> Any:
        if method == "__call__":
            if (
                not options
                and (result := _lazy_result(operations.OPERATOR_OF.get(ufunc, ""), ufunc, inputs)) is not None
            ):
                return result
            _require_room(f"numpy.{ufunc.__name__}", ufunc, inputs, "out" not in options and not ufunc.signature)
        if out := options.get("out"):
            options["out"] = tuple(map(_for_writing, out))
        if method == "at":
            inputs = (_for_writing(inputs[0]), *inputs[1:])
        if isinstance(options.get("where"), LazyArray):
            options["where"] = np.asarray(options["where"])
        arrays = (np.asarray(value) if isinstance(value, LazyArray) else value for value in inputs)
        result = getattr(ufunc, method)(*arrays, **options)
        return out[0] if out and len(out) == 1 else result

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        if function in _SAVING_FUNCTIONS:  # they empty their file first, and the rows may lie in it
            read = functools.partial(_values_to_save, arguments[0] if arguments else options.get("file"))
            arguments, options = tuple(map(read, arguments)), {name: read(value) for name, value in options.items()}
        if function in _JOINING_FUNCTIONS and arguments and isinstance(parts := arguments[0], (list, tuple)):
            if (joined := _concatenated(function, parts, *arguments[1:], **options)) is not None:
                return joined
            if views := _unread(parts):
                operations.require_room(f"numpy.{function.__name__}", views, sum(view.nbytes for view in views))
        if arguments and operations.writes_to_first(function, arguments, options):
            arguments = (_for_writing(arguments[0]), *arguments[1:])
        if "out" in options:
            options = {**options, "out": _for_writing(options["out"])}
        others = tuple(kind for kind in types if not issubclass(kind, LazyArray))
        return np.empty(0).__array_function__(function, others, arguments, options)

    def _for_one_value(self) -> np.ndarray:
        """The array to make a number of. A longer one has a stand-in, which gives NumPy's error with nothing read."""
        return np.asarray(self) if self.size <= 1 else np.empty(2)

    def __bool__(self) -> bool:
        return bool(self._for_one_value())

    def __int__(self) -> int:
        return int(self._for_one_value())

    def __float__(self) -> float:
        return float(self._for_one_value())

    def __complex__(self) -> complex:
        return complex(self._for_one_value())

    def __bytes__(self) -> bytes:
        return self.tobytes()  # or Python would make one byte of each value

    def __divmod__(self, other: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(self, other)

    def __rdivmod__(self, other: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(other, self)

    def __contains__(self, value: object) -> bool:
        return value in np.asarray(self)

    def __getattr__(self, name: str) -> Any:
        if name in _WRITING:
            return lambda *arguments, **options: getattr(self._writable(), name)(*arguments, **options)
        if name not in _READ_WHOLE:
            raise AttributeError(f"A lazy array has no attribute {name!r}. numpy.asarray(array) gives an ndarray.")
        if not callable(getattr(np.ndarray, name)):
            return getattr(np.asarray(self), name)
        return lambda *arguments, **options: self._on_values(name, arguments, options)

    def _on_values(self, name: str, arguments: Sequence[object], options: Mapping[str, Any]) -> Any:
        """One of ndarray's methods, on the whole array in RAM."""
        for view in _unread([self]):
            operations.require_room(name, [view], operations.method_bytes(view, name, arguments, options))
        return getattr(np.asarray(self), name)(*arguments, **options)

    @property
    def _is_read(self) -> bool:
        """Whether its values are in an ndarray of its own, as after a write."""
        return False

    @property
    def _stays_lazy(self) -> bool:
        """Whether its operations give lazy arrays. A table changes at each step, so a copy of it is due anyway."""
        return not (self._is_read or isinstance(self._view.source, TableSource))

    def _changed(self, change: Change) -> LazyArray:
        """A new lazy array: the present values after this change."""
        return pickles.LazyResult(change(unchanging(self._view)))

    def _rearranged(self, change: Change, move: Callable[[np.ndarray], np.ndarray]) -> LazyArray | np.ndarray:
        """The array after a change that moves values within rows. `move` does that to any rows of an ndarray."""
        return self._changed(change)

    def subset(self, rows: object) -> LazyArray:
        """A lazy array of some rows, such as a fold. It reads nothing, whereas `array[rows]` reads them.

        Args:
            rows: Row numbers in any order, or a mask with a bool for each row.

        >>> gpuslab.open(np.arange(10, 20)).subset([7, 2, 4])[1:].sum().item()
        26
        """
        return type(self)(prepared.subset(self._view, operations.row_numbers(rows, len(self))))

    def astype(
        self,
        dtype: DTypeLike,
        order: MemoryOrder = "K",
        casting: Casting = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> LazyArray | np.ndarray:
        """As `ndarray.astype`, and lazy. Unlike `open`'s `dtype=`, it lets a value change."""
        wanted = np.empty(0, self.dtype).astype(dtype, order, casting).dtype
        if not (self._stays_lazy and operations.is_numeric(wanted)) or order in ("F", "f"):
            return self._on_values("astype", (dtype, order, casting, subok, copy), {})
        return self._changed(lambda view: prepared.cast(view, numeric_dtype(wanted)))

    def reshape(self, *shape: Any, **options: object) -> LazyArray | np.ndarray:
        """As `ndarray.reshape`. It is lazy where the number of rows stays."""
        if self._stays_lazy and options in ({}, {"order": "C"}):
            lengths = operations.blank(self.shape, self.dtype).reshape(*shape).shape
            if lengths[:1] == self.shape[:1]:
                change = functools.partial(prepared.reshaped, row_shape=lengths[1:])
                return self._rearranged(change, lambda rows: rows.reshape(len(rows), *lengths[1:]))
        return self._on_values("reshape", shape, options)

    def squeeze(self, axis: Axes = None) -> LazyArray | np.ndarray:
        """As `ndarray.squeeze`. It is lazy where the axis of rows stays."""
        return self.reshape(operations.blank(self.shape, self.dtype).squeeze(axis).shape)

    def transpose(self, *axes: Any) -> LazyArray | np.ndarray:
        """As `ndarray.transpose`. It is lazy where the rows stay first."""
        order = np.empty(range(self.ndim)).transpose(*axes).shape  # each axis' length is its number
        if order[0] or not self._stays_lazy:
            return self._on_values("transpose", axes, {})
        return self._rearranged(functools.partial(prepared.transposed, order=order), lambda rows: rows.transpose(order))

    def swapaxes(self, axis1: int, axis2: int) -> LazyArray | np.ndarray:
        """As `ndarray.swapaxes`. It is lazy where the rows stay first."""
        return self.transpose(np.empty(range(self.ndim)).swapaxes(axis1, axis2).shape)

    def _change_in_place(self, name: str, other: object) -> bool:
        """Whether an operator such as `-=` could be done without reading."""
        return False

    def _borrowed_view(self) -> View:
        """The view for a feed or a variable that borrows this array."""
        return self._view

    def _writable(self) -> np.ndarray:
        raise ReadOnlyError(
            f"{self._view} is read-only. Change a copy (numpy.array(rows)), or swap a variable's data with set_value."
        )

    def __setitem__(self, index: object, value: object) -> None:
        self._writable()[index] = value

    def copy(self, order: MemoryOrder = "C") -> np.ndarray:
        """The whole array in RAM."""
        return np.asarray(LazyArray.__array__(self), order=order)

    def take(
        self,
        indices: object,
        axis: int | None = None,
        out: np.ndarray | None = None,
        mode: Literal["raise", "wrap", "clip"] = "raise",
    ) -> Any:
        """As `ndarray.take`. Reads only the rows that it names."""
        np.empty((1,) * self.ndim).take(0, axis, mode=mode)  # NumPy checks the axis and the mode
        length = self.size if axis is None else self.shape[axis]
        if isinstance(indices, np.ndarray):
            indices = indices.astype(np.int64, casting="same_kind")  # NumPy cuts floats short only in a list
        index = np.asarray(indices, np.int64)
        index = {"raise": index, "wrap": index % max(1, length), "clip": index.clip(0, length - 1)}[mode]
        if axis is None:
            values = self[np.unravel_index(indexing.checked(index, length), self.shape)]
        else:
            values = self[(slice(None),) * (axis % self.ndim) + (index,)]
        return values if out is None else operations.filled(out, values)

    def describe(self, axis: Axes = 0) -> Description:
        """The min, max, mean, std and count of NaNs, in one pass that skips NaNs.

        Args:
            axis: The axes that are reduced, as in NumPy: 0 for each column's figures, (0, 2, 3) for those of each
                channel of images, None for those of all values.
        """
        return describe(self._view, axis)

    def _reduced(self, name: str, **options: Any) -> Any:
        if options.keys() & _UNSTREAMED_OPTIONS:
            return self._on_values(name, (), options)
        return reduce(self._view, name, **options)

    def sum(
        self,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: np.ndarray | None = None,
        keepdims: bool = False,
        **options: object,
    ) -> Any:
        return self._reduced("sum", axis=axis, dtype=dtype, out=out, keepdims=keepdims, **options)

    def mean(
        self,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: np.ndarray | None = None,
        keepdims: bool = False,
        **options: object,
    ) -> Any:
        return self._reduced("mean", axis=axis, dtype=dtype, out=out, keepdims=keepdims, **options)

    def var(
        self,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: np.ndarray | None = None,
        ddof: int = 0,
        keepdims: bool = False,
        **options: object,
    ) -> Any:
        return self._reduced("var", axis=axis, dtype=dtype, out=out, ddof=ddof, keepdims=keepdims, **options)

    def std(
        self,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: np.ndarray | None = None,
        ddof: int = 0,
        keepdims: bool = False,
        **options: object,
    ) -> Any:
        return self._reduced("std", axis=axis, dtype=dtype, out=out, ddof=ddof, keepdims=keepdims, **options)

    def min(self, axis: Axes = None, out: np.ndarray | None = None, keepdims: bool = False, **options: object) -> Any:
        return self._reduced("min", axis=axis, out=out, keepdims=keepdims, **options)

    def max(self, axis: Axes = None, out: np.ndarray | None = None, keepdims: bool = False, **options: object) -> Any:
        return self._reduced("max", axis=axis, out=out, keepdims=keepdims, **options)

    def any(self, axis: Axes = None, out: np.ndarray | None = None, keepdims: bool = False, **options: object) -> Any:
        return self._reduced("any", axis=axis, out=out, keepdims=keepdims, **options)

    def all(self, axis: Axes = None, out: np.ndarray | None = None, keepdims: bool = False, **options: object) -> Any:
        return self._reduced("all", axis=axis, out=out, keepdims=keepdims, **options)


@stable_name
class BorrowedValue(LazyArray):
    """What `get_value(borrow=True)` gives. Programs expect a write to its views to reach the variable, so it raises."""

    def __iter__(self) -> Iterator[Any]:
        return map(_read_only, super().__iter__())

    @property
    def flags(self) -> Any:
        return operations.blank(self.shape, self.dtype).flags

    def _rearranged(self, change: Change, move: Callable[[np.ndarray], np.ndarray]) -> LazyArray | np.ndarray:
        return BorrowedValue(change(self._view))

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray:
        is_lent = isinstance(self._view.source, TableSource) and self._view.plain_array is not None
        values = np.asarray(self._view.held_array, dtype) if is_lent and not copy else super().__array__(dtype, copy)
        return values if copy or values.dtype != self.dtype else _read_only(values)


def _values_to_save(target: object, value: object) -> object:
    """A lazy array as an ndarray that writing this file leaves alone. It is a copy unless the values are at hand."""
    if not isinstance(value, LazyArray):
        return value
    view = value._view
    if (array := view.uncast_array) is None:
        return np.asarray(value)
    if (mapping := getattr(view.source, "mapping", None)) is not None:
        if not isinstance(target, (str, os.PathLike)):
            return np.asarray(value)
        paths = [os.fspath(target) + ending for ending in ("", ".npy", ".npz")]  # NumPy adds those
        if any(os.path.exists(path) and is_file_of(mapping, path) for path in paths):
            return np.asarray(value)
    return array


def _read_only(values: Values) -> Values:
    if isinstance(values, np.ndarray):
        values.flags.writeable = False
    return values


def _for_writing(array: object) -> object:
    return array._writable() if isinstance(array, LazyArray) else array


def _unread(values: Sequence[object]) -> list[View]:
    """The views of those among the values that NumPy would have to read."""
    return [each._view for each in values if isinstance(each, LazyArray) and not each._is_read]


def _is_plain(value: object) -> bool:
    """Whether NumPy's arithmetic takes it as an array or a number. A masked array or a Theano variable has its own."""
    is_array = isinstance(value, np.ndarray) and not isinstance(value, (np.ma.MaskedArray, np.matrix))
    is_own = isinstance(value, LazyArray) or (is_array and type(value).__module__.startswith(("numpy", "gpuslab")))
    return is_own or isinstance(value, (int, float, complex, np.generic, list, tuple))


def operator_change(name: str, function: Callable[..., np.ndarray], inputs: Sequence[Any], place: int) -> Change | None:
    """The change that an operator's function makes of the lazy array `inputs[place]`, if that can stay lazy."""
    array, others = inputs[place], [*inputs[:place], *inputs[place + 1 :]]
    if name not in operations.OPERATOR_OF.values() or len(others) > 1 or not all(map(_is_plain, others)):
        return None
    if not array._stays_lazy or any(view.shape[0] > 1 and len(view.shape) >= array.ndim for view in _unread(others)):
        return None
    others = [np.asarray(each) if isinstance(each, LazyArray) else each for each in others]

    def trial(values: np.ndarray) -> np.ndarray:
        return function(*others[:place], values, *others[place:])

    return operations.arithmetic(array.shape, array.dtype, name, others, place > 0, trial)


def _lazy_result(name: str, function: Callable[..., np.ndarray], inputs: Sequence[Any]) -> LazyArray | None:
    """The lazy result of an operator's function, or None. Of two lazy arrays, the smaller is the operand."""
    if not (places := [k for k, each in enumerate(inputs) if isinstance(each, LazyArray)]):
        return None
    place = max(places, key=lambda k: (inputs[k].ndim, len(inputs[k])))
    change = operator_change(name, function, inputs, place)
    return None if change is None else inputs[place]._changed(change)


def _require_room(
    what: str, function: Callable[..., object], inputs: Sequence[object], has_result: bool = True
) -> None:
    if views := _unread(inputs):
        operations.require_room(what, views, operations.broadcast_bytes(function, inputs) if has_result else 0)


def _concatenated(
    function: Callable[..., np.ndarray],
    parts: Sequence[Any],
    axis: object = 0,
    out: np.ndarray | None = None,
    **options: Any,
) -> LazyArray | None:
    """The lazy result of one of NumPy's joins, or None unless it is along the rows."""
    lazy = [each for each in parts if isinstance(each, LazyArray)]
    if out is not None or not any(each._stays_lazy for each in lazy) or not all(map(_is_plain, parts)):
        return None
    rank = lazy[0].ndim
    if function not in (np.concatenate, np.vstack if rank > 1 else np.hstack) or axis not in (0, -rank):
        return None
    parts = [each if isinstance(each, LazyArray) else np.asarray(each) for each in parts]
    if any(each.ndim != rank or each.dtype.kind not in "biufc" for each in parts):
        return None
    dtype = function([np.empty((0, *each.shape[1:]), each.dtype) for each in parts], **options).dtype
    if not operations.is_numeric(dtype):
        return None
    views = [
        unchanging(each._view if isinstance(each, LazyArray) else View.whole(MemorySource(each))) for each in parts
    ]
    return pickles.LazyResult(prepared.concatenated([prepared.cast(view, numeric_dtype(dtype)) for view in views]))


def _in_place(name: str) -> Callable[[LazyArray, object], LazyArray]:
    def operate(self: LazyArray, other: object) -> LazyArray:
        if self._change_in_place(name, other):
            return self
        return NotImplemented if getattr(self._writable(), f"__i{name}__")(other) is NotImplemented else self

    return operate


def _operator(name: str, is_reflected: bool = False) -> Callable[..., object]:
    """A lazy operator, or else ndarray's own, which knows to give way to an operand such as a Theano variable."""
    function = getattr(operator, f"__{name}__")

    def operate(self: LazyArray, *other: object) -> object:
        inputs = (*other, self) if is_reflected else (self, *other)
        if (result := _lazy_result(name, function, inputs)) is not None:
            return result
        _require_room(f"The operator {name}", function, inputs, has_result=name != "matmul")
        values = np.asarray(self)
        return getattr(values, f"__r{name}__")(*other) if is_reflected else function(values, *other)

    return operate


for _name in (
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
):
    setattr(LazyArray, f"__{_name}__", _operator(_name))
    setattr(LazyArray, f"__r{_name}__", _operator(_name, is_reflected=True))
    setattr(LazyArray, f"__i{_name}__", _in_place(_name))
for _name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(LazyArray, f"__{_name}__", _operator(_name))
