"""The files that people really have. tests/sources/test_sources.py runs every format through the same reads."""

import gzip
import os
import pickle
import subprocess
import warnings
import zipfile
from pathlib import Path

import dask.array
import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import tables
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuslab
from gpuslab import GpuslabError
from tests import support
from tests.support import (
    FORMATS,
    PEAK_RSS,
    assert_same,
    examples,
    python_command,
    run_python,
    sample,
    wait_for_a_later_file_time,
)

X = sample((60, 5, 4))
SOME = [59, 3, 3, 20, 21, 0]


def assert_reads(array, expected):
    assert_same(array, expected)
    rows = [row for row in SOME if row < len(expected)]
    assert_same(array[rows], expected[rows])
    assert_same(array[1::2], expected[1::2])


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("format", [name for name in FORMATS if "shards" not in name])
def test_axis(tmp_path, format, axis):
    assert_reads(gpuslab.open(FORMATS[format](tmp_path, X), axis=axis), np.moveaxis(X, axis, 0))


@settings(max_examples=examples(200))
@given(
    st.permutations(range(3)), st.lists(st.slices(9), min_size=3, max_size=3), st.lists(st.integers(0, 99), max_size=6)
)
def test_any_view_of_a_memmap(tmp_path_factory, order, slices, rows):
    mapped = np.load(support.write_npy(tmp_path_factory.mktemp("map"), sample((9, 40, 30))), mmap_mode="r")
    view = mapped.transpose(order)[tuple(slices)]
    rows = np.array(rows if len(view) else [], int) % max(1, len(view))
    assert_same(gpuslab.open(view), view)
    assert_same(gpuslab.open(view)[rows], view[rows])


@pytest.mark.parametrize("name", ["data.NPY", "data", "a b:c \N{LATIN SMALL LETTER E WITH ACUTE}[1].h5"])
def test_any_name(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    support.write_npy(tmp_path, X).rename(tmp_path / name)
    assert_same(gpuslab.open(Path("~", name)), X)


class TestNumPy:
    @pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
    def test_header_versions(self, tmp_path, version):
        field = "\N{GREEK SMALL LETTER ALPHA}" if version == (3, 0) else "a"
        records = np.rec.fromarrays([X[:, 0, 0], X[:, 1, 1]], names=[field, "b"])
        with open(tmp_path / "x", "wb") as file:
            np.lib.format.write_array(file, records, version)
        assert_reads(gpuslab.open(tmp_path / "x", field=field), X[:, 0, 0])

    @pytest.mark.filterwarnings("ignore:Reading `.npy`")
    def test_a_header_of_python_2(self, tmp_path):
        path = support.write_npy(tmp_path, X)
        path.write_bytes(path.read_bytes().replace(b"(60, 5, 4), }   ", b"(60L, 5L, 4L), }"))
        assert_same(gpuslab.open(path), X)

    def test_zip64_and_several_members(self, tmp_path, monkeypatch):
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
        np.savez(tmp_path / "x.npz", X, labels=X[:, 0])
        assert b"PK\x06\x06" in (tmp_path / "x.npz").read_bytes()
        assert_reads(gpuslab.open(f"{tmp_path}/x.npz:/labels"), X[:, 0])
        with pytest.raises(KeyError, match="'arr_0', 'labels'"):
            gpuslab.open(tmp_path / "x.npz")

    def test_a_deflated_member_streams(self, tmp_path):
        np.savez_compressed(tmp_path / "x", np.broadcast_to(np.arange(100_000, dtype="i4")[:, None], (100_000, 1000)))
        program = f"""{PEAK_RSS}
import sys, gpuslab
array = gpuslab.open(sys.argv[1]); before = peak_rss()
print(array[[99_999, 5, 70_000], 9].tolist(), array.sum(), peak_rss() - before < 150e6)"""
        assert run_python(program, tmp_path / "x.npz") == f"[99999, 5, 70000] {99_999 * 50_000 * 1000} True\n"

    def test_raw(self, tmp_path):
        (tmp_path / "x").write_bytes(b"junk" + X.astype(">f4").tobytes())
        array = gpuslab.open(tmp_path / "x", stored_dtype=">f4", shape=(-1, 5, 4), offset=4)
        assert_reads(pickle.loads(pickle.dumps(array)), X)
        for wrong in ({"shape": (-1, 5, 4)}, {"shape": (61, 5, 4)}, {"shape": (5, -1)}, {"offset": 10**6}):
            with pytest.raises(GpuslabError):
                gpuslab.open(tmp_path / "x", stored_dtype="f4", **wrong)
        with pytest.raises(ValueError, match="describes itself"):
            gpuslab.open(support.write_npy(tmp_path, X), stored_dtype="f4")


class TestShards:
    def test_pattern_list_and_folder(self, tmp_path):
        folder = support.write_shards(tmp_path, X, support.write_hdf5)
        (folder / "README.md").write_text("not a shard")
        for name in (folder, f"{folder}/part*.h5:/group/x", [folder / f"part{n}.h5" for n in (1, 2, 3, 10)]):
            assert_reads(pickle.loads(pickle.dumps(gpuslab.open(name))), X)
        assert_same(gpuslab.open(sorted(folder.glob("*.h5"))), np.concatenate([X[:20], X[30:], X[20:30]]))
        with pytest.raises(GpuslabError, match="different orders"):
            gpuslab.batches(folder, sorted(folder.glob("*.h5")), batch_size=2)

    def test_a_damaged_or_different_shard_is_not_skipped(self, tmp_path):
        folder = support.write_shards(tmp_path, X)
        (folder / "part4.npy").write_bytes(b"")
        with pytest.raises(GpuslabError, match=r"part4\.npy is empty"):
            gpuslab.open(folder)
        np.save(folder / "part4.npy", X[:, 0])
        with pytest.raises(GpuslabError, match="must agree"):
            gpuslab.open(folder)

    def test_shards_must_mean_the_same(self, tmp_path):
        for number, (key, scale) in enumerate([("x", 1), ("x", 2), ("y", 1)]):
            with h5py.File(tmp_path / f"{number}.h5", "w") as file:
                file.create_dataset(key, data=X).attrs["scale_factor"] = scale
        for pattern in ("[01].h5", "[02].h5"):
            with pytest.raises(GpuslabError, match=r"another (name|packing)"):
                gpuslab.open(tmp_path / pattern, unpack=False)

    @pytest.mark.slow
    def test_ten_thousand(self, tmp_path):
        for number in range(10_000):
            np.save(tmp_path / f"{number}.npy", [2 * number, 2 * number + 1])
        program = """
            import resource, sys, numpy as np, gpuslab
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            array = gpuslab.open(sys.argv[1])
            assert all((a == b).all() for a, b in gpuslab.batches(array, np.arange(20_000), batch_size=500))
            np.save(sys.argv[1] + "/5.npy", [0, 0])
            try:
                array[10]
            except gpuslab.GpuslabError as error:
                print(error)
        """
        assert "5.npy changed after it was opened" in run_python(program, tmp_path)


def matlab_file(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        members = {
            "x": (X.T, "single"),
            "flags": ((X.T > 60).astype("u1"), "logical"),
            "z": (np.rec.fromarrays([X.T, -X.T], names=["real", "imag"]), "single"),
            "empty": (np.array([0, 3], "u8"), "double"),
            "text": (np.array([[104], [105]], "u2"), "char"),
        }
        for name, (values, kind) in members.items():
            file.create_dataset(name, data=values, compression="gzip" if name == "x" else None)
            file[name].attrs["MATLAB_class"] = np.bytes_(kind)
        file["empty"].attrs["MATLAB_empty"] = np.uint8(1)
        file["sparse/data"] = [1.0, 2.0]
        file["sparse"].attrs["MATLAB_sparse"] = 9
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    return path


def virtual_file(folder, n_sources):
    """The sources' rows interleave."""
    data = sample((3 * n_sources, 4))
    layout = h5py.VirtualLayout(data.shape, data.dtype)
    for number in range(n_sources):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file["x"] = data[number::n_sources]
        layout[number::n_sources] = h5py.VirtualSource(f"{number}.h5", "x", (3, 4))
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-9)
    return folder / "all.h5", data


class TestHdf5:
    def test_matlab(self, tmp_path):
        path = matlab_file(tmp_path / "x.mat")
        for key, expected in {
            "x": X,
            "flags": X > 60,
            "z": X - X * np.complex64(1j),
            "empty": np.empty((0, 3)),
        }.items():
            assert_reads(gpuslab.open(path, key), expected)
        assert_reads(gpuslab.open(path, "x", axis=-1), np.moveaxis(X, -1, 0))
        for key, what in {"text": "text", "sparse": "sparse", "sparse/data": "sparse"}.items():
            with pytest.raises(GpuslabError, match=f"is (a )?{what}"):
                gpuslab.open(path, key)

    def test_pytables(self, tmp_path):
        with tables.open_file(tmp_path / "x.h5", "w") as file:
            file.create_earray("/", "x", obj=X, filters=tables.Filters(5, "blosc"))
            file.create_carray("/", "flags", obj=X > 60)
            file.create_table("/", "table", obj=np.rec.fromarrays([X[:, 0, 0], X[:, 0, 1]], names="a,b"))
        assert_reads(gpuslab.open(tmp_path / "x.h5", "x"), X)
        assert_reads(gpuslab.open(tmp_path / "x.h5", "flags"), X > 60)
        assert_reads(gpuslab.open(tmp_path / "x.h5", "table", field="b"), X[:, 0, 1])
        with tables.open_file(tmp_path / "x.h5") as file:
            assert_reads(gpuslab.open(file.root.x), X)

    def test_netcdf(self, tmp_path):
        encoding = {"x": {"dtype": "int16", "scale_factor": 0.5, "add_offset": 1.0, "_FillValue": -7}}
        xarray.Dataset({"x": (("t", "a", "b"), X)}).to_netcdf(tmp_path / "x.nc", encoding=encoding)
        assert_reads(gpuslab.open(tmp_path / "x.nc", unpack=False), ((X - 1) * 2).astype("int16"))
        assert_reads(gpuslab.open(tmp_path / "x.nc"), X.astype("float64"))
        with pytest.raises(GpuslabError, match="dimension"):
            gpuslab.open(tmp_path / "x.nc", "t")
        with netCDF4.Dataset(tmp_path / "x.nc") as file:
            assert_reads(gpuslab.open(file["x"]), X.astype("float64"))

    def test_fuel(self, tmp_path):
        columns = [("split", "S5"), ("source", "S1"), ("start", "i8"), ("stop", "i8"), ("indices", h5py.ref_dtype)]
        with h5py.File(tmp_path / "x.hdf5", "w") as file:
            file["x"], file["chosen"], null = X, [7, 2, 50], h5py.Reference()
            entries = [
                ("train", "x", 10, 50, null, True),
                ("test", "x", -1, -1, file["chosen"].ref, True),
                ("valid", "x", 0, 0, null, False),
            ]
            file.attrs["split"] = np.array(entries, [*columns, ("available", bool)])
        for split, expected in {"train": X[10:50], "test": X[[2, 7, 50]]}.items():
            assert_reads(pickle.loads(pickle.dumps(gpuslab.open(tmp_path / "x.hdf5", "x", split=split))), expected)
        with pytest.raises(KeyError, match=r"'train', 'test'\.$"):
            gpuslab.open(tmp_path / "x.hdf5", "x", split="valid")

    @pytest.mark.parametrize(
        "options", [{"scaleoffset": 0}, {"compression": "szip"}, {"dtype": h5py.enum_dtype({"a": 1}, ">i4")}]
    )
    def test_filters_and_enums(self, tmp_path, options):
        assert_reads(gpuslab.open(support.write_hdf5(tmp_path, X.astype("i4"), **options)), X.astype("i4"))

    def test_a_broken_link_is_not_overlooked(self, tmp_path):
        with h5py.File(path := support.write_hdf5(tmp_path, X), "r+") as file:
            file["images"] = h5py.ExternalLink("gone.h5", "/x")
        for key, message in ((None, "2 arrays"), ("images", "gone.h5, which is missing")):
            with pytest.raises(GpuslabError, match=message):
                gpuslab.open(path, key)

    def test_elements_that_are_arrays(self, tmp_path):
        with h5py.File(tmp_path / "x.h5", "w") as file:
            file.create_dataset("x", (60, 5), ("f4", 4), chunks=(7, 2))[...] = X
        assert_reads(gpuslab.open(tmp_path / "x.h5"), X)

    def test_external(self, tmp_path, monkeypatch):
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            path = support.write_hdf5(tmp_path, X, external=[("a", 3, 1001), ("b", 0, h5py.h5f.UNLIMITED)])
        assert_reads(gpuslab.open(path), X)
        os.truncate(tmp_path / "b", 99)
        with pytest.raises(GpuslabError, match="b is truncated"):
            gpuslab.open(path)

    def test_virtual(self, tmp_path):
        path, data = virtual_file(tmp_path, 3)
        assert_reads(gpuslab.open(path), data)
        array = gpuslab.open(path)
        (tmp_path / "1.h5").unlink()
        for attempt in (lambda: gpuslab.open(path), lambda: array[1]):
            with pytest.raises(GpuslabError, match=r"1\.h5"):
                attempt()
        with h5py.File(tmp_path / "1.h5", "w") as file:
            file["x"] = data[:2]
        with pytest.raises(GpuslabError, match="not what"):
            gpuslab.open(path)

    @pytest.mark.parametrize("is_interleaved", [False, True])
    def test_more_virtual_sources_than_open_files(self, tmp_path, is_interleaved):
        path, data = virtual_file(tmp_path, 100)
        if not is_interleaved:
            layout, data = (
                h5py.VirtualLayout(data.shape, data.dtype),
                np.concatenate([data[k::100] for k in range(100)]),
            )
            for number in range(100):
                layout[3 * number : 3 * number + 3] = h5py.VirtualSource(f"{number}.h5", "x", (3, 4))
            with h5py.File(path, "w") as file:
                file.create_virtual_dataset("x", layout, fillvalue=-9)
        program = """
            import resource, sys, numpy as np, gpuslab
            resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))
            print(np.asarray(gpuslab.open(sys.argv[1])).tolist())
        """
        assert run_python(program, path).strip() == str(data.tolist())

    def test_a_file_that_another_process_writes(self, tmp_path):
        path = support.write_hdf5(tmp_path, X)
        command = python_command("import h5py, sys; f = h5py.File(sys.argv[1], 'r+'); print(flush=True); input()", path)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            with pytest.raises(GpuslabError, match="Another process is writing"):
                gpuslab.open(path)
            writer.communicate(b"\n")

    def test_a_file_whose_writer_crashed(self, tmp_path):
        program = """
            import h5py, os, sys
            file = h5py.File(sys.argv[1], "w", libver="latest")
            file["x"] = [1, 2, 3]
            file.flush()
            os._exit(0)
        """
        run_python(program, tmp_path / "x.h5")
        with pytest.raises(GpuslabError, match="h5clear"):
            gpuslab.open(tmp_path / "x.h5")

    def test_a_file_system_without_locks(self, tmp_path):
        code = "#include <errno.h>\nint flock(int file, int how) { errno = ENOLCK; return -1; }"
        subprocess.run(
            ["g++", "-x", "c", "-shared", "-fPIC", "-", "-o", tmp_path / "lib.so"], input=code.encode(), check=True
        )
        program = "import sys, gpuslab; print(gpuslab.open(sys.argv[1]).sum())"
        assert (
            float(run_python(program, support.write_hdf5(tmp_path, X), LD_PRELOAD=str(tmp_path / "lib.so"))) == X.sum()
        )


class TestZarr:
    def test_written_by_xarray_and_grown_since(self, tmp_path):
        xarray.Dataset({"x": (("t", "a", "b"), X[:8])}).to_zarr(tmp_path / "x.zarr", consolidated=True)
        stale = zarr.open_consolidated(str(tmp_path / "x.zarr"), mode="r")["x"]
        zarr.open_array(str(tmp_path / "x.zarr/x")).append(X[8:12])
        assert_reads(gpuslab.open(tmp_path / "x.zarr"), X[:12])
        with pytest.raises(GpuslabError, match="stale"):
            gpuslab.open(stale)

    def test_strict(self, tmp_path):
        path = support.write_zarr2(tmp_path, X, chunks=(10, 5, 4))
        (path / "2.0.0").unlink()
        assert_same(gpuslab.open(path), zarr.open(str(path))[:])
        with pytest.raises(GpuslabError, match=r"rows 20 to 29 .* absent"):
            np.asarray(gpuslab.open(path, strict=True))

    @pytest.mark.parametrize("first_chunk", [0, 1])
    def test_nested_keys_that_the_metadata_doesnt_mention(self, tmp_path, first_chunk):
        data = np.concatenate([X[:10] * first_chunk, X])
        path = support.write_zarr2(tmp_path, data, chunks=(10, 5, 4), dimension_separator="/", write_empty_chunks=False)
        (path / ".zarray").write_text((path / ".zarray").read_text().replace('"dimension_separator": "/",', ""))
        assert_reads(gpuslab.open(path), data)

    def test_a_zip_store(self, tmp_path):
        with zarr.ZipStore(tmp_path / "x.zip", mode="w") as store:
            zarr.group(store).array("a/x", X, chunks=(7, 5, 4))
        assert_reads(gpuslab.open(tmp_path / "x.zip", "a/x"), X)
        for key in ("v2.zarr", None):
            assert_reads(gpuslab.open(support.write_zipped_zarr(tmp_path, X), key), X)


def test_array_likes_are_read_by_slices():
    huge = dask.array.arange(10**10, chunks=10**6)
    assert gpuslab.open(xarray.DataArray(huge))[[10**10 - 1, 5]].tolist() == [10**10 - 1, 5]
    assert_reads(gpuslab.open(dask.array.from_array(X, (7, 2, 4))), X)
    assert_reads(gpuslab.open(xarray.DataArray(X)), X)
    for wrong in (scipy.sparse.eye(3).tocsc(), huge[huge > 3]):
        with pytest.raises(GpuslabError):
            gpuslab.open(wrong)


def test_a_plug_in(tmp_path):
    (tmp_path / "idx-1.dist-info").mkdir()
    (tmp_path / "idx-1.dist-info/entry_points.txt").write_text("[gpuslab.formats]\nidx = examples.idx_format:open_idx")
    (tmp_path / "images").write_bytes(b"\0\0\x0d\3" + np.array(X.shape, ">u4").tobytes() + X.astype(">f4").tobytes())
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        assert_reads(gpuslab.open(tmp_path / "images"), X)


REFUSED = {
    "is a pickle": lambda path: path.write_bytes(pickle.dumps(X)),
    "a pickle, which": lambda path: path.write_bytes(pickle.dumps([X], 0)),
    r"\.pkl\.gz": lambda path: path.write_bytes(gzip.compress(pickle.dumps(X))),
    "before version 7.3": lambda path: scipy.io.savemat(str(path), {"x": X}, appendmat=False),
    "netCDF-3": lambda path: netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC").close(),
    "CSV": lambda path: path.write_text("a;b\r\n1,5;2\r\n", "utf-16"),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.example/spec/v1\nsize 9\n"),
    "web page": lambda path: path.write_text("\n<!DOCTYPE html><title>Sign in</title>"),
    "stored_dtype=": lambda path: X.tofile(path),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cant_be_streamed_is_named(tmp_path, message):
    REFUSED[message](tmp_path / "data.npy")
    with pytest.raises(GpuslabError, match=message):
        gpuslab.open(tmp_path / "data.npy")


def files_in(folder):
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


@pytest.mark.parametrize("harm", ["truncated", "replaced", "overwritten"])
@pytest.mark.parametrize(
    "format",
    [
        "npy",
        "npy, Fortran order",
        "npz",
        "npz, deflated",
        "hdf5",
        "hdf5, gzip",
        "hdf5, lzf",
        "zarr 2",
        "zarr 3, sharded",
        "zipped zarr",
        "shards",
    ],
)
def test_harm_in_mid_run(tmp_path, format, harm):
    array = gpuslab.open(FORMATS[format](tmp_path, X))
    wait_for_a_later_file_time()
    for path in files_in(tmp_path):
        data = path.read_bytes()
        if harm == "replaced":
            path.unlink()
        path.write_bytes(data[: len(data) // 2] if harm == "truncated" else data[::-1])
    with pytest.raises(GpuslabError, match=f"rows .* of {tmp_path}"):
        np.asarray(array)


def test_a_memmap_that_is_truncated_while_it_is_read(tmp_path):
    program = """
        import os, sys, threading, numpy as np, gpuslab
        for order in "CF":
            np.save(sys.argv[1], np.ones((4000, 2000), "f4", order))
            array = gpuslab.open(np.load(sys.argv[1], mmap_mode="r"))
            assert array.min() == 1
            threading.Thread(target=os.truncate, args=[sys.argv[1], 5000]).start()
            try:
                while array.min() == 1:
                    pass
            except gpuslab.GpuslabError as error:
                print(error)
    """
    assert run_python(program, tmp_path / "x.npy").count("truncated") == 2


@pytest.mark.parametrize(
    "format", ["npy", "npz", "npz, deflated", "zipped zarr", "zarr 2, order F", "zarr 3, sharded", "zarr 3, blosc"]
)
def test_fuzzed_files_give_an_array_or_an_error(tmp_path, format):
    path, random = FORMATS[format](tmp_path, X[:9]), np.random.RandomState(0)
    targets = [Path(path)] if Path(path).is_file() else files_in(tmp_path)
    is_checksummed, n_refused = format in ("npz, deflated",), 0
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 300))):
        target = targets[random.randint(len(targets))]
        whole = target.read_bytes()
        at, damage = random.randint(len(whole)), random.choice([b"9" * 12, b"-1", b"\xff" * 4, b"[]", random.bytes(1)])
        target.write_bytes(whole[:at] + damage + whole[at + random.choice([1, len(damage), len(whole)]) :])
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                values = np.asarray(gpuslab.open(path)[:9])
            assert not is_checksummed or np.array_equal(values, X[:9])
        except GpuslabError:
            n_refused += 1
        target.write_bytes(whole)
        assert_same(gpuslab.open(path), X[:9])
    assert n_refused
