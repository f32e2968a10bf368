"""`numpy.load` under gpuslab.auto, which maps an npy file that is too large for the free RAM.

This module is imported while NumPy is, which another module of gpuslab may be waiting for. So it imports none yet.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import shutil
import sys
import weakref
from typing import Any, Callable

import numpy as np

MAP_NORESERVE = 0x4000  # which `mmap` names only from Python 3.13
_mapped: weakref.WeakKeyDictionary[mmap.mmap, str] = weakref.WeakKeyDictionary()


def mapping_large_files(ordinary_load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(ordinary_load)
    def load(file: object, mmap_mode: str | None = None, *arguments: Any, **options: Any) -> Any:
        if mmap_mode is None and _is_too_large(file):
            try:
                header = ordinary_load(file, "r", *arguments, **options)
            except ValueError:  # it holds Python objects, or NumPy says again what is wrong
                pass
            else:
                return _announced(_copy_on_write(header))
        return ordinary_load(file, mmap_mode, *arguments, **options)

    return load


def sparing_mapped_files(ordinary_save: Callable[..., None]) -> Callable[..., None]:
    """A `numpy.save` that replaces a mapped file. NumPy's empties it first, and with it the array that maps it."""

    @functools.wraps(ordinary_save)
    def save(file: object, *arguments: Any, **options: Any) -> None:
        path = os.fsdecode(file) if isinstance(file, (str, os.PathLike)) else ""
        path = os.path.realpath(path if path.endswith(".npy") else f"{path}.npy")
        if path not in _mapped.values():
            return ordinary_save(file, *arguments, **options)
        try:
            ordinary_save(new := f"{path}.{os.getpid()}.npy", *arguments, **options)
            shutil.copymode(path, new)
            os.replace(new, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(new)
        return None

    return save


def _is_too_large(file: object) -> bool:
    from gpuslab.common.ram import available_ram

    if not isinstance(file, (str, os.PathLike)) or not os.path.isfile(file) or os.path.getsize(file) <= available_ram():
        return False
    with open(file, "rb") as opened:
        return opened.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX


def _copy_on_write(header: Any) -> np.memmap:
    """The array as with `mmap_mode="c"`, for which the kernel refuses a file larger than the RAM and the swap."""
    with open(header.filename, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | MAP_NORESERVE)
    _mapped[mapping] = os.path.realpath(header.filename)
    array = np.ndarray.__new__(np.memmap, header.shape, header.dtype, mapping, header.offset, header.strides)
    vars(array).update(_mmap=mapping, offset=header.offset, mode="c", filename=header.filename)
    return array


def _announced(array: np.memmap) -> np.memmap:
    from gpuslab.common.sizes import format_size

    print(
        f"gpuslab.auto: mapping {array.filename} ({format_size(array.nbytes)}) copy-on-write, since it is too large "
        "for the free RAM",
        file=sys.stderr,
    )
    return array
