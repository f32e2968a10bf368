import json
import os
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
import zarr

import gpuslab
from gpuslab import GpuslabError
from gpuslab.tools.writing.conversion import convert
from tests import support
from tests.support import PEAK_RSS, assert_same, command_line, run_python, sample

X = sample((1000, 5, 3))
DEFAULTS = {"dtype": None, "chunk_rows": None, "compression": None, "shuffle": None, "force": False}
TARGETS = [
    ("x.npy", None),
    *(("x.h5", compression) for compression in (None, "gzip", "lzf", "lz4", "zstd")),
    *(("x.zarr", compression) for compression in (None, "none", "gzip", "zstd")),
]


def read_back(path, key=None):
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file[key or next(iter(file))][()]
    return np.load(path) if path.suffix == ".npy" else zarr.open(str(path), mode="r", path=key)[...]


def converted(*names, **options):
    return convert(list(map(str, names[:-1])), str(names[-1]), **{**DEFAULTS, **options})


@pytest.mark.parametrize(
    "data", [X, X[:0], X[:, 0, 0] > 50, X * np.complex64(1j)], ids=["rows", "none", "bools", "complex"]
)
@pytest.mark.parametrize(("name", "compression"), TARGETS)
def test_create_and_convert(tmp_path, name, compression, data):
    options = {"compression": compression, "chunk_rows": None if name == "x.npy" else 64}
    with gpuslab.create(tmp_path / name, data.shape[1:], data.dtype, **options) as writer:
        for part in [*data[:2], data[2:500], data[:0], gpuslab.open(data[500:])]:
            writer.append(part)
        assert (len(writer), (tmp_path / name).exists()) == (len(data), False)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert_same(read_back(tmp_path / name), data)
    assert_same(gpuslab.open(tmp_path / name), data)
    converted(support.write_npy(tmp_path, data), tmp_path / name, compression=compression, force=True)
    assert_same(read_back(tmp_path / name), data)


def test_a_wrong_row_is_refused_and_the_others_stay(tmp_path):
    with gpuslab.create(tmp_path / "x.npy", 2, "int8") as writer:
        writer.append([1, 2])
        for wrong, message in (([[0, 0], [0, 300]], "Row 2 "), ([1, 2, 3], "shape"), (["a", "b"], "numbers")):
            with pytest.raises(GpuslabError, match=message):
                writer.append(wrong)
    assert np.load(tmp_path / "x.npy").tolist() == [[1, 2]]


def test_an_exception_or_a_forgotten_close_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), gpuslab.create(tmp_path / "x.h5", (), "int8") as writer:
        writer.append(1 // 0)
    with pytest.warns(gpuslab.GpuslabWarning, match="never closed"):
        gpuslab.create(tmp_path / "x.zarr", (), "int8").append(1)
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten(tmp_path):
    source, store = support.write_npy(tmp_path, X), support.write_zarr2(tmp_path, X)
    os.link(source, tmp_path / "link.npy")
    (tmp_path / "folder.zarr").mkdir()
    attempts = [
        (source, store, False),
        (source, source, True),
        (f"file://{source}", source, True),
        (source, tmp_path / "link.npy", True),
    ]
    for old, new, force in [*attempts, (store, store / "x.npy", True), (source, tmp_path / "folder.zarr", True)]:
        with pytest.raises(FileExistsError):
            converted(old, new, force=force)
    with gpuslab.create(tmp_path / "x.npy", (), "int8"), pytest.raises(FileExistsError, match="is writing"):
        gpuslab.create(tmp_path / "x.npy", (), "int8")


@pytest.mark.parametrize("name", ["x.npy", "x.h5", "x.zarr"])
def test_a_failed_write_keeps_the_old_result(tmp_path, name):
    source = support.write_npy(tmp_path, sample((3000, 1000)))
    converted(source, tmp_path / name, dtype="uint8")
    command = f"ulimit -f 200; exec {sys.executable} -m gpuslab convert data.npy {name} --force"
    done = subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "can't be written" in done.stderr) == (1, 1, True)
    assert read_back(tmp_path / name).dtype == "uint8"
    assert sorted(os.listdir(tmp_path)) == ["data.npy", name]


def test_a_kill_leaves_no_result_and_the_next_run_cleans_up(tmp_path):
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", "f4", (10**7, 1000))
    with subprocess.Popen([sys.executable, "-m", "gpuslab", "convert", "big.npy", "x.zarr"], cwd=tmp_path) as job:
        while not (tmp_path / ".x.zarr.partial/new/9.0").exists():
            assert job.poll() is None
            time.sleep(0.01)
        job.send_signal(signal.SIGKILL)
    assert not (tmp_path / "x.zarr").exists()
    (tmp_path / "big.npy").unlink()
    converted(support.write_npy(tmp_path, X), tmp_path / "x.zarr")
    assert sorted(os.listdir(tmp_path)) == ["data.npy", "x.zarr"]


def test_shuffle_is_true_aligned_and_the_same_at_any_memory(tmp_path):
    ids = np.arange(100_000)
    np.save(tmp_path / "ids.npy", ids)
    np.save(tmp_path / "rows.npy", np.repeat(ids, 8).reshape(-1, 8).astype("float64"))
    converted(tmp_path / "ids.npy", tmp_path / "rows.npy", tmp_path / "a.h5", shuffle=1, dtype="float32")
    order = read_back(tmp_path / "a.h5", "ids")
    assert_same(np.sort(order), ids)
    assert_same(read_back(tmp_path / "a.h5", "rows")[:, 7], order.astype("float32"))
    assert abs(np.corrcoef(order, ids)[0, 1]) < 0.02
    assert np.abs(np.diff(order)).mean() == pytest.approx(len(ids) / 3, rel=0.02)
    assert order[:4].tolist() == [455, 20207, 70295, 26287]
    gpuslab.configure(host_memory="4MiB")
    converted(tmp_path / "ids.npy", tmp_path / "b.npy", shuffle=1)
    assert_same(np.load(tmp_path / "b.npy"), order)


def test_memory_stays_within_host_memory(tmp_path):
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", "f4", (100_000, 1000))
    program = f"""{PEAK_RSS}
import sys, gpuslab.tools.writing.zarr_sink
from gpuslab.tools.writing.conversion import convert
before = peak_rss()
convert(sys.argv[1:2], sys.argv[2], **{{**{DEFAULTS}, "shuffle": 0}})
print(peak_rss() - before)"""
    assert int(run_python(program, tmp_path / "big.npy", tmp_path / "x.zarr", GPUSLAB_HOST_MEMORY="100MB")) < 100e6


def test_shards_are_joined_in_natural_order(tmp_path):
    names = sorted(support.write_shards(tmp_path, X).iterdir())
    assert command_line("convert", *names, tmp_path / "x.zarr").returncode == 0
    assert_same(read_back(tmp_path / "x.zarr"), X)


def test_attributes_carry_over_or_are_named(tmp_path):
    path = support.write_hdf5(tmp_path, X, fillvalue=np.nan)
    with h5py.File(path, "r+") as file:
        file["names"], file.attrs["title"] = [b"a"], "crops"
        file["group/x"].attrs.update(units=np.bytes_("m"), range=[1, 2], link=file.ref)
    report = json.loads(command_line("convert", path, tmp_path / "x.zarr", "--json").stdout)
    store = zarr.open(str(tmp_path / "x.zarr"))
    assert (dict(store.attrs), dict(store["group/x"].attrs)) == ({"title": "crops"}, {"units": "m", "range": [1, 2]})
    assert np.isnan(store["group/x"].fill_value)
    assert [text[:20] for text in report["not_carried"]] == [f"names: {path}"[:20], "the attribute 'link'"]
    assert converted(tmp_path / "x.zarr", tmp_path / "back.h5").not_carried == []
    assert np.isnan(h5py.File(tmp_path / "back.h5")["group/x"].fillvalue)
    assert "link" in converted(path, tmp_path / "copy.h5").not_carried[-1]
    assert len(converted(tmp_path / "x.zarr", tmp_path / "x.npy").not_carried) == 4


def test_what_has_no_place_is_reported_or_refused(tmp_path):
    with h5py.File(path := support.write_hdf5(tmp_path, X), "r+") as file:
        file.create_group("meta").attrs["classes"] = 3
    assert converted(path, tmp_path / "a.zarr").not_carried == ["the attribute 'classes' of the group /meta"]
    np.save(tmp_path / "group.npy", X)
    with pytest.raises(ValueError, match="Two arrays"):
        converted(path, tmp_path / "group.npy", tmp_path / "b.zarr")


def test_info(tmp_path):
    data = X.astype("float64")
    data[3, 1] = np.nan
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("a", data=data, chunks=(100, 2, 3), compression="gzip")
        file.create_dataset("b\x1b[0m", (10,), "i1", chunks=(4,))[0] = 1
        file["c"] = [b"text"]
    a, b, c = json.loads(command_line("info", tmp_path / "x.h5", "--stats", "--json").stdout)["arrays"]
    assert (a["shape"], a["chunks"], a["compression"], b["absent_chunks"]) == ([1000, 5, 3], [100, 2, 3], "gzip", 2)
    assert a["stats"] == pytest.approx(
        {"min": 0, "max": 119, "mean": np.nanmean(data), "std": np.nanstd(data), "nans": 3}
    )
    assert [text.split()[0] for text in a["warnings"]] == ["Chunks", "float64"]
    assert "dtype" in c["error"]
    assert r"b\x1b[0m: 2 chunks are absent" in command_line("info", tmp_path / "x.h5").stdout
    assert "Fortran" in command_line("info", support.write_npy(tmp_path, np.asfortranarray(X))).stdout


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_describe():
    data = sample((300_000, 4), "float64") + 1e9
    data[::3, 1], data[:, 2] = np.nan, np.nan
    described = gpuslab.open(data).describe()
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(getattr(described, name), getattr(np, f"nan{name}")(data, 0), rtol=1e-7)
    assert described.nans.tolist() == [0, 100_000, 300_000, 0]
