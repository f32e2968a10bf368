"""Feed gives a Theano function the batches that `batches` gives NumPy."""

import gc
import itertools
import signal

import numpy as np
import pytest

import gpuslab
from gpuslab.device.ledger import ledger
from tests.support import (
    FORMATS,
    Spent,
    assert_same,
    read_only,
    slow,
    threads_left,
    wait_for_workers,
    write_npy,
)
from tests.support.feeds import BUDGETS, IDS, SMALL, N, X, assert_serves, reader
from tests.support.framework import DEVICE, IS_THEANO, T, at_once, theano
from tests.support.slicing import one_pass, slicer

pytestmark = pytest.mark.graph


@BUDGETS
@pytest.mark.parametrize("name", ["ndarray", slow("read-only ndarray"), "hdf5, gzip"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False},
        {"drop_last": True, "shard": (1, 3)},
        {"rows": IDS[::-3], "shuffle": False},
        {"rows": IDS // 2},
    ],
    ids=["shuffled", "in order", "shard", "subset", "repeats"],
)
def test_the_same_batches_at_any_budget(tmp_path, memory, name, options):
    gpuslab.configure(memory=memory)
    feed = gpuslab.Feed(IDS, FORMATS[name](tmp_path, X), **SMALL, **options)
    expected, read = gpuslab.batches(IDS, X, **SMALL, **options), reader(feed)
    assert gpuslab.stats().device_allocations == 0
    for epoch in range(3):
        assert (feed.epoch, len(feed)) == (epoch, len(expected))
        spent = Spent()
        assert_serves(feed, expected, read)
    assert spent.device_allocations == 0
    assert 0 < gpuslab.stats().slab_bytes_peak <= memory


@pytest.mark.parametrize("optimizer", ["fast_compile", None])
def test_other_optimizers(optimizer):
    feed = gpuslab.Feed(IDS, X, **SMALL)
    assert_serves(feed, gpuslab.batches(IDS, X, **SMALL), reader(feed, mode=theano.compile.Mode(optimizer=optimizer)))


def test_training_matches_theano_shared_and_uses_no_python_op(tmp_path):
    gpuslab.configure(memory=20_000)
    x, t, v = T.matrix(), T.vector(), T.lvector()

    def trainer(inputs, data, targets):
        weights = theano.shared(np.zeros(6, "f4"))
        cost = T.sqr((x * weights).sum(1) / 100 - t).mean()
        updates = {weights: weights - 0.1 * T.grad(cost, weights)}
        return theano.function(inputs, cost, updates=updates, givens={x: data, t: targets})

    feed = gpuslab.Feed(gpuslab.load(write_npy(tmp_path, X))[:-100], X[:-100, 0], **SMALL)
    ours = trainer([feed.index], *feed.batch)
    plain = trainer([v], theano.shared(X)[v], theano.shared(X[:, 0].copy())[v])
    losses = np.array([(ours(i), plain(feed.rows(i))) for i in feed])
    np.testing.assert_allclose(losses[:, 0], losses[:, 1], rtol=1e-5)
    assert losses[-1, 0] < losses[0, 0] / 2
    assert all(type(node.op).__module__.startswith(theano.__name__) for node in ours.maker.fgraph.apply_nodes)
    assert not IS_THEANO or all(hasattr(thunk, "cthunk") for thunk in reader(feed).fn.thunks)


def test_what_fits_is_uploaded_once_in_its_stored_dtype(tmp_path):
    gpuslab.configure(memory=20_000)
    feed = gpuslab.Feed(gpuslab.open(write_npy(tmp_path, X.astype("uint8")), dtype="float32"), **SMALL)
    read = reader(feed)
    for i in itertools.chain(feed, feed, feed):
        assert_same(read(i)[0], X[feed.rows(i)])
    assert gpuslab.stats().bytes_uploaded == gpuslab.stats().bytes_read == X.size


@pytest.mark.parametrize("first", ["slices", "the feed"])
def test_a_feed_shares_the_slab_of_its_variable(tmp_path, first):
    gpuslab.configure(memory=2 * X.nbytes)
    x = gpuslab.load(write_npy(tmp_path, X))
    feed, rows = gpuslab.Feed(read_only(IDS.astype("int16")), x, **SMALL), slicer(x)
    passes = [
        lambda: assert_same(one_pass(rows, N), X),
        lambda: [assert_same(read(i)[1], X[feed.rows(i)]) for i in feed],
    ]
    read = reader(feed)
    for run in passes if first == "slices" else passes[::-1]:
        run()
    assert gpuslab.stats().bytes_uploaded == X.nbytes + 2 * N


def test_a_feed_sees_a_change_to_rows_that_slices_made_resident():
    data = read_only(X)
    x = gpuslab.load(data, memory=2 * X.nbytes)
    one_pass(slicer(x), N)
    data.flags.writeable = True
    data += 1
    feed = gpuslab.Feed(x, **SMALL)
    read = reader(feed)
    for i in feed:
        assert_same(read(i)[0], data[feed.rows(i)])


def test_the_first_epoch_of_a_feed_that_fits_is_read_ahead(tmp_path):
    gpuslab.configure(memory=2 * X.nbytes)
    loop = iter(gpuslab.Feed(write_npy(tmp_path, X), **SMALL))
    next(loop)
    wait_for_workers()
    assert gpuslab.stats().bytes_read >= gpuslab.stats().bytes_uploaded + X[:100].nbytes


@pytest.mark.parametrize("shuffle", [False] if DEVICE == "cpu" else [False, True])
def test_a_part_stays(tmp_path, shuffle):
    gpuslab.configure(memory=X.nbytes // 2)
    feed = gpuslab.Feed(write_npy(tmp_path, X), batch_size=10, shuffle=shuffle)
    list(feed)
    spent = Spent()
    list(feed)
    assert spent.bytes_uploaded < 0.7 * X.nbytes


@BUDGETS
@pytest.mark.parametrize("data", [X, X.copy()], ids=["read-only", "writable"])
def test_an_old_index_never_gives_other_rows(memory, data):
    gpuslab.configure(memory=memory)
    feed = gpuslab.Feed(IDS, data, **SMALL)
    read = reader(feed)
    with pytest.raises(AssertionError, match="not in the feed's slab"):
        read(0)
    rows = {i: feed.rows(i) for i in feed}
    assert_same(read(31)[0], rows[31])
    for i in (0, -1, 32):
        with pytest.raises(AssertionError, match="not in the feed's slab"):
            read(i)
    next(iter(feed))
    for i in rows:
        with pytest.raises(AssertionError, match="not in the feed's slab"):
            read(i)
        with pytest.raises(gpuslab.GpuslabError, match="not in the feed's slab"):
            feed.rows(i)


@BUDGETS
def test_break_and_resume(memory):
    gpuslab.configure(memory=memory)
    feed, expected = gpuslab.Feed(IDS, X, **SMALL), list(gpuslab.batches(IDS, X, **SMALL))
    read = reader(feed)
    for _ in itertools.islice(feed, 5):
        state = feed.state_dict()
    assert_serves(feed, expected[5:], read)
    next(iter(feed))
    feed.load_state_dict(state)
    assert_serves(feed, expected[5:], read)


@pytest.mark.parametrize("data", [X, X.copy()], ids=["read-only", "writable"])
def test_slabs(data):
    gpuslab.configure(memory=30_000)
    feed, expected = gpuslab.Feed(IDS, data, **SMALL), list(gpuslab.batches(IDS, X, **SMALL))
    read, whole = reader(feed), theano.function([], feed.slab[1])
    next(iter(feed))
    seen = []
    for indices in feed.slabs():
        assert_same(whole(), np.concatenate([expected[i][1] for i in indices]))
        for i in reversed(indices):
            assert_same(read(i)[1], expected[i][1])
        seen.append(indices)
    assert [i for indices in seen for i in indices] == list(range(1, 32))
    assert max(map(len, seen)) > 1
    assert feed.epoch == 1


@pytest.mark.parametrize("data", [X, X.copy()], ids=["read-only", "writable"])
def test_a_kept_batch_outlives_refills(data):
    gpuslab.configure(memory=20_000)
    feed = gpuslab.Feed(data, **SMALL)
    batch = feed.batch[0].transfer("cpu" if DEVICE == "cpu" else None)
    once = theano.function([feed.index], theano.Out(batch, borrow=True))
    i = next(iter(feed))
    kept, rows = once(i), feed.rows(i)
    list(feed)
    assert_same(kept, X[rows])


class TestTransform:
    def test_the_slab_follows_shape_and_dtype(self):
        def crop(ids, x, rng):
            start = rng.integers(3)
            return ids, x.reshape(-1, 2, 3)[:, ::-1, start : start + 1].astype("int16")

        gpuslab.configure(memory=20_000)
        feed = gpuslab.Feed(IDS, X, transform=crop, **SMALL)
        assert (feed.batch[1].ndim, feed.batch[1].dtype) == (3, "int16")
        assert_serves(feed, gpuslab.batches(IDS, X, transform=crop, **SMALL))

    @pytest.mark.timeout(300)
    @pytest.mark.skipif(DEVICE != "cpu", reason="only one thread may use a GPU")
    def test_one_that_calls_a_function_on_a_dataset(self, tmp_path):
        gpuslab.configure(threads=1)  # a Theano function can't run twice at once
        take = theano.function([v := T.lvector()], gpuslab.load(write_npy(tmp_path, X))[v])
        feed = gpuslab.Feed(IDS, transform=lambda ids, rng: (ids, take(ids)), **SMALL)
        assert_serves(feed, gpuslab.batches(IDS, X, **SMALL))

    def test_a_shape_that_varies_is_refused(self):
        with pytest.raises(gpuslab.GpuslabError, match="same row shapes"):
            list(gpuslab.Feed(X, transform=lambda x, rng: x[:, : rng.integers(1, 6)], **SMALL))


@BUDGETS
def test_an_array_changed_between_epochs(memory):
    gpuslab.configure(memory=memory)
    data = X.copy()
    feed = gpuslab.Feed(data, **SMALL)
    read = reader(feed)
    for _ in range(3):
        for i in feed:
            assert_same(read(i)[0], data[feed.rows(i)])
        data += 1


@BUDGETS
@pytest.mark.parametrize("every", [1, 11])
@pytest.mark.parametrize("transform", [None, lambda x, rng: x], ids=["plain", "transformed"])
def test_an_array_changed_within_an_epoch(memory, every, transform):
    gpuslab.configure(memory=memory)
    data = X.copy()
    feed = gpuslab.Feed(data, transform=transform, **SMALL)
    read, expected = reader(feed), gpuslab.batches(IDS, **SMALL)
    for i, (rows,) in zip(itertools.chain(feed, feed), itertools.chain(expected, expected)):
        assert_same(read(i)[0], data[rows])
        if i % every == 0:
            data[i::40, i % 6] += 1


def test_an_array_that_fits_stays_once_it_is_marked_read_only():
    gpuslab.configure(memory=2 * X.nbytes)
    data = X.copy()
    feed = gpuslab.Feed(data, **SMALL)
    for _ in feed:
        data += 1
    data.flags.writeable = False
    list(feed)
    spent = Spent()
    list(feed)
    assert spent.bytes_uploaded == 0


def test_a_state_follows_set_value():
    x = gpuslab.load(X)
    feed = gpuslab.Feed(x, **SMALL)
    before = feed.state_dict()
    x.set_value(X + 1)
    assert feed.state_dict() == gpuslab.batches(X + 1, **SMALL).state_dict()
    with pytest.raises(gpuslab.GpuslabError, match="holds other values"):
        feed.load_state_dict(before)


def test_a_plain_shared_variable_is_refused():
    with pytest.raises(gpuslab.GpuslabError, match="get_value"):
        gpuslab.Feed(theano.shared(X), **SMALL)


def test_a_subset_takes_no_slab_for_rows_that_it_lacks(tmp_path):
    gpuslab.configure(memory=X.nbytes // 2)
    list(gpuslab.Feed(write_npy(tmp_path, X), rows=IDS[-100:], **SMALL))
    assert gpuslab.stats().slab_bytes_peak <= X[-100:].nbytes


def test_set_value_is_not_ignored():
    x = gpuslab.load(X)
    feed = gpuslab.Feed(x[:-10], **SMALL)
    x.set_value(X + 1)
    with pytest.raises(gpuslab.GpuslabError, match="Make a new feed"):
        list(feed)


def test_set_value_in_mid_epoch_mixes_no_rows():
    gpuslab.configure(memory=4000)
    x = gpuslab.load(X)
    feed = gpuslab.Feed(x, **SMALL)
    read = reader(feed)
    with pytest.raises(gpuslab.GpuslabError, match="Make a new feed"):
        for i in feed:
            x.set_value(X + 1)
            assert_same(read(i)[0], X[feed.rows(i)])


def test_beside_a_dataset_that_takes_the_whole_budget(tmp_path):
    gpuslab.configure(memory=X.nbytes)
    feed, validate = gpuslab.Feed(X, **SMALL), theano.function([], at_once(gpuslab.load(write_npy(tmp_path, X + 1))))
    read = reader(feed)
    for i in feed:
        assert_same(validate(), X + 1)
        assert_same(read(i)[0], X[feed.rows(i)])
    for indices in feed.slabs():
        validate()
        for i in indices:
            assert_same(read(i)[0], X[feed.rows(i)])
    assert gpuslab.stats().slab_bytes_peak <= X.nbytes
    validate()
    with pytest.raises(AssertionError, match="not in the feed's slab"):  # after the loop, the piece gives way
        read(i)


@BUDGETS
@pytest.mark.parametrize("how", ["close", "drop"])
def test_nothing_is_left_behind(tmp_path, memory, how):
    gpuslab.configure(memory=memory)
    feed = gpuslab.Feed(write_npy(tmp_path, X), **SMALL)
    read, last = reader(feed), list(feed)[-1]
    assert threads_left()
    gc.disable()
    try:
        feed.close() if how == "close" else (feed := None)
        assert (threads_left(), ledger().held_bytes()) == ([], 0)
    finally:
        gc.enable()
    with pytest.raises(AssertionError, match="not in the feed's slab"):
        read(last)


@pytest.mark.skipif(DEVICE == "cpu", reason="all is on the host")
@pytest.mark.parametrize("transform", [None, lambda ids, x, rng: (ids, x)], ids=["plain", "transformed"])
def test_a_dataset_on_the_host_stays_there(tmp_path, transform):
    gpuslab.configure(memory=IDS[:32].nbytes)
    feed = gpuslab.Feed(IDS, gpuslab.load(write_npy(tmp_path, X), target="cpu"), transform=transform, **SMALL)
    assert_serves(feed, gpuslab.batches(IDS, X, **SMALL))
    read = theano.function([feed.index], feed.batch[1])
    assert not any("Gpu" in str(node.op) for node in read.maker.fgraph.apply_nodes)


def test_an_array_whose_slab_takes_its_share_back_from_the_other(tmp_path):
    gpuslab.configure(memory=X.nbytes * 3 // 2)
    x, y = map(gpuslab.load, [write_npy(tmp_path, X)] * 2)
    feed = gpuslab.Feed(x, y, batch_size=10, shuffle=False)
    read = reader(feed)
    next(iter(feed))
    ledger().begin_cell()  # a notebook's next cell, whose new dataset makes both give way
    newcomer, rows = slicer(gpuslab.load(X[:8], dtype="float64")), slicer(x)
    newcomer(0, 4), one_pass(rows, N)
    ledger().begin_cell()
    for i in itertools.chain(feed, feed):
        assert_same(read(i), [X[feed.rows(i)]] * 2)


def test_an_interrupt_while_a_transformed_batch_is_compared(monkeypatch):
    feed = gpuslab.Feed(IDS, X.copy(), transform=lambda ids, x, rng: (ids, x), **SMALL)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("gpuslab.epochs.changes.read_samples", lambda *arguments: signal.raise_signal(signal.SIGINT))
        list(feed)
    assert_serves(feed, gpuslab.batches(IDS, X, **SMALL))


def test_a_batch_over_the_budget():
    gpuslab.configure(memory=240)
    with pytest.raises(MemoryError, match="batch_size of at most 10"):
        list(gpuslab.Feed(X, **SMALL))
