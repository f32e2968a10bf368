"""Lazy operations on the way to a function: NumPy's values, from bytes on the bus."""

import pickle

import numpy as np
import pytest

import gpuslab
from tests.support import Spent, assert_same, examples, read_only, run_python, sample, write_npy
from tests.support.chains import chained
from tests.support.feeds import assert_serves, reader
from tests.support.framework import DEVICE, theano

pytestmark = pytest.mark.graph

T = theano.tensor
DATA = read_only(sample((200, 5, 4, 3), "uint8"))
MEAN = read_only(sample((3, 5, 4)))


def prepared(a):
    return np.concatenate([a, a[:40, :, ::-1]]).transpose(0, 3, 1, 2).astype("float32") / 255 - MEAN


def mirrored(a):
    """The parts have different means, since that is mirrored too."""
    x = a.transpose(0, 3, 1, 2) / np.float32(255) - MEAN
    return np.concatenate([x, x[:40, ..., ::-1]])


PREPARATIONS = pytest.mark.parametrize("prepare", [prepared, mirrored])


@pytest.fixture
def array(tmp_path):
    return gpuslab.open(write_npy(tmp_path, DATA))


def assert_bytes_crossed(spent, n_values):
    """What is read ahead counts too, but float32 would take four times as much."""
    assert spent.bytes_uploaded <= 2 * n_values and (DEVICE == "cpu" or spent.bytes_uploaded)


@pytest.mark.parametrize("memory", [10_000, 1_000_000])
@PREPARATIONS
def test_load(array, prepare, memory):
    wanted = prepare(DATA)
    gpuslab.configure(memory=memory)
    x, i, rows = gpuslab.load(prepare(array)), T.lscalar(), T.lvector()
    sliced, spent = theano.function([i], x[i : i + 8]), Spent()
    for start in range(0, 240, 8):
        assert_same(sliced(start), wanted[start : start + 8])
    assert_bytes_crossed(spent, wanted.size)
    assert_same(pickle.loads(pickle.dumps(sliced))(3), wanted[3:11])

    x.set_value(prepare(array) * 2)
    picked, spent = theano.function([rows], x[:, ::-1][rows]), Spent()
    for some in np.random.RandomState(0).permutation(240).reshape(-1, 8):
        assert_same(picked(some), wanted[some, ::-1] * 2)
    assert_bytes_crossed(spent, wanted.size)

    x.set_value(prepare(array))
    spent = Spent()
    np.testing.assert_allclose(x.sum(0).eval(), wanted.sum(0), rtol=1e-4)
    assert_bytes_crossed(spent, wanted.size)
    assert_same(x.get_value(), wanted)


@pytest.mark.parametrize("memory", [10_000, 1_000_000])
@PREPARATIONS
def test_feed(array, prepare, memory):
    wanted = prepare(DATA)
    gpuslab.configure(memory=memory)
    feed, spent = gpuslab.Feed(prepare(array), batch_size=16), Spent()
    read = reader(feed)
    for i in feed:
        assert_same(read(i)[0], wanted[feed.rows(i)])
    assert_bytes_crossed(spent, wanted.size)


def test_a_feed_serves_what_batches_does(array):
    arrays = np.arange(100), (array / 255).subset(np.arange(200)[::-2]), 1 - array[:100, 0].astype("int32")
    options = {"batch_size": 16, "block_rows": 5, "window_rows": 40}
    assert_serves(gpuslab.Feed(*arrays, **options), gpuslab.batches(*arrays, **options))


@PREPARATIONS
def test_crops_are_of_the_finished_values(array, prepare):
    wanted = prepare(DATA)
    arrays = prepare(array), np.arange(240)
    options = {"batch_size": 16, "augment": gpuslab.RandomCrop(3, flip=True, pad=1, channels="first")}
    feed, spent = gpuslab.Feed(*arrays, **options), Spent()
    read = reader(feed)
    for i, (expected, _) in zip(feed, gpuslab.batches(*arrays, **options)):
        assert_same(read(i)[0], expected)
    assert_bytes_crossed(spent, wanted.size)


@PREPARATIONS
def test_a_feed_is_estimated(array, prepare):
    wanted = prepare(DATA)
    if theano.__name__ != "theano" or not theano.__version__.startswith("1.0"):
        pytest.skip("estimates need Theano")
    feed = gpuslab.Feed(prepare(array), batch_size=16)
    assert feed.check(reader(feed), 0, memory="1GB").peak_bytes >= wanted[:16].nbytes


def test_windows(array):
    for prepare in (prepared, lambda a: np.concatenate([a / 2, a / 4]).astype("float32")):
        feed = gpuslab.Feed(gpuslab.windows(prepare(array), 3), batch_size=64)
        read = reader(feed)
        for i in feed:
            assert_same(read(i)[0], prepare(DATA)[feed.rows(i)[:, None] + np.arange(3)])


def test_patches_of_values_with_a_mean_for_each_pixel(array):
    feed = gpuslab.Feed(gpuslab.windows(prepared(array), (2, 3), axis=(0, 3)), batch_size=478, shuffle=False)
    expected = np.stack([prepared(DATA)[k : k + 2, ..., j : j + 3] for k in range(239) for j in range(2)])
    read = reader(feed)
    assert_same([read(i)[0] for i in feed], [expected])


def test_random_chains(array):
    x, i = gpuslab.load(np.zeros((1, 1))), T.lscalar()
    rest = theano.function([i], x[i:])
    for seed in range(examples(40)):
        lazy, expected = (each.reshape(len(each), -1).astype("float64") for each in chained(seed, array, DATA, 4))
        x.set_value(lazy)
        assert_same(rest(1), expected[1:])


def test_a_result_is_a_parameter_like_any_other(array):
    p = gpuslab.load(array.astype("float32").reshape(200, -1))
    before, rows = p.get_value(), T.lvector()
    for v in (theano.shared(p.get_value() * 0.0, borrow=True), gpuslab.load(p.get_value() * 0.0)):
        updates = [(v, T.inc_subtensor(v[rows], 1)), (p, T.inc_subtensor(p[rows], 1))]
        theano.function([rows], updates=updates)([3])
        assert v.get_value().sum() == 60
    assert_same(before, DATA.reshape(200, -1).astype("float32"))
    assert p.get_value().sum() == DATA.sum() + 120


def test_a_join_of_different_parts_after_more_operations(array):
    x, i = gpuslab.load(np.zeros((1, 1))), T.lscalar()
    rest = theano.function([i], x[i:])
    for seed in range(examples(20)):
        pair = chained(seed, mirrored(array), mirrored(DATA), 3)
        lazy, expected = (each.reshape(len(each), -1).astype("float64") for each in pair)
        x.set_value(lazy)
        assert_same(rest(1), expected[1:])
        assert_same(rest(len(expected)), expected[:0])


def test_shared_under_auto(tmp_path):
    program = f"""
        import gpuslab.auto, numpy as np
        from tests.support.framework import theano
        path, i = {str(write_npy(tmp_path, DATA))!r}, theano.tensor.lscalar()
        x = theano.shared(gpuslab.open(path).astype("float32") / 255)
        rows = theano.function([i], x[i : i + 5])(3)
        print(np.array_equal(rows, np.load(path)[3:8].astype("float32") / 255), gpuslab.stats().bytes_read)
    """
    assert run_python(program, GPUSLAB_AUTO_MIN="1KB").split() == ["True", str(DATA[:5].nbytes)]


@pytest.mark.parametrize("first", ["", "import gpuslab.auto", "import tests.support.framework"])
def test_shared_before_any_dataset(first):
    program = f"""
        {first}
        import gpuslab, numpy as np
        halves = gpuslab.open(np.arange(3)) / 2
        from tests.support.framework import theano
        x = theano.shared(halves, borrow=True)
        print(x.ndim, x.dtype, *x.get_value())
    """
    assert run_python(program).split() == ["1", "float64", "0.0", "0.5", "1.0"]
