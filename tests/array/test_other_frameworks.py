"""PyMC, PyTorch, JAX and zarr 3, which the newest environment has."""

import numcodecs
import numpy as np
import pytensor
import pytest
import torch
import zarr

import gpuslab
from examples import minibatch_advi, torch_and_jax
from tests.support import FORMATS, assert_same, run_python, sample, write_npy

X = sample((60, 5, 4))


def test_pymc_recovers_known_parameters(tmp_path):
    minibatch_advi.write(tmp_path / "table.npy")
    slopes, noise = minibatch_advi.fit(tmp_path / "table.npy")
    np.testing.assert_allclose([*slopes, noise], [*minibatch_advi.SLOPES, minibatch_advi.NOISE], atol=0.06)
    assert gpuslab.stats().slab_bytes_peak <= 4e6


def test_pymc_observes_a_dataset_and_a_feeds_batch():
    import pymc as pm

    values = sample((50,))
    feed = gpuslab.Feed(values, batch_size=10, shuffle=False)
    index = pytensor.shared(np.int64(next(iter(feed))))
    batch = pytensor.graph.replace.clone_replace(feed.batch[0], {feed.index: index})
    for ours, plain in ((gpuslab.load(values), values), (batch, values[:10])):
        logps = []
        for observed in (ours, plain):
            with pm.Model() as model:
                pm.Normal("y", pm.Normal("mean"), 30, observed=observed)
            logps.append(model.compile_logp()({"mean": np.float32(1)}))
        assert logps[0] == pytest.approx(logps[1])


def test_pymc_observes_more_than_fits(tmp_path):
    import pymc as pm

    inputs = sample((4000, 6)) / 120
    outputs = inputs.sum(1) + sample((4000,), seed=1) / 120
    gpuslab.configure(memory=outputs.nbytes // 8)

    def evaluate(x, y):
        with pm.Model() as model:
            pm.Normal("y", x @ pm.Normal("slopes", shape=6), pm.Normal("noise"), observed=y)
        function = model.compile_fn([model.logp(), model.dlogp()], inputs=model.value_vars)
        return [function({"slopes": np.full(6, 0.9, "float32"), "noise": np.float32(noise)}) for noise in (0.5, -1)]

    ours = evaluate(gpuslab.load(write_npy(tmp_path, inputs)), gpuslab.load(outputs))
    plain = evaluate(pytensor.shared(inputs), outputs)
    for one, other in zip(ours[0], plain[0]):
        np.testing.assert_allclose(one, other, rtol=1e-4)
    assert ours[1][0] == plain[1][0] == -np.inf  # PyMC's own rewrites reach the pieces
    assert 0 < gpuslab.stats().slab_bytes_peak <= outputs.nbytes // 8


def test_a_checkpoint_holds_pytensors_generators(tmp_path):
    stream = pytensor.shared(np.random.default_rng(0))
    following, draw = pytensor.tensor.random.normal(rng=stream, return_next_rng=True)
    function = pytensor.function([], draw, updates={stream: following})
    checkpoint = gpuslab.Checkpoint(tmp_path, [function])
    checkpoint.save()
    expected = [function(), function()]
    checkpoint.restore()
    assert [function(), function()] == expected


def test_choosing_the_backend():
    program = "import gpuslab, sys; print(gpuslab.load([4, 5], backend='pytensor')[1].eval(), 'theano' in sys.modules)"
    assert run_python(program) == "5 False\n"
    for wrong in (lambda: gpuslab.load(X, backend="theano"), lambda: gpuslab.estimate):
        with pytest.raises(ImportError, match=r"\[theano\]"):
            wrong()


@pytest.mark.parametrize("columns", [3, 5000, 100_000])
def test_torch_and_jax_take_batches_without_a_copy(monkeypatch, columns):
    data, served, batches = sample((50, columns)), [], gpuslab.batches
    monkeypatch.setattr(gpuslab, "batches", lambda *a, **k: (served.append(b[0]) or b for b in batches(*a, **k)))
    for loader, address in ((torch_and_jax.for_torch, "data_ptr"), (torch_and_jax.for_jax, "unsafe_buffer_pointer")):
        for rows, numbers in loader(data, np.arange(50, dtype="int32"), batch_size=8):
            assert getattr(rows, address)() == served[-1].ctypes.data
            assert_same(rows, data[np.asarray(numbers)])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_arrays_survive_in_dataloader_workers(tmp_path, start):
    # An h5py file that is open for writing is locked against other processes.
    names = [name for name in FORMATS if start == "fork" or name != "writable h5py dataset"]
    arrays = []
    for name in names:
        (tmp_path / name).mkdir()
        arrays.append(gpuslab.open(FORMATS[name](tmp_path / name, X)))
        assert_same(arrays[-1], X)
    dataset = torch.utils.data.ConcatDataset(arrays)
    loader = torch.utils.data.DataLoader(dataset, 10, num_workers=2, multiprocessing_context=start, timeout=300)
    assert_same(torch.cat(list(loader)), np.concatenate([X] * len(arrays)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shards": (20, 6, 4), "chunks": (10, 3, 2)},
        {"filters": [zarr.codecs.numcodecs.Delta(dtype="float32")]},
        {"filters": [zarr.codecs.numcodecs.FixedScaleOffset(offset=1, scale=2, dtype="f4", astype="i2")]},
        {"zarr_format": 2, "filters": [numcodecs.Delta("f4")], "order": "F"},
    ],
)
def test_stores_of_zarr_3(tmp_path, options):
    array = zarr.create_array(tmp_path / "x.zarr", data=X, **options)
    assert_same(gpuslab.open(tmp_path / "x.zarr"), X)
    assert_same(gpuslab.open(array), X)
