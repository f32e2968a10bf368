"""The card reads a user's array where it lies."""

import gc
import multiprocessing
import os
import re
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import theano
import theano.tensor as T

import gpuslab
from gpuslab.device.backends.cuda import page_locks
from tests.device.card_programs import pinned_copy, trainer, unpin
from tests.simulated_card import Card
from tests.support import assert_same, read_only, sample

pytestmark = pytest.mark.graph

N, B = 4000, 100  # a batch is past what the driver takes without a wait
X = sample((N, 256))
KINDS = pytest.mark.parametrize("kind", ["load", "Feed"])


@pytest.fixture
def card():
    gc.collect()
    return Card()


class Training:
    """Its steps return nothing, so the host runs ahead of the card. NumPy does the same beside it."""

    def __init__(self, kind, data, **options):
        self.data, self.expected, i = data, np.zeros(256, "float32"), T.lscalar()
        self.x = gpuslab.load(data, memory=X.nbytes // 4)
        self.feed = gpuslab.Feed(self.x, batch_size=B, **options) if kind == "Feed" else range(len(data) // B)
        batch = self.feed.batch[0] if kind == "Feed" else self.x[i * B : (i + 1) * B]
        self.step, self.weights = trainer([self.feed.index if kind == "Feed" else i], batch)

    def steps(self):
        for index in self.feed:
            self.step(index)
            rows = np.arange(index * B, (index + 1) * B) if isinstance(self.feed, range) else self.feed.rows(index)
            self.expected = self.expected / 2 + self.data[rows].sum(0)
            yield rows

    def epoch(self):
        list(self.steps())
        self.check()

    def check(self):
        assert_same(self.weights.get_value(), self.expected)


def is_kept_from_children(array):
    middle = array.ctypes.data + array.nbytes // 2
    mappings = re.findall(
        r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.S | re.M
    )
    return next(" dc" in flags for start, stop, flags in mappings if int(start, 16) <= middle < int(stop, 16))


@KINDS
@pytest.mark.parametrize("is_writable", [True, False])
def test_the_host_copies_nothing(card, kind, is_writable, monkeypatch):
    data = X.copy() if is_writable else read_only(X)
    training = Training(kind, data)
    training.epoch()
    monkeypatch.setattr("gpuslab.sources.formats.ndarray.MemorySource.read_region", None)
    before = {name: card[name] for name in ("pinned_bytes", "mapped_bytes", "pageable_bytes")}
    training.epoch()
    moved = {name: card[name] - value for name, value in before.items()}
    assert moved["pageable_bytes"] == 0
    share = moved["mapped_bytes" if kind == "Feed" else "pinned_bytes"] / data.nbytes
    assert share == 1 if is_writable else 0.7 < share < 0.9


@KINDS
@pytest.mark.parametrize("made", ["by NumPy", "page-locked by the user", "not lockable", "unaligned"])
def test_a_batch_has_been_read_when_the_call_returns(kind, made):
    data = {
        "by NumPy": X.copy,
        "page-locked by the user": lambda: pinned_copy(X),
        "not lockable": lambda: np.frombuffer(multiprocessing.RawArray("f", X.size), "float32").reshape(X.shape),
        "unaligned": lambda: np.empty(X.size + 1, "float32")[1:].reshape(X.shape),
    }[made]()
    data[...] = X
    training = Training(kind, data)
    for _ in range(2):
        for number, rows in enumerate(training.steps()):
            data[rows] = number
            data[::7] += 1
        training.check()
    if made == "page-locked by the user":
        unpin(data)


@KINDS
def test_an_array_that_is_made_writable_right_after_a_step(kind):
    data = read_only(X)
    training = Training(kind, data)
    training.epoch()
    for number, _ in enumerate(training.steps()):
        if number == 36:
            data.flags.writeable = True
            data += 1
    training.check()


@pytest.mark.parametrize("mode", ["default", "no optimizer", "Python", "no gc", "one output of two", "in a scan"])
def test_each_way_of_calling_waits_for_its_copies(mode):
    data, i = X.copy(), T.lscalar()
    x = gpuslab.load(data)
    first, second = (x[i + shift : i + shift + B].transfer(None) * 1 for shift in (0, B))
    if mode == "in a scan":
        first = theano.scan(lambda k: x[i + k : i + k + B], T.arange(2))[0][0].transfer(None)
    modes = {
        "no optimizer": theano.Mode(optimizer=None),
        "Python": theano.Mode("py", "fast_run"),
        "no gc": theano.Mode("cvm_nogc", "fast_run"),
    }
    function = theano.function([i], [first, second], mode=modes.get(mode))
    for start in range(0, 1000, B):
        results = function(start, output_subset=[0]) if mode == "one output of two" else function(start)
        expected = [data[start + shift :][:B].copy() for shift in (0, B)]
        data += 1
        for result, wanted in zip(results, expected):
            assert_same(result, wanted)


def test_a_function_that_was_compiled_for_a_file_waits_too(tmp_path):
    np.save(tmp_path / "x.npy", X)
    training = Training("load", gpuslab.open(tmp_path / "x.npy"))
    training.data = X.copy()
    training.x.set_value(training.data, borrow=True)
    for rows in training.steps():
        training.data[rows] = -1
    training.check()


def test_theanos_own_copies_still_end_before_they_return(card):
    data = X.copy()
    training, before = Training("load", data), card["pinned_now"]
    training.epoch()
    assert card["pinned_now"] >= before + data.nbytes
    plain = theano.shared(data[1000:3000])
    data[...] = 0
    assert_same(plain.get_value(), X[1000:3000])
    plain.container.data.read(data[:2000])
    assert_same(data[:2000], X[1000:3000])


def test_a_look_locks_nothing_and_slices_share_one_lock(card):
    data, before, i = X.copy(), card["pinned_now"], T.lscalar()
    halves = [theano.function([i], gpuslab.load(half)[i : i + B]) for half in (data[:2000], data[2000:])]
    halves[0](0)
    assert not is_kept_from_children(data)
    for start in range(0, 2000, B):
        assert_same(
            np.concatenate([half(start) for half in halves]),
            data.reshape(2, 2000, -1)[:, start:][:, :B].reshape(2 * B, -1),
        )
    assert data.nbytes <= card["pinned_now"] - before < 1.5 * data.nbytes


def test_a_share_of_the_ram_stays_unlocked(monkeypatch):
    monkeypatch.setattr(page_locks, "total_ram", lambda: X.nbytes)
    training = Training("Feed", read_only(X))
    training.epoch(), training.epoch()
    assert not is_kept_from_children(training.data)


@KINDS
@pytest.mark.parametrize("how", ["dropped", "dropped on another thread", "set_value"])
def test_an_array_that_is_no_longer_used_is_unlocked(kind, how):
    data = X.copy()
    box = [Training(kind, data)]
    box[0].epoch()
    assert is_kept_from_children(data)
    if how == "set_value":
        box[0].x.set_value(X[:10])
    elif how == "dropped":
        box.clear()
    else:
        thread = threading.Thread(target=lambda: (box.clear(), gc.collect()))
        thread.start(), thread.join()
    gc.collect()
    assert not is_kept_from_children(data)


@KINDS
@pytest.mark.parametrize("is_writable", [True, False])
@pytest.mark.parametrize("forked_by", ["this thread", "another thread"])
def test_a_fork_copies_no_locked_memory(card, kind, is_writable, forked_by):
    data, statuses = X.copy() if is_writable else read_only(X), []

    def fork():
        if (child := os.fork()) == 0:
            os._exit(not np.array_equal(data, X))
        statuses.append(os.waitpid(child, 0)[1])

    training, before = Training(kind, data), card["forks_while_locked"]
    training.epoch()
    for number, _ in enumerate(training.steps()):
        if number == 20:
            assert is_kept_from_children(data)
            thread = threading.Thread(target=fork)
            fork() if forked_by == "this thread" else (thread.start(), thread.join())
            assert (statuses, card["forks_while_locked"]) == ([0], before)
    training.check()
    assert is_kept_from_children(data)
    subprocess.run(["true"], check=True)
    training.epoch()


def test_a_download_between_two_locked_arrays_does_not_wait_for_the_card(card):
    """Such a wait would end the overlap of uploads, whenever a step's cost came to lie there."""
    low, between, high = sorted((X.copy() for _ in range(3)), key=lambda array: array.ctypes.data)
    on_card = theano.shared(X).container.data

    def driver_calls():
        before = card["calls"]
        on_card.read(between)
        return card["calls"] - before

    usual, trainings = driver_calls(), [Training("load", array) for array in (low, high)]
    for training in trainings:
        training.epoch()
    assert is_kept_from_children(low) and is_kept_from_children(high)
    assert driver_calls() == usual
