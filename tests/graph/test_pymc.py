"""PyMC3 on Theano-PyMC, and PyMC on PyTensor, with data that doesn't fit the budget."""

import contextlib
import importlib

import numpy as np
import pytest

import gpuslab
from tests.support import run_python, write_npy
from tests.support.compiler import is_installed
from tests.support.framework import IS_PYTENSOR, T, change_flags

IS_PYMC3 = is_installed("pymc3")
pm = importlib.import_module("pymc3") if IS_PYMC3 else pytest.importorskip("pymc")
pytestmark = [pytest.mark.graph, pytest.mark.any_device]
pymc3_only = pytest.mark.skipif(not IS_PYMC3, reason="tests/array has PyMC's")

N_ROWS, BUDGET = 1500, 4000
POINT = {"slopes": np.array([0.5, -1, 2], "float32"), "noise_log__": np.float32(-0.5)}


@pytest.fixture(autouse=True)
def flags_as_they_were():
    """PyMC3 leaves `compute_test_value` on after a model has been entered within itself."""
    with contextlib.nullcontext() if IS_PYTENSOR else change_flags(compute_test_value="off"):
        yield


def table(n_rows=N_ROWS, seed=0):
    """In float64, which PyMC casts."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(n_rows, 3))
    return x, x @ [1, -2, 3] + random.normal(size=n_rows) / 2


def regression(x, y):
    slopes = pm.Normal("slopes", 0, 5, shape=3)
    pm.Normal("y", T.dot(x, slopes), pm.HalfNormal("noise", 2), observed=y)


def logp_of(model):
    return model.logp if IS_PYMC3 else model.compile_logp()


@pytest.fixture
def load(tmp_path_factory):
    gpuslab.configure(memory=BUDGET)
    yield lambda array: gpuslab.load(write_npy(tmp_path_factory.mktemp("data"), array))
    assert 0 < gpuslab.stats().slab_bytes_peak <= BUDGET


@pymc3_only
@pytest.mark.parametrize("paged", ["both", "observed", "inputs"])
def test_logp_and_its_gradient(load, paged):
    x, y = map(np.float32, table())
    results = []
    for data in ((x if paged == "observed" else load(x), y if paged == "inputs" else load(y)), (x, y)):
        with pm.Model() as model:
            regression(*data)
        results.append([model.logp(POINT), *model.dlogp()(POINT)])
    np.testing.assert_allclose(*results, rtol=1e-4)


@pymc3_only
def test_groups_by_an_ndarray(load):
    y, groups = table()[1], np.arange(N_ROWS) % 4
    results, point = [], {"means": np.arange(4, dtype="float32")}
    for observed in (load(y), y):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("means", shape=4)[groups], 3, observed=observed)
        results.append([model.logp(point), *model.dlogp()(point)])
    np.testing.assert_allclose(*results, rtol=1e-3)


@pymc3_only
def test_find_map_draws_and_predictions(load):
    x, y = map(np.float32, table())
    results = []
    for data in ((load(x), load(y)), (x, y)):
        with pm.Model():
            regression(*data)
            best = pm.find_MAP(progressbar=False)
            step = pm.HamiltonianMC(step_scale=0.004, path_length=0.008, adapt_step_size=False)
            options = {"chains": 1, "random_seed": 1, "progressbar": False, "return_inferencedata": False}
            trace = pm.sample(5, step=step, tune=0, start=POINT, compute_convergence_checks=False, **options)
            predicted = pm.sample_posterior_predictive([POINT | {"noise": 0.5}], random_seed=1, progressbar=False)["y"]
        assert predicted.shape == (1, N_ROWS) and len(np.unique(trace["noise"])) > 1
        results.append([*best["slopes"], best["noise"], *trace["slopes"].ravel(), *predicted[0]])
    np.testing.assert_allclose(*results, atol=0.01)


def test_set_data_swaps_a_dataset_under_a_compiled_function(load):
    first, second, third = table(), table(N_ROWS + 7, seed=1), table(5, seed=2)
    results = []
    for given in (load, np.asarray):
        with pm.Model() as model:
            regression(pm.Data("x", given(first[0])), pm.Data("seen", given(first[1])))
            logp = logp_of(model)
            results.append([logp(POINT)])
            for x, y in (map(given, second), third):
                pm.set_data({"x": x, "seen": y})
                results[-1].append(logp(POINT))
    np.testing.assert_allclose(*results, rtol=1e-4)


def test_set_data_under_auto(tmp_path):
    program = f"""
        import sys, gpuslab, gpuslab.auto, numpy as np, {pm.__name__} as pm
        other = gpuslab.load(sys.argv[1])
        with pm.Model() as model:
            large, small = pm.Data("large", np.ones(5000)), pm.Data("small", np.ones(2))
            total = (large.sum() + small.sum()).eval
            print(total(), hasattr(large.container, "dataset"))
            pm.set_data({{"large": np.ones(6000), "small": other}})
            print(total(), hasattr(small.container, "dataset"))
    """
    output = run_python(program, write_npy(tmp_path, np.ones(7000)), GPUSLAB_AUTO_MIN="1kB")
    assert output.split() == ["5002.0", "True", "13000.0", "True"]
