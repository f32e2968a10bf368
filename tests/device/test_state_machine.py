"""Any mix of what users do to datasets, tables and feeds, under a small budget, against NumPy.

GPUSLAB_TEST_MINUTES=60 goes on with new seeds for that long, from GPUSLAB_TEST_SEED.
"""

import collections
import contextlib
import copy
import gc
import itertools
import json
import os
import tempfile
import time
import warnings
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import gpuslab
from gpuslab import runtime
from gpuslab.device.ledger import ledger
from tests.support import FORMATS, assert_same, examples, sample, wait_for_workers
from tests.support.framework import DEVICE, IS_THEANO, T, at_once, on_device, theano

pytestmark = pytest.mark.graph

ROW_SHAPES = [(), (1,), (5,), (3, 11), (300,), (9000,)]  # the last makes batches that are uploaded one by one
DTYPES = [("float32", "float32"), ("uint8", "float32"), ("float64", "float32"), ("int32", "int32")]
BORROWED = [
    "ndarray",
    "read-only ndarray",
    "strided ndarray",
    "strided memmap",
    "writable h5py dataset",
    "zarr array in memory",
]
FILES = ["npy", "shards", "hdf5, gzip", "zarr 2", "zarr 3, transposed", "npz"]
FEEDS = ["Feed", "Feed", "slabs", "batches"]
MINUTES = float(os.environ.get("GPUSLAB_TEST_MINUTES", "0"))
CHECKED = collections.Counter()
LARGEST_ARRAY = 3_000_000
MODE = theano.compile.Mode(optimizer="fast_compile") if IS_THEANO else "FAST_COMPILE"

seeds = st.integers(0, 2**16)
shares = st.sampled_from([0.05, 0.2, 0.5, 0.9, 1.02, 1.5, 3])
kinds = st.sampled_from(["ndarray", "read-only ndarray"] * 2 + BORROWED + FILES)
which = st.integers(0, 11)


class Data:
    """What was given to gpuslab, and NumPy's copy of what it should hold."""

    def __init__(self, folder, kind, values, borrow):
        self.given, self.values, self.undo = FORMATS[kind](Path(tempfile.mkdtemp(dir=folder)), values), values, None
        self.is_editable, self.is_copied = kind in BORROWED, not borrow and kind.endswith("ndarray")
        self.was_marked = kind == "read-only ndarray"
        self.is_read_by_rows = kind not in BORROWED[4:]
        self.is_table, self.in_same_memory = False, [self]

    def write(self, values):
        self.given[...] = values
        if not self.is_copied:
            self.note(values)

    def note(self, values):
        for each in self.in_same_memory:
            each.values, each.undo = values, each.values

    def as_table(self, dtype):
        """A writable ndarray of the variable's dtype is updated in place, and anything else in a copy."""
        table, given = copy.copy(self), self.given
        table.is_table = self.was_marked = table.was_marked = True
        if not (type(given) is np.ndarray and given.flags.writeable and given.dtype == dtype and not self.is_copied):
            table.values, table.is_editable, table.given, table.in_same_memory = (
                self.values.astype(dtype),
                False,
                None,
                [],
            )
        table.in_same_memory.append(table)
        return table


class Dataset:
    """A result of `load`, or a constant slice of one."""

    def __init__(self, variable, limit, data=None, parent=None, part=None):
        self.variable, self.limit, self.own_data, self.parent, self.part = variable, limit, data, parent, part
        self._functions = {}

    @property
    def data(self):
        return self.own_data or self.parent.data

    @property
    def values(self):
        return (self.own_data.values if self.own_data else self.parent.values[self.part]).astype(self.variable.dtype)

    def function(self, kind):
        if kind not in self._functions:
            x, bounds, vector = self.variable, T.lscalars(3), T.lvector()
            inputs, rows = {
                "slice": (bounds, on_device(x[slice(*bounds)])),
                "vector": ([vector], on_device(x[vector])),
                "whole": ([], at_once(x) if DEVICE == "cpu" else on_device(x)),
                "pieces": ([], x),
                "statistic": ([], x.astype("float64").sum(0)),
            }[kind]
            self._functions[kind] = theano.function(inputs, theano.Out(rows, borrow=False), mode=MODE)
        return self._functions[kind]

    def update(self, kind):
        """A function that gives some rows, and adds 1 to those or to all."""
        if kind not in self._functions:
            x, vector, one = self.variable, T.lvector(), np.ones((), self.variable.dtype)
            new = T.inc_subtensor(x[vector], one) if kind == "by rows" else x + one
            self._functions[kind] = theano.function([vector], x[vector], updates={x: new}, mode=MODE)
        return self._functions[kind]

    @property
    def is_table(self):
        return any(kind in self._functions for kind in ("by rows", "every row"))


def flip(ids, *arrays_and_rng):
    return (ids, *(array[:, ::-1] if array.ndim > 1 else array for array in arrays_and_rng[:-1]))


class Epochs:
    """A feed whose first array is the row numbers. `seen` has those of each position, and is shared with its heirs."""

    def __init__(self, kind, datasets, by_variable, options, seen):
        self.kind, self.datasets, self.by_variable, self.options, self.seen = kind, datasets, by_variable, options, seen
        self.data, self.n_rows = [dataset.data for dataset in datasets], len(datasets[0].values)
        arrays = [each.variable if by_variable else each.variable.get_value(borrow=True) for each in datasets]
        make = gpuslab.batches if kind == "batches" else gpuslab.Feed
        self.feed = make(np.arange(self.n_rows, dtype="int32"), *arrays, progress=False, **options)
        self.read = kind != "batches" and theano.function([self.feed.index], list(self.feed.batch), mode=MODE)
        # Without a variable, the feed stays with the data that it was given.
        self.sources = datasets if by_variable else list(map(frozen, datasets))
        self.loop, self.epoch, self.batch, self.handed_out, self.saved = None, 0, 0, [], None

    @property
    def was_swapped(self):
        return self.by_variable and any(each.data is not data for each, data in zip(self.datasets, self.data))

    @property
    def batch_bytes(self):
        rows = min(self.options["batch_size"], self.n_rows)
        return rows * (4 + sum(each.values[:1].nbytes for each in self.sources))

    def advance(self):
        self.loop = self.loop or (self.feed.slabs() if self.kind == "slabs" else iter(self.feed))
        self.handed_out, loop, self.loop = [], self.loop, None  # an error ends the loop
        item = next(loop, None)
        if item is None:
            self.end_epoch()
            return
        self.loop, values = loop, [each.values for each in self.sources]
        for each in item if self.kind == "slabs" else [item]:
            arrays = self.read(each) if self.read else each
            ids = np.array(arrays[0])
            assert_same(ids, self.seen.setdefault((self.epoch, self.batch), ids))
            expected = [ids, *(array[ids] for array in values)]
            self.handed_out.append((each, flip(*expected, None) if self.options["transform"] else expected))
            self.batch += 1
            CHECKED["batches"] += 1
        self.check_handed_out()

    def check_handed_out(self):
        for each, expected in self.handed_out:
            for actual, wanted in itertools.zip_longest(self.read(each) if self.read else each, expected):
                assert_same(actual, wanted)

    def end_epoch(self):
        assert self.batch == len(self.feed)
        ids = np.concatenate([self.seen[self.epoch, batch] for batch in range(self.batch)])
        assert_same(np.sort(ids), np.sort(np.arange(self.n_rows, dtype="int32")[self.options["rows"] or slice(None)]))
        self.epoch, self.batch = self.epoch + 1, 0
        assert self.feed.epoch == self.epoch

    def leave_loop(self):
        took_the_last = self.loop is not None and self.batch == len(self.feed)
        self.loop = None
        if took_the_last and not self.was_swapped:
            self.end_epoch()


def frozen(dataset):
    parent = None if dataset.own_data else frozen(dataset.parent)
    return Dataset(dataset.variable, dataset.limit, dataset.own_data, parent, dataset.part)


def with_datasets(machine):
    return machine.datasets


def with_feeds(machine):
    return machine.feeds


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        runtime.renew()
        self.stack = contextlib.ExitStack()
        self.folder = self.stack.enter_context(tempfile.TemporaryDirectory())
        self.stack.enter_context(warnings.catch_warnings())
        for advice in ("This loop is empty", ".*will be decoded", ".*mixes? ", ".*may be written to", "The update of"):
            warnings.filterwarnings("ignore", advice, gpuslab.GpuslabWarning)
        self.datasets, self.feeds, self.results = [], [], []
        CHECKED["programs"] += 1

    def teardown(self):
        for epochs in self.feeds:
            epochs.feed.close()
        self.datasets, self.feeds, self.results = [], [], []
        runtime.renew()
        self.stack.close()

    def dataset(self, number):
        return self.datasets[number % len(self.datasets)]

    def feed(self, number):
        return self.feeds[number % len(self.feeds)]

    def new_data(self, kind, n_rows, row_shape, dtype, borrow, seed):
        values = sample((n_rows, *row_shape), dtype, seed)
        values[np.arange(n_rows) % (1 + seed % 3 * 20) > 0] = 0  # rare labels
        return Data(self.folder, kind, values, borrow)

    def serve(self, dataset, expected, kind, *arguments):
        """Refusing is right only for more than the budget."""
        limit = min(self.budget, dataset.limit or self.budget)
        if expected.nbytes > limit:
            with pytest.raises(gpuslab.GpuslabError, match="budget"):
                dataset.function(kind)(*arguments)
            return
        result = dataset.function(kind)(*arguments)
        assert_same(result, expected)
        assert expected.size == 0 or ledger().held_bytes() <= self.budget
        CHECKED["results"] += 1
        self.results = [*self.results[-3:], (result, expected)]

    @initialize(
        n_rows=st.integers(2, 400),
        row_shape=st.sampled_from(ROW_SHAPES),
        share=shares,
        kind=kinds,
        seed=seeds,
    )
    def begin(self, n_rows, row_shape, share, kind, seed):
        self.row_shape, row_bytes = row_shape, 4 * int(np.prod(row_shape))
        self.n_rows = min(n_rows, LARGEST_ARRAY // row_bytes)
        self.usual_bytes = self.n_rows * row_bytes
        self.configure(share, None, None)
        self.load(kind, True, DTYPES[0], True, None, seed)

    @precondition(lambda self: len(self.datasets) < 5)
    @rule(
        kind=kinds,
        is_usual=st.booleans(),
        dtypes=st.sampled_from(DTYPES),
        borrow=st.sampled_from([True, True, False]),
        share=st.none() | shares,
        seed=seeds,
    )
    def load(self, kind, is_usual, dtypes, borrow, share, seed):
        data = self.new_data(kind, self.n_rows, self.row_shape if is_usual else (), dtypes[0], borrow, seed)
        limit = share and 1 + int(share * self.usual_bytes)
        variable = gpuslab.load(data.given, dtype=dtypes[1], borrow=borrow, memory=limit)
        self.datasets.append(Dataset(variable, limit, data))

    @precondition(lambda self: 0 < len(self.datasets) < 5)
    @rule(number=which, part=st.sampled_from(np.s_[:, 1:, :-1, ::-1, 1::3, ::-4]))
    def cut(self, number, part):
        parent = self.dataset(number)
        self.datasets.append(Dataset(parent.variable[part], parent.limit, parent=parent, part=part))

    @precondition(with_datasets)
    @rule(
        number=which,
        start=st.integers(0, 400),
        size=st.integers(1, 12),
        overlaps=st.booleans(),
        count=st.integers(1, 60),
    )
    def scan(self, number, start, size, overlaps, count):
        values = (dataset := self.dataset(number)).values
        for a in range(start % (len(values) + 1), len(values) + size, 1 if overlaps else size)[:count]:
            self.serve(dataset, values[a : a + size], "slice", a, a + size, 1)
        self.scanned = dataset, a + size, size

    @precondition(lambda self: getattr(self, "scanned", None))
    @rule(count=st.integers(1, 10))
    def scan_on(self, count):
        dataset, start, size = self.scanned
        for a in range(start, start + count * size, size):
            self.serve(dataset, dataset.values[a : a + size], "slice", a, a + size, 1)
        self.scanned = dataset, a + size, size

    @precondition(with_datasets)
    @rule(
        number=which, bounds=st.tuples(st.integers(-400, 400), st.integers(-400, 400), st.sampled_from([1, 2, -1, -7]))
    )
    def slice(self, number, bounds):
        self.serve(self.dataset(number), self.dataset(number).values[slice(*bounds)], "slice", *bounds)

    @precondition(with_datasets)
    @rule(number=which, size=st.integers(1, 12), count=st.integers(1, 40), repeats=st.booleans(), seed=seeds)
    def permute(self, number, size, count, repeats, seed):
        n_rows, random = len(self.dataset(number).values), np.random.RandomState(seed)
        perm = random.randint(-n_rows, n_rows, 100) if repeats and n_rows else random.permutation(n_rows)
        self.permuted = self.dataset(number), n_rows, (perm[a : a + size] for a in range(0, len(perm), size))
        self.permute_on(count)

    @precondition(lambda self: getattr(self, "permuted", None))
    @rule(count=st.integers(1, 10))
    def permute_on(self, count):
        dataset, n_rows, vectors = self.permuted
        values = dataset.values
        for vector in itertools.islice(vectors, count if len(values) >= n_rows else 0):
            self.serve(dataset, values[vector], "vector", vector)

    @precondition(with_datasets)
    @rule(number=which)
    def evaluate_whole(self, number):
        self.serve(self.dataset(number), self.dataset(number).values, "whole")

    @precondition(with_datasets)
    @rule(number=which)
    def evaluate_in_pieces(self, number):
        dataset = self.dataset(number)
        if dataset.values[:1].nbytes <= min(self.budget, dataset.limit or self.budget):
            assert_same(dataset.function("pieces")(), dataset.values)
            assert_same(dataset.function("statistic")(), dataset.values.sum(0, dtype="float64"))

    @precondition(with_datasets)
    @rule(number=which, kind=kinds, borrow=st.booleans(), length=st.sampled_from([1, 1, 0.7, 0.1, 1.5]), seed=seeds)
    def set_value(self, number, kind, borrow, length, seed):
        dataset = self.dataset(number)
        n_rows, stored = max(2, int(self.n_rows * length)), dataset.variable.dtype
        dataset.own_data = self.new_data(kind, n_rows, dataset.values.shape[1:], stored, borrow, seed)
        given = dataset.own_data.given
        if dataset.is_table:
            dataset.own_data = dataset.own_data.as_table(stored)
        dataset.variable.set_value(given, borrow=borrow)

    @precondition(with_datasets)
    @rule(number=which, kind=st.sampled_from(["by rows", "by rows", "every row"]), count=st.integers(1, 4), seed=seeds)
    def update(self, number, kind, count, seed):
        dataset, random = self.dataset(number), np.random.RandomState(seed)
        size = min(
            12,
            min(self.budget, dataset.limit or self.budget) // dataset.values[:1].nbytes if len(dataset.values) else 0,
        )
        if dataset.parent or size == 0:
            return
        if not dataset.own_data.is_table:
            dataset.own_data = dataset.own_data.as_table(dataset.variable.dtype)
        for _ in range(count):
            values = dataset.values
            ids = random.randint(-len(values), len(values), size)
            assert_same(dataset.update(kind)(ids), values[ids])
            if kind == "by rows":  # one by one, as Theano rounds
                np.add.at(values, ids, np.ones((), values.dtype))
            dataset.own_data.note(values if kind == "by rows" else values + np.ones((), values.dtype))
            CHECKED["updates"] += 1
        if dataset.own_data.given is not None:
            assert_same(dataset.own_data.given, dataset.values)

    @precondition(with_datasets)
    @rule(number=which, how=st.sampled_from(["one value", "shuffle", "swap two rows", "undo"]), seed=seeds)
    def edit(self, number, how, seed):
        data, random = self.dataset(number).data, np.random.RandomState(seed)
        if not data.is_editable:
            return
        values, rows = data.values.copy(), random.randint(len(data.values), size=2)
        if how == "one value":
            values.flat[random.randint(values.size)] += 1
        elif how == "shuffle":
            random.shuffle(values)
        elif how == "swap two rows":
            values[rows] = values[rows[::-1]]
        if not data.is_read_by_rows:
            wait_for_workers()  # these libraries don't bear a write during a read
            for epochs in self.feeds:
                if data in epochs.data and data.values.nbytes > 2**19:  # too slow to check within a loop
                    epochs.leave_loop()
        if isinstance(data.given, np.ndarray):
            data.given.flags.writeable = True
        data.write(data.undo if how == "undo" and data.undo is not None else values)

    @precondition(with_datasets)
    @rule(number=which, count=st.integers(1, 8), seed=seeds)
    def edit_at_each_step(self, number, count, seed):
        for step in range(count):
            self.edit(number, "shuffle", seed + step)
            if self.feeds:
                self.advance(seed, 1)

    @precondition(with_datasets)
    @rule(number=which)
    def mark_read_only(self, number):
        """Only once, since a change between two marks can't be seen."""
        data = self.dataset(number).data
        if type(data.given) is np.ndarray and data.given.flags.writeable and not data.was_marked:
            data.given.flags.writeable, data.was_marked = False, True

    @rule(share=shares, host_memory=st.sampled_from([None, 16_000_000]), threads=st.sampled_from([None, 1, 2]))
    def configure(self, share, host_memory, threads):
        self.budget = 1 + int(share * self.usual_bytes)
        gpuslab.configure(memory=self.budget, host_memory=host_memory, threads=threads)

    @precondition(lambda self: IS_THEANO)
    @rule(share=shares)
    def reserve(self, share):
        """All but a little of the device."""
        gpuslab.reserve(max(1, ledger()._free_at_first_use() - int(share * self.usual_bytes)))

    @precondition(lambda self: self.datasets and len(self.feeds) < 3)
    @rule(
        numbers=st.lists(which, min_size=1, max_size=2),
        kind=st.sampled_from(FEEDS),
        by_variable=st.booleans(),
        batch_size=st.integers(1, 30),
        shuffle=st.sampled_from([True, True, False, "full"]),
        sizes=st.sampled_from([(1, 1000), (3, 50), (7, 20)]),
        transform=st.sampled_from([None, None, flip]),
        rows=st.sampled_from([None, None, None, np.s_[::2]]),
        count=st.integers(0, 5),
    )
    def new_feed(self, numbers, kind, by_variable, sizes, count, **options):
        datasets = list(map(self.dataset, numbers))
        datasets = [each for each in datasets if len(each.values) == len(datasets[0].values) > 0]
        if datasets:
            options.update({} if options["shuffle"] == "full" else {"block_rows": sizes[0], "window_rows": sizes[1]})
            self.feeds.append(Epochs(kind, datasets, by_variable, options, {}))
            self.advance(-1, count)

    @precondition(with_feeds)
    @rule(number=which, count=st.integers(1, 5) | st.integers(1, 80))
    def advance(self, number, count):
        epochs = self.feed(number)
        for _ in range(count):
            try:
                epochs.advance()
            except gpuslab.GpuslabError as error:
                limit = min(self.budget, *(each.limit or self.budget for each in epochs.datasets))
                is_too_large = epochs.kind != "batches" and epochs.batch_bytes > limit and "budget" in str(error)
                if not (is_too_large or (epochs.was_swapped and "Make a new feed" in str(error))):
                    raise
                return
            assert not (epochs.was_swapped and epochs.handed_out)

    @precondition(with_feeds)
    @rule(number=which)
    def leave_loop(self, number):
        self.feed(number).leave_loop()

    @precondition(with_feeds)
    @rule(number=which)
    def save(self, number):
        if not (epochs := self.feed(number)).was_swapped:
            values = [each.values for each in epochs.sources]
            epochs.saved = json.dumps(epochs.feed.state_dict()), epochs.epoch, epochs.batch, values

    @precondition(lambda self: any(epochs.saved for epochs in self.feeds))
    @rule(number=which, kind=st.none() | st.sampled_from(FEEDS), count=st.integers(0, 5))
    def resume(self, number, kind, count):
        """In the same feed, or in a new one of this kind."""
        candidates = [epochs for epochs in self.feeds if epochs.saved]
        old = epochs = candidates[number % len(candidates)]
        state, epoch, batch, values = old.saved
        if any(each.data is not data for each, data in zip(old.datasets, old.data)):
            return
        if kind:
            epochs = Epochs(kind, old.datasets, old.by_variable, old.options, old.seen)
        if not all(np.array_equal(each.values, then) for each, then in zip(epochs.sources, values)):
            with pytest.raises(gpuslab.GpuslabError, match="holds other values"):
                epochs.feed.load_state_dict(json.loads(state))
            return
        epochs.feed.load_state_dict(json.loads(state))
        epochs.loop, epochs.epoch, epochs.batch, epochs.handed_out = None, epoch, batch, []
        self.feeds[self.feeds.index(old)] = epochs
        self.advance(self.feeds.index(epochs), count)

    @precondition(with_feeds)
    @rule(number=which, closes=st.booleans())
    def drop_feed(self, number, closes):
        epochs = self.feeds.pop(number % len(self.feeds))
        if closes:
            epochs.feed.close()

    @precondition(lambda self: len(self.datasets) > 1)
    @rule(number=which, collects=st.booleans())
    def drop_dataset(self, number, collects):
        self.datasets.pop(number % len(self.datasets))
        self.scanned = self.permuted = None
        if collects:
            gc.collect()

    @invariant()
    def what_was_handed_out_stays(self):
        CHECKED["steps"] += 1
        for result, expected in self.results:
            assert_same(result, expected)
        for epochs in self.feeds:
            epochs.check_handed_out()


@pytest.mark.timeout(1800 + 60 * MINUTES)
def test_any_mix_of_uses():
    phases = [hypothesis.Phase.generate]  # shrinking takes minutes, and a fault between threads doesn't repeat
    count, deadline = 60 if MINUTES else examples(24), time.monotonic() + 60 * MINUTES
    settings = hypothesis.settings(max_examples=count, stateful_step_count=50, derandomize=False, phases=phases)
    first = int(os.environ.get("GPUSLAB_TEST_SEED", "0"))
    for seed in itertools.count(first):
        run_state_machine_as_test(hypothesis.seed(seed)(lambda: Machine()), settings=settings)
        print(f"seed {seed} passed; so far {dict(CHECKED)}", flush=True)
        # A seed's few programs differ between Hypothesis's versions, and may have no feed.
        is_enough = min(CHECKED[name] for name in ("results", "batches", "updates")) > 20
        if time.monotonic() > deadline and (is_enough or seed > first + 5):
            break
    assert is_enough
