"""`gpuslab.create`."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
import weakref
from typing import TYPE_CHECKING, Any, Iterator, Sequence

import numpy as np

from gpuslab.columns.casts import checked_cast
from gpuslab.common.arguments import whole_number
from gpuslab.errors import ArgumentError, GpuslabWarning, WrongTypeError
from gpuslab.io.scan import scan
from gpuslab.loader.lazy import LazyArray
from gpuslab.sources.view import numeric_dtype
from gpuslab.tools.writing.output import Output

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def create(
    path: str | os.PathLike[str],
    row_shape: int | Sequence[int],
    dtype: DTypeLike,
    *,
    key: str | None = None,
    chunk_rows: int | None = None,
    compression: str | None = None,
    force: bool = False,
) -> Writer:
    """An array to `append` rows to, which holds a few chunks in RAM. It appears when it is closed.

    Args:
        path: Ends in .npy, .h5 or .zarr.
        key: The array's name in an HDF5 file ("data" by default) or a Zarr group.
        chunk_rows: Default: about 1 MiB.
        compression: "none", "gzip", "lz4" or "zstd"; for HDF5 also "lzf". Default: lz4 for Zarr, else none.
        force: Replace the whole file or store, if there is one.

    >>> with gpuslab.create("rows.npy", 3, "float32") as writer:
    ...     writer.append(np.ones((5, 3)))
    >>> gpuslab.open("rows.npy").shape
    (5, 3)
    """
    shape = tuple(whole_number(length, "each length of row_shape", 1) for length in np.atleast_1d(row_shape).tolist())
    output = Output(path, chunk_rows, compression, force)
    if key is not None and (output.key or output.format == "npy"):
        raise ArgumentError(f"{path} takes no other key. Leave key= out.")
    return Writer(
        output, (key or output.key or "").strip("/") or "data" * (output.format == "hdf5"), shape, numeric_dtype(dtype)
    )


class Writer:
    """Use it in a `with` block. An exception that leaves the block discards all rows.

    Several threads may append. The rows of one call stay together.
    """

    def __init__(self, output: Output, key: str, row_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._output, self._row_shape, self._dtype = output, row_shape, dtype
        self._lock = threading.RLock()
        self._takes_rows = True  # false during each change, so it stays false after one that was cut short
        self._is_published = False
        self._ended_by: set[threading.Thread] = set()  # those that closed or discarded it, and know the outcome
        output.begin()
        with output.discarded_on_failure():
            self._appender = output.add(key, row_shape, dtype)
        self._unless_closed = weakref.finalize(self, _forgotten, output, self._lock)

    def __len__(self) -> int:
        return self._appender.n_rows

    def append(self, rows: Any) -> None:
        """One row, or an array of rows. A value that the dtype can't hold is an error."""
        if self._output.is_inherited:
            raise ArgumentError(
                f"{self._output.path} is written by the process that created it, and this is a fork. Send the rows "
                "there, or write a file in each process and open those as shards."
            )
        if isinstance(rows, LazyArray) and rows.shape[1:] == self._row_shape:
            with self._lock:
                self._require_open()
                for _, piece in scan(rows._view):
                    self.append(piece)
            return
        values = self._checked(rows)
        with self._lock, self._changing():
            self._appender.append(values)

    def _checked(self, rows: Any) -> np.ndarray:
        if np.ma.is_masked(rows):
            raise WrongTypeError("These rows would lose their mask. Pass rows.filled(value).")
        values = np.asarray(rows)
        values = values[None] if values.shape == self._row_shape else values
        if values.shape[1:] != self._row_shape or not values.ndim or values.dtype.kind not in "biufc":
            raise WrongTypeError(
                f"Rows must be numbers of shape {self._row_shape}; this is {values.dtype} {values.shape}."
            )
        if np.can_cast(values.dtype, self._dtype):
            return values
        first = len(self)
        return checked_cast(values, self._dtype, str(self._output.path), range(first, first + len(values)))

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
        """Returns once the result is there. In a forked child it does nothing."""
        if self._output.is_inherited:
            return
        with self._lock:
            if not self._is_published and threading.current_thread() not in self._ended_by:
                self._ended_by.add(threading.current_thread())
                with self._changing():
                    self._appender.finish()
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


def _forgotten(output: Output, lock: threading.RLock) -> None:
    if output.is_open:
        with lock:  # at exit, a daemon thread may still append
            output.discard()
        warnings.warn(f"{output.path} was never closed, and so not written.", GpuslabWarning, stacklevel=1)
