"""Other libraries' arrays: anything with `shape`, `dtype` and slicing."""

from __future__ import annotations

import contextlib
import math
import threading
from typing import Any, Iterator

import numpy as np

from gpuslab.common.arguments import kind_of
from gpuslab.common.locks import LockPerProcess
from gpuslab.common.sizes import MiB
from gpuslab.errors import WrongTypeError
from gpuslab.pickles import stable_name
from gpuslab.sources.formats.sliceable import SliceableSource
from gpuslab.sources.protocol import Details

_LARGEST_BAND = 64 * MiB
_locks = LockPerProcess(threading.RLock)  # netCDF4 and PyTables crash if two threads use them


class _Depth(threading.local):
    calls = 0


_depth = _Depth()


@contextlib.contextmanager
def _library_lock() -> Iterator[None]:
    with _locks.own():
        _depth.calls += 1
        try:
            yield
        finally:
            _depth.calls -= 1


def is_inside_foreign_array() -> bool:
    """Whether this thread holds the lock that other reads of such arrays wait for."""
    return _depth.calls > 0


def is_array_like(data: Any) -> bool:
    """Whether it can be read by slices. pandas is left out: it slices by label, and its data is in RAM anyway."""
    has_members = all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__"))
    return has_members and isinstance(data.dtype, (np.dtype, str, type)) and not hasattr(data, "iloc")


@stable_name
class ForeignSource(SliceableSource):
    """Another library's array, which one thread reads at a time."""

    _takes_regions: bool | None = None  # not yet tried

    def __init__(self, array: Any) -> None:
        name = f"a {type(array).__module__.partition('.')[0]} {type(array).__name__}"
        if type(array).__module__.startswith("gpuslab") and None in array.shape:
            raise WrongTypeError(f"A {kind_of(array)} has rows of different lengths. Pass it to Feed or batches.")
        if hasattr(array, "tocsr"):
            raise WrongTypeError(f"{name} is sparse, and gpuslab reads SciPy's CSR. Pass array.tocsr().")
        if not all(length == length and length is not None for length in array.shape):
            raise WrongTypeError(f"{name} has the unknown shape {array.shape}. With Dask, call compute_chunk_sizes().")
        super().__init__(array, name, None, borrowed=getattr(array, "dask", None) is None)
        if hasattr(array, "set_auto_scale") and self.shape:  # netCDF4 names the stored dtype, and gives the scaled one
            self.dtype = self._values((slice(0, 1),) * len(self.shape), is_probe=True).dtype
        band = getattr(array, "chunksize", None) or getattr(array, "chunkshape", None)
        if band and self.shape and 0 < band[0] * math.prod(self.shape[1:]) * self.dtype.itemsize <= _LARGEST_BAND:
            self.chunks = (int(band[0]), *self.shape[1:])

    def takes_regions(self) -> bool:
        """Whether a trial shows that the array takes more than slices of rows, which are all that it need know."""
        if self._takes_regions is None:
            try:
                corner = self._values(tuple(slice(0, min(n, 3), 2) for n in self.shape), is_probe=True)
                self._takes_regions = corner.shape == tuple((min(n, 3) + 1) // 2 for n in self.shape)
            except Exception:
                self._takes_regions = False
        return self._takes_regions

    def details(self) -> Details:
        """Empty details, since the array's own library applies its attributes."""
        return Details()

    def _unmasked(self, values: object) -> np.ndarray:
        """A masked slice as an ndarray: here, with the values that are stored under the mask."""
        return np.asarray(values)

    def _values(self, region: tuple[slice, ...], is_probe: bool = False) -> np.ndarray:
        is_rows = region[0].step is None and all(part == slice(0, n) for part, n in zip(region[1:], self.shape[1:]))
        with _library_lock():
            sliced = self.array[region[0] if is_rows and not is_probe else region]
            values = np.asarray(sliced)
        if np.ma.is_masked(sliced) and not is_probe:
            values = self._unmasked(sliced)
        if not is_probe and not np.can_cast(values.dtype, self.dtype):
            raise OSError(f"it has dtype {self.dtype}, but gave {values.dtype}")
        return values
