"""The worker threads: one pool for local storage, and a larger one for servers.

Not a ThreadPoolExecutor: that one finishes its whole queue before the interpreter may exit, and keeps idle threads.
These are daemons that end when there has been nothing to do for a moment. The pool for servers begins a job only while
few of its threads compute, since 64 that all decode, or read the disk cache, would only fight for the GIL.
"""

from __future__ import annotations

import atexit
import collections
import concurrent.futures
import contextlib
import functools
import sys
import threading
import time
import weakref
from typing import Callable, Iterable, Iterator, Protocol

from gpuslab.columns.column import Job
from gpuslab.common import cancellation, counters, settings
from gpuslab.runtime import owned
from gpuslab.sources.formats.foreign import is_inside_foreign_array

SHORT_WAIT_SECONDS = 0.01  # of a planner or its consumer, between looks at whether waiting still makes sense
_SECONDS_IDLE = 0.5
_SECONDS_TO_FINISH = 2


class PlannerThread(threading.Thread):
    """A thread that queues tasks and waits for them, on behalf of a consumer."""

    def __init__(self, run: Callable[[], None]) -> None:
        super().__init__(target=run, name="gpuslab-planner", daemon=True)
        self.runs_jobs = False  # as its consumer would have to


class Planner(Protocol):
    """The owner of a `PlannerThread`."""

    is_abandoned: bool

    @property
    def is_busy(self) -> bool: ...

    def close(self) -> None: ...


class _Latch:
    """An event that is set once. `threading.Event` keeps its lock if a Ctrl-C cuts into a wait, so `set` hangs."""

    def __init__(self) -> None:
        self.is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        self.is_set = True
        self._gate.release()

    def wait(self, seconds: float) -> bool:
        if not self.is_set and self._gate.acquire(timeout=seconds):
            self._gate.release()  # for other threads, which otherwise see `is_set` when their time is up
        return self.is_set


class Task:
    """Jobs that run in any order on the worker threads. The first error ends them, and the tasks that wait for them.

    Tasks start in the order that they become ready, urgent ones first. One is ready when all in `after` have finished.
    Those must be on the same pool, which `remote` chooses.
    """

    def __init__(
        self, jobs: Iterable[Job], urgent: bool = False, after: Iterable[Task] = (), remote: bool = False
    ) -> None:
        self._jobs = iter(jobs)
        self._next = next(self._jobs, None)  # None once no more jobs will start
        self._urgent = urgent
        self._running = 0
        self._awaited: list[Task] = []
        self._followers: list[Task] = []
        self._error: BaseException | None = None
        self._finished = _Latch()
        self._pool = owned(_Workers).pools[remote]
        self._pool.add(self, after)

    def wait(self) -> None:
        """Return once every job has run, or raise what one of them raised."""
        if isinstance(thread := threading.current_thread(), PlannerThread):
            while not self._finished.is_set:
                cancellation.check()
                if thread.runs_jobs:
                    self._pool.work_on(self)
                self._finished.wait(SHORT_WAIT_SECONDS)
        elif not self._finished.is_set:
            started = time.perf_counter()
            if may_hold_up_workers():
                self._pool.work_on(self)
            while not self._finished.wait(0.2):  # Python can miss a Ctrl-C that comes just as a wait begins
                pass
            counters.spent("waiting", started)
        if self._error is not None:
            raise self._error

    def cancel(self) -> None:
        """Start no more jobs. Those under way go on, so their buffers can't be used again until `finished`."""
        if not self.is_abandoned:
            with self._pool.lock:
                if not self.finished:
                    self._error = self._error or concurrent.futures.CancelledError()
                    self._pool.withdraw(self)

    @property
    def finished(self) -> bool:
        return self._finished.is_set

    @property
    def is_abandoned(self) -> bool:
        """Whether this is a task from before a fork or the exit, which no thread works on any more."""
        return self._pool.is_abandoned


class _Pool:
    """A queue of tasks, and the threads that run their jobs."""

    def __init__(self, remote: bool) -> None:
        self.is_abandoned = self.is_closing = False
        self._is_remote = remote
        self.lock = threading.RLock()  # the garbage collector may cancel a task on a thread that holds it
        self.tasks: collections.deque[Task] = collections.deque()
        self._work_arrived = threading.Condition(self.lock)
        self._threads: set[threading.Thread] = set()
        self._idle: set[threading.Thread] = set()
        self._size = self._most_computing = 0
        self._computing: set[threading.Thread] = set()  # those in a job that aren't waiting for a server

    def add(self, task: Task, after: Iterable[Task]) -> None:
        self._size, self._most_computing = settings.threads(self._is_remote), settings.threads()
        with self.lock:
            for earlier in after:
                if earlier.finished:
                    task._error = task._error or earlier._error
                else:
                    task._awaited.append(earlier)
                    earlier._followers.append(task)
            self._enqueue_if_ready(task)

    def _enqueue_if_ready(self, task: Task) -> None:
        if task._awaited or task.finished:
            return
        if task._next is None or task._error is not None:
            self.withdraw(task)
            return
        place = sum(queued._urgent for queued in self.tasks) if task._urgent else len(self.tasks)
        self.tasks.insert(place, task)
        self._recruit()

    @property
    def _may_begin_job(self) -> bool:
        return bool(self.tasks) and len(self._computing) < self._most_computing

    @contextlib.contextmanager
    def _awaiting_server(self) -> Iterator[None]:
        this = threading.current_thread()
        with self.lock:
            was_computing = {this} & self._computing
            self._computing -= was_computing
            self._recruit()
        try:
            yield
        finally:
            self._computing |= was_computing

    def _recruit(self) -> None:
        """Get one more thread working. It recruits the next if jobs remain, so the caller pays for one at most."""
        _close_at_exit(self._is_remote, "h5py" in sys.modules)
        if not self._may_begin_job:
            return
        if self._idle:
            self._work_arrived.notify()
            return
        self._threads = {thread for thread in self._threads if thread.is_alive()}  # Ctrl-C can cut `start` short
        if len(self._threads) < self._size and not self.is_closing:
            thread = threading.Thread(target=self._work, name="gpuslab-worker", daemon=True)
            self._threads.add(thread)
            thread.start()

    def withdraw(self, task: Task) -> None:
        task._next, task._jobs = None, iter(())
        if task in self.tasks:
            self.tasks.remove(task)
        if task._running == 0 and not task.finished:
            task._finished.set()
            followers, task._followers = task._followers, []
            for follower in followers:
                follower._error = follower._error or task._error
                follower._awaited.remove(task)
                self._enqueue_if_ready(follower)

    def _work(self) -> None:
        cancellation.job.awaiting_server = self._awaiting_server
        while self._run_one_job():
            pass

    def _run_one_job(self) -> bool:
        this = threading.current_thread()
        with self.lock:
            self._computing.discard(this)
            if not self._may_begin_job and this in self._threads:
                self._idle.add(this)
                if not self._work_arrived.wait(_SECONDS_IDLE) and not self._may_begin_job:
                    self._threads.discard(this)
                self._idle.discard(this)
                return True
            if this not in self._threads or len(self._threads) > self._size:
                self._threads.discard(this)
                self._recruit()
                return False
            task = self.tasks[0]
            job = [self._take_job(task)]
            self._computing.add(this)
            self._recruit()
        self._run(task, job)
        return True

    def work_on(self, task: Task) -> None:
        """Run this task's jobs on the calling thread, beside any workers that are free."""
        for earlier in list(task._awaited):
            self.work_on(earlier)
            while not earlier._finished.wait(0.2):
                pass
        while True:
            with self.lock:
                if task not in self.tasks:
                    return
                job = [self._take_job(task)]
            self._run(task, job)

    def _run(self, task: Task, job: list[Job]) -> None:
        """Run the job and empty its list: it holds the buffer, which the waiting thread may expect to own alone."""
        started = time.perf_counter()
        is_outer_cancelled = cancellation.job.is_cancelled  # a job may be run from within another
        cancellation.job.is_cancelled = lambda: task._error is not None or self.is_closing or is_outer_cancelled()
        try:
            job.pop()()
        except BaseException as error:
            task._error = task._error or error
        counters.spent("reading", started)
        cancellation.job.is_cancelled = is_outer_cancelled
        with self.lock:
            task._running -= 1
            if task._error is not None or task._next is None:
                self.withdraw(task)

    def _take_job(self, task: Task) -> Job:
        job = task._next
        assert job is not None
        task._running += 1
        try:
            following = next(task._jobs, None)
        except BaseException as error:
            task._error, following = task._error or error, None
        if following is None or task._next is None:
            self.withdraw(task)
        else:
            task._next = following
        return job

    @property
    def is_busy(self) -> bool:
        return bool(self.tasks) or len(self._idle) < len(self._threads)

    def dismiss(self) -> None:
        """End the threads unless tasks remain. It doesn't wait long for one that is stuck."""
        with self.lock:
            # The garbage collector may call this on a worker thread, which must not wait for the others.
            if self.tasks or threading.current_thread() in self._threads:
                return
            threads, self._threads, self._idle = self._threads, set(), set()
            self._computing.clear()  # one that is stuck mustn't hold up its successors
            self._work_arrived.notify_all()
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for thread in threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))


class _Workers:
    def __init__(self) -> None:
        self.pools = _Pool(remote=False), _Pool(remote=True)
        self.planners: weakref.WeakSet[Planner] = weakref.WeakSet()

    def after_fork(self) -> None:
        for pool in self.pools:
            pool.is_abandoned = True
        for planner in self.planners:
            planner.is_abandoned = True
        self.pools, self.planners = (_Pool(remote=False), _Pool(remote=True)), weakref.WeakSet()

    def close(self) -> None:
        """Let running jobs end before the libraries under them shut down."""
        for planner in list(self.planners):
            planner.close()
        for pool in self.pools:
            with pool.lock:
                pool.is_closing = True
                for task in list(pool.tasks):
                    task.cancel()
            pool.dismiss()
        self.after_fork()  # a later exit handler reads again what was cancelled here


def dismiss() -> None:
    """End the worker threads now, unless there is work for them."""
    for pool in owned(_Workers).pools:
        pool.dismiss()


def is_busy() -> bool:
    planners, pools = list(owned(_Workers).planners), owned(_Workers).pools
    return any(planner.is_busy for planner in planners) or any(pool.is_busy for pool in pools)


def may_hold_up_workers() -> bool:
    """Whether this thread must itself run the jobs that it waits for, since the workers may be waiting for it.

    A job that reads, as a transform may, waits for workers that may all be waiting likewise. So may a thread that the
    job has started. The main thread leaves transforms to the workers, unless it is inside a library that they wait for.
    """
    return threading.current_thread() is not threading.main_thread() or is_inside_foreign_array()


def enlist(planner: Planner) -> None:
    """Have a planner closed before the workers are, and told of a fork."""
    owned(_Workers).planners.add(planner)


def seconds_idle() -> float:
    return _SECONDS_IDLE


def is_own_thread() -> bool:
    return threading.current_thread().name.startswith("gpuslab-")


def join(thread: threading.Thread) -> None:
    """Wait for a planner's end, but not long, and not on a thread that it may be waiting for."""
    if thread.is_alive() and not is_own_thread():
        thread.join(_SECONDS_TO_FINISH)


@functools.lru_cache(maxsize=None)
def _close_at_exit(has_clients: bool, has_h5py: bool) -> None:
    """Register the workers' end anew when jobs begin to use a library with an exit handler. The latest runs first.

    h5py's handler calls HDF5 without h5py's lock, and can deadlock with a worker that is inside HDF5. That of the
    servers' clients closes the connections that a job waits for. The arguments serve only as the key of the cache.
    """
    atexit.register(lambda: owned(_Workers).close())


_close_at_exit(False, False)
