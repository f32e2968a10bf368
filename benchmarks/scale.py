"""What grows with the file, and must not: the time to the first shuffled batch, and the process's memory."""

import concurrent.futures
import multiprocessing
import shutil
import sys
import time

import numpy as np

import gpuslab
from benchmarks.measure import report
from examples import photographs
from gpuslab.tools.throughput import evict

MiB = 2**20
SIZES = (2_800_000_000, 28_000_000_000)


def write_repeating(path, columns, nbytes):
    patches = np.array([row for row, _ in photographs.crops(10_000, 28, grey=True)]).ravel()
    n_rows = nbytes // (4 * columns)
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (n_rows, columns)})
        for _ in range(-(-nbytes // patches.nbytes)):
            file.write(patches.data)


def relabel(path, columns, nbytes):
    """The same bytes as rows of another length."""
    header = {"descr": "<f4", "fortran_order": False, "shape": (nbytes // (4 * columns), columns)}
    with open(path, "r+b") as file:
        np.lib.format.write_array_header_1_0(file, header)


def memory_line(name):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(name)) * 1024


def measure(path):
    """The median seconds to a first batch, cold; then a cold epoch's MB/s; and the memory that all this added."""
    before, waits = memory_line("VmRSS"), []
    for seed in range(9):
        evict(path)
        started = time.perf_counter()
        with gpuslab.batches(path, batch_size=128, seed=seed, progress=False) as batches:
            loop = iter(batches)
            next(loop)
            waits.append(time.perf_counter() - started)
    evict(path)
    started = time.perf_counter()
    nbytes = sum(batch.nbytes for (batch,) in gpuslab.batches(path, batch_size=128, progress=False))
    return np.median(waits), nbytes / (time.perf_counter() - started) / 1e6, memory_line("VmHWM") - before


def first_batch_and_memory(folder):
    if shutil.disk_usage(folder).free < 1.05 * max(SIZES):
        sys.exit(f"The scale case needs {max(SIZES) / 1e9:.0f} GB free in {folder.parent}.")
    path, rows = folder / "patches.npy", []
    for nbytes in SIZES:
        write_repeating(path, 784, nbytes)
        for columns in (784, 187_500):
            relabel(path, columns, nbytes)
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                wait, speed, memory = pool.submit(measure, path).result()
            rows.append((columns, f"{nbytes / 1e9:.1f} GB", f"{wait * 1e3:.0f}", f"{speed:.0f}", f"{memory / MiB:.0f}"))
    report("Shuffled npy, cold", ["columns", "file", "ms to the first batch", "MB/s", "MiB added"], sorted(rows))
