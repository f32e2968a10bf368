"""What programs do with a shared variable gives the same on a dataset."""

import copy
import pickle

import numpy as np
import pytest

import gpuslab
from tests.support import read_only
from tests.support.closeness import assert_close
from tests.support.framework import DEVICE, T, change_flags, clone, not_on_pytensor, roots_of, scan, theano

pytestmark = pytest.mark.graph

X = read_only(np.random.RandomState(0).rand(400, 3).astype("float32"))
OpFromGraph = theano.compile.builders.OpFromGraph


def means_by_closure(x):
    return scan(lambda k: x[k * 10 : (k + 1) * 10].mean(), T.arange(x.shape[0] // 10))


def givens_in_a_scan(shared):
    train, valid = shared(X), shared(X[:200] * 5)
    outputs = [means_by_closure(train), means_by_closure(train[:-50])]
    return [*theano.function([], outputs, givens={train: valid})(), clone(outputs[0], {train: valid}).eval()]


def gradient_through_a_scan(shared):
    x = shared(X[:6])
    return [theano.grad(scan(lambda k: (x[k] ** 2).sum(), T.arange(3)).sum() + x.sum(), x).eval()]


def a_weights_gradient_through_nested_scans(shared):
    x, w = shared(X), theano.shared(np.ones(3, "float32"))
    costs = scan(lambda k: scan(lambda j: x[k * 5 + j].dot(w) ** 2, T.arange(5)).sum(), T.arange(8))
    return [theano.grad(costs.sum(), w).eval()]


def an_op_from_a_graph(shared):
    x, i, j = shared(X), T.lscalar(), T.lscalar()
    op = OpFromGraph([i], [x[i : i + 2].sum(), x[5:, 1:][i], x.mean(0)])
    return theano.function([j], op(j))(4)


def found_among_the_inputs(shared):
    x = shared(X)
    function = theano.function([], x[:3].sum())
    found = [isinstance(x, theano.compile.SharedVariable), x in function.get_shared(), x in roots_of([x[2:].sum()])]
    return [np.array(found)]


def swapped_in_copies(shared):
    first, second, third = shared(X), shared(X[:200] + 1), shared(X[:100] + 2)
    w, i = theano.shared(np.float32(1)), T.lscalar()
    outputs = [first[i : i + 2] * w, first[5:].mean(0), means_by_closure(first)]
    function = theano.function([i], outputs, updates=[(w, w + 1)])
    swapped = function.copy(swap={first: second})
    again = swapped.copy(swap={second: third})
    results = [*function(1), *swapped(1), *again(1)[:3], *function(2)]
    second.set_value(X + 3)
    return [*results, *swapped(300)]


def deep_copies(shared):
    x = shared(X)
    others = [copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x.clone()]
    x.set_value(X + 1)
    return [each.sum(0).eval() for each in others] + [np.asarray(x.container.value)]


HABITS = [
    givens_in_a_scan,
    gradient_through_a_scan,
    a_weights_gradient_through_nested_scans,
    pytest.param(an_op_from_a_graph, marks=not_on_pytensor),
    found_among_the_inputs,
    pytest.param(swapped_in_copies, marks=pytest.mark.with_c),  # without C, the plain copy of a scan is wrong
    deep_copies,
]


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit(habit):
    gpuslab.configure(memory=2000)
    assert_close(habit(gpuslab.load), habit(theano.shared))


def test_a_swap_between_a_dataset_and_an_ordinary_variable():
    gpuslab.configure(memory=2000)
    dataset, plain = gpuslab.load(X), theano.shared(X + 1)
    for old, new, values in [(dataset, plain, X + 1), (plain, dataset, X)]:
        function = theano.function([], [old.sum(0)]).copy()
        assert_close(function.copy(swap={old: new})(), [values.sum(0)])
    with pytest.raises(ValueError, match="swap takes"):
        function.copy(swap={dataset: plain})


def test_a_rewrite_that_fails_leaves_no_function_on_the_stand_in(monkeypatch):
    monkeypatch.setattr("gpuslab.graph.stages.with_stock_ops", lambda outputs: 1 / 0)
    with change_flags(on_opt_error="ignore"), pytest.raises(ZeroDivisionError):
        gpuslab.load(X).sum().eval()


def test_the_stand_in_is_no_default_value():
    with pytest.raises(gpuslab.GpuslabError, match="givens"):
        theano.In(T.fmatrix(), value=gpuslab.load(X))


@pytest.mark.skipif(DEVICE.startswith("opencl"), reason="there Theano itself can't reduce with no optimizer")
def test_with_no_optimizer():
    x, i = gpuslab.load(X, memory=2000), T.lscalar()
    outputs = [x[i : i + 2], x.shape, x.sum(0), (x * 2)[i], means_by_closure(x)]
    expected = [X[3:5], np.array(X.shape), X.sum(0), X[3] * 2, X.reshape(40, -1).mean(1)]
    assert_close(theano.function([i], outputs, mode=theano.compile.Mode(optimizer=None))(3), expected)
