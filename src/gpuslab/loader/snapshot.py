"""Data as it is now, although the program may change the array that holds it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, cast

import numpy as np

from gpuslab.common.ram import available_ram, require_ram
from gpuslab.common.sizes import MiB
from gpuslab.errors import UnreadableError
from gpuslab.io.reads import read_rows
from gpuslab.sources.derived import Derived
from gpuslab.sources.memory import MemorySource, is_writable
from gpuslab.sources.open_in_turn import OpenInTurn
from gpuslab.sources.sparse import ScipyMatrix
from gpuslab.sources.view import View
from gpuslab.sources.windows import Windows

_COPIED_UP_TO = 16 * MiB
_PLACES = np.random.PCG64(0).random_raw(4096)


def can_change(view: View) -> bool:
    return view.source.borrowed and is_writable(view.source)


def is_affordable(view: View) -> bool:
    """Whether a copy leaves half of the free RAM."""
    return view.as_stored().nbytes <= available_ram() // 2


def copied(view: View, borrowed: bool = False) -> View:
    """The same values, from a new ndarray."""
    stored, held = view.as_stored(), view.held_array
    require_ram(stored.nbytes, f"A private copy of {view}", "Pass borrow=True to use the array where it is.")
    if held is None:
        array = read_rows(stored, range(view.shape[0]))
    else:
        array = np.empty(held.shape, held.dtype)
        MemorySource(held).read(0, len(held), array)
    return viewing(array, borrowed, view.casts)


def detached(view: View) -> View:
    """With a copy of each array or sparse matrix in RAM that the user holds. Files and memmaps are never copied."""
    source: Any = view.source
    if not source.borrowed:
        return view
    if isinstance(source, ScipyMatrix):
        return dataclasses.replace(view, source=cast(Any, source.copied()))
    if isinstance(source, Windows):
        views = OpenInTurn(map(detached, source.views))
        return dataclasses.replace(view, source=cast(Any, Windows(views, source.axes, source.size, source.corners)))
    return view if view.in_memory is None else copied(view)


def viewing(array: np.ndarray, borrowed: bool, casts: tuple[np.dtype, ...]) -> View:
    return View(MemorySource(array, borrowed), None, tuple(map(range, array.shape)), frozenset(), casts)


def _arrays_in_ram(view: View) -> list[np.ndarray]:
    if isinstance(view.source, Derived):
        return [array for each in view.source.views if each.source.borrowed for array in _arrays_in_ram(each)]
    return [] if view.in_memory is None else [view.in_memory]


class Snapshot:
    """A small ndarray or memmap is copied. Of a large ndarray some values are, so that a change can be refused."""

    def __init__(self, view: View) -> None:
        under = view.source.borrowed_sources if isinstance(view.source, Derived) else ()
        if under and sum(math.prod(each.shape) * each.dtype.itemsize for each in under) <= _COPIED_UP_TO:
            view = detached(view)
        is_exposed = view.held_array is not None and view.nbytes > 0 and can_change(view)
        self.view = copied(view) if is_exposed and view.as_stored().nbytes <= _COPIED_UP_TO else view
        self._sample = self._sampled() if can_change(self.view) else None

    def _sampled(self) -> list[bytes]:
        arrays = [array for array in _arrays_in_ram(self.view) if array.size]
        places = _PLACES[: max(16, len(_PLACES) // max(1, len(arrays)))]
        return [a[np.unravel_index((places % np.uint64(a.size)).astype(np.intp), a.shape)].tobytes() for a in arrays]

    def checked(self) -> View:
        if self._sample is not None and self._sample != self._sampled():
            raise UnreadableError(
                f"{self.view} has changed since get_value(), and was too large to be copied then. "
                "Write get_value().copy() to keep the old values, or get_value(borrow=True) to follow the array."
            )
        return self.view
