"""The only read-ahead: it runs requests on the workers, and hands their batches and errors over in order."""

from __future__ import annotations

import collections
import itertools
from functools import partial
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence, cast

import numpy as np

from gpuslab.columns.column import Column, Job, ShuffleBuffer
from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.read_jobs import scatter_jobs
from gpuslab.common.rows import Rows, as_vector
from gpuslab.io.buffer_pool import BufferPool, Pinner
from gpuslab.io.read_plan import GROUP_BYTES, ReadMethod, ReadPlan, is_remote
from gpuslab.io.reads import read_samples
from gpuslab.io.shuffle_buffers import BufferedRequest, ShuffleBuffers
from gpuslab.io.workers import Task
from gpuslab.runtime import owned
from gpuslab.sampling.request import Request

# Tells from the latest request that was begun whether the one after it is worth reading yet.
GoOn = Callable[[Request], bool]


class Batch:
    """Some rows, and their values in each column."""

    __slots__ = ("arrays", "epoch", "number", "rows")

    def __init__(self, epoch: int, number: int, rows: Rows, arrays: Sequence[np.ndarray]) -> None:
        self.epoch, self.number, self.rows, self.arrays = epoch, number, rows, arrays


Finish = Callable[[Batch], None]


class _Group(NamedTuple):
    """Batches that are complete when a task is."""

    batches: collections.deque[Batch]
    task: Task


class Prefetcher:
    """The batches of some requests, read ahead. The consumer's thread queues all tasks.

    After an error or an interrupt, close it.

    Args:
        finish: Runs on a worker thread, on each filled batch.
        pinner: For buffers in page-locked memory.
        recycles: The consumer of `read` is done with each part when it asks for the next.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        requests: Iterator[Request],
        plan: ReadPlan,
        finish: Finish | None = None,
        pinner: Pinner | None = None,
        recycles: bool = False,
    ) -> None:
        self._columns, self._requests, self._plan = columns, requests, plan
        self._on_demand = [k for k, method in enumerate(plan.methods) if method is ReadMethod.ON_DEMAND]
        self._finish = None if self._on_demand else finish
        self._finish_on_demand = finish if self._on_demand else None
        self._pinner, self._recycles = pinner, recycles
        self._remote, self._pool = is_remote(columns), owned(BufferPool)
        self._pool.hold(self, plan.wanted_bytes, plan.held_bytes)
        self._shuffle_buffers = ShuffleBuffers(columns, plan) if ReadMethod.BUFFERED in plan.methods else None
        # The requests that are begun, and not wholly queued.
        self._begun: collections.deque[tuple[Request, BufferedRequest | None]] = collections.deque()
        self._latest: Request | None = None
        self._next: Request | None = None
        self._n_queued = 0  # batches of the first begun request
        self._groups: collections.deque[_Group] = collections.deque()
        self._open: tuple[Batch, list[Task]] | None = None  # a batch that goes on in the next request
        self._served, self._n_served = Batch(0, 0, range(0), ()), 0
        self._tasks: list[Task] = []

    @property
    def is_abandoned(self) -> bool:
        """Whether its threads are gone, as after a fork."""
        return bool(self._tasks) and self._tasks[-1].is_abandoned

    def take(self, go_on: GoOn) -> Batch:
        """The next batch, which must exist."""
        if self._groups and not self._groups[0].batches:
            self._groups.popleft()
        self.read_ahead(go_on)
        while not self._groups:
            self._queue_group()
        self._groups[0].task.wait()
        batch = self._groups[0].batches.popleft()
        for k in self._on_demand:
            read_samples(self._columns[k], batch.rows, batch.arrays[k])
        if self._finish_on_demand:
            self._task([partial(self._finish_on_demand, batch)], ()).wait()
        return batch

    def read(self, n_rows: int, go_on: GoOn) -> Iterator[Sequence[np.ndarray]]:
        """The next rows of each column, in as many parts as they lie in batches."""
        while n_rows:
            if self._n_served == len(self._served.rows):
                for k in range(len(self._served.arrays) if self._recycles else 0):
                    self._pool.recycle(self._served.arrays[k])
                self._served.arrays = ()
                self._served, self._n_served = self.take(go_on), 0
            start, size = self._n_served, len(self._served.rows)
            self._n_served = stop = min(start + n_rows, size)
            n_rows -= stop - start
            yield self._served.arrays if stop - start == size else [array[start:stop] for array in self._served.arrays]

    def read_ahead(self, go_on: GoOn) -> None:
        while len(self._groups) < self._plan.depth and (self._begun or self._begin_request(go_on)):
            if self._begun:  # a request may be empty
                self._queue_group()
        if self._shuffle_buffers and len(self._begun) < self._plan.n_buffers:
            self._begin_request(go_on)

    def expect(self, epoch: int) -> None:
        """Read this epoch's first request, now that the one before has ended, unless every epoch is awaited."""
        if epoch == self._plan.last_awaited_epoch and not self.is_abandoned:
            self.read_ahead(lambda _: self._latest is not None and self._latest.epoch < epoch)

    def close(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()
        if self._shuffle_buffers:
            self._shuffle_buffers.close()
        self._groups.clear()
        self._begun.clear()
        self._open, self._served.arrays = None, ()
        self._pool.release(self)

    def _begin_request(self, go_on: GoOn) -> bool:
        if self._next is None and (self._latest is None or go_on(self._latest)):
            self._next = next(self._requests, None)
        if (request := self._next) is None or (request.epoch <= self._plan.last_awaited_epoch and not go_on(request)):
            return False
        self._latest, self._next = request, None
        if len(request.rows):
            self._begun.append((request, self._shuffle_buffers.load(request) if self._shuffle_buffers else None))
        return True

    def _queue_group(self) -> None:
        if not self._begun:
            has_more = self._begin_request(lambda latest: True)
            assert has_more
            return
        (request, buffered), first = self._begun[0], self._n_queued
        edges = request.edges[first : first + self._plan.group_size + 1]
        self._n_queued += len(edges) - 1
        if self._n_queued == len(request.edges) - 1:
            self._begun.popleft()
            self._n_queued = 0

        batches: collections.deque[Batch] = collections.deque()
        parts, earlier = [], []
        for number, (start, stop) in enumerate(zip(edges, edges[1:]), request.number + first):
            part = slice(max(start, 0), min(stop, len(request.rows)))
            rows = request.rows[part]
            batch, tasks = self._open or (Batch(request.epoch, number, rows, self._buffers(stop - start, rows)), [])
            if len(rows) == stop - start:
                parts.append((part, batch.arrays))
            else:
                batch.rows = np.append(batch.rows, rows) if self._open else rows
                parts.append((part, [array[part.start - start : part.stop - start] for array in batch.arrays]))
            earlier += tasks
            self._open = (batch, tasks) if stop > part.stop else None
            if not self._open:
                batches.append(batch)
        task = self._task(self._jobs(request.rows, buffered, parts), buffered.tasks[:1] if buffered else ())
        if buffered:
            buffered.tasks.append(task)
        if self._open:
            self._open[1].append(task)
        if batches and (self._finish or earlier):
            task = self._task([partial(self._finish, b) for b in batches] if self._finish else [], [*earlier, task])
        if batches:
            self._groups.append(_Group(batches, task))

    def _buffers(self, n_rows: int, rows: Rows) -> list[np.ndarray]:
        return [self._pool.empty(c.buffer_shape(n_rows, rows), c.dtype, self._pinner) for c in self._columns]

    def _task(self, jobs: Iterable[Job], after: Sequence[Task]) -> Task:
        is_urgent = self._shuffle_buffers is not None  # it goes before the filling of the next buffer
        task = Task(jobs, urgent=is_urgent, after=after, remote=self._remote)
        self._tasks = [*(other for other in self._tasks if not other.finished), task]
        return task

    def _jobs(
        self, rows: Rows, buffered: BufferedRequest | None, parts: list[tuple[slice, Sequence[np.ndarray]]]
    ) -> Iterator[Job]:
        """The jobs of some parts. Each is a stretch of `rows`, and the stretches of a batch's arrays that it fills."""
        jobs: list[Iterable[Job]] = []
        gathers = []
        for k, (column, method) in enumerate(zip(self._columns, self._plan.methods)):
            if method is ReadMethod.DIRECT:
                jobs += [column.read_jobs(rows[part], outs[k], self._plan.keeps_chunks) for part, outs in parts]
            elif method is ReadMethod.SCATTERED:
                all_parts = as_vector(rows[parts[0][0].start : parts[-1][0].stop])
                jobs.append(scatter_jobs(cast(DenseColumn, column).view, all_parts, [outs[k] for _, outs in parts]))
            elif method is ReadMethod.BUFFERED and buffered:
                step = max(1, GROUP_BYTES // max(1, column.layout.row_bytes))
                for part, outs in parts:
                    slots, starts = buffered.slots[part], range(0, len(outs[k]), step)
                    gathers += [(buffered.buffers[k], slots[at : at + step], outs[k][at : at + step]) for at in starts]
        bundles = [gathers] if self._plan.group_size > 1 else [[gather] for gather in gathers]
        return itertools.chain([partial(_gather, bundle) for bundle in bundles if bundle], *jobs)


def _gather(gathers: list[tuple[ShuffleBuffer, np.ndarray, np.ndarray]]) -> None:
    for buffer, slots, out in gathers:
        buffer.gather(slots, out)
