"""Local files that change after they were opened, and harmless things that only look so."""

import contextlib
import os
import shutil
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import gpuslab
from gpuslab import GpuslabError
from gpuslab.sources.storage import folder_watch, versions
from tests.support import FORMATS, assert_same, sample, wait_for_a_later_file_time, write_npy, write_zarr2

X, OTHER = sample((60, 5, 4)), sample((60, 5, 4), seed=1)
NAMES = ["npy", "npy, Fortran order", "npz", "npz, deflated", "hdf5", "hdf5, gzip", "hdf5, lzf", "zipped zarr"]
NAMES += ["zarr 2", "zarr 2, order F", "zarr 3, sharded", "shards"]
STORED = [name for name in NAMES if name in FORMATS]


def data_files(path):
    found = [Path(path)] if os.path.isfile(path) else sorted(Path(path).rglob("*"))
    return [each for each in found if each.is_file() and each.name not in (".zarray", ".zattrs", "zarr.json")]


def keeping_times(path, change):
    before = path.stat()
    change()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip(path, at=-1):
    """In place, with the size and the time as they were."""
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    keeping_times(path, lambda: path.write_bytes(data))


def replace(path):
    """As rsync -a does, which puts the folder's time back too."""
    new = path.with_name("new")
    keeping_times(path.parent, lambda: (shutil.copy2(path, new), flip(new), new.replace(path)))


def raw_zarr(folder, array=X, **options):
    return write_zarr2(folder, array, chunks=(10, 5, 4), compressor=None, **options)


@pytest.mark.parametrize("harm", [flip, replace])
@pytest.mark.parametrize("format", STORED)
def test_a_change_that_keeps_size_and_time(tmp_path, format, harm):
    array = gpuslab.open(path := FORMATS[format](tmp_path, X))
    wait_for_a_later_file_time()
    harm(data_files(path)[0])
    with pytest.raises(GpuslabError, match="changed after it was opened"):
        np.asarray(array)


@pytest.mark.parametrize("format", STORED)
def test_harmless_things(tmp_path, format):
    (folder := tmp_path / "a").mkdir()
    array = gpuslab.open(path := Path(FORMATS[format](folder, X)))
    wait_for_a_later_file_time()
    for number, file in enumerate(data_files(path)):
        file.chmod(0o600), file.chmod(0o644), os.chown(file, os.getuid(), os.getgid())
        os.link(file, tmp_path / f"backup{number}")
        keeping_times(file, file.read_bytes)
    if format.startswith("zarr"):
        (path / ".zattrs").write_text("{}"), (path / "README").touch()
    else:
        path.rename(folder / "renamed")
    folder.rename(tmp_path / "b")
    assert_same(array, X)


class TestALargeFile:
    """Only a sample of it has a checksum."""

    @pytest.fixture
    def path(self, tmp_path):
        np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "u1", (2**14, 2**10))
        return tmp_path / "x.npy"

    def test_rewritten(self, path):
        array = gpuslab.open(path)
        wait_for_a_later_file_time(), flip(path), path.chmod(0o600)
        with pytest.raises(GpuslabError, match="written to"):
            array[0]

    def test_a_change_outside_the_sample_is_refused(self, path):
        array = gpuslab.open(path)
        wait_for_a_later_file_time(), flip(path, 10_000)
        with pytest.raises(GpuslabError, match="old time put back"):
            array[0]

    def test_a_change_of_status_is_silent(self, path):
        array, other = gpuslab.open(path), path.with_name("other")
        for act in (lambda: path.chmod(0o600), lambda: os.link(path, other), other.unlink, lambda: path.rename(other)):
            wait_for_a_later_file_time(), act()
            assert not array[0].any()


@pytest.fixture(params=["listed", "too large to list"])
def is_listed(request, monkeypatch):
    if request.param != "listed":
        monkeypatch.setattr(folder_watch, "_MOST_LISTED", 0)
    return request.param == "listed"


def older(new, old):
    os.utime(new, (1e9, 1e9))
    new.replace(old)


CHUNK_HARMS = {
    "replaced by an older": lambda store, other: older(other / "3/0/0", store / "3/0/0"),
    "deleted": lambda store, other: keeping_times(store / "3/0", (store / "3/0/0").unlink),
    "appeared": lambda store, other: keeping_times(store / "5/0", lambda: older(other / "5/0/0", store / "5/0/0")),
    "its folder swapped": lambda store, other: ((store / "3").rename(other / "x"), (other / "3").rename(store / "3")),
    "its folder deleted": lambda store, other: shutil.rmtree(store / "3"),
}


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("harm", CHUNK_HARMS)
def test_chunks(tmp_path, is_listed, harm, was_read):
    other = raw_zarr(tmp_path / "other", OTHER, dimension_separator="/")
    wait_for_a_later_file_time()
    (store := raw_zarr(tmp_path, dimension_separator="/")).joinpath("5/0/0").unlink()
    array = gpuslab.open(store)
    if was_read:
        array.sum()  # a scan, which keeps no chunks
    wait_for_a_later_file_time()
    CHUNK_HARMS[harm](store, other)
    with pytest.raises(GpuslabError, match="(?<!have) changed after" if is_listed or was_read else "changed after"):
        array.sum()  # a warning is an error here


def test_chmod_ends_a_run_only_where_it_may_hide_a_change(tmp_path, is_listed):
    (store := raw_zarr(tmp_path)).joinpath("5.0.0").unlink()
    array = gpuslab.open(store)
    array[:20].sum(), wait_for_a_later_file_time()
    for path in (store, *store.iterdir()):
        path.chmod(path.stat().st_mode)
    with contextlib.nullcontext() if is_listed else pytest.raises(GpuslabError, match="status set"):
        assert array.sum() == X[:50].sum()


@pytest.mark.parametrize("lead", [-3600, 3600])
def test_a_file_servers_clock(tmp_path, is_listed, monkeypatch, lead):
    store, real = raw_zarr(tmp_path), time.time_ns
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: real() - lead * 10**9)
        array = gpuslab.open(store)
    assert array.sum() == X.sum()
    wait_for_a_later_file_time(), flip(store / "3.0.0")
    with pytest.raises(GpuslabError, match="written to"):
        array.sum()


@pytest.mark.parametrize("format", ["npy", "hdf5, gzip", "zarr 2"])
@pytest.mark.parametrize("swapped", ["link", "folder"])
def test_a_swapped_folder_gives_the_old_values_or_an_error(tmp_path, format, swapped):
    for name, values in ("old", X), ("new", OTHER):
        (tmp_path / name).mkdir()
        path = FORMATS[format](tmp_path / name, values)
        (tmp_path / f"{name}.link").symlink_to(name)
    old, new = (tmp_path / (name + ".link" * (swapped == "link")) for name in ("old", "new"))
    array = gpuslab.open(old / path.name)
    old.rename(tmp_path / "gone"), new.rename(old)
    try:
        assert_same(array, X)
    except GpuslabError as error:
        assert "replaced" in str(error)


@pytest.mark.parametrize("harm", [flip, replace, Path.unlink])
@pytest.mark.parametrize("write", [write_npy, raw_zarr])
def test_a_shard_that_is_opened_again(tmp_path, write, harm):
    paths = [write(tmp_path, X[:10]).rename(tmp_path / f"{number}.part") for number in range(70)]
    array = gpuslab.open(paths)
    wait_for_a_later_file_time()
    data_files(paths[1])[0].chmod(0o600)
    harm(data_files(paths[2])[0])
    assert_same(array[:20], np.concatenate([X[:10]] * 2))
    with pytest.raises(GpuslabError, match=r"2\.part.*(changed after|does not exist)"):
        array[20]


def test_a_virtual_datasets_source(tmp_path):
    with h5py.File(tmp_path / "part.h5", "w") as part, h5py.File(tmp_path / "all.h5", "w") as file:
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:] = h5py.VirtualSource(part.create_dataset("x", data=X))
        file.create_virtual_dataset("x", layout)
    array = gpuslab.open(tmp_path / "all.h5")
    wait_for_a_later_file_time(), (tmp_path / "part.h5").chmod(0o600)
    assert_same(array[:5], X[:5])
    flip(tmp_path / "part.h5")
    with pytest.raises(GpuslabError, match=r"part\.h5 changed"):
        array[59]


def test_memory_and_descriptors_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "MOST_CHUNKS", 3)
    monkeypatch.setattr(folder_watch, "_MOST_LISTED", 2)
    store, before = raw_zarr(tmp_path), len(os.listdir("/proc/self/fd"))
    arrays = [gpuslab.open(store) for _ in range(100)]
    assert len(os.listdir("/proc/self/fd")) <= before + 32
    assert arrays[-1].sum() == X.sum()
    seen = versions.Versions()
    for number in range(10):
        seen.remember("store", str(number), number)
    assert (len(seen), seen.recall("store", "1")) == (3, 1)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("read", [np.asarray, lambda a: a[[3, 9], [1, 2]], lambda a: gpuslab.windows(a, 4)[[0, 7]]])
def test_a_read_only_memmap_whose_file_is_written_again(tmp_path, order, read):
    np.save(tmp_path / "x.npy", np.asarray(X, order=order))
    array = gpuslab.open(np.load(tmp_path / "x.npy", mmap_mode="r"))
    read(array)
    wait_for_a_later_file_time()
    np.save(tmp_path / "x.npy", np.asarray(OTHER, order=order))
    with pytest.raises(GpuslabError, match="written to"):
        read(array)


@pytest.mark.parametrize(
    "change", [lambda a, b: os.replace(b, a), lambda a, b: a.unlink(), lambda a, b: a.chmod(0o400)]
)
def test_a_memmap_keeps_the_file_that_it_has_mapped(tmp_path, change):
    np.save(tmp_path / "x.npy", X), wait_for_a_later_file_time(), np.save(tmp_path / "other.npy", OTHER)
    array = gpuslab.open(np.load(tmp_path / "x.npy", mmap_mode="r"))
    change(tmp_path / "x.npy", tmp_path / "other.npy")
    assert_same(np.asarray(array), X)
