"""Keras 2.2 on Theano, against the same program on ndarrays and without `gpuslab.auto`."""

import collections.abc
import json
import os
from unittest import mock

import h5py
import numpy as np
import pytest

import gpuslab
from tests.support import run_python, sample

pytestmark = [pytest.mark.graph, pytest.mark.any_device]

X, Y = sample((100, 6)) / 120, sample((100,), "int32") % 3


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    with mock.patch.dict(os.environ, KERAS_HOME=str(tmp_path_factory.mktemp("keras")), KERAS_BACKEND="theano"):
        with mock.patch.object(collections, "Iterable", collections.abc.Iterable, create=True):
            import keras
        yield keras


@pytest.fixture(scope="module")
def trained(keras):
    """Call it with a function that trains a model. It gives the losses and the weights, always from the same start."""
    model = keras.Sequential([keras.layers.Dense(1, input_shape=(6,), kernel_initializer="zeros")])
    model.compile("sgd", "mse")

    def train(fit):
        model.set_weights([np.zeros_like(each) for each in model.get_weights()])
        np.random.seed(0)
        return fit(model).history, [each.tolist() for each in model.get_weights()]

    train.model = model
    return train


@pytest.fixture
def lazy(tmp_path):
    with h5py.File(tmp_path / "train.h5", "w") as file:
        file["x"], file["y"] = X, Y
    return gpuslab.open(tmp_path / "train.h5", "x"), gpuslab.open(tmp_path / "train.h5", "y")


@pytest.mark.parametrize("shuffle", [True, False, "batch"])
@pytest.mark.slow
@pytest.mark.versions
def test_fit_and_predict(trained, lazy, shuffle):
    options = {"batch_size": 16, "epochs": 2, "shuffle": shuffle, "validation_split": 0.2, "verbose": 0}
    expected = trained(lambda model: model.fit(X, Y, **options))
    before = gpuslab.stats().bytes_read
    assert trained(lambda model: model.fit(lazy[0], Y, **options)) == expected
    assert gpuslab.stats().bytes_read - before >= 2 * X.nbytes  # in each epoch, and not once into RAM
    assert trained(lambda model: model.fit(*lazy, **options)) == expected
    assert np.array_equal(trained.model.predict(lazy[0]), trained.model.predict(X))
    assert trained.model.evaluate(*lazy, verbose=0) == trained.model.evaluate(X, Y, verbose=0)


def test_a_prepared_array(trained, lazy):
    def fit(x):
        return trained(lambda model: model.fit(x.astype("float64") / 2 - X[0], Y, validation_split=0.2, verbose=0))

    assert fit(lazy[0]) == fit(X)


@pytest.mark.parametrize("workers", [0, 1])
def test_fit_generator(trained, lazy, workers):
    def fit(steps, held_out):
        return trained(
            lambda model: model.fit_generator(steps, 7, 2, verbose=0, validation_data=held_out, workers=workers)
        )

    rows = gpuslab.batches(np.arange(100), batch_size=16).steps(14)
    expected = fit(((X[each], Y[each]) for (each,) in list(rows) * 3), (X, Y))
    batches = gpuslab.batches(*lazy, batch_size=16)
    assert fit(batches.steps(), lazy) == expected
    batches.close()


EMBEDDING = """
    import collections.abc, json, sys, warnings
    collections.Iterable = collections.abc.Iterable
    import gpuslab, h5py, keras, numpy as np

    random = np.random.RandomState(0)
    start, ids, targets = random.rand(4000, 8).astype("float32"), random.randint(4000, size=(24, 3)), random.rand(24, 8)

    def train():
        table = keras.layers.Embedding(4000, 8, embeddings_initializer="zeros", weights=[start], input_length=3)
        model = keras.Sequential([table, keras.layers.GlobalAveragePooling1D()])
        model.compile(sys.argv[1], "mse")
        model.fit(ids, targets, batch_size=8, epochs=2, shuffle=False, verbose=0)
        model.save_weights(sys.argv[2])
        with h5py.File(sys.argv[2]) as file:
            saved = file[table.name][table.embeddings.name][:]
        return model, [model.predict(ids), *model.get_weights(), saved]

    _, expected = train()
    import gpuslab.auto
    from gpuslab.graph import stages
    stages.may_all_become_resident = lambda containers: False  # as on a card that is too small for the table
    with warnings.catch_warnings(record=True) as caught:
        model, found = train()
    assert hasattr(model.weights[0].container, "dataset") and model.count_params() == start.size
    assert not np.allclose(expected[1], start, rtol=0, atol=1e-5)
    for one, other in zip(found, expected):
        np.testing.assert_allclose(one, other, atol=1e-6)
    print(json.dumps([str(each.message) for each in caught if each.category is gpuslab.GpuslabWarning]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_an_embedding_under_auto(tmp_path, optimizer):
    variables = {"KERAS_HOME": str(tmp_path), "KERAS_BACKEND": "theano", "GPUSLAB_AUTO_MIN": "100kB"}
    warned = json.loads(run_python(EMBEDDING, optimizer, tmp_path / "weights.h5", GPUSLAB_MEMORY="100kB", **variables))
    assert bool(warned) == (optimizer != "adagrad"), warned  # of an update of every row
