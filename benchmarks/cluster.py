"""The real schedule of 10^10 rows on each of 1,024 ranks, with no data read."""

import time
import tracemalloc

import numpy as np

import gpuslab
from benchmarks.measure import report
from gpuslab.sampling.epoch_sampler import Position

N_ROWS, WORLD = 10**10 + 7, 1024


def start_up(folder):
    data, seconds, sizes, firsts = np.broadcast_to(np.float32(0), (N_ROWS, 784)), [], set(), []
    tracemalloc.start()
    peak = 0
    for rank in range(WORLD):
        started, held = time.perf_counter(), tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        batches = gpuslab.batches(data, batch_size=128, shard=(rank, WORLD), block_rows=83)
        firsts.append(next(batches._sampler.requests(Position(), 0, int)).rows)
        seconds.append(time.perf_counter() - started)
        peak = max(peak, tracemalloc.get_traced_memory()[1] - held)
        sizes.add((batches._sampler.n_rows(Position()), len(batches)))
    rows = np.concatenate(firsts)
    row = (f"{max(seconds) * 1e3:.0f}", f"{peak / 2**20:.1f}", sizes, f"{len(np.unique(rows)):,} of {len(rows):,}")
    report(
        "To the first window, on the worst rank", ["ms", "MiB", "(rows, batches) of the ranks", "distinct rows"], [row]
    )
