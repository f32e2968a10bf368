"""`gpuslab.create`."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
import weakref
from typing import TYPE_CHECKING, Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from gpuslab.array.lazy import LazyArray
from gpuslab.columns.casts import checked_cast
from gpuslab.common.arguments import unnamed_in_errors, whole_number
from gpuslab.errors import ArgumentError, GpuslabWarning, WrongTypeError
from gpuslab.io.scan import scan
from gpuslab.io.workers import is_own_thread
from gpuslab.sources.view import numeric_dtype
from gpuslab.tools.writing.appending import Appender
from gpuslab.tools.writing.output import Output

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def create(
    path: str | os.PathLike[str],
    row_shape: int | Sequence[int] | Mapping[str, int | Sequence[int]],
    dtype: DTypeLike | Mapping[str, DTypeLike],
    *,
    key: str | None = None,
    chunk_rows: int | None = None,
    compression: str | None = None,
    force: bool = False,
) -> Writer:
    """A file to `append` rows to, which holds a few chunks in RAM. It appears when it is closed.

    Args:
        path: Ends in .npy, .h5 or .zarr.
        row_shape, dtype: For several arrays, dicts by their names. One dtype may serve for all.
        key: The array's name in an HDF5 file ("data" by default) or a Zarr group. Of several arrays, their group.
        chunk_rows: Default: about 1 MiB.
        compression: "none", "gzip", "lz4" or "zstd"; for HDF5 also "lzf". Default: lz4 for Zarr, else none.
        force: Replace the whole file or store, if there is one.

    >>> with gpuslab.create("rows.npy", 3, "float32") as writer:
    ...     writer.append(np.ones((5, 3)))
    >>> gpuslab.open("rows.npy").shape
    (5, 3)
    >>> with gpuslab.create("train.h5", {"x": 3, "y": ()}, {"x": "float32", "y": "int32"}) as writer:
    ...     writer.append(x=np.ones((2, 3)), y=[7, 8])
    """
    output = Output(path, chunk_rows, compression, force)
    if key is not None and (output.key or output.is_bare):
        raise ArgumentError(f"{path} takes no other key. Leave key= out.")
    output.key = output.key or (key or "").strip("/")
    if not isinstance(row_shape, Mapping):
        return Writer(output, {"": _array(output.only_key, row_shape, dtype)})
    dtypes: Any = dtype if isinstance(dtype, Mapping) else dict.fromkeys(row_shape, dtype)
    if set(dtypes) != set(row_shape):
        raise ArgumentError("row_shape= and dtype= must have the same names, such as {'x': 784, 'y': ()}.")
    keys = dict(zip(row_shape, output.keys_of(row_shape)))
    return Writer(output, {name: _array(keys[name], shape, dtypes[name]) for name, shape in row_shape.items()})


class _Array(NamedTuple):
    key: str
    row_shape: tuple[int, ...]
    dtype: np.dtype


def _array(key: str, row_shape: int | Sequence[int], dtype: object) -> _Array:
    shape = tuple(whole_number(length, "each length of row_shape", 1) for length in np.atleast_1d(row_shape).tolist())
    return _Array(key, shape, numeric_dtype(dtype))


@unnamed_in_errors
class Writer:
    """A file that rows are appended to. Use it in a `with` block: an exception that leaves it discards all rows.

    Several threads may append. The rows of one call stay together.
    """

    def __init__(self, output: Output, arrays: dict[str, _Array]) -> None:
        self._output, self._arrays = output, arrays
        self._lock = threading.RLock()
        self._takes_rows = True  # false during each change, so it stays false after one that was cut short
        self._is_published = False
        self._ended_by: set[threading.Thread] = set()  # those that closed or discarded it, and know the outcome
        output.begin()
        with output.discarded_on_failure():
            self._appenders = [output.add(*array) for array in arrays.values()]
        self._unless_closed = weakref.finalize(self, _forgotten, output, self._appenders[0], self._lock)

    def __len__(self) -> int:
        return self._appenders[0].n_rows

    def append(self, rows: object = None, *more: object, **named: object) -> None:
        """Append one row, or an array of rows. A value that the dtype can't hold is an error.

        Several arrays take as many rows each: in order, by name, or as a dict. A lazy array is appended piece by
        piece, so an error leaves the pieces before it, and `len(writer)` counts them.
        """
        if self._output.is_inherited:
            raise ArgumentError(
                f"{self._output.path} is written by the process that created it, and this is a fork. Send the rows "
                "there, or write a file in each process and open those as shards."
            )
        given = self._in_order([] if rows is None and not more else [rows, *more], named)
        lazy = [k for k, (each, array) in enumerate(given) if isinstance(each, LazyArray) and _are_rows(each, array)]
        if not lazy:
            return self._append([self._checked(*each) for each in given])
        blocks = [each if k in lazy else self._as_rows(each, array) for k, (each, array) in enumerate(given)]
        self._require_aligned(blocks)
        lead = max(lazy, key=lambda k: blocks[k].nbytes)
        with self._lock:
            self._require_open()
            for first, piece in scan(given[lead][0]._view):
                pieces = (piece if k == lead else each[first : first + len(piece)] for k, each in enumerate(blocks))
                self._append(list(map(self._checked, pieces, self._arrays.values())))

    def _in_order(self, in_order: list[Any], named: dict[str, Any]) -> list[tuple[Any, _Array]]:
        if len(in_order) == 1 and isinstance(in_order[0], Mapping):
            in_order, named = [], {**in_order[0], **named}
        unnamed = [name for name in self._arrays if name not in named]
        if len(in_order) != len(unnamed) or not set(named) <= set(self._arrays):
            raise WrongTypeError(f"append needs rows for {' and '.join(self._arrays) or 'its one array'}, once each.")
        named = {**named, **dict(zip(unnamed, in_order))}
        return [(named[name], array) for name, array in self._arrays.items()]

    def _append(self, blocks: list[np.ndarray]) -> None:
        self._require_aligned(blocks)
        with self._lock, self._changing():
            for appender, values in zip(self._appenders, blocks):
                appender.append(values)

    def _require_aligned(self, blocks: list[Any]) -> None:
        if len(set(map(len, blocks))) > 1:
            counts = ", ".join(f"{name} has {len(each):,}" for name, each in zip(self._arrays, blocks))
            raise ArgumentError(f"Each array needs the same number of rows, but {counts}.")

    def _name(self, array: _Array) -> str:
        return str(self._output.path) + (f":/{array.key}" if len(self._arrays) > 1 else "")

    def _as_rows(self, rows: object, array: _Array) -> np.ndarray:
        if np.ma.is_masked(rows):
            raise WrongTypeError("These rows would lose their mask. Pass rows.filled(value).")
        values = np.asarray(rows)
        values = values[None] if values.shape == array.row_shape else values
        if not _are_rows(values, array) or values.dtype.kind not in "biufc":
            raise WrongTypeError(
                f"Rows must be numbers of shape {array.row_shape} for {self._name(array)}; this is {values.dtype} "
                f"{values.shape}."
            )
        return values

    def _checked(self, rows: object, array: _Array) -> np.ndarray:
        values, first = self._as_rows(rows, array), len(self)
        if np.can_cast(values.dtype, array.dtype):
            return values
        return checked_cast(values, array.dtype, self._name(array), range(first, first + len(values)))

    def _require_open(self) -> None:
        if self._is_published:
            raise ArgumentError(f"{self._output.path} is closed. Create it anew.")
        if not (self._takes_rows and self._output.is_open):
            self._output.discard()
            raise ArgumentError(f"Writing {self._output.path} has failed, and nothing of it was kept. Create it anew.")

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self._require_open()
        self._takes_rows = False
        with self._output.discarded_on_failure():
            yield
        self._takes_rows = True

    def close(self) -> None:
        """Give the file its name, once all rows are on the disk. In a forked child it does nothing."""
        if self._output.is_inherited:
            return
        with self._lock:
            if not self._is_published and threading.current_thread() not in self._ended_by:
                self._ended_by.add(threading.current_thread())
                with self._changing():
                    self._output.publish()
                    self._is_published = True
                self._unless_closed.detach()

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        if kind is None:
            self.close()
        elif not self._output.is_inherited:
            with self._lock:
                self._takes_rows = False
                self._ended_by.add(threading.current_thread())
                self._output.discard()


def _are_rows(values: np.ndarray | LazyArray, array: _Array) -> bool:
    return bool(values.ndim) and values.shape[1:] == array.row_shape


def _forgotten(output: Output, first: Appender, lock: threading.RLock) -> None:
    """End a writer that was never closed. Its rows are kept, but not under the name that stands for all."""
    if not output.is_open:
        return
    if is_own_thread():  # the garbage collector may have cut into one of its writes
        return threading.Thread(target=_forgotten, args=(output, first, lock), daemon=False).start()
    meant = output.path
    with lock, output.discarded_on_failure():  # at exit, a daemon thread may still append
        if not output.is_open or not first.n_rows:
            return output.discard()
        output.rename_as_unfinished()
        output.publish()
    message = f"{meant} was never closed. Its {first.n_rows:,} rows are kept in {output.path}."
    warnings.warn(message, GpuslabWarning, stacklevel=1)
