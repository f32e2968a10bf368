"""Shuffle buffers: a request's rows are read in storage order, and batches are gathered from them in any order."""

from __future__ import annotations

import collections
import itertools
from typing import NamedTuple, Sequence, cast

import numpy as np

from gpuslab.columns import chunks
from gpuslab.columns.column import Column, ShuffleBuffer
from gpuslab.columns.dense import DenseColumn
from gpuslab.common.rows import as_vector, sorting_order
from gpuslab.io.read_plan import ReadMethod, ReadPlan, buffer_sizes, is_remote
from gpuslab.io.workers import Task
from gpuslab.sampling.request import Request


class BufferedRequest(NamedTuple):
    """A request's rows on their way into a shuffle buffer for each column."""

    stored_rows: np.ndarray  # ascending, as they lie in the buffers
    slots: np.ndarray  # where each of the request's rows is in the buffers
    memory: dict[int, np.ndarray]  # bytes, by the column's number
    buffers: dict[int, ShuffleBuffer]  # in that memory
    tasks: list[Task]  # the first fills the buffers, and all must finish before they are filled again


class ShuffleBuffers:
    """The buffers of the latest requests, for the columns that the plan buffers."""

    def __init__(self, columns: Sequence[Column], plan: ReadPlan) -> None:
        numbers = [k for k, method in enumerate(plan.methods) if method is ReadMethod.BUFFERED]
        self._columns = {k: cast(DenseColumn, columns[k]).narrowest() for k in numbers}
        self._sizes = buffer_sizes(columns, plan.methods, plan.buffer_rows)
        self._n_buffers, self._remote = plan.n_buffers, is_remote(columns)
        self._all_rows = np.arange(plan.buffer_rows) if plan.holds_all_rows else None
        self._is_borrowed = any(column.is_borrowed for column in self._columns.values())
        self._latest: collections.deque[BufferedRequest] = collections.deque()

    def load(self, request: Request) -> BufferedRequest:
        """Begin to read a request. It takes the oldest one's memory, so all gathers from that must have been queued."""
        rows = as_vector(request.rows)
        stored_rows, slots = _distinct(rows) if self._all_rows is None else (self._all_rows, rows)
        if self._latest and not self._is_borrowed and np.array_equal(self._latest[-1].stored_rows, stored_rows):
            tasks = self._latest[-1].tasks  # data that fits one buffer is read once, for all epochs
            tasks[1:] = [task for task in tasks[1:] if not task.finished]
            return self._latest[-1]._replace(slots=slots)

        earlier: Sequence[Task] = ()
        if len(self._latest) == self._n_buffers:
            _, _, memory, _, earlier = self._latest.popleft()
        else:
            memory = {k: np.empty(self._sizes[k], np.uint8) for k in self._columns}
        largest = max(column.layout.row_bytes for column in self._columns.values())
        buffers = {
            k: column.shuffle_buffer(stored_rows, memory[k], keep_chunks=_is_wanted_again(column, largest))
            for k, column in self._columns.items()
        }
        jobs = itertools.chain.from_iterable(buffer.jobs() for buffer in buffers.values())
        task = Task(jobs, after=earlier, remote=self._remote)
        self._latest.append(BufferedRequest(stored_rows, slots, memory, buffers, [task]))
        return self._latest[-1]

    def close(self) -> None:
        while self._latest:
            self._latest.pop().tasks[0].cancel()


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
    """Whether its chunks will serve later requests: those of a small array do, in this epoch or in the next."""
    return column.layout.row_bytes * 4 < largest_row_bytes or bool(column.view and chunks.has_room(column.view.nbytes))
