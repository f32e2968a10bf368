"""The operations that stay lazy, against NumPy."""

import pickle
import warnings

import numpy as np
import pytest

import gpuslab
from gpuslab.common import ram
from tests.support import FORMATS, Spent, assert_same, examples, read_only, sample, write_npy, write_zarr2
from tests.support.chains import chained
from tests.support.epochs import checked_epoch

DATA = read_only(sample((40, 5, 4, 3), "uint8"))
MEAN = read_only(sample((3, 5, 4)))


def prepared(a):
    return np.concatenate([a, a[:10, :, ::-1]]).transpose(0, 3, 1, 2).astype("float32") / 255 - MEAN


@pytest.fixture
def array(tmp_path):
    return gpuslab.open(write_zarr2(tmp_path, DATA, chunks=(7, 5, 4, 3)))


def assert_epoch(lazy, expected, **options):
    assert sorted(checked_epoch(lazy, expected, batch_size=9, **options)) == list(range(len(expected)))


@pytest.mark.parametrize("layout", ["npy", "hdf5, chunked"])
def test_random_chains(tmp_path, layout):
    array = gpuslab.open(FORMATS[layout](tmp_path, DATA))
    for seed in range(examples(300)):
        spent = Spent()
        lazy, expected = chained(seed, array, DATA)
        assert spent.bytes_read == 0, seed
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype), seed
        assert_same(lazy, expected)
        assert_same(lazy[[-1, 0, 0]], expected[[-1, 0, 0]])
        assert_same(lazy.max(0), expected.max(0))
        assert_same(pickle.loads(pickle.dumps(lazy)), expected)
        if seed % 4 == 0:
            assert_epoch(lazy, expected, block_rows=3, window_rows=12)


@pytest.mark.parametrize(
    "use",
    [
        lambda a: np.moveaxis(a, -1, 1),
        lambda a: np.reshape(a, (40, -1)),
        lambda a: a.swapaxes(1, -1)[:, :1].squeeze(),
        lambda a: np.vstack([a, DATA[:2] / 2]),
        lambda a: np.concatenate([a, a], dtype="int32"),
        lambda a: (a * 2.5).astype("int8") - [1, 2, 3],
        lambda a: (a / 7) ** 0.5 - a[:1],
    ],
)
def test_other_spellings(array, use):
    assert not isinstance(use(array), np.ndarray)
    assert_same(use(array), use(DATA))


@pytest.mark.parametrize(
    "use",
    [
        lambda a: a.reshape(-1, 3),
        lambda a: a.transpose(),
        lambda a: a + DATA,
        lambda a: a[..., :1] * np.arange(3),
        lambda a: np.concatenate([a, a], axis=1),
        lambda a: a.astype("U3"),
        lambda a: a * np.ma.masked_equal([1, 2, 3], 2),
    ],
)
def test_the_rest_is_read(array, use):
    assert type(use(array)) is type(use(DATA))
    assert_same(use(array), use(DATA))


@pytest.mark.parametrize("rows", [[40], np.ones(3, bool), [[1]], [0.5]])
def test_bad_subsets(array, rows):
    with pytest.raises(IndexError):
        array.subset(rows)


def test_values_are_taken_as_they_are():
    data, mean, rows = DATA.copy(), np.ones(3), np.array([3, 1])
    result = gpuslab.open(data).subset(rows) - mean
    data[...], mean[...], rows[...] = 0, 0, 0
    assert_same(result, DATA[[3, 1]] - np.ones(3))


def test_a_result_can_be_written_to(array):
    def program(a):
        x = a.astype("float32")
        flat, doubled = x.reshape(40, -1), x * 2
        flat[3] = 7
        x -= 1
        for row in doubled:
            row += 1
        y = a / 2
        y.flat[0] = 5
        return x, flat, doubled, y, (a / 2).compress([True], 0)

    for actual, expected in zip(program(array), program(DATA)):
        assert_same(actual, expected)
    assert_same(array, DATA)


@pytest.mark.parametrize(
    "view_of",
    [
        lambda x: x.reshape(-1, 3),
        lambda x: x[5:9].reshape(-1, 3),
        lambda x: x.ravel(),
        lambda x: x.T,
        lambda x: x.real,
        lambda x: x.swapaxes(0, 1),
        lambda x: x.astype("float64", copy=False),
        lambda x: np.expand_dims(x, 1),
        lambda x: np.rot90(x, axes=(1, 2)),
        np.fliplr,
        np.flipud,
        np.ravel,
    ],
)
def test_a_write_to_a_view_reaches_the_result(array, view_of):
    x = array / 255
    view = view_of(x)
    view -= 1
    expected = DATA / 255
    view_of(expected)[...] -= 1
    assert_same(x, expected)


def test_nans_are_replaced_in_place():
    x = gpuslab.open(np.array([2, np.nan])) / 2
    assert_same(np.nan_to_num(x), np.array([1.0, 0]))
    assert_same(x, np.array([1, np.nan]))
    np.nan_to_num(x, copy=False)
    assert_same(x, np.array([1.0, 0]))


def test_operators_in_place_stay_lazy(array):
    def program(a):
        x = a.astype("float32").transpose(0, 3, 1, 2)
        x /= 255
        x -= MEAN.astype("float64")
        return x

    spent, lazy = Spent(), program(array)
    whole = array + 1
    with pytest.raises(TypeError):
        whole /= 2
    assert spent.bytes_read == 0
    assert_same(lazy, program(DATA))


def test_windows(array):
    def windows(a):
        return np.stack([a[k : k + 3] for k in range(len(a) - 2)])

    assert_epoch(gpuslab.windows(prepared(array), 3), windows(prepared(DATA)))
    assert_epoch((gpuslab.windows(array, 3) / 2).reshape(38, -1)[::-1], (windows(DATA) / 2).reshape(38, -1)[::-1])
    assert_epoch(gpuslab.windows(array, 3).subset([9, 2, 2]), windows(DATA)[[9, 2, 2]])
    assert_same(gpuslab.windows(prepared(array), 5, axis=2), prepared(DATA)[None])


@pytest.mark.parametrize(
    ("prepare", "n_passes"),
    [
        (lambda a: a.subset(np.random.RandomState(0).permutation(len(a))[:3000]) / 255, 1),
        (lambda a: np.concatenate([a[13:], a[7:, ::-1]]).reshape(-1, 8, 8), 2),
        (lambda a: (a[13:] / 255).subset(np.arange(3987) % 3 > 0)[5:], 1),
    ],
)
def test_a_shuffle_reads_by_chunks(tmp_path, prepare, n_passes):
    gpuslab.configure(host_memory=4_000_000)
    data = sample((4000, 64), "uint8").repeat(16, 1)[:, :]
    array = gpuslab.open(write_zarr2(tmp_path, data, chunks=(20, 1024)))[:, :64]
    lazy, spent = prepare(array), Spent()
    assert sum(len(x) for x, *_ in gpuslab.batches(lazy, lazy[:, :0], batch_size=50, window_rows=400)) == len(lazy)
    assert spent.bytes_read <= 1.15 * n_passes * data.nbytes


def test_a_state_tells_expressions_apart(tmp_path):
    array = gpuslab.open(write_npy(tmp_path, sample((5000, 1024), "uint8")))
    rows = np.arange(5000)
    swapped = np.where(rows == 40, 41, rows)
    state = gpuslab.batches(array.subset(rows) / 255, batch_size=10).state_dict()
    gpuslab.batches(array.subset(rows) / 255, batch_size=10).load_state_dict(state)
    for other in (array.subset(rows) / 256, array.subset(swapped) / 255, array.subset(rows)[:, ::-1] / 255):
        with pytest.raises(gpuslab.GpuslabError):
            gpuslab.batches(other, batch_size=10).load_state_dict(state)


@pytest.mark.parametrize(
    "use",
    [np.sqrt, lambda a: a / a, lambda a: np.asarray(a, "f8"), lambda a: np.dstack([a, a]), lambda a: a.cumsum(0)],
)
def test_a_result_that_does_not_fit_is_refused_unread(array, monkeypatch, use):
    monkeypatch.setattr(ram, "_WORTH_ASKING", 0)
    monkeypatch.setattr(ram, "available_ram", lambda: 2 * DATA.nbytes)
    spent = Spent()
    with pytest.raises(MemoryError, match="subset"):
        use(array)
    assert spent.bytes_read == 0


def test_random_rows_in_a_loop_warn_once(tmp_path):
    gpuslab.configure(host_memory=200_000)
    array = gpuslab.open(write_zarr2(tmp_path, sample((2000, 64)), chunks=(50, 64)))
    for rows in np.arange(2000).reshape(-1, 10):
        array[rows]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in np.random.RandomState(0).permutation(2000).reshape(-1, 10):
            array[rows]
    (warning,) = caught
    assert "times as much" in str(warning.message) and "gpuslab.batches" in str(warning.message)
