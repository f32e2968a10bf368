"""Programs for a simulated card whose settings are read when the process starts."""

import ctypes
import gc
import tempfile
from pathlib import Path

import numpy as np
import theano
import theano.tensor as T

import gpuslab
from tests.simulated_card import Card
from tests.support import read_only, sample

MiB = 2**20


def trainer(inputs, batch):
    """It returns nothing, so the host runs ahead of the card. The weights depend on every row and on their order."""
    weights = theano.shared(np.zeros(256, "float32"))
    return theano.function(inputs, updates={weights: weights / 2 + batch.sum(0)}), weights


def pinned_copy(array):
    copy = array.copy()
    with theano.gpuarray.get_context(None):
        address, size = ctypes.c_void_p(copy.ctypes.data), ctypes.c_size_t(copy.nbytes)
        ctypes.CDLL("libcuda.so.1").cuMemHostRegister_v2(address, size, 0)
    return copy


def unpin(array):
    with theano.gpuarray.get_context(None):
        ctypes.CDLL("libcuda.so.1").cuMemHostUnregister(ctypes.c_void_p(array.ctypes.data))


def trained_weights(way, source, size, n_rows):
    """After each step of two epochs on the card, and the rows of those steps."""
    i, order = T.lscalar(), np.random.RandomState(0).permutation(n_rows) if way == "perm" else np.arange(n_rows)
    if way in ("load", "perm"):
        rows = slice(i * size, (i + 1) * size)
        feed, rows_of = range(-(-n_rows // size)), lambda index: order[index * size : (index + 1) * size]
        step, weights = trainer([i], gpuslab.load(source)[theano.shared(order)[rows] if way == "perm" else rows])
    else:
        data = gpuslab.sequences(source, lengths=[1] * n_rows) if way == "sequences" else source
        feed = gpuslab.Feed(data, batch_size=size, transform=(lambda x, rng: x + 0) if way == "transform" else None)
        step, weights = trainer([feed.index], feed.batch[0].reshape((-1, 256)))
        rows_of = feed.rows
    steps, history = [], []
    for _ in range(2):
        for index in feed:
            step(index)
            steps.append(rows_of(index))
            history.append(weights.get_value(borrow=True, return_internal_type=True).copy())
    return np.array([np.asarray(each) for each in history]), steps


def trains_as_theano_shared():
    data, v = sample((3000, 256)), T.lvector()
    plain, expected = trainer([v], theano.shared(data)[v])
    pinned = pinned_copy(data)
    gpuslab.configure(memory=data.nbytes // 3, host_memory=8 * MiB)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder) / "x.npy", data)
        cases = [(way, path, 160) for way in ("load", "perm", "Feed", "transform", "sequences")]
        in_ram = [data.copy(), read_only(data)]
        cases += [(way, array, 160) for way in ("load", "perm", "Feed") for array in in_ram]
        for way, source, size in [*cases, ("load", path, 25), ("Feed", pinned, 25), ("load", pinned, 160)]:
            history, steps = trained_weights(way, source, size, len(data))
            expected.set_value(np.zeros(256, "float32"))
            for weights, rows in zip(history, steps):
                plain(rows)
                assert np.array_equal(weights, expected.get_value()), (way, size)

    # The user's pinned array may be written to as soon as a call has returned.
    step, weights = trainer([v], gpuslab.load(pinned)[v[0] : v[1]])
    step([2000, 2200])
    pinned[:] = 0
    assert np.array_equal(weights.get_value(), data[2000:2200].sum(0))
    print(Card()["pinned_peak"])


def crops_while_the_host_runs_ahead():
    data, crop = sample((3000, 18, 15), "uint8"), gpuslab.RandomCrop(16, flip=True, pad=1)
    gpuslab.configure(memory=data.nbytes // 2)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder) / "x.npy", data)
        for source, transform in [(path, None), (read_only(data), None), (data, None), (path, lambda x, rng: x)]:
            images, options = gpuslab.open(source, dtype="float32"), {"augment": crop, "transform": transform}
            with gpuslab.Feed(images, batch_size=64, **options) as feed:
                step, weights = trainer([feed.index], feed.batch[0].reshape((-1, 256)))
                history, expected = [], np.zeros(256, "float32")
                for index in feed.steps(100):
                    step(index)
                    history.append(weights.get_value(borrow=True, return_internal_type=True).copy())
            for actual, (x,) in zip(history, gpuslab.batches(images, batch_size=64, **options).steps()):
                expected = expected / 2 + x.reshape(-1, 256).sum(0)
                assert np.array_equal(np.asarray(actual), expected), (type(source), transform)


def slabs_live_in_the_preallocated_block():
    card, i = Card(), T.lscalar()
    allocated, x = card["allocated"], gpuslab.load(np.broadcast_to(np.float32(1), (2**20, 256)))
    function = theano.function([i], x[i : i + 2])
    function(0)
    print(gpuslab.stats().slab_bytes_peak // MiB, int(card["allocated"] - allocated) // MiB)
    del x, function
    gc.collect()
    theano.shared(np.zeros(220 * MiB, "uint8"))
    print(int(card["refusals"]))
