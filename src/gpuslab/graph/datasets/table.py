"""The host memory of a dataset that functions update.

It always has the present values: each write goes to the host, and to the rows that stay on the card. So nothing is
lost with a slab or with the card, and a borrowed array or a file is up to date whenever a call returns.
"""

from __future__ import annotations

import dataclasses
import mmap
import os
from typing import cast

import numpy as np

from gpuslab.common.ram import require_ram
from gpuslab.device.backends.cpu import Backend
from gpuslab.errors import ArgumentError
from gpuslab.io.reads import read_rows
from gpuslab.sources.formats.ndarray import MemorySource
from gpuslab.sources.formats.table import TableSource, is_file_of
from gpuslab.sources.holds import Hold, is_writable_unless_held, make_writable, memory_owner
from gpuslab.sources.view import View


class Table:
    """A view of an ndarray, and the right to write to it.

    Args:
        backend: Of its batches. For a card the array is held read-only, since rows there would miss the user's write.

    Attributes:
        array: The view's values. It stays writable under the hold.
        is_in_file: Its writes reach the file that was loaded with `writable=True`.
    """

    def __init__(self, view: View, backend: Backend, is_in_file: bool = False) -> None:
        source = TableSource.of(cast(MemorySource, view.source))
        self.view = dataclasses.replace(view, source=source, location=None, borrower=None)
        self.array, self.aliases, self.is_in_file = cast(np.ndarray, view.held_array), source.aliases, is_in_file
        self.backend, self.mapping = backend, source.mapping
        self.hold = Hold(self.aliases, is_of_a_table=True) if backend.is_gpu else None
        make_writable(self.array)  # a table in other rows of the array may hold that already

    def shares_file_with(self, view: View) -> bool:
        """Whether a view reads the file that this table's writes reach, itself or through other views."""
        if not self.is_in_file or self.mapping is None:
            return False
        return any(os.path.exists(path) and is_file_of(self.mapping, path) for path in view.files)


def may_train_in_place(view: View) -> bool:
    """Whether it is a writable array whose changes reach no file."""
    source = view.source
    if not isinstance(source, MemorySource) or not view.is_uncast or view.hold:
        return False
    is_mapped = isinstance(memory_owner(source.array), mmap.mmap)
    is_copied_on_write = source.mapping is not None and source.mapping.mode == "c"
    return (is_copied_on_write or not is_mapped) and is_writable_unless_held(source.aliases[0])


def copy_to_train(view: View) -> View:
    """The view's values in a new ndarray, which must fit the RAM."""
    remedy = "To train a table that doesn't fit in RAM, store it as npy, and load it with writable=True."
    require_ram(view.nbytes, f"Training a copy of {view}", remedy)
    return View.whole(MemorySource(read_rows(view, range(view.shape[0]))))


def mapped_for_writing(path: object, as_read: View) -> View:
    """The npy file that `as_read` is of, in a memmap whose changes reach it."""
    try:
        array = np.lib.format.open_memmap(os.fspath(path), "r+")  # type: ignore[call-overload]
    except (TypeError, ValueError, IsADirectoryError, FileNotFoundError) as error:
        raise ArgumentError(
            f"writable=True takes the path of one local npy file, which {as_read} is not. Leave it out to train a copy "
            "in RAM, or write such a file with gpuslab.convert."
        ) from error
    has_moved_axis = as_read.location is not None and as_read.location.options.axis != 0
    if has_moved_axis or (array.shape, array.dtype) != (as_read.shape, as_read.dtype):
        raise ArgumentError(
            f"writable=True takes a file as it is stored, in this machine's byte order. That is {array.dtype} "
            f"{array.shape}, and not {as_read}. Write it anew with gpuslab.convert."
        )
    return View.whole(MemorySource(array))
