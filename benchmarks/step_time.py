"""The time of a training step through gpuslab.load, on OpenCL or the CPU, beside the other ways of feeding it."""

import h5py
import numpy as np
import theano

import gpuslab
from benchmarks import training
from benchmarks.measure import interleaved, ratio, report
from gpuslab.tools.throughput import evict
from tests.support import read_only

N_ROWS = 128 * training.BATCH  # 51 MB
BUDGET = N_ROWS * training.ROW_BYTES // 8
# The default window would hold this small file, and read it only once.
FEED = {"batch_size": training.BATCH, "window_rows": N_ROWS // 4, "progress": False}


def through_gpuslab(source, labels, hidden=128):
    """With a budget of an eighth of the data for each contender, since they share a process."""
    data = gpuslab.load(source, memory=BUDGET - labels.nbytes)
    return training.by_index(data, gpuslab.load(labels), len(labels), hidden)


def report_steps(title, seconds):
    steps = N_ROWS // training.BATCH
    rows = [(name, f"{np.median(times) / steps * 1e3:.2f}") for name, times in seconds.items()]
    report(f"{title} (device={theano.config.device})", ["fed by", "ms a step"], rows)


def against_resident_and_loops(folder):
    path, labels = training.write_patches(folder, N_ROWS)
    data, mapped = np.load(path), np.load(path, mmap_mode="r")
    runs = {
        "resident": training.by_index(theano.shared(data), theano.shared(labels), N_ROWS),
        "resident + upload": training.resident_plus_upload(data, labels),
        "resident + upload, again": training.resident_plus_upload(data, labels),
    }
    places = {
        "ndarray": (read_only(data), read_only(labels), "ndarray"),
        "npy": (path, read_only(labels), "npy"),
        "writable ndarray": (data, labels, "ndarray"),
    }
    for place, (source, its_labels, _) in places.items():
        runs[f"load, {place}"] = through_gpuslab(source, its_labels)
        runs[f"Feed, {place}"] = training.by_feed(gpuslab.Feed(gpuslab.load(source, memory=BUDGET), its_labels, **FEED))
    for place, source in (("ndarray", data), ("npy", mapped)):
        runs[f"set_value, {place}"] = training.set_value_per_chunk(source, labels, N_ROWS // 8)
        runs[f"inputs, {place}"] = training.batches_as_inputs(source, labels)
    seconds = interleaved(runs, rounds=7, steps_a_turn=8)

    report_steps("784-128-10 perceptron, data 8 times the budget, warm", seconds)
    pairs = [("resident + upload, again", "resident + upload", "the noise")]
    for place, (*_, theirs) in places.items():
        targets = ("none", "none") if "writable" in place else ("1.05 at most", "1 at most")
        pairs += [(f"{ours}, {place}", "resident + upload", targets[0]) for ours in ("load", "Feed")]
        pairs += [(f"load, {place}", f"{loop}, {theirs}", targets[1]) for loop in ("set_value", "inputs")]
    rows = [(a, b, ratio(seconds[a], seconds[b]), target) for a, b, target in pairs]
    report("Ratios of step time", ["this", "over this", "ratio", "target"], rows)


def on_cold_gzip(folder):
    patches, labels = training.write_patches(folder, N_ROWS)
    data, path = np.load(patches), folder / "patches.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=data, chunks=(training.BATCH, training.COLUMNS), compression="gzip")
    dataset = h5py.File(path, "r", rdcc_nbytes=2**20)["x"]
    hidden = 128 if theano.config.device == "cpu" else 0  # whichever computes about as long as h5py reads
    runs = {
        "compute alone": training.by_index(theano.shared(data), theano.shared(labels), N_ROWS, hidden),
        "reading alone, h5py": lambda: (dataset[a : a + N_ROWS // 8] for a in range(0, N_ROWS, N_ROWS // 8)),
        "gpuslab": through_gpuslab(path, labels, hidden),
        "set_value": training.set_value_per_chunk(dataset, labels, N_ROWS // 8, hidden),
        "inputs": training.batches_as_inputs(dataset, labels, hidden),
    }
    seconds = interleaved(runs, rounds=21, before=lambda: evict(path))

    report_steps(f"{hidden} hidden units, gzip HDF5 with a chunk a batch, cold", seconds)
    rows = [(loop, ratio(seconds[loop], seconds["gpuslab"]), "1.5") for loop in ("set_value", "inputs")]
    report("Speed-up of gpuslab", ["over", "ratio", "target"], rows)


def against_host_shared(folder):
    path, labels = training.write_patches(folder, 40_000)  # 125 MB
    data, steps = np.load(path), 40  # of the other's, which take long
    host = training.by_index(theano.tensor._shared(data, borrow=True), theano.shared(labels), steps * training.BATCH, 0)
    ours = through_gpuslab(data, labels, hidden=0)
    seconds = interleaved({"host": host, "gpuslab": ours}, rounds=7)
    theirs, ours = seconds["host"] / steps, seconds["gpuslab"] / (len(labels) // training.BATCH)
    row = (f"{np.median(theirs) * 1e3:.1f}", f"{np.median(ours) * 1e3:.2f}", ratio(theirs, ours), "30")
    report("Linear model, 125 MB, ms a step", ["tensor._shared", "gpuslab", "speed-up", "target"], [row])
