"""Copying from a mapped file. The kernel does it, so that a truncated file gives an error and not SIGBUS."""

from __future__ import annotations

import ctypes
import errno
import math
import mmap
import os
from typing import Callable

import numpy as np

from gpuslab.sources import regions
from gpuslab.sources.regions import Region
from gpuslab.sources.storage.targets import MOST_TARGETS

_copy = ctypes.CDLL(None, use_errno=True).process_vm_readv
_copy.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong]
_copy.restype = ctypes.c_ssize_t
_MOST_WASTE = 8  # a stretch with gaps is copied whole while it is at most this many times its values
_MOST_AT_ONCE = 2**30


def copy_mapped(array: np.ndarray, region: Region, out: np.ndarray, after: Callable[[], None] = lambda: None) -> int:
    """Fills `out` from a mapped array, and gives the bytes that were copied. `after` follows each touch of pages."""
    gap_bytes = regions.MAPPED.gap_bytes if len(region) > 1 else 0  # only a tile is sized with its gaps
    array, rows, out = regions.as_rows(array, region, out)
    if out.size == 0:
        return 0
    is_run = isinstance(rows, slice)
    part = array[rows] if is_run else array[:1]
    flips = tuple(slice(None, None, -1 if stride < 0 and n > 1 else 1) for n, stride in zip(part.shape, part.strides))
    part = part[flips]

    # The axes of the smallest strides make up stretches, and the others say where those begin.
    strides = list(part.strides)
    outer: list[int] = []
    span = useful = part.itemsize
    for axis in sorted(range(not is_run, part.ndim), key=strides.__getitem__):
        wider = span + (part.shape[axis] - 1) * strides[axis]
        is_sparse = wider > _MOST_WASTE * useful * part.shape[axis] and not 0 < strides[axis] - span <= gap_bytes
        if outer or is_sparse or wider > _MOST_AT_ONCE:
            outer.append(axis)
        else:
            span, useful = wider, useful * part.shape[axis]
    starts, step = np.array([part.ctypes.data]), span
    for axis in outer if is_run else [*outer, 0]:
        if axis == 0 and isinstance(rows, np.ndarray):
            offsets = rows * array.strides[0]
        else:
            offsets = np.arange(part.shape[axis]) * strides[axis]
        starts = (offsets[:, None] + starts).ravel()
        strides[axis], step = step, step * len(offsets)

    is_in_place = step == out.nbytes and out.flags.c_contiguous and array[:2].flags.c_contiguous
    buffer = out if is_in_place else np.empty(step, np.uint8)
    if not _copy_stretches(starts, span, buffer.ctypes.data, after):
        out[...] = array[rows]
    elif not is_in_place:
        out[flips] = np.ndarray(out.shape, array.dtype, buffer, 0, strides)
    return step


def _copy_stretches(starts: np.ndarray, span: int, address: int, after: Callable[[], None]) -> bool:
    """Copies these stretches of memory to an address, end to end. False where a sandbox forbids the call."""
    sources = np.column_stack([starts, np.full_like(starts, span)])
    step = min(MOST_TARGETS, math.ceil(_MOST_AT_ONCE / span))
    for first in range(0, len(sources), step):
        some = sources[first : first + step]
        target = np.array([address + first * span, len(some) * span])
        count = _copy(os.getpid(), target.ctypes.data, 1, some.ctypes.data, len(some), 0)
        if count < 0 and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS):
            return False
        if count != len(some) * span:
            raise OSError("the file was truncated after it was mapped, or its disk failed")
        after()
    return True


def require_mapped(mapping: mmap.mmap, end: int) -> None:
    """Raises if the file now ends before `end`. The rest of its last page would read as zeros."""
    if mapping.size() < end:
        raise OSError(f"the file was truncated to {mapping.size():,} bytes after it was mapped")
