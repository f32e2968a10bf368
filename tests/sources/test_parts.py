"""A part of a large row is read without the rest of it."""

import tracemalloc

import h5py
import numpy as np
import pytest

import gpuslab
from gpuslab.sources.storage.files import OpenFile
from tests.support import (
    FORMATS,
    Spent,
    assert_same,
    examples,
    sample,
    write_hdf5,
    write_npy,
    write_npz,
)
from tests.support.indexes import SMALL, check_random_indexes, small_limits  # noqa: F401

MiB = 2**20


class Foreign:
    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, index):
        return self.array[index]


class RowsOnly(Foreign):
    def __getitem__(self, index):
        return self.array[index.start : index.stop]


def records(array, rank):
    """Its field "x" is the array, and has the axes from `rank` on."""
    table = np.zeros(array.shape[:rank], [("flag", "u1"), ("x", array.dtype, array.shape[rank:])])
    table["x"] = array
    return table


def bare(folder, array):
    (folder / "x.dat").write_bytes(b"abc" + array.tobytes())
    return gpuslab.open(folder / "x.dat", stored_dtype=array.dtype, shape=array.shape, offset=3)


def external(folder, array):
    """It is read as a URL is: by offsets, and never mapped."""
    return write_hdf5(folder, array, external=[(str(folder / "values"), 0, h5py.h5f.UNLIMITED)])


def moved(array):
    return np.ascontiguousarray(np.moveaxis(array, 0, 2))


PLAIN = [name for name in FORMATS if name.startswith(("np", "shards")) or name.endswith(("ndarray", "memmap"))]
OPENERS = {
    **{
        name: lambda f, a, name=name: gpuslab.open(FORMATS[name](f, a))
        for name in [*PLAIN, "hdf5", "writable h5py dataset"]
    },
    "bare": bare,
    "foreign": lambda f, a: gpuslab.open(Foreign(a)),
    "axis": lambda f, a: gpuslab.open(write_npy(f, moved(a)), axis=2),
    "axis of external": lambda f, a: gpuslab.open(external(f, moved(a)), axis=2),
    "axis of foreign": lambda f, a: gpuslab.open(Foreign(moved(a)), axis=2),
    "axis of deflated": lambda f, a: gpuslab.open(write_npz(f, moved(a), np.savez_compressed), axis=2),
    "field": lambda f, a: gpuslab.open(write_npy(f, records(a, 1)), field="x"),
    "field of ndarray": lambda f, a: gpuslab.open(records(a, 2), field="x"),
    "field of hdf5": lambda f, a: gpuslab.open(write_hdf5(f, records(a, 3)), field="x"),
    "field, Fortran order": lambda f, a: gpuslab.open(write_npy(f, np.asfortranarray(records(a, 3))), field="x"),
    "field and axis": lambda f, a: gpuslab.open(write_npy(f, records(moved(a), 3)), field="x", axis=2),
}


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("name", [*OPENERS, "rows only"])
def test_any_index_gives_numpys_values(tmp_path, name):
    array = gpuslab.open(RowsOnly(SMALL)) if name == "rows only" else OPENERS[name](tmp_path, SMALL)
    assert_same(array[[3, 1, 3], ::2, :5, 2:4], SMALL[[3, 1, 3], ::2, :5, 2:4])
    check_random_indexes(array, SMALL, len(name), examples(100))


@pytest.mark.parametrize("name", [name for name in OPENERS if "deflated" not in name] + ["npz, deflated"])
def test_a_corner_costs_a_corner(tmp_path, name):
    expected = np.resize(np.arange(251, dtype="u1"), (2, 160, 256, 256))
    array, spent = OPENERS[name](tmp_path, expected), Spent()
    indexes = [np.s_[1, :4, :4, :4], np.s_[[1, 0], 7, 3:0:-1], np.s_[0, [0, 159], :2, 5]]
    for index in indexes:
        assert_same(array[index], expected[index])
    assert 0 < spent.bytes_read <= (5 * MiB if "deflated" in name else MiB)


def test_bytes_read_are_those_of_the_system_calls(tmp_path, monkeypatch):
    array = gpuslab.open(write_npy(tmp_path, sample((64, 128, 128))))
    small = gpuslab.open(write_npz(tmp_path, sample((5000, 100))))
    calls, read_into = [], OpenFile.read_into
    monkeypatch.setattr("gpuslab.sources.storage.batched_reads._CALLS", None)  # so that each read is a call to count
    monkeypatch.setattr(OpenFile, "read_into", lambda *given: calls.append(len(given[1])) or read_into(*given))
    for read, n_calls in ((lambda: array[:, :8, :8], 64), (lambda: array[3, ::2, 5], 1), (lambda: small[:4000, 3], 1)):
        spent, calls[:] = Spent(), []
        np.asarray(read())
        assert (spent.bytes_read, len(calls)) == (sum(calls), n_calls)


def test_scratch_memory_is_a_few_jobs(tmp_path):
    gpuslab.configure(threads=2)
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", (2, 256, 256, 512))  # rows of 128 MiB
    array = gpuslab.open(tmp_path / "x.npy", dtype="float16")
    tracemalloc.start()
    try:
        shapes = [array[index].shape for index in (np.s_[0, :, :, 7], np.s_[1, :, :, [0, 511]], np.s_[0, ::4, ::4])]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert shapes == [(256, 256), (2, 256, 256), (64, 64, 512)]
    assert peak < 32 * MiB


def test_a_value_that_the_dtype_cant_hold_names_its_row(tmp_path):
    values = np.zeros((5, 10_000), "i4")
    values[3, 7] = 300
    with pytest.raises(gpuslab.GpuslabError, match="Row 3 of"):
        gpuslab.open(write_npy(tmp_path, values), dtype="int8")[[4, 3, 0], 9::-1]


@pytest.mark.parametrize("index", [np.s_[1024::-1], np.s_[:2050:2]])
def test_a_stepped_slice_whose_last_job_has_one_row(tmp_path, index):
    data = sample((2100, 1024))
    assert_same(gpuslab.open(RowsOnly(data))[index], data[index])
    with h5py.File(tmp_path / "x.h5", "w") as file:
        assert_same(gpuslab.open(file.create_dataset("x", data=data))[index], data[index])


def test_a_column_of_a_memmap_is_read_without_the_rest(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", (50_000, 500))
    tracemalloc.start()
    try:
        column, peak = np.array(gpuslab.open(mapped[:, -1])[::-1]), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(column, np.zeros(50_000, "f4"))
    assert peak < 16 * MiB
