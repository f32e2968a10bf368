"""The variable's life: training on it, swapping its data, pickling it."""

import gc
import os
import pickle
import weakref

import h5py
import numpy as np
import pytest

import gpuslab
from tests.support import DTYPES, FORMATS, Spent, assert_same, read_only, run_python, sample, slow, write_npy
from tests.support.framework import ON_NUMBA, T, on_device, scan, softmax, theano, theano_only
from tests.support.slicing import X, one_pass, slicer

pytestmark = pytest.mark.graph


def train(load, folder):
    """The program of someone who splits off a validation set and slices the rest in `givens`."""
    (train_x, train_t), (valid_x, valid_t) = [
        [load(folder / name, part) for name in ("train_f.npy", "train_t.npy")] for part in np.s_[:-20, -20:]
    ]
    x, t, i = T.matrix(), T.ivector(), T.lscalar()
    weights = theano.shared(np.zeros((6, 3), "f4"))
    cost = -T.log(softmax(x.dot(weights)))[T.arange(t.shape[0]), t].mean()
    batch = slice(i * 16, (i + 1) * 16)
    givens = {x: train_x[batch], t: T.cast(train_t.flatten(), "int32")[batch]}
    step = theano.function([i], cost, updates={weights: weights - 0.1 * T.grad(cost, weights)}, givens=givens)
    validate = theano.function([], cost, givens={x: valid_x, t: T.cast(valid_t.flatten(), "int32")})
    n_batches = -(-train_x.get_value(borrow=True).shape[0] // 16)
    return [[*(step(i) for i in range(n_batches)), validate()] for _ in range(3)]


def test_training_gives_the_losses_of_theano_shared(tmp_path):
    np.save(tmp_path / "train_f.npy", X / 120)
    np.save(tmp_path / "train_t.npy", X[:, :3].argmax(1).astype("f4")[:, None])
    expected = train(lambda path, rows: theano.shared(np.load(path)[rows, :], borrow=True), tmp_path)
    assert expected[-1][-1] < expected[0][-1]
    gpuslab.configure(memory=2000)
    assert_same(train(lambda path, rows: gpuslab.load(path)[rows, :], tmp_path), expected)
    assert_same(train(lambda path, rows: gpuslab.load(np.load(path)[rows, :], borrow=True), tmp_path), expected)
    assert 0 < gpuslab.stats().slab_bytes_peak <= 2000


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_dtypes(tmp_path, dtype):
    if dtype == "float16" and ON_NUMBA:
        pytest.skip("Numba has no float16")
    data, v = sample((200, 3), dtype), T.lvector()
    x = gpuslab.load(write_npy(tmp_path, data), memory=data.nbytes // 2)
    assert x.type == T.TensorType(dtype, (False, False))
    assert_same(one_pass(slicer(x)), data)
    assert_same(x[v].eval({v: [190, 3, 1]}), data[[190, 3, 1]])


@pytest.mark.parametrize(
    ("stored", "wanted"), [("uint8", "float32"), ("bool", "int64"), ("float16", "float32"), ("float64", "float32")]
)
def test_the_narrower_dtype_is_uploaded(tmp_path, stored, wanted):
    data = sample((200, 6), stored)
    x = gpuslab.load(write_npy(tmp_path, data), dtype=wanted)
    assert_same(one_pass(slicer(x)), data.astype(wanted))
    assert_same(x[T.constant([5, 2])].eval(), data[[5, 2]].astype(wanted))
    assert_same(theano.function([], x)(), data.astype(wanted))
    assert gpuslab.stats().bytes_uploaded == min(data.nbytes, data.astype(wanted).nbytes)


def test_name_and_broadcastable():
    x = gpuslab.load(X[:, :1], name="labels", broadcastable=(False, True))
    assert x.name == "labels"
    assert_same(slicer(x + gpuslab.load(X))(3, 6), (X[:, :1] + X)[3:6])
    with pytest.raises(gpuslab.GpuslabError, match="broadcastable"):
        gpuslab.load(X, broadcastable=(False, True))


class TestSetValue:
    @pytest.mark.parametrize(
        "name", ["ndarray", slow("npy"), "hdf5, gzip", slow("zarr 3, blosc"), slow("h5py dataset")]
    )
    @pytest.mark.parametrize("shape", [(200, 6), (150, 6), (310, 4)], ids=str)
    def test_swaps_under_a_compiled_function(self, tmp_path, name, shape):
        x = gpuslab.load(X, memory=2000)
        rows, tail, shape_of = slicer(x), slicer(x[5:, 1:]), theano.function([], x.shape)
        one_pass(rows), one_pass(tail)
        other = sample(shape, seed=1)
        x.set_value(FORMATS[name](tmp_path, other))
        assert tuple(shape_of()) == x.get_value().shape == shape
        assert_same(one_pass(rows, shape[0]), other)
        assert_same(one_pass(tail, shape[0]), other[5:, 1:])

    @pytest.mark.parametrize("value", [[[1, 2.5]], [[]], np.empty((0, 6))])
    def test_lists_and_empty_arrays(self, value):
        x = gpuslab.load(X, memory=2000)
        rows = slicer(x)
        rows(0, 5)
        x.set_value(value)
        assert_same(rows(0, 5), np.asarray(value, "f4"))

    def test_reuses_the_slab(self):
        x = gpuslab.load(read_only(X), memory=X.nbytes)
        rows = slicer(x)
        one_pass(rows)
        spent = Spent()
        for chunk in (X + 1, X[:70] + 2, X + 3):
            x.set_value(chunk)
            assert_same(one_pass(rows), chunk)
        assert spent.device_allocations == 0

    def test_through_a_cast(self):
        y = gpuslab.load(X[:, 0])
        labels = T.cast(y, "int32")
        rows = slicer(labels)
        assert labels.owner.inputs[0] is y
        labels.owner.inputs[0].set_value(X[:, 1])
        assert_same(rows(0, 9), X[:9, 1].astype("int32"))

    @pytest.mark.parametrize("optimizer", ["fast_run", None])
    def test_on_a_slice_leaves_its_parent(self, optimizer):
        x = gpuslab.load(X)
        train_x = x[:-50, :]
        rows = slicer(train_x, mode=theano.compile.Mode(optimizer=optimizer))
        train_x.set_value(X + 1)
        x.set_value(X + 2)
        assert_same(rows(190, 200), X[190:] + 1)

    def test_copies_unless_borrowed(self):
        x, buffer = gpuslab.load(X), X + 1
        x.set_value(buffer)
        private = gpuslab.load(buffer, borrow=False)
        buffer[:] = 0
        assert_same(slicer(x)(0, 3), X[:3] + 1)
        assert_same(slicer(private)(0, 3), X[:3] + 1)

    @pytest.mark.parametrize("value", [X.astype("f8"), X[0]], ids=["dtype", "rank"])
    def test_refuses_another_type_and_keeps_the_data(self, value):
        x = gpuslab.load(X)
        with pytest.raises(TypeError) as raised:
            x.set_value(value)
        assert isinstance(raised.value, gpuslab.GpuslabError)
        assert_same(x.get_value(), X)

    def test_converts_if_load_did(self):
        x = gpuslab.load(X, dtype="float32")
        x.set_value(X.astype("f8") / 7)
        assert_same(slicer(x)(0, 3), (X[:3].astype("f8") / 7).astype("f4"))


class TestIsolation:
    @pytest.mark.parametrize("borrow", [False, True])
    def test_kept_results_outlive_refills(self, borrow):
        gpuslab.configure(memory=4000)
        x, small, (a, b) = gpuslab.load(X), gpuslab.load(X[:20]), T.lscalars(2)
        first, scanning = (theano.function([a, b], theano.Out(on_device(x[a:b]), borrow)) for _ in range(2))
        kept = [first(150, 152), theano.function([], theano.Out(on_device(small), borrow))()]
        x.set_value(X + 1), small.set_value(X[:20] + 1)
        assert_same(np.concatenate([np.array(scanning(a, a + 2)) for a in range(0, 200, 2)]), X + 1)
        assert_same(theano.function([], small)(), X[:20] + 1)
        assert_same(kept[0], X[150:152])
        assert_same(kept[1], X[:20])

    @pytest.mark.parametrize("memory", [None, X.nbytes])
    def test_in_place_ops_leave_the_data(self, memory):
        data = X.copy()
        x, i = gpuslab.load(data, memory=memory), T.lscalar()
        state = theano.shared(X)
        functions = [
            theano.function([i], T.inc_subtensor((x[i : i + 10] + 0)[:3], 1) * 2),
            theano.function([i], T.inc_subtensor(x[i], 1) * 2),
            theano.function([i], updates={state: x}, on_unused_input="ignore"),
            theano.function([i], updates={state: state * 2}, on_unused_input="ignore"),
        ]
        for function in functions * 2:
            function(0)
        assert_same(one_pass(slicer(x)), X)
        assert_same(data, X)

    @pytest.mark.parametrize("stride", [5, 10])
    def test_in_place_ops_leave_the_rows_of_a_scan(self, tmp_path, stride):
        data, i = sample((2000, 6)), T.lscalar()
        x = gpuslab.load(write_npy(tmp_path, data), memory=data.nbytes // 4)
        destroying = theano.function([i], T.inc_subtensor(x[i : i + 10][:, 0], 1))
        starts = [*range(0, 1500, stride), 1490, 1480, *range(1470, 1990, stride)]
        kept = [destroying(start) for start in starts]
        assert_same(kept, [data[start : start + 10] + np.eye(1, 6, dtype="f4") for start in starts])

    def test_read_only(self):
        x = gpuslab.load(X.copy())
        with pytest.warns(gpuslab.GpuslabWarning, match="every row"):
            theano.function([], updates={x: x + 1})()
        assert_same(x.get_value(), X + 1)
        with pytest.raises(gpuslab.GpuslabError, match="read-only"):
            x.get_value(borrow=True)[0] = 1


class TestBorrowedArrayChanges:
    @pytest.mark.parametrize("first_batch", [0, 7])
    @pytest.mark.parametrize("kind", ["dense", "one-hot", "rare labels", "strided"])
    def test_a_shuffle_between_passes(self, kind, first_batch):
        data = {
            "dense": sample((2000, 30)),
            "one-hot": np.eye(500, dtype="f4")[sample(2000, "int64")],
            "rare labels": (sample(2000) == 0).astype("f4"),
            "strided": sample((2000, 30))[:, ::2],
        }[kind]
        rows = slicer(gpuslab.load(data, memory=data.nbytes // 2))
        for epoch in range(3):
            for a in np.roll(range(0, 2000, 50), -first_batch):
                assert_same(rows(a, a + 50), data[a : a + 50])
            np.random.RandomState(epoch).shuffle(data)

    @pytest.mark.parametrize("memory", [None, 20_000, 400_000])
    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def test_one_value_changed_before_any_call(self, memory, dtype):
        data, v = sample((2000, 30), dtype), T.lvector()
        x, perm = gpuslab.load(data, dtype="float32", memory=memory), np.random.RandomState(0).permutation(2000)
        rows, take, whole = slicer(x), theano.function([v], x[v]), theano.function([], x[:100])
        for a in [*range(0, 2000, 50)] * 2:
            data[a + 7, 3] += a % 350 == 0
            assert_same(rows(a, a + 50), data[a : a + 50].astype("float32"))
        for a in range(0, 2000, 50):
            data[perm[a], 3] += a % 350 == 0
            assert_same(take(perm[a : a + 50]), data[perm[a : a + 50]].astype("float32"))
        for _ in range(3):
            data[99, 29] += 1
            assert_same(rows(90, 100), data[90:100].astype("float32"))
            assert_same(whole(), data[:100].astype("float32"))

    def test_a_private_copy_stays_on_the_device(self):
        rows = slicer(gpuslab.load(X, borrow=False, memory=X.nbytes))
        one_pass(rows, len(X), 10)
        before = gpuslab.stats().bytes_uploaded
        assert_same(one_pass(rows, len(X), 10), X)
        assert gpuslab.stats().bytes_uploaded == before

    def test_a_writable_h5py_dataset(self, tmp_path):
        with h5py.File(tmp_path / "x.h5", "w") as file:
            dataset = file.create_dataset("x", data=X, chunks=(16, 3), compression="gzip")
            rows = slicer(gpuslab.load(dataset, memory=2000))
            for epoch in range(4):
                dataset[...] = data = np.random.RandomState(epoch).permutation(X)
                for a in np.random.RandomState(epoch).permutation(range(0, 200, 10))[:-1]:
                    assert_same(rows(a, a + 10), data[a : a + 10])


@pytest.mark.parametrize("in_scan", [False, True])
def test_data_lives_as_long_as_a_function_on_it(in_scan):
    data, i = X.copy(), T.lscalar()
    alive, x = weakref.ref(data), gpuslab.load(data, memory=2000)[5:]
    rows = scan(lambda k, x: x[k], T.arange(i, i + 2), non_sequences=x) if in_scan else x[i : i + 2]
    function = theano.function([i], rows + 1).copy()
    del data, x, rows
    gc.collect()
    assert_same(np.squeeze(function(0)), X[5:7] + 1)  # in Theano a copied function gives a list
    del function
    gc.collect()
    assert alive() is None or ON_NUMBA  # which keeps a plain shared variable's data too


def test_pickles_hold_the_path_and_work_in_another_process(tmp_path):
    data = sample((4000, 500))
    x = gpuslab.load(write_npy(tmp_path, data))[:-10]
    rows = slicer(x)
    one_pass(rows, 4000, 500)
    (tmp_path / "pickle").write_bytes(pickle.dumps((x, rows)))
    assert (tmp_path / "pickle").stat().st_size < data.nbytes / 50
    program = """
        import pickle, sys
        x, rows = pickle.load(open(sys.argv[1], "rb"))
        print(rows(7, 9).sum(), (x * 2)[5].eval().sum())
        x.set_value([[3]])
        print(rows(0, 9).sum())
    """
    assert run_python(program, tmp_path / "pickle").split() == [str(data[7:9].sum()), str(data[5].sum() * 2), "3.0"]


@theano_only
def test_warns_once_if_the_gpu_did_not_start():
    program = """
        import warnings, numpy, gpuslab
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", gpuslab.GpuslabWarning)
            print(gpuslab.load(numpy.arange(5))[3].eval(), gpuslab.load(numpy.arange(5))[4].eval())
        print([str(w.message) for w in caught if w.category is gpuslab.GpuslabWarning])
    """
    output = run_python(program, THEANO_FLAGS=os.environ.get("THEANO_FLAGS", "") + ",device=opencl9:9")
    assert output.startswith("3 4\n")
    assert output.count("the GPU did not start") == 1


def test_no_write_through_a_borrowed_value_is_lost():
    value = gpuslab.load(X.copy()).get_value(borrow=True)
    for lazy in (value, value[10:], pickle.loads(pickle.dumps(value))):
        views = [next(iter(lazy)), lazy[0], lazy.T, lazy.reshape(-1, 2, 3), lazy.ravel(), np.asarray(lazy)]
        assert not any(view.flags.writeable for view in views)
        copies = [lazy.copy(), np.array(lazy), lazy[[0, 1]], lazy + 1, lazy.astype("f4"), np.asarray(lazy, "f8")]
        assert all(copy.flags.writeable for copy in copies)
    assert_same(np.asarray(value), X)
