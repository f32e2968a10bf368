"""The Python side of native.c, which Theano compiles when a user's array is first read in place.

Theano's own copies return early if their host side is page-locked. So while a user's array is locked, native.c makes
libgpuarray's reads and writes wait where they touch it. Otherwise `w.set_value(a[:n]); a[:n] = 0` would race.
"""

from __future__ import annotations

import collections
import ctypes
from ctypes import c_int, c_size_t, c_uint, c_void_p
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

from gpuslab.device.backends.cuda.driver import NO_TIMING, Driver
from gpuslab.device.backends.cuda.memory import UNUSED_SLOT, Slot
from gpuslab.framework.c_snippets import c_thunk

_DRIVER_FUNCTIONS = ["cuMemcpyHtoDAsync_v2", "cuEventRecord", "cuEventQuery", "cuEventSynchronize", "cuCtxSynchronize"]
_ADDRESSES = 'output = Py_BuildValue("KKKK", &card, await_copies, refill, install_guard);'


class _Card(ctypes.Structure):
    _fields_ = (("handles", c_void_p * 10), ("edges", c_void_p), ("is_paused", c_void_p))


class _Compiled(NamedTuple):
    card: _Card
    await_copies: Callable[[], None]
    refill: Callable[..., int]
    install_guard: Callable[[], None]


class Native:
    """The functions of native.c, for one card."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._compiled: _Compiled | None = None
        self._tables: collections.deque[object] = collections.deque(maxlen=2)  # a copy may still read the older

    @property
    def await_copies(self) -> Callable[[], None]:
        """A function that returns once all refills so far have read their rows."""
        return self._functions().await_copies

    def refiller(self, slot: Slot, address: int, row_bytes: int) -> Callable[[int, int, bool], int]:
        """A function of (start, stop, is_awaited_later) that copies these rows of an array into the slot."""
        references = ctypes.addressof(slot.references)
        return partial(self._functions().refill, slot.array.gpudata, references, UNUSED_SLOT, address, row_bytes)

    def guard(self, ranges: Sequence[range]) -> None:
        """Make Theano's own copies wait for their end if they begin in one of these ranges of addresses."""
        if ranges or self._compiled:
            card, _, _, install_guard = self._functions()
            install_guard()
            edges = [edge for each in ranges for edge in (each.start, each.stop)]
            self._tables.append(table := (c_void_p * (len(edges) + 1))(*edges))
            card.edges = ctypes.addressof(table)

    def pause(self, is_paused: bool) -> None:
        if self._compiled:
            self._compiled.card.is_paused = int(is_paused)

    def _functions(self) -> _Compiled:
        if self._compiled is None:
            driver = self._driver
            cell: list[Any] = [None]
            c_thunk(Path(__file__).with_suffix(".c").read_text(), _ADDRESSES, None, cell)()
            card_address, await_copies, refill, install_guard = cell[0]
            card = _Card.from_address(card_address)
            card.handles[:] = [
                driver.context.ptr,
                driver.theanos_stream,
                driver.create("cuEventCreate", NO_TIMING),
                driver.extension("cuda_enter"),
                driver.extension("cuda_exit"),
                *(ctypes.cast(getattr(driver.quick, name), c_void_p).value for name in _DRIVER_FUNCTIONS),
            ]
            plain = ctypes.PYFUNCTYPE(None)
            refills = ctypes.PYFUNCTYPE(c_int, c_void_p, c_void_p, c_uint, c_void_p, *[c_size_t] * 3, c_int)
            self._compiled = _Compiled(card, plain(await_copies), refills(refill), plain(install_guard))
        return self._compiled
