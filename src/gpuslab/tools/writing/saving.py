"""`gpuslab.save`."""

from __future__ import annotations

import numbers
import os
import sys
from typing import Any, Iterable, Iterator, Mapping, Union

import numpy as np
from tqdm import tqdm

from gpuslab.api import load
from gpuslab.array.lazy import LazyArray
from gpuslab.array.opening import open_array
from gpuslab.array.text import BLOCK_ROWS, TextArray, as_text
from gpuslab.errors import ArgumentError, WrongTypeError
from gpuslab.framework import choose
from gpuslab.io.scan import scan
from gpuslab.sources.names import is_path
from gpuslab.sources.opening.detect import refuse_masks
from gpuslab.sources.opening.shard_order import require_same_shard_order
from gpuslab.sources.protocol import details_of
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.annotations import class_names
from gpuslab.tools.writing.appending import Appender
from gpuslab.tools.writing.output import Output
from gpuslab.tools.writing.sink import text_dtype

_Stored = Union[View, TextArray, np.ndarray]  # an ndarray is one of text


def save(
    path: str | os.PathLike[str],
    outputs: object,
    givens: Mapping[Any, Any] | Iterable[tuple[Any, Any]] | None = None,
    *,
    chunk_rows: int | None = None,
    compression: str | None = None,
    force: bool = False,
) -> None:
    """Write a value for each row of a whole set, piece by piece. The file appears when it is whole.

    Args:
        path: Ends in .npy, .h5 or .zarr. "out.h5:/test" names the array, or the group of several.
        outputs: An expression of datasets, a lazy array, an ndarray or a list of str; or a dict of these by their
            names, all with as many rows. Only expressions need Theano.
        givens: As for `theano.function`. A value may also be a lazy array.
        chunk_rows, compression, force: As for `create`. A file that is read for the result is never replaced.

    >>> x = gpuslab.load(np.arange(12, dtype="float32").reshape(4, 3))
    >>> gpuslab.save("sums.h5", {"sum": x.sum(1), "name": ["a", "b", "c", "d"]})
    >>> float(gpuslab.open("sums.h5:/sum")[3]), gpuslab.open("sums.h5:/name")[3]
    (30.0, 'd')
    """
    output = Output(path, chunk_rows, compression, force)
    keys, values = _named(outputs, output)
    expressions = {name: value for name, value in values.items() if _is_variable(value)}
    stored = {name: _opened(name, value) for name, value in values.items() if name not in expressions}
    views = [each for each in stored.values() if isinstance(each, View)]
    classes = {name: _classes(name, each) for name, each in stored.items()}
    lengths, function = {name: each.shape[0] for name, each in stored.items()}, None
    givens = dict(givens or {})
    if expressions:
        choose("gpuslab.save of an expression")
        from gpuslab.graph.reduce.handover import RowFunction

        givens = {old: _given(old, new) for old, new in givens.items()}
        function = RowFunction(expressions, givens)
        views, lengths = [*views, *function.views], {**lengths, **function.lengths}
        for name, value in expressions.items():  # a dataset itself has a view
            classes[name] = _classes(name, getattr(givens.get(value, value), "_view", None))
    _require_equal(lengths)
    require_same_shard_order(views)
    output.require_apart_from([*views, *(each for each in stored.values() if isinstance(each, TextArray))])
    for name in filter(None, map(_file_of, [*values.values(), *givens.values()])):
        output.require_apart(os.fspath(name))

    with output.writing(), tqdm(unit=" rows", unit_scale=True, disable=None) as bar:
        arrays = _ArraysInStep(output, keys, lengths, classes, bar)
        for name, each in stored.items():
            arrays.add_stored(name, each)
        if function:
            function.run(arrays.receive)
        arrays.copy_the_rest()


def _named(outputs: object, output: Output) -> tuple[dict[str, str], dict[str, Any]]:
    """The keys in the file and the values, both by the names that errors give them."""
    if not isinstance(outputs, Mapping):
        return {"the output": output.only_key}, {"the output": outputs}
    keys = {f"the output {name!r}": key for name, key in zip(outputs, output.keys_of(outputs))}
    return keys, dict(zip(keys, outputs.values()))


def _is_variable(value: object) -> bool:
    return hasattr(value, "owner") and hasattr(value, "type")


def _given(variable: Any, value: Any) -> object:
    """A value of `givens` for Theano. A lazy array becomes a dataset, in the variable's dtype if that is wider."""
    if is_path(value) or isinstance(value, TextArray):
        raise WrongTypeError(f"givens has text or a path for {variable}. Give numbers, such as gpuslab.load(path).")
    if not all(hasattr(each, "dtype") and hasattr(each, "ndim") for each in (variable, value)):
        return value
    if isinstance(value, LazyArray):
        value = load(value, dtype=variable.dtype if np.can_cast(value.dtype, variable.dtype) else None)
    if value.ndim != variable.ndim:
        raise WrongTypeError(f"{variable} has {variable.ndim} dimensions, and its value in givens has {value.ndim}.")
    if value.dtype != variable.dtype:
        raise WrongTypeError(
            f"{variable} is {variable.dtype}, and its value in givens is {value.dtype}. Cast that, as in "
            f"gpuslab.load(data, dtype={variable.dtype!r})."
        )
    return value


def _opened(name: str, value: object) -> _Stored:
    if isinstance(value, (numbers.Number, np.generic)):
        raise WrongTypeError(f"{name} is a single value, and save writes one for each row. Store it with numpy.save.")
    if isinstance(value, (list, tuple)):
        if any(_is_variable(each) or isinstance(each, LazyArray) for each in value):
            raise WrongTypeError(f"{name} is a list of arrays. Give a dict, with a name for each.")
        if any(map(is_path, value)):
            value = np.asarray(value, object)
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if isinstance(value, TextArray) or kind not in ("O", "S", "U", "T"):
        return open_array(value)
    refuse_masks(value)
    values = np.asarray(value)
    if values.dtype.kind in "biufc":  # pandas' categories may be numbers
        return open_array(values)
    if values.ndim != 1 or (values.dtype.kind not in "SUT" and not all(map(is_path, values))):
        raise WrongTypeError(f"{name} is neither numbers nor a vector of text.")
    return values


def _file_of(array: object) -> str | None:
    """The file of a memmap or an h5py dataset. One of text, or in `givens`, is read without a view."""
    if isinstance(array, np.memmap):
        return array.filename
    h5py = sys.modules.get("h5py")
    return array.file.filename if h5py and isinstance(array, h5py.Dataset) else None


def _classes(name: str, array: object) -> list[str] | None:
    return class_names(details_of(array.source), name) if isinstance(array, View) else None


def _require_equal(lengths: Mapping[str, int]) -> None:
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{name} has {n_rows:,}" for name, n_rows in lengths.items())
        raise ArgumentError(f"Outputs that are saved together need the same number of rows, but {counts}.")


def _pieces(array: _Stored) -> Iterator[np.ndarray]:
    if isinstance(array, View):
        return (piece for _, piece in scan(array)) if array.nbytes else iter([np.empty(array.shape, array.dtype)])
    if isinstance(array, TextArray):
        return array.pieces()
    blocks = (array[start : start + BLOCK_ROWS].tolist() for start in range(0, len(array), BLOCK_ROWS))
    return (np.array([as_text(os.fspath(text)) for text in block], object) for block in blocks)


class _ArraysInStep:
    """The arrays that are being written. Stored ones keep pace with computed ones, and so are read meanwhile."""

    def __init__(
        self,
        output: Output,
        keys: dict[str, str],
        lengths: dict[str, int],
        classes: dict[str, list[str] | None],
        bar: tqdm,
    ) -> None:
        self._output, self._keys, self._lengths, self._classes, self._bar = output, keys, lengths, classes, bar
        self._appenders: dict[str, Appender] = {}
        self._unread: dict[str, Iterator[np.ndarray]] = {}

    def add_stored(self, name: str, array: _Stored) -> None:
        dtype = array.dtype if isinstance(array, View) else text_dtype(_pieces(array), self._output.format, name)
        self._add(name, array.shape[1:], dtype)
        self._unread[name] = _pieces(array)

    def _add(self, name: str, row_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._appenders[name] = self._output.add(self._keys[name], row_shape, dtype, self._lengths[name])
        if (classes := self._classes[name]) and not self._output.is_bare:
            self._output.name_classes(self._keys[name], classes)

    def receive(self, name: str, rows: np.ndarray, n_rows: int) -> None:
        if name not in self._appenders:
            self._lengths[name] = n_rows
            _require_equal(self._lengths)
            self._add(name, rows.shape[1:], rows.dtype)
        self._appenders[name].take(rows)
        self._copy_up_to(self._appenders[name].n_rows)

    def _copy_up_to(self, n_rows: int) -> None:
        self._show_progress()
        while behind := [name for name in self._unread if self._appenders[name].n_rows < n_rows]:
            name = min(behind, key=lambda name: self._appenders[name].n_rows)
            self._appenders[name].append(next(self._unread[name]))
            self._show_progress()

    def _show_progress(self) -> None:
        self._bar.total = max(self._lengths.values())
        self._bar.update(sum(each.n_rows for each in self._appenders.values()) // len(self._keys) - self._bar.n)

    def copy_the_rest(self) -> None:
        self._copy_up_to(max(self._lengths.values()))
        for pieces in self._unread.values():
            next(pieces, None)  # a scan ends, and gives its buffers back
        _require_equal({name: self._appenders[name].n_rows for name in self._keys})
