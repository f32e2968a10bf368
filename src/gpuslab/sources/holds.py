"""Holding the user's ndarrays read-only, for as long as gpuslab relies on their values."""

from __future__ import annotations

import collections
import ctypes
import threading
import weakref
from typing import Callable, Sequence

import numpy as np

_FLAGS_OFFSET = object.__basicsize__ + 6 * ctypes.sizeof(ctypes.c_void_p)  # in NumPy's PyArrayObject
_WRITEABLE = 0x400

_lock = threading.RLock()
_n_holds: collections.Counter[int] = collections.Counter()  # by the id of an array that is otherwise writable
_n_tables: collections.Counter[int] = collections.Counter()  # those of them that are a table's
_holds: weakref.WeakSet[Hold] = weakref.WeakSet()


class Hold:
    """A hold that keeps some ndarrays read-only while it lives.

    NumPy can't reach a view that was made earlier, so that stays writable. A held array still counts as writable for a
    slab, since the hold may end between two steps.

    Args:
        is_of_a_table: The hold only keeps the user's writes out. Nothing counts on the present values.

    Attributes:
        give_way: Gives the method by which the holder does without it, by taking a copy. None if it can't.
    """

    def __init__(self, arrays: Sequence[np.ndarray], is_of_a_table: bool = False) -> None:
        with _lock:
            held = [array for array in arrays if is_writable_unless_held(array)]
            self.ids = frozenset(map(id, held))
            self.give_way: Callable[[], Callable[[], None] | None] = lambda: None
            _holds.add(self)
            weakref.finalize(self, _release, held, is_of_a_table).atexit = False
            for array in held:
                _n_holds[id(array)] += 1
                _n_tables[id(array)] += is_of_a_table
                array.flags.writeable = False


def is_writable_unless_held(array: np.ndarray) -> bool:
    with _lock:
        return array.flags.writeable or id(array) in _n_holds


def are_held(arrays: Sequence[np.ndarray]) -> bool:
    """Whether anything counts on the present values of one of them."""
    for array in arrays:  # noqa: SIM110 (a generator would be entered for each, in every step)
        if _n_holds.get(id(array), 0) > _n_tables.get(id(array), 0):
            return True
    return False


def ask_holders_to_copy(arrays: Sequence[np.ndarray]) -> None:
    """End those holds on these arrays whose holders can take a copy instead."""
    with _lock:
        methods = [hold.give_way() for hold in list(_holds) if hold.ids.intersection(map(id, arrays))]
    for method in filter(None, methods):
        method()


def make_writable(array: np.ndarray) -> None:
    """Set an array's flag `writeable`, which NumPy refuses for a view of a held array or for one from a pickle."""
    ctypes.c_int.from_address(id(array) + _FLAGS_OFFSET).value |= _WRITEABLE


def memory_owner(array: np.ndarray) -> object:
    """The object whose memory an array is a view of, such as an ndarray, an mmap or bytes. It may be the array."""
    owner: object = array
    while (base := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
        owner = base
    return owner


def _release(arrays: Sequence[np.ndarray], is_of_a_table: bool) -> None:
    with _lock:
        for array in arrays:
            _n_holds[id(array)] -= 1
            _n_tables[id(array)] -= is_of_a_table
            if _n_holds[id(array)] <= 0:
                del _n_holds[id(array)], _n_tables[id(array)]
                make_writable(array)
