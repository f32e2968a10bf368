"""The two ways in: `open` for NumPy programs and `load` for Theano programs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping, Sequence

from gpuslab.common.sizes import Size, parse_size
from gpuslab.framework import choose
from gpuslab.loader.lazy import LazyArray
from gpuslab.loader.opening import open_view

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gpuslab.graph.variable import DatasetVariable


def open(
    source: Any,
    key: str | None = None,
    *,
    field: str | None = None,
    dtype: DTypeLike = None,
    axis: int = 0,
    split: str | None = None,
    strict: bool = False,
    stored_dtype: DTypeLike | None = None,
    shape: Sequence[int] | None = None,
    offset: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> LazyArray:
    """A read-only lazy array. Reads metadata only, and needs no Theano.

    Args:
        source: The path or URL of an npy, npz or HDF5 file or a Zarr store ("data.h5:/images" includes the key); a
            list, pattern or folder of such files; an ndarray or memmap, which is not copied; any object with `shape`,
            `dtype` and slicing; or the result of `open` or `load`.
        key: Which array of a file that holds several.
        field: Which field of a structured array.
        dtype: The type to convert to, piece by piece as rows are read.
        axis: The axis of the samples. It becomes the first, as with `numpy.moveaxis`.
        split: Which split of one of Fuel's files.
        strict: Make a chunk that is absent an error, and not its fill value.
        stored_dtype, shape, offset: Of a file without a header. The first length may be -1.
        storage_options: For fsspec, with a URL.

    >>> np.save("rows.npy", np.arange(12).reshape(4, 3))
    >>> gpuslab.open("rows.npy")[[3, 0], 1]
    array([10,  1])
    """
    raw = {"stored_dtype": stored_dtype, "shape": shape, "offset": offset}
    choice = {"field": field, "axis": axis, "split": split, "strict": strict, "storage_options": storage_options}
    return LazyArray(open_view(source, key, dtype=dtype, borrow=True, **choice, **raw))


def load(
    source: Any,
    key: str | None = None,
    *,
    field: str | None = None,
    dtype: DTypeLike = None,
    name: str | None = None,
    borrow: bool = True,
    broadcastable: Sequence[bool] | None = None,
    memory: Size | None = None,
    backend: str | None = None,
    **options: Any,
) -> DatasetVariable:
    """A Theano variable to use in place of `theano.shared(data)`. Reads metadata only and allocates nothing.

    Args:
        source, key, field, dtype, options: As for `open`.
        name, broadcastable: As for `theano.shared`.
        borrow: False takes a private copy of an ndarray. Files and memmaps are never copied.
        memory: The most device memory that this dataset and its slices may hold, within the process's budget.
        backend: "theano" or "pytensor". Default: the one that the program has imported, or that is installed.

    >>> np.save("rows.npy", np.arange(12, dtype="float32").reshape(4, 3))
    >>> x, i = gpuslab.load("rows.npy"), theano.tensor.lscalar()
    >>> total = theano.function([i], x[2 * i : 2 * i + 2].sum())
    >>> float(total(1))
    51.0
    """
    view = open_view(source, key, field=field, dtype=dtype, borrow=borrow, **options)
    limit = None if memory is None else parse_size(memory, "memory")
    choose("gpuslab.load", backend)
    from gpuslab.graph.variable import dataset_variable

    return dataset_variable(view, name=name, broadcastable=broadcastable, limit=limit, converts=dtype is not None)
