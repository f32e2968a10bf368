"""Putting SIGTERM off until a step has ended."""

from __future__ import annotations

import os
import signal
import threading
import time
import weakref
from typing import Any

_SAME_REQUEST_SECONDS = 1  # a scheduler signals the whole group, and a wrapper passes the same signal on


class Termination:
    """Holds SIGTERM back for as long as one of its `owners` lives. A second request, later on, is obeyed at once."""

    def __init__(self) -> None:
        self.requested_at: float | None = None
        self.owners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._earlier: Any = None
        self._process = 0

    def hold_for(self, owner: object) -> None:
        self.owners.add(owner)
        self._process = os.getpid()  # a forked worker has no steps to wait for
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) != self._handle:
            self._earlier = signal.signal(signal.SIGTERM, self._handle)

    def _handle(self, number: int, frame: Any) -> None:
        waited = 0 if self.requested_at is None else time.monotonic() - self.requested_at
        if self.owners and self._process == os.getpid() and waited < _SAME_REQUEST_SECONDS:
            self.requested_at = self.requested_at or time.monotonic()
        elif callable(self._earlier):
            self._earlier(number, frame)
        elif self._earlier != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def proceed(self) -> None:
        """Do what the signal would have done, but let `finally` blocks run."""
        self.requested_at = None
        if callable(self._earlier):
            self._earlier(signal.SIGTERM, None)
        elif self._earlier != signal.SIG_IGN:
            raise SystemExit(128 + signal.SIGTERM)


termination = Termination()
