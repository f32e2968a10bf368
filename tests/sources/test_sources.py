"""Every format gives NumPy's values."""

import json
import os
import pickle

import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import zarr

import gpuslab
from gpuslab.sources.formats.ndarray import aliases_under
from gpuslab.sources.holds import Hold
from gpuslab.sources.opening.views import view_of
from gpuslab.sources.options import Options
from tests.support import (
    DTYPES,
    FORMATS,
    LITTLE,
    WRITES_SHARDS,
    Spent,
    assert_same,
    codec,
    run_python,
    sample,
    write_hdf5,
    write_npy,
    write_sharded,
    write_zarr2,
    write_zarr3,
)

every_format = pytest.mark.parametrize("name", FORMATS)


@every_format
@pytest.mark.parametrize("shape", [(50,), (50, 6), (23, 3, 4, 5), (1, 1)], ids=str)
def test_values(tmp_path, name, shape):
    expected = sample(shape)
    array = gpuslab.open(FORMATS[name](tmp_path, expected))
    assert (array.shape, array.dtype, array.nbytes, len(array)) == (shape, "float32", expected.nbytes, shape[0])
    assert gpuslab.stats().bytes_read == 0
    assert_same(array, expected)
    rows = np.random.RandomState(0).randint(-shape[0], shape[0], 30)
    assert_same(array[rows], expected[rows])
    assert_same(array[::-3], expected[::-3])


@pytest.mark.parametrize("name", ["npy, big-endian", "hdf5", "hdf5, gzip", "zarr 2", "zarr 3, transposed"])
@pytest.mark.parametrize("dtype", DTYPES.split())
def test_dtypes(tmp_path, name, dtype):
    expected = sample((30, 3), dtype)
    assert_same(gpuslab.open(FORMATS[name](tmp_path, expected)), expected)


@pytest.mark.parametrize("name", ["ndarray", "npy", "hdf5", "hdf5, gzip", "zarr 2", "zarr 3, blosc"])
@pytest.mark.parametrize("shape", [(0, 4), (4, 0)], ids=str)
def test_empty(tmp_path, name, shape):
    assert_same(gpuslab.open(FORMATS[name](tmp_path, sample(shape))), sample(shape))


@every_format
def test_pickle_stores_the_place_of_a_file(tmp_path, name):
    expected = sample((400, 50))
    array = gpuslab.open(FORMATS[name](tmp_path, expected), dtype="float64")[300:20:-2, 5:]
    stored = pickle.dumps(array)
    assert_same(pickle.loads(stored), expected[300:20:-2, 5:].astype("float64"))
    assert len(stored) < 2000 or name.endswith(("ndarray", "in memory"))


def test_pickle_of_a_sliced_memmap(tmp_path):
    expected = sample((400, 50))
    mapped = np.load(write_npy(tmp_path, expected), mmap_mode="r")
    assert_same(pickle.loads(pickle.dumps(gpuslab.open(mapped[300:20:-2, 3:]))), expected[300:20:-2, 3:])


def test_a_view_that_is_read_along_a_later_axis_can_be_held():
    data = np.arange(24).reshape(4, 6)  # nothing else refers to its base
    hold = Hold(aliases_under(view_of(data, Options(axis=1)).source))
    assert not data.flags.writeable
    del hold
    assert data.flags.writeable


def test_pickle_refuses_a_file_that_changed_shape(tmp_path):
    stored = pickle.dumps(gpuslab.open(write_npy(tmp_path, sample((9, 2)))))
    write_npy(tmp_path, sample((5, 2)))
    with pytest.raises(gpuslab.GpuslabError, match="when it was pickled"):
        pickle.loads(stored)


def test_a_file_larger_than_ram(tmp_path):
    expected, n_rows = sample((40, 70_001)), 10**7
    with open(tmp_path / "sparse.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (n_rows, 70_001)})
        file.seek((n_rows - 40) * expected[0].nbytes, os.SEEK_CUR)
        file.write(expected.tobytes())
    array = gpuslab.open(tmp_path / "sparse.npy")
    assert_same(array[-40:], expected)
    assert_same(array[[-1, -7, -6]], expected[[-1, -7, -6]])
    os.truncate(tmp_path / "sparse.npy", (n_rows - 3) * expected[0].nbytes)
    with pytest.raises(gpuslab.GpuslabError, match="truncated"):
        array[-2]


def test_many_small_rows_in_any_order(tmp_path):
    expected = np.arange(3_000_000)
    rows = np.random.RandomState(0).randint(0, len(expected), 5000)
    assert_same(gpuslab.open(write_npy(tmp_path, expected))[rows], rows)


@pytest.mark.parametrize("write", [write_npy, write_hdf5, write_zarr2])
def test_field(tmp_path, write):
    if write is write_zarr2 and zarr.__version__ >= "3":
        pytest.skip("zarr 3 can't write a field that has a shape")
    records = np.zeros(20, [("label", "i2"), ("pixels", "f4", (2, 3))])
    records["label"], records["pixels"] = sample(20, "i2"), sample((20, 2, 3))
    path = write(tmp_path, records)
    for field in records.dtype.names:
        assert_same(gpuslab.open(path, field=field)[3:], records[field][3:])
    for field in (None, "other"):
        with pytest.raises(gpuslab.GpuslabError, match="label, pixels"):
            gpuslab.open(path, field=field)


class TestHdf5:
    @pytest.mark.parametrize("spelling", ["{}:/group/x", "{}:group/x", "{}:/group", "{}"])
    def test_key_in_the_path(self, tmp_path, spelling):
        folder = tmp_path / "a: é"
        folder.mkdir()
        assert_same(gpuslab.open(spelling.format(write_hdf5(folder, sample(9)))), sample(9))

    def test_a_group_needs_a_key(self, tmp_path):
        with h5py.File(write_hdf5(tmp_path, sample(9)), "r") as file:
            assert_same(gpuslab.open(file, "group/x"), sample(9))
            with pytest.raises(KeyError, match="Choose one with key=: 'group'"):
                gpuslab.open(file)

    def test_dataset_outlives_the_users_file(self, tmp_path):
        with h5py.File(write_hdf5(tmp_path, sample(9), compression="lzf"), "r") as file:
            array = gpuslab.open(file["group/x"])
        assert_same(array, sample(9))

    @pytest.mark.parametrize("options", [{}, {"chunks": (4, 2), "compression": "gzip"}], ids=["contiguous", "gzip"])
    def test_parts_never_written(self, tmp_path, options):
        with h5py.File(tmp_path / "x.h5", "w", userblock_size=512) as file:
            dataset = file.create_dataset("x", (12, 2), "f4", fillvalue=7, **options)
            if options:
                dataset[5] = 1
            expected = dataset[...]
        assert_same(gpuslab.open(tmp_path / "x.h5"), expected)

    def test_chunk_that_skipped_its_filter(self, tmp_path):
        with h5py.File(tmp_path / "x.h5", "w") as file:
            dataset = file.create_dataset("x", data=sample(8), chunks=(4,), compression="gzip")
            dataset.id.write_direct_chunk((4,), sample(8)[4:].tobytes(), filter_mask=1)
        assert_same(gpuslab.open(tmp_path / "x.h5"), sample(8))

    def test_plugin_filter_needs_no_import(self, tmp_path):
        path = write_hdf5(tmp_path, np.arange(4000), **hdf5plugin.Zstd())
        assert run_python("import sys, gpuslab; print(gpuslab.open(sys.argv[1]).sum())", path) == "7998000\n"


class TestZarr:
    def test_group(self, tmp_path):
        group = zarr.open_group(str(tmp_path / "g.zarr"), mode="w")
        group["a/x"], group["y"] = sample(5), sample(6)
        assert_same(gpuslab.open(tmp_path / "g.zarr", key="a/x"), sample(5))
        assert_same(gpuslab.open(f"{tmp_path}/g.zarr:/y"), sample(6))
        for key in (None, "z"):
            with pytest.raises(KeyError, match="'a/x', 'y'"):
                gpuslab.open(tmp_path / "g.zarr", key)

    def test_filters(self, tmp_path):
        expected = sample((40, 3), "int32")
        path = write_zarr2(tmp_path, expected, chunks=(8, 3), filters=[numcodecs.Delta("int32")])
        assert_same(gpuslab.open(path), expected)

    @pytest.mark.parametrize("fill", ["NaN", "-Infinity", "0x40400000", 2.5])
    def test_chunks_never_written(self, tmp_path, fill):
        expected = sample((12, 2))
        expected[4:8] = 3.0 if fill == "0x40400000" else float(fill)
        path = write_zarr3(tmp_path, expected, (4, 2), [LITTLE], fill_value=fill)
        assert not (path / "c/1/0").exists()
        assert_same(gpuslab.open(path), expected)

    @pytest.mark.skipif(not WRITES_SHARDS, reason="no library here writes them")
    @pytest.mark.parametrize("location", ["start", "end"])
    def test_sparse_shards(self, tmp_path, location):
        expected = sample((70, 4))
        expected[11:55] = 0
        assert_same(gpuslab.open(write_sharded(tmp_path, expected, location)), expected)

    def test_never_unpickles(self, tmp_path):
        path = write_zarr2(tmp_path, sample(4))
        metadata = json.loads((path / ".zarray").read_text())
        (path / ".zarray").write_text(json.dumps({**metadata, "filters": [{"id": "pickle"}]}))
        opened = [zarr.open_array(str(path), mode="r")] if zarr.__version__ < "3" else []  # zarr 3 refuses it itself
        for source in (path, *opened):
            with pytest.raises(gpuslab.GpuslabError, match="Python objects"):
                gpuslab.open(source)

    @pytest.mark.parametrize("codecs", [[], [codec("gzip", level=1)], [codec("zstd", level=1)], [codec("crc32c")]])
    def test_truncated_chunk(self, tmp_path, codecs):
        path = write_zarr3(tmp_path, sample((40, 50)), (10, 50), [LITTLE, *codecs])
        os.truncate(path / "c/2/0", 100)
        with pytest.raises(gpuslab.GpuslabError, match=r"rows 20 to 29 of .*v3\.zarr"):
            np.asarray(gpuslab.open(path))

    @pytest.mark.parametrize("compressor", [numcodecs.Blosc(), numcodecs.Zstd()], ids=str)
    @pytest.mark.parametrize("columns", [2, 64, 5000])  # zstd writes these sizes in 1, 2 and 4 bytes
    @pytest.mark.parametrize("wrong_rows", [5, 9, 11])
    def test_chunk_of_another_size(self, tmp_path, compressor, columns, wrong_rows):
        expected = sample((40, columns))
        path = write_zarr2(tmp_path, expected, chunks=(10, columns), compressor=compressor)
        assert_same(gpuslab.open(path), expected)
        (path / "1.0").write_bytes(compressor.encode(sample((wrong_rows, columns))))
        with pytest.raises(gpuslab.GpuslabError, match="rows 10 to 19"):
            np.asarray(gpuslab.open(path))

    def test_deleted_store_is_not_read_as_fill_values(self, tmp_path):
        array = gpuslab.open(path := write_zarr2(tmp_path, sample(9)))
        path.rename(tmp_path / "moved")
        with pytest.raises(gpuslab.GpuslabError, match="moved or deleted"):
            array[0]


class TestConversion:
    @every_format
    def test_dtype(self, tmp_path, name):
        stored = np.random.RandomState(0).rand(30, 4)
        assert_same(gpuslab.open(FORMATS[name](tmp_path, stored), dtype="float32"), stored.astype("float32"))

    def test_an_earlier_rounding_is_kept(self):
        stored = np.random.RandomState(0).rand(30)
        array = gpuslab.open(gpuslab.open(stored, dtype="float16"), dtype="float64")
        assert_same(array, stored.astype("float16").astype("float64"))

    @pytest.mark.parametrize(
        ("value", "dtype"),
        [
            (300, "int8"),
            (-1, "uint64"),
            (np.nan, "int32"),
            (0.5, "int32"),
            (1e60, "float32"),
            (1j, "float32"),
            (2, "bool"),
        ],
    )
    def test_a_changed_value_is_an_error(self, value, dtype):
        with pytest.raises(gpuslab.GpuslabError, match="Row 2 of"):
            np.asarray(gpuslab.open(np.array([0, 1, value, 1]), dtype=dtype))

    def test_nan_and_infinity_stay(self):
        stored = np.array([np.nan, -np.inf, 1e-60])
        assert_same(gpuslab.open(stored, dtype="float32"), stored.astype("float32"))


class TestBadInput:
    def test_missing_file(self, tmp_path):
        with pytest.raises(FileNotFoundError, match=r"absent\.npy") as raised:
            gpuslab.open(tmp_path / "absent.npy")
        assert isinstance(raised.value, gpuslab.GpuslabError)

    @pytest.mark.parametrize("write", [write_npy, write_hdf5])
    @pytest.mark.parametrize("kept", [0, 20, 3000])
    def test_truncated_file(self, tmp_path, write, kept):
        os.truncate(path := write(tmp_path, sample((100, 100))), kept)
        with pytest.raises(gpuslab.GpuslabError, match=path.name):
            gpuslab.open(path)

    @pytest.mark.parametrize("name", ["npy", "npy, Fortran order", "hdf5", "hdf5, chunked", "hdf5, gzip", "hdf5, lzf"])
    def test_file_truncated_after_opening(self, tmp_path, name):
        array = gpuslab.open(path := FORMATS[name](tmp_path, sample((300, 100))))
        os.truncate(path, 9000)
        with pytest.raises(gpuslab.GpuslabError, match=path.name):
            np.asarray(array[250:])

    def test_file_rewritten_after_opening(self, tmp_path):
        os.utime(path := write_npy(tmp_path, sample(9)), (0, 0))
        array = gpuslab.open(path)
        write_npy(tmp_path, sample(9, seed=1))
        with pytest.raises(gpuslab.GpuslabError, match="written to"):
            array[0]

    @pytest.mark.parametrize("key", [None, "z"])
    def test_key_missing_or_ambiguous(self, tmp_path, key):
        with h5py.File(tmp_path / "x.h5", "w") as file:
            file["images"], file["more/labels"] = sample(3), sample(3)
        with pytest.raises(KeyError, match="'images', 'more/labels'") as raised:
            gpuslab.open(tmp_path / "x.h5", key)
        assert isinstance(raised.value, gpuslab.GpuslabError)

    @pytest.mark.parametrize(
        ("source", "words"),
        [
            (np.array([{}, {}]), "dtype object"),
            (np.array(["a"]), "numbers"),
            (np.array(3.0), "single value"),
            (np.ma.masked_equal([1, 2], 1), "mask"),
            ({"x": 1}, "Pass an array"),
        ],
    )
    def test_not_numeric_rows(self, source, words):
        with pytest.raises(gpuslab.GpuslabError, match=words):
            gpuslab.open(source)

    def test_npy_of_objects(self, tmp_path):
        with pytest.raises(gpuslab.GpuslabError, match="dtype object"):
            gpuslab.open(write_npy(tmp_path, np.array([{}, {}])))

    def test_other_files(self, tmp_path):
        (tmp_path / "x.npy").write_text("1,2,3\n4,5,6\n")
        for path in (tmp_path / "x.npy", tmp_path):
            with pytest.raises(gpuslab.GpuslabError, match="is text"):
                gpuslab.open(path)


def test_each_chunk_is_decoded_once(tmp_path):
    array = gpuslab.open(write_zarr2(tmp_path, sample((100, 8)), chunks=(10, 4)))
    spent = Spent()
    array[np.random.RandomState(0).permutation(100)]
    assert spent.bytes_read == array.nbytes


def test_importing_and_opening_npy_needs_no_heavy_library(tmp_path):
    program = """
        import sys, gpuslab
        gpuslab.open(sys.argv[1])[0]
        print([name for name in ("theano", "pygpu", "h5py", "zarr", "numcodecs") if name in sys.modules])
    """
    assert run_python(program, write_npy(tmp_path, sample(3))) == "[]\n"
