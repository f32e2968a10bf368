"""`load` takes what `theano.shared` takes, and its variable behaves as that one's."""

import inspect
import pickle
import shutil

import h5py
import numpy as np
import pytest

import gpuslab
from gpuslab import GpuslabError
from tests.support import FORMATS, Spent, assert_same, write_hdf5, write_npy, write_zarr2
from tests.support.framework import DEVICE, IS_PYTENSOR, theano
from tests.support.slicing import X, one_pass, slicer

pytestmark = pytest.mark.graph

KEYLESS = {
    **{name: FORMATS[name] for name in ("ndarray", "memmap", "npy", "shards", "h5py dataset", "zarr 2", "zarr array")},
    "list": lambda folder, a: list(a),
    "lazy array": lambda folder, a: gpuslab.open(a),
    "variable": lambda folder, a: gpuslab.load(a),
    "key in the path": lambda folder, a: f"{write_hdf5(folder, a)}:/group/x",
}


class TestArguments:
    @pytest.mark.parametrize("kind", KEYLESS)
    def test_a_source_without_keys_takes_the_name_second(self, tmp_path, kind):
        source = KEYLESS[kind](tmp_path, X)
        for x in (gpuslab.load(source, "x"), gpuslab.load(value=source, name="x")):
            assert x.name == "x"
            assert_same(x.get_value(), X)
        with pytest.raises(GpuslabError, match="key"):
            gpuslab.load(source, key="x")

    def test_a_source_with_keys_takes_the_key_second(self, tmp_path):
        path = write_hdf5(tmp_path, X)
        assert gpuslab.load(path, "group/x").name is None
        assert gpuslab.load(path, "x", key="group/x").name == "x"
        with pytest.raises(KeyError, match="no array 'typo'"):
            gpuslab.load(path, "typo")

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda: gpuslab.load(X, borow=True), "load has no argument 'borow'. Did you mean borrow="),
            (lambda: gpuslab.open(X, name="x"), "open has no argument 'name'"),
            (lambda: gpuslab.load(X, value=X), "the data twice"),
            (lambda: gpuslab.load(X, "x", name="y"), "name twice"),
            (lambda: gpuslab.load(X, "x", False, strict=True), "strict twice"),
            (lambda: gpuslab.load(X, "x", False, None, True), "by position"),
            (lambda: gpuslab.load(name="x"), "needs the data"),
        ],
    )
    def test_a_wrong_call(self, call, message):
        with pytest.raises(TypeError, match=message) as raised:
            call()
        assert isinstance(raised.value, GpuslabError)

    @pytest.mark.parametrize("rules", [(False, False), (False, True), (True, None), (True, True)], ids=str)
    @pytest.mark.parametrize(
        "value",
        [X + 1, X.astype("i2"), X.astype("f8") / 7, [[0.5]], [[0.1]], [[3]]],
        ids=["same", "narrower", "float64", "exact list", "inexact list", "list of integers"],
    )
    def test_strict_and_allow_downcast_govern_set_value(self, rules, value):
        def outcome(x):
            try:
                x.set_value(value)
            except TypeError:
                return "refused", np.asarray(x.get_value()).tolist()
            return np.asarray(x.get_value()).dtype, np.asarray(x.get_value()).tolist()

        expected = outcome(theano.shared(X, "x", *rules, **({} if IS_PYTENSOR else {"target": "cpu"})))
        assert outcome(gpuslab.load(X, "x", *rules)) == expected
        named = gpuslab.load(gpuslab.open(X), strict=rules[0], allow_downcast=rules[1])
        assert outcome(pickle.loads(pickle.dumps(named[:]))) == expected

    @pytest.mark.parametrize("kind", ["npy", "npy, Fortran order", "shards", "memmap"])
    def test_strict_is_theanos_where_no_chunk_can_be_absent(self, tmp_path, kind):
        source = FORMATS[kind](tmp_path, X)
        for x in (gpuslab.load(source, strict=True), gpuslab.load(gpuslab.open(source), strict=True)):
            x.set_value(source)
            with pytest.raises(TypeError, match="strict=True"):
                x.set_value(X.astype("i2"))

    @pytest.mark.parametrize("kind", ["hdf5", "zarr"])
    def test_strict_keeps_its_meaning_for_chunks(self, tmp_path, kind):
        if kind == "zarr":
            path = write_zarr2(tmp_path, X, chunks=(100, 6))
        else:
            path = write_hdf5(tmp_path, X, chunks=(100, 6), compression="gzip")
        x = gpuslab.load(path, strict=True)
        x.set_value(X.astype("i2"))
        assert_same(x.get_value(), X)
        if kind == "zarr":
            (path / "1.0").unlink()
        else:
            with h5py.File(path := tmp_path / "gaps.h5", "w") as file:
                file.create_dataset("x", X.shape, chunks=(100, 6), dtype="f4")[:100] = 1
        with pytest.raises(GpuslabError, match="strict=True"):
            np.asarray(gpuslab.load(path, "x", True).get_value())
        with pytest.raises(GpuslabError, match="already open"):
            gpuslab.load(gpuslab.open(path), strict=True)

    @pytest.mark.parametrize("kind", ["ndarray", "hdf5, gzip"])
    def test_target_cpu(self, tmp_path, kind):
        x = gpuslab.load(FORMATS[kind](tmp_path, X), target="cpu")
        rows, whole = slicer(x[10:]), theano.function([], x)
        assert_same(one_pass(rows), X[10:])
        assert_same(whole(), X)
        x.set_value(X + 1)
        assert_same(one_pass(rows), X[10:] + 1)
        with pytest.raises(ValueError, match="default context"):
            gpuslab.load(X, target="dev1")

    @pytest.mark.skipif(DEVICE == "cpu", reason="all is on the host")
    def test_target_cpu_uses_no_device(self, tmp_path):
        x, spent = gpuslab.load(write_npy(tmp_path, X), target="cpu"), Spent()
        rows = slicer(x[10:])
        one_pass(rows), theano.function([], x)()
        assert not [each for each in rows.maker.fgraph.variables if "Gpu" in type(each.type).__name__]
        assert spent.bytes_uploaded == spent.slab_bytes_peak == 0


class TestGetValue:
    @pytest.mark.parametrize("kind", ["ndarray", "hdf5, gzip"])
    def test_shuffle_and_set(self, tmp_path, kind):
        source = FORMATS[kind](tmp_path, X)
        results = []
        for x in (gpuslab.load(source, memory=2000), theano.shared(X)):
            rows, first, rng, seen = slicer(x), x.get_value(), np.random.RandomState(0), []
            for _ in range(2):
                v = x.get_value()
                rng.shuffle(v)
                seen.append(one_pass(rows))
                x.set_value(v)
                v[3][2] = -1
                seen.append(one_pass(rows))
            results.append([*seen, np.asarray(first)])
        assert_same(*results)
        assert_same(gpuslab.open(source), X)

    def test_a_borrowed_copy_is_followed_from_its_first_write_on(self, tmp_path):
        x = gpuslab.load(write_npy(tmp_path, X), memory=2000)
        rows, v, spent = slicer(x), x.get_value(), Spent()
        x.set_value(v[:100], borrow=True)
        loaded = gpuslab.load(v)
        assert spent.bytes_read == 0
        assert_same(one_pass(rows), X[:100])
        for _ in range(2):
            np.random.RandomState(0).shuffle(v)
            assert_same(one_pass(rows), v[:100].copy())
            assert_same(one_pass(slicer(loaded)), v.copy())

    def test_a_held_array_is_not_kept_on_the_device(self, monkeypatch):
        monkeypatch.setattr("gpuslab.array.snapshot._COPIED_UP_TO", 0)
        x = gpuslab.load(data := X.copy(), memory=X.nbytes)
        rows = slicer(x)
        for _ in range(3):
            v = x.get_value()
            assert_same(one_pass(rows), data)
            del v
            data += 1

    def test_a_shared_variable_made_from_it_is_a_copy(self):
        v = gpuslab.load(X).get_value()
        w = theano.shared(v)
        v[...] = 0
        assert_same(w.get_value(), X)


UPDATES = {
    "dict": lambda x: theano.function([], updates={x: x + 1}),
    "pairs": lambda x: theano.function([], updates=[(x, x + 1)]),
    "no optimizer": lambda x: theano.function([], updates=[(x, x + 1)], mode=theano.compile.Mode(optimizer=None)),
    "scan": lambda x: theano.function([], updates=theano.scan(lambda: {x: x + 1}, n_steps=3)[1]),
    "default_update": lambda x: (setattr(x, "default_update", x + 1), theano.function([], x))[1],
    "zero": lambda x: x.zero(),
}


@pytest.mark.parametrize("way", UPDATES)
@pytest.mark.filterwarnings("ignore:The update of")
def test_each_way_to_update_a_variable(way):
    x = gpuslab.load(X, "x", borrow=False)
    if step := UPDATES[way](x):
        step()
    assert_same(np.asarray(x.get_value()), {"scan": X + 3, "zero": X * 0}.get(way, X + 1))


def test_an_update_of_another_tensor_keeps_theanos_error():
    x = gpuslab.load(X)
    with pytest.raises(TypeError, match="must be a SharedVariable") as raised:
        theano.function([], updates={x + 1: x})
    assert not isinstance(raised.value, GpuslabError)


@pytest.mark.parametrize("kind", ["npy", "hdf5, gzip", "zarr 2", "shards", "strided memmap", "h5py dataset"])
def test_a_pickle_opens_without_its_data(tmp_path, kind):
    (folder := tmp_path / "here").mkdir()
    x = gpuslab.load(FORMATS[kind](folder, X))
    w, tail = theano.shared(np.float32(2)), x[50:]
    pickled = pickle.dumps((w, x, tail, slicer(tail * w)))
    shutil.move(folder, tmp_path / "there")

    w, x, tail, rows = model = pickle.loads(pickled)
    again = pickle.dumps(model)
    assert (w.get_value(), tail.get_value().shape, x.shape[0].eval()) == (2, (150, 6), 200)
    for use in (lambda: rows(0, 5), lambda: x.get_value()[0], lambda: x.get_value().mean()):
        with pytest.raises(FileNotFoundError, match=r"here.*set_value") as raised:
            use()
        assert isinstance(raised.value, GpuslabError)
    x.set_value(X + 1)
    assert_same(one_pass(rows), (X[50:] + 1) * 2)
    *_, tail, rows = pickle.loads(again)
    tail.set_value(write_npy(tmp_path, X[:30]))
    assert_same(one_pass(rows), X[:30] * 2)

    shutil.move(tmp_path / "there", folder)
    assert_same(one_pass(pickle.loads(again)[-1]), X[50:] * 2)


def test_a_wrong_argument_names_no_private_class(tmp_path):
    data = np.zeros((4, 3), "f4")
    with gpuslab.create(tmp_path / "x.npy", 3, "f4") as writer:
        writer.append(data)
        feeds = [kind(data, batch_size=2) for kind in (gpuslab.batches, gpuslab.Feed)]
        owners = [gpuslab.open(data), gpuslab.load(data), writer, *feeds]
        methods = [
            getattr(owner, name)
            for owner in owners
            for name, method in inspect.getmembers(type(owner), inspect.isfunction)
            if name[0] != "_" and method.__module__.startswith("gpuslab") and not inspect.getfullargspec(method).varkw
        ]
        for call in [gpuslab.batches, gpuslab.Feed, *methods]:
            with pytest.raises(TypeError, match=r"^(Feed\.)?\w+\(\) got an unexpected keyword argument 'sede'"):
                call(sede=1)
