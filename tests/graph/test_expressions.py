"""Expressions on a dataset give what they give on its NumPy array, under a budget that the whole array exceeds."""

import numpy as np
import pytest

import gpuslab
from tests.support import Spent, assert_same, sample, slow, write_npy
from tests.support.framework import T, change_flags, not_on_pytensor, scan, theano

pytestmark = pytest.mark.graph

X = sample((400, 12))
Y = sample((400, 1), seed=1)
MEAN = X.mean(0)
PERM = np.random.RandomState(0).permutation(400)
BOUNDS = [(0, 10), (10, 20), (20, 30), (30, 40), (35, 55), (395, 405), (-7, 400), (-500, 3), (9, 9), (30, 20)]


def cast(value, dtype):
    return value.astype(dtype)


def module_for(value):
    return T if hasattr(value, "owner") else np


def shuffle_axes(value, *order):
    return value.dimshuffle(*order) if hasattr(value, "owner") else value.transpose(order)


def shared_like(value, array):
    return theano.shared(array) if hasattr(value, "owner") else array


# Each takes the datasets x and y, the bounds a and b, and the index vector v.
DIRECT = {
    "slice": lambda x, y, a, b, v: x[a:b],
    "slice of columns": lambda x, y, a, b, v: x[a:b, 2:9],
    "one column": lambda x, y, a, b, v: x[a:b, -1],
    "listed columns": lambda x, y, a, b, v: x[a:b, [5, 0, 5]],
    "new axis": lambda x, y, a, b, v: x[a:b, None, :],
    "one row": lambda x, y, a, b, v: x[a % 400],
    "one row from the end": lambda x, y, a, b, v: x[a % 400 - 400, 3:],
    "constant row": lambda x, y, a, b, v: x[-3],
    "step": lambda x, y, a, b, v: x[a:b:3],
    "backwards": lambda x, y, a, b, v: x[b:a:-2],
    "vector": lambda x, y, a, b, v: x[v],
    "take": lambda x, y, a, b, v: x.take(v, axis=0),
    "take, wrapping": lambda x, y, a, b, v: x.take(v + 1000, axis=0, mode="wrap"),
    "vector and columns": lambda x, y, a, b, v: x[v, 1:4],
    "vector and a column": lambda x, y, a, b, v: x[v, 3],
    "two vectors": lambda x, y, a, b, v: x[v, v % 12],
    "matrix": lambda x, y, a, b, v: x[v.reshape((2, -1))],
    "mask": lambda x, y, a, b, v: x[PERM < 9],
    "shared permutation": lambda x, y, a, b, v: x[shared_like(x, PERM)[a:b]],
    "constant slice": lambda x, y, a, b, v: x[5:15],
    "slices of slices": lambda x, y, a, b, v: x[:-100, :][::-1][3:, ..., 1:][a:b],
    "constant column": lambda x, y, a, b, v: x[:, 4][v],
    "two slices": lambda x, y, a, b, v: x[a:b].sum() - x[300:][a % 90 : a % 90 + 5],
    "shape": lambda x, y, a, b, v: x[x.shape[0] - 5 :] * cast(x[7:].shape[0] + a * 0, "float32"),
}
REWRITTEN = {
    "cast": lambda x, y, a, b, v: cast(y, "int32")[a:b],
    "division": lambda x, y, a, b, v: (x / 256.0)[a:b],
    "centred": lambda x, y, a, b, v: (x - MEAN)[v],
    "centred by a shared mean": lambda x, y, a, b, v: (x - shared_like(x, MEAN))[a % 400],
    "flatten": lambda x, y, a, b, v: y.flatten()[a:b],
    "flatten, cast": lambda x, y, a, b, v: cast(y.flatten(), "int32")[v],
    "images": lambda x, y, a, b, v: x.reshape((-1, 3, 2, 2))[a:b],
    "channels first": lambda x, y, a, b, v: shuffle_axes(x.reshape((x.shape[0], 2, 2, 3)), 0, 3, 1, 2)[a:b],
    "more rows": lambda x, y, a, b, v: x.reshape((-1, 8))[a:b],
    "more rows, vector": lambda x, y, a, b, v: x.reshape((-1, 5))[v],
    "fewer rows": lambda x, y, a, b, v: x.reshape((-1, 16))[a:b:2],
    "all elements": lambda x, y, a, b, v: x.flatten()[v],
    "time-major": lambda x, y, a, b, v: shuffle_axes(x, 1, 0)[:, a:b],
    "split after the work": lambda x, y, a, b, v: (x / 256.0)[:-50][a:b],
    "shuffled, then sliced": lambda x, y, a, b, v: x[shared_like(x, PERM)][a:b],
    "two datasets": lambda x, y, a, b, v: (x[:, 0] - y[:, 0])[a:b],
    "with an ordinary tensor": lambda x, y, a, b, v: (x - shared_like(x, X[::-1].copy()))[a:b],
    "columns, then rows": lambda x, y, a, b, v: x[:, [3, 1]][a:b],
    "row sums": lambda x, y, a, b, v: (x - x.sum(1, keepdims=True))[a:b],
    "argmax": lambda x, y, a, b, v: x.argmax(1)[a:b],
    "projection": lambda x, y, a, b, v: x.dot(X[:12, :3])[a:b],
    "joined": lambda x, y, a, b, v: module_for(x).concatenate([x, y], axis=1)[a:b],
    "one-hot": lambda x, y, a, b, v: shared_like(x, np.eye(120, dtype="f4"))[cast(y[:, 0], "int32")][a:b],
    "shape of an advanced index": lambda x, y, a, b, v: (
        (x / 2)[v, :3].shape[1] * x[PERM < 9].shape[0] * x[v, 1].shape[0]
    ),
    "advanced indices combined": lambda x, y, a, b, v: (x[v, :4] * x[v, 8:])[:, 0],
    "shape after work": lambda x, y, a, b, v: module_for(x).stack([(x / 2)[3:].flatten().shape[0], x[a:b].shape[0]]),
}
OPTIMIZERS = ["fast_run", slow("fast_compile"), None]
CASES = [
    *[(name, "fast_run") for name in {**DIRECT, **REWRITTEN}],
    *[(name, None) if name in ("slice", "vector", "matrix", "mask", "shape") else slow(name, None) for name in DIRECT],
    *[(name, "fast_compile") if name == "centred" else slow(name, "fast_compile") for name in {**DIRECT, **REWRITTEN}],
]


@pytest.fixture
def datasets(tmp_path):
    gpuslab.configure(memory=1500)  # smaller than either
    (tmp_path / "y").mkdir()
    return gpuslab.load(write_npy(tmp_path, X)), gpuslab.load(write_npy(tmp_path / "y", Y))


@pytest.mark.parametrize(("name", "optimizer"), CASES)
def test_against_numpy(datasets, name, optimizer):
    expression = {**DIRECT, **REWRITTEN}[name]
    symbols = [T.lscalar(), T.iscalar(), T.lvector()]
    mode = theano.compile.Mode(optimizer=optimizer)
    function = theano.function(symbols, expression(*datasets, *symbols), mode=mode, on_unused_input="ignore")
    random = np.random.RandomState(0)
    for a, b in BOUNDS[:-2] if name == "projection" else BOUNDS:  # CLBlast can't multiply empty matrices
        v = random.randint(-400, 400, 6)
        assert_same(function(a, b, v), expression(X, Y, np.int64(a), b, v))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_givens(datasets, optimizer):
    batch, i = T.matrix(), T.lscalar()
    givens = {batch: datasets[0][i * 30 : (i + 1) * 30]}
    function = theano.function([i], batch + 1, givens=givens, mode=theano.compile.Mode(optimizer=optimizer))
    assert_same(np.concatenate([function(i) for i in range(14)]), X + 1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("row", [400, -401])
def test_a_row_out_of_range(datasets, optimizer, row):
    i, v = T.lscalar(), T.lvector()
    for symbol, value in ((i, row), (v, [0, row])):
        with pytest.raises(IndexError, match="out of bounds"):
            theano.function([symbol], datasets[0][symbol], mode=theano.compile.Mode(optimizer=optimizer))(value)


def test_shapes_read_nothing(datasets):
    x, spent = datasets[0][:-100, :], Spent()
    assert x.shape[0].eval() == 300
    assert tuple(x.shape.eval()) == x.get_value(borrow=True).shape == x.eval().shape == (300, 12)
    assert x.get_value(borrow=True, return_internal_type=True).shape == (300, 12)
    assert T.cast(x, "int32").shape[0].eval() == 300
    assert T.zeros(x.shape[1:]).eval().shape == (12,)
    assert (spent.bytes_read, spent.device_allocations) == (0, 0)


def test_arrays_of_different_lengths_are_not_combined(datasets):
    x, i = datasets[0], T.lscalar()
    with pytest.raises(AssertionError, match="different numbers of rows"):
        theano.function([i], (x[1:] + x)[i:])(-5)


def test_an_impossible_reshape(datasets):
    i = T.lscalar()
    with pytest.raises(ValueError, match="Cannot reshape"):
        theano.function([i], datasets[0].reshape((-1, 7))[i])(0)


def test_a_batch_cut_two_ways_is_read_once(datasets):
    i = T.lscalar()
    batch = datasets[0][i : i + 10]
    function, spent = theano.function([i], batch[1:] - batch[:-1]), Spent()
    assert_same(function(200), np.diff(X[200:210], axis=0))
    assert spent.bytes_read == X[:10].nbytes


@pytest.mark.parametrize("optimizer", ["fast_run", None])
def test_a_dataset_can_be_replaced(datasets, optimizer):
    x, i = datasets[0], T.lscalar()
    for other in (theano.shared(X + 1), gpuslab.load(X + 1)):
        function = theano.function(
            [i], x[10:][i : i + 2], givens={x: other}, mode=theano.compile.Mode(optimizer=optimizer)
        )
        assert_same(function(3), X[13:15] + 1)


def test_the_index_can_be_replaced(datasets):
    i = T.lscalar()
    index, start = T.arange(i, i + 2), i * 2
    function = theano.function(
        [i], [datasets[0][index], datasets[0][start:][0]], givens={index: T.arange(i + 1, i - 1, -1), start: i}
    )
    assert_same(function(7)[0], X[[8, 7]])
    assert_same(function(7)[1], X[7])


def test_values_mix_with_theano(datasets):
    values, v = datasets[0].get_value()[:3, 0], T.vector()
    assert_same((values * v + theano.shared(values)).eval({v: X[3:6, 0]}), X[:3, 0] * X[3:6, 0] + X[:3, 0])


class TestWhole:
    @pytest.mark.parametrize("optimizer", OPTIMIZERS)
    @pytest.mark.parametrize(
        "use",
        [
            lambda x: x,
            lambda x: x.mean(0),
            lambda x: (x - x.mean(0))[3:9],
            lambda x: x.T[2],
            lambda x: T.set_subtensor(x[2:4], 0),
            lambda x: T.grad((x[5:][T.constant(2)] ** 2).sum(), x),
        ],
        ids=["itself", "mean", "centred", "column", "set_subtensor", "gradient"],
    )
    def test_where_it_fits(self, tmp_path, use, optimizer):
        gpuslab.configure(memory=2 * X.nbytes)
        mode = theano.compile.Mode(optimizer=optimizer)
        ours, plain = (
            theano.function([], use(x), mode=mode) for x in (gpuslab.load(write_npy(tmp_path, X)), theano.shared(X))
        )
        np.testing.assert_allclose(ours(), plain(), rtol=1e-6)

    def test_two_that_fit_only_apart(self):
        gpuslab.configure(memory=X.nbytes + 100)
        x, other = gpuslab.load(X), gpuslab.load(X + 1)
        functions = [theano.function([], T.sort(each, 0)) for each in (x, other)]
        for _ in range(2):
            assert_same(functions[0](), np.sort(X, 0))
            assert_same(functions[1](), np.sort(X + 1, 0))
        assert gpuslab.stats().slab_bytes_peak <= X.nbytes + 100
        with pytest.raises(MemoryError, match="at once"):
            T.sort(x + other, 0).eval()


class TestScan:
    @pytest.mark.parametrize("optimizer", OPTIMIZERS[:2])
    @pytest.mark.parametrize("passed", ["closure", "non_sequences", "strict", "expression"])
    def test_loss_and_gradient(self, datasets, optimizer, passed):
        def run(x):
            weights = theano.shared(np.full(12, 0.5, "f4"))
            data = (x[:-20] - MEAN) / 64 if passed in ("closure", "expression") else x

            def step(i, total, rows=data, w=weights):
                return total + (rows[20:][i * 10 : (i + 1) * 10] * w).sum() ** 2 / 1000

            fixed = [] if passed == "closure" else [data, weights]
            mode = theano.compile.Mode(optimizer=optimizer)
            totals = scan(step, T.arange(30), np.float32(0), fixed, strict=passed == "strict", mode=mode)
            return theano.function([], [totals, T.grad(totals[-1], weights)], mode=mode)()

        for ours, plain in zip(run(datasets[0]), run(theano.shared(X))):
            np.testing.assert_allclose(ours, plain, rtol=1e-4)

    def test_nested(self, datasets):
        def outer(i, x):
            return scan(lambda j, i, x: x[i * 100 + j], T.arange(3), non_sequences=[i, x], strict=True)

        rows = scan(outer, T.arange(4), non_sequences=[datasets[0]], strict=True)
        assert_same(rows.eval(), X.reshape(4, 100, 12)[:, :3])

    def test_over_a_batch(self, datasets):
        i = T.lscalar()
        rows = scan(lambda row: row + 1, datasets[0][i : i + 10])
        assert_same(rows.eval({i: 50}), X[50:60] + 1)


@pytest.mark.parametrize("when", ["before", "after"])
@not_on_pytensor
def test_compute_test_value_reads_a_few_rows(tmp_path, when):
    gpuslab.configure(memory=1500)
    x = gpuslab.load(write_npy(tmp_path, X)) if when == "after" else None
    with change_flags(compute_test_value="raise"):
        x = gpuslab.load(write_npy(tmp_path, X)) if x is None else x
        i = T.lscalar()
        i.tag.test_value = 39
        direct, scaled = x[i * 10 : (i + 1) * 10, [0, 1]], (x[:-5].flatten(2) / 256)[:3]
        assert_same(direct.tag.test_value, X[390:, :2])
        assert_same(scaled.tag.test_value, X[:3] / 256)
        assert_same(theano.function([i], direct)(2), X[20:30, :2])
    assert gpuslab.stats().bytes_read < X.nbytes / 2


@not_on_pytensor
def test_two_functions_with_open_slices():
    x, i = gpuslab.load(X), T.lscalar()
    functions = [theano.function([i], x[i : i + 2, [0, 1]]) for _ in range(2)]
    assert_same([function(3) for function in functions], [X[3:5, :2]] * 2)
    assert not hasattr(theano.tensor.NoneConst, "fgraph")
