"""Where a run's time goes."""

from __future__ import annotations

import threading
import time

import numpy as np

from gpuslab.common.counters import Counters
from gpuslab.runtime import owned

_BINS = 256
_RECORDED = ("reading", "waiting", "uploading")


class Recording:
    """Bins grow wider as a run goes on, so a long one takes no more memory.

    Attributes:
        seconds: The totals of reading (over all threads), waiting, uploading and computing, which is all the rest.
    """

    def __init__(self) -> None:
        self._bins = np.zeros((len(_RECORDED), _BINS))
        self._width, self._lock = 1e-4, threading.Lock()
        self._started, self._ended = time.perf_counter(), 0.0

    def _start(self) -> None:
        self._started = time.perf_counter()
        owned(Counters).recorders.append(self._record)

    def _stop(self) -> None:
        owned(Counters).recorders.remove(self._record)
        self._ended = time.perf_counter()

    def _record(self, activity: str, started: float, ended: float) -> None:
        start, end = max(0, started - self._started), max(0, ended - self._started)
        with self._lock:
            self._cover(end)
            row = self._bins[_RECORDED.index(activity)]
            for number in range(int(start / self._width), int(end / self._width) + 1):
                row[number] += min(end, (number + 1) * self._width) - max(start, number * self._width)

    def _cover(self, seconds: float) -> None:
        while seconds >= self._width * _BINS:
            merged = self._bins.reshape(len(_RECORDED), -1, 2).sum(2)
            self._bins, self._width = np.hstack([merged, np.zeros_like(merged)]), 2 * self._width

    def _binned(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The bins' edges, and each activity's seconds in them."""
        elapsed = (self._ended or time.perf_counter()) - self._started
        with self._lock:
            self._cover(elapsed)
            edges = np.append(np.arange(0, elapsed, self._width), elapsed)
            spent = dict(zip(_RECORDED, self._bins[:, : len(edges) - 1].copy()))
        return edges, {**spent, "computing": (np.diff(edges) - spent["waiting"] - spent["uploading"]).clip(0)}

    @property
    def seconds(self) -> dict[str, float]:
        return {activity: float(bins.sum()) for activity, bins in self._binned()[1].items()}

    @property
    def verdict(self) -> str:
        seconds = self.seconds
        total = sum(seconds.values()) - seconds["reading"]
        waiting, uploading, computing = (seconds[name] / total for name in ("waiting", "uploading", "computing"))
        if waiting >= max(uploading, computing):
            return f"Reading limits this run: it waits for data {waiting:.0%} of the time. See gpuslab bench."
        if uploading >= computing:
            return f"Uploading limits this run, with {uploading:.0%} of the time. Store a narrower dtype."
        return f"Computing limits this run, with {computing:.0%} of the time; the data takes {1 - computing:.0%}."
