"""Epochs that aren't one pass: weights=, epoch_size= and steps()."""

import hashlib
import itertools
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuslab
from gpuslab.sampling.draws import Draws
from gpuslab.sampling.epoch_sampler import Position
from tests.support import FORMATS, Spent, assert_same, padded, ragged, sample, threads_left, write_hdf5, write_npy
from tests.support.epochs import ids_of

N = 200
IDS = np.arange(N)
WEIGHTS = IDS % 5
BLOCKS = {"block_rows": 7, "window_rows": 60}


def ids(**options):
    return gpuslab.batches(IDS, **{"batch_size": 16, **options})


class TestWeights:
    @pytest.mark.parametrize("size", [50, 40_000])
    def test_counts_are_multinomial(self, size):
        draws, expected = Draws(N, size, WEIGHTS), size * WEIGHTS / WEIGHTS.sum()
        counts = np.array([np.bincount(draws.of_epoch(0, epoch, True), minlength=N) for epoch in range(150)])
        assert not counts[:, WEIGHTS == 0].any()
        errors = (counts - expected)[:, WEIGHTS > 0] / np.sqrt(expected[WEIGHTS > 0])
        assert abs(errors.mean(0)).max() < 0.35
        assert 0.95 < errors.var() < 1.05
        assert 0.7 < counts[:, : N // 2].sum(1).var() / (size / 4) < 1.3

    def test_any_form_and_scale(self, tmp_path):
        path, expected = write_npy(tmp_path, WEIGHTS.astype(">f2")), ids_of(ids(weights=WEIGHTS))
        extremes = [WEIGHTS * 2.0**1021, WEIGHTS * 5e-324, WEIGHTS.astype("uint64") << np.uint64(61)]
        for weights in [path, gpuslab.open(path), WEIGHTS.tolist(), [int(w) << 80 for w in WEIGHTS], *extremes]:
            with np.errstate(all="raise"):
                assert ids_of(ids(weights=weights)) == expected
        assert set(ids_of(ids(weights=IDS == N - 1))) == {N - 1}

    def test_a_later_change_has_no_effect(self):
        weights = WEIGHTS.astype(float)
        batches = ids(weights=weights)
        assert_same(weights, WEIGHTS.astype(float))
        weights[:] = 1
        assert ids_of(batches) == ids_of(ids(weights=WEIGHTS))

    def test_with_rows_and_in_stored_order(self):
        rows = ids_of(ids(weights=WEIGHTS, rows=[9, 5, 1, 1], epoch_size=3000, shuffle=False))
        assert rows == sorted(rows, reverse=True)
        assert np.bincount(rows)[[1, 5, 9]] == pytest.approx([1000, 0, 2000], rel=0.1)
        assert len(ids_of(ids(weights=WEIGHTS, rows=IDS < 30))) == 30

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"weights": WEIGHTS - 1}, "row 0 is -1"),
            ({"weights": np.where(IDS == 7, np.nan, 1)}, "row 7 is nan"),
            ({"weights": np.where(IDS == 7, np.inf, 1)}, "row 7 is inf"),
            ({"weights": WEIGHTS * 0}, "all zero"),
            ({"weights": WEIGHTS, "rows": [0, 5]}, "all zero for the rows"),
            ({"weights": [1, 1], "rows": [0, 5]}, "200 rows, also where rows="),
            ({"weights": WEIGHTS[:, None]}, r"\(200, 1\)"),
            ({"weights": WEIGHTS * 1j}, "real number"),
            ({"weights": 3}, "vector of numbers"),
            ({"weights": [10**400] * N}, "fit float64"),
            ({"epoch_size": 0}, "whole number from 1"),
            ({"epoch_size": 1e3}, "whole number"),
            ({"epoch_size": 10**12}, r"steps\(\)"),
            ({"epoch_size": 5, "rows": []}, "no batch"),
            ({"epoch_size": 5, "drop_last": True}, "no batch"),
        ],
    )
    def test_refusals(self, options, message):
        with pytest.raises(gpuslab.GpuslabError, match=message) as refusal:
            ids(**options)
        assert isinstance(refusal.value, ValueError)

    def test_a_small_file_is_decoded_once_for_all_epochs(self, tmp_path):
        path, spent = write_hdf5(tmp_path, IDS, chunks=(10,), compression="gzip"), Spent()
        gpuslab.configure(threads=1)  # two windows may decode a chunk at the same time
        list(gpuslab.batches(path, batch_size=16, weights=WEIGHTS).steps(100))
        assert spent.bytes_read == IDS.nbytes

    @pytest.mark.parametrize("world", [1, 2])
    def test_a_rare_class_is_mixed_in_and_chunks_are_decoded_about_once(self, tmp_path, world):
        gpuslab.configure(host_memory="1MB")  # too little to remember the chunks
        data, window = np.arange(40_000), 96 * 50
        path, is_rare = write_hdf5(tmp_path, data, chunks=(50,), compression="gzip"), data >= 39_600
        options = {"weights": np.where(is_rare, 100, 1), "window_rows": window, "block_rows": 50}
        spent, epochs = Spent(), 4
        for rank in range(world):
            batches = gpuslab.batches(path, batch_size=1000, shard=(rank, world), **options)
            served = [rows for _ in range(epochs) for (rows,) in batches]
            assert all(0.4 < is_rare[rows].mean() < 0.6 for rows in served)
            assert all(len(set(rows[is_rare[rows]])) > 200 for rows in served)
        assert spent.bytes_read < 1.35 * epochs * data.nbytes


class TestEpochSize:
    @pytest.mark.parametrize("size", [1, 70, 400, 530])
    def test_rows_take_turns(self, size):
        batches, counts = ids(epoch_size=size, batch_size=100, **BLOCKS), np.zeros(N, int)
        for epoch in range(1, 8):
            counts += np.bincount(ids_of(batches), minlength=N)
            assert (counts.sum(), np.ptp(counts) <= 1) == (epoch * size, True)

    def test_each_pass_is_another(self):
        batches = ids(epoch_size=N // 2)
        assert len({frozenset(ids_of(batches)) for _ in range(6)}) == 6

    def test_in_stored_order(self):
        assert ids_of(ids(epoch_size=4, rows=[7, 3, 5], shuffle=False).steps(3)) == [7, 3, 5] * 4

    def test_of_all_rows_is_a_plain_epoch(self):
        assert ids_of(ids(epoch_size=N)) == ids_of(ids())

    def test_a_few_of_very_many_rows_are_a_uniform_sample(self):
        zeros = np.broadcast_to(np.uint8(0), 10**12)
        batches = gpuslab.batches(zeros, batch_size=100, epoch_size=10**4, block_rows=10**4, window_rows=1000)
        requests = batches._sampler.requests(Position(10**15), 0, int)
        rows = np.concatenate([request.rows for request in itertools.islice(requests, 10)])
        assert len(set(rows // 10**4)) > 9990
        assert abs(np.bincount(rows // 10**11) - 1000).max() < 120
        assert len(ids_of(batches)) == 10**4


OPTIONS = st.fixed_dictionaries(
    {
        "weights": st.sampled_from([None, WEIGHTS, np.where(IDS > 190, 100, 1)]),
        "epoch_size": st.integers(5, 500),
        "rows": st.sampled_from([None, IDS[::-3] // 2]),
        "shuffle": st.booleans(),
        "seed": st.integers(0, 3),
        "block_rows": st.integers(1, 30),
        "window_rows": st.sampled_from([20, 100, 600]),
    }
)


@given(OPTIONS, st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=3), st.integers(1, 4))
def test_ranks_of_any_number_serve_the_epochs_draws(options, runs, last_world):
    whole = ids(**options)
    ids_of(whole)
    state, served = {**ids(equal_shards=False, **options).state_dict(), "epoch": 1}, []
    for world, n_batches in [*runs, (last_world, None)]:
        ranks = [ids(shard=(rank, world), equal_shards=False, **options) for rank in range(world)]
        for each in ranks:
            each.load_state_dict(state)
            served += ids_of(itertools.islice(each, n_batches))
        if (state := json.loads(json.dumps(ranks[0].state_dict())))["epoch"] > 1:
            break
    assert sorted(served) == sorted(ids_of(whole))


@given(OPTIONS, st.integers(0, 40))
def test_steps_are_the_plain_loops_batches_and_resume(options, n):
    plain, first, resumed = (ids(**options) for _ in range(3))
    expected = list(itertools.islice((batch for _ in itertools.count() for batch in plain), n + 9))
    assert ids_of(first.steps(n)) == ids_of(expected[:n])
    assert first.epoch == n // len(first)
    resumed.load_state_dict(first.state_dict())
    for each in pickle.loads(pickle.dumps(first)), first, resumed:
        assert ids_of(each.steps(9)) == ids_of(expected[n:])


@pytest.mark.parametrize("name", ["npy", "hdf5, gzip", "chunked shards", "zarr 2, order F"])
@pytest.mark.parametrize("shuffle", [True, False, "full"])
def test_values_follow_their_rows(tmp_path, name, shuffle):
    data = sample((N, 300))
    sizes = BLOCKS if shuffle is True else {}
    options = {"batch_size": 16, "weights": WEIGHTS, "epoch_size": 250, "shuffle": shuffle, **sizes}
    for rows, values in gpuslab.batches(IDS, FORMATS[name](tmp_path, data), **options).steps(35):
        assert_same(values, data[rows])


def test_a_state_is_refused_under_other_draws():
    kinds = [
        {},
        {"weights": WEIGHTS},
        {"weights": WEIGHTS + 1},
        {"epoch_size": 50},
        {"weights": WEIGHTS, "epoch_size": 50},
    ]
    for saved, other in itertools.permutations(kinds, 2):
        with pytest.raises(ValueError, match=r"(weights|epoch_size) was"):
            ids(**other).load_state_dict(ids(**saved).state_dict())


def test_the_orders_are_a_promise():
    assert ids_of(ids(weights=WEIGHTS, epoch_size=4).steps(2)) == [178, 47, 78, 179, 16, 183, 197, 38]
    assert ids_of(ids(epoch_size=4, seed=1).steps(2)) == [137, 158, 148, 165, 151, 194, 142, 79]
    many, found = np.arange(100_000), hashlib.sha256()
    for options in {"weights": np.where(many > 99_000, 100, many % 3 / 7)}, {"epoch_size": 70_000}:
        batches = gpuslab.batches(many, batch_size=10_000, block_rows=100, window_rows=9600, shard=(1, 2), **options)
        found.update(str(ids_of(batches.steps(8))).encode())
    assert found.hexdigest()[:16] == "2f9317fb17995fa0"


@pytest.mark.parametrize("sizes", [{"batch_size": 8, "drop_last": True}, {"max_tokens": 100}])
@pytest.mark.parametrize("shuffle", [True, False, "full"])
def test_sequences(sizes, shuffle):
    items = ragged(IDS % 23 + 1, (2,))
    options = {"weights": WEIGHTS, "rows": IDS[50:], "epoch_size": 160, "shuffle": shuffle}
    batches, dense = gpuslab.batches(IDS, gpuslab.sequences(items), **options, **sizes), ids(**options)
    for _ in range(2):
        epoch = list(batches)
        assert (len(epoch), sorted(ids_of(epoch))) == (len(batches), sorted(ids_of(dense)))
        for rows, values, mask in epoch:
            assert_same(values, padded([items[row] for row in rows])[0])
            assert mask.size <= sizes.get("max_tokens", np.inf)
    assert ids_of(pickle.loads(pickle.dumps(batches))) == ids_of(batches)


class TestSteps:
    @pytest.mark.parametrize("how", ["to its end", "islice", "held"])
    def test_a_plain_loop_after_an_epochs_last_batch_is_the_next_epoch(self, how):
        batches, plain, resumed = ids(), ids(), ids()
        steps = batches.steps(len(batches) if how == "to its end" else None)
        assert ids_of(steps if how == "to its end" else itertools.islice(steps, len(batches))) == ids_of(plain)
        if how != "held":
            del steps
            assert batches.epoch == 1
        resumed.load_state_dict(batches.state_dict())
        assert ids_of(batches) == ids_of(resumed) == ids_of(plain)
        assert batches.epoch == 2

    def test_nothing_is_read_twice(self, tmp_path):
        path, calls = write_npy(tmp_path, IDS), []
        batches = gpuslab.batches(path, batch_size=64, transform=lambda x, rng: calls.append(x.tobytes()) or x)
        for _ in range(10):
            assert len(list(batches.steps(3))) == 3
            assert threads_left()
        batches.close()
        assert len(calls) == len(set(calls)) >= 30

    def test_leaving_stops_the_workers(self, tmp_path):
        batches = gpuslab.batches(write_npy(tmp_path, IDS), batch_size=64)
        assert len(list(itertools.islice(batches.steps(), 9))) == 9
        assert threads_left() == []

    def test_single_batches_keep_their_reader_from_the_second_on(self, tmp_path):
        path = write_hdf5(tmp_path, IDS, chunks=(5,), compression="gzip")
        batches, spent = gpuslab.batches(path, batch_size=16), Spent()
        served = [next(iter(batches))]
        assert threads_left() == []
        served += [next(iter(batches)) for _ in range(10)]
        assert spent.bytes_read <= 3 * IDS.nbytes  # by two readers, and for the next epoch
        assert ids_of(served) == ids_of(ids().steps(11))

    def test_one_progress_bar(self, capsys):
        list(ids(progress=True).steps(30))
        shown = capsys.readouterr().err
        assert ("30/30" in shown, shown.count("\n")) == (True, 1)

    @pytest.mark.parametrize("n", [-1, 2.5, True])
    def test_a_bad_count_is_refused_at_once(self, n):
        with pytest.raises(ValueError, match="whole number"):
            ids().steps(n)
