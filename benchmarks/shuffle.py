"""Shuffled throughput against the storage's limit and against other loaders. Runs in the peers' environment."""

import contextlib
import mmap
import os
import shutil
import statistics
import subprocess
import sys
import time
import warnings

import numpy as np

import gpuslab
from benchmarks import loaders, stores
from benchmarks.measure import ratio, report
from gpuslab.tools.throughput import evict

FILE_BYTES = 1_200_000_000
SECONDS_A_TRIAL = 0.7  # after which a peer is judged on the batches so far; the best then runs a whole epoch
SECONDS_A_RUN = 3
ROUNDS = 3
PEERS = ["DataLoader", "Grain", "tensorstore", "annbatch", "sorted index", "big chunk"]


def entropy(labels):
    shares = np.bincount(labels.astype(int)) / len(labels)
    return -(shares[shares > 0] * np.log(shares[shares > 0])).sum()


def timed(loader, store, seconds):
    """MB/s from opening the file on, and each batch's labels."""
    started, labels = time.perf_counter(), []
    with contextlib.closing(loader(store)) as batches:
        for batch in batches:
            labels.append(np.array(batch[:, 0]))
            if (elapsed := time.perf_counter() - started) > seconds:
                break
    return sum(map(len, labels)) * store.shape[1] * 4 / elapsed / 1e6, labels


def run(loader, store, seconds):
    """MB/s, and the batches' mean label entropy as a share of a true shuffle's."""
    speed, labels = timed(loader, store, seconds)
    classes = np.arange(store.shape[0]) * 10 // store.shape[0]
    true = [classes[rows] for rows in loaders.index_batches(len(classes))]
    quality = np.mean([entropy(each) for each in labels]) / np.mean([entropy(each) for each in true])
    return speed, quality


def limit(store, buffers):
    started = time.perf_counter()
    stores.sequential_read(store, buffers)
    return store.shape[0] * store.shape[1] * 4 / (time.perf_counter() - started) / 1e6


def measure_cell(store, cache, buffers):
    def prepared():
        if cache == "cold":
            evict(store.path)
        return store

    stores.sequential_read(store, buffers)
    results, best_setting = {}, {}
    for name, settings in loaders.peers_for(store).items():
        trials = [run(loader, prepared(), SECONDS_A_TRIAL) for loader in settings]
        results[name], best_setting[name] = max(zip(trials, settings), key=lambda pair: pair[0])
    fastest = max(speed for speed, _ in results.values())
    finalists = {name: best_setting[name] for name, (speed, _) in results.items() if speed > 0.7 * fastest}
    finalists["gpuslab"] = finalists["itself"] = loaders.with_gpuslab

    limits, runs = [], {name: [] for name in finalists}
    for _ in range(ROUNDS):
        limits.append(limit(prepared(), buffers))
        for name, loader in finalists.items():
            runs[name].append(run(loader, prepared(), SECONDS_A_RUN))
    return statistics.median(limits), {**results, **{name: np.median(each, axis=0) for name, each in runs.items()}}


def against_limit_and_peers(folder):
    warnings.simplefilter("ignore")
    buffers = [np.ones(2**27, np.uint8) for _ in range(loaders.CORES)]
    rows, leads = [], []
    for columns in (784, 187_500):
        data = stores.sorted_patches(columns, FILE_BYTES)
        for format in stores.FORMATS:
            store = stores.write(folder, format, data)
            for cache in ("cold", "warm"):
                top, results = measure_cell(store, cache, buffers)
                ours = results["gpuslab"][0]
                leads.append(ours / max(results[name][0] for name in PEERS if name in results))
                cells = ["{:.0f} ({:.0%})".format(*results[n]) if n in results else "" for n in ["gpuslab", *PEERS]]
                ratios = f"{ours / top:.0%}", f"{leads[-1]:.2f}", f"{ours / results['itself'][0]:.2f}"
                rows.append((f"{format}, {columns}", cache, f"{top:.0f}", *cells, *ratios))
                print(*rows[-1], sep=" | ", flush=True)
            shutil.rmtree(store.path) if store.path.is_dir() else store.path.unlink()
    headers = [
        "file, columns",
        "cache",
        "limit",
        "gpuslab",
        *PEERS,
        "of the limit",
        "over the best peer",
        "over itself",
    ]
    report("MB/s, with the shuffle's quality in brackets", headers, rows)
    print(f"\nGeometric mean over the best peer: {statistics.geometric_mean(leads):.2f} (target: 2.5)")


@contextlib.contextmanager
def busy_cores(count):
    spinning = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in spinning:
            process.kill()
            process.wait()


def repeated_npy(path, data, nbytes):
    n_rows = nbytes // data[0].nbytes
    with gpuslab.create(path, data.shape[1], data.dtype) as file:
        for start in range(0, n_rows, len(data)):
            file.append(data[: n_rows - start])
    return stores.Store("npy", path, (n_rows, data.shape[1]), 1)


def small_rows_against_loops(folder):
    """Files that are smaller than the window, larger than it, and larger than the RAM."""
    data, ram, rows = stores.sorted_patches(784, 630_000_000), os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, []
    contenders = [loaders.with_gpuslab, loaders.with_gpuslab, loaders.by_sorted_index, loaders.by_big_chunks]
    for nbytes in (30_000_000, data.nbytes, ram * 11 // 10):
        store = repeated_npy(folder / "x.npy", data, nbytes)
        prepare = (lambda: evict(folder / "x.npy")) if nbytes > ram else (lambda: None)
        for n_busy in (0, 1):
            speeds = np.zeros((len(contenders), 3 if nbytes > ram else 15))
            with busy_cores(n_busy):
                for turn, k in np.ndindex(*speeds.T.shape):
                    prepare()
                    speeds[k, turn] = timed(contenders[k], store, SECONDS_A_RUN)[0]
            best = max(speeds[2:], key=np.median)
            cells = [f"{np.median(each):.0f}" for each in speeds[1:]]
            rows.append((f"{nbytes / 1e6:,.0f} MB", n_busy, *cells, ratio(speeds[1], best), ratio(*speeds[:2])))
        store.path.unlink()
    headers = ["file", "busy cores", "gpuslab", "sorted index", "big chunk", "over the better (target: 1.5)", "itself"]
    report("Shuffled npy with rows of 784 float32, in MB/s", headers, rows)
