"""`gpuslab.create`."""

from __future__ import annotations

import os
import warnings
import weakref
from typing import TYPE_CHECKING, Any, Sequence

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
    """Use it in a `with` block. An exception that leaves the block discards all rows."""

    def __init__(self, output: Output, key: str, row_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._output, self._row_shape, self._dtype = output, row_shape, dtype
        output.begin()
        with output.discarded_on_failure():
            self._appender = output.add(key, row_shape, dtype)
        self._unless_closed = weakref.finalize(self, _forgotten, output, os.getpid())

    def __len__(self) -> int:
        return self._appender.n_rows

    def append(self, rows: Any) -> None:
        """One row, or an array of rows. A value that the dtype can't hold is an error."""
        if not self._output.is_open:
            raise ArgumentError(f"{self._output.path} is closed, or has failed. Create it anew.")
        if isinstance(rows, LazyArray) and rows.shape[1:] == self._row_shape:
            for _, piece in scan(rows._view):
                self.append(piece)
            return
        if np.ma.is_masked(rows):
            raise WrongTypeError("These rows would lose their mask. Pass rows.filled(value).")
        values = np.asarray(rows)
        values = values[None] if values.shape == self._row_shape else values
        if values.shape[1:] != self._row_shape or not values.ndim or values.dtype.kind not in "biufc":
            raise WrongTypeError(
                f"Rows must be numbers of shape {self._row_shape}; this is {values.dtype} {values.shape}."
            )
        if not np.can_cast(values.dtype, self._dtype):
            values = checked_cast(
                values, self._dtype, str(self._output.path), range(len(self), len(self) + len(values))
            )
        with self._output.discarded_on_failure():
            self._appender.append(values)

    def close(self) -> None:
        if self._unless_closed.detach():
            if not self._output.is_open:
                raise ArgumentError(f"Writing {self._output.path} has failed, and nothing of it was kept.")
            with self._output.discarded_on_failure():
                self._appender.finish()
            self._output.publish()

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        if kind is None:
            self.close()
        else:
            self._unless_closed.detach()
            self._output.discard()


def _forgotten(output: Output, owner: int) -> None:
    if output.is_open and owner == os.getpid():
        output.discard()
        warnings.warn(f"{output.path} was never closed, and so not written.", GpuslabWarning, stacklevel=1)
