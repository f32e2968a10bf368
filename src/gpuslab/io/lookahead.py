"""A generator that runs on a thread of its own, a few items ahead of its consumer."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from typing import Generator, Generic, NamedTuple, TypeVar

from gpuslab.common import cancellation, counters
from gpuslab.io import workers

Item = TypeVar("Item")


class _Failure(NamedTuple):
    error: BaseException


class Lookahead(Generic[Item]):
    """The items of a generator. Its thread ends when it is idle, as the workers do, and a later `take` starts another.

    It is no job for the workers, since it waits for their jobs. It is woken only once half of its lead is used up,
    since each of its turns at the GIL holds the consumer up.

    Args:
        depth: The most items that are ready. The lead grows by one with each item taken. With 0 there is no thread.
    """

    def __init__(self, items: Generator[Item, None, None], depth: int) -> None:
        self._items, self._depth, self._lead = items, depth, 0
        self._ready: queue.SimpleQueue[Item | _Failure | None] = queue.SimpleQueue()
        self._wishes: queue.SimpleQueue[int] = queue.SimpleQueue()  # numbers of items that may be made
        self._n_wished = self._n_made = self._n_taken = 0
        self._lock = threading.RLock()  # the garbage collector may close this on a thread that holds it
        self._thread: workers.PlannerThread | None = None
        self._is_closed = False
        self.is_abandoned = False  # its thread is gone for good, as after a fork
        workers.enlist(self)

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._n_made < self._n_wished and not self._is_closed

    def take(self) -> Item | None:
        """The next item, or the generator's error. None after the last."""
        if not self._depth:
            return next(self._items, None)
        self._n_taken += 1
        if self._lead < self._depth or self._thread is None:
            self.lengthen_lead()
        elif 2 * (self._n_wished - self._n_taken) <= self._lead:
            self._wishes.put(self._n_taken + self._lead - self._n_wished)
            self._n_wished = self._n_taken + self._lead
        try:
            item = self._ready.get_nowait()
        except queue.Empty:
            item = self._wait()
        if type(item) is _Failure:
            raise item.error
        return item  # type: ignore[return-value]

    def lengthen_lead(self) -> None:
        """Have one more item made ahead, up to the depth."""
        if self._depth:
            self._lead = min(self._lead + 1, self._depth)
            self._wishes.put(self._n_taken + self._lead - self._n_wished)
            self._n_wished = self._n_taken + self._lead
            if self._thread is None:
                self._start()

    def close(self) -> None:
        """End the thread and the generator. Any thread may call this."""
        if self.is_abandoned:
            return
        with self._lock:
            self._is_closed, thread = True, self._thread
        if thread is None:
            self._end()
        else:
            self._wishes.put(0)
            workers.join(thread)

    def _start(self) -> None:
        with self._lock:
            self._thread = workers.PlannerThread(self._run)
            self._thread.start()

    def _wait(self) -> Item | _Failure | None:
        started = time.perf_counter()
        while True:
            try:
                item = self._ready.get(timeout=workers.SHORT_WAIT_SECONDS)
            except queue.Empty:
                cancellation.check()
                if self._thread is None:  # it ended just as the wish came
                    self._start()
                if (thread := self._thread) and workers.may_hold_up_workers():
                    thread.runs_jobs = True
            else:
                counters.spent("waiting", started)
                return item

    def _run(self) -> None:
        cancellation.job.is_cancelled = lambda: self._is_closed
        with contextlib.suppress(queue.Empty):
            while not self._is_closed:
                for _ in range(self._wishes.get(timeout=workers.seconds_idle())):
                    if not self._is_closed:
                        self._make_one()
        with self._lock:
            if self._is_closed:
                self._end()
            self._thread = None

    def _make_one(self) -> None:
        try:
            self._ready.put(next(self._items, None))
        except BaseException as error:
            self._ready.put(_Failure(error))
        self._n_made += 1

    def _end(self) -> None:
        self._items.close()
        with contextlib.suppress(queue.Empty):
            while True:
                self._ready.get_nowait()
