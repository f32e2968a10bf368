"""What `get_value()` gives, against an ndarray. `PrivateCopy` needs no Theano, so these run on every NumPy."""

import copy
import pickle
from unittest import mock

import hypothesis
import hypothesis.strategies as st
import numpy as np
import psutil
import pytest
import scipy.sparse

import gpuslab
from gpuslab.array import copied_rows, private_copy, snapshot
from gpuslab.array.private_copy import PrivateCopy
from tests.support import FORMATS, Spent, assert_same, sample, write_npy

X = sample((40, 6))


def copy_of(data):
    return PrivateCopy(gpuslab.open(data)._view)


EDITS = """
v[...] = 7
v *= 2
v[3][2] = 1
v[-1][::2] += 5
v[:10][:] = 0
v[5:][::-2][1:, 2:][0][1] = -1
v[:, 1] /= 4
v[2, 1:4][:] = 9
v[None][0, 3] = 2
v[..., None][4] = 3
v[[1, 30]] = 5
v[[1, 30]][:] = 5
v[v > 60] = 0
v[:] = v[::-1]
v[1:] = v[:-1]
v[0] = v[1]
row = v[3]; v[3] = 1; v[4] = row
a, b = v[1], v[2]; v[2] = a; b += 1; v[1] = b
part = v[:10]; part -= part.mean(0)
part = v[:10]; v += 1; v[20:30] = part
np.sqrt(v, out=v)
np.add(v[:5], 1, v[5:10])
np.clip(v, 10, 20, out=v)
np.add.at(v, [1, 1], 2)
np.take(X, range(39, -1, -1), 0, out=v)
np.dot(X, np.eye(6, dtype="f4") * 2, out=v)
np.sum(X, 0, out=v[0])
v.sort(0)
v[10:].sort()
v.fill(3)
v.put([0, 7], -1)
np.copyto(v[3:], 1)
np.putmask(v, X > 50, 0)
np.fill_diagonal(v, 0)
np.asarray(v)[3] = 0
np.array(v)[3] = 0
v.copy()[3] = 0
v.astype("f4")[3] = 0
v.astype("f4", copy=False)[3] = 0
copy.copy(v)[3] = 0
v[0] = 1; copy.deepcopy(v)[3] = 0
v.T[1] = 0
v.reshape(-1)[7] = 0
v.flat[9] = 0
v.flat = 4
for row in v: row -= row.min()
v[3].sort(); v[4].fill(2); np.copyto(v[5][1:], 3); np.add.at(v[6], [0, 0], 1)
row = v[3]; v[0] = 1; np.random.RandomState(0).shuffle(row)
np.random.RandomState(0).shuffle(v[10:])
np.random.RandomState(0).permutation(v[:, 0])
"""


@pytest.mark.parametrize("edit", EDITS.strip().splitlines())
def test_an_edit_does_what_it_does_to_an_ndarray(tmp_path, edit):
    data = X.copy()
    for source in (data, write_npy(tmp_path, X)):
        ours, expected = copy_of(source), X.copy()
        for v in (ours, expected):
            exec(edit, {"v": v, "np": np, "X": X, "copy": copy})
        assert_same(ours[[3, 1, 30]], expected[[3, 1, 30]])
        np.testing.assert_allclose(ours.sum(0), expected.sum(0), rtol=1e-5, atol=1e-3)
        np.testing.assert_allclose(pickle.loads(pickle.dumps(ours)), expected, atol=1e-4)
        np.testing.assert_allclose(ours, expected, atol=1e-4)
        assert_same(gpuslab.open(source), X)


def legacy_shuffle(array):
    np.random.seed(1)
    np.random.shuffle(array)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(50,), (50, 1), (50, 3, 2), (1, 2), (0, 2)], ids=str)
@pytest.mark.parametrize(
    "shuffle",
    [lambda a: np.random.RandomState(1).shuffle(a), lambda a: np.random.default_rng(1).shuffle(a), legacy_shuffle],
    ids=["RandomState", "Generator", "np.random"],
)
def test_a_shuffle_gives_numpys_order(tmp_path, shape, shuffle):
    expected = sample(shape)
    ours = copy_of(write_npy(tmp_path, expected))
    shuffle(ours), shuffle(expected)
    assert_same(ours, expected)


slices = st.builds(
    slice, st.none() | st.integers(-45, 45), st.none() | st.integers(-45, 45), st.sampled_from([1, 3, -2])
)
actions = st.sampled_from(["slice", "row", "array", "write", "drop", "read"])


@mock.patch.object(copied_rows, "_TRIM_BYTES", 0)
@hypothesis.given(st.lists(st.tuples(actions, st.integers(0, 99), slices), max_size=25))
def test_views_that_come_and_go(steps):
    data = sample((40, 1500))  # a row is over a page, so its memory is given back
    data.flags.writeable = False
    pairs = [(copy_of(data), data.copy())]
    for action, number, rows in steps:
        ours, expected = pair = pairs[number % len(pairs)]
        if action == "slice":
            pairs.append((ours[rows], expected[rows]))
        elif action == "row" and expected.ndim > 1 and len(expected):
            pairs.append((ours[number % len(ours)], expected[number % len(ours)]))
        elif action == "array" and pair is not pairs[0]:
            pairs.append((np.asanyarray(ours), expected))
        elif action == "write" and pair is not pairs[0]:
            ours[rows] = expected[rows] = -number
        elif action == "drop" and pair is not pairs[0]:
            del pairs[number % len(pairs)]
        else:
            assert_same(ours[20:].copy(), expected[20:])
    for ours, expected in pairs[::-1]:
        assert_same(ours.copy(), expected)


@pytest.mark.parametrize("name", ["npy", "hdf5, gzip"])
def test_it_reads_only_what_is_used(tmp_path, name):
    data = sample((700, 6))
    source, spent = FORMATS[name](tmp_path, data), Spent()
    v = copy_of(source)
    assert (v.shape, len(v[:10]), v.nbytes, spent.bytes_read) == (data.shape, 10, data.nbytes, 0)
    assert_same(v[:10], data[:10])
    assert_same(v[-1], data[-1])
    v = v[:14]
    v[:7][:] = 0
    assert_same(v.max(1), [*np.zeros(7, "f4"), *data[7:14].max(1)])
    assert spent.bytes_read < data.nbytes / 10


def test_it_can_be_saved_over_its_own_file(tmp_path):
    v = copy_of(path := write_npy(tmp_path, X))
    v[3][2] = -1
    np.save(path, v)
    assert np.argwhere(np.load(path) != X).tolist() == [[3, 2]]


def test_a_loop_over_a_large_array_takes_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(copied_rows, "_TRIM_BYTES", 2**21)
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "u1", (4000, 2**15))[:, 5] = np.arange(4000) % 200
    v, memory = copy_of(tmp_path / "x.npy"), psutil.Process().memory_info
    before = memory().rss
    kept = [row for number, row in enumerate(v) if number % 1000 == 7]
    assert memory().rss - before < v.nbytes / 3
    assert [row[5] for row in kept] == [7] * 4


def test_a_write_that_would_go_unnoticed_raises(tmp_path):
    v = copy_of(write_npy(tmp_path, X))
    for unnoticed in (np.asarray(v[4:9]), np.asarray(v[3]), v[:5].T):
        with pytest.raises(ValueError, match="read-only"):
            unnoticed[0] = 1
    assert_same(v, X)


def test_what_outlives_its_copy_is_an_ordinary_array(tmp_path):
    path = write_npy(tmp_path, X)
    row, rows = copy_of(path)[3], np.asarray(copy_of(path)[4:9])
    assert row.flags.writeable
    assert rows.flags.writeable
    assert (repr(row), type(row + 1), type(pickle.loads(pickle.dumps(row)))) == (repr(X[3]), np.ndarray, np.ndarray)


def test_a_feed_that_borrowed_it_misses_no_change(tmp_path):
    v = copy_of(write_npy(tmp_path, X))
    feed = gpuslab.batches(v, batch_size=40, shuffle=False)
    with pytest.raises(gpuslab.GpuslabError, match="before its first write"):
        v[0] = 1
    del feed
    feed = gpuslab.batches(np.asarray(v), batch_size=40, shuffle=False)
    v[0] = 1
    assert_same(np.squeeze(list(feed)), v.copy())


def test_statistics_and_columns_need_no_ram_for_the_whole(tmp_path, monkeypatch):
    data = sample((400, 100))
    v = copy_of(write_npy(tmp_path, data))
    monkeypatch.setattr(private_copy, "_BLOCK_BYTES", 0)
    monkeypatch.setattr("gpuslab.common.ram._WORTH_ASKING", 0)
    monkeypatch.setattr("gpuslab.common.ram.available_ram", lambda: data.nbytes // 4)
    row = v[3]
    assert_same(np.max(v, 0), data.max(0))
    assert_same(v[:, 3], data[:, 3])
    assert_same(row, data[3])
    with pytest.raises(ValueError, match="read-only"):  # rather than a write that is lost
        np.asarray(v[:, 3])[0] = 1
    with pytest.raises(MemoryError, match=r"gpuslab\.create"):
        v *= 2


@pytest.mark.parametrize("name", ["ndarray", "strided ndarray", "strided memmap"])
def test_a_later_change_of_the_array_does_not_show(tmp_path, name):
    data = FORMATS[name](tmp_path, X)
    v = copy_of(data)
    data[7, 1] += 1
    assert_same(v, X)


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr(snapshot, "_COPIED_UP_TO", 0)


@pytest.mark.usefixtures("all_is_large")
class TestALargeWritableArray:
    @pytest.mark.parametrize("kind", ["ndarray", "view", "unpickled", "memmap", "windows", "sparse"])
    def test_is_read_only_until_the_copy_is_real_or_gone(self, tmp_path, kind):
        data = pickle.loads(pickle.dumps(sample((400, 6)), 2)) if kind == "unpickled" else X.copy()
        data = np.load(write_npy(tmp_path, X), mmap_mode="r+") if kind == "memmap" else data
        source = {"view": data[5:], "windows": gpuslab.windows(data, 3)}.get(kind, data)
        if kind == "sparse":
            data = (source := scipy.sparse.csr_matrix(X)).data
        expected = gpuslab.open(source).copy()
        assert copy_of(source).shape == expected.shape
        assert data.flags.writeable
        first, second = copy_of(source), copy_of(source)[2:]
        first[0] = expected[0]
        with pytest.raises(ValueError, match="read-only"):
            data[7] += 1
        assert_same(second.copy(), expected[2:])
        del second
        data[7] += 1
        assert_same(first, expected)

    def test_that_is_made_writable_again_is_refused(self):
        v = copy_of(data := X.copy())
        data.flags.writeable = True
        for use in (np.asarray, np.max, lambda v: v[3]):
            with pytest.raises(gpuslab.GpuslabError, match=r"made writable since get_value\(\)"):
                use(v)

    def test_whose_file_is_rewritten_is_refused(self, tmp_path):
        v = copy_of(np.load(path := write_npy(tmp_path, X), mmap_mode="r+"))
        np.save(path, X + 1)
        with pytest.raises(OSError, match="changed after it was opened"):
            v.max()

    def test_of_another_library_gives_its_shape_only(self, tmp_path):
        v = copy_of(FORMATS["writable h5py dataset"](tmp_path, X))
        assert v[:10].shape == (10, 6)
        with pytest.raises(gpuslab.GpuslabError, match="borrow=True"):
            v.max()

    def test_that_is_another_copy_is_held_too(self, tmp_path):
        first = copy_of(write_npy(tmp_path, X))
        first += 1
        second = copy_of(first)
        with pytest.raises(ValueError, match="read-only"):
            first[3] = 0
        assert_same(second, X + 1)
