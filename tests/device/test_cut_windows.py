"""Windows in a graph: a source that fits is uploaded once, and they are cut on the device."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuslab
from tests.support import FORMATS, Spent, assert_same, examples, read_only, run_python, sample, slow, write_npy
from tests.support.feeds import assert_serves
from tests.support.framework import T, theano
from tests.support.windowings import by_numpy, slices_of, windowings

pytestmark = pytest.mark.graph

SERIES = read_only(sample((400, 6)))


def picker(variable):
    rows = T.lvector()
    return theano.function([rows], variable[rows])


def fetched(windows, rows):
    """What a compiled function would get, with none to compile."""
    from gpuslab.device.backends.choice import backend_for

    return np.asarray(gpuslab.load(windows)._dataset.fetch(backend_for(), rows, lambda: None))


@pytest.mark.parametrize("dtype", ["u1", slow("i2"), "f4", slow("i8")])
def test_any_cut(dtype):
    gpuslab.configure(memory="64MB")
    shapes = [(7, 4, 3, 5, 4, 3), (6, 4, 3, 5, 4, 3)]

    @settings(max_examples=examples(60))
    @given(windowings(shapes[1]), st.data())
    def check(how, data):
        longer = [length + 2 * (axis in np.array(how["axis"]) % 6) for axis, length in enumerate(shapes[1])]
        others = [shapes[0], longer] if 0 in np.array(how["axis"]) % 6 else [shapes[1], longer]
        arrays = [read_only(sample(shape, dtype, seed)) for seed, shape in enumerate([shapes[1], *others])]
        expected = np.concatenate([by_numpy(array, **how) for array in arrays])
        index = slices_of(data.draw, expected.shape)
        if expected[index].size:
            rows = np.random.RandomState(0).randint(len(expected[index]), size=40)
            assert_same(fetched(gpuslab.windows(arrays, **how)[index], rows), expected[index][rows])

    check()


@pytest.mark.parametrize("name", ["read-only ndarray", "hdf5, gzip"])
def test_a_source_that_fits_is_uploaded_once(tmp_path, name):
    gpuslab.configure(memory=40_000)  # the windows take 217,000
    windows, expected = gpuslab.windows(FORMATS[name](tmp_path, SERIES), 24), by_numpy(SERIES, 24)
    x, spent = gpuslab.load(windows), Spent()
    pick = picker(x)
    for rows in np.array_split(np.random.RandomState(0).permutation(len(expected)), 30):
        assert_same(pick(rows), expected[rows])
    feed = gpuslab.Feed(x, batch_size=8)
    read = theano.function([feed.index], feed.batch[0])
    for _ in range(2):
        for i in feed:
            assert_same(read(i), expected[feed.rows(i)])
    assert spent.bytes_uploaded == SERIES.nbytes
    assert gpuslab.stats().slab_bytes_peak <= 40_000


def test_one_look_uploads_its_own_windows_only(tmp_path):
    tokens, spent = np.arange(100_000, dtype="i4"), Spent()
    assert_same(picker(gpuslab.load(gpuslab.windows(write_npy(tmp_path, tokens), 16)))([5]), [tokens[5:21]])
    assert spent.bytes_uploaded == 64


@pytest.mark.parametrize("memory", [6000, 14_000, 100_000], ids=["streams", "one source fits", "fits"])
def test_inputs_and_targets_at_any_budget(tmp_path, memory):
    gpuslab.configure(memory=memory)
    series = gpuslab.open(FORMATS["zarr 2"](tmp_path, SERIES))
    arrays = np.arange(386), gpuslab.windows(series[:-3], 12), gpuslab.windows(series[12:], 3)
    feed, expected = gpuslab.Feed(*arrays, batch_size=8), gpuslab.batches(*arrays, batch_size=8)
    assert_serves(feed, expected)
    gpuslab.configure(memory=6000)
    assert_serves(feed, expected)
    x, i = gpuslab.load(arrays[1]), T.lscalar()
    batch = theano.function([i], x[8 * i : 8 * i + 8])
    assert_same(np.concatenate([batch(k) for k in range(49)]), by_numpy(SERIES[:-3], 12))


def test_whole_sets_dtypes_set_value_and_pickles(tmp_path):
    gpuslab.configure(memory=40_000)
    expected = by_numpy(SERIES, 24)
    x = gpuslab.load(gpuslab.windows(write_npy(tmp_path, SERIES.astype("f8")), 24), dtype="float32")
    np.testing.assert_allclose(x[:, 20:].mean(0).eval(), expected[:, 20:].mean(0), 1e-5)
    pick = picker(x)
    assert_same(pickle.loads(pickle.dumps(x)).get_value(), expected)
    for value in (expected[:40] + 1, gpuslab.windows(SERIES.astype("u1") + 2, 24), gpuslab.windows(SERIES[::-1], 24)):
        x.set_value(value)
        assert_same(pick([7, 0, 30]), value[[7, 0, 30]].astype("f4"))


def test_a_change_of_a_borrowed_source_shows():
    gpuslab.configure(memory=40_000)
    arrays = [SERIES[:50].copy(), SERIES[50:].copy()]
    x = gpuslab.load(gpuslab.windows(arrays, 24))
    feed, pick = gpuslab.Feed(x, batch_size=16), picker(x)
    read = theano.function([feed.index], feed.batch[0])
    for step, i in enumerate(feed):
        expected = np.concatenate([by_numpy(array, 24) for array in arrays])
        assert_same(read(i), expected[feed.rows(i)])
        arrays[1][step * 13 % 350] += 1
        assert_same(pick(np.arange(27, 354, 9)), by_numpy(arrays[1], 24)[::9])
        arrays[step % 2][step % 50] += 1


def test_a_copy_that_is_asked_for_is_one():
    array = SERIES.copy()
    private, borrowed = (gpuslab.load(gpuslab.windows(array, 24), borrow=flag) for flag in (False, True))
    before = borrowed.get_value()
    array += 1
    assert_same(picker(private)([3]), [SERIES[3:27]])
    assert_same(before[:], by_numpy(SERIES, 24))
    assert_same(picker(borrowed)([3]), [array[3:27]])


def test_the_plan_is_what_a_feed_holds():
    windows = gpuslab.windows(SERIES, 24)
    fitting, streaming = (gpuslab.plan(windows, memory=n, reserve=0, batch_size=8) for n in (40_000, 9000))
    assert (fitting.fits, fitting.dataset_bytes, streaming.fits) == (True, SERIES.nbytes, False)
    gpuslab.configure(memory=fitting.budget_bytes)
    list(gpuslab.Feed(windows, batch_size=8))
    assert gpuslab.stats().slab_bytes_peak == fitting.slab_bytes


def test_a_feed_notices_a_change_that_a_function_has_met_first():
    gpuslab.configure(memory="10MB")
    array = read_only(SERIES)
    x = gpuslab.load(gpuslab.windows(array, 24))
    feed, pick = gpuslab.Feed(x, batch_size=16), picker(x)
    read = theano.function([feed.index], feed.batch[0])
    for step, i in enumerate(feed):
        assert_same(read(i), by_numpy(array, 24)[feed.rows(i)])
        if step == 2:
            array.flags.writeable = True
            array += 1000
            pick(np.arange(4))


def test_a_value_that_is_never_served_may_not_fit_the_dtype(tmp_path):
    gpuslab.configure(memory="1MB")
    series = np.append(np.arange(1002.0), np.nan)
    windows = gpuslab.load(gpuslab.windows(read_only(series), 100, step=10), dtype="int32")
    assert_same(picker(windows)([0, 90]), by_numpy(series, 100, 10)[[0, 90]].astype("i4"))
    feed = gpuslab.Feed(gpuslab.open(write_npy(tmp_path, series), dtype="i4"), batch_size=64, weights=series == series)
    read = theano.function([feed.index], feed.batch[0])
    for i in feed:
        assert_same(read(i), feed.rows(i).astype("i4"))


def test_a_feed_of_more_files_than_may_be_open(tmp_path):
    for number in range(300):
        np.save(tmp_path / f"{number}.npy", np.full((6, 6 + number % 40), number, "f4"))
    program = """
        import resource, sys, gpuslab
        from tests.support.framework import theano
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        feed = gpuslab.Feed(gpuslab.windows([f"{sys.argv[1]}/{k}.npy" for k in range(300)], (4, 4)), batch_size=512)
        print(sum(len(feed.rows(i)) for i in feed))
    """
    assert int(run_python(program, tmp_path)) == sum(3 * (3 + number % 40) for number in range(300))
