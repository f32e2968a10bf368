"""weights=, epoch_size= and steps() on the device, and under checkpoints."""

import contextlib

import numpy as np
import pytest

import gpuslab
from tests.support import FORMATS, Spent, assert_same, ragged
from tests.support.feeds import BUDGETS, IDS, SMALL, X, assert_serves, reader
from tests.support.framework import theano, theano_only

pytestmark = pytest.mark.graph

WEIGHTS = np.where(IDS > 990, 100, IDS % 3)


def assert_same_steps(feed, expected, read, n):
    for i, arrays in zip(feed.steps(n), list(expected.steps(n))):
        for actual, wanted in zip(read(i), arrays):
            assert_same(actual, wanted)
    assert feed.state_dict() == expected.state_dict()


@BUDGETS
@pytest.mark.parametrize(
    "options",
    [
        {"weights": WEIGHTS},
        {"weights": WEIGHTS, "rows": IDS[500:], "shuffle": False},
        {"epoch_size": 70, "shard": (1, 2)},
    ],
    ids=["weights", "subset in order", "short epochs"],
)
def test_the_same_batches_at_any_budget(tmp_path, memory, options):
    gpuslab.configure(memory=memory)
    feed = gpuslab.Feed(IDS, FORMATS["hdf5, gzip"](tmp_path, X), **SMALL, **options)
    expected, read = gpuslab.batches(IDS, X, **SMALL, **options), reader(feed)
    for n in 5, len(feed) + 1, 2 * len(feed) - 6 % len(feed):
        assert_same_steps(feed, expected, read, n)
    assert_serves(feed, expected, read)
    assert gpuslab.stats().slab_bytes_peak <= memory


@pytest.mark.parametrize("sizes", [SMALL, {"batch_size": 1500, "epoch_size": 4000}])
def test_an_array_that_fits_is_uploaded_once(tmp_path, sizes):
    feed, spent = gpuslab.Feed(FORMATS["npy"](tmp_path, X), IDS.astype("uint8"), weights=WEIGHTS, **sizes), Spent()
    read = reader(feed)
    for i in feed.steps(4 * len(feed)):
        assert_same(read(i)[0], X[feed.rows(i)])
    assert spent.bytes_uploaded <= X.nbytes + 5 * 4000  # the CPU keeps no copy of an ndarray


def test_a_change_to_a_borrowed_array_shows():
    gpuslab.configure(memory=100_000)
    data = X.copy()
    feed = gpuslab.Feed(data, weights=WEIGHTS, **SMALL)
    read = reader(feed)
    for _ in range(3):
        for i in feed.steps(5):
            assert_same(read(i)[0], data[feed.rows(i)])
        data += 1


def sequences():
    return gpuslab.sequences(ragged(IDS[:60] % 17 + 1, (3,)))


def test_sequences():
    options = {"batch_size": 8, "weights": WEIGHTS[:60], "epoch_size": 30}
    feed = gpuslab.Feed(sequences(), **options)
    assert_same_steps(feed, gpuslab.batches(sequences(), **options), reader(feed), 11)


@theano_only
def test_check_advises_what_fits_any_draw():
    def compiled(**options):
        feed = gpuslab.Feed(sequences(), batch_size=30, weights=IDS[:60] == 16, **options)
        states = theano.tensor.dot(feed.batch[0], theano.shared(np.ones((3, 1000), "float32")))
        return feed, theano.function([feed.index], states.sum())

    feed, function = compiled()
    with pytest.raises(MemoryError, match="Use max_tokens") as refusal:
        feed.check(function, memory="800kB")
    feed, function = compiled(max_tokens=refusal.value.max_tokens)
    assert feed.check(function, memory="800kB").peak_bytes <= 800_000


class Run:
    """Rounds of 4 steps over epochs of 3 batches."""

    def __init__(self, directory, **options):
        self.feed = gpuslab.Feed(X, batch_size=8, weights=WEIGHTS, epoch_size=20)
        self.total = theano.shared(np.zeros(6, "float32"), name="total")
        update = self.total * np.float32(0.9) + self.feed.batch[0].sum(0)
        self.train = theano.function([self.feed.index], updates=[(self.total, update)])
        self.checkpoint = gpuslab.Checkpoint(directory, [self.train], self.feed, **options)

    def finish(self, at=lambda place: None):
        while self.checkpoint.steps < 12:
            for i in self.feed.steps(4 - self.checkpoint.steps % 4):
                at(f"before {i}")
                self.train(i)
                self.checkpoint.step()
                at(f"after {i}")
        for i in self.feed:
            self.train(i)
        return self.total.get_value().tolist()


@theano_only
@pytest.mark.parametrize("place", ["before 2", "after 2", "before 3", "after 3", "after 11"])
@pytest.mark.parametrize("saves", ["at each step", "after the error"])
def test_a_checkpoint_resumes_exactly(tmp_path, place, saves):
    def stop_at(now):
        if now == place:
            raise KeyboardInterrupt

    run = Run(tmp_path, every_steps=1 if saves == "at each step" else None)
    is_refused = saves == "after the error" and place.startswith("before")  # a batch is out
    refusal = pytest.warns(gpuslab.GpuslabWarning, match="No checkpoint") if is_refused else contextlib.nullcontext()
    with refusal, contextlib.suppress(KeyboardInterrupt):
        try:
            run.finish(stop_at)
        finally:
            if saves == "after the error":
                run.checkpoint.save()
    resumed = Run(tmp_path)
    assert resumed.checkpoint.restore() != is_refused
    assert resumed.checkpoint.steps == (0 if is_refused else run.checkpoint.steps)
    assert resumed.finish() == Run(tmp_path / "unbroken").finish()


@theano_only
def test_an_interrupt_between_two_calls_of_steps_saves_the_last_step(tmp_path):
    run = Run(tmp_path)
    for i in run.feed.steps(4):
        run.train(i)
        run.checkpoint.step()
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        run.checkpoint.save()
    resumed = Run(tmp_path)
    assert (resumed.checkpoint.restore(), resumed.checkpoint.steps) == (True, 4)
    assert resumed.finish() == Run(tmp_path / "unbroken").finish()
