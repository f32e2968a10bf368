import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import zarr

import gpuslab
from gpuslab import GpuslabError
from tests import support
from tests.support import PEAK_RSS, assert_same, command_line, run_python, sample
from tests.support.converting import DEFAULTS, converted

X = sample((1000, 5, 3))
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


def test_an_exception_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), gpuslab.create(tmp_path / "x.h5", (), "int8") as writer:
        writer.append(1 // 0)
    assert list(tmp_path.iterdir()) == []


def test_no_worker_is_left_when_h5py_shuts_down(tmp_path):
    program = """
        import atexit, sys, threading, weakref, gpuslab.io.workers
        weakref.finalize(sys, int)  # so the finalizers, which end the writer, run last
        assert "h5py" not in sys.modules
        import h5py
        atexit.register(lambda: print([each.name for each in threading.enumerate()]))  # runs just before h5py's
        writer = gpuslab.create(sys.argv[1], (), "int32")
        writer.append(range(10**6))
    """
    assert support.run_python(program, tmp_path / "x.h5").strip() == "['MainThread']"


@pytest.mark.parametrize("ending", ["npy", "h5", "zarr"])
def test_a_writer_that_is_never_closed_keeps_its_rows_under_another_name(tmp_path, ending):
    with pytest.warns(gpuslab.GpuslabWarning, match=rf"never closed. Its 3 rows are kept in .*x.unfinished.{ending}"):
        gpuslab.create(tmp_path / f"x.{ending}", (), "int8").append([1, 2, 3])
    program = "import sys, gpuslab; w = gpuslab.create(sys.argv[1], (), 'int32'); w.append(range(10**6)); 1 / 0"
    done = subprocess.run([sys.executable, "-c", program, tmp_path / f"x.{ending}"], capture_output=True, text=True)
    assert f"x.unfinished-2.{ending}" in done.stderr
    assert sorted(os.listdir(tmp_path)) == [f"x.unfinished-2.{ending}", f"x.unfinished.{ending}"]
    assert_same(read_back(tmp_path / f"x.unfinished.{ending}"), np.int8([1, 2, 3]))
    assert_same(read_back(tmp_path / f"x.unfinished-2.{ending}"), np.arange(10**6, dtype="int32"))


@pytest.mark.parametrize("name", ["x.npy", "x.h5", "x.zarr"])
def test_a_result_is_synced_before_it_gets_its_name(tmp_path, name, monkeypatch):
    synced, fsync = set(), os.fsync

    def record(descriptor):
        if not (tmp_path / name).exists():
            synced.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    with gpuslab.create(tmp_path / name, (), "int8") as writer:
        writer.append([1, 2, 3])
    assert {path.stat().st_ino for path in tmp_path.rglob("*")} <= synced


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
        while not list(tmp_path.glob(".x.zarr.partial/new*/9.0")):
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
    assert [text[:20] for text in report["not_carried"]] == ["the attribute 'link'"]
    assert converted(tmp_path / "x.zarr", tmp_path / "back.h5").not_carried == []
    assert np.isnan(h5py.File(tmp_path / "back.h5")["group/x"].fillvalue)
    assert "link" in converted(path, tmp_path / "copy.h5").not_carried[-1]
    assert len(converted(tmp_path / "x.zarr", tmp_path / "x.npy").not_carried) == 5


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
    assert (c["shape"], c["dtype"], c["error"]) == ([1], "text", None)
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


NAMES = pytest.mark.parametrize("name", ["x.npy", "x.h5", "x.zarr"])


@pytest.fixture
def busy_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


@NAMES
def test_appends_from_threads_race_with_close(tmp_path, name, busy_threads):
    writer = gpuslab.create(tmp_path / name, 1000, "f4", chunk_rows=None if name == "x.npy" else 50)
    buffers, is_closing, is_closed = threading.local(), threading.Event(), threading.Event()

    def is_accepted(k):
        rows = vars(buffers).setdefault("rows", np.empty((37, 1000), "f4"))
        rows[...] = k
        if k in (150, 151):
            is_closing.set()
            writer.close()
            assert (tmp_path / name).exists()
            is_closed.set()
        comes_late = is_closed.is_set()
        try:
            writer.append(gpuslab.open(rows) if k % 5 == 0 else rows)
        except gpuslab.errors.ArgumentError:
            assert is_closing.is_set()
            return False
        assert not comes_late
        return True

    accepted = np.flatnonzero(list(busy_threads.map(is_accepted, range(200))))
    calls = read_back(tmp_path / name).reshape(-1, 37 * 1000)
    assert (calls == calls[:, :1]).all()
    assert sorted(calls[:, 0]) == accepted.tolist()


@NAMES
@pytest.mark.parametrize("how", ["interrupt", "abort"])
def test_a_failure_on_one_thread_ends_the_others_and_leaves_nothing(tmp_path, name, how, busy_threads):
    writer = gpuslab.create(tmp_path / name, 1000, "f4")
    [appender] = writer._appenders
    copy = appender.append

    def interrupted(rows):
        copy(rows[:10])
        if rows[0, 0] == 50 and how == "interrupt":
            raise KeyboardInterrupt
        copy(rows[10:])

    def append(k):
        if k == 99:  # one is sure to come after the failure
            calls[50].exception()
        with contextlib.suppress(KeyboardInterrupt), writer if k == 50 and how == "abort" else contextlib.nullcontext():
            writer.append(np.full((37, 1000), k, "f4"))
            if k == 50:
                raise KeyboardInterrupt

    appender.append, calls = interrupted, []
    for k in range(100):
        calls.append(busy_threads.submit(append, k))
    errors = [call.exception() for call in calls]
    assert all("has failed" in str(error) for error in filter(None, errors))
    assert errors[99]
    with pytest.raises(GpuslabError, match="has failed"):
        writer.close()
    assert list(tmp_path.iterdir()) == []


def test_transforms_may_append_though_they_occupy_every_worker(tmp_path):
    gpuslab.configure(threads=2)
    with gpuslab.create(tmp_path / "x.h5", (5, 3), "f4", chunk_rows=2) as writer:
        for _ in gpuslab.batches(X, batch_size=50, transform=lambda rows, rng: writer.append(rows) or rows):
            pass
    # Some rows come twice, since the next epoch is read ahead.
    assert_same(np.unique(read_back(tmp_path / "x.h5"), axis=0), np.unique(X, axis=0))


def test_a_forked_child_leaves_its_parents_files_alone(tmp_path):
    program = """
        import os, sys, numpy, gpuslab
        os.chdir(sys.argv[1])
        rows = numpy.arange(600_000).reshape(-1, 10)
        a, b, c = (gpuslab.create(name, 10, "i8") for name in ("x.npy", "x.h5", "x.zarr"))
        reader, go = os.pipe()
        with a, b, c:
            for writer in (a, b, c):
                writer.append(rows[:30_000])
            for ends_late in (False, True):
                if not (child := os.fork()):
                    ends_late and os.read(reader, 1)
                    try:
                        b.append(rows[0])
                    except gpuslab.GpuslabError as error:
                        print("a fork" in str(error))
                    a.close()
                    sys.exit()
                ends_late or os.waitpid(child, 0)
            for writer in (a, b, c):
                writer.append(rows[30_000:])
        os.write(go, b"x")
        os.waitpid(child, 0)
    """
    assert run_python(program, tmp_path).split() == ["True", "True"]
    for name in ("x.npy", "x.h5", "x.zarr"):
        assert_same(read_back(tmp_path / name), np.arange(600_000).reshape(-1, 10))


def _vlen(file):
    file.create_dataset("other", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2]


def _sparse(file):
    file["other/data"] = [1.0]
    file["other"].attrs["encoding-type"] = "csr_matrix"


NUMBERS_IN_HDF5 = {
    "external": lambda file: file.create_dataset("other", (9,), "f4", external=[("gone.bin", 0, 36)]),
    "soft link": lambda file: file.update(other=h5py.SoftLink("/gone")),
    "external link": lambda file: file.update(other=h5py.ExternalLink("gone.h5", "/x")),
    "compound": lambda file: file.update(other=np.zeros(3, [("name", "S4"), ("age", "i4")])),
    "filter": lambda file: file.create_dataset("other", (9,), "f4", compression=40000, allow_unknown_filter=True),
    "vlen": _vlen,
    "sparse": _sparse,
}


@pytest.mark.parametrize("destination", ["out.h5", "out.zarr"])
@pytest.mark.parametrize("source", ["x.npz", "x.h5", "x.zarr"])
def test_convert_keeps_single_numbers(tmp_path, source, destination):
    arrays = {"x": X, "n": np.array(7, ">i2"), "rate": np.array(0.1)}
    np.savez_compressed(tmp_path / "x.npz", **arrays)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for group in (file, zarr.open_group(str(tmp_path / "x.zarr"), mode="w")):
            for key, values in arrays.items():
                create = getattr(group, "create_array", None) or group.create_dataset
                create(key, shape=values.shape, dtype=values.dtype)[...] = values
            group["rate"].attrs["units"] = "Hz"
    assert converted(tmp_path / source, tmp_path / destination).not_carried == []
    copy = (h5py.File if destination == "out.h5" else zarr.open_group)(str(tmp_path / destination), mode="r")
    assert (copy["n"][()], copy["rate"][()], copy["rate"].shape) == (7, 0.1, ())
    assert dict(copy["rate"].attrs) == ({} if source == "x.npz" else {"units": "Hz"})


def assert_refused(folder, *sources, words="other", **options):
    before = sorted(folder.iterdir())
    with pytest.raises(GpuslabError, match=words) as raised:
        converted(*sources, folder / "out.h5", **options)
    assert sorted(folder.iterdir()) == before
    return str(raised.value)


@pytest.mark.parametrize("kind", NUMBERS_IN_HDF5)
def test_convert_fails_on_numbers_that_it_cant_read(tmp_path, kind):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.update(x1=X, x2=-X)
        NUMBERS_IN_HDF5[kind](file)
    advised = shlex.split(assert_refused(tmp_path, tmp_path / "x.h5").partition("as a source:")[2])
    converted(*advised, tmp_path / "out.h5")
    assert_same(read_back(tmp_path / "out.h5", "x2"), -X)


@pytest.mark.parametrize(
    "other",
    [np.zeros(3, "V2"), np.zeros(3, "M8[s]"), np.array(["a", 1], object), np.array([["a"], [1, 2]], object)],
    ids=repr,
)
def test_convert_fails_on_numbers_in_npz(tmp_path, other):
    np.savez(tmp_path / "x.npz", x=X, other=other)
    assert_refused(tmp_path, tmp_path / "x.npz")


def test_convert_fails_on_a_key_that_only_some_shards_have(tmp_path):
    (tmp_path / "parts").mkdir()
    np.savez(tmp_path / "parts/1.npz", x=X, y=X, names=["a"])
    np.savez(tmp_path / "parts/2.npz", x=X, y=X, other=X)
    for source in ("parts", "parts/*.npz"):
        assert "names:" not in assert_refused(tmp_path, tmp_path / source)


def test_convert_leaves_out_text_that_is_no_plain_vector(tmp_path):
    np.savez(tmp_path / "x.npz", x=X, a=["a"], b="title", c=np.array(["a", "b", "a", None], object))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.update(x=X, a=["a"], b="title", c=np.zeros(2, [("first", "S3"), ("last", "S3")]))
    group = zarr.open_group(str(tmp_path / "x.zarr"), mode="w")
    group["x"], group["a"], group["b"] = X, np.array(["a"]), np.array([b"b"])
    (group.create_array if zarr.__version__ >= "3" else group.create_dataset)("c", shape=(2,), dtype=str)
    for name, left_out in {"x.npz": ["b", "c"], "x.h5": ["b", "c"], "x.zarr": []}.items():
        report = converted(tmp_path / name, tmp_path / "out.h5", force=True)
        assert ([text[0] for text in report.not_carried], len(report.arrays)) == (left_out, 4 - len(left_out))
        assert list(gpuslab.open(tmp_path / "out.h5", "a")) == ["a"]


def test_convert_leaves_no_saved_array_behind(tmp_path):
    with open(tmp_path / "x.npy", "wb") as file:
        np.save(file, X[:300])
        np.save(file, X[300:])
    assert_refused(tmp_path, tmp_path / "x.npy", words="x.npy:/all")
    converted(f"{tmp_path}/x.npy:/all", tmp_path / "all.npy")
    assert_same(np.load(tmp_path / "all.npy"), X)


@pytest.mark.parametrize("shuffle", [None, 0])
def test_convert_checks_a_stored_member(tmp_path, shuffle):
    with open(path := support.write_npz(tmp_path, X), "r+b") as file:
        file.seek(9000)
        file.write(b"oops")
    assert_refused(tmp_path, path, words="checksum", shuffle=shuffle)


@pytest.mark.parametrize("name", ["x.h5", "x.zarr", "x.h5:/train"])
def test_several_arrays_are_written_together(tmp_path, name):
    x, y, path = sample((50, 3)), np.arange(50), f"{tmp_path}/{name}"
    with gpuslab.create(path, {"x": 3, "rows": ()}, {"rows": "int8", "x": "float32"}, chunk_rows=4) as writer:
        writer.append(x[:10], y[:10])
        writer.append(rows=y[10], x=x[10])
        writer.append({"rows": y[11:20], "x": x[11:20]})
        for wrong in ([x[:2], y[:3]], [x[:2]], [x[:2], [1, 300]], [{"x": x, "other": y}], [gpuslab.open(x), y[:3]]):
            with pytest.raises(GpuslabError):
                writer.append(*wrong)
        writer.append(gpuslab.open(x)[20:], y[20:])
        assert len(writer) == 50
    for key, expected in {"x": x, "rows": y.astype("int8")}.items():
        assert_same(gpuslab.open(f"{path}{'' if ':' in name else ':'}/{key}"), expected)


@pytest.mark.parametrize(
    ("name", "shapes", "dtype"),
    [
        ("x.npy", {"x": 3, "y": 3}, "f4"),
        ("x.zarr", {"/": 3}, "f4"),
        ("x.h5", {"x": 3}, {"y": "f4"}),
        ("x.h5", {}, "f4"),
        ("x.h5", {"x": 3, "x/y": 3}, "f4"),
    ],
)
def test_several_arrays_that_cannot_be(tmp_path, name, shapes, dtype):
    with pytest.raises(GpuslabError):
        gpuslab.create(tmp_path / name, shapes, dtype)
    assert not list(tmp_path.iterdir())
