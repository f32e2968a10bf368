"""A loop's progress bar."""

from __future__ import annotations

import functools
import time

from gpuslab.common import counters


@functools.lru_cache(maxsize=None)
def _bar_class() -> type:
    from tqdm.auto import tqdm  # takes half as long as importing NumPy

    return type("Bar", (tqdm,), {"monitor_interval": 0})  # or tqdm starts a thread that outlives the bar


class Progress:
    def __init__(self, title: str, unit: str, done: int, total: int | None, only_if_watched: bool) -> None:
        disable = None if only_if_watched else False  # None: shown on a terminal and in Jupyter
        self._bar = _bar_class()(desc=title, initial=done, total=total, unit=f" {unit}", disable=disable)
        self._started = time.perf_counter()
        self._waited_before = counters.totals().seconds_waiting

    def advance(self, count: int) -> None:
        if not self._bar.disable:
            share = (counters.totals().seconds_waiting - self._waited_before) / (time.perf_counter() - self._started)
            self._bar.set_postfix_str(f"{share:.0%} waiting for data", refresh=False)
            self._bar.update(count)

    def close(self) -> None:
        self._bar.close()
