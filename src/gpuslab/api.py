"""The two ways in: `open` for NumPy programs and `load` for Theano programs."""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, Any, Callable, Iterable, Mapping, NoReturn, Sequence, cast

from gpuslab.array.lazy import LazyArray
from gpuslab.array.opening import may_lack_chunks, open_array, open_view
from gpuslab.common.arguments import require_known
from gpuslab.common.sizes import Size, parse_size
from gpuslab.errors import NoKeysError, WrongTypeError
from gpuslab.framework import choose
from gpuslab.sources.view import View

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gpuslab.graph.variable.shared import SharedDataset


def open(
    source: object,
    key: str | None = None,
    *,
    field: str | None = None,
    dtype: DTypeLike = None,
    axis: int = 0,
    split: str | None = None,
    strict: bool = False,
    unpack: bool | None = None,
    stored_dtype: DTypeLike | None = None,
    shape: Sequence[int] | None = None,
    offset: int = 0,
    storage_options: Mapping[str, Any] | None = None,
    **unknown: NoReturn,
) -> LazyArray:
    """A read-only lazy array. Reads metadata only, and needs no Theano.

    A stored vector of text gives a lazy array of str, for indexing and for `save`.

    Args:
        source: The path or URL of an npy, npz or HDF5 file or a Zarr store ("data.h5:/images" includes the key); a
            list, pattern or folder of such files; an ndarray or memmap, which is not copied; any object with `shape`,
            `dtype` and slicing; or results of `open` or `load`.
        key: Which array of a file that holds several.
        field: Which field of a structured array.
        dtype: The type to convert to, piece by piece as rows are read.
        axis: The axis of the samples. It becomes the first, as with `numpy.moveaxis`.
        split: Which split of one of Fuel's files.
        strict: Make a chunk that is absent an error, and not its fill value.
        unpack: By default, values are what `scale_factor`, `_FillValue` and the other attributes of the CF conventions
            say, and an integer that is missing is an error. True gives floats with NaN, and False what is stored.
        stored_dtype, shape, offset: Of a file without a header. The first length may be -1.
        storage_options: For fsspec, with a URL.

    >>> np.save("rows.npy", np.arange(12).reshape(4, 3))
    >>> gpuslab.open("rows.npy")[[3, 0], 1]
    array([10,  1])
    """
    _require_known(unknown, open)
    raw = {"stored_dtype": stored_dtype, "shape": shape, "offset": offset}
    choice = {"field": field, "axis": axis, "split": split, "strict": strict, "storage_options": storage_options}
    array = open_array(source, key, dtype=dtype, borrow=True, unpack=unpack, **choice, **raw)
    return LazyArray(array) if isinstance(array, View) else cast(LazyArray, array)


def load(
    source: object = None,
    *in_order: Any,
    key: str | None = None,
    value: object = None,
    name: str | None = None,
    strict: bool | None = None,
    allow_downcast: bool | None = None,
    borrow: bool = True,
    broadcastable: Sequence[bool] | None = None,
    target: str | None = None,
    field: str | None = None,
    dtype: DTypeLike = None,
    writable: bool = False,
    memory: Size | None = None,
    backend: str | None = None,
    **options: Any,
) -> SharedDataset:
    """A shared variable to use in place of `theano.shared(data)`. Reads metadata only and allocates nothing.

    Args:
        source, key, field, dtype, options: As for `open`.
        in_order: `key`, or `name` where the source has no keys; then `strict` and `allow_downcast`.
        value: `theano.shared`'s word for `source`.
        name, broadcastable: As for `theano.shared`.
        strict: `set_value` takes arrays of the variable's own dtype only. For HDF5, Zarr and npz: as for `open`.
        allow_downcast: `set_value` takes data that loses precision, as it does where `dtype` is given.
        borrow: False takes a private copy of an ndarray. Files and memmaps are never copied.
        target: "cpu" keeps the data and its batches on the host.
        writable: Updates and `set_value` reach the file, which must be npy. Otherwise they change a copy in RAM.
        memory: The most device memory that this dataset and its slices may hold, within the process's budget.
        backend: "theano", "pytensor" or "aesara". Default: the one that the program has imported, or that is installed.

    >>> np.save("rows.npy", np.arange(12, dtype="float32").reshape(4, 3))
    >>> x, i = gpuslab.load("rows.npy"), theano.tensor.lscalar()
    >>> total = theano.function([i], x[2 * i : 2 * i + 2].sum())
    >>> float(total(1))
    51.0
    """
    _require_known(options, load, open)
    if len(in_order) > 3:
        raise WrongTypeError(
            "load takes the data, a key or name, strict and allow_downcast by position. Name the rest."
        )
    second, third, fourth = (*in_order, None, None, None)[:3]
    source = _given_once("the data", source, value)
    if source is None:
        raise WrongTypeError("load needs the data: an array, or the path of a file.")
    strict = bool(_given_once("strict", third, strict))
    allow_downcast = _given_once("allow_downcast", fourth, allow_downcast)

    opened = functools.partial(open_view, source, field=field, dtype=dtype, borrow=borrow, strict=strict, **options)
    if second is None or key is not None:
        view, name = opened(key=key), _given_once("name", second, name)
    else:
        try:
            view = opened(key=second)
        except NoKeysError:
            view, name = opened(), _given_once("name", second, name)
    limit = None if memory is None else parse_size(memory, "memory")
    choose("gpuslab.load", backend)
    from gpuslab.graph.datasets.options import SharedOptions, is_host
    from gpuslab.graph.datasets.writing import train_in_file
    from gpuslab.graph.variable import pymc_data  # noqa: F401
    from gpuslab.graph.variable.shared import dataset_variable

    if dtype is not None:
        shared_options = SharedOptions(allow_downcast=True, on_host=is_host(target))
    else:
        shared_options = SharedOptions(strict and not may_lack_chunks(view), allow_downcast, is_host(target))
    variable = dataset_variable(view, name, broadcastable, limit, shared_options)
    if writable:
        train_in_file(variable.container.dataset, source)
    return variable


def _given_once(what: str, one: object, other: object) -> Any:
    if one is not None and other is not None:
        raise WrongTypeError(f"load was given {what} twice.")
    return other if one is None else one


def _require_known(given: Iterable[str], *functions: Callable[..., Any]) -> None:
    """Refuse an unknown keyword. The first of `functions` was called, and takes the arguments of all."""
    parameters = [each for function in functions for each in inspect.signature(function).parameters.values()]
    known = dict.fromkeys(each.name for each in parameters if each.default is not each.empty)
    require_known(given, functions[0].__name__, list(known))
