"""The lazy array that `gpuslab.open` and `get_value(borrow=True)` give."""

from __future__ import annotations

import functools
import math
import os
import types
from typing import Any, Iterator, Mapping

import numpy as np

from gpuslab.array import indexing
from gpuslab.array.preview import PreviewMixin
from gpuslab.array.reductions import Description, describe, reduce
from gpuslab.common.arguments import unnamed_in_errors
from gpuslab.errors import ArgumentError, ReadOnlyError
from gpuslab.io.scan import scan
from gpuslab.pickles import stable_name
from gpuslab.sources.formats.table import TableSource, is_file_of
from gpuslab.sources.protocol import details_of
from gpuslab.sources.view import View

# ndarray's members that change nothing. These read the whole array first.
_READ_WHOLE = {
    *("T", "astype", "flatten", "ravel", "repeat", "reshape", "squeeze", "swapaxes", "transpose"),
    *("argmax", "argmin", "argsort", "nonzero", "searchsorted"),
    *("clip", "conj", "cumprod", "cumsum", "diagonal", "dot", "imag", "prod", "real", "round", "trace"),
    *("item", "tobytes", "tofile", "tolist"),
}
_WRITING = {"fill", "itemset", "partition", "put", "resize", "setfield", "sort"}
_SAVING_FUNCTIONS = (np.save, np.savez, np.savez_compressed)


@stable_name
@unnamed_in_errors
class LazyArray(PreviewMixin):
    """A read-only array that stays where it is stored.

    As with a memmap, a slice of rows is another lazy array, and any other index reads the rows that it names.
    `sum`, `mean`, `var`, `std`, `min`, `max`, `any` and `all` stream in bounded memory. Everything else that NumPy
    does with it reads it whole, and is refused if it wouldn't fit in RAM.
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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ArgumentError("A lazy array has no memory to share. Leave copy=False out.")
        values = indexing.read_to_ram(self._view, range(len(self)))
        return values if dtype is None else values.astype(dtype, copy=False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if out := options.get("out"):
            options["out"] = tuple(map(_for_writing, out))
        if method == "at":
            inputs = (_for_writing(inputs[0]), *inputs[1:])
        if isinstance(options.get("where"), LazyArray):
            options["where"] = np.asarray(options["where"])
        arrays = (np.asarray(value) if isinstance(value, LazyArray) else value for value in inputs)
        result = getattr(ufunc, method)(*arrays, **options)
        return out[0] if out and len(out) == 1 else result

    def __array_function__(self, function: Any, types: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if function in _SAVING_FUNCTIONS:  # they empty their file first, and the rows may lie in it
            read = functools.partial(_safe_from, arguments[0] if arguments else options.get("file"))
            arguments, options = tuple(map(read, arguments)), {name: read(value) for name, value in options.items()}
        others = tuple(kind for kind in types if not issubclass(kind, LazyArray))
        return np.empty(0).__array_function__(function, others, arguments, options)

    def __bool__(self) -> bool:
        return bool(np.asarray(self) if self.size <= 1 else np.empty(2))  # NumPy's own error, with nothing read

    def __contains__(self, value: object) -> bool:
        return value in np.asarray(self)

    def __getattr__(self, name: str) -> Any:
        if name in _WRITING:
            return lambda *arguments, **options: getattr(self._writable(), name)(*arguments, **options)
        if name not in _READ_WHOLE:
            raise AttributeError(f"A lazy array has no attribute {name!r}. numpy.asarray(array) gives an ndarray.")
        if not callable(getattr(np.ndarray, name)):
            return getattr(np.asarray(self), name)
        return lambda *arguments, **options: getattr(np.asarray(self), name)(*arguments, **options)

    def _borrowed_view(self) -> View:
        """The view for whoever is to follow this array."""
        return self._view

    def _writable(self) -> np.ndarray:
        raise ReadOnlyError(
            f"{self._view} is read-only. Change a copy (numpy.array(rows)), or swap a variable's data with set_value."
        )

    def __setitem__(self, index: object, value: Any) -> None:
        self._writable()[index] = value

    def copy(self, order: Any = "C") -> np.ndarray:
        """The whole array in RAM."""
        return np.asarray(LazyArray.__array__(self), order=order)

    def take(self, indices: Any, axis: int | None = None, out: Any = None, mode: Any = "raise") -> Any:
        """As `ndarray.take`. Reads only the rows that it names."""
        length = self.size if axis is None else self.shape[axis]
        index = np.asarray(indices, np.int64)
        index = {"raise": index, "wrap": index % max(1, length), "clip": index.clip(0, length - 1)}[mode]
        if axis is None:
            values = self[np.unravel_index(indexing.checked(index, length), self.shape)]
        else:
            values = self[(slice(None),) * (axis % self.ndim) + (index,)]
        if out is None:
            return values
        out[...] = values
        return out

    def describe(self, axis: int | tuple[int, ...] | None = 0) -> Description:
        """The min, max, mean, std and count of NaNs, in one pass that skips NaNs.

        Args:
            axis: The axes that are reduced, as in NumPy: 0 for each column's figures, (0, 2, 3) for those of each
                channel of images, None for those of all values.
        """
        return describe(self._view, axis)

    def sum(self, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return reduce(self._view, "sum", axis, out, keepdims, dtype=dtype)

    def mean(self, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return reduce(self._view, "mean", axis, out, keepdims, dtype=dtype)

    def var(self, axis: Any = None, dtype: Any = None, out: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
        return reduce(self._view, "var", axis, out, keepdims, dtype=dtype, ddof=ddof)

    def std(self, axis: Any = None, dtype: Any = None, out: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
        return reduce(self._view, "std", axis, out, keepdims, dtype=dtype, ddof=ddof)

    def min(self, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return reduce(self._view, "min", axis, out, keepdims)

    def max(self, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return reduce(self._view, "max", axis, out, keepdims)

    def any(self, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return reduce(self._view, "any", axis, out, keepdims)

    def all(self, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return reduce(self._view, "all", axis, out, keepdims)


@stable_name
class BorrowedValue(LazyArray):
    """What `get_value(borrow=True)` gives. Programs expect a write to its views to reach the variable, so it raises."""

    def __iter__(self) -> Iterator[Any]:
        return map(_read_only, super().__iter__())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        is_lent = isinstance(self._view.source, TableSource) and self._view.plain_array is not None
        values = np.asarray(self._view.held_array, dtype) if is_lent and not copy else super().__array__(dtype, copy)
        return values if copy or values.dtype != self.dtype else _read_only(values)


def _safe_from(target: Any, value: object) -> Any:
    """A lazy array as an ndarray that writing this file leaves alone. It is a copy unless the values are at hand."""
    if not isinstance(value, LazyArray):
        return value
    view = value._view
    if view.held_array is None or view.casts != (view.source.dtype,):
        return np.asarray(value)
    if (mapping := getattr(view.source, "mapping", None)) is not None:
        if not isinstance(target, (str, os.PathLike)):
            return np.asarray(value)
        paths = [os.fspath(target) + ending for ending in ("", ".npy", ".npz")]  # NumPy adds those
        if any(os.path.exists(path) and is_file_of(mapping, path) for path in paths):
            return np.asarray(value)
    return view.held_array


def _read_only(values: object) -> Any:
    if isinstance(values, np.ndarray):
        values.flags.writeable = False
    return values


def _for_writing(array: object) -> Any:
    return array._writable() if isinstance(array, LazyArray) else array


def _in_place(name: str) -> Any:
    def operate(self: LazyArray, other: object) -> LazyArray:
        return NotImplemented if getattr(self._writable(), name)(other) is NotImplemented else self

    return operate


def _on_values(name: str) -> Any:
    """ndarray's own operator, which knows to give way to an operand such as a Theano variable."""
    return lambda self, *other: getattr(np.asarray(self), name)(*other)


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
    setattr(LazyArray, f"__{_name}__", _on_values(f"__{_name}__"))
    setattr(LazyArray, f"__r{_name}__", _on_values(f"__r{_name}__"))
    setattr(LazyArray, f"__i{_name}__", _in_place(f"__i{_name}__"))
for _name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(LazyArray, f"__{_name}__", _on_values(f"__{_name}__"))
