"""Putting SIGTERM off until a run is saved, and no longer than a scheduler waits."""

from __future__ import annotations

import _thread
import atexit
import ctypes
import os
import signal
import threading
import time
import traceback
import weakref
from typing import Any, Protocol

_STATUS = 128 + signal.SIGTERM
_SAME_REQUEST_SECONDS = 1  # a scheduler signals the whole group, and a wrapper passes the same signal on
_WAIT_FOR_A_STEP = 1  # seconds, after which the last step's state is saved
_WAIT_INSIDE_A_STEP, _LONGEST_WAIT = 7, 20  # where that state is gone; twice a step's time is added to the first
_WAIT_FOR_THE_EXIT = 10  # a bare `except:` may swallow it
_REMINDER = signal.SIGURG  # ignored by default, and unlike SIGALRM hardly ever in use


class Owner(Protocol):
    _is_stepped: bool
    _is_busy: bool

    def _seconds_to_a_clear_state(self) -> float | None:
        """None if it has one now."""

    def _save_last_step(self) -> None: ...


class Termination:
    """Holds SIGTERM back for as long as one of its owners lives. A second request, later on, is obeyed at once.

    The next step saves, and calls `proceed`. If none comes, a reminder or the exit saves in the main thread.
    """

    def __init__(self) -> None:
        self.requested_at: float | None = None
        self._owners: weakref.WeakSet[Owner] = weakref.WeakSet()
        self._asked: list[Owner] = []  # kept alive until they have saved
        self._is_saving = False
        self._exiting_since: float | None = None
        self._earlier: Any = None
        self._process = 0

    def hold_for(self, owner: Owner) -> None:
        self._owners.add(owner)
        if self._process != os.getpid():  # a forked worker has no steps to wait for, unless it has its own
            self._owners, self._process = weakref.WeakSet([owner]), os.getpid()
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) != self._handle:
            self._earlier = signal.signal(signal.SIGTERM, self._handle)
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)  # the last, so that it runs while the device and the workers are there

    def proceed(self, saved: Owner) -> None:
        """If SIGTERM waits for this owner, do what it would have done, but let `finally` blocks run."""
        if self.requested_at is not None and self._process == os.getpid() and saved in self._waited_for():
            # SystemExit ends only its own thread.
            self._finish(may_be_swallowed=threading.current_thread() is not threading.main_thread())

    def _waited_for(self) -> list[Owner]:
        return [owner for owner in self._owners if owner._is_stepped] or list(self._owners)

    def _handle(self, number: int, frame: Any) -> None:
        waited = 0 if self.requested_at is None else time.monotonic() - self.requested_at
        if not self._owners or self._process != os.getpid() or waited >= _SAME_REQUEST_SECONDS:
            self._obey(frame)
        elif self.requested_at is None:
            self.requested_at, self._asked = time.monotonic(), list(self._owners)
            signal.signal(_REMINDER, self._look)
            # The interrupted code may hold one of threading's locks.
            _thread.start_new_thread(self._remind, (threading.get_ident(), self.requested_at))

    def _obey(self, frame: Any) -> None:
        if callable(self._earlier):
            self._earlier(signal.SIGTERM, frame)
        elif self._earlier != signal.SIG_IGN:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
            os._exit(_STATUS)  # a container's first process isn't ended by that

    def _remind(self, main_thread: int, request: float) -> None:
        time.sleep(0 if "OMPI_COMM_WORLD_RANK" in os.environ else _WAIT_FOR_A_STEP)  # Open MPI kills after a second
        while self.requested_at == request or self._exiting_since is not None:
            signal.pthread_kill(main_thread, _REMINDER)  # which also ends a sleep or a wait
            time.sleep(0.1)

    def _look(self, number: int, frame: Any) -> None:
        if self._is_saving or any(owner._is_busy for owner in self._owners):
            return
        if self._exiting_since is not None and time.monotonic() - self._exiting_since > _WAIT_FOR_THE_EXIT:
            self._obey(frame)
        if self.requested_at is None:
            return
        needed = [s for owner in self._waited_for() if (s := owner._seconds_to_a_clear_state()) is not None]
        if needed and time.monotonic() - self.requested_at < min(_WAIT_INSIDE_A_STEP + 2 * max(needed), _LONGEST_WAIT):
            return
        self._finish(may_be_swallowed=True)

    def _at_exit(self) -> None:
        if self._process != os.getpid():
            return
        if self.requested_at is not None:
            try:
                self._finish(may_be_swallowed=True)
            except SystemExit as request:
                _set_exit_status(request.code if isinstance(request.code, int) else int(request.code is not None))
        self._exiting_since = None
        self._owners.clear()  # no later request waits

    def _finish(self, may_be_swallowed: bool = False) -> None:
        self._is_saving = True
        try:
            for owner in self._waited_for():
                try:
                    owner._save_last_step()
                except Exception:  # the interrupted code can't handle it, and the others must save
                    traceback.print_exc()
        finally:
            self.requested_at, self._asked, self._is_saving = None, [], False
        if callable(self._earlier):
            self._earlier(signal.SIGTERM, None)
        elif self._earlier != signal.SIG_IGN:
            if may_be_swallowed:
                self._exiting_since = time.monotonic()
                _set_exit_status(_STATUS)
            raise SystemExit(_STATUS)


def _set_exit_status(status: int) -> None:
    """Python's exit handlers can't. This one is C's, and runs once Python has closed its files."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(status), None)


termination = Termination()
