"""Updates of a table that is larger than the budget, against the same function on `theano.shared`."""

import os
import warnings

import numpy as np
import pytest

import gpuslab
from gpuslab.errors import GpuslabWarning
from tests.support import Spent, run_python, slow
from tests.support.framework import DEVICE, T, softmax, theano

pytestmark = pytest.mark.graph

N_ROWS, WIDTH = 400, 8
TABLE = np.random.default_rng(0).uniform(0.5, 1.5, (N_ROWS, WIDTH)).astype("f4")
RATE = np.float32(0.01)
a, b = T.ivector("a"), T.lvector("b")


def loss(rows):
    return T.sqr(rows).sum()


def sgd(E, F):
    rows = E[a]
    return loss(rows), [(E, T.inc_subtensor(rows, -RATE * T.grad(loss(rows), rows)))]


def several_writes(E, F):
    first = T.inc_subtensor(E[a], RATE * E[b])
    second = T.set_subtensor(T.inc_subtensor(first[b, :3], first[a, 2:5] * RATE)[-1], 1)
    return second[a].sum() + E[a].sum(), [(E, second)]


def dense_gradient(E, F):
    cost = loss(E[a] - E[b.reshape((2, -1))].reshape((-1, WIDTH)))
    return cost, [(E, E - RATE * T.grad(cost, E))]


def adam_by_rows(E, F):
    """The running mean is read again after its write, so that repeated ids add up."""
    rows = E[a]
    gradient = T.grad(loss(rows), rows)
    squares = T.inc_subtensor(T.set_subtensor(F[a], F[a] * 0.5)[a], T.sqr(gradient))
    return loss(rows), [(F, squares), (E, T.inc_subtensor(rows, -RATE * gradient / T.sqrt(squares[a])))]


def clipped_adagrad(E, F):
    gradient = T.grad(loss(E[a]), E)
    norm = T.sqrt(T.sqr(gradient).sum())
    gradient = T.switch(norm > 1, gradient / norm, gradient)
    squares = F + gradient**2
    return norm, [(F, squares), (E, E - RATE * gradient / T.sqrt(squares + np.float32(1e-6)))]


def exchange(E, F):
    return E[:3] + F[a[0]], [(E, T.set_subtensor(E[:3], F[1:4])), (F, T.set_subtensor(F[1:4], E[:3]))]


def ids_from_the_table(E, F):
    nearest = E[a].argmax(1) * 40
    return nearest, [(E, T.inc_subtensor(T.inc_subtensor(E[a], RATE)[nearest], E[a] * RATE))]


def points_and_steps(E, F):
    E_new = T.inc_subtensor(T.inc_subtensor(E[a, b % WIDTH], RATE)[5:40:7, 1::2], RATE)
    return E[5:8], [(E, E_new), (F, T.inc_subtensor(F[a[0], 2], RATE))]


def beside_a_pass(E, F):
    """The ranks of some items among all, as a recommender is evaluated."""
    scores = T.tanh(E[a][: a.shape[0] // 6] / 4).dot(E.T).T
    return (scores > T.diag(scores[b[:2]]) + RATE).sum(0), sgd(E, F)[1]


def weight_decay(E, F):
    cost = loss(E[a]) + RATE * loss(E)
    return cost, [(E, E - RATE * T.grad(cost, E))]


def momentum(E, F):
    velocity = F * 0.5 - RATE * T.grad(loss(E[a]), E)
    return E[b], [(F, velocity), (E, E + velocity)]


def full_softmax(E, F):
    cost = -T.log(softmax(F[a[:2]].dot(E.T)))[T.arange(2), b[:2] % N_ROWS].mean()
    return cost, [(E, E - T.grad(cost, E)), (F, F - T.grad(cost, F))]


def tied_weights(E, F):
    cost = T.tanh(E[a[:2]].dot(E.T) * RATE).sum()
    return cost, [(E, E - RATE * T.grad(cost, E))]


def masked_words(E, F):
    """The ids are a matrix, and the mask has a fixed shape."""
    cost, is_trained = loss(E[a.reshape((3, 4))]), (np.arange(N_ROWS)[:, None] % 2).astype("f4")
    gradient = T.grad(cost, E)
    return cost, [(F, F * 0.5 + gradient), (E, E - RATE * gradient * is_trained)]


def reversal(E, F):
    return E[0], [(E, E[::-1] + F * RATE)]


def copy_and_rows(E, F):
    return F[a], [(F, E), *sgd(E, F)[1]]


def one_column(E, F):
    return E[a], [(E, T.inc_subtensor(E[:, 2], RATE))]


def fewer_rows(E, F):
    return F[-1], [(F, F[:-1] * 0.5)]


BY_ROWS = [sgd, several_writes, dense_gradient, adam_by_rows, clipped_adagrad, exchange]
BY_ROWS += map(slow, [ids_from_the_table, points_and_steps, beside_a_pass])
EVERY_ROW = [
    weight_decay,
    momentum,
    masked_words,
    reversal,
    *map(slow, [full_softmax, tied_weights, copy_and_rows, one_column, fewer_rows]),
]


def ids(random):
    """Repeated and negative ones, within and beyond the rows that stay on the card."""
    return (random.zipf(1.3, 12) * 7 % (2 * N_ROWS - 20) - N_ROWS + 10).astype("i4")


def trained(share, program):
    tables, random = [share(TABLE.copy()), share(TABLE[::-1].copy())], np.random.default_rng(1)
    output, updates = program(*tables)
    step = theano.function([a, b], output, updates=updates, on_unused_input="ignore")
    outputs = [np.array(step(ids(random) % 390, ids(random))) for _ in range(4)]
    outputs += [np.array(step(ids(random), ids(random))) for _ in range(3)]
    return [*outputs, *(np.asarray(each.get_value()) for each in tables)]


def assert_trains_as_theano(program):
    expected = trained(theano.shared, program)
    assert not (np.array_equal(expected[-2], TABLE) and np.array_equal(expected[-1], TABLE[::-1]))
    gpuslab.configure(memory=TABLE.nbytes // 2)
    for ours, theirs in zip(trained(gpuslab.load, program), expected):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-6)
    assert gpuslab.stats().slab_bytes_peak <= TABLE.nbytes // 2


@pytest.mark.parametrize("program", BY_ROWS)
def test_an_update_by_rows(program):
    with warnings.catch_warnings():
        warnings.simplefilter("error", GpuslabWarning)
        assert_trains_as_theano(program)


@pytest.mark.parametrize("program", EVERY_ROW)
def test_an_update_of_every_row(program):
    with pytest.warns(GpuslabWarning, match=r"changes every row, so each call reads and writes 12.\d"):
        assert_trains_as_theano(program)


@pytest.mark.backend
@pytest.mark.parametrize("program", [sgd, adam_by_rows])
def test_a_step_moves_each_touched_row_once(program):
    gpuslab.configure(memory=TABLE.nbytes // 2)
    output, updates = program(gpuslab.load(TABLE.copy()), gpuslab.load(TABLE.copy()))
    step = theano.function([a], output, updates=updates)
    step([7, 9])
    spent, row_bytes = Spent(), TABLE[0].nbytes * len(updates)
    step([1, 399, 2, 399, 300, -1, 1])
    if DEVICE == "cpu":
        assert spent.bytes_read == 4 * row_bytes
    else:  # the first rows are on the card
        assert (spent.bytes_uploaded, spent.bytes_downloaded) == (2 * row_bytes, 4 * row_bytes)


def test_a_call_that_fails_changes_no_table():
    table, other = TABLE.copy(), gpuslab.load(TABLE)
    cost, updates = sgd(gpuslab.load(table), None)
    step = theano.function([a, b], [cost, other[b]], updates=updates)
    for rows, others in (([0, N_ROWS], [0]), ([0, -N_ROWS - 1], [0]), ([0], [N_ROWS])):
        with pytest.raises((IndexError, ValueError)):
            step(rows, others)
    np.testing.assert_array_equal(table, TABLE)
    step(np.array([], "i4"), [0])
    np.testing.assert_array_equal(table, TABLE)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cuda", reason="these are settings of the simulated card")
@pytest.mark.parametrize(
    "settings",
    [
        {"CARD_ORDER": "uploads-first"},
        {"CARD_ORDER": "early"},
        {"CARD_PINNABLE": "8192"},
        {"THEANO_FLAGS": f"{os.environ.get('THEANO_FLAGS')},gpuarray.single_stream=False"},
    ],
)
def test_on_a_card_that_works_otherwise(settings):
    program = """
        from tests.graph.tables.test_updates import *
        assert DEVICE == "cuda"
        for program in (several_writes, adam_by_rows, momentum):
            assert_trains_as_theano(program)
        print("trained")
    """
    assert "trained" in run_python(program, **settings)
