"""A training step on CUDA through gpuslab, beside the best that can be written by hand.

Without a card it runs on the simulated one in real time: the host's work is real, and the card's is modelled.
"""

import concurrent.futures
import multiprocessing
import sys
from typing import NamedTuple

import numpy as np

import gpuslab
from benchmarks.measure import interleaved, ratio, report
from tests.simulated_card import Card, has_real_card
from tests.support import read_only


class Model(NamedTuple):
    columns: int
    batch_rows: int
    n_steps: int
    hidden: tuple = ()


MODELS = {
    "mlp-20": Model(784, 20, 1600, (500,)),
    "mlp-128": Model(784, 128, 800, (1024, 1024)),
    "logistic": Model(784, 600, 400),
    "photos-linear": Model(187_500, 32, 96),
    "photos-mlp": Model(187_500, 32, 96, (256,)),
}
# gpuslab's way, the one that it is measured against, and the targets for a small batch and for a large one.
TARGETS = [
    ("load, npy that fits", "resident", 1.05, 1.05),
    ("Feed, npy that fits", "resident, shuffled", 1.05, 1.05),
    ("load, read-only ndarray", "copied ahead", 1.1, 1.1),
    ("load, writable ndarray", "copied in the step", 1.1, 1.1),
    ("load, writable ndarray that fits", "copied in the step", 1.1, 1.1),
    ("Feed, read-only ndarray", "copied ahead", 1.25, 1.25),
    ("Feed, writable ndarray", "copied in the step", 1.25, 1.25),
    ("load, npy", "inputs", 1.05, 0.9),
    ("Feed, npy", "inputs, shuffled", 1.05, 0.9),
    ("x[perm[a:b]], npy", "inputs, shuffled", 1.5, 1.5),
]


class Contest:
    """One classifier and its data. Each method gives a function that iterates over the steps of an epoch."""

    def __init__(self, model, folder):
        import theano
        import theano.tensor as T

        self.theano, self.model, self.random = theano, model, np.random.default_rng(0)
        n_rows = model.n_steps * model.batch_rows
        self.data = self.random.random((n_rows, model.columns), "float32")
        self.labels = self.random.integers(0, 10, n_rows, "int32")
        self.path, self.budget = folder / "x.npy", self.data.nbytes // 8
        np.save(self.path, self.data)
        self.x, self.y, self.i = T.matrix(), T.ivector(), T.lscalar()
        self.rows = slice(self.i * model.batch_rows, (self.i + 1) * model.batch_rows)
        self.shuffled_rows = theano.shared(self.random.permutation(n_rows))[self.rows]
        sizes, scores, weights = [model.columns, *model.hidden, 10], self.x, []
        for shape in zip(sizes, sizes[1:]):
            weights.append(theano.shared(self.random.normal(0, 0.01, shape).astype("float32")))
            scores = (T.tanh(scores) if weights[1:] else scores).dot(weights[-1])
        weights.append(theano.shared(np.zeros(10, "float32")))
        self.cost = T.nnet.categorical_crossentropy(T.nnet.softmax(scores + weights[-1]), self.y).mean()
        self.updates = [(w, w - np.float32(1e-4) * g) for w, g in zip(weights, T.grad(self.cost, weights))]
        self._copies, self._locked = {}, None

    def ways(self):
        """Functions that compile each."""
        shared, file = self.theano.shared, (self.path, read_only(self.labels))
        return {
            "resident": lambda: self.sliced(shared(self.data), shared(self.labels), self.rows),
            "resident, shuffled": lambda: self.sliced(shared(self.data), shared(self.labels), self.shuffled_rows),
            "inputs": lambda: self.as_inputs(shuffled=False),
            "inputs, shuffled": lambda: self.as_inputs(shuffled=True),
            "copied ahead": self.copied_ahead,
            "copied in the step": self.copied_in_the_step,
            "load, npy that fits": lambda: self.loaded(*file, None),
            "Feed, npy that fits": lambda: self.fed(*file, None),
            "load, read-only ndarray": lambda: self.loaded(*self.arrays(False), self.budget),
            "load, writable ndarray": lambda: self.loaded(*self.arrays(True), self.budget),
            "load, writable ndarray that fits": lambda: self.loaded(*self.arrays(True), None),
            "Feed, read-only ndarray": lambda: self.fed(*self.arrays(False), self.budget),
            "Feed, writable ndarray": lambda: self.fed(*self.arrays(True), self.budget),
            "load, npy": lambda: self.loaded(*file, self.budget),
            "Feed, npy": lambda: self.fed(*file, self.budget),
            "x[perm[a:b]], npy": lambda: self.loaded(*file, self.budget, self.shuffled_rows),
        }

    def arrays(self, is_writable):
        """gpuslab has its own, since an array that it has page-locked would speed up the loops on inputs too."""
        if is_writable not in self._copies:
            self._copies[is_writable] = [a.copy() if is_writable else read_only(a) for a in (self.data, self.labels)]
        return self._copies[is_writable]

    def function(self, inputs, x, y):
        return self.theano.function(inputs, self.cost, updates=self.updates, givens={self.x: x, self.y: y})

    def sliced(self, x, y, rows):
        step = self.function([self.i], x[rows], y[rows])
        return lambda: map(step, range(self.model.n_steps))

    def loaded(self, x, y, budget, rows=None):
        return self.sliced(gpuslab.load(x, memory=budget), gpuslab.load(y), self.rows if rows is None else rows)

    def fed(self, x, y, budget):
        feed = gpuslab.Feed(gpuslab.load(x, memory=budget), y, batch_size=self.model.batch_rows, progress=False)
        step = self.function([feed.index], *feed.batch)
        return lambda: map(step, feed)

    def as_inputs(self, shuffled):
        step, size = self.theano.function([self.x, self.y], self.cost, updates=self.updates), self.model.batch_rows

        def epoch():
            in_order = (slice(start, start + size) for start in range(0, len(self.data), size))
            for rows in self.random.permutation(len(self.data)).reshape(-1, size) if shuffled else in_order:
                yield step(self.data[rows], self.labels[rows])

        return epoch

    def locked(self):
        """The driver, and page-locked copies of both arrays."""
        from gpuslab.device.backends.cuda.driver import Driver

        if self._locked is None:
            self._locked = Driver(self.theano.gpuarray.get_context(None)), self.data.copy(), self.labels.copy()
            for array in self._locked[1:]:
                self._locked[0].call("cuMemHostRegister_v2", array.ctypes.data, array.nbytes, 0)
        return self._locked

    def copied_in_the_step(self):
        """Nothing is kept or sent ahead. The step's result is what the host waits for."""
        (driver, *arrays), size = self.locked(), self.model.batch_rows
        batches = [self.theano.shared(array[:size]) for array in arrays]
        step = self.function([], *batches)
        copies = [(b.container.data.gpudata, a.ctypes.data, a[:size].nbytes) for a, b in zip(arrays, batches)]

        def epoch():
            for number in range(self.model.n_steps):
                for to, start, nbytes in copies:
                    driver.call("cuMemcpyHtoDAsync_v2", to, start + number * nbytes, nbytes, driver.theanos_stream)
                yield step()

        return epoch

    def copied_ahead(self):
        """Two buffers of up to 32 MiB take turns, and one is filled on a second stream while the other is used."""
        (driver, data, _), (_, size, n_steps, _) = self.locked(), self.model
        most = max(1, min(n_steps // 16, 2**25 // data[:size].nbytes))
        per_piece = max(count for count in range(1, most + 1) if n_steps % (2 * count) == 0)
        rows, n_pieces = per_piece * size, n_steps // per_piece
        x, y = self.theano.shared(data[:1]), self.theano.shared(self.labels)
        step, labels = self.function([self.i], x[self.rows], y[self.rows]), y.container.data
        buffers = [self.theano.shared(data[:rows]).container.data for _ in range(2)]
        stream, used, copied = driver.create("cuStreamCreate", 1), *(driver.create("cuEventCreate", 2) for _ in "12")

        def epoch():
            for piece in range(n_pieces):
                following = data[(piece + 1) % n_pieces * rows :][:rows]
                driver.call("cuStreamWaitEvent", driver.theanos_stream, copied, 0)
                driver.call("cuEventRecord", used, driver.theanos_stream)
                driver.call("cuStreamWaitEvent", stream, used, 0)
                to = buffers[1 - piece % 2].gpudata
                driver.call("cuMemcpyHtoDAsync_v2", to, following.ctypes.data, following.nbytes, stream)
                driver.call("cuEventRecord", copied, stream)
                x.set_value(buffers[piece % 2], borrow=True)
                y.set_value(labels[piece * rows : (piece + 1) * rows], borrow=True)
                yield from map(step, range(per_piece))

        return epoch


def functions_entered(epoch):
    """In a step of this thread, in the mean: those of Python and those of C."""
    count = n_steps = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    for _ in epoch():
        n_steps += 1
    sys.setprofile(None)
    return count / n_steps


def measure(model, folder, rounds=9):
    """Each way's seconds for a step in each round, and the functions that a step enters."""
    import theano

    assert theano.gpuarray.pygpu_activated
    gpuslab.configure(host_memory="4GiB")
    contest = Contest(model, folder)  # first, since the upload of its permutation must be carried out
    if not has_real_card():
        Card()["memory"], Card()["real_time"] = 32e9, 1
    runs = {name: compile_way() for name, compile_way in contest.ways().items()}
    seconds = {name: each / model.n_steps for name, each in interleaved(runs, rounds).items()}
    return seconds, {name: functions_entered(run) for name, run in runs.items()}


def against_hand_written(folder):
    seconds, calls = {}, {}
    for name, model in MODELS.items():
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds[name], calls[name] = pool.submit(measure, model, folder).result()
    print_results(seconds, calls)


def print_results(seconds, calls):
    label, ways = "" if has_real_card() else "MODELLED: ", list(next(iter(seconds.values())))
    rows = [(way, *(f"{np.median(each[way]) * 1e6:,.0f}" for each in seconds.values())) for way in ways]
    report(f"{label}microseconds for a step", ["way", *seconds], rows)
    rows = [
        (
            ours,
            theirs,
            " or ".join(map(str, dict.fromkeys(targets))),
            *(ratio(e[ours], e[theirs]) for e in seconds.values()),
        )
        for ours, theirs, *targets in TARGETS
    ]
    report(f"{label}ratios of step time", ["this", "over this", "target", *seconds], rows)
    rows = [(way, *(f"{each[way] - each['resident']:.0f}" for each in calls.values())) for way, *_ in TARGETS]
    report("Functions entered in a step, beyond those on resident data (target: 40)", ["way", *calls], rows)
