"""A batch is what a borrowed array holds when the batch is served, and a state knows its data."""

import itertools
import pickle

import h5py
import numpy as np
import pytest
import zarr

import gpuslab
from tests.support import FORMATS, Spent, assert_same, padded, ragged, sample, wait_for_workers, write_npy

N = 600
X, IDS = sample((N, 10)), np.arange(N)
TRANSFORMS = pytest.mark.parametrize("transform", [None, lambda *arrays: arrays[:-1]], ids=["plain", "transformed"])


def test_a_change_that_a_transform_saw_and_that_was_undone():
    data = X.copy()
    for ids, x in gpuslab.batches(IDS, data, batch_size=16, transform=lambda ids, x, rng: (ids, np.negative(x, out=x))):
        assert_same(x, -X[ids])
        data[:, 3] += 1
        wait_for_workers()
        data[:, 3] -= 1


@TRANSFORMS
@pytest.mark.parametrize("every", [1, 7])
@pytest.mark.parametrize("name", ["ndarray", "strided memmap", "writable h5py dataset", "zarr array in memory"])
def test_changes_within_an_epoch(tmp_path, name, every, transform):
    data, values = FORMATS[name](tmp_path, X[:200]), X[:200].copy()
    batches, seen = gpuslab.batches(IDS[:200], data, batch_size=16, transform=transform), []
    for step, (ids, x) in enumerate(itertools.chain(batches, batches)):
        assert_same(x, values[ids])
        seen += ids.tolist()
        if step % every == 0:
            wait_for_workers()
            values[step::9, step % 10] += 1
            data[...] = values
    unchanged = gpuslab.batches(IDS[:200], data, batch_size=16)
    assert seen == [row for ids, _ in itertools.chain(unchanged, unchanged) for row in ids]


@TRANSFORMS
@pytest.mark.parametrize("kept_in", ["a list", "one array"])
def test_changes_to_sequences(kept_in, transform):
    lengths = sample(100, "int64") % 7
    elements = np.concatenate(ragged(lengths, (2,)))
    items = np.split(elements, np.cumsum(lengths)[:-1])
    given = gpuslab.sequences(items) if kept_in == "a list" else gpuslab.sequences(elements, lengths=lengths)
    for ids, batch, _ in gpuslab.batches(IDS[:100], given, batch_size=8, transform=transform):
        assert_same(batch, padded([items[k] for k in ids])[0])
        wait_for_workers()
        elements += 1


def test_chunks_that_are_slow_to_check_are_still_followed_with_a_warning():
    values = sample((2000, 200))
    data = zarr.array(values, chunks=(50, 200))
    with pytest.warns(gpuslab.GpuslabWarning, match="slow in chunks"):
        for ids, x in gpuslab.batches(np.arange(2000), data, batch_size=64):
            assert_same(x, values[ids])
            values[:, 7] += 1
            data[:, 7] += 1


def read_only(array):
    array.flags.writeable = False
    return array


def test_what_pays_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuslab.epochs.changes._remember", None)
    path, ids = write_npy(tmp_path, X), read_only(np.arange(N))
    marked = read_only(X.copy()), read_only(X.copy().reshape(N, 2, 5)[:, 0])
    for data in (path, np.load(path, mmap_mode="r"), *marked):
        for rows, x in gpuslab.batches(ids, data, batch_size=64, transform=lambda *arrays: arrays[:-1]):
            assert_same(x, X[rows, : x.shape[1]])


@pytest.mark.parametrize("how", ["through its base", "through a buffer", "after it is marked writable"])
def test_a_read_only_array_that_changes(how):
    base = X.copy()
    data = {
        "through its base": lambda: np.lib.stride_tricks.sliding_window_view(base, 3, axis=1),
        "through a buffer": lambda: np.asarray(memoryview(base).toreadonly()),
        "after it is marked writable": lambda: read_only(base),
    }[how]()
    for ids, x in gpuslab.batches(IDS, data, batch_size=64, transform=lambda *arrays: arrays[:-1]):
        assert_same(x, data[ids])
        wait_for_workers()
        base.flags.writeable = True
        base += 1


def test_a_pickle_that_holds_the_array_too():
    data = X.copy()
    batches = gpuslab.batches(IDS, data, batch_size=64)
    next(iter(batches))
    data, batches = pickle.loads(pickle.dumps((data, batches)))
    for ids, x in batches:
        assert_same(x, data[ids])
        data += 1


def takes_state(data, state):
    try:
        gpuslab.batches(data, batch_size=64).load_state_dict(state)
    except gpuslab.GpuslabError as error:
        assert "holds other values" in str(error)
        return False
    return True


class TestFingerprint:
    @pytest.mark.parametrize("place", [(0, 0), (1, 9), (311, 4)])
    def test_any_value_of_a_small_array_counts(self, place):
        other = X.copy()
        other[place] += 1
        assert not takes_state(other, gpuslab.batches(X, batch_size=64).state_dict())

    @pytest.mark.parametrize("shape", [(5_000_000,), (5000, 1000), (60, 300, 300)])
    def test_a_large_array_is_sampled_all_over_and_alike_in_any_format(self, tmp_path, shape):
        data = np.arange(np.prod(shape), dtype="f4").reshape(shape)
        with h5py.File(tmp_path / "x.h5", "w") as file:
            file.create_dataset("x", data=data, dtype=">f8", chunks=True)
        state, spent = gpuslab.batches(data, batch_size=64).state_dict(), Spent()
        assert takes_state(write_npy(tmp_path, data), state)
        assert spent.bytes_read < 10 * 2**20 or shape[0] == 60
        assert takes_state(gpuslab.open(tmp_path / "x.h5", dtype="f4"), state)
        for axis, start in itertools.product(range(data.ndim), (0.02, 0.41, 0.9)):
            other, first = data.copy(), int(start * shape[axis])
            np.moveaxis(other, axis, 0)[first : first + -(-shape[axis] // 30)] = -1
            assert not takes_state(other, state)

    def test_any_element_of_sequences_counts(self):
        items = ragged(IDS % 5 + 1, (2,))
        state = gpuslab.batches(gpuslab.sequences(items), batch_size=64).state_dict()
        assert takes_state(gpuslab.sequences(np.concatenate(items), lengths=IDS % 5 + 1), state)
        items[77][0, 1] += 1
        assert not takes_state(gpuslab.sequences(items), state)

    def test_follows_a_change_in_place(self):
        data = X.copy()
        batches = gpuslab.batches(data, batch_size=64)
        before = batches.state_dict()
        data[5] += 1
        assert (takes_state(data, batches.state_dict()), takes_state(data, before)) == (True, False)

    @pytest.mark.parametrize("name", ["ndarray", "npy", "shards", "zarr 2", "h5py dataset"])
    def test_outlives_close(self, tmp_path, name):
        with gpuslab.batches(FORMATS[name](tmp_path, X), batch_size=64) as batches:
            list(batches)
        assert (takes_state(X, batches.state_dict()), takes_state(-X, batches.state_dict())) == (True, False)

    def test_a_file_that_is_gone_after_close(self, tmp_path):
        with gpuslab.batches(path := write_npy(tmp_path, X), batch_size=64) as batches:
            list(batches)
        path.unlink()
        with pytest.raises(gpuslab.GpuslabError, match="before close"):
            batches.state_dict()

    def test_a_value_that_can_not_be_cast_in_a_row_that_is_left_out(self):
        data = gpuslab.open(np.where(IDS == 5, np.nan, IDS), dtype="int32")
        batches = gpuslab.batches(data, batch_size=64, rows=IDS != 5, transform=lambda x, rng: x)
        batches.load_state_dict(batches.state_dict())
        assert sum(len(x) for (x,) in batches) == N - 1
