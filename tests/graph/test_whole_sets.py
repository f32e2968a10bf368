"""Expressions on whole sets give what they give on `theano.shared`, under a budget of an eighth of the data."""

import pickle

import numpy as np
import pytest

import gpuslab
from tests.graph.framework import IS_THEANO, T, scan, softmax, theano, theano_only
from tests.support import Spent, assert_same, sample, slow

N = 403
X = (sample((N, 24)) - 60) / 64
Y = sample((N,), "int32", seed=1) % 3
COUNTS = sample((N, 24), "int32", seed=2)
BUDGET = X.nbytes // 8


def weights(*shape):
    return theano.shared(np.random.RandomState(sum(shape)).normal(0, 0.3, shape).astype("float32"))


@pytest.fixture
def load(tmp_path):
    gpuslab.configure(memory=BUDGET)

    def load(array):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, array)
        return gpuslab.load(path)

    return load


def assert_close(ours, plain):
    for one, other in zip(ours, plain):
        one, other = np.asarray(one), np.asarray(other)
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        if one.dtype.kind == "f":
            np.testing.assert_allclose(one, other, rtol=2e-4, atol=2e-5 * np.abs(np.nan_to_num(other)).max(initial=0))
        else:
            assert_same(one, other)


def compare(load, build, *arrays):
    """Gives the number of passes over the arrays, in the first call."""
    arrays = arrays or (X, Y)
    function, spent = theano.function([], build(*map(load, arrays))), Spent()
    ours, n_passes = function(), spent.bytes_read / sum(array.nbytes for array in arrays)
    assert_close(ours, theano.function([], build(*map(theano.shared, arrays)))())
    assert gpuslab.stats().slab_bytes_peak <= BUDGET
    return n_passes


def classifier(scores, y, parameters):
    p = softmax(scores)
    loss = -T.log(p)[T.arange(y.shape[0]), y].mean()
    return [loss, T.neq(p.argmax(1), y).mean(), p, *theano.grad(loss, parameters)]


def perceptron(x, y):
    w, b, v = weights(24, 5), weights(5), weights(5, 3)
    return classifier(T.tanh(x.dot(w) + b).dot(v), y, [w, b, v])


def convolutional(x, y):
    from theano.tensor.signal.pool import pool_2d

    first, second, w = weights(2, 1, 2, 2), weights(2, 2, 2, 2), weights(4, 3)
    maps = T.nnet.conv2d(x.reshape((N, 1, 4, 6)), first, input_shape=(N, 1, 4, 6))
    pooled = pool_2d(T.nnet.conv2d(T.tanh(maps), second), (2, 2), ignore_border=True)
    return classifier(pooled.flatten(2).dot(w), y, [first, second, w])


def recurrent(steps, y):
    w, u, b, v = weights(4, 5), weights(5, 5), weights(5), weights(5, 3)
    states = scan(lambda x, h: T.tanh(x.dot(w) + h.dot(u) + b), steps, T.zeros((steps.shape[1], 5), "float32"))
    return classifier(states[-1].dot(v), y, [w, u, b, v])


def tagger(steps, tags):
    """The products before and after the scan flatten time and rows into one axis."""
    w, u, v = weights(4, 5), weights(5, 5), weights(5, 3)
    first = T.zeros((steps.shape[1], 5), "float32")
    states = scan(lambda x, h: T.tanh(x + h.dot(u)), T.tensordot(steps, w, 1), first)
    return classifier(T.tensordot(states, v, 1).reshape((-1, 3)), tags.flatten(), [w, u, v])


def embedding(words, y):
    table, w = weights(120, 4), weights(4, 3)
    return classifier(table[words].mean(1).dot(w), y, [table, w])


def regression(x, y):
    w, b = weights(24), theano.shared(np.float32(0.5))
    loss = ((x.dot(w) + b - y.astype("float32")) ** 2).mean() + (w**2).sum()
    return [loss, *theano.grad(loss, [w, b])]


TAGS = sample((6, N), "int32") % 3
TIME_MAJOR = np.ascontiguousarray(X.reshape(N, 6, 4).swapaxes(0, 1))
MODELS = {
    "perceptron": (perceptron, X, Y),
    "regression": (regression, X, Y),
    "embedding": (embedding, COUNTS, Y),
    "recurrent": (lambda x, y: recurrent(x.dimshuffle(1, 0, 2), y), X.reshape(N, 6, 4), Y),
    "recurrent, time-major": (recurrent, TIME_MAJOR, Y),
    "tagger": (lambda x, tags: tagger(x.dimshuffle(1, 0, 2), tags.T), X.reshape(N, 6, 4), TAGS.T.copy()),
    "tagger, time-major": (tagger, TIME_MAJOR, TAGS),
    **({"convolutional": (convolutional, X, Y)} if IS_THEANO else {}),
}


@pytest.mark.parametrize("name", [n if n in ("perceptron", "recurrent") else slow(n) for n in MODELS])
def test_a_models_loss_errors_predictions_and_gradients_take_one_pass(load, name):
    assert compare(load, *MODELS[name]) <= 1


def reductions(x):
    names = ("sum", "mean", "var", "std", "min", "max", "argmin", "argmax")
    return [getattr(x, name)(axis) for name in names for axis in (0, None)] + [(x > 0).any(0), (x > -2).all()]


@pytest.mark.parametrize("array", [X, slow(COUNTS)], ids=["reals", "integers"])
def test_all_reductions_share_one_pass(load, array):
    assert compare(load, reductions, array) <= 1


EXPRESSIONS = {
    "itself": (1, lambda x, y: [x, y]),
    "gram matrix": (1, lambda x, y: [x.T.dot(x), y.astype("float32").dot(x)]),
    "covariance": (2, lambda x, y: [(x - x.mean(0)).T.dot(x - x.mean(0))]),
    "standardised": (2, lambda x, y: [(x - x.mean(0)) / x.std(0)]),
    "transposed": (1, lambda x, y: [x.T * 2, x.T.argmax(), x.T.sum(1)]),
    "argmax over two axes": (1, lambda x, y: [T.argmax(x.reshape((N, 6, 4)).dimshuffle(1, 0, 2), axis=(0, 1))]),
    "more rows": (1, lambda x, y: [x.reshape((-1, 8)).max(0), x.flatten().argmax(), x.sum(0)]),
    "a mask": (2, lambda x, y: [x[T.eq(y, 1)].mean(0)]),
    "a shuffle": (1, lambda x, y: [x[theano.shared(np.random.RandomState(0).permutation(N))] * 2]),
    "all but the first": (2, lambda x, y: [((x * 2)[1:] - x[: x.shape[0] - 1]).std(0)]),
    "with an ordinary tensor": (1, lambda x, y: [(x * theano.shared(X[::-1].copy())).sum(0)]),
    "with the row's number": (1, lambda x, y: [(x.sum(1) * T.arange(3, 3 + 2 * N, 2).astype("float32")).sum()]),
    "with the count": (1, lambda x, y: [x / x.shape[0].astype("float32")]),
    "sorted within rows": (1, lambda x, y: [T.sort(x, 1).mean(0), T.cumsum(x, 1).max(0)]),
    "sorted scores": (1, lambda x, y: [T.sort(x.sum(1)), T.cumsum(x.max(1))]),
    "softmax over the rows": (3, lambda x, y: [T.exp(x - x.max(0)) / T.exp(x - x.max(0)).sum(0)]),
    "sums by class": (1, lambda x, y: [T.inc_subtensor(T.ones((3, 24), "float32")[y], x)]),
    "a map": (1, lambda x, y: [scan(lambda row: T.sort(row)[:3], x * 2)]),
    "a scan over the rows": (1, lambda x, y: [scan(lambda row, last: row + last.mean(), x, X[0])[-1]]),
    "a scan with taps": (2, lambda x, y: [scan(lambda a, b, last: (a * b).sum() + last / 2, [{"input": x, "taps": [-1, 0]}], X[0, 0])]),
    "a step that counts the rows": (
        1,
        lambda x, y: [scan(lambda row, h: h + row / row.shape[0].astype("float32"), x.T, T.zeros_like(x[:, 0]))[-1]],
    ),
}
QUICK = ("itself", "standardised", "sorted scores", "a scan over the rows")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in EXPRESSIONS])
def test_expressions(load, name):
    n_passes, build = EXPRESSIONS[name]
    assert compare(load, build) <= n_passes
