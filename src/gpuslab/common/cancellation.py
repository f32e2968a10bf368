"""A job's waits. They end once nobody wants the job any more, and its pool hears of those for a server."""

from __future__ import annotations

import contextlib
import threading
import time
from concurrent.futures import CancelledError
from typing import Callable, ContextManager, Iterator

_SECONDS_BETWEEN_LOOKS = 0.1


class _Job(threading.local):
    is_cancelled: Callable[[], bool] = bool  # a worker thread puts its task's own here; Ctrl-C stops any other
    awaiting_server: Callable[[], ContextManager[None]] = contextlib.nullcontext  # and its pool's own here


job = _Job()


def check() -> None:
    """Raise `CancelledError` if nobody wants this thread's job any more."""
    if job.is_cancelled():
        raise CancelledError


def sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while not job.is_cancelled():
        if (left := end - time.monotonic()) <= 0:
            return
        time.sleep(min(left, _SECONDS_BETWEEN_LOOKS))
    raise CancelledError


@contextlib.contextmanager
def holding(lock: threading.Lock) -> Iterator[None]:
    while not lock.acquire(timeout=_SECONDS_BETWEEN_LOOKS):
        check()
    try:
        yield
    finally:
        lock.release()
