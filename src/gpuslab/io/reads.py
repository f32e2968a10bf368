"""Reading rows that are needed now."""

from __future__ import annotations

import itertools
import time
from typing import Iterator

import numpy as np

from gpuslab.columns.column import Column, Job
from gpuslab.columns.kinds import column_of
from gpuslab.common import counters
from gpuslab.common.rows import Rows
from gpuslab.io.read_plan import is_remote
from gpuslab.io.workers import Task
from gpuslab.sources.view import View


def read_rows(view: View, rows: Rows) -> np.ndarray:
    return read_samples(column_of(view), rows)


def read_samples(column: Column, rows: Rows, out: np.ndarray | None = None) -> np.ndarray:
    if out is None:
        out = np.empty(column.buffer_shape(len(rows), rows), column.dtype)
    run_jobs(iter(column.read_jobs(rows, out, keep_chunks=True)), is_remote([column]))
    return out


def run_jobs(jobs: Iterator[Job], remote: bool) -> None:
    """Run a single job on this thread, and more on the worker threads, ahead of their other work."""
    first = list(itertools.islice(jobs, 2))
    if len(first) == 1:
        started = time.perf_counter()
        first[0]()
        counters.spent("reading", started)
        counters.spent("waiting", started)
    elif first:
        task = Task(itertools.chain(first, jobs), urgent=True, remote=remote)
        try:
            task.wait()
        finally:
            task.cancel()
