"""Page-locked host memory, which a card can read while the host goes on: the pool's buffers, and users' own arrays.

Memory is locked by the thread that calls Theano, when the card first reads it. Linux copies locked pages for a child
process at once. So all is unlocked before `os.fork`, and is marked MADV_DONTFORK for forks that skip Python's hooks.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import mmap
import os
import sys
import threading
import weakref

import numpy as np

from gpuslab.common import settings
from gpuslab.common.ram import total_ram
from gpuslab.device.backends.cuda.driver import Driver
from gpuslab.device.backends.cuda.native import Native
from gpuslab.sources.holds import memory_owner

_MAPPED = 2  # CU_MEMHOSTREGISTER_DEVICEMAP: kernels may read it too
_SHARE_OF_RAM = 7 / 8  # locked memory can't be swapped out, so the rest is left for the system
# Locking takes time for each page. So a user's array is locked only once the card has asked for this share of it, and a
# mere look at a large one doesn't wait.
_LOCKED_AFTER_SHARE = 1 / 16

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Range:
    """The `PageLock` of one range of memory.

    It is locked whole. The driver refuses a copy that is only partly inside a locked range, so locking it in parts
    would break the program's own uploads from it.
    """

    def __init__(self, locks: PageLocks, memory: np.ndarray, is_borrowed: bool) -> None:
        self._locks, self.is_borrowed = locks, is_borrowed
        self.memory: np.ndarray | None = memory  # which must outlive the lock
        self.address, self.nbytes = memory.ctypes.data, memory.nbytes
        self.is_locked = self.is_refused = False
        self.device_offset = 0
        self.wanted_bytes = self.n_holders = 0

    def request(self, nbytes: int) -> bool:
        self.wanted_bytes += nbytes
        is_due = not self.is_borrowed or self.wanted_bytes >= self.nbytes * _LOCKED_AFTER_SHARE
        if is_due and not (self.is_locked or self.is_refused):
            self._locks.lock(self)
        return self.is_locked

    def release(self) -> None:
        self._locks.release(self)

    def advise(self, advice: int) -> None:
        """Call `madvise` on its whole pages. The others hold other objects too."""
        start = -(-self.address // mmap.PAGESIZE) * mmap.PAGESIZE
        stop = (self.address + self.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if start < stop:
            _madvise(start, stop - start, advice)


class _Buffer:
    """The base of one of the pool's buffers, which dies before its memory may."""

    def __init__(self, page_lock: _Range) -> None:
        self.page_lock = page_lock
        data = (page_lock.address, False)
        self.__array_interface__ = {"data": data, "shape": (page_lock.nbytes,), "typestr": "|u1", "version": 3}


class PageLocks:
    """All of a process's page locks. Hold `mutex` while queueing work that reads locked memory."""

    def __init__(self, driver: Driver, native: Native) -> None:
        self._driver, self._native = driver, native
        self.mutex = threading.RLock()
        self.dropped: collections.deque[_Range] = collections.deque()  # and perhaps still locked
        self._locked: set[_Range] = set()
        self._borrowed: dict[int, _Range] = {}  # by the id of the array that owns the memory
        self._buffers: weakref.WeakSet[_Buffer] = weakref.WeakSet()
        self._refused_at = sys.maxsize  # bytes of the pool's buffers
        self._theanos_thread = threading.get_ident()
        os.register_at_fork(
            before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._after_fork_in_child
        )

    def new_buffer(self, nbytes: int) -> np.ndarray | None:
        """Memory for the pool, within `host_memory` and within what the driver has allowed. Any thread may ask."""
        with self.mutex:
            total = self._buffer_bytes() + nbytes
            if total > settings.host_memory() or total >= self._refused_at:
                return None
            mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel without them
                mapping.madvise(mmap.MADV_HUGEPAGE)
            self._buffers.add(buffer := _Buffer(_Range(self, np.frombuffer(mapping, np.uint8), is_borrowed=False)))
        weakref.finalize(buffer, self._drop, buffer.page_lock).atexit = False
        return np.asarray(buffer)

    def borrow(self, array: np.ndarray) -> _Range | None:
        """The lock of the array that owns this one's memory. None for memory that NumPy didn't allocate or unpickle."""
        while isinstance(array.base, np.ndarray):
            array = array.base
        if not (array.flags.forc and (array.flags.owndata or isinstance(array.base, (bytes, bytearray)))):
            return None
        with self.mutex:
            page_lock = self._borrowed.setdefault(id(array), _Range(self, array, is_borrowed=True))
            page_lock.n_holders += 1
        return page_lock

    def release(self, page_lock: _Range) -> None:
        with self.mutex:
            page_lock.n_holders -= 1
            if page_lock.n_holders:
                return
            del self._borrowed[id(page_lock.memory)]
            self._drop(page_lock)
        if threading.get_ident() == self._theanos_thread:
            self.free_unused()

    def lock(self, page_lock: _Range) -> None:
        with self.mutex:
            self._theanos_thread = threading.get_ident()
            self.free_unused()
            if page_lock.is_borrowed:
                if sum(each.nbytes for each in self._locked) + page_lock.nbytes > total_ram() * _SHARE_OF_RAM:
                    page_lock.is_refused = True
                    return
                self._guard([*self._locked, page_lock])
            self._locked.add(page_lock)  # first, in case of an interrupt
            status = self._driver.attempt("cuMemHostRegister_v2", page_lock.address, page_lock.nbytes, _MAPPED)
            if status:  # if the context is lost, the plain copy will say so
                self._locked.remove(page_lock)
                page_lock.is_refused = True
                if not page_lock.is_borrowed:
                    self._refused_at = self._buffer_bytes()
                return
            page_lock.advise(mmap.MADV_DONTFORK)
            page_lock.device_offset = self._driver.device_address(page_lock.address) - page_lock.address
            page_lock.is_locked = True

    def free_unused(self) -> None:
        with self.mutex:
            while self.dropped:
                page_lock = self.dropped.pop()
                self._unlock([page_lock])
                page_lock.memory = None

    def _drop(self, page_lock: _Range) -> None:
        page_lock.is_refused = True
        if page_lock in self._locked:
            self.dropped.append(page_lock)
        else:
            page_lock.memory = None

    def _buffer_bytes(self) -> int:
        return sum(buffer.page_lock.nbytes for buffer in list(self._buffers))

    def _unlock(self, page_locks: list[_Range]) -> None:
        with self._driver.on_any_thread():
            self._driver.blocking.cuCtxSynchronize()
            for each in self._locked.intersection(page_locks):
                each.is_locked, each.wanted_bytes = False, 0
                self._driver.blocking.cuMemHostUnregister(each.address)
                each.advise(mmap.MADV_DOFORK)
                self._locked.remove(each)
        self._guard(list(self._locked))

    def _guard(self, page_locks: list[_Range]) -> None:
        self._native.guard([range(each.address, each.address + each.nbytes) for each in page_locks if each.is_borrowed])

    def _before_fork(self) -> None:
        self.mutex.acquire()
        self._native.pause(True)
        if self._locked:
            self._unlock(list(self._locked))

    def _after_fork(self) -> None:
        self._native.pause(False)
        self.mutex.release()

    def _after_fork_in_child(self) -> None:
        self.mutex, self._refused_at = threading.RLock(), 0  # a child can't use the card


def lock_of_buffer(array: np.ndarray) -> _Range | None:
    """The lock of the pool's buffer that this is a view of, if it is."""
    owner = memory_owner(array)
    return owner.page_lock if isinstance(owner, _Buffer) else None
