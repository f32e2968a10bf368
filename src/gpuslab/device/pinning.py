"""Page-locked host memory, which a card can read while the host goes on."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import numpy as np
from pygpu.gpuarray import GpuArrayException

from gpuslab.common import settings
from gpuslab.device.cuda_driver import Driver


class _Block:
    def __init__(self, address: int, nbytes: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}


class PinnedMemory:
    """Allocates within `host_memory`, and within what the driver has shown that it allows."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._pinned_bytes = 0
        self._refused_at = sys.maxsize
        self._unused: list[tuple[int, int]] = []  # any thread may add to it

    def __call__(self, nbytes: int) -> np.ndarray | None:
        self.free_unused()
        total = self._pinned_bytes + nbytes
        if total > settings.host_memory() or total >= self._refused_at:
            return None
        try:
            address = self._driver.create("cuMemHostAlloc", nbytes, 0)
        except GpuArrayException:  # if the context is lost, the plain copy will say so
            self._refused_at = total
            return None
        self._pinned_bytes, block = total, _Block(address, nbytes)
        weakref.finalize(block, self._unused.append, (address, nbytes)).atexit = False
        return np.asarray(block)

    def free_unused(self) -> None:
        while self._unused:
            address, nbytes = self._unused.pop()
            self._driver.attempt("cuMemFreeHost", address)
            self._pinned_bytes -= nbytes


def is_pinned(array: np.ndarray) -> bool:
    """Whether this is a view of gpuslab's own page-locked memory."""
    owner: Any = array
    while isinstance(owner, (np.ndarray, memoryview)):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, _Block)
