"""Expressions on whole sets give what they give on `theano.shared`, under a budget of an eighth of the data."""

import gc
import importlib
import pickle

import numpy as np
import pytest

import gpuslab
from gpuslab.array import snapshot
from gpuslab.graph.totals import ARGMAX, Total
from tests.support import Spent, assert_same, sample, slow
from tests.support.closeness import assert_close
from tests.support.framework import (
    DEVICE,
    IS_PYTENSOR,
    Apply,
    Op,
    T,
    change_flags,
    ifelse,
    mrg_stream,
    scan,
    softmax,
    theano,
    theano_only,
)
from tests.support.loading import loader_of_files

pytestmark = pytest.mark.graph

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
    return loader_of_files(tmp_path)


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
    pool_2d = importlib.import_module(f"{theano.__name__}.tensor.signal.pool").pool_2d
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
    **({"convolutional": (convolutional, X, Y)} if not IS_PYTENSOR else {}),
}
MARKS = {"perceptron": [], "recurrent": [pytest.mark.slow, pytest.mark.versions]}


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, pytest.mark.slow)) for n in MODELS])
def test_a_models_loss_errors_predictions_and_gradients_take_one_pass(load, name):
    assert compare(load, *MODELS[name]) <= 1


def reductions(x):
    names = ("sum", "mean", "var", "std", "min", "max", "argmin", "argmax")
    return [getattr(x, name)(axis) for name in names for axis in (0, None)] + [(x > 0).any(0), (x > -2).all()]


@pytest.mark.parametrize("array", [X, slow(COUNTS)], ids=["reals", "integers"])
def test_all_reductions_share_one_pass(load, array):
    assert compare(load, reductions, array) <= 1


def running_sum(x, axis):
    return T.cumsum(x.astype("float64"), axis)  # Theano's kernel for float32 is CUDA's only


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
    "sorted within rows": (1, lambda x, y: [T.sort(x, 1).mean(0), running_sum(x, 1).max(0)]),
    "sorted scores": (1, lambda x, y: [T.sort(x.sum(1)), running_sum(x.max(1), 0)]),
    "softmax over the rows": (3, lambda x, y: [T.exp(x - x.max(0)) / T.exp(x - x.max(0)).sum(0)]),
    "log-sum-exp": (1, lambda x, y: [T.log(T.exp(x * 200).sum(0)), T.log(T.exp(x.sum(1) - 200).sum())]),
    "lengths as numbers": (1, lambda x, y: [T.concatenate([x, T.ones((N, 1), "float32")], 1).sum(0)]),
    "a flag": (1, lambda x, y: [ifelse(theano.shared(np.int8(1)), x * 2, x).sum(0)]),
    "a step's own mean": (1, lambda x, y: [scan(lambda row, total: total + row.mean(), x.T, X[0, 0])]),
    "sums by class": (1, lambda x, y: [T.inc_subtensor(T.ones((3, 24), "float32")[y], x)]),
    "a map": (1, lambda x, y: [scan(lambda row: T.sort(row)[:3], x * 2)]),
    "a map that looks rows up": (2, lambda x, y: [scan(lambda k, x: x[k].sum(), y, non_sequences=x)]),
    "a scan over the rows": (1, lambda x, y: [scan(lambda row, last: row + last.mean(), x, X[0])[-1]]),
    "a scan with taps": (
        2,
        lambda x, y: [scan(lambda a, b, last: (a * b).sum() + last / 2, [{"input": x, "taps": [-1, 0]}], X[0, 0])],
    ),
    "a step that counts the rows": (
        1,
        lambda x, y: [
            scan(lambda row, h: h + row / row.shape[0].astype("float32"), x.T, T.zeros(x.shape[:1], "float32"))[-1]
        ],
    ),
}
QUICK = ("itself", "standardised", "sorted scores", "a scan over the rows", "lengths as numbers")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in EXPRESSIONS])
def test_expressions(load, name):
    n_passes, build = EXPRESSIONS[name]
    assert compare(load, build) <= n_passes


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_users_array_is_left_as_it_is(load, is_writable):
    data = X.copy()
    data.flags.writeable = is_writable
    x, w = gpuslab.load(data), weights(24)
    rows, total = theano.function([], [x, T.tanh(x * w + 1).sum(0)])()
    assert_close([rows, total], [X, np.tanh(X * w.get_value() + 1).sum(0)])
    rows[:] = 0
    assert_same(data, X)


def test_integers_are_exact_and_sums_keep_their_precision(load):
    large = np.random.RandomState(0).randint(2**52, 2**53, (N, 12))
    assert_same(load(large).sum(0).eval(), large.sum(0))
    drops = np.concatenate([[2**24] * 300, np.full(30_000, 1 / 512), [-(2**24)] * 300]).astype("float32")
    gpuslab.configure(memory=1200)  # pieces of 300, which divides the runs
    assert load(drops).sum().eval() == pytest.approx(30_000 / 512, rel=1e-6)


def test_infinities(load):
    values = X.copy()
    values[:100, 0], values[300, 1] = -np.inf, np.inf
    x = load(values)
    assert_close([T.log(T.exp(x).sum(0)).eval()], [np.log(np.exp(values).sum(0))])
    x, values = x[:, 1:], values[:, 1:]
    assert_close([((x - x.min(0)) ** 2).sum(0).eval()], [((values - values.min(0)) ** 2).sum(0)])


def test_rows_that_are_over_the_budget_are_passed_over_along_the_next_axis(load):
    assert compare(load, lambda x: [x.mean(), T.tanh(x.mean(0)).sum(0)], TIME_MAJOR) <= 1


def test_a_variance_about_a_large_mean(load):
    values = X.astype("float64") + 1e9
    np.testing.assert_allclose(load(values).var(0).eval(), values.var(0), rtol=1e-6)


def test_the_first_of_equal_values_and_the_first_nan(load):
    values = np.zeros((N, 24), "float32")
    values[[50, 300], 0], values[[200, 390], 1], values[100, 1] = 1, np.nan, 5
    compare(load, lambda x: [x.argmax(0)[::2], (x + 1).argmin(0)[::2]], values)
    total = Total(ARGMAX)  # whether a piece's own argmax finds NaN depends on the device
    for start in range(0, N, 70):
        total.add([values[start : start + 70].argmax(0) + start, values[start : start + 70].max(0)])
    assert_same(total.parts[0], values.argmax(0))


def test_a_slice_of_the_predictions_reads_its_batch(load):
    i, steps = T.lscalar(), X.reshape(N, 6, 4)
    for (build, array), last in (((perceptron, X), 0), (MODELS["recurrent"][:2], 0), (MODELS["recurrent"][:2], 1)):
        ours, plain = (build(each, theano.shared(Y))[2] for each in (load(array), theano.shared(array)))
        index = theano.shared(np.array([7, 400, 7, 3])) if last else slice(i, i + 10)
        functions = [theano.function([i], [p[index]], on_unused_input="ignore") for p in (ours, plain)]
        spent = Spent()
        assert_close(functions[0](200), functions[1](200))
        assert spent.bytes_read <= steps[:10].nbytes


def test_full_batch_descent_applies_its_updates_once(load):
    def train(x, y):
        w, inputs, targets = weights(24), T.matrix(), T.ivector()
        loss = ((inputs.dot(w) - targets.astype("float32")) ** 2).mean()
        updates = {w: w - np.float32(0.1) * theano.grad(loss, w)}
        step = theano.function([], loss, updates=updates, givens={inputs: x, targets: y})
        return [*(step() for _ in range(4)), w.get_value()]

    assert_close(train(load(X), load(Y)), train(theano.shared(X), theano.shared(Y)))


@theano_only
@pytest.mark.slow
def test_batch_normalisation_uses_the_whole_sets_statistics(load):
    def build(x, y):
        w, scale, shift = weights(24, 3), weights(3), weights(3)
        normalised, *_ = T.nnet.bn.batch_normalization_train(x.dot(w), scale, shift)
        return classifier(normalised, y, [w, scale, shift])

    assert compare(load, build) <= 4  # the statistics, the gradient's two means in turn, and the gradient


def test_random_draws_are_those_of_the_whole_set(load):
    def build(x, y):
        if not IS_PYTENSOR:
            return [(x * mrg_stream(1).uniform(x.shape, nstreams=8)).sum(0)]
        return [(x * T.random.utils.RandomStream(1).uniform(size=x.shape).astype("float32")).sum(0)]

    compare(load, build)


def test_a_users_op_is_never_split(load):
    class Softmax(Op):
        def make_node(self, x):
            return Apply(self, [x], [x.type()])

        def perform(self, node, inputs, outputs):
            outputs[0][0] = inputs[0] - inputs[0].mean(0)

    with pytest.raises(MemoryError, match=r"Softmax.*piece by piece"):
        theano.function([], Softmax()(load(X)).max())


class TestStatistics:
    @pytest.fixture(params=["file", "borrowed"])
    def parts(self, request, load):
        data, i = X.copy(), T.lscalar()
        x = load(data) if request.param == "file" else gpuslab.load(data)
        return data, x, theano.function([i], [((x - x.mean(0)) / x.std(0))[i : i + 10]])

    @staticmethod
    def expected(data, i):
        return [((data - data.mean(0)) / data.std(0))[i : i + 10]]

    def test_are_computed_once_and_after_set_value(self, parts):
        _, x, batch = parts
        for data in (X, X[::-2] * 3, X):
            assert_close(batch(0), self.expected(data, 0))
            spent = Spent()
            for i in (150, 50, 100):
                assert_close(batch(i), self.expected(data, i))
            assert max(spent.bytes_read, spent.bytes_uploaded) <= X[:30].nbytes
            x.set_value(X[::-2] * 3 if data is X else X)

    @pytest.mark.parametrize("parts", ["borrowed"], indirect=True)
    def test_follow_a_change_in_place(self, parts):
        data, _, batch = parts
        batch(0)
        data[400, 3] = 100
        assert_close(batch(0), self.expected(data, 0))

    @pytest.mark.parametrize("parts", ["borrowed"], indirect=True)
    def test_hold_a_large_writable_array_while_they_are_kept(self, parts, monkeypatch):
        monkeypatch.setattr(snapshot, "_COPIED_UP_TO", 0)
        data, x, batch = parts
        assert_close([x.mean(0).eval()], [data.mean(0)])  # which keeps nothing
        data[399, 3] = 50
        batch(0)
        with pytest.raises(ValueError, match="read-only"):
            data[400, 3] = 100
        data.flags.writeable = True
        data[400, 3] = 100
        assert_close(batch(0), self.expected(data, 0))
        assert not data.flags.writeable
        x.set_value(data, borrow=True)
        data[401, 3] = 100
        assert_close(batch(0), self.expected(data, 0))

    def test_follow_the_file_of_a_held_memmap(self, tmp_path, monkeypatch):
        monkeypatch.setattr(snapshot, "_COPIED_UP_TO", 0)
        np.save(path := tmp_path / "x.npy", X)
        x, i = gpuslab.load(np.load(path, mmap_mode="r+")), T.lscalar()
        batch = theano.function([i], [((x - x.mean(0)) / x.std(0))[i : i + 10]])
        batch(0)
        np.save(path, X[::-1] * 3)
        assert_close(batch(0), self.expected(X[::-1] * 3, 0))

    def test_follow_the_data_of_an_earlier_pass_and_not_a_parameter(self, load):
        x, other, w = load(X), load(X + 1), theano.shared(np.float32(1))
        function = theano.function([], [abs(x - other.mean(0)).max(0), (other * w).sum(0)])
        function()
        other.set_value(X * 2)
        w.set_value(np.float32(3))
        assert_close(function(), [abs(X - 2 * X.mean(0)).max(0), 6 * X.sum(0)])

    @theano_only
    def test_are_not_kept_behind_a_users_op(self, load):
        factors = iter([1, 2])
        scaled = theano.compile.ops.as_op([T.fvector], [T.fvector])(lambda values: values * next(factors))
        x = load(X)
        function = theano.function([], [abs(x - scaled(x.max(0))).sum()])
        for factor in (1, 2):
            assert_close(function(), [abs(X - factor * X.max(0)).sum()])

    def test_are_not_changed_by_their_user(self, load):
        function = theano.function([], load(X).max(0))
        function()[:] = 0
        assert_same(function(), X.max(0))


class TestWhatCannotBeSplit:
    USES = {  # noqa: RUF012
        "Sort": lambda x: T.sort(x * 2, 0),
        "[dD]ot": lambda x: x.dot(x.T).sum(),
        "Cum": lambda x: running_sum(x.dot(weights(24, 6)), 0),
    }

    @pytest.mark.parametrize("name", USES)
    def test_is_refused_when_it_is_compiled(self, load, name):
        flags = {"on_opt_error": "warn"}  # the default, under which Theano hides the errors of rewrites
        with change_flags(**flags), pytest.raises(MemoryError, match=f"{name}.*test_whole_sets.py:\\d+: ") as raised:
            theano.function([], self.USES[name](load(X)))
        assert isinstance(raised.value, gpuslab.GpuslabError)
        assert gpuslab.stats().bytes_read == 0

    @pytest.mark.parametrize("name", [slow("Sort"), "[dD]ot", slow("Cum")])
    def test_works_where_it_fits_and_is_refused_once_it_does_not(self, load, name):
        x = load(X[:20])
        function = theano.function([], [self.USES[name](x)])
        assert_close(function(), [self.USES[name](theano.shared(X[:20])).eval()])
        x.set_value(X)
        with pytest.raises(MemoryError, match=f"{name}.*test_whole_sets.py"):
            function()


def test_arrays_of_different_lengths_are_not_combined(load):
    with pytest.raises(AssertionError, match="different numbers of rows"):
        (load(X[:400]) * load(X[:200])).sum().eval()


def test_a_count_that_is_shorter_chooses_the_first_rows(load):
    n, x = T.lscalar(), load(X)
    assert_same(x[T.arange(n), T.arange(n) % 2].eval({n: 5}), X[np.arange(5), np.arange(5) % 2])
    columns = T.ivector()
    assert_same(x[T.arange(columns.shape[0]), columns].eval({columns: Y[:5]}), X[np.arange(5), Y[:5]])
    assert_same((x * 2)[T.arange(5), Y[:5]].eval(), 2 * X[np.arange(5), Y[:5]])


@pytest.mark.skipif(DEVICE.startswith("opencl"), reason="Theano can't pickle a sum there")
def test_any_number_of_rows_after_a_pickle(load):
    x = load(X[:1])
    function = theano.function([], [x.sum(0), x * 2])
    x, function = pickle.loads(pickle.dumps((x, function)))
    gc.collect()
    for data in (X, X[:0], X[:1], X[:, :5]):
        x.set_value(data)
        assert_close(function(), [data.sum(0), data * 2])


@theano_only
def test_a_piece_and_its_intermediates_fit_whatever_the_rows(load):
    gpuslab.configure(memory=200_000)
    x, w = load(np.tile(X, (50, 1))), weights(24, 500)
    function = theano.function([], T.tanh(x.dot(w)).sum())
    estimates = [gpuslab.estimate(function)]
    x.set_value(np.tile(X, (500, 1)))
    estimates.append(gpuslab.estimate(function))
    assert estimates[0].peak_bytes == estimates[1].peak_bytes
    assert 200_000 < estimates[0].peak_bytes - estimates[0].shared_bytes < 410_000
    assert estimates[0].unknown == ()
