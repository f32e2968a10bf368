"""Waits that end once nobody wants their thread's job any more."""

from __future__ import annotations

import contextlib
import threading
import time
from concurrent.futures import CancelledError
from typing import Callable, Iterator

_SECONDS_BETWEEN_LOOKS = 0.1


class _Job(threading.local):
    is_cancelled: Callable[[], bool] = bool  # a worker thread puts its task's own here; Ctrl-C stops any other


job = _Job()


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
        if job.is_cancelled():
            raise CancelledError
    try:
        yield
    finally:
        lock.release()
