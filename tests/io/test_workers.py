"""The worker pool and the buffer pool alone."""

import concurrent.futures
import threading

import numpy as np
import pytest

import gpuslab
from gpuslab import runtime
from gpuslab.common import cancellation, settings
from gpuslab.io import workers
from gpuslab.io.buffer_pool import BufferPool
from gpuslab.io.workers import Task
from tests.support import run_python, threads_left

MiB = 2**20
SECONDS = 30  # only a failing test waits this long


@pytest.fixture
def gate():
    """With one thread, which is held until the gate opens."""
    gpuslab.configure(threads=1)
    gate, entered = threading.Event(), threading.Event()
    Task([lambda: (entered.set(), gate.wait(SECONDS))])
    assert entered.wait(SECONDS)
    yield gate
    gate.set()


def noting(log, *names, **options):
    return Task([lambda name=name: log.append(name) for name in names], **options)


def test_urgent_tasks_go_first_and_a_task_waits_for_those_it_follows(gate):
    log = []
    usual = noting(log, "a", "b")
    tasks = [noting(log, "follower", urgent=True, after=[usual]), noting(log, "c"), noting(log, "urgent", urgent=True)]
    gate.set()
    for task in tasks:
        task.wait()
    assert log == ["urgent", "a", "b", "follower", "c"]


def test_an_error_ends_its_task_and_the_followers_only(gate):
    log = []
    failing = Task([lambda: 1 / 0, lambda: log.append("rest")])
    follower, other = noting(log, "follower", after=[failing]), noting(log, "other")
    gate.set()
    for task in (failing, follower):
        with pytest.raises(ZeroDivisionError):
            task.wait()
    other.wait()
    assert log == ["other"]


def test_a_cancelled_task_starts_no_job(gate):
    log = []
    cancelled, other = noting(log, "cancelled"), noting(log, "other")
    cancelled.cancel()
    gate.set()
    other.wait()
    with pytest.raises(concurrent.futures.CancelledError):
        cancelled.wait()
    assert log == ["other"]


def as_for_a_server(wait):
    with cancellation.job.awaiting_server():
        wait()


@pytest.mark.parametrize("remote", [False, True])
def test_as_many_jobs_run_at_once_as_there_are_threads(remote):
    gpuslab.configure(threads=None if remote else 3)
    count, seen = 64 if remote else 3, set()
    together = threading.Barrier(count, timeout=SECONDS)
    Task([lambda: (as_for_a_server(together.wait), seen.add(threading.get_ident()))] * 2 * count, remote=remote).wait()
    assert len(seen) == count


def test_few_remote_jobs_compute_at_once():
    running, counts, together = [], [], threading.Barrier(settings.threads(), timeout=SECONDS)

    def compute():
        running.append(None)
        counts.append(len(running))
        together.wait()
        running.pop()

    Task([compute] * 50 * together.parties, remote=True).wait()
    assert max(counts) == together.parties <= 16


def test_remote_work_leaves_the_local_threads_as_they_are():
    together, seen = threading.Barrier(64, timeout=SECONDS), set()
    Task([lambda: as_for_a_server(together.wait)] * 64, remote=True).wait()
    local = threading.Barrier(settings.threads(), timeout=SECONDS)
    Task([lambda: (local.wait(), seen.add(threading.get_ident()))] * 50 * local.parties).wait()
    assert len(seen) <= 16


@pytest.mark.parametrize("ending", [workers.dismiss, runtime.renew])
def test_threads_end_when_told_and_the_check_for_leaks_sees_those_that_do_not(ending):
    Task([int] * 8).wait()
    assert threads_left()
    ending()
    assert threads_left() == []


def test_idle_threads_end_by_themselves(monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_IDLE", 0.01)
    threads = []
    Task([lambda: threads.append(threading.current_thread())]).wait()
    threads[0].join(SECONDS)
    assert not threads[0].is_alive()


class TestBufferPool:
    def test_memory_is_lent_again_only_when_no_view_is_left(self):
        pool = BufferPool()
        pool.hold(self, 8 * MiB, 8 * MiB)
        first = pool.empty((1024, 1024), np.dtype("uint8"))
        address, view = first.ctypes.data, first[3:, ::2].T
        del first
        second = pool.empty((256, 1024), np.dtype("float32"))
        assert not np.shares_memory(second, view)
        del view
        assert pool.empty((1000, 1024), np.dtype("uint8")).ctypes.data == address

    def test_shares_are_fair_and_stay_within_host_memory(self):
        gpuslab.configure(host_memory=100)
        pool, first = BufferPool(), object()
        pool.hold(first, 1000, pool.allowance(1000, reserved=10))
        assert [pool.allowance(1000, 10), pool.allowance(1000, 10, least=60), pool.allowance(20, 10, least=60)] == [
            0,
            45,
            20,
        ]
        pool.release(first)
        assert pool.allowance(1000, 10) == 90


def test_a_buffers_lengths_may_be_numpys_integers():
    assert BufferPool().empty((np.int64(100), 1000), np.dtype("float32")).shape == (100, 1000)


def test_an_interrupt_at_any_call_inside_a_wait_leaves_the_workers_usable():
    program = """
        import faulthandler, itertools, sys, threading
        from gpuslab.io.workers import Task

        faulthandler.dump_traceback_later(60, exit=True)
        for place in range(24):
            events, may_end = itertools.count(), threading.Event()
            task = Task([may_end.wait])

            def interrupt(frame, event, argument):
                if next(events) == place:
                    raise KeyboardInterrupt
                if event == "c_call" and argument.__name__ == "acquire":  # the wait begins
                    may_end.set()

            try:
                sys.setprofile(interrupt)
                task.wait()
                sys.setprofile(None)
            except KeyboardInterrupt:
                may_end.set()
            task.wait()
            Task([int]).wait()
        print("usable")
    """
    assert run_python(program).strip() == "usable"
