"""Timing side by side, and printing the result."""

import itertools
import random
import time

import numpy as np
from tabulate import tabulate

from gpuslab.io import workers


def interleaved(runs, rounds, steps_a_turn=None, before=lambda: None):
    """Seconds for each run in each round. A run is a function that gives an iterator over its steps.

    The runs take turns in random order, so that the machine's drift hits all alike. A turn lasts until gpuslab's reader
    threads are at rest, or their work would be charged to the next run.
    """
    seconds = {name: np.zeros(rounds + 1) for name in runs}
    order = random.Random(0)
    for round_number in range(rounds + 1):
        under_way = {name: iter(run()) for name, run in runs.items()}
        while under_way:
            for name in order.sample(list(under_way), len(under_way)):
                before()
                started = time.perf_counter()
                steps = sum(1 for _ in itertools.islice(under_way[name], steps_a_turn))
                while workers.is_busy():
                    time.sleep(1e-5)  # with 0, this loop keeps the GIL from the threads that it waits for
                seconds[name][round_number] += time.perf_counter() - started
                if steps != steps_a_turn:
                    del under_way[name]
    return {name: times[1:] for name, times in seconds.items()}  # the first compiles kernels and fills the slab


def once(call):
    """A run of one step."""

    def run():
        yield call()

    return run


def ratio(numerators, denominators):
    """The median of the rounds' ratios, and their middle half."""
    low, median, high = np.percentile(numerators / denominators, [25, 50, 75])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def report(title, headers, rows):
    print(f"\n{title}\n\n{tabulate(rows, headers, tablefmt='github', disable_numparse=True)}", flush=True)
