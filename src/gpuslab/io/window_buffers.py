"""Windows of rows, read in storage order so that batches can be gathered from them in any order."""

from __future__ import annotations

import collections
import itertools
from typing import NamedTuple, Sequence

import numpy as np

from gpuslab.columns import chunks
from gpuslab.columns.column import Column, ShuffleBuffer
from gpuslab.columns.dense import DenseColumn
from gpuslab.common.rows import as_vector, sorting_order
from gpuslab.io.read_plan import ReadPlan
from gpuslab.io.workers import Task
from gpuslab.sampling.request import Request


class Window(NamedTuple):
    """A request's rows on their way into buffers."""

    stored_rows: np.ndarray  # ascending, as they lie in the buffers
    slots: np.ndarray  # where each of the request's rows is in the buffers
    buffers: dict[int, np.ndarray]  # of bytes, by the column's number
    held: dict[int, ShuffleBuffer]  # in those
    tasks: list[Task]  # the first fills the buffers, and all must finish before they are filled again


class WindowBuffers:
    """Keeps the latest windows of some columns. `sizes` has the bytes of a buffer for each column."""

    def __init__(self, columns: dict[int, DenseColumn], sizes: Sequence[int], plan: ReadPlan, remote: bool) -> None:
        self._columns, self._sizes, self._n_windows, self._remote = columns, sizes, plan.n_windows, remote
        self._all_rows = np.arange(plan.window_rows) if plan.holds_all_rows else None
        self._is_borrowed = any(column.is_borrowed for column in columns.values())
        self._windows: collections.deque[Window] = collections.deque()

    def load(self, request: Request) -> Window:
        """Takes the oldest window's buffers, so all gathers from that must have been queued."""
        rows = as_vector(request.rows)
        stored_rows, slots = _distinct(rows) if self._all_rows is None else (self._all_rows, rows)
        if self._windows and not self._is_borrowed and np.array_equal(self._windows[-1].stored_rows, stored_rows):
            tasks = self._windows[-1].tasks  # data that fits one window is read once, for all epochs
            tasks[1:] = [task for task in tasks[1:] if not task.finished]
            return self._windows[-1]._replace(slots=slots)

        earlier: Sequence[Task] = ()
        if len(self._windows) == self._n_windows:
            _, _, buffers, _, earlier = self._windows.popleft()
        else:
            buffers = {k: np.empty(self._sizes[k], np.uint8) for k in self._columns}
        largest = max(column.layout.row_bytes for column in self._columns.values())
        held = {
            k: column.shuffle_buffer(stored_rows, buffers[k], keep_chunks=_is_wanted_again(column, largest))
            for k, column in self._columns.items()
        }
        task = Task(itertools.chain.from_iterable(each.jobs() for each in held.values()), False, earlier, self._remote)
        self._windows.append(Window(stored_rows, slots, buffers, held, [task]))
        return self._windows[-1]

    def close(self) -> None:
        while self._windows:
            self._windows.pop().tasks[0].cancel()


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows in ascending order, once each, and where each of `rows` is among them."""
    by_row = sorting_order(rows)
    ordered, slots = rows[by_row], np.empty_like(by_row)
    is_first = np.append(True, ordered[1:] != ordered[:-1])
    if is_first.all():
        slots[by_row] = np.arange(len(by_row))
        return ordered, slots
    slots[by_row] = np.cumsum(is_first) - 1
    return ordered[is_first], slots


def _is_wanted_again(column: Column, largest_row_bytes: int) -> bool:
    """A small array's chunks hold rows that the next windows want, and the next epoch draws from the same chunks."""
    return column.layout.row_bytes * 4 < largest_row_bytes or bool(column.view and chunks.has_room(column.view.nbytes))
