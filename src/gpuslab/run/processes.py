"""The processes of `gpuslab run`: passing signals on, and leaving no job behind."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from typing import Callable

import psutil

ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_WATCHED = {*ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}
_FROM_THE_KERNEL = 0x80  # SI_KERNEL
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # of prctl
_GRACE_SECONDS = 30  # as Slurm and Kubernetes give


def guarded(work: Callable[[int], int]) -> int:
    """Run `work(guard)` in a fork of this process, the guard. Both return its status, and both hold signals back.

    A process can't act on its own SIGKILL. So there are two, and the one that is left ends the job.
    """
    guard = os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no status is kept
    worker = os.fork()
    _prctl(_SET_CHILD_SUBREAPER, 1)  # an orphan stays a descendant
    if worker == 0:
        _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
        return work(guard) if os.getppid() == guard else 1
    while (status := _reap().get(worker)) is None:
        _pass_on(signal.sigwaitinfo(_WATCHED), worker)
    if os.WIFSIGNALED(status):
        end_descendants()
    return _as_in_a_shell(status)


def release_signals() -> None:
    """Prepares a job's signals between fork and exec. It gets SIGTERM even if both processes are killed at once."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _WATCHED)


def wait_for_job(job: int, guard: int) -> tuple[int, bool]:
    """The job's status, and whether it was told to end. After any signal, its own children have ended too."""
    signals: set[int] = set()
    while (status := _reap().get(job)) is None:
        received = signal.sigwaitinfo(_WATCHED)
        if os.getppid() != guard:
            end_descendants()
            return 128 + signal.SIGTERM, True
        signals |= {received.si_signo} - {signal.SIGCHLD}
        _pass_on(received, job)
    if signals or os.WIFSIGNALED(status):
        end_descendants()  # a shell dies without telling its command
    return _as_in_a_shell(status), bool(signals & ENDING)


def end_descendants() -> None:
    """Send all descendants SIGTERM, give them time to save, and kill those that are left."""
    deadline = time.monotonic() + _GRACE_SECONDS
    _signal_descendants(signal.SIGTERM)
    _signal_descendants(signal.SIGCONT)
    while psutil.Process().children() and time.monotonic() < deadline:
        signal.sigtimedwait({signal.SIGCHLD}, 0.1)
        _reap()
    _signal_descendants(signal.SIGKILL)


def _signal_descendants(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):  # it has ended, or is another user's
            process.send_signal(number)


def _pass_on(received: signal.struct_siginfo, child: int) -> None:
    is_from_the_keyboard = received.si_code == _FROM_THE_KERNEL and received.si_signo != signal.SIGHUP
    if received.si_signo != signal.SIGCHLD and not is_from_the_keyboard:  # that reaches the child by itself
        os.kill(child, received.si_signo)


def _reap() -> dict[int, int]:
    """The wait statuses of the children that have ended."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = child[1]
    return ended


def _as_in_a_shell(status: int) -> int:
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))
