"""The ends of a sort over rows are those of NumPy's stable sort, under a budget that not even the scores fit."""

import pickle
import sys

import numpy as np
import pytest

import gpuslab
from gpuslab.graph.totals import Top, top_places
from tests.support import Spent, assert_same, slow
from tests.support.framework import DEVICE, T, not_on_pytensor, scan, softmax, theano, theano_only
from tests.support.loading import loader_of_files
from tests.support.programs import run

N = 403
RANDOM = np.random.RandomState(0)
# Small whole numbers: the products are exact whatever the piece, and most scores tie.
ITEMS, QUERIES, BIAS = (RANDOM.randint(-2, 3, shape).astype("float32") for shape in [(N, 8), (5, 8), N])
SCORES = QUERIES.dot(ITEMS.T)
BUDGET = ITEMS.nbytes // 8


def ranking(scores, axis=-1):
    return np.argsort(scores, axis, kind="stable")


def assert_all_same(ours, expected):
    assert len(ours) == len(expected)
    for one, other in zip(ours, expected):
        assert_same(np.asarray(one), np.asarray(other))


@pytest.fixture
def load(tmp_path):
    gpuslab.configure(memory=BUDGET)
    return loader_of_files(tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint64", "bool"])
def test_the_size_of_the_pieces_changes_nothing(dtype):
    values = np.random.RandomState(1).randint(0, 4, (2, 3, 29)).astype(dtype)
    if dtype == "float32":
        values = np.float32([np.nan, -0.0, 0.0, np.inf])[values.astype(int)]
    for k in (0, 1, -1, 4, -4, 20, -20, 29, -29):
        expected = ranking(values)[..., ::-1][..., :k] if k > 0 else ranking(values)[..., :-k]
        for size in (1, 3, 10, 29):
            top = Top()
            for start in range(0, 29, size):
                numbers = np.arange(29)[start : start + size]
                keys = numbers[top_places(values[..., numbers], numbers, k)]
                top.add([keys, np.take_along_axis(values, keys, -1), keys, k])
            assert_same(top.parts[0], expected)


@pytest.mark.graph
def test_the_best_rows_and_their_scores_take_one_pass_for_any_k_and_are_pickled(load):
    items, q, k = load(ITEMS), T.fmatrix(), T.iscalar()
    scores = q.dot(items.T)
    function = theano.function([q, k], [T.argsort(-scores, 1)[:, :k], T.sort(scores, 1)[:, -k:]])
    for each in (function, pickle.loads(pickle.dumps(function))):
        for count in (7, 0, 1, 150, N + 9, -3):
            spent = Spent()
            assert_all_same(each(QUERIES, count), [ranking(-SCORES)[:, :count], np.sort(SCORES)[:, -count:]])
            assert spent.bytes_read <= ITEMS.nbytes
    assert gpuslab.stats().slab_bytes_peak <= BUDGET


ENDS = {
    "ends": lambda sort, s: [sort(s, 1)[:, ::-1][:, :6], sort(s, -1)[:, :-7:-1], sort(s, 1)[:, 1:][:, :4]],
    "single ranks": lambda sort, s: [sort(s, 1)[:, 0], sort(s, 1)[2, -1], sort(s, 1)[:, N // 2], sort(s, 1)[:, :1]],
    "first axis": lambda sort, s: [sort(s.T, 0)[:6], sort(s.T, 0)[-6:, 1:3], sort(s, 1).T[:9:2]],
    "vector": lambda sort, s: [sort(s[0], 0)[:6], sort(s[1], 0)[::-1][:6], sort(s[2], 0)[:0]],
    "flattened": lambda sort, s: [sort(s, None)[-30:], sort(s.T, None)[:30]],
    "integers": lambda sort, s: [sort(s.astype("int8"), 1)[:, :6], (-sort(s, 1)).astype("int32")[:, -6:]],
    "by its shape": lambda sort, s: [(order := sort(s, 1))[:, order.shape[1] - 4 :]],
}


@pytest.mark.graph
@pytest.mark.slow
@pytest.mark.parametrize("name", ENDS)
def test_any_slice_of_a_sort(load, name):
    scores = theano.shared(QUERIES).dot(load(ITEMS).T)
    function = theano.function([], [*ENDS[name](T.argsort, scores), *ENDS[name](T.sort, scores)])
    assert_all_same(function(), [*ENDS[name](ranking, SCORES), *ENDS[name](np.sort, SCORES)])


@pytest.mark.graph
@pytest.mark.slow
def test_nan_is_the_largest_and_set_value_brings_other_rows(load):
    values = np.where(ITEMS == 2, np.nan, ITEMS)
    items = load(values)
    function = theano.function([], [T.argsort(items, 0)[-5:], T.argsort(-items, 0)[:350], T.sort(items, 0)[-99:]])
    for rows in (values, values[:3], values[:0]):
        if rows is not values:
            items.set_value(rows)
        assert_all_same(function(), [ranking(rows, 0)[-5:], ranking(-rows, 0)[:350], np.sort(rows, 0)[-99:]])


@pytest.mark.graph
@not_on_pytensor
def test_topk_gives_the_most_extreme_first_and_the_lower_of_equal_rows(load):
    q, k = T.fmatrix(), T.iscalar()
    function = theano.function([q, k], T.topk_and_argtopk(q.dot(load(ITEMS).T), k, sorted=False, idx_dtype="int16"))
    for count in (7, -7, 1, 150, -N):
        best = ranking(-np.sign(count) * SCORES)[:, : abs(count)]
        assert_all_same(function(QUERIES, count), [np.take_along_axis(SCORES, best, 1), best.astype("int16")])
    for count in (0, N + 1, -N - 1):
        with pytest.raises(ValueError, match=f"topk can't take {count} of {N} rows"):
            function(QUERIES, count)


@pytest.mark.graph
@pytest.mark.slow
@not_on_pytensor
def test_topk_along_the_first_axis_and_all(load):
    items = load(ITEMS)
    outputs = [T.argtopk(items, 4, 0, False), T.topk(items, -4, None, False)]
    expected = [ranking(-ITEMS, 0)[:4], np.sort(ITEMS, None)[:4]]
    assert_all_same(theano.function([], outputs)(), expected)


@pytest.mark.graph
@pytest.mark.slow
@not_on_pytensor
@pytest.mark.skipif(DEVICE != "cpu", reason="Theano's own kernel needs a real CUDA card")
def test_topk_within_each_row_is_split_too(load):
    assert_same(T.topk(load(ITEMS) * 2, 1, 1, False).eval(), 2 * ITEMS.max(1, keepdims=True))


@pytest.mark.graph
@pytest.mark.slow
def test_wide_rows_are_sorted_one_by_one_beside_a_loaded_bias(load):
    wide = np.tile(SCORES, (8, 1))
    gpuslab.configure(memory=wide.nbytes // 4)
    assert_same(T.sort(load(wide) + load(BIAS), 1)[:, :3].eval(), np.sort(wide + BIAS)[:, :3])


@pytest.mark.graph
@pytest.mark.slow
def test_seen_items_are_masked(load):
    q, users, seen = T.fmatrix(), T.lvector(), T.lvector()
    scores = T.set_subtensor(q.dot(load(ITEMS).T)[users, seen], np.float32(-np.inf))
    scores = T.inc_subtensor(scores[users, seen - 1], seen.astype("float32") % 5)
    function = theano.function([q, users, seen], T.argsort(-scores, 1)[:, :5])
    pairs, expected = (np.array([0, 1, 1, 1, 4]), np.array([*ranking(-SCORES)[:2, 0], 9, 9, -1])), SCORES.copy()
    expected[pairs] = -np.inf
    np.add.at(expected, (pairs[0], pairs[1] - 1), pairs[1] % 5)
    assert_same(function(QUERIES, *pairs), ranking(-expected)[:, :5])


@pytest.mark.graph
@pytest.mark.slow
@not_on_pytensor
def test_the_gradient_of_topk(load):
    q = T.fmatrix()
    gradient = theano.grad(T.topk(q.dot(load(ITEMS).T), 3, sorted=False).sum(), q)
    assert_same(gradient.eval({q: QUERIES}), ITEMS[ranking(-SCORES)[:, :3]].sum(1))


def cosine(xp, q, items):
    return q.dot(items.T) / xp.sqrt((items**2).sum(1)) / xp.sqrt((q**2).sum(1, keepdims=True))


def log_softmax(scores):
    return scores - np.logaddexp.reduce(scores, 1, keepdims=True)


SCORINGS = {
    "bias": (lambda q, e, b: q.dot(e.T) + b, SCORES + BIAS),
    "cosine": (lambda q, e, b: cosine(T, q, e), cosine(np, QUERIES, ITEMS)),
    "softmax": (lambda q, e, b: softmax(q.dot(e.T) + b), np.exp(log_softmax(SCORES + BIAS))),
    "log of a softmax": (lambda q, e, b: T.log(softmax(200 * q.dot(e.T))), log_softmax(200 * SCORES)),
    "queries by number": (
        lambda q, e, b: cosine(T, e[q[:, 0].astype("int32")], e),
        cosine(np, ITEMS[QUERIES[:, 0].astype(int)], ITEMS),
    ),
    "a slice as queries": (lambda q, e, b: e[:3].dot(e.T), ITEMS[:3].dot(ITEMS.T)),
}


@pytest.mark.graph
@pytest.mark.parametrize("name", map(slow, SCORINGS))
def test_scores_of_any_kind(load, name):
    (build, expected), q = SCORINGS[name], T.fmatrix()
    scores = build(q, load(ITEMS), theano.shared(BIAS))
    top = T.argsort(-scores, 1)[:, :6]
    outputs = [top, -T.sort(-scores, 1)[:, :6], scores[T.arange(top.shape[0])[:, None], top]]
    best, values, looked_up = theano.function([q], outputs, on_unused_input="ignore")(QUERIES)
    for ours in (values, looked_up, np.take_along_axis(expected, best, 1)):
        np.testing.assert_allclose(ours, -np.sort(-expected)[:, :6], rtol=1e-4, atol=1e-3 * (expected.min() < -999))
    assert np.all((np.diff(values) < 0) | (np.diff(best) > 0))


@pytest.mark.graph
@pytest.mark.slow
def test_the_chosen_rows_are_fetched(load):
    items, q = load(ITEMS), T.fmatrix()
    best = T.argsort(-q.dot(items.T), 1)[:, :3]
    function, spent, expected = theano.function([q], items[best]), Spent(), ranking(-SCORES)[:, :3]
    assert_same(function(QUERIES), ITEMS[expected])
    assert spent.bytes_read <= ITEMS.nbytes + ITEMS[expected].nbytes
    assert_same(items[T.argsort(items.sum(1))[-4:]].eval(), ITEMS[ranking(ITEMS.sum(1))[-4:]])


@pytest.mark.graph
@pytest.mark.slow
def test_in_a_scans_step(load):
    items, q = load(ITEMS), T.fmatrix()
    best = scan(lambda query: T.argsort(-items.dot(query))[:4], q)
    assert_same(best.eval({q: QUERIES}), ranking(-SCORES)[:, :4])


@pytest.mark.graph
@pytest.mark.slow
@theano_only
def test_the_estimate_does_not_grow_with_the_rows(load):
    q, peaks = T.fmatrix(), []
    for repeats in (1, 10):
        function = theano.function([q], T.sort(q.dot(load(np.tile(ITEMS, (repeats, 1))).T), 1)[:, :150] * 2)
        estimate = gpuslab.estimate(function, QUERIES)
        assert not estimate.unknown
        peaks.append(estimate.peak_bytes)
    assert peaks[0] == peaks[1]


@pytest.mark.graph
@pytest.mark.slow
def test_a_table_stays_paged_under_auto():
    program = f"""
import gpuslab.auto, numpy as np, {theano.__name__} as theano, {theano.__name__}.tensor as T
table = np.random.RandomState(0).randint(-2, 3, (5000, 8)).astype("float32")
E, ids = theano.shared(table), T.lvector()
best = T.argsort(-E[ids].dot(E.T), 1)[:, :5].eval({{ids: [3, 4999]}})
assert np.array_equal(best, np.argsort(-table[[3, 4999]].dot(table.T), 1, kind="stable")[:, :5])
print("gpuslab" in repr(E))
"""
    assert run(sys.executable, "-c", program, GPUSLAB_AUTO_MIN="10kB", GPUSLAB_MEMORY="20kB") == "True\n"
