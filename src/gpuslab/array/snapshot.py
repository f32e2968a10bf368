"""Data as it is now, although the program may change the array that holds it."""

from __future__ import annotations

import copy
import dataclasses
import math

import numpy as np

from gpuslab.common.ram import available_ram, require_ram
from gpuslab.common.sizes import MiB
from gpuslab.errors import UnreadableError
from gpuslab.io.reads import read_rows
from gpuslab.sources.derived.joined import Joined
from gpuslab.sources.derived.prepared import OfOneView, computed, split
from gpuslab.sources.derived.windows import Windows
from gpuslab.sources.formats.ndarray import MemorySource, aliases_under, is_of_ndarrays, is_writable
from gpuslab.sources.formats.sparse import ScipyMatrix
from gpuslab.sources.holds import Hold
from gpuslab.sources.opening.open_in_turn import OpenInTurn
from gpuslab.sources.view import Derived, View

_COPIED_UP_TO = 16 * MiB


def can_change(view: View) -> bool:
    return view.is_borrowed and is_writable(view.source)


def is_affordable(view: View) -> bool:
    """Whether a copy leaves half of the free RAM."""
    return view.as_stored().nbytes <= available_ram() // 2


def copied(view: View, borrowed: bool = False) -> View:
    """A view of a new ndarray with this view's values."""
    stored, given = view.as_stored(), view.held_array
    require_ram(stored.nbytes, f"A private copy of {view}", "Pass borrow=True to use the array where it is.")
    if given is None:
        array = read_rows(stored, range(view.shape[0]))
    else:
        array = np.empty(given.shape, given.dtype)
        MemorySource(given).read_region([range(len(given))], array)
    return viewing(array, borrowed, view.casts)


def detached(view: View) -> View:
    """The view with a copy of each array or sparse matrix in RAM that the user holds, but of no file or memmap."""
    source = view.source
    if not source.borrowed:
        return view
    if isinstance(source, ScipyMatrix):
        return dataclasses.replace(view, source=source.copied())
    if isinstance(source, Joined):
        return dataclasses.replace(view, source=type(source)(list(map(detached, source.views))))
    if isinstance(source, OfOneView):
        return dataclasses.replace(view, source=source.over(detached(source.views[0])))
    if isinstance(source, Windows):
        views = OpenInTurn(map(detached, source.views))
        return dataclasses.replace(view, source=Windows(views, source.axes, source.size, source.corners))
    return view if view.in_memory is None else copied(view)


def unchanging(view: View) -> View:
    """The values as they are now. What the program or a function may write to is copied, before it is widened."""
    view = dataclasses.replace(view, borrower=None)
    if not (view.source.borrowed and is_writable(view.source)):
        return view
    base, steps = split(dataclasses.replace(view, hold=None))
    if isinstance(base.source, (ScipyMatrix, Windows)):  # which are far smaller than their rows
        base = detached(base)
    if base.source.borrowed and is_writable(base.source):
        remedy = "It may be written to, so an operation on it takes a copy. Pass its path, or make it read-only."
        require_ram(base.as_stored().nbytes, f"A copy of {base}", remedy)
        base = copied(base)
    return computed(base, steps)


def viewing(array: np.ndarray, borrowed: bool, casts: tuple[np.dtype, ...]) -> View:
    return View(MemorySource(array, borrowed), None, tuple(map(range, array.shape)), frozenset(), casts)


def is_small(view: View) -> bool:
    """Whether the view is small enough to be copied at once, rather than held read-only."""
    return view.as_stored().nbytes <= _COPIED_UP_TO


def can_be_held(view: View) -> bool:
    return is_of_ndarrays(view.source)


def held(view: View) -> View:
    """The view with a hold, which keeps the ndarrays under it read-only while it or a slice of it lives."""
    source = view.source
    arrays = [*aliases_under(source), *([] if view.in_memory is None else [view.in_memory])]
    if isinstance(source, MemorySource):
        source = source.as_of_now()
    elif isinstance(source, ScipyMatrix):  # whose methods replace its arrays
        source = ScipyMatrix(copy.copy(source.matrix), is_transposed=source.is_transposed)
    return dataclasses.replace(view, source=source, hold=Hold(arrays))


class Snapshot:
    """A view's values as they are now. Of what can change, a small array is copied and a large one is held."""

    def __init__(self, view: View) -> None:
        under = view.source.borrowed_sources if isinstance(view.source, Derived) else ()
        if under and sum(math.prod(each.shape) * each.dtype.itemsize for each in under) <= _COPIED_UP_TO:
            view = detached(view)
        if is_small(view) and (can_change(view) or (view.source.borrowed and view.in_memory is not None)):
            view = copied(view)
        elif can_change(view) and can_be_held(view):
            view = held(view)
        self.view = dataclasses.replace(view, borrower=None)

    def checked(self) -> View:
        """The view of the values. It is an error if they may have changed since."""
        view = self.view
        if view.source.borrowed and not can_be_held(view):
            raise UnreadableError(
                f"{view} may have changed since get_value(): it is writable, and too large to have been copied then. "
                "Write get_value(borrow=True) to read it as it is now, or open it read-only."
            )
        if view.source.borrowed and any(array.flags.writeable for array in aliases_under(view.source)):
            raise UnreadableError(
                f"{view} has been made writable since get_value(), and was not copied then. "
                "Write get_value().copy() to keep the old values, or get_value(borrow=True) to follow the array."
            )
        return view
