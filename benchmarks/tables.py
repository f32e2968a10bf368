"""A step on an embedding table of 8 times the budget, beside a resident table and a hand-written host table.

Without a card it runs on the simulated one in real time: the host's work is real, and the card's is modelled.
"""

import concurrent.futures
import itertools
import multiprocessing
from typing import NamedTuple

import numpy as np
import psutil

import gpuslab
from benchmarks.measure import interleaved, ratio, report
from tests.simulated_card import Card, has_real_card

BUDGET, N_STEPS, RATE = 2**24, 200, np.float32(0.01)


class Model(NamedTuple):
    """A tower of dense layers that tells a label from the mean of a sample's rows."""

    width: int
    batch: int
    ids_per_sample: int
    hidden: tuple


MODELS = {
    "256 ids, linear": Model(64, 256, 1, ()),
    "1,024 ids, 1 layer": Model(128, 128, 8, (256,)),
    "8,192 ids, 2 layers": Model(128, 512, 16, (1024, 512)),
}


class Contest:
    """One model and its ids. Each way is a function from a batch of ids to the cost."""

    def __init__(self, model, times_the_budget, is_sorted=False):
        import theano
        import theano.tensor as T

        self.theano, self.model, random = theano, model, np.random.default_rng(0)
        n_rows = times_the_budget * BUDGET // (4 * model.width)
        self.table = random.random((n_rows, model.width), "float32")
        # Zipf's law with the exponent 1. Only if the ids are the ranks are the frequent rows on the card.
        ranks = (n_rows ** random.random((N_STEPS, model.batch * model.ids_per_sample))).astype(np.int64) - 1
        self.batches, self.ids = ranks if is_sorted else ranks * 1_000_003 % n_rows, T.lvector()
        sizes = [model.width, *model.hidden, 1]
        self.weights = [
            theano.shared(random.normal(0, 0.01, shape).astype("float32")) for shape in zip(sizes, sizes[1:])
        ]

    def cost_and_updates(self, rows):
        T = self.theano.tensor
        hidden = rows.reshape((self.model.batch, self.model.ids_per_sample, self.model.width)).mean(1)
        for weights in self.weights[:-1]:
            hidden = T.tanh(hidden.dot(weights))
        cost = T.sqr(hidden.dot(self.weights[-1]) - 1).mean()
        return cost, [(each, each - RATE * T.grad(cost, each)) for each in self.weights], -RATE * T.grad(cost, rows)

    def in_the_graph(self, table):
        rows = table[self.ids]
        cost, updates, change = self.cost_and_updates(rows)
        return self.theano.function(
            [self.ids], cost, updates=[*updates, (table, self.theano.tensor.inc_subtensor(rows, change))]
        )

    def by_hand(self, add):
        rows, table = self.theano.tensor.fmatrix(), self.table.copy()
        cost, updates, change = self.cost_and_updates(rows)
        function = self.theano.function([rows], [cost, change], updates=updates)

        def step(ids):
            cost, change = function(table.take(ids, 0))
            add(table, ids, change)
            return cost

        return step


def add_sorted(table, ids, change):
    """`np.add.at`, several times as fast."""
    order = ids.argsort()
    starts = np.flatnonzero(np.diff(ids[order], prepend=-1))
    table[ids[order[starts]]] += np.add.reduceat(change.take(order, 0), starts)


def add_once(table, ids, change):
    """The least that NumPy can do. It is wrong, since a repeated id counts once."""
    table[ids] += change


def measure_time(model, is_sorted):
    contest = Contest(model, 8, is_sorted)
    gpuslab.configure(memory=BUDGET)
    if not has_real_card():
        Card()["memory"], Card()["real_time"] = 32e9, 1
    steps = {
        "gpuslab": contest.in_the_graph(gpuslab.load(contest.table)),
        "resident": contest.in_the_graph(contest.theano.shared(contest.table)),
        "by hand": contest.by_hand(add_sorted),
        "by hand, no sums": contest.by_hand(add_once),
    }
    with np.errstate(all="ignore"):  # in real time the values mean nothing
        seconds = interleaved(
            {name: lambda step=step: map(step, contest.batches) for name, step in steps.items()}, 9, 20
        )
    return {name: each / N_STEPS for name, each in seconds.items()}


def measure_memory(model, times_the_budget):
    """The bytes across the bus over those touched, up and down; the slab; the process's growth beside the table."""
    contest, process = Contest(model, times_the_budget), psutil.Process()
    gpuslab.configure(memory=BUDGET)
    before = process.memory_info().rss
    step = contest.in_the_graph(gpuslab.load(contest.table))
    step(contest.batches[0])
    first, batches = traffic(), contest.batches[1:21]
    for ids in batches:
        step(ids)
    touched = sum(len(np.unique(ids)) for ids in batches) * contest.table[0].nbytes
    on_device = gpuslab.stats().slab_bytes_peak if has_real_card() else Card()["allocated_peak"]
    return [*(traffic() - first) / touched, on_device / 2**20, (process.memory_info().rss - before) / 2**20]


def traffic():
    if has_real_card():
        return np.array([gpuslab.stats().bytes_uploaded, gpuslab.stats().bytes_downloaded])
    card = Card()
    return np.array([card["pinned_bytes"] + card["pageable_bytes"] + card["mapped_bytes"], card["downloaded_bytes"]])


def in_a_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def against_hand_written(folder):
    label, rows = "" if has_real_card() else "MODELLED: ", []
    for (name, model), order in itertools.product(MODELS.items(), ("by rank", "shuffled")):
        seconds = in_a_process(measure_time, model, order == "by rank")
        others = [ratio(seconds["gpuslab"], seconds[way]) for way in ("by hand", "by hand, no sums", "resident")]
        rows.append(
            [name, order, *(f"{np.median(seconds[way]) * 1e6:,.0f}" for way in ("gpuslab", "resident")), *others]
        )
    headers = [
        "model",
        "ids",
        "µs",
        "resident",
        "over by hand (target: 0.7)",
        "with no sums",
        "over resident (target: 1.5)",
    ]
    report(f"{label}a step on a table", headers, rows)
    model = MODELS["1,024 ids, 1 layer"]
    rows = [[times, *(f"{each:.2f}" for each in in_a_process(measure_memory, model, times))] for times in (8, 80)]
    headers = ["table over budget", "up (target: 1.1)", "down (1.1)", "MiB on the device", "MiB of process memory"]
    report(f"{label}bytes across the bus over those of the distinct rows, and memory", headers, rows)
