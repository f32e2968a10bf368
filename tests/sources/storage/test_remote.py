import base64
import contextlib
import itertools
import json
import pickle
import traceback
import zlib
from pathlib import Path

import aiohttp
import numpy as np
import pytest
import s3fs
import zarr

import gpuslab
from gpuslab import GpuslabError
from gpuslab.array.lazy import LazyArray
from tests import servers, support
from tests.support import FORMATS, assert_same, command_line, run_python, sample, slow

pytestmark = pytest.mark.servers

X = sample((60, 5, 4))
STORED = [
    "npy",
    "npy, Fortran order",
    "npz",
    "npz, deflated",
    "hdf5",
    "hdf5, user block",
    "hdf5, gzip",
    "hdf5, lzf",
    "zarr 2",
    "zarr 3, sharded",
    "zipped zarr",
]


@pytest.fixture
def web(tmp_path):
    with servers.WebServer(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def s3_port(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture(params=["http", "s3"])
def publish(request, tmp_path):
    """From a local path to its URL and storage options."""
    if request.param == "http":
        server = request.getfixturevalue("web")
        return lambda path: (f"{server.url}/{Path(path).name}", None)
    options = servers.s3_options(request.getfixturevalue("s3_port"))

    def upload(path):
        url = f"s3://bucket/{tmp_path.name}/{Path(path).name}"
        s3fs.S3FileSystem(**options).put(str(path), url, recursive=True)
        return url, options

    return upload


@pytest.fixture
def usual_credentials(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", servers.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", servers.SECRET)


@pytest.mark.parametrize("format", STORED)
def test_formats(tmp_path, publish, usual_credentials, format):
    url, options = publish(FORMATS[format](tmp_path, X))
    array = gpuslab.open(url, storage_options=options)
    assert_same(pickle.loads(pickle.dumps(array)), X)
    assert_same(array[[50, 2, 2, 3], 1:], X[[50, 2, 2, 3], 1:])
    for rows, numbers in gpuslab.batches(
        url, np.arange(60), batch_size=7, window_rows=20, block_rows=2, storage_options=options
    ):
        assert_same(rows, X[numbers])


@pytest.mark.parametrize("format", ["npy", "hdf5, gzip", "zarr 2"])
def test_patterns_and_folders_in_a_bucket(tmp_path, s3_port, usual_credentials, format):
    folder, options = support.write_shards(tmp_path, X, FORMATS[format]), servers.s3_options(s3_port)
    (folder / "README.md").write_text("not a shard")
    url, key = f"s3://bucket/{tmp_path.name}", ":/group/x" * format.startswith("hdf5")
    s3fs.S3FileSystem(**options).put(str(folder), url, recursive=True)
    for name in (url, f"{url}/", f"{url}/part*"):
        array = gpuslab.open(name + key, storage_options=options)
        assert_same(pickle.loads(pickle.dumps(array)), X)
    assert_same(gpuslab.open(f"{url}/part[1].*", storage_options=options), X[:20])
    with pytest.raises(FileNotFoundError, match="Check the URL"):
        gpuslab.open(f"{url}/other*", storage_options=options)


@pytest.mark.parametrize("format", ["npy", "zarr 3, sharded"])
def test_a_cache_serves_what_was_fetched_before(tmp_path, publish, format):
    url, options = publish(FORMATS[format](tmp_path, X))
    gpuslab.configure(cache=tmp_path / "cache")
    cause = "neither a strong ETag"
    with pytest.warns(gpuslab.GpuslabWarning, match=cause) if options is None else contextlib.nullcontext():
        for _ in range(2):
            assert_same(gpuslab.open(url, storage_options=options), X)
    assert bool(list(tmp_path.glob("cache/*/??/*"))) == (options is not None)


def test_groups_and_commands(tmp_path, publish):
    group = zarr.open_group(str(tmp_path / "g.zarr"), mode="w")
    group["a/x"], group["y"] = X, X[:, 0]
    zarr.consolidate_metadata(group.store)
    url, options = publish(tmp_path / "g.zarr")
    flags = ["--storage-options", json.dumps(options or {}), "--json"]
    assert [array["key"] for array in json.loads(command_line("info", url, *flags).stdout)["arrays"]] == ["a/x", "y"]
    assert (
        json.loads(command_line("plan", f"{url}:/a/x", "--memory", "1GB", *flags).stdout)["dataset_bytes"] == X.nbytes
    )
    assert command_line("convert", f"{url}:/y", tmp_path / "y.npy", *flags).returncode == 0
    assert_same(np.load(tmp_path / "y.npy"), X[:, 0])
    with pytest.raises(FileNotFoundError, match="404"):
        gpuslab.open(f"{url}x", storage_options=options)


def test_google_cloud_storage(tmp_path, web):
    support.write_npy(tmp_path, X), support.write_zarr2(tmp_path, X, chunks=(7, 5, 4))
    program = """
        import sys, gpuslab
        options = {"token": "anon", "project": "tests", "endpoint_url": sys.argv[1]}
        for name in ("data.npy", "v2.zarr"):
            print(gpuslab.open(f"gs://bucket/{name}", storage_options=options)[5:].sum())
    """
    # The experimental client would ask Google what kind of bucket this is.
    output = run_python(program, web.url, GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
    assert output.split() == [str(X[5:].sum())] * 2


@pytest.mark.parametrize("format", ["npy", "hdf5", "hdf5, gzip", "zarr 3, sharded"])
def test_only_the_needed_ranges_are_fetched(tmp_path, web, format):
    data = np.random.RandomState(0).rand(2000, 1000)
    assert_same(gpuslab.open(f"{web.url}/{FORMATS[format](tmp_path, data).name}")[[1900, 7]], data[[1900, 7]])
    assert web.sent < data.nbytes / 16


@pytest.mark.parametrize("fault", [500, 503, 429, "drop", slow("silence")])
@pytest.mark.parametrize("format", ["npy", "hdf5, gzip", "zarr 2"])
def test_failures_are_retried_and_never_read_as_fill(tmp_path, web, monkeypatch, format, fault):
    servers.hurry_retries(monkeypatch, patience=30)
    options = {"client_kwargs": {"timeout": aiohttp.ClientTimeout(sock_read=0.5)}} if fault == "silence" else None
    url = f"{web.url}/{FORMATS[format](tmp_path, X).name}"
    array, count = gpuslab.open(url, storage_options=options), itertools.count()
    web.fault = lambda path: fault if next(count) < 2 else None
    assert_same(array[:7], X[:7])
    web.fault = lambda path: fault
    servers.hurry_retries(monkeypatch, patience=0.03)
    with pytest.raises(GpuslabError, match="all attempts failed"):
        array[50]
    with pytest.raises(GpuslabError, match="all attempts failed"):
        gpuslab.open(url, storage_options=options)


def test_an_absent_chunk_is_fill_and_a_forbidden_one_an_error(tmp_path, web):
    (support.write_zarr2(tmp_path, X, chunks=(7, 5, 4)) / "0.0.0").unlink()
    array = gpuslab.open(f"{web.url}/v2.zarr")
    assert not array[0].any()
    web.fault = lambda path: 403
    with pytest.raises(GpuslabError, match=r"denied \(403\)"):
        array[10]


def test_a_server_that_ignores_ranges(tmp_path, web):
    support.write_npy(tmp_path, sample((10**5,)))
    web.fault = lambda path: "no ranges"
    with pytest.raises(GpuslabError, match="ignores Range"):
        gpuslab.open(f"{web.url}/data.npy")


def test_a_replaced_object(tmp_path, publish):
    url, options = publish(support.write_npy(tmp_path, X))
    array = gpuslab.open(url, storage_options=options)
    publish(support.write_npy(tmp_path, np.concatenate([X, X])))
    with pytest.raises(GpuslabError, match="replaced"):
        array[0]


def test_a_deleted_store(tmp_path, web):
    array = gpuslab.open(f"{web.url}/{support.write_zarr2(tmp_path, X).name}")
    (tmp_path / "v2.zarr").rename(tmp_path / "gone")
    with pytest.raises(GpuslabError, match="deleted"):
        array[0]


def shown_by(attempt):
    with pytest.raises(GpuslabError) as caught:
        attempt()
    return "".join(traceback.format_exception(caught.type, caught.value, None))


def test_no_credential_is_shown(tmp_path, web, s3_port, monkeypatch, capsys):
    servers.hurry_retries(monkeypatch, patience=0.2)
    support.write_zarr2(tmp_path, X, chunks=(7, 5, 4))
    url = web.url.replace("//", "//user:hunter2@") + "/v2.zarr?signature=hunter2"
    array = gpuslab.open(url)
    assert_same(array[:7], X[:7])
    shown = [array, gpuslab.plan(url, memory="1GB"), gpuslab.batches(array[:7], batch_size=2).state_dict()]
    for status in (403, 400, 500):
        web.fault = lambda path, status=status: status
        shown += [shown_by(lambda: array[20]), shown_by(lambda: gpuslab.open(url))]
    shown.append(
        shown_by(lambda: gpuslab.open("s3://bucket/x.npy", storage_options=servers.s3_options(s3_port, "hunter2")))
    )
    assert "403" in shown[-1]
    notices = capsys.readouterr().err
    assert "waiting for" in notices
    assert "hunter2" not in repr(shown) + notices


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache", "simplecache://"])
def test_fsspecs_caches_are_refused_for_gpuslabs_own(tmp_path, web, cache):
    with pytest.raises(GpuslabError, match=rf"Leave out '{cache}::'.*configure\(cache=") as caught:
        gpuslab.open(f"{cache}::{web.url}/{support.write_npy(tmp_path, X).name}?signature=hunter2")
    assert "hunter2" not in str(caught.value) and not web.requests


def test_a_pickle_that_names_a_cache_of_fsspecs_reads_without_it(tmp_path, web):
    url = f"{web.url}/{support.write_npy(tmp_path, X).name}"
    reopen, (location, *rest) = gpuslab.open(url)._view.__reduce__()
    assert_same(LazyArray(reopen(location._replace(path=f"simplecache::{url}"), *rest)), X)


def test_a_passing_failure_under_another_file_system_is_no_absent_chunk(tmp_path, web):
    zarr.save_array(str(tmp_path / "a.zarr"), X, chunks=(len(X) // 2, *X.shape[1:]))
    web.tells = "tag"
    array, answers = gpuslab.open(f"dir://a.zarr::{web.url}/"), iter([None, 503, 503])
    web.fault = lambda path: next(answers, None) if "/1." in path else None
    assert_same(array, X)
    assert next(answers, "all were given") == "all were given"


def test_an_s3_key_that_must_be_quoted(tmp_path, s3_port):
    url, options = f"s3://bucket/{tmp_path.name}/ä b+c~d=e&f%20(1).zarr", servers.s3_options(s3_port)
    s3fs.S3FileSystem(**options).put(str(support.write_zarr2(tmp_path, X, chunks=(20, 5, 4))), url, recursive=True)
    assert_same(gpuslab.open(url, storage_options=options), X)


def test_an_s3_object_that_fails_its_checksum_is_fetched_again(tmp_path, web, monkeypatch):
    servers.hurry_retries(monkeypatch, patience=30)
    (tmp_path / "bucket").mkdir()
    path = support.write_zarr2(tmp_path / "bucket", X, chunks=(7, 5, 4), compressor=None)
    options = {"anon": True, "client_kwargs": {"endpoint_url": web.url, "region_name": "us-east-1"}}
    array, stored = gpuslab.open("s3://bucket/v2.zarr", storage_options=options), (path / "1.0.0").read_bytes()
    checksum = base64.b64encode(zlib.crc32(stored).to_bytes(4, "big")).decode()
    damaged = [(200, {"x-amz-checksum-crc32": checksum}, stored[::-1])]
    web.fault = lambda name: damaged.pop() if damaged and name.endswith("1.0.0") else None
    assert_same(array[7:14], X[7:14])
    assert not damaged


@pytest.mark.parametrize("host_memory", ["64MiB", "8MiB"])
def test_a_shuffled_flat_file_is_fetched_once_if_it_fits_and_never_for_an_epoch_to_come(tmp_path, web, host_memory):
    gpuslab.configure(host_memory=host_memory)
    data = sample((6000, 256))
    url, sent = f"{web.url}/{support.write_npy(tmp_path, data).name}", []
    with gpuslab.batches(url, np.arange(6000), batch_size=100, window_rows=500, block_rows=50) as batches:
        for _ in range(3):
            for rows, numbers in batches:
                assert_same(rows, data[numbers])
            support.wait_for_workers()
            sent.append(web.sent / data.nbytes)
    np.testing.assert_allclose(sent, [1, 1, 1] if host_memory == "64MiB" else [1, 2, 3], atol=0.03)
