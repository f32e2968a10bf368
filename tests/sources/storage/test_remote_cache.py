"""The disk cache saves fetches, and never gives another version's bytes."""

import itertools
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import CancelledError

import filelock
import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import gpuslab
from gpuslab import runtime
from gpuslab.io.workers import Task
from gpuslab.sources.storage.remote import disk_cache, files
from gpuslab.sources.storage.remote.cache_entry import BLOCK_BYTES
from gpuslab.sources.storage.remote.clients import Client
from gpuslab.sources.storage.remote.endpoints import Endpoint
from gpuslab.sources.storage.remote.files import RemoteFile
from gpuslab.sources.storage.targets import Targets
from gpuslab.sources.storage.versions import Versions
from tests import servers
from tests.support import (
    FORMATS,
    assert_same,
    python_command,
    sample,
    slow,
    wait_for_workers,
    write_hdf5,
    write_npy,
    write_zarr2,
)

pytestmark = pytest.mark.servers

X = sample((1200, 500))  # 2.4 MB
WRITERS = {
    "npy": write_npy,
    "hdf5": lambda folder, array: write_hdf5(folder, array, chunks=(50, 500), compression="gzip"),
    "zarr": lambda folder, array: write_zarr2(folder, array, chunks=(50, 500), compressor=None),
    "npz": FORMATS["npz, deflated"],
}


@pytest.fixture
def web(tmp_path):
    with servers.WebServer(tmp_path) as server:
        server.tells = "tag"
        yield server


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(files, "SEGMENT_BYTES", 3 * BLOCK_BYTES)


def new_run(folder, size="1GB"):
    runtime.renew()
    gpuslab.configure(cache=folder / "cache", cache_size=size)


def entries(folder):
    return list(folder.glob("cache/*/??/*"))


def bytes_on_disk(folder):
    return sum(path.stat().st_blocks * 512 for path in entries(folder))


def remote_file(url):
    endpoint = Endpoint(url, None)
    return RemoteFile(endpoint, endpoint.describe("").version, Versions())


def targets_in(out):
    return Targets(out.ctypes.data + np.arange(len(out)) * out.strides[0], out.strides[0])


def bytes_sent_for_an_epoch(web, array, expected=X, seed=0):
    before, options = web.sent, {"batch_size": 64, "block_rows": 30, "window_rows": 300, "seed": seed}
    for rows, values in gpuslab.batches(np.arange(len(expected)), array, **options):
        assert_same(values, expected[rows])
    return web.sent - before


def backdated(path, seconds):
    for each in [path, *path.rglob("*")]:
        os.utime(each, (time.time() - seconds,) * 2)
    return path


@pytest.mark.parametrize("tells", ["tag", "time"])
@pytest.mark.parametrize("format", WRITERS)
def test_later_epochs_and_runs_fetch_nothing_until_the_object_changes(tmp_path, web, format, tells):
    web.tells, url = tells, f"{web.url}/{backdated(WRITERS[format](tmp_path, X), 100).name}"
    new_run(tmp_path)
    array = gpuslab.open(url)
    assert_same(array, X)
    web.requests.clear()
    bytes_sent_for_an_epoch(web, array, seed=1)
    assert "GET" not in dict(web.requests) and len(web.requests) < 12  # a store has 24 chunks

    new_run(tmp_path)
    assert bytes_sent_for_an_epoch(web, gpuslab.open(url)) == 0

    del array
    backdated(WRITERS[format](tmp_path, X[::-1]), 50)
    new_run(tmp_path)
    bytes_sent_for_an_epoch(web, gpuslab.open(url), X[::-1])
    assert bytes_sent_for_an_epoch(web, gpuslab.open(url), X[::-1]) == 0


def test_a_time_that_is_too_recent_is_no_version(tmp_path, web):
    web.tells = "time"
    for values in (X, X + 1):
        new_run(tmp_path)
        assert_same(gpuslab.open(f"{web.url}/{write_npy(tmp_path, values).name}"), values)


@pytest.mark.parametrize("format", ["npy", "zarr"])
def test_an_object_that_is_replaced_and_put_back(tmp_path, web, format):
    new_run(tmp_path)
    url = f"{web.url}/{backdated(WRITERS[format](tmp_path, X), 100).name}"
    array, web.tells = gpuslab.open(url), "tag time"
    WRITERS[format](tmp_path, X + 1)
    with pytest.raises(gpuslab.GpuslabError, match="after it was opened"):
        array[-100:].copy()
    backdated(WRITERS[format](tmp_path, X), 100)
    assert_same(gpuslab.open(url), X)


def test_a_full_cache_keeps_a_part_and_makes_room_for_the_next_run(tmp_path, web):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/notes").write_text("the user's own")
    for format in ("npy", "zarr"):
        new_run(tmp_path, size=X.nbytes // 2)
        array = gpuslab.open(f"{web.url}/{WRITERS[format](tmp_path, X).name}")
        assert_same(array, X)
        before = web.sent
        assert_same(array, X)
        assert 0.45 < (web.sent - before) / X.nbytes < 0.7
        assert bytes_on_disk(tmp_path) <= X.nbytes // 2
    assert (tmp_path / "cache/notes").exists()


def test_damaged_entries_and_a_deleted_cache_cost_a_fetch(tmp_path, web):
    new_run(tmp_path)
    array = gpuslab.open(f"{web.url}/{write_npy(tmp_path, X).name}")
    assert_same(array, X)
    for number, path in enumerate([*entries(tmp_path), *tmp_path.glob("cache/*/bytes")]):
        stored = path.read_bytes()
        path.write_bytes([b"", stored[:-9], stored[:-9] + b"\xff" * 9, bytes(len(stored))][number % 4])
    assert_same(array, X)
    assert bytes_sent_for_an_epoch(web, array) == 0
    subprocess.run(["rm", "-r", tmp_path / "cache"], check=True)
    assert_same(array, X)
    assert bytes_sent_for_an_epoch(web, array) == 0


@pytest.fixture(scope="module")
def large():
    return np.arange(6001 * 777, dtype="i4").reshape(6001, 777)  # 18.7 MB, and no value twice


def run_epoch(array, expected, **options):
    """In blocks of 155 kB."""
    options = {"batch_size": 64, "block_rows": 50, "window_rows": 2000, **options}
    for rows, values in gpuslab.batches(np.arange(len(expected)), array, **options):
        assert_same(values, expected[rows])


def test_a_shuffled_epoch_fills_it_with_few_requests(tmp_path, web, large):
    new_run(tmp_path, "20MB")
    array = gpuslab.open(f"{web.url}/{write_npy(tmp_path, large).name}")
    web.requests.clear()
    run_epoch(array, large)
    assert len(web.requests) == 5 and web.sent < large.nbytes + 2**12  # in place of 120
    run_epoch(array, large, seed=1)
    assert len(web.requests) == 5


def test_a_peek_takes_the_room_of_its_blocks(tmp_path, web, large):
    new_run(tmp_path, "2GB")
    array = gpuslab.open(f"{web.url}/{write_npy(tmp_path, large).name}")
    for _ in range(2):
        assert_same(array[3000], large[3000])
        assert web.sent == 2 * BLOCK_BYTES and bytes_on_disk(tmp_path) // BLOCK_BYTES == 2  # the header's and the row's


def test_a_small_part_is_fetched_by_the_block(tmp_path, web, large):
    new_run(tmp_path)
    rows = np.r_[:50, 2000:2050, 4000:4020, 5950:6000]
    run_epoch(gpuslab.open(f"{web.url}/{write_npy(tmp_path, large).name}"), large, window_rows=100, rows=rows)
    blocks = {(128 + row * large[0].nbytes + at) // BLOCK_BYTES for row in rows for at in (0, large[0].nbytes - 1)}
    assert web.sent <= len(blocks) * BLOCK_BYTES < large.nbytes / 2


def test_a_hole_is_not_taken_for_a_block_of_an_earlier_entry(tmp_path, web, large):
    new_run(tmp_path)
    array = gpuslab.open(f"{web.url}/{write_npy(tmp_path, large).name}")
    for _ in range(2):
        assert_same(array[500], large[500])
    (path,) = entries(tmp_path)
    time_of_the_first = path.stat().st_mtime_ns
    path.unlink()
    assert_same(array[0], large[0])
    os.utime(path, ns=(time_of_the_first,) * 2)  # as where a file system counts in seconds
    assert_same(array[500], large[500])


@pytest.mark.parametrize("row_bytes", [4000, BLOCK_BYTES + 4000])
def test_rows_that_lie_across_blocks(tmp_path, web, large, row_bytes):
    new_run(tmp_path)
    path, size = write_npy(tmp_path, large), 3 * BLOCK_BYTES // row_bytes * row_bytes
    for _ in range(2):
        out = np.zeros((size // row_bytes, row_bytes), np.uint8)
        remote_file(f"{web.url}/{path.name}").scatter([(0, len(out), 777)], targets_in(out))
        assert out.tobytes() == path.read_bytes()[777 : 777 + size]
        assert web.sent == 4 * BLOCK_BYTES


def test_a_warm_scatter_opens_an_entry_for_all_its_rows(tmp_path, web, large, monkeypatch):
    new_run(tmp_path)
    file, out = remote_file(f"{web.url}/{write_npy(tmp_path, large).name}"), np.zeros_like(large)
    file.read(0, file.size)
    opened, open_entry = [], disk_cache.DiskCache.open
    monkeypatch.setattr(disk_cache.DiskCache, "open", lambda *given: opened.append(given[2]) or open_entry(*given))
    file.scatter([(row, row + 1, 128 + row * large[0].nbytes) for row in range(len(large))], targets_in(out))
    assert_same(out, large)
    assert len(opened) == 6 + 5 * 2  # the segments, and both of them for each row that lies across two


def test_files_that_fit_only_one_at_a_time_are_not_both_scattered(tmp_path, web, large):
    new_run(tmp_path, "30MB")
    copies = [remote_file(f"{web.url}/{write_npy(tmp_path, large).name}?copy={number}") for number in range(2)]
    assert [file.prepare_scatter(0, file.size, file.size) for file in copies * 2] == [True, False] * 2


def test_data_past_its_size_is_fetched_side_by_side(tmp_path, web, large):
    new_run(tmp_path, "70MB")
    url = f"{web.url}/{write_npy(tmp_path, large).name}"
    for number in range(4):
        assert_same(gpuslab.open(f"{url}?copy={number}"), large)
    gpuslab.configure(host_memory="32MiB")  # too little to hold the file
    array, web.sent = gpuslab.open(url), 0
    waiting, all_arrived = itertools.count(1), threading.Event()

    def await_sixteen(path):
        if next(waiting) == 16:
            all_arrived.set()
        return None if all_arrived.wait(20) else 400

    web.fault = await_sixteen
    run_epoch(array, large)
    assert web.sent < 1.5 * large.nbytes  # what can't be kept isn't rounded to blocks
    assert bytes_on_disk(tmp_path) <= 70e6


def test_a_cancelled_scatter_ends_its_fetching(tmp_path, web, large):
    new_run(tmp_path)
    file, out = remote_file(f"{web.url}/{write_npy(tmp_path, large).name}"), np.empty_like(large)
    has_asked, is_cancelled = threading.Event(), threading.Event()
    web.requests.clear()
    web.fault = lambda path: has_asked.set() or (None if is_cancelled.wait(60) else 400)
    task = Task([lambda: file.scatter([(0, len(out), 0)], targets_in(out))], remote=True)
    assert has_asked.wait(60)
    task.cancel()
    is_cancelled.set()
    wait_for_workers()
    assert len(web.requests) == 1  # of 5


@pytest.mark.parametrize("has_the_header", [False, True])
def test_an_object_that_is_replaced_for_one_request(tmp_path, web, large, has_the_header):
    path = write_npy(tmp_path, large)
    new_run(tmp_path)
    if has_the_header:  # then opening fetches nothing
        gpuslab.open(f"{web.url}/{path.name}")
        new_run(tmp_path)
    array, saved = gpuslab.open(f"{web.url}/{path.name}"), path.read_bytes()
    write_npy(tmp_path, large + 1)
    web.requests.clear()
    web.fault = lambda name: path.write_bytes(saved) and None if web.requests else None
    with pytest.raises(gpuslab.GpuslabError, match="replaced"):
        array[3000:3100].copy()
    path.write_bytes(saved)
    assert_same(array[3000:3100], large[3000:3100])


def test_a_chunk_that_is_rewritten_within_its_second_while_it_travels(tmp_path, web, monkeypatch):
    def fetch_slowly(client, key, *span, fetch=Client.fetch):
        fetched = fetch(client, key, *span)
        if key == "0.0":
            second = chunk.stat().st_mtime_ns
            chunk.write_bytes((X[:50] + 1).tobytes())
            os.utime(chunk, ns=(second, second))
            monkeypatch.setattr(Endpoint, "now", lambda endpoint: (time.time() + 10) * 1e9)
        return fetched

    web.tells, chunk = "time", backdated(WRITERS["zarr"](tmp_path, X[:50]), 100) / "0.0"
    new_run(tmp_path)
    chunk.touch()
    with monkeypatch.context() as patches:
        patches.setattr(Client, "fetch", fetch_slowly)
        assert_same(gpuslab.open(f"{web.url}/{chunk.parent.name}"), X[:50])
    new_run(tmp_path)
    assert_same(gpuslab.open(f"{web.url}/{chunk.parent.name}"), X[:50] + 1)


def test_a_chunk_that_is_replaced_right_after_a_fetch_without_headers(tmp_path):
    class Headerless(LocalFileSystem):
        protocol = "headerless"

        @classmethod
        def _strip_protocol(cls, path):
            return str(path).replace("headerless://", "")

        def cat_file(self, path, *span, **options):
            data = super().cat_file(path, *span, **options)
            if data == X[:50].tobytes():
                (store / "0.0").write_bytes((X[:50] + 1).tobytes())
                backdated(store / "0.0", 50)  # as by rsync -a
            return data

    fsspec.register_implementation("headerless", Headerless, clobber=True)
    store = backdated(WRITERS["zarr"](tmp_path, X[:50]), 100)
    new_run(tmp_path)
    with pytest.raises(gpuslab.GpuslabError, match="replaced"):
        gpuslab.open(f"headerless://{store}").copy()
    new_run(tmp_path)
    assert_same(gpuslab.open(f"headerless://{store}"), X[:50] + 1)


@pytest.mark.filterwarnings("error::gpuslab.GpuslabWarning")
def test_a_cache_that_is_deleted_during_a_write_fills_again(tmp_path, web, monkeypatch):
    def delete_and_create(*entry, create=disk_cache.create_entry):
        monkeypatch.setattr(disk_cache, "create_entry", create)
        shutil.rmtree(tmp_path / "cache")
        create(*entry)

    new_run(tmp_path)
    array = gpuslab.open(f"{web.url}/{WRITERS['zarr'](tmp_path, X).name}")
    monkeypatch.setattr(disk_cache, "create_entry", delete_and_create)
    for _ in range(2):
        assert_same(array, X)
    assert bytes_sent_for_an_epoch(web, array) == 0


def test_a_cache_folder_that_cannot_be_made_is_named(tmp_path, web):
    gpuslab.configure(cache="/proc/absent/cache")  # where mkdir fails as it does under a deleted folder
    with pytest.warns(gpuslab.GpuslabWarning, match="/proc/absent/cache can't be written"):
        assert_same(gpuslab.open(f"{web.url}/{write_npy(tmp_path, X).name}"), X)


def test_a_lock_that_is_never_released_is_awaited_once(tmp_path, web, monkeypatch):
    new_run(tmp_path)
    array = gpuslab.open(f"{web.url}/{WRITERS['zarr'](tmp_path, X).name}")
    assert_same(array[0], X[0])
    monkeypatch.setattr(disk_cache, "_SECONDS_FOR_THE_LOCK", 0.05)
    with filelock.FileLock(next(tmp_path.glob("cache/*")) / "lock"):
        waits, acquire = set(), filelock.FileLock.acquire
        monkeypatch.setattr(filelock.FileLock, "acquire", lambda *a, **k: waits.add(a[0]) or acquire(*a, **k))
        with pytest.warns(gpuslab.GpuslabWarning, match="can't be written"):
            assert_same(array, X)
    assert len(waits) == 1


def test_a_cancelled_read_stops_waiting_for_the_lock(tmp_path, web, monkeypatch):
    new_run(tmp_path)
    array = gpuslab.open(f"{web.url}/{WRITERS['zarr'](tmp_path, X).name}")
    assert_same(array[0], X[0])
    with filelock.FileLock(next(tmp_path.glob("cache/*")) / "lock"):
        is_waiting, acquire = threading.Event(), filelock.FileLock.acquire
        monkeypatch.setattr(filelock.FileLock, "acquire", lambda *a, **k: is_waiting.set() or acquire(*a, **k))
        task = Task([lambda: array[100].copy()], remote=True)
        assert is_waiting.wait(60)
        task.cancel()
        with pytest.raises(CancelledError):
            task.wait()
    assert_same(array, X)
    assert len(entries(tmp_path)) == 24  # a wait to the end would have stopped the writing


def test_an_object_that_is_replaced_while_it_fills(tmp_path, web, large):
    new_run(tmp_path)
    url = f"{web.url}/{write_npy(tmp_path, large).name}"
    array = gpuslab.open(url)
    assert_same(array[:1500], large[:1500])
    write_npy(tmp_path, large + 1)
    with pytest.raises(gpuslab.GpuslabError, match="after it was opened"):
        run_epoch(array, large)
    run_epoch(gpuslab.open(url), large + 1)


def damage(path, random):
    size, kind = path.stat().st_size, random.integers(4)
    with open(path, "r+b") as file:
        if kind == 0:
            path.unlink()
        elif kind == 1:
            file.truncate(random.integers(size + 1))
        else:  # in the header, or anywhere
            file.seek(random.integers(200 if kind == 2 else size + 1))
            file.write(random.bytes(3))


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 6))])
def test_drawn_reads_between_drawn_damage(tmp_path, web, large, seed):
    random, size = np.random.default_rng(seed), ["9MB", "100MB", "2GB"][seed % 3]
    url = f"{web.url}/{[write_npy, write_hdf5][seed % 2](tmp_path, large).name}"
    for step in range(16):
        if step % 8 == 0:
            new_run(tmp_path, size)
            array = gpuslab.open(url)
        start = random.integers(len(large))
        rows = slice(start, start + int(2 ** random.uniform(0, 12)))
        assert_same(array[rows], large[rows])
        if step % 3 == 2:
            run_epoch(array, large, seed=step, block_rows=int(random.integers(20, 400)))
        if found := entries(tmp_path):
            damage(sorted(found)[random.integers(len(found))], random)


def test_a_cache_that_cannot_be_written_warns(tmp_path, web):
    (tmp_path / "cache").touch()
    new_run(tmp_path)
    with pytest.warns(gpuslab.GpuslabWarning, match="can't be written"):
        assert_same(gpuslab.open(f"{web.url}/{write_npy(tmp_path, X).name}"), X)
    with pytest.raises(ValueError, match="local folder"):
        gpuslab.configure(cache="s3://bucket/cache")


def test_processes_share_it_and_may_be_killed(tmp_path, web):
    url, size = f"{web.url}/{WRITERS['zarr'](tmp_path, X).name}", X.nbytes * 3 // 4
    program = """
        import itertools, sys, gpuslab
        for number in itertools.count():
            print(int(gpuslab.open(f"{sys.argv[1]}?copy={number}").sum(dtype="f8")), flush=True)
            gpuslab.runtime.renew()
    """
    variables = {**os.environ, "GPUSLAB_CACHE": str(tmp_path / "cache"), "GPUSLAB_CACHE_SIZE": str(size)}
    children = [subprocess.Popen(python_command(program, url), env=variables, stdout=subprocess.PIPE) for _ in range(3)]
    try:
        assert {int(child.stdout.readline()) for child in children for _ in range(3)} == {int(X.sum(dtype="f8"))}
    finally:
        for child in children:
            child.kill()
            child.communicate()
    assert 0 < bytes_on_disk(tmp_path) <= size
    new_run(tmp_path, size)
    assert_same(gpuslab.open(f"{url}?copy=2"), X)
