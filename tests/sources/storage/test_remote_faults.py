"""Objects that change, servers that are down for a while, and servers that answer 403 for an absent key."""

import contextlib
import copy
import email.utils
import itertools
import os
import pickle
import shutil
import signal
import socket
import subprocess
import threading
import time
import types

import fsspec
import h5py
import numpy as np
import pytest
import zarr

import gpuslab
from gpuslab import GpuslabError
from gpuslab.io import workers
from gpuslab.sources.storage.remote import retries
from tests import servers, support
from tests.support import FORMATS, LITTLE, assert_same, codec, sample, slow

pytestmark = pytest.mark.servers

X, OTHER = sample((60, 5, 4)) + 1, sample((60, 5, 4), seed=1) + 1
SHARDED = [codec("sharding_indexed", chunk_shape=[10, 5, 4], codecs=[LITTLE])]
# Each has the same size whatever the values.
WRITERS = {
    "npy": support.write_npy,
    "zarr 2": lambda folder, a: support.write_zarr2(folder, a, chunks=(10, 5, 4), compressor=None),
    "zarr 3": lambda folder, a: support.write_zarr3(folder, a, [10, 5, 4], [LITTLE]),
    "sharded": lambda folder, a: support.write_zarr3(folder, a, [60, 5, 4], SHARDED),
}


@pytest.fixture
def bucket(tmp_path):
    (tmp_path / "bucket").mkdir()
    return tmp_path / "bucket"


@pytest.fixture
def web(tmp_path):
    with servers.WebServer(tmp_path) as server:
        yield server


@pytest.fixture(params=["http", slow("s3")])
def remote(request, web):
    """Opens a path in the bucket through either client."""
    if request.param == "http":
        root, usual = web.url, {}
    else:  # it can't list, as S3 says without that right
        root, usual, web.absent = "s3:/", servers.s3_options(web.server_port), 403

    def opened(path, hides=True, **options):
        storage_options = {**usual, "hides_absent_keys": hides}
        return gpuslab.open(f"{root}/bucket/{path.name}", storage_options=storage_options, **options)

    return opened


def values_of(path):
    found = [path] if path.is_file() else sorted(path.rglob("*"))
    return [each for each in found if each.is_file() and each.name not in (".zarray", "zarr.json")]


def overwrite(path, write, seconds=-1000):
    """With other values, and leaves the metadata alone."""
    (folder := path.parent / "other").mkdir()
    for old, new in zip(values_of(path), values_of(write(folder, OTHER))):
        new.replace(old)
        os.utime(old, (time.time() + seconds,) * 2)


class TestChanges:
    @pytest.mark.parametrize("tells", ["tag", "weak tag", "time"])
    @pytest.mark.parametrize("format", ["npy", "zarr 2", "sharded"])
    def test_a_rewritten_object(self, bucket, web, remote, format, tells):
        web.tells = tells
        array = remote(path := WRITERS[format](bucket, X))
        assert array.sum() == X.sum()  # a scan, which keeps no chunks
        overwrite(path, WRITERS[format])
        with pytest.raises(GpuslabError, match="replaced"):
            array[30]

    @pytest.mark.parametrize("format", ["npy", "zarr 2", "sharded"])
    def test_the_same_bytes_again_are_no_change(self, bucket, web, remote, format):
        web.tells = "tag time"
        array = remote(path := WRITERS[format](bucket, X))
        array.sum()
        for file in values_of(path):
            os.utime(file, (1e9, 1e9))
        assert_same(array, X)

    @pytest.mark.parametrize("lead", [-3600, 3600])
    def test_a_chunk_that_was_never_read_is_judged_by_the_servers_clock(self, bucket, web, remote, lead):
        web.tells, web.lead = "time", lead
        array = remote(path := WRITERS["zarr 2"](bucket, X))
        os.utime(path / "1.0.0", (4e9, 4e9))
        assert_same(array[:20], X[:20])
        overwrite(path, WRITERS["zarr 2"], seconds=1.01)
        with pytest.raises(GpuslabError, match="written"):
            array[30]

    @pytest.mark.parametrize("how", ["deleted", "created"])
    def test_a_chunk_that_comes_or_goes(self, bucket, web, how):
        path = WRITERS["zarr 2"](bucket, X)
        (path / "1.0.0").unlink()
        array = gpuslab.open(f"{web.url}/bucket/{path.name}")
        array.sum()
        (path / "2.0.0").unlink() if how == "deleted" else shutil.copy(path / "2.0.0", path / "1.0.0")
        with pytest.raises(GpuslabError, match=how):
            array.sum()

    @pytest.mark.parametrize("remote", ["http", "s3"], indirect=True)
    def test_a_version_costs_no_request(self, bucket, web, remote):
        array = remote(WRITERS["zarr 2"](bucket, X))
        web.requests.clear()
        array.sum()
        assert sorted(each for each in web.requests if ".zarray" not in each[1]) == [
            ("GET", f"/bucket/v2.zarr/{number}.0.0") for number in range(6)
        ]

    @pytest.mark.parametrize("remote", ["s3"], indirect=True)
    def test_only_a_chunk_that_may_be_another_arrays_costs_a_look_at_the_metadata(self, bucket, web, remote):
        web.tells = "tag time"
        for file in (path := WRITERS["zarr 2"](bucket, X)).iterdir():
            os.utime(file, (1e9, 1e9))
        array = remote(path)
        web.requests.clear()
        assert_same(array[25], X[25])
        assert web.requests == [("GET", "/bucket/v2.zarr/2.0.0")]
        for file in WRITERS["zarr 2"](bucket, OTHER).iterdir():
            os.utime(file, (time.time() - 1,) * 2)  # too close to the opening to tell by
        with pytest.raises(GpuslabError, match="replaced"):
            array[35]

    def test_a_shard_that_is_opened_again(self, bucket, web):
        web.tells = "tag"
        for number in range(70):
            np.save(bucket / f"{number}.npy", X[:1])
        array = gpuslab.open([f"{web.url}/bucket/{number}.npy" for number in range(70)])
        np.save(bucket / "2.npy", OTHER[:1])
        assert_same(array[1], X[0])
        with pytest.raises(GpuslabError, match="replaced"):
            array[2]

    @pytest.mark.parametrize(
        "field", ["mtime", "created", "LastModified", "updated", slow("last_modified"), slow("modify")]
    )
    @pytest.mark.parametrize("format", ["npy", "zarr 2", "sharded"])
    def test_a_file_system_with_times_and_cached_listings(self, bucket, format, field):
        class Timed(fsspec.AbstractFileSystem):
            protocol, root_marker = "timed", "/"

            def ls(self, path, detail=True, **options):
                if path not in self.dircache:
                    self.dircache[path] = list(map(self._describe, os.scandir(path)))
                return self.dircache[path]

            def _describe(self, entry):
                kind, status = "directory" if entry.is_dir() else "file", entry.stat()
                info = {"name": entry.path, "type": kind, "size": status.st_size, "time": time.time()}
                return {"created": status.st_ctime, **info, field: status.st_mtime}

            def invalidate_cache(self, path=None):
                self.dircache.clear()

            def cat_file(self, path, start=None, end=None):
                with open(path, "rb") as file:
                    return file.read()[start:end]

        gpuslab.configure(threads=1)
        fsspec.register_implementation("timed", Timed, clobber=True)
        array = gpuslab.open(f"timed://{(path := WRITERS[format](bucket, X))}")
        for file in values_of(path):
            file.chmod(0o600)
        assert array.sum() == X.sum()
        overwrite(path, WRITERS[format])
        with pytest.raises(GpuslabError, match="replaced"):
            array[30]


def s3_error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode()


@pytest.fixture
def clock(monkeypatch):
    """The real schedule, on a clock that only pauses move."""
    clock = types.SimpleNamespace(now=0.0, pauses=[], time=time.time, monotonic=lambda: clock.now)

    def sleep(seconds):
        clock.pauses.append(seconds)
        clock.now += seconds + 1e-6

    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr(retries.cancellation, "sleep", sleep)
    return clock


@contextlib.contextmanager
def child_in_an_outage(program, path, web):
    """A process that waits for the server. The program prints a line when it is ready, and then reads one."""
    command = support.python_command(program, f"{web.url}/bucket/{path.name}")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as child:
        try:
            child.stdout.readline()
            web.fault = lambda path: (503, {"Retry-After": 100}, b"")
            print(file=child.stdin, flush=True)
            assert "waiting for" in child.stderr.readline()
            yield child
        finally:
            child.kill()


class TestOutages:
    @pytest.mark.parametrize("fault", [503, slow(429), slow(502), slow("reset"), slow("drop")])
    def test_a_minute_is_outlasted(self, bucket, web, remote, clock, capsys, fault):
        path = WRITERS["npy"](bucket, X)
        web.fault = lambda path: fault if clock.now % 1000 < 65 else None
        array = remote(path)
        clock.now = 1000
        assert_same(array[:5], X[:5])
        assert capsys.readouterr().err.count("gpuslab: waiting for") == 2

    @pytest.mark.parametrize("fault", ["reset", s3_error(503, "SlowDown"), s3_error(400, "RequestTimeout")])
    def test_what_s3_does(self, bucket, web, clock, fault):
        WRITERS["npy"](bucket, X)
        array = gpuslab.open("s3://bucket/data.npy", storage_options=servers.s3_options(web.server_port))
        web.fault = lambda path: fault if len(clock.pauses) < 2 else None
        assert_same(array[:5], X[:5])

    def test_patience_ends(self, bucket, web, clock):
        array = gpuslab.open(f"{web.url}/bucket/{WRITERS['zarr 2'](bucket, X).name}")
        web.fault = lambda path: 503
        with pytest.raises(GpuslabError, match=r"all attempts failed.*503"):
            array[0]
        assert 120 <= clock.now < 125

    @pytest.mark.parametrize(("asked", "pause"), [(7, 7), ("date", 30), (10**9, 120), ("soon", 0), (-5, 0)])
    def test_retry_after(self, bucket, web, remote, clock, asked, pause):
        path, web.lead = WRITERS["npy"](bucket, X), -3600
        text = email.utils.formatdate(time.time() - 3570, usegmt=True) if asked == "date" else asked
        web.fault = lambda path: None if web.requests else (429, {"Retry-After": text}, b"")
        assert_same(remote(path)[:5], X[:5])
        assert len(clock.pauses) == 1
        assert clock.now == pytest.approx(pause, abs=5 if asked == "date" else 0.2)

    def test_a_server_that_restarts(self, tmp_path, bucket, clock):
        with servers.WebServer(tmp_path) as web:
            url = f"{web.url}/bucket/{WRITERS['npy'](bucket, X).name}"
            array = gpuslab.open(url)
            web.fault = lambda path: "reset"
        with pytest.raises(GpuslabError, match="all attempts failed"):
            array[0]
        assert clock.now >= 120
        with servers.WebServer(tmp_path, web.server_port):
            assert_same(array, X)

    def test_mistakes_fail_quickly(self, bucket, web, clock):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            port = closed.getsockname()[1]
            for url, options in (f"http://127.0.0.1:{port}/x", None), ("s3://bucket/x", servers.s3_options(port)):
                with pytest.raises(GpuslabError, match="all attempts failed"):
                    gpuslab.open(url, storage_options=options)
        assert clock.now < 3
        clock.now = 0
        for fault in 400, 401, 403, 404, 501, s3_error(400, "ExpiredToken"):
            web.fault = lambda path, fault=fault: fault
            for url, options in (f"{web.url}/x", None), ("s3://bucket/x", servers.s3_options(web.server_port)):
                with pytest.raises(GpuslabError):
                    gpuslab.open(url, storage_options=options)
        assert clock.now == 0

    def test_many_threads_give_one_notice_and_end_on_cancel(self, bucket, web, monkeypatch, capsys):
        servers.hurry_retries(monkeypatch, patience=3600)
        array = gpuslab.open(f"{web.url}/bucket/{WRITERS['zarr 2'](bucket, X).name}")
        web.fault = lambda path: (503, {"Retry-After": 600}, b"")
        pausing, sleep = threading.Semaphore(0), retries.cancellation.sleep
        monkeypatch.setattr(retries.cancellation, "sleep", lambda seconds: pausing.release() or sleep(seconds))
        tasks = [workers.Task([lambda row=row: array[row].copy()], remote=True) for row in range(0, 60, 10)]
        assert all(pausing.acquire(timeout=60) for _ in tasks)
        for task in tasks:
            task.cancel()
        support.wait_for_workers()
        assert capsys.readouterr().err.count("waiting for") == 1

    def test_closing_a_loader_ends_its_wait(self, bucket, web, monkeypatch):
        servers.hurry_retries(monkeypatch, patience=3600)
        path = support.write_zarr2(bucket, np.ones((8, 2**20)), chunks=(1, 2**20))
        web.fault = lambda path: (503, {"Retry-After": 600}, b"") if path.endswith("/4.0") else None
        is_pausing, sleep = threading.Event(), retries.cancellation.sleep
        monkeypatch.setattr(retries.cancellation, "sleep", lambda seconds: is_pausing.set() or sleep(seconds))
        with gpuslab.batches(f"{web.url}/bucket/{path.name}", batch_size=1, shuffle=False) as loader:
            batches = iter(loader)
            for _ in range(4):  # the next is read ahead
                next(batches)
            assert is_pausing.wait(60)
        assert support.threads_left() == []

    @pytest.mark.parametrize("format", ["zarr 2", slow("npy"), slow("hdf5, gzip"), slow("hdf5, lzf")])
    @pytest.mark.parametrize("rows", ["0", slow(":")])
    def test_ctrl_c(self, bucket, web, format, rows):
        path = FORMATS[format](bucket, np.random.RandomState(0).rand(70, 10**4))
        program = f"import sys, gpuslab; x = gpuslab.open(sys.argv[1]); print(flush=True); input(); x[{rows}].sum()"
        with child_in_an_outage(program, path, web) as child:
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == -signal.SIGINT

    @pytest.mark.parametrize("format", ["hdf5, lzf", slow("zarr 2")])
    def test_exit(self, bucket, web, format):
        """A reader that waits for lzf holds h5py's lock."""
        path = FORMATS[format](bucket, np.zeros((64, 2**17)) + np.arange(64)[:, None])
        program = """
            import sys, gpuslab
            from gpuslab.io.workers import Task
            array, loader = gpuslab.open(sys.argv[1]), gpuslab.batches(sys.argv[1], batch_size=1, shuffle=False)
            next(batches := iter(loader))
            print(flush=True), input()
            task = Task([lambda: array[63].copy()], remote=True)  # in case the loader has read all that it wants
            sys.stdin.read()
        """
        with child_in_an_outage(program, path, web) as child:
            child.stdin.close()
            assert child.wait(60) == 0


class TestForbiddenWhereAbsent:
    @pytest.fixture(autouse=True)
    def hiding(self, web):
        web.absent = 403

    @pytest.mark.parametrize("format", ["zarr 2", "zarr 3", "sharded"])
    def test_arrays(self, bucket, remote, format):
        path = WRITERS[format](bucket, X)
        assert_same(remote(path, hides=False), X)
        values_of(path)[-1].unlink()
        with pytest.raises(GpuslabError, match="hides_absent_keys"):
            remote(path, hides=False)[59]
        assert not remote(path)[59].any()
        with pytest.raises(GpuslabError, match="strict"):
            remote(path, strict=True)[59]

    @pytest.mark.parametrize("remote", ["http", "s3"], indirect=True)
    def test_groups(self, bucket, remote):
        group = zarr.open_group(str(path := bucket / "g.zarr"), mode="w")
        group["a/x"] = X
        assert_same(remote(path, key="a/x"), X)
        zarr.consolidate_metadata(group.store)
        assert_same(remote(path), X)
        with pytest.raises(KeyError, match="a/x"):
            remote(path, key="y")
        with pytest.raises(GpuslabError, match=r"denied \(403\)"):
            remote(bucket / "nothing.zarr")

    @pytest.mark.parametrize("format", ["zarr 2", "sharded"])
    def test_credentials_that_expire(self, bucket, web, remote, format):
        array, count = remote(WRITERS[format](bucket, X)), itertools.count()
        web.fault = lambda path: 403
        with pytest.raises(GpuslabError, match="denied"):
            array[0]
        web.fault = lambda path: None if next(count) else 403  # and are renewed
        assert_same(array[0], X[0])

    def test_a_chunk_that_was_there_is_not_absent(self, bucket, web, remote):
        array = remote(WRITERS["zarr 2"](bucket, X))
        array.sum()
        web.fault = lambda path: None if ".z" in path[-8:] else 403
        with pytest.raises(GpuslabError, match="denied"):
            array[0]

    def test_a_server_that_forbids_only_some_names(self, bucket, web):
        web.absent, web.fault = 404, lambda path: 403 if "/." in path or "/c/1/" in path else None
        array = gpuslab.open(f"{web.url}/bucket/{WRITERS['zarr 3'](bucket, X).name}")
        assert_same(array[:10], X[:10])
        with pytest.raises(GpuslabError, match="denied"):
            array[10]


@pytest.mark.parametrize("remote", ["http", "s3"], indirect=True)
@pytest.mark.parametrize(
    ("status", "name"), [(404, "NoSuchBucket"), (404, "NoSuchVersion"), (403, "InvalidObjectState"), (404, "NoSuchKey")]
)
def test_only_no_such_key_is_an_absent_chunk(bucket, web, remote, status, name):
    body = f"<?xml version='1.0'?><Error><Code>{name}</Code><Message>No</Message></Error>".encode()
    web.absent, web.fault = 403, lambda path: (status, {}, body) if path.endswith("2.0.0") else None
    array = remote(WRITERS["zarr 2"](bucket, X))
    assert_same(array[10], X[10])
    if name == "NoSuchKey":
        assert not array[20].any()
    else:
        with pytest.raises(GpuslabError, match=name):
            array[20]


def test_a_missing_bucket_on_google_is_no_absent_chunk(tmp_path, web):
    def lose_a_chunk_and_then_the_bucket(path):
        is_gone = any(each.endswith("2.0.0") for each in [path, *(name for _, name in web.requests)])
        return (404, {}, b"Not found") if is_gone or path.endswith("1.0.0") else None

    web.fault = lose_a_chunk_and_then_the_bucket
    program = """
        import sys, gpuslab
        options = {"token": "anon", "project": "tests", "endpoint_url": sys.argv[1]}
        array = gpuslab.open(f"gs://bucket/{sys.argv[2]}", storage_options=options)
        try:
            print(array[10].any()), print(array[20])
        except gpuslab.GpuslabError as error:
            print(error)
    """
    name = WRITERS["zarr 2"](tmp_path, X).name
    absent, missing = support.run_python(program, web.url, name, GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false").splitlines()
    assert absent == "False" and "deleted after it was opened" in missing


def test_ranges_of_a_server_that_compresses(bucket, web):
    web.fault = lambda path: "compresses"
    assert_same(gpuslab.open(f"{web.url}/bucket/{WRITERS['npy'](bucket, X).name}")[[5, 1]], X[[5, 1]])
    assert {each["Accept-Encoding"] for each in web.headers_seen if each["Range"]} == {"identity"}


def test_a_gzip_encoded_store_on_google_opens_again_from_the_cache(tmp_path, web):
    web.fault = lambda path: "stored as gzip"
    program = """
        import sys, gpuslab
        options = {"token": "anon", "project": "tests", "endpoint_url": sys.argv[1]}
        print(gpuslab.open(f"gs://bucket/{sys.argv[2]}", storage_options=options).sum())
    """
    name = WRITERS["zarr 2"](tmp_path, X).name
    variables = {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "GPUSLAB_CACHE": str(tmp_path / "cache")}
    for n_downloads in (6, 0):
        web.requests.clear()
        assert float(support.run_python(program, web.url, name, **variables)) == X.sum()
        assert sum(path.startswith("/download") and path.endswith(".0.0") for _, path in web.requests) == n_downloads


def test_http_goes_through_the_proxy(bucket, web, monkeypatch):
    monkeypatch.setenv("http_proxy", web.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unserved.getsockname()[1]}/bucket/{WRITERS['npy'](bucket, X).name}"
        assert_same(gpuslab.open(url), X)


class TestPickles:
    SECRET = "do-not-share"

    def sources(self, web, name):
        url = f"{web.url}/bucket/{name}"
        s3 = servers.s3_options(web.server_port, self.SECRET)
        return {
            "key": (f"s3://bucket/{name}", s3),
            "header": (url, {"headers": {"Authorization": f"Bearer {self.SECRET}"}}),
            "password": (url.replace("://", f"://user:{self.SECRET}@"), None),
            "query": (f"{url}?X-Amz-Signature={self.SECRET}", None),
            "list": ([f"{url}?sig={self.SECRET}"], None),
        }

    @pytest.mark.parametrize("kind", ["key", "header", "password", "query", "list"])
    def test_hold_no_secret(self, tmp_path, bucket, web, kind):
        web.absent, web.tells = 403, "tag"
        gpuslab.configure(cache=tmp_path / "cache")
        url, options = self.sources(web, WRITERS["npy"](bucket, X).name)[kind]
        array = gpuslab.open(url, storage_options=options)
        with gpuslab.batches(array, batch_size=7) as feed:
            list(feed)
            kept = [array, array[5:], gpuslab.windows(array, 3), feed, feed.state_dict(), repr(array), repr(feed)]
            written = list(map(pickle.dumps, kept))
        written += [pickle.dumps(feed), *(path.read_bytes() for path in tmp_path.glob("cache/**/*") if path.is_file())]
        assert not any(self.SECRET.encode() in each for each in written)
        assert_same(copy.deepcopy(array), X)

    @pytest.mark.parametrize("kind", ["key", "header", "password", "query", "list"])
    def test_of_text(self, bucket, web, kind):
        np.save(bucket / "names.npy", ["a", "b"])
        url, options = self.sources(web, "names.npy")[kind]
        names = gpuslab.open(url, storage_options=options)
        assert self.SECRET.encode() not in pickle.dumps([names, names[1:], repr(names)])
        assert list(copy.deepcopy(names)) == ["a", "b"]

    def test_a_url_is_not_opened_without_its_query(self, bucket, web):
        url = f"{web.url}/bucket/{WRITERS['npy'](bucket, X).name}"
        assert_same(pickle.loads(pickle.dumps(gpuslab.open(f"{url}?download=1"))), X)
        with pytest.raises(FileNotFoundError, match=r"left out of the pickle.*set_value"):
            pickle.loads(pickle.dumps(gpuslab.open(f"{url}?id=5")))[0]

    def test_of_a_file_object(self, bucket, web):
        url = f"{web.url}/bucket/{support.write_hdf5(bucket, X).name}?sig={self.SECRET}"
        assert self.SECRET not in repr(gpuslab.open(h5py.File(fsspec.open(url).open())["group/x"]))

    def test_of_another_librarys_array(self, bucket, web):
        url, options = self.sources(web, WRITERS["zarr 2"](bucket, X).name)["header"]
        public = gpuslab.open(zarr.open_array(url, mode="r"))
        assert_same(pickle.loads(pickle.dumps(public)), X)
        array = gpuslab.open(zarr.open_array(url, mode="r", storage_options=options))
        assert self.SECRET.encode() not in pickle.dumps(array)
        assert_same(copy.deepcopy(array), X)
        with pytest.raises(FileNotFoundError, match="credentials"):
            pickle.loads(pickle.dumps(array))[0]
