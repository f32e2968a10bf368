"""The lazy array against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import gpuslab
from tests.support import FORMATS, WRITES_SHARDS, Spent, assert_same, examples, sample, write_npy, write_zarr2

SHAPE = (24, 5, 4)
DATA = sample(SHAPE)
s_ = np.s_
ROWS = np.array([7, 2, 2, -1])
LAYOUTS = ["strided ndarray", "npy", "hdf5, chunked", "zarr 3, transposed", *["zarr 3, sharded"] * WRITES_SHARDS]


@pytest.fixture(scope="module", params=LAYOUTS)
def array(request, tmp_path_factory):
    return gpuslab.open(FORMATS[request.param](tmp_path_factory.mktemp("lazy"), DATA))


@pytest.mark.parametrize(
    "index",
    [
        s_[()],
        s_[3, 1, 2],
        s_[[]],
        s_[[3, 1]],
        s_[ROWS, 1],
        s_[ROWS, :, ROWS % 4],
        s_[ROWS[:, None], ROWS % 5],
        s_[ROWS.reshape(2, 2)],
        s_[ROWS.astype("uint8") % 24],
        s_[np.array(5)],
        s_[2:20:3, [4, 0]],
        s_[:, [1, 2], [0, 3]],
        s_[:, [1, 2], None, [0, 3]],
        s_[:, 1, ..., [0, 3]],
        s_[None, 4:9],
        s_[3, :, [0, 1]],
        s_[DATA[:, 0, 0] > 60],
        s_[DATA[:, :, 0] > 60],
        s_[DATA > 60],
        s_[..., DATA[0, 0] > 60],
        s_[True],
        s_[False, 2:],
    ],
    ids=lambda index: " ".join(repr(index).split())[:40],
)
def test_named_indices(array, index):
    assert_same(array[index], DATA[index])


@given(st.data())
@settings(max_examples=examples(150))
def test_any_chain_of_basic_indices(array, data):
    lazy, expected = array, DATA
    for _ in range(3):
        if expected.ndim:
            index = data.draw(arrays.basic_indices(expected.shape, allow_newaxis=True))
            lazy, expected = lazy[index], expected[index]
            assert_same(lazy, expected)


@given(arrays.integer_array_indices(SHAPE), st.integers(1, 3))
@settings(max_examples=examples(50))
def test_any_integer_arrays(array, index, rank):
    assert_same(array[index[:rank]], DATA[index[:rank]])


@pytest.mark.parametrize("index", [24, -25, [0, 24], s_[:, 5], s_[0, 0, 0, 0], 1.5, np.ones(3, bool), s_[..., ...]])
def test_bad_indices(array, index):
    with pytest.raises(IndexError):
        array[index]


def test_slices_read_nothing_and_rows_read_themselves(tmp_path):
    array, spent = gpuslab.open(write_npy(tmp_path, DATA)), Spent()
    assert array[:-4, :][::2, 1].shape == (10, 4)
    assert spent.bytes_read == 0
    array[[20, 3]]
    assert spent.bytes_read == DATA[:2].nbytes


@pytest.mark.parametrize("name", ["sum", "mean", "var", "std", "min", "max", "any", "all"])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (1, 2)])
@pytest.mark.parametrize("dtype", ["float32", "uint8", "bool", "complex64"])
def test_reductions(tmp_path, name, axis, dtype):
    gpuslab.configure(host_memory=2000)  # many pieces
    data = sample(SHAPE, dtype)
    array = gpuslab.open(write_npy(tmp_path, data))
    for keepdims in (False, True):
        actual, expected = (getattr(np, name)(each, axis=axis, keepdims=keepdims) for each in (array, data))
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_std_far_from_zero():
    gpuslab.configure(host_memory=20_000)
    data = 1e9 + np.random.RandomState(0).rand(5000, 3)
    np.testing.assert_allclose(gpuslab.open(data).std(0, ddof=1), (data - 1e9).std(0, ddof=1), rtol=1e-6)


@pytest.mark.parametrize(
    "use",
    [
        lambda a: a / 255 - a[0],
        lambda a: 2 * a[3:5] == a[5:7],
        lambda a: np.concatenate([a[:2], a[-2:]]),
        lambda a: a[:8].reshape(8, -1).T.astype("int32"),
        lambda a: a.argmax(1),
        lambda a: np.unique(a),
        lambda a: np.stack(list(a)),
        lambda a: a.take([3, -1], axis=0),
        lambda a: np.take(a, [3, 400]),
        lambda a: a.take([9], axis=-1, mode="wrap"),
        lambda a: a.copy(),
        lambda a: a.compress([False, True], 0),
        lambda a: divmod(a, 7),
        lambda a: divmod(500, a + 1),
        lambda a: np.frombuffer(bytes(a[:, 0, 0].astype("int32")), "int32"),
        lambda a: np.max(a, 0, initial=110),
        lambda a: np.sum(a, 1, where=a > 60),
        lambda a: np.var(a, where=DATA > 60, ddof=1),
    ],
)
def test_passes_for_an_ndarray(array, use):
    assert_same(use(array), use(DATA))


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) >= "1.25.0", reason="NumPy has deprecated this")
@pytest.mark.parametrize("kind", [int, float, complex])
def test_one_value_is_a_number(array, kind):
    assert kind(array[3:4, 1, 2]) == kind(DATA[3:4, 1, 2])


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (float, TypeError),
        (lambda a: a.take(np.array([0.5])), TypeError),
        (lambda a: a.take([0], axis=3), ValueError),
        (lambda a: a.take([0], mode="x"), ValueError),
        (lambda a: a.take([0], 0, out=np.empty((3, 5, 4), "float32")), ValueError),
        (lambda a: a.sum(0, out=np.empty((3, 5, 4))), ValueError),
        (lambda a: a.sum(axes=0), TypeError),
    ],
)
def test_refuses_what_an_ndarray_does(array, use, error):
    for each in (array, DATA):
        with pytest.raises(error):
            use(each)


@pytest.mark.parametrize(
    "write",
    [
        lambda a: a.__setitem__(0, 1),
        lambda a: a[0].__setitem__(0, 1),
        lambda a: a[:3].__iadd__(1),
        lambda a: np.add(a, 1, out=a),
        lambda a: a.fill(0),
        lambda a: a.sort(),
        lambda a: np.copyto(a, 1),
        lambda a: np.nan_to_num(a, copy=False),
        lambda a: np.cumsum(DATA, 0, out=a),
    ],
)
def test_writing_is_an_error(array, write):
    with pytest.raises(ValueError, match="read-only"):
        write(array)


def test_too_large_for_ram_is_refused_but_can_be_indexed(tmp_path):
    path = write_zarr2(tmp_path, np.ones((1, 1000), "f4"), chunks=(100, 1000))
    (path / ".zarray").write_text((path / ".zarray").read_text().replace(" 1,", " 10000000000,", 1))
    array = gpuslab.open(path)
    assert array.nbytes == 4 * 10**13
    assert array[[0, -1]].sum() == 1000
    with pytest.raises(MemoryError, match="in batches"):
        np.asarray(array)
