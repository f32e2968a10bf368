"""Train on photographs that don't fit the device: first with theano.shared, then with gpuslab.load."""

import argparse
import functools
import gc
import resource
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import photographs
import psutil
import theano
import theano.tensor as T
from tqdm import tqdm

import gpuslab

SIDE = 250
ROW_BYTES = SIDE * SIDE * 3 * 4
BATCH = 32
MiB = 2**20


def with_theano_shared(path, rows):
    # Mapped, so that it is the device that runs out and not this machine's RAM.
    return theano.shared(np.load(path, mmap_mode="r")[rows, :], borrow=True)


def with_gpuslab(path, rows):
    return gpuslab.load(path)[rows, :]


def with_gpuslab_in_ram(path, rows):
    return gpuslab.load(array_in_ram(path))[rows, :]


@functools.lru_cache(maxsize=None)
def array_in_ram(path):
    return np.load(path)


def load_dataset(load, folder, held_out):
    return [
        (load(folder / "train_f.npy", rows), load(folder / "train_t.npy", rows))
        for rows in (slice(-held_out), slice(-held_out, None))
    ]


def train(dataset, epochs):
    """Softmax regression on the pixels. Nothing here knows where the data is."""
    (train_x, train_t), (valid_x, valid_t) = dataset
    x, t, i = T.matrix("x"), T.ivector("t"), T.lscalar("i")
    weights = theano.shared(np.zeros((SIDE * SIDE * 3, len(photographs.NAMES)), theano.config.floatX))
    bias = theano.shared(np.zeros(len(photographs.NAMES), theano.config.floatX))
    probabilities = T.nnet.softmax(T.dot(x - 0.4, weights) + bias)
    loss = -T.log(probabilities)[T.arange(t.shape[0]), t].mean()
    updates = [(weights, weights - 2e-4 * T.grad(loss, weights)), (bias, bias - 0.1 * T.grad(loss, bias))]

    def batch_of(data_x, data_t):
        rows = slice(i * BATCH, (i + 1) * BATCH)
        return {x: data_x[rows], t: T.cast(data_t.flatten(), "int32")[rows]}

    step = theano.function([i], loss, updates=updates, givens=batch_of(train_x, train_t))
    correct = theano.function([i], T.eq(probabilities.argmax(1), t).sum(), givens=batch_of(valid_x, valid_t))
    n_train, n_valid = (data.get_value(borrow=True).shape[0] for data in (train_x, valid_x))

    for epoch in range(1, epochs + 1):
        started = time.perf_counter()
        losses = [
            step(i)
            for i in tqdm(range(-(-n_train // BATCH)), f"epoch {epoch}", unit="batch", leave=False, mininterval=1)
        ]
        seconds = time.perf_counter() - started
        accuracy = sum(correct(i) for i in range(-(-n_valid // BATCH))) / n_valid
        print(
            f"   epoch {epoch}: loss {losses[0]:.3f} on the first batch, {np.mean(losses):.3f} on average; "
            f"held-out accuracy {accuracy:.1%}; {seconds:.0f} s"
        )


def run(folder, n_rows, epochs):
    print(f"1. Writing {n_rows:,} crops of {len(photographs.NAMES)} photographs, {n_rows * ROW_BYTES / 1e9:.1f} GB")
    progress = functools.partial(tqdm, total=n_rows, unit="row", leave=False, mininterval=1)
    labels = photographs.write_npy(folder / "train_f.npy", n_rows, SIDE, progress=progress)
    np.save(folder / "train_t.npy", labels.astype("float32")[:, None])
    held_out = min(1000, n_rows // 3)

    print(f"2. theano.shared, on device={theano.config.device}")
    try:
        load_dataset(with_theano_shared, folder, held_out)
    except Exception as error:
        print(f"   fails: {type(error).__name__}: {error}")
    else:
        print("   The data fits this device; more --rows would not. gpuslab gets 512 MiB all the same.")
        gpuslab.configure(memory="512MiB")

    print("3. gpuslab.load, with no other change")
    train(load_dataset(with_gpuslab, folder, held_out), epochs)
    stats = gpuslab.stats()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"   peak memory: {stats.slab_bytes_peak / MiB:.0f} MiB of slab, {peak / MiB:.0f} MiB for the whole process")
    print(f"   uploaded {stats.bytes_uploaded / 1e9:.1f} GB, waited {stats.seconds_waiting:.1f} s for the disk")

    print("4. gpuslab.load of the array from np.load")
    if n_rows * ROW_BYTES < psutil.virtual_memory().available // 2:
        gc.collect()  # the first datasets give their memory back
        train(load_dataset(with_gpuslab_in_ram, folder, held_out), epochs)
    else:
        print("   left out: it would take over half of this machine's free RAM")


def main():
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--rows", type=int, default=2700, help="crops of 750 kB each (default: 2700, or 2 GB)")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--folder", default="/var/tmp", help="where the files go while it runs (default: /var/tmp)")
    options = parser.parse_args()
    if options.rows < 3 or not Path(options.folder).is_dir():
        parser.error("--rows must be at least 3, and --folder must exist")
    if (free := shutil.disk_usage(options.folder).free) < options.rows * ROW_BYTES * 1.02:
        parser.error(f"{options.folder} has {free / 1e9:.1f} GB free. Give fewer --rows, or another --folder.")

    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the files are removed then too
    with tempfile.TemporaryDirectory(prefix="gpuslab-demo-", dir=options.folder) as folder:
        run(Path(folder), options.rows, options.epochs)
    print("5. Removed the files")


if __name__ == "__main__":
    main()
