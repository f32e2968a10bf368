"""Many short reads of a file in one system call, through Linux's `io_submit`.

A `pread` for each would give up the GIL and wait for it again, which takes far longer than reading a row does.
"""

from __future__ import annotations

import ctypes
import errno
import platform
from ctypes import c_long

import numpy as np

from gpuslab.runtime import owned

FEWEST_READS = 8  # that are worth a batch
_AT_ONCE = 1024
_READ, _READ_VECTORED = 0, 7
# The numbers of io_setup, io_submit and io_getevents. The C library has no functions for them.
_CALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4), "ppc64le": (227, 230, 229)}.get(platform.machine())
_REQUEST = np.dtype(
    {
        "names": ["operation", "descriptor", "address", "size", "offset"],
        "formats": ["u2", "u4", "u8", "u8", "i8"],
        "offsets": [16, 20, 24, 32, 40],
        "itemsize": 64,  # a `struct iocb` whose other fields are 0
    }
)
_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.argtypes, _syscall.restype = [c_long] * 6, c_long


class _Queues:
    """The kernel's queues that no thread is using. Ending one takes 30 ms, so they are left to the process's exit."""

    def __init__(self) -> None:
        self.idle: list[int] = []

    after_fork = __init__


def read_stretches(descriptor: int, offsets: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> bool:
    """Fill a C-contiguous array with these stretches, end to end. False if it didn't: plain reads will tell why."""
    addresses = out.ctypes.data + np.cumsum(lengths) - lengths
    return _bytes_read(descriptor, _READ, offsets, addresses, lengths) == out.nbytes


def read_vectored(descriptor: int, offsets: np.ndarray, tables: np.ndarray, counts: np.ndarray, nbytes: int) -> bool:
    """As `read_stretches`, but each fills `counts` entries of a table of `struct iovec`, with `nbytes` in all."""
    return _bytes_read(descriptor, _READ_VECTORED, offsets, tables, counts) == nbytes


def _bytes_read(descriptor: int, operation: int, offsets: np.ndarray, addresses: np.ndarray, sizes: np.ndarray) -> int:
    if _CALLS is None:
        return -1
    idle = owned(_Queues).idle
    try:
        queue = idle.pop()
    except IndexError:
        handle = c_long()
        if _syscall(_CALLS[0], _AT_ONCE, ctypes.addressof(handle), 0, 0, 0):  # a sandbox, or the system's limit
            return -1
        queue = handle.value
    requests = np.zeros(len(offsets), _REQUEST)
    requests["operation"], requests["descriptor"] = operation, descriptor
    requests["address"], requests["size"], requests["offset"] = addresses, sizes, offsets
    pointers = np.arange(requests.ctypes.data, requests.ctypes.data + requests.nbytes, requests.itemsize, np.int64)
    events, done = np.zeros((len(offsets), 4), np.int64), 0
    while done < len(offsets):
        count = _syscall(_CALLS[1], queue, min(_AT_ONCE, len(offsets) - done), pointers[done:].ctypes.data, 0, 0)
        if count <= 0:
            break
        submitted = done + count
        while done < submitted:
            count = _syscall(_CALLS[2], queue, submitted - done, submitted - done, events[done:].ctypes.data, 0)
            if count < 0 and ctypes.get_errno() != errno.EINTR:
                return -1
            done += max(0, count)
    idle.append(queue)
    return int(events[:, 2].sum())  # each is the bytes that were read, or a negative error
