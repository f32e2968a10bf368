"""The process's one pool of host buffers, and each prefetcher's share of `host_memory`."""

from __future__ import annotations

import collections
import contextlib
import math
import mmap
import weakref
from typing import Callable, Optional

import numpy as np

from gpuslab.common import settings
from gpuslab.common.sizes import KiB, MiB
from gpuslab.planning.budget import divide

# Gives this many bytes of page-locked memory, or None if there are none to be had.
Pinner = Callable[[int], Optional[np.ndarray]]

_WORTH_POOLING = 64 * KiB
_BLOCK_BYTES = 4 * MiB
_ALIGNMENT = 64  # JAX copies an array that has less


class BufferPool:
    """Lends arrays, and takes their memory back once nothing refers to them.

    A job that fills an array refers to it, and so does an upload until its fence. Fresh memory would cost a page fault
    for each page, which is slower than the copy that fills it, and pinning is slower still.
    """

    def __init__(self) -> None:
        self.revision = 0  # changes when allowances may have
        self._shares: dict[int, tuple[int, int]] = {}  # the bytes wanted and held, by the owner's id
        self._held_bytes = self._most_spare_bytes = 0
        self._spare: dict[tuple[bool, int], list[np.ndarray]] = collections.defaultdict(list)  # by (pinned, bytes)
        self._lent: dict[int, tuple[weakref.ref, bool, np.ndarray]] = {}

    def allowance(self, wanted: int, reserved: int, least: int = 0, owner: object = None) -> int:
        """A fair share of `host_memory` less `reserved`. Past `least`, only what others than `owner` don't hold."""
        others = [share for other, share in self._shares.copy().items() if other != id(owner)]
        total = settings.host_memory() - reserved
        fair = divide(total, [wanted, *(their_want for their_want, _ in others)])[0]
        return min(fair, max(least, total - sum(held for _, held in others)))

    def hold(self, owner: object, wanted: int, held: int) -> None:
        self._shares[id(owner)] = wanted, held
        self._shares_changed()

    def release(self, owner: object) -> None:
        if self._shares.pop(id(owner), None):
            self._shares_changed()
            self.trim()

    def trim(self) -> None:
        """Keep what the prefetchers may want, and a little for misses and for the next scan."""
        self._most_spare_bytes = max(self._held_bytes, settings.host_memory() // 16)
        for pinned in (False, True):
            self._drop_spare(self._most_spare_bytes, pinned)

    def _shares_changed(self) -> None:
        self._held_bytes = sum(held for _, held in self._shares.copy().values())
        self.revision += 1

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, pinner: Pinner | None = None) -> np.ndarray:
        """An array to fill, which is page-locked if `pinner` is given and has such memory."""
        count = math.prod(map(int, shape))
        nbytes = count * dtype.itemsize
        if nbytes < (1 if pinner else _WORTH_POOLING):
            return np.ndarray(shape, dtype, _aligned(nbytes))
        step = max(4 * KiB, 1 << max(0, nbytes.bit_length() - 4))  # so that batches of like sizes share buffers
        size = -(-nbytes // step) * step
        if not self._spare[pinner is not None, size]:  # a short last piece takes a full one's buffer
            larger = [
                n for (pinned, n), spare in self._spare.copy().items() if spare and pinned == bool(pinner) and n > size
            ]
            size = min((n for n in larger if n <= 8 * size), default=size)
        is_pinned = pinner is not None and self._stock(size, pinner)
        if not is_pinned:
            self._stock(size, None)
        try:
            memory = self._spare[is_pinned, size].pop()
        except IndexError:  # another thread was quicker
            is_pinned, memory = False, _aligned(size)
        # Made from a memoryview, this is the base of every view that anyone takes, and dies with the last of them.
        owner = np.frombuffer(memory.data, dtype, count)
        watcher = weakref.ref(owner, self._take_back)
        self._lent[id(watcher)] = watcher, is_pinned, memory
        return owner.reshape(shape)

    def recycle(self, array: np.ndarray) -> None:
        """Take an array back although something may still refer to it."""
        for watcher in weakref.getweakrefs(array.base):
            self._take_back(watcher)

    def _stock(self, size: int, pinner: Pinner | None) -> bool:
        """See to it that there is a spare buffer of this kind."""
        if not self._spare[pinner is not None, size]:
            self._most_spare_bytes = max(self._held_bytes, settings.host_memory() // 16)
            self._drop_spare(self._most_spare_bytes, pinner is not None)
            if pinner is None:
                self._spare[False, size] += _pageable(size, self._held_bytes)
            else:
                if (memory := pinner(size)) is None:
                    self._drop_spare(0, pinned=True)
                    memory = pinner(size)
                self._spare[True, size] += [] if memory is None else [memory]
        return bool(self._spare[pinner is not None, size])

    def _take_back(self, watcher: weakref.ref) -> None:
        if lent := self._lent.pop(id(watcher), None):
            _, is_pinned, memory = lent
            spare = self._spare[is_pinned, len(memory)]
            if len(spare) * len(memory) < self._most_spare_bytes:
                spare.append(memory)

    def _drop_spare(self, down_to: int, pinned: bool) -> None:
        kinds = sorted((key for key in self._spare.copy() if key[0] == pinned), reverse=True)
        excess = sum(key[1] * len(self._spare[key]) for key in kinds) - down_to
        for key in kinds:
            count = min(len(self._spare[key]), max(0, -(-excess // key[1])))
            del self._spare[key][:count]
            excess -= count * key[1]

    def close(self) -> None:
        self._lent.clear()
        self._spare.clear()

    after_fork = close  # a child has no access to page-locked memory


def _aligned(nbytes: int) -> np.ndarray:
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + nbytes]


def _pageable(size: int, in_all: int) -> list[np.ndarray]:
    """Where many small buffers are needed, they are cut from blocks of huge pages, which fault 512 times less often."""
    if not hasattr(mmap, "MADV_HUGEPAGE") or size >= _BLOCK_BYTES // 4 or in_all <= 4 * _BLOCK_BYTES:
        return [_aligned(size)]
    block = mmap.mmap(-1, _BLOCK_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without them
        block.madvise(mmap.MADV_HUGEPAGE)
    return [np.frombuffer(block, np.uint8, size, at) for at in range(0, _BLOCK_BYTES - size + 1, size)]
