"""Putting SIGTERM off until a run is saved, and no longer than a scheduler waits."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import signal
import threading
import time
import traceback
import weakref
from types import FrameType
from typing import Callable, Protocol

_STATUS = 128 + signal.SIGTERM
_SAME_REQUEST_SECONDS = 1  # a scheduler signals the whole group, and a wrapper passes the same signal on
_WAIT_FOR_A_STEP = 1  # seconds, after which the last step's state is saved
_LONGEST_WAIT = 20  # where that state is gone; Slurm and Kubernetes kill after 30
_WAIT_FOR_THE_EXIT = 10  # a bare `except:` may swallow it
_REMINDER = signal.SIGURG  # ignored by default, and unlike SIGALRM hardly ever in use


class Run(Protocol):
    """What `Termination` needs of a `Checkpoint`."""

    _is_stepped: bool
    _is_busy: bool

    def _save_before_exit(self, is_last_chance: bool) -> bool:
        """Save the last step if the run is still as it was then. Gives whether nothing is left to wait for."""


class Termination:
    """Holds SIGTERM back for as long as a run lives. A second request, later on, is obeyed at once.

    The next step saves, and calls `proceed`. If none comes, a reminder or the exit saves in the main thread.
    """

    def __init__(self) -> None:
        self._requested_at: float | None = None
        self._exiting_since: float | None = None
        self._runs: weakref.WeakSet[Run] = weakref.WeakSet()
        self._asked: list[Run] = []  # kept alive until they have saved
        self._saved: list[Run] = []  # since the request
        self._is_saving = False
        self._earlier: Callable[[int, FrameType | None], object] | int | None = None  # handler of SIGTERM
        self._process = 0

    def hold_for(self, run: Run) -> None:
        if self._process != os.getpid():  # a forked worker has no steps to wait for, unless it has its own
            self._runs, self._process = weakref.WeakSet(), os.getpid()
        self._runs.add(run)
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) != self._handle:
            self._earlier = signal.signal(signal.SIGTERM, self._handle)
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)  # the last, so that it runs while the device and the workers are there

    def waits_for(self, run: Run) -> bool:
        return self._requested_at is not None and self._process == os.getpid() and run not in self._saved

    def proceed(self, saved: Run) -> None:
        """Take note of a save. If SIGTERM waited only for that, do what it would have done."""
        if not self.waits_for(saved):
            return
        self._saved.append(saved)
        if threading.current_thread() is threading.main_thread():
            self._end_if_saved(is_last_chance=False)
        elif not self._waited_for():
            _remind_main_thread()  # since SystemExit ends only its own thread
            self._exit_unless_handled()

    def _waited_for(self) -> list[Run]:
        """The runs that have yet to save. Beside a stepped one, one that never is, as for a best model, is left out."""
        if stepped := [run for run in self._runs if run._is_stepped]:
            return [run for run in stepped if run not in self._saved]
        return [] if self._saved else list(self._runs)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        waited = 0 if self._requested_at is None else time.monotonic() - self._requested_at
        if not self._runs or self._process != os.getpid() or waited >= _SAME_REQUEST_SECONDS:
            self._obey(frame)
        elif self._requested_at is None:
            self._requested_at, self._asked = time.monotonic(), list(self._runs)
            signal.signal(_REMINDER, self._on_reminder)
            # The interrupted code may hold one of threading's locks.
            _thread.start_new_thread(self._remind, (self._requested_at,))

    def _obey(self, frame: FrameType | None) -> None:
        if callable(self._earlier):
            self._earlier(signal.SIGTERM, frame)
        elif self._earlier != signal.SIG_IGN:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
            os._exit(_STATUS)  # a container's first process isn't ended by that

    def _remind(self, request: float) -> None:
        time.sleep(0 if "OMPI_COMM_WORLD_RANK" in os.environ else _WAIT_FOR_A_STEP)  # Open MPI kills after a second
        while self._requested_at == request or self._exiting_since is not None:
            _remind_main_thread()
            time.sleep(0.1)

    def _on_reminder(self, number: int, frame: FrameType | None) -> None:
        if self._is_saving or any(run._is_busy for run in self._runs):
            return
        if self._exiting_since is not None and time.monotonic() - self._exiting_since > _WAIT_FOR_THE_EXIT:
            self._obey(frame)
        if self._requested_at is None:
            return
        try:
            self._end_if_saved(is_last_chance=time.monotonic() - self._requested_at >= _LONGEST_WAIT)
        except SystemExit:
            self._exiting_since = time.monotonic()
            raise

    def _at_exit(self) -> None:
        if self._process != os.getpid():
            return
        if self._requested_at is not None:
            with contextlib.suppress(SystemExit):  # the program has ended by itself, and keeps its status
                self._end_if_saved(is_last_chance=True)
        self._exiting_since = None
        self._runs.clear()  # no later request waits

    def _end_if_saved(self, is_last_chance: bool) -> None:
        self._is_saving = True
        try:
            settled = [_settle(run, is_last_chance) for run in self._waited_for()]
            if not (all(settled) or is_last_chance):
                return
            self._requested_at, self._asked, self._saved = None, [], []
        finally:
            self._is_saving = False
        if callable(self._earlier):
            self._earlier(signal.SIGTERM, None)
        self._exit_unless_handled()

    def _exit_unless_handled(self) -> None:
        """SystemExit stands for the signal's default, so that `finally` blocks run."""
        if not callable(self._earlier) and self._earlier != signal.SIG_IGN:
            raise SystemExit(_STATUS)


def _settle(run: Run, is_last_chance: bool) -> bool:
    try:
        return run._save_before_exit(is_last_chance)
    except Exception:  # the interrupted code can't handle it, and the other runs must save
        traceback.print_exc()
        return True


def _remind_main_thread() -> None:
    """A signal also ends a sleep or a wait there."""
    signal.pthread_kill(threading.main_thread().ident or 0, _REMINDER)


termination = Termination()
