"""What this process has read, uploaded and waited for."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from typing import Callable

from gpuslab.pickles import stable_name
from gpuslab.runtime import owned

PEAK_FILE = "_GPUSLAB_PEAK_FILE"  # `gpuslab run` learns from it how large a failed job's slabs were


@stable_name
@dataclasses.dataclass
class Stats:
    """Totals since the process started.

    Attributes:
        bytes_read: Bytes taken from sources, after decoding. A chunk counts whole each time it is decoded.
        bytes_uploaded: Bytes of rows copied to the device.
        slab_bytes_peak: The most device memory that all slabs held at one time.
        device_allocations: Allocations made for slabs. A batch's own array is not one.
        seconds_waiting: Time that callers stood still for a read.
        bytes_downloaded: Bytes of a table's rows that an update by rows copied back from the device.
    """

    bytes_read: int = 0
    bytes_uploaded: int = 0
    slab_bytes_peak: int = 0
    device_allocations: int = 0
    seconds_waiting: float = 0.0
    bytes_downloaded: int = 0


class Counters:
    """The running totals, and the functions that are told of each span of time."""

    def __init__(self) -> None:
        self.totals = Stats()
        self.recorders: list[Callable[[str, float, float], None]] = []
        self.lock = threading.Lock()

    def after_fork(self) -> None:
        self.lock = threading.Lock()


def totals() -> Stats:
    return owned(Counters).totals


def count_read(nbytes: int) -> None:
    with owned(Counters).lock:  # the one total that worker threads add to
        totals().bytes_read += nbytes


def spent(activity: str, started: float) -> None:
    """Record a span of "reading", "waiting" or "uploading" that ends now. `started` is its `perf_counter`."""
    now = time.perf_counter()
    if activity == "waiting":
        totals().seconds_waiting += now - started
    for record in owned(Counters).recorders:
        record(activity, started, now)


def count_slabs(nbytes: int) -> None:
    if nbytes > totals().slab_bytes_peak:
        totals().slab_bytes_peak = nbytes
        if path := os.environ.get(PEAK_FILE):
            with contextlib.suppress(OSError), open(path, "a") as file:
                print(nbytes, file=file)


def stats() -> Stats:
    """A snapshot of the process's totals. Subtract two snapshots' figures to measure the work between them.

    >>> before = gpuslab.stats()
    >>> rows = gpuslab.open(np.zeros((10, 4), "float32"))[[1, 5]]
    >>> gpuslab.stats().bytes_read - before.bytes_read
    32
    """
    return dataclasses.replace(totals())
