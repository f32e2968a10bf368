"""Making a dataset a table, and writing to it."""

from __future__ import annotations

import contextlib
import gc
import weakref
from typing import Iterator

import numpy as np

from gpuslab.common.ram import require_ram
from gpuslab.device.backends.cpu import Backend, DeviceArray
from gpuslab.errors import ArgumentError, ReadOnlyError, TooLargeError
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.datasets.failures import diagnosed
from gpuslab.graph.datasets.table import Table, copy_to_train, mapped_for_writing, may_train_in_place
from gpuslab.io.scan import scan
from gpuslab.sources.formats.ndarray import aliases_under
from gpuslab.sources.holds import are_held, ask_holders_to_copy, is_writable_unless_held
from gpuslab.sources.view import View

_tables: weakref.WeakSet[Dataset] = weakref.WeakSet()


def make_table(dataset: Dataset) -> Table:
    """The dataset's table. A borrowed array is its memory, and so is a copy that nothing else reads."""
    if dataset.table and is_writable_unless_held(dataset.table.aliases[0]):
        return dataset.table
    if not may_train_in_place(dataset.view):
        return adopt(dataset, copy_to_train(dataset.view))
    if dataset.view.source.borrowed:
        _take_from_other_tables(dataset.view)
        _end_holds(dataset, aliases_under(dataset.view.source))
        return adopt(dataset, dataset.view)
    # The table gets a source of its own, so the old one lives on only if another reader counts on its values.
    old_source = weakref.ref(dataset.view.source)
    table = adopt(dataset, dataset.view)
    if old_source():
        gc.collect()
    return adopt(dataset, copy_to_train(dataset.view)) if old_source() else table


def adopt(dataset: Dataset, view: View, is_in_file: bool = False) -> Table:
    """Give the dataset this writable view, as a table."""
    table = Table(view, dataset.backend, is_in_file)
    dataset.swap(table.view, table)
    _tables.add(dataset)
    return table


def train_in_file(dataset: Dataset, path: object) -> None:
    """Make it a table in the npy file that it was loaded from.

    Two tables of one file keep no rows on the card, since each would miss the other's writes.
    """
    table = adopt(dataset, mapped_for_writing(path, dataset.view), is_in_file=True)

    def of_the_file() -> list[Table]:
        in_files = [each.table for each in _tables if each.table and each.table.is_in_file]
        return [each for each in in_files if each.shares_file_with(table.view)]

    if len(of_the_file()) > 1:
        gc.collect()  # Theano's graphs are cycles
    if len(sharing := of_the_file()) > 1:
        for each in sharing:
            each.hold = None


def _take_from_other_tables(view: View) -> None:
    """Move the earlier tables in this view's memory to copies, since an array belongs to the newest."""

    def rivals() -> list[Dataset]:
        return [each for each in _tables if each.table and np.shares_memory(each.table.array, view.held_array)]

    if rivals():
        gc.collect()  # Theano's graphs are cycles
    for rival in rivals():
        adopt(rival, copy_to_train(rival.view))


def _end_holds(dataset: Dataset, arrays: list[np.ndarray]) -> None:
    """Make all that counts on these arrays' present values take its copy now, or drop it."""
    if not are_held(arrays):
        return
    dataset.forget_statistics()
    ask_holders_to_copy(arrays)
    if are_held(arrays):
        gc.collect()
    if are_held(arrays):
        raise ReadOnlyError(
            f"{dataset.view} can't be updated, since another variable counts on its present values and had no room "
            "for a copy, or keeps a statistic of them. Give that one an array of its own."
        )


def ready_table(dataset: Dataset) -> Table:
    """The dataset's table, on whose present values nothing counts any more."""
    table = make_table(dataset)
    _end_holds(dataset, table.aliases)
    return table


@diagnosed
def fetch_to_write(dataset: Dataset, backend: Backend, rows: np.ndarray) -> DeviceArray:
    """A copy of the rows that `write_rows` gets later in this call, so the host needn't wait for them now."""
    if dataset.table and backend.is_gpu and rows.size * dataset.view.row_bytes and (slab := dataset.slab(backend)):
        try:
            return slab.fetch_of_a_table(rows, waits=False)
        except TooLargeError:
            pass  # under gpuslab.auto, `fetch` may go beyond the budget
    return dataset.fetch(backend, rows)


@diagnosed
def write_rows(dataset: Dataset, rows: np.ndarray, values: DeviceArray) -> None:
    """Write these distinct rows. The values are where the dataset's batches are."""
    table = ready_table(dataset)
    if not table.backend.is_gpu:
        table.array[rows] = values
    elif values.size and (slab := dataset.slab(table.backend)):
        slab.write(table.array, rows, values)


@contextlib.contextmanager
def writing_on_the_host(dataset: Dataset) -> Iterator[np.ndarray]:
    """The table's array, for a write of all rows. Those on the card are lost."""
    array = ready_table(dataset).array
    try:
        yield array
    finally:
        dataset.forget_resident_rows()


def write_whole(dataset: Dataset, view: View) -> None:
    """Give a table these values: in place, unless their shape is another."""
    if view.shape != dataset.view.shape:
        if dataset.table and dataset.table.is_in_file:
            raise ArgumentError(f"{dataset.view} was loaded with writable=True, so it keeps its shape, unlike {view}.")
        adopt(dataset, copy_to_train(view))
        return
    if dataset.table and dataset.table.shares_file_with(view):
        # NumPy minds an overlap within one mapping only. Otherwise rows would be read after they were overwritten.
        is_same_mapping = view.is_uncast and getattr(view.source, "mapping", None) is dataset.table.mapping
        view = view if is_same_mapping else _read_first(view)
    with writing_on_the_host(dataset) as array:
        if (values := view.uncast_array) is not None:
            array[...] = values
        else:
            for start, piece in scan(view):
                array[start : start + len(piece)] = piece


def _read_first(view: View) -> View:
    remedy = "Save the new values to another file with gpuslab.save, and pass that."
    require_ram(view.nbytes, f"Writing {view} over its own file", remedy)
    return copy_to_train(view)
