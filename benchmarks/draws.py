"""Weighted epochs against plain ones, and what a batch costs across the ends of short epochs."""

import itertools

import h5py
import numpy as np
import zarr

import gpuslab
from benchmarks.measure import interleaved, ratio, report
from benchmarks.stores import CHUNK_BYTES
from examples import photographs

N_ROWS, SIDE, BATCH = 160_000, 28, 128
RARE_ROWS = N_ROWS // 100  # the last of a file that is sorted by class
ROUNDS = 3
SHORT_EPOCH, N_STEPS = 8 * BATCH, 200


def write_files(folder):
    data = np.fromiter((row for row, _ in photographs.crops(N_ROWS, SIDE, True)), ("f4", SIDE**2), N_ROWS)
    chunks = (CHUNK_BYTES // data[0].nbytes, SIDE**2)
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=data, chunks=chunks, compression="gzip", compression_opts=1)
    zarr.save_array(str(folder / "x.zarr"), data, chunks=chunks)
    np.save(folder / "x.npy", data)
    return {"gzip HDF5": folder / "x.h5", "lz4 Zarr": folder / "x.zarr", "npy": folder / "x.npy"}


def decodes_and_mix(path, weights):
    """Bytes read in an epoch over the array's size, and the spread of the rare class's share of a batch."""
    is_rare, before = np.arange(N_ROWS) >= N_ROWS - RARE_ROWS, gpuslab.stats().bytes_read
    with gpuslab.batches(path, is_rare, batch_size=BATCH, weights=weights) as batches:
        shares = [rare.mean() for _ in range(2) for _, rare in batches]
    wanted = np.average(is_rare, weights=weights)
    spread = np.sqrt(np.mean((np.array(shares) - wanted) ** 2) / (wanted * (1 - wanted) / BATCH))
    return (gpuslab.stats().bytes_read - before) / (2 * N_ROWS * 4 * SIDE**2), spread


def epoch_of(path, weights):
    def run():
        with gpuslab.batches(path, batch_size=BATCH, weights=weights, seed=next(seeds)) as batches:
            yield from batches

    seeds = itertools.count()
    return run


def weighted_against_plain(paths):
    weightings = {
        "plain": None,
        "log-normal weights": np.random.default_rng(0).lognormal(size=N_ROWS),
        "1% of rows weighted 100-fold": np.where(np.arange(N_ROWS) >= N_ROWS - RARE_ROWS, 100, 1),
    }
    rows = []
    for format, path in paths.items():
        seconds = interleaved({name: epoch_of(path, weights) for name, weights in weightings.items()}, ROUNDS)
        for name, weights in weightings.items():
            decodes, spread = decodes_and_mix(path, weights)
            rows.append((format, name, ratio(seconds["plain"], seconds[name]), f"{decodes:.2f}", f"{spread:.2f}"))
    headers = ["file", "epoch", "speed over plain", "bytes read over size", "a batch's mix: error over chance"]
    report("A weighted epoch against a plain shuffled one (target on compressed files: 0.7 or more)", headers, rows)


def batch_costs(path):
    def over_few_rows():
        return gpuslab.batches(gpuslab.open(path)[:SHORT_EPOCH], batch_size=BATCH)

    looped, stepped, in_rounds = over_few_rows(), over_few_rows(), over_few_rows()
    drawn, whole, single = (gpuslab.batches(path, batch_size=BATCH, epoch_size=n) for n in (SHORT_EPOCH, None, None))
    runs = {
        "1,024 rows: plain loops": lambda: (b for _ in range(N_STEPS // len(looped)) for b in looped),
        "1,024 rows: steps(200)": lambda: stepped.steps(N_STEPS),
        "1,024 rows: steps(5), 40 times": lambda: (b for _ in range(N_STEPS // 5) for b in in_rounds.steps(5)),
        "epoch_size=1024: steps(40)": lambda: drawn.steps(N_STEPS // 5),
        "whole file: steps(200)": lambda: whole.steps(N_STEPS),
        "whole file: next(iter(b))": lambda: (next(iter(single)) for _ in range(N_STEPS)),
    }
    seconds = interleaved(runs, ROUNDS)
    seconds["epoch_size=1024: steps(40)"] *= 5
    return {name: f"{each.mean() / N_STEPS * 1e3:.2f}" for name, each in seconds.items()}


def against_plain_epochs(folder):
    paths = write_files(folder)
    weighted_against_plain(paths)
    costs = [batch_costs(path) for path in paths.values()]
    rows = [(name, *(each[name] for each in costs)) for name in costs[0]]
    report("Milliseconds for a batch; 1,024 rows are 8 batches", ["loop", *paths], rows)
