"""Batches along a later axis read and upload only themselves."""

import pickle

import numpy as np
import pytest

import gpuslab
from tests.support import FORMATS, Spent, assert_same, sample, slow, wait_for_workers, write_npy
from tests.support.framework import T, scan, theano

pytestmark = pytest.mark.graph

X = sample((6, 320, 4))
TOKENS = sample((8 * 640 + 3,), "int16")
B, L = 8, 10


def cast(values, dtype):
    return values.astype(dtype)


# Each takes the array and the batch's number.
BATCHES = {
    "time-major": (X, lambda x, i: x[:, i * L : (i + 1) * L]),
    "inputs and targets": (X, lambda x, i: x[:-1, i * L : (i + 1) * L] - x[:, i * L : (i + 1) * L][1:]),
    "one sample": (X, lambda x, i: x[:, i * L]),
    "by numbers": (X, lambda x, i: x[:, np.array([9, 0, 4]) + i * L]),
    "after work": (X, lambda x, i: (x[1:, :, :3] / 4 - X[0, 0, :3]).sum(2)[:, i * L : (i + 1) * L]),
    "transposed": (X[:, :, 0], lambda x, i: x.T[i * L : (i + 1) * L]),
    "last axis": (X.reshape(6, 4, 320), lambda x, i: x[..., i * L : (i + 1) * L]),
    "tokens": (TOKENS[:-3], lambda x, i: x.reshape((B, 640))[:, i * L : (i + 1) * L]),
    "tokens, cast": (TOKENS, lambda x, i: cast(x, "int32")[1:-2].reshape((B, -1))[:, i * L : (i + 1) * L].T),
    "tokens, trimmed": (TOKENS, lambda x, i: x[: x.shape[0] // B * B].reshape((B, -1))[:, i * L : (i + 1) * L]),
    "tokens from an offset": (
        TOKENS,
        lambda x, i: x[i // 16 : i // 16 + B * 640].reshape((B, 640))[:, i * L : (i + 1) * L],
    ),
    "frames": (X.reshape(-1, 12), lambda x, i: x.reshape((2, -1, 4))[:, i * L : (i + 1) * L]),
}
QUICK = ("time-major", "tokens, trimmed")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in BATCHES])
def test_a_batch_is_all_that_is_read(tmp_path, name):
    array, batch_of = BATCHES[name]
    gpuslab.configure(memory=array.nbytes // 8)
    i = T.lscalar()
    function = theano.function([i], batch_of(gpuslab.load(write_npy(tmp_path, array)), i))
    for number in (20, 3, 31):
        spent = Spent()
        assert_same(function(number), batch_of(array, number))
        assert max(spent.bytes_read, spent.bytes_uploaded) <= array.nbytes / 15
    for number in range(32):
        assert_same(function(number), batch_of(array, number))
    assert gpuslab.stats().slab_bytes_peak <= array.nbytes // 8


@pytest.mark.parametrize("form", [name if name in ("ndarray", "shards") else slow(name) for name in FORMATS])
def test_in_any_format(tmp_path, form):
    gpuslab.configure(memory=X.nbytes // 4)
    x, i = gpuslab.load(FORMATS[form](tmp_path, X), dtype="float64")[::-1, 2:, 1], T.lscalar()

    def batches(x, i):
        return [x[:, i : i + L], x.reshape((4, -1))[:, i : i + L]]

    function = theano.function([i], batches(x, i))
    for start in (*range(0, 60, L), 310, 7):
        for ours, plain in zip(function(start), batches(X[::-1, 2:, 1].astype("float64"), start)):
            assert_same(ours, plain)


@pytest.mark.parametrize("name", QUICK)
def test_batches_in_order_are_read_ahead(tmp_path, name):
    array, batch_of = BATCHES[name]
    gpuslab.configure(memory=array.nbytes // 8)
    i = T.lscalar()
    function, spent = theano.function([i], batch_of(gpuslab.load(write_npy(tmp_path, array)), i)), Spent()
    served = sum(function(number).nbytes for number in range(12))
    wait_for_workers()
    assert served < spent.bytes_read <= array.nbytes


def test_a_few_rows_are_read_as_rows(tmp_path):
    wide, i = sample((64, 512)), T.lscalar()
    gpuslab.configure(memory=wide.nbytes // 8)
    x, columns = gpuslab.load(write_npy(tmp_path, wide)), np.arange(512)[::-1].copy()
    ours = theano.function([i], [x[2, i : i + 400], x[:, theano.shared(columns)][:2], x[i:][:, i : i + 400][:1]])(5)
    assert_same(ours[0], wide[2, 5:405])
    assert_same(ours[1], wide[:2, ::-1])
    assert_same(ours[2], wide[5:6, 5:405])
    assert gpuslab.stats().bytes_read <= wide[:4].nbytes


def test_they_follow_the_data_and_the_shape():
    gpuslab.configure(memory=2000)
    data, i, n_streams = TOKENS[:-3].copy(), T.lscalar(), T.lscalar()
    x = gpuslab.load(data)
    function = theano.function([i, n_streams], x.reshape((n_streams, -1))[:, i : i + L])

    def check(function, data):
        for n in (8, 4, 8):
            for start in range(0, 50, L):
                assert_same(function(start, n), data.reshape(n, -1)[:, start : start + L])

    check(function, data)
    data[::-1] = data.copy()
    check(function, data)
    x.set_value(data[:4000] + 1)
    check(function, data[:4000] + 1)
    check(pickle.loads(pickle.dumps(function)), data[:4000] + 1)
    with pytest.raises(ValueError, match="Cannot reshape"):
        function(0, 7)


@pytest.mark.slow
@pytest.mark.versions
def test_a_recurrent_model_trains_on_time_major_batches(tmp_path):
    def gradient(x):
        w, i, steps = theano.shared(np.full(4, 0.01, "float32")), T.lscalar(), T.ftensor3()
        states = scan(lambda row, h: T.tanh(h + row * w), steps, T.zeros(steps.shape[1:], "float32"))
        return theano.function([i], theano.grad(states[-1].mean(), w), givens={steps: x[:, i : i + L]})(100)

    gpuslab.configure(memory=X.nbytes // 8)
    np.testing.assert_allclose(gradient(gpuslab.load(write_npy(tmp_path, X))), gradient(theano.shared(X)), rtol=1e-4)
    assert gpuslab.stats().bytes_read == X[:, :L].nbytes
