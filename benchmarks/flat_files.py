"""What each special way of reading a flat file gains, on the job that it is there for."""

import contextlib
import itertools
import os
from unittest import mock

import numpy as np

import gpuslab
from benchmarks.measure import interleaved, once, ratio, report
from gpuslab.columns.windows import column
from gpuslab.sources.formats import flat
from gpuslab.sources.storage import batched_reads
from gpuslab.sources.storage.files import OpenFile

RANDOM = np.random.RandomState(0)


def saved(path, shape):
    np.save(path, RANDOM.randint(0, 256, shape, np.uint8))
    os.sync()
    return path


def chosen_rows(path, n_batches, spread):
    array = gpuslab.open(path)
    starts = RANDOM.randint(0, len(array) - spread + 1, n_batches)
    batches = [start + RANDOM.randint(0, spread, 256) for start in starts]
    return lambda: [len(array[rows]) for rows in batches]


def epoch(make_data, batch_size, **options):
    seeds = itertools.count()

    def run():
        with gpuslab.batches(make_data(), batch_size=batch_size, seed=next(seeds), **options) as batches:
            return sum(1 for _ in batches)

    return run


def gain(job, turned_off, rounds):
    def run(context):
        with context:
            job()

    runs = {"with": once(lambda: run(contextlib.nullcontext())), "without": once(lambda: run(turned_off))}
    seconds = interleaved(runs, rounds)
    return ratio(seconds["without"], seconds["with"])


def ways_of_reading(folder):
    small, wide = saved(folder / "small.npy", (4_000_000, 64)), saved(folder / "wide.npy", (200_000, 3136))
    volume = saved(folder / "volume.npy", (640, 640, 2560))
    crops = epoch(lambda: gpuslab.windows(volume, (64, 64, 256), axis=(0, 1, 2)), 8, epoch_size=800)
    cases = [
        ("many reads in one call", "rows of 64 bytes at random", chosen_rows(small, 200, 4_000_000)),
        ("one read of a span", "rows of 64 bytes that lie close", chosen_rows(small, 200, 2048)),
        ("reads straight into the batches", "a shuffled epoch of 3 KiB rows", epoch(lambda: wide, 128)),
        ("a map under a lease", "crops of a volume", crops),
    ]
    switches = [
        mock.patch.object(batched_reads, "_CALLS", None),
        mock.patch.object(flat, "_PAGE", 0),
        mock.patch.object(OpenFile, "prepare_scatter", return_value=False),
        mock.patch.object(column, "may_be_leased", return_value=False),
    ]
    rows = [(way, name, gain(job, switch, 9)) for (way, name, job), switch in zip(cases, switches)]
    report("Ways of reading a flat file", ["way", "job", "time without it, over that with it"], rows)
