"""`gpuslab.save` of expressions, under a budget of a fraction of the data. NumPy is the oracle."""

import h5py
import numpy as np
import pytest

import gpuslab
from tests.support import PEAK_RSS, Spent, assert_same, run_python, sample, slow
from tests.support.framework import T, theano

pytestmark = pytest.mark.graph

N = 1003
X, W = sample((N, 16)), sample((16, 3), seed=1)


@pytest.fixture
def x(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return gpuslab.load(tmp_path / "x.npy", memory=X.nbytes // 8)


def saved(path, key=None):
    return np.asarray(gpuslab.open(path, key))


@pytest.mark.parametrize("name", ["out.h5", slow("out.zarr")])
def test_outputs_share_one_pass(tmp_path, x, name):
    rows, names = T.fmatrix(), [f"row {n}" for n in range(N)]
    scores = rows.dot(theano.shared(W))
    outputs = {"scores": scores, "again": scores, "best": scores.argmax(1), "x": x, "names": names}
    spent = Spent()
    gpuslab.save(tmp_path / name, outputs, givens={rows: x}, chunk_rows=7)
    assert spent.bytes_read < 1.5 * X.nbytes
    for key, expected in {"scores": X @ W, "again": X @ W, "best": (X @ W).argmax(1), "x": X}.items():
        assert_same(saved(tmp_path / name, key), expected)
    assert list(saved(tmp_path / name, "names")) == names


def test_loaded_labels_keep_their_classes(tmp_path):
    with h5py.File(tmp_path / "y.h5", "w") as file:
        file.create_dataset("y", data=[1, 0, 1]).attrs["classes"] = ["cat", "dog"]
    y, truth = gpuslab.load(tmp_path / "y.h5"), T.lvector()
    gpuslab.save(tmp_path / "out.zarr", {"y": y, "truth": truth, "other": 1 - y}, givens={truth: y})
    found = [gpuslab.open(tmp_path / "out.zarr", key).attrs.get("classes") for key in ("y", "truth", "other")]
    assert found == [["cat", "dog"], ["cat", "dog"], None]


def test_an_operand_that_is_broadcast_may_come_first(tmp_path, x):
    gpuslab.save(tmp_path / "out.h5", {"x": x, "rest": T.constant(X[0]) - x})
    assert_same(saved(tmp_path / "out.h5", "rest"), X[0] - X)


@pytest.mark.slow
@pytest.mark.versions
def test_statistics_of_the_whole_set(tmp_path, x):
    gpuslab.save(tmp_path / "z.npy", (x - x.mean(0)) / x.std(0))
    np.testing.assert_allclose(np.load(tmp_path / "z.npy"), (X - X.mean(0)) / X.std(0), atol=1e-4)


KINDS = {
    "no rows": (lambda x: x[:0] * 2, X[:0] * 2),
    "more rows": (lambda x: x.reshape((-1, 4)), X.reshape(-1, 4)),
    "running sum": (lambda x: T.cumsum(x[:, 0].astype("int64")), X[:, 0].astype("int64").cumsum()),
    "two parts": (lambda x: T.concatenate([x[:9], x[-5:]]), np.concatenate([X[:9], X[-5:]])),
    "ordinary variable": (lambda x: theano.shared(X) + 1, X + 1),
}


@pytest.mark.parametrize("kind", list(map(slow, KINDS)))
def test_other_kinds_of_rows(tmp_path, x, kind):
    build, expected = KINDS[kind]
    gpuslab.save(tmp_path / "out.npy", build(gpuslab.load(tmp_path / "x.npy")))
    assert_same(np.load(tmp_path / "out.npy"), expected)


def test_the_top_rows_of_each_query(tmp_path, x):
    gpuslab.save(tmp_path / "best.npy", T.argsort(-gpuslab.load(X[:20]).dot(x.T), 1)[:, :3])
    assert_same(np.load(tmp_path / "best.npy"), np.argsort(-X[:20] @ X.T, 1, kind="stable")[:, :3])


@pytest.mark.slow
def test_an_output_that_another_needs_whole(tmp_path, x):
    rows = T.fmatrix()
    first = rows[:, 0] * 2
    outputs = {"first": first, "gap": first - T.sort(first)[N // 2], "sum": T.cumsum(first)}
    gpuslab.save(tmp_path / "out.h5", outputs, givens=[(rows, gpuslab.open(tmp_path / "x.npy", dtype="int8"))])
    assert_same(saved(tmp_path / "out.h5", "first"), X[:, 0] * 2)
    assert_same(saved(tmp_path / "out.h5", "gap"), X[:, 0] * 2 - np.sort(X[:, 0] * 2)[N // 2])
    assert_same(saved(tmp_path / "out.h5", "sum"), np.cumsum(X[:, 0] * 2))


REFUSED = {
    "is a total": lambda x: x.sum(),
    "'m' is a total": lambda x: {"x": x, "m": x.mean(0) * 2},
    "no value for each row": lambda x: x[:16][3],
    "another single result": lambda x: x.T.dot(x),
    "input free has no value": lambda x: x * T.fscalar("free"),
    "aren't first": lambda x: x.T * 2,
    "'b' has 1,002": lambda x: {"a": X, "b": x[1:]},
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_has_no_value_for_each_row_is_refused(tmp_path, x, words):
    with pytest.raises(ValueError, match=words) as caught:
        gpuslab.save(tmp_path / "out.h5", REFUSED[words](x))
    assert isinstance(caught.value, gpuslab.GpuslabError)
    assert [each.name for each in tmp_path.iterdir()] == ["x.npy"]


def test_a_given_that_does_not_suit_is_named(tmp_path, x):
    rows = T.fmatrix("rows")
    for value, words in [
        (gpuslab.open(X.astype("float64")), "rows is float32, .* is float64.*dtype='float32'"),
        (x[:, 0], "rows has 2 dimensions"),
        (tmp_path / "x.npy", "a path for rows"),
    ]:
        with pytest.raises(gpuslab.GpuslabError, match=words):
            gpuslab.save(tmp_path / "out.npy", rows, givens={rows: value})


def test_an_input_is_never_replaced(tmp_path, x):
    rows = T.fmatrix()
    with pytest.raises(FileExistsError, match="is the source"):
        gpuslab.save(tmp_path / "x.npy", rows, givens={rows: x[1:]}, force=True)
    with pytest.raises(FileExistsError, match="is the source"):
        mean, mapped = T.fvector(), np.load(tmp_path / "x.npy", mmap_mode="r")
        gpuslab.save(tmp_path / "x.npy", gpuslab.load(X) - mean, givens={mean: mapped[0]}, force=True)
    assert_same(np.load(tmp_path / "x.npy"), X)
    gpuslab.save(tmp_path / "set.h5", {"names": ["a", "b"], "y": np.arange(2)})
    with h5py.File(tmp_path / "set.h5") as file, pytest.raises(FileExistsError, match="is the source"):
        gpuslab.save(tmp_path / "set.h5", file["names"], force=True)


def test_a_failure_in_a_late_piece_keeps_the_old_file(tmp_path):
    np.save(tmp_path / "big.npy", np.arange(N * 16).reshape(N, 16) // 100)
    np.save(tmp_path / "out.npy", W)
    with pytest.raises(ValueError, match="int8"):
        x = gpuslab.load(tmp_path / "big.npy", dtype="int8", memory=N * 2)
        gpuslab.save(tmp_path / "out.npy", x, force=True)
    assert_same(np.load(tmp_path / "out.npy"), W)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(tmp_path):
    np.save(tmp_path / "x.npy", sample((1000, 1000)))
    program = f"""{PEAK_RSS}
import sys, gpuslab
gpuslab.configure(memory="16MiB", host_memory="64MiB")
for copies in (100, 250):  # fewer would not fill the buffers
    before = peak_rss()
    gpuslab.save(sys.argv[2], gpuslab.load([sys.argv[1]] * copies) + 1, force=True)
print(peak_rss() - before)"""
    assert int(run_python(program, tmp_path / "x.npy", tmp_path / "out.zarr")) < 100e6
