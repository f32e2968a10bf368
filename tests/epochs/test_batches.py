"""Epochs of NumPy batches."""

import concurrent.futures
import contextlib
import gc
import itertools
import json
import os
import pty
import subprocess
import textwrap
import threading

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuslab
from tests.support import (
    FORMATS,
    PEAK_RSS,
    Spent,
    assert_same,
    examples,
    python_command,
    run_python,
    sample,
    threads_left,
    wait_for_workers,
    write_hdf5,
    write_npy,
    write_zarr2,
)
from tests.support.epochs import ids_of

N = 1000
X = sample((N, 6))
IDS = np.arange(N)
SMALL = {"batch_size": 32, "block_rows": 7, "window_rows": 150}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("options", [SMALL, {"batch_size": 64}, {"batch_size": 50, "shuffle": False}], ids=str)
def test_arrays_stay_aligned_and_the_order_ignores_the_format(tmp_path, name, options):
    (tmp_path / "ids").mkdir()
    ids = write_hdf5(tmp_path / "ids", IDS, chunks=(90,), compression="gzip")
    ours = gpuslab.batches(ids, FORMATS[name](tmp_path, X), **options)
    reference = gpuslab.batches(IDS, **options)
    for epoch in range(3):
        assert ours.epoch == epoch
        kept = list(ours)
        assert len(kept) == len(ours) == -(-N // options["batch_size"])
        rows = ids_of(kept)
        assert rows == ids_of(reference)
        assert sorted(rows) == list(IDS)
        assert_same(np.concatenate([x for _, x in kept]), X[rows])


@given(st.data())
@settings(max_examples=examples(100))
def test_any_settings_against_numpy(tmp_path_factory, data):
    draw = data.draw
    gpuslab.configure(threads=draw(st.integers(1, 4)), host_memory=draw(st.sampled_from([30_000, 10**8])))
    source = FORMATS[draw(st.sampled_from(["ndarray", "npy", "hdf5, chunked", "zarr 2"]))](
        tmp_path_factory.mktemp("any"), X[:300].astype("uint8")
    )
    part = draw(st.sampled_from(np.s_[:300, 3:290, 280:10:-2]))
    ids, x = IDS[part], gpuslab.open(source, dtype="float32")[part, 1:]
    subset = draw(st.none() | st.lists(st.integers(0, len(ids) - 1), min_size=60, max_size=200))
    options = {
        "batch_size": draw(st.integers(1, 20)),
        "shuffle": draw(st.booleans()),
        "drop_last": draw(st.booleans()),
        "shard": draw(st.sampled_from([None, (0, 2), (2, 3)])),
        "equal_shards": draw(st.booleans()),
        "rows": subset,
        "block_rows": draw(st.integers(1, 30)),
        "window_rows": draw(st.integers(1, 400)),
    }
    reference = gpuslab.batches(ids, **options)
    expected = [batch[0] for _ in range(3) for batch in reference]
    assert all(len(batch) == options["batch_size"] for batch in expected) or not options["drop_last"]

    ours, seen = gpuslab.batches(ids, x, **options), []
    while ours.epoch < 3:
        seen += itertools.islice(ours, draw(st.integers(len(expected) // 8 + 1, len(expected))))
        if draw(st.booleans()):
            state, ours = json.loads(json.dumps(ours.state_dict())), gpuslab.batches(ids, x, **options)
            ours.load_state_dict(state)
    assert len(seen) == len(expected)
    for (seen_ids, seen_x), rows in zip(seen, expected):
        assert_same(seen_ids, rows)
        assert_same(seen_x, X[rows, 1:])


def test_an_iterator_that_is_kept_adds_no_epoch():
    feed, count = gpuslab.batches(IDS, batch_size=64), 0
    while feed.epoch < 2:
        batches = iter(feed)
        count += len(list(zip(range(len(feed)), batches)))
    assert count == 2 * len(feed)


def test_two_feeds_in_a_zip_stay_in_step():
    first, second = gpuslab.batches(IDS, batch_size=64), gpuslab.batches(-IDS, batch_size=64)
    for epoch in range(1, 4):
        pairs = list(zip(first, second))
        assert (len(pairs), first.epoch, second.epoch) == (len(first), epoch, epoch)
        assert all(np.array_equal(one, -other) for (one,), (other,) in pairs)
        if epoch == 2:
            second.load_state_dict(second.state_dict())


@pytest.mark.parametrize("batch_size", [1, 32, 2000])
@pytest.mark.parametrize(
    "options",
    [
        {"window_rows": 150},
        {"block_rows": 1300, "window_rows": 1400},
        {"window_rows": 150, "rows": np.arange(2800) // 3},
    ],
    ids=["small blocks", "blocks of more than one read", "repeats"],
)
def test_rows_read_straight_into_their_batches(tmp_path, batch_size, options):
    data, ids = sample((2811, 300))[::-1], np.arange(2800)
    (tmp_path / "ids").mkdir()
    arrays = write_npy(tmp_path / "ids", ids), gpuslab.open(write_npy(tmp_path, data))[11:], data[11:, 0]
    batches = gpuslab.batches(*arrays, batch_size=batch_size, **options)
    reference = gpuslab.batches(ids, batch_size=batch_size, **{"block_rows": 1, **options})
    for _ in range(2):
        kept = list(batches)
        rows = ids_of(reference)
        assert ids_of(kept) == rows
        assert_same(np.concatenate([batch[1] for batch in kept]), data[11:][rows])
        assert_same(np.concatenate([batch[2] for batch in kept]), data[11:][rows, 0])


def test_a_file_truncated_in_mid_epoch(tmp_path):
    batches = iter(gpuslab.batches(path := write_npy(tmp_path, sample((3000, 300))), **SMALL))
    next(batches)
    os.truncate(path, 100_000)
    with pytest.raises(gpuslab.GpuslabError, match="truncated"):
        list(batches)


def test_the_order_ignores_the_batch_size():
    assert ids_of(gpuslab.batches(IDS, **SMALL)) == ids_of(gpuslab.batches(IDS, **{**SMALL, "batch_size": 999}))


@pytest.mark.parametrize("row_length", [1000, 70_000], ids=["through a window", "straight into the batch"])
def test_batches_are_the_callers_to_keep(tmp_path, row_length):
    data = sample((200, row_length), "uint8").astype("f4")
    kept = []
    with gpuslab.batches(np.arange(200), write_npy(tmp_path, data), batch_size=20) as batches:
        for number, (rows, x) in enumerate(itertools.chain(*[batches] * 6)):
            assert_same(x, data[rows])
            x += 1
            if number % 3 == 0:
                kept.append((rows[2:], x[2:].T))  # a view alone keeps its memory from being used again
    for rows, x in kept:
        assert_same(x.T, data[rows] + 1)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("first_row", [0, 13])
def test_each_chunk_is_decoded_about_once(tmp_path, shuffle, first_row):
    gpuslab.configure(host_memory=300_000)
    data = gpuslab.open(write_zarr2(tmp_path, sample((20_000, 8)), chunks=(20, 4)))[first_row:]
    batches = gpuslab.batches(data, batch_size=100, shuffle=shuffle, window_rows=1000)
    for _ in batches:
        pass
    assert gpuslab.stats().bytes_read < 1.2 * data.nbytes  # with the next epoch's first windows


def test_data_that_fits_the_window_is_read_once(tmp_path):
    batches = gpuslab.batches(write_npy(tmp_path, X), batch_size=32)
    assert len({np.concatenate([x for (x,) in batches]).tobytes() for _ in range(4)}) == 4
    assert gpuslab.stats().bytes_read == X.nbytes


def test_the_next_epoch_is_read_ahead(tmp_path):
    batches = gpuslab.batches(write_npy(tmp_path, X), **SMALL)
    list(batches)
    wait_for_workers()
    assert gpuslab.stats().bytes_read > X.nbytes


class TestQuality:
    LABELS = np.repeat(np.arange(10), 4000)

    @staticmethod
    def entropy(batches):
        shares = [np.bincount(batch[0]) / len(batch[0]) for batch in batches]
        return np.mean([-(p[p > 0] * np.log(p[p > 0])).sum() for p in shares])

    @pytest.mark.parametrize("chunk_rows", [None, 25, 250], ids=["npy", "160 chunks a window", "16 chunks a window"])
    def test_entropy_on_a_sorted_file(self, tmp_path, chunk_rows):
        x = sample((len(self.LABELS), 4))
        path = write_zarr2(tmp_path, x, chunks=(chunk_rows, 4)) if chunk_rows else write_npy(tmp_path, x)
        ours = self.entropy(gpuslab.batches(self.LABELS, path, batch_size=128, window_rows=4000))
        true = np.random.RandomState(0).permutation(self.LABELS)
        assert ours >= 0.97 * self.entropy([(true[a : a + 128],) for a in range(0, len(true), 128)])

    def test_a_model_learns_as_from_a_true_shuffle(self, tmp_path):
        random = np.random.RandomState(0)
        x = (random.randn(10, 20)[self.LABELS] + 2 * random.randn(len(self.LABELS), 20)).astype("f4")
        path = write_zarr2(tmp_path, x, chunks=(40, 20))  # as many to a window as by default

        def accuracy(batches):
            weights = np.zeros((20, 10))
            for labels, rows in batches:
                p = np.exp(rows @ weights - (rows @ weights).max(1, keepdims=True))
                weights -= 0.05 * rows.T @ (p / p.sum(1, keepdims=True) - np.eye(10)[labels]) / len(rows)
            return ((x @ weights).argmax(1) == self.LABELS).mean()

        def truly_shuffled(seed):
            return [
                (self.LABELS[rows], x[rows]) for rows in np.split(np.random.RandomState(seed).permutation(len(x)), 400)
            ]

        options = {"batch_size": 100, "window_rows": 4000}
        ours = [accuracy(gpuslab.batches(self.LABELS, path, seed=seed, **options)) for seed in range(6)]
        true = [accuracy(truly_shuffled(seed)) for seed in range(6)]
        assert np.mean(ours) > np.mean(true) - 3 * np.std(true)
        assert accuracy(gpuslab.batches(self.LABELS, path, shuffle=False, **options)) < np.mean(true) - 0.05

    @pytest.mark.parametrize("library", ["h5py", "zarr"])
    def test_default_chunks_of_a_large_array_warn_once(self, tmp_path, library):
        import h5py
        import zarr

        shape, path = (37_334, 187_500), str(tmp_path / "unwritten")
        if library == "zarr":
            zarr.open_array(path, mode="w", shape=shape, dtype="f4")
        else:
            with h5py.File(path, "w") as file:
                file.create_dataset("x", shape, "f4", compression="gzip")
        with pytest.warns(gpuslab.GpuslabWarning, match="gpuslab convert") as caught:
            gpuslab.batches(path, batch_size=8), gpuslab.batches(path, batch_size=8)
        assert len(caught) == 1

    def test_full_ignores_chunks(self, tmp_path):
        path = write_zarr2(tmp_path, self.LABELS, chunks=(10_000,))
        assert self.entropy(gpuslab.batches(path, batch_size=128, shuffle="full", window_rows=4000)) > 2.25


class TestShards:
    def test_equal_disjoint_and_read_apart(self, tmp_path):
        path, seen = write_zarr2(tmp_path, np.arange(10_003), chunks=(10,)), []
        for rank in range(4):
            spent = Spent()
            with gpuslab.batches(path, batch_size=32, shard=(rank, 4), window_rows=200) as batches:
                seen.append(ids_of(batches))
                assert len(batches) == 79
            assert spent.bytes_read < 1.3 * 2500 * 8
        assert [len(rows) for rows in seen] == [2500] * 4
        assert len(set().union(*seen)) == 10_000

    def test_every_row_for_evaluation(self):
        shares = [
            gpuslab.batches(IDS, batch_size=32, shuffle=False, shard=(r, 3), equal_shards=False) for r in range(3)
        ]
        assert [row for share in shares for row in ids_of(share)] == list(IDS)

    def test_two_ranks_resume_as_three_and_then_as_one(self):
        seen, state = [], None
        for world, steps in ((2, 5), (3, 2), (1, None)):
            ranks = [gpuslab.batches(IDS, shard=(rank, world), **SMALL) for rank in range(world)]
            for batches in ranks:
                if state:
                    batches.load_state_dict(state)
                seen += ids_of(itertools.islice(batches, steps))
            state = ranks[-1].state_dict()
        assert sorted(seen) == list(IDS)
        fresh = gpuslab.batches(IDS, **SMALL)
        list(fresh)
        assert ids_of(ranks[0]) == ids_of(fresh)


class TestState:
    def test_resuming_reads_only_what_is_left(self, tmp_path):
        path = write_npy(tmp_path, IDS)
        first, resumed = gpuslab.batches(path, **SMALL), gpuslab.batches(path, **SMALL)
        list(itertools.islice(first, 20))
        resumed.load_state_dict(first.state_dict())
        spent = Spent()
        next(iter(resumed))
        assert spent.bytes_read <= IDS[: N - 20 * 32 + 150].nbytes

    def test_on_a_used_object_and_at_an_epochs_end(self):
        batches = gpuslab.batches(IDS, **SMALL)
        for _ in batches:
            at_last_batch = batches.state_dict()
        second = ids_of(batches)
        next(iter(batches))
        batches.load_state_dict(at_last_batch)
        assert (batches.epoch, list(batches), batches.epoch) == (0, [], 1)
        assert ids_of(batches) == second

    def test_follows_the_data_to_another_layout(self, tmp_path):
        (tmp_path / "b").mkdir()
        before = gpuslab.batches(write_zarr2(tmp_path, IDS, chunks=(5,)), batch_size=32, window_rows=200)
        after = gpuslab.batches(write_npy(tmp_path / "b", IDS), batch_size=32)
        next(iter(before))
        after.load_state_dict(before.state_dict())
        assert ids_of(after) == ids_of(before)

    @pytest.mark.parametrize(
        ("arrays", "options", "words"),
        [
            ([X], {"seed": 1}, "seed was 0 and is 1"),
            ([X], {"batch_size": 8}, "batch_size was 32 and is 8"),
            ([X], {"shuffle": False}, "shuffle"),
            ([X], {"window_rows": 99}, "window_rows was 150 and is 99"),
            ([X], {"rows": [1, 2]}, "rows was None"),
            ([X[1:]], {}, r"shape of array 0 was \[1000, 6\] and is \[999, 6\]"),
            ([X + 1], {}, "array 0 holds other values"),
            ([X, X], {}, "number of arrays"),
        ],
    )
    def test_refuses_another_feeds(self, arrays, options, words):
        with pytest.raises(gpuslab.GpuslabError, match=words):
            gpuslab.batches(*arrays, **{**SMALL, **options}).load_state_dict(gpuslab.batches(X, **SMALL).state_dict())

    @pytest.mark.parametrize(
        "change", [{"version": 3}, {"batch": 33}, {"epoch": -1}, {"earlier": [3]}, {"arrays": None}, {"world": "2"}]
    )
    def test_refuses_a_damaged_one_and_stays_as_it_was(self, change):
        batches = gpuslab.batches(X, **SMALL)
        state = batches.state_dict()
        with pytest.raises(gpuslab.GpuslabError):
            batches.load_state_dict({**state, **change})
        assert batches.state_dict() == state

    def test_version_1_still_loads(self):
        batches = gpuslab.batches(IDS, np.arange(N * 600, dtype="f4").reshape(N, 20, 30), batch_size=4, shard=(1, 3))
        batches.load_state_dict(json.loads(STATE_OF_VERSION_1))
        assert (batches.epoch, next(iter(batches))[0].tolist()) == (1, [697, 788, 694, 926])


STATE_OF_VERSION_1 = """
{"version": 1, "epoch": 1, "batch": 9, "world": 2, "earlier": [], "batch_size": 4, "shuffle": true, "seed": 0,
"drop_last": false, "equal_shards": true, "rows": null,
"max_tokens": null, "block_rows": 7, "block_offset": 0, "window_rows":
150, "arrays": [{"shape": [1000], "dtype": "int64", "fingerprint": "6bd7895a64942fb8"}, {"shape": [1000, 20,
30], "dtype": "float32", "fingerprint": "0240e4592fc4e456"}]}
"""


class TestRows:
    @pytest.mark.parametrize(
        "rows", [IDS % 3 == 0, [5, 5, 5, -1, 2], range(0, N, 7), np.s_[10:20]], ids=lambda r: type(r).__name__
    )
    def test_subset(self, rows):
        expected = IDS[list(rows) if isinstance(rows, range) else rows].tolist()
        assert ids_of(gpuslab.batches(IDS, batch_size=4, rows=rows, shuffle=False)) == expected
        assert sorted(ids_of(gpuslab.batches(IDS, rows=rows, **SMALL))) == sorted(expected)

    def test_oversampled_rows_are_spread_over_the_epoch(self):
        rows = np.concatenate([IDS[14:], np.repeat(IDS[:14], 70)])
        for window in np.array_split(ids_of(gpuslab.batches(IDS, rows=rows, **SMALL)), 10):
            assert 0.3 < (window < 14).mean() < 0.7


class TestTransform:
    @staticmethod
    def jitter(ids, x, rng):
        assert threading.current_thread() is not threading.main_thread()
        return ids, (x[:, :2] + rng.random((len(x), 2))).astype("f8")

    def run(self, threads=4, skip=0, **options):
        gpuslab.configure(threads=threads)
        batches = gpuslab.batches(IDS, X, transform=self.jitter, **SMALL, **options)
        list(itertools.islice(batches, skip))
        return [np.concatenate([x - X[ids, :2] for ids, x in batches]) for _ in range(2)]

    def test_batches_keep_their_order_and_their_numbers_when_one_is_overtaken(self):
        def jittered(transform):
            return [x for _, x in gpuslab.batches(IDS, X, transform=transform, shuffle=False, **SMALL)]

        def first_waits_for_second(ids, x, rng):
            assert ids[0] != 32 or overtaken.wait(600)
            result = self.jitter(ids, x, rng)
            if ids[0] == 64:
                overtaken.set()
            return result

        overtaken = threading.Event()
        gpuslab.configure(threads=4)
        assert_same(np.concatenate(jittered(first_waits_for_second)), np.concatenate(jittered(self.jitter)))

    def test_depends_on_epoch_rank_and_batch_only(self):
        first, second = self.run()
        assert (first.shape, first.dtype) == ((N, 2), "f8")
        assert_same(self.run(threads=1), [first, second])
        assert_same(self.run(skip=3)[0], first[96:])
        noises = [first[:32], first[32:64], second[:32], self.run(shard=(1, 2))[0][:32]]
        assert len({noise.round(3).tobytes() for noise in noises}) == 4

    @pytest.mark.timeout(60)
    @pytest.mark.parametrize("threads", [1, 4])
    @pytest.mark.parametrize("how", ["an index", "a reduction", "a feed", "another thread"])
    def test_may_read_another_array(self, tmp_path, threads, how):
        gpuslab.configure(threads=threads, host_memory="4MiB")
        values = sample((300, 1000))
        table = gpuslab.open(write_zarr2(tmp_path, values, chunks=(10, 1000)))

        def look_up(ids, rng):
            if how == "an index":
                return table[::-1][np.arange(300)][299 - ids]
            if how == "a reduction":
                return table.max(0) * 0 + values[ids]
            if how == "a feed":
                inner = gpuslab.batches(table, batch_size=100, shuffle=False, transform=lambda x, rng: x)
                return np.concatenate([x for (x,) in inner])[ids]
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                return pool.submit(np.asarray, table).result()[ids]

        batches = gpuslab.batches(np.arange(300), batch_size=20, shuffle=False, transform=look_up)
        assert_same(np.concatenate([x for (x,) in batches]), values)

    def test_its_error_comes_at_its_batch(self):
        def fail_at_500(ids, rng):
            return ids + 1 // int(ids[0] - 500)

        batches = gpuslab.batches(IDS, batch_size=100, shuffle=False, transform=fail_at_500)
        with pytest.raises(ZeroDivisionError):
            list(batches)
        assert batches.state_dict()["batch"] == 5

    @pytest.mark.parametrize("transform", [lambda x, rng: x[1:], lambda x, rng: None])
    def test_must_keep_the_rows(self, transform):
        with pytest.raises(gpuslab.GpuslabError, match="the batch's 32 rows"):
            list(gpuslab.batches(X, transform=transform, **SMALL))


@pytest.mark.timeout(60)
@pytest.mark.parametrize("chunksize", [None, (260, 1000)])
def test_an_object_that_reads_a_lazy_array(tmp_path, chunksize):
    gpuslab.configure(threads=2, host_memory="8MiB")
    values = sample((2000, 1000))
    table = gpuslab.open(write_zarr2(tmp_path, values, chunks=(10, 1000)))

    class Doubled:
        shape, dtype = values.shape, values.dtype

        def __getitem__(self, rows):
            return np.asarray(table[rows]) * 2

    Doubled.chunksize = chunksize
    batches = gpuslab.batches(Doubled(), batch_size=200, shuffle=False)
    assert_same(np.concatenate([x for (x,) in batches]), values * 2)


@pytest.mark.parametrize("how", ["break", "exception", "close", "drop"])
@pytest.mark.parametrize("name", ["npy", "hdf5, gzip"])
def test_nothing_is_left_behind(tmp_path, how, name):
    path = FORMATS[name](tmp_path, X)
    gc.disable()  # it must not take the collector
    try:
        batches = gpuslab.batches(path, **SMALL)
        if how in ("break", "exception"):
            with contextlib.suppress(KeyError):
                for _ in batches:
                    assert threads_left()
                    if how == "exception":
                        raise KeyError
                    break
            assert threads_left() == []
        else:
            list(batches)
            assert threads_left()
        if how == "close":
            batches.close()
        else:
            del batches
        assert threads_left() == []
        assert str(path) not in [file.path for file in psutil.Process().open_files()]
    finally:
        gc.enable()


def test_a_read_error_loses_no_batch(tmp_path):
    path = write_zarr2(tmp_path, IDS, chunks=(7,))
    intact, seen = (path / "50").rename(tmp_path / "intact"), []
    (path / "50").write_bytes(b"damaged")
    batches = gpuslab.batches(path, **SMALL)
    with pytest.raises(gpuslab.GpuslabError, match="rows 350 to 356"):
        seen.extend(batches)
    intact.rename(path / "50")
    assert ids_of(seen) + ids_of(batches) == ids_of(gpuslab.batches(IDS, **SMALL))


def test_an_array_changed_between_epochs_is_read_anew():
    data = X.copy()
    batches = gpuslab.batches(IDS, data, **SMALL)
    for _ in range(3):
        for rows, x in batches:
            assert_same(x, data[rows])
        data += 1


def test_memory_with_a_billion_rows(tmp_path):
    with open(tmp_path / "sparse.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 16)})
        file.truncate(file.tell() + 64 * 10**9)
    program = """
        import itertools, sys, gpuslab
        before = peak_rss()
        batches = gpuslab.batches(sys.argv[1], batch_size=4096)
        assert sum(len(x) for x, in itertools.islice(batches, 1000)) == 4096000
        print(peak_rss() - before)
    """
    peak = run_python(PEAK_RSS + textwrap.dedent(program), tmp_path / "sparse.npy", GPUSLAB_HOST_MEMORY="128MiB")
    assert int(peak) < (128 + 256) * 2**20


def test_progress_shows_on_a_terminal_only():
    command = python_command("import numpy, gpuslab; list(gpuslab.batches(numpy.arange(50), batch_size=5))")
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "24"], stdin=theirs, check=True)
    subprocess.run(command, stderr=theirs, check=True)
    shown = os.read(ours, 10_000).decode()
    os.close(ours), os.close(theirs)
    assert all(words in shown for words in ("50/50", "rows/s", "% waiting for data"))


@pytest.mark.parametrize(
    ("arrays", "options", "words"),
    [
        ([X, IDS[1:]], {}, r"\(1000, 6\).* has 1000 and .*\(999,\).* has 999"),
        ([], {}, "No array"),
        ([X[:0]], {}, "no batch"),
        ([X], {"batch_size": 1001, "drop_last": True}, "no batch"),
        ([X[:2]], {"shard": (0, 3)}, "no batch"),
        ([X], {"rows": []}, "no batch"),
        ([X], {"batch_size": 0}, "batch_size=0"),
        ([X], {"batch_size": 2.5}, "batch_size=2.5"),
        ([X], {"shard": (2, 2)}, "no such rank"),
        ([X], {"shuffle": "yes"}, "shuffle='yes'"),
        ([X], {"seed": None}, "seed=None"),
        ([X], {"rows": [1000]}, "out of bounds"),
        ([X], {"rows": [True]}, "mask of 1 values"),
        ([X], {"rows": [0.5]}, "row numbers"),
    ],
)
def test_bad_arguments(arrays, options, words):
    with pytest.raises(gpuslab.GpuslabError, match=words):
        gpuslab.batches(*arrays, **{"batch_size": 32, **options})


def test_a_window_too_large_for_host_memory(tmp_path):
    gpuslab.configure(host_memory=X.nbytes // 2)
    with pytest.raises(MemoryError, match="window_rows="):
        gpuslab.batches(write_npy(tmp_path, X), batch_size=32)
