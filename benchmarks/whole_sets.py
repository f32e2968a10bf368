"""A network's loss and error rate on a whole set, beside a hand-written loop over batches.

The counter of device bytes must be loaded before Theano is, so this module needs a process of its own.
"""

import gc

import numpy as np

import gpuslab
from benchmarks.estimates import DeviceBytes
from benchmarks.measure import interleaved, once, ratio, report

N_ROWS = 2**15  # 103 MB
BATCH_SIZES = [128, 256, 512, 1024, 2048, 4096]  # the last is as large as the budget
MiB = 2**20


def loss_and_error(x, labels):
    import theano
    import theano.tensor as T

    random = np.random.RandomState(0)
    first, second = (
        theano.shared(random.normal(0, 0.05, shape).astype("float32")) for shape in ((784, 128), (128, 10))
    )
    p = T.nnet.softmax(T.tanh(x.dot(first)).dot(second))
    return [-T.log(p)[T.arange(labels.shape[0]), labels].mean(), T.neq(p.argmax(1), labels).mean()]


def against_a_loop(folder):
    device = DeviceBytes(folder)
    import theano
    import theano.tensor as T

    from benchmarks import training

    path, labels = training.write_patches(folder, N_ROWS)
    data, budget = np.load(path), N_ROWS * training.ROW_BYTES // 8
    data.flags.writeable = labels.flags.writeable = False
    inputs = [T.fmatrix(), T.ivector()]
    of_a_batch = theano.function(inputs, loss_and_error(*inputs))

    def loop(rows, size):
        return np.mean([of_a_batch(rows[a : a + size], labels[a : a + size]) for a in range(0, N_ROWS, size)], 0)

    table = []
    for place, ours, theirs in (("ndarray", data, data), ("npy", path, np.load(path, mmap_mode="r"))):
        whole = theano.function([], loss_and_error(gpuslab.load(ours, memory=budget), gpuslab.load(labels)))
        np.testing.assert_allclose(whole(), loop(theirs, 512), rtol=1e-4)
        runs = {size: once(lambda size=size, rows=theirs: loop(rows, size)) for size in BATCH_SIZES}
        seconds = interleaved({"whole": once(whole), **runs}, rounds=7)
        best = min(BATCH_SIZES, key=lambda size: np.median(seconds[size]))
        table.append((place, best, f"{np.median(seconds[best]) * 1e3:.0f}", ratio(seconds["whole"], seconds[best])))
    title = f"A whole set over the best loop; the target is 1.1 at most (device={theano.config.device})"
    report(title, ["data", "best batch", "its ms", "ratio"], table)
    del whole, runs
    gc.collect()

    gpuslab.configure(memory=budget)
    table = []
    for copies in (1, 10):
        x, y = gpuslab.load([path] * copies), gpuslab.load(np.tile(labels, copies))
        centred = x - x.mean(0)
        row = [f"{copies * data.nbytes / 1e6:,.0f} MB"]
        for rows in (x, centred):
            function, before = theano.function([], loss_and_error(rows, y)), gpuslab.stats().bytes_read
            peak = device.peak_of(function, [])
            row += [f"{(gpuslab.stats().bytes_read - before) / (copies * data.nbytes):.2f}", f"{peak / MiB:.1f}"]
        table.append(row)
        del x, y, centred, rows, function
        gc.collect()
    headers = ["data", "passes read", "device MiB", "passes, centred", "device MiB, centred"]
    report(f"One call with a budget of {budget / MiB:.1f} MiB (device={theano.config.device})", headers, table)
