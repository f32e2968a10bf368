"""Cutting a graph into batches or passes changes no value, also where the frameworks' own rewrites would mend one."""

import numpy as np
import pytest

import gpuslab
from gpuslab.graph.totals import Total
from tests.support import assert_same, read_only
from tests.support.closeness import assert_close
from tests.support.framework import DEVICE, IS_PYTENSOR, T, scan, sigmoid, softmax, theano

RANDOM = np.random.RandomState(0)
X, Y = read_only(RANDOM.randn(120, 6).astype("float32")), read_only(RANDOM.randint(0, 6, 120))
BUDGETS = pytest.mark.parametrize("memory", [X.nbytes // 4, X.nbytes * 8], ids=["in pieces", "fits"])

pytestmark = [
    pytest.mark.graph,
    pytest.mark.skipif(DEVICE != "cpu", reason="the graphs are split alike on every device"),
]


@pytest.mark.parametrize("dtype", ["int8", "int16", "int64", "uint8"])
def test_a_minimum_finds_the_lowest_value_of_its_dtype(dtype):
    values = RANDOM.randint(1, 100, (120, 4)).astype(dtype)
    values[17, 2] = np.iinfo(dtype).min
    x = gpuslab.load(values, memory=values.nbytes // 4)
    results = theano.function([], [x.min(0), x.min(), x.min(0, keepdims=True), x.T.min(1) + 2])()
    for actual, wanted in zip(results, [values.min(0), values.min(), values.min(0)[None], values.min(0) + 2]):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("axis", [0, None, (0, 2)])
def test_the_gradient_of_an_extreme_needs_no_equal_roundings(monkeypatch, reduce, axis):
    weights = theano.shared(np.random.RandomState(1).randn(6, 8).astype("float32"))

    def gradient(x):
        cost = (getattr(T.tanh(x.dot(weights) / 9).reshape((-1, 2, 4)), reduce)(axis) ** 2).sum()
        return theano.function([], [theano.grad(cost, weights)])()

    add = Total.add

    def add_one_rounding_off(total, parts):
        add(total, [np.nextafter(parts[0], np.float32(9))] if total._kind == "maximum" else parts)

    monkeypatch.setattr(Total, "add", add_one_rounding_off)
    assert_close(gradient(gpuslab.load(X, memory=X.nbytes // 4)), gradient(theano.shared(X)))


def test_a_total_that_a_scan_uses_by_closure_takes_one_pass():
    weights = theano.shared(np.ones(6, "float32"))

    def results(x):
        rows = x[1:]
        covariance = rows.T.dot(rows)
        cost = scan(lambda k: (covariance[k] * weights).max(), T.arange(6)).sum()
        return theano.function([], [cost, covariance, theano.grad(cost, weights)])

    ours = results(gpuslab.load(X, memory=X.nbytes // 4))
    assert_close(ours(), results(theano.shared(X))())
    assert sum(hasattr(node.op, "work") for node in ours.maker.fgraph.apply_nodes) == 1


def test_rows_that_share_the_maximum_all_get_its_gradient():
    weights = theano.shared(np.ones(6, "float32"))
    data = read_only(np.minimum(X, 1))
    ours, plain = (
        theano.grad((x * weights).max(0).sum(), weights).eval()
        for x in (gpuslab.load(data, memory=X.nbytes // 4), theano.shared(data))
    )
    assert plain.min() > 2
    assert_same(ours, plain)


@BUDGETS
def test_an_index_that_is_broadcast_along_the_rows(memory):
    x, columns = gpuslab.load(X, memory=memory), np.array([1, 3])
    chosen = x[T.arange(x.shape[0])[:, None], columns[None, :]]
    assert_close(theano.function([], [chosen, chosen.mean(0)])(), [X[:, columns], X[:, columns].mean(0)])


def test_a_product_whose_pieces_overflow_float32():
    values = read_only(np.repeat(np.float32([[100, 1], [0.01, 1]]), 60, 0))
    x = gpuslab.load(values, memory=values.nbytes // 4)
    assert_close(theano.function([], [x.prod(0), x.prod()])(), [np.ones(2, "float32"), np.float32(1)])


def gradient_of(choose):
    return lambda x, w, i: theano.grad((choose(T.tanh(x.dot(w)), i) ** 2).sum(), w)


def flattening_scan(x):
    return scan(lambda frame, h: h + frame.flatten(), x, T.zeros_like(x[0].flatten()))


SPLIT = {
    "gradient of a slice": gradient_of(lambda y, i: y[i * 5 : (i + 1) * 5]),
    "gradient of a slice with a step": gradient_of(lambda y, i: y[i * 30 : i : -7, 1:, 2]),
    "gradient of a row": gradient_of(lambda y, i: y[-i]),
    "gradient of chosen rows": gradient_of(lambda y, i: y[T.stack([i, 100, i, -1])]),
    "gradient of a slice of a later axis": gradient_of(lambda y, i: y.dimshuffle(1, 0, 2)[1, i : i + 5]),
    "rows that are set": lambda x, w, i: T.set_subtensor(x[i : i + 50], w[0, :3])[40:60],
    **{
        f"tensordot over {axes}": lambda x, w, i, axes=axes: T.tensordot(x, x + 1, [axes, axes])
        for axes in ([0, 1], [1, 0], [0, 2], [2, 0], [1, 0, 2])
    },
    "a step that flattens": lambda x, w, i: flattening_scan(x)[-1],
    "columns of a step that flattens": lambda x, w, i: scan(T.flatten, x[:5].dimshuffle(1, 0, 2))[:, i : i + 2],
}


@pytest.mark.parametrize("name", SPLIT)
def test_what_is_split(name):
    gpuslab.configure(memory=X.nbytes // 4)
    weights, i = theano.shared(np.random.RandomState(1).randn(3, 8).astype("float32")), T.lscalar()
    ours, plain = (
        theano.function([i], [SPLIT[name](shared(X.reshape(-1, 2, 3)), weights, i)], on_unused_input="ignore")(3)
        for shared in (gpuslab.load, theano.shared)
    )
    assert_close(ours, plain)


def test_reductions_of_confident_values_stay_stable():
    x, z = gpuslab.load(X, memory=X.nbytes // 4) * 400, X.astype("float64") * 400
    total = np.logaddexp.reduce(z)
    exact = {
        T.log(T.exp(x).mean(0)): total - np.log(len(z)),
        T.log((T.exp(x).sum(0) / -2).dimshuffle("x", 0) / -3)[0]: total - np.log(6),
        T.exp(x) / T.exp(x).sum(0): np.exp(z - total),
        T.log(abs(x.prod(0))): np.log(abs(z)).sum(0),
        T.log(x.prod(0)): np.where(np.sign(z).prod(0) < 0, np.nan, np.log(abs(z)).sum(0)),
        sigmoid(x).argmax(0): (z if not IS_PYTENSOR else np.float32(1 / (1 + np.exp(-z.clip(-99, 99))))).argmax(0),
    }
    for actual, wanted in zip(theano.function([], list(exact))(), exact.values()):
        np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-30)


def cross_entropy(p, y):
    return T.nnet.categorical_crossentropy(p, y) if not IS_PYTENSOR else -T.log(p)[T.arange(y.shape[0]), y]


def binary_cross_entropy(p, y):
    return -(y % 2 * T.log(p) + (1 - y % 2) * T.log(1 - p))


def after_a_pass(x, w, i):
    labels = theano.shared(Y[:6] % 2)
    cost = binary_cross_entropy(sigmoid(x.max(0) * w * 9), labels)[i - 19 : i - 15].mean()
    return [cost, theano.grad(cost, w)]


CONFIDENT = {
    "beside a sort": lambda x, y, w, i: [binary_cross_entropy(p := sigmoid(x.dot(w[0])), y).mean(), T.sort(p)],
    "beside a softmax in full": lambda x, y, w, i: [cross_entropy(p := softmax(x.dot(w)), y).mean(), T.sort(p, 0)],
    "only the labels": lambda x, y, w, i: [cross_entropy(softmax(theano.shared(X).dot(w)), y).mean()],
    "only the binary labels": lambda x, y, w, i: [binary_cross_entropy(sigmoid(theano.shared(X).dot(w[0])), y).mean()],
    "a batch of losses after a pass": lambda x, y, w, i: after_a_pass(x, w[0], i),
    "a batch of losses": lambda x, y, w, i: [cross_entropy(softmax(x.dot(w)), y)[i : i + 20].mean()],
    "a batch of binary losses": lambda x, y, w, i: [binary_cross_entropy(sigmoid(x.dot(w[0])), y)[i : i + 20].mean()],
}


@pytest.mark.parametrize("memory", [X.nbytes - 1, X.nbytes * 8], ids=["in pieces", "fits"])
@pytest.mark.parametrize("name", CONFIDENT)
def test_logarithms_of_confident_probabilities_stay_finite(name, memory):
    if "softmax in full" in name and memory < X.nbytes:
        pytest.skip("that is as large as the data")
    gpuslab.configure(memory=memory)
    weights, i = theano.shared(np.random.RandomState(1).randn(6, 6).astype("float32") * 80), T.lscalar()
    ours, plain = (
        theano.function([i], CONFIDENT[name](shared(X), shared(Y), weights, i), on_unused_input="ignore")(20)
        for shared in (gpuslab.load, theano.shared)
    )
    assert np.isfinite(plain[0])
    assert_close(ours, plain)
