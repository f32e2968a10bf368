import json

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuslab
from tests.support import FORMATS, Spent, assert_same, examples, padded, ragged


def variable_length(folder, items):
    with h5py.File(folder / "ragged.h5", "w") as file:
        dataset = file.create_dataset("x", (len(items),), h5py.vlen_dtype(items[0].dtype))
        for number, item in enumerate(items):
            dataset[number] = item
    return folder / "ragged.h5"


def by_lengths(items):
    return gpuslab.sequences(np.concatenate(items), lengths=list(map(len, items)))


LENGTHS = np.array([3, 0, 7, 1, 20, 2, 2, 9])
EDGES = np.append(0, np.cumsum(LENGTHS))
WAYS = {
    "a list": lambda folder, items: gpuslab.sequences(items),
    "lengths": lambda folder, items: by_lengths(items),
    "edges": lambda folder, items: gpuslab.sequences(np.concatenate(items), offsets=EDGES),
    "starts": lambda folder, items: gpuslab.sequences(np.concatenate(items), offsets=EDGES[:-1].astype("uint64")),
    "both, out of order": lambda folder, items: gpuslab.sequences(
        np.concatenate(items[::-1]), offsets=EDGES[-1] - EDGES[1:], lengths=LENGTHS
    ),
    "variable length": lambda folder, items: gpuslab.sequences(variable_length(folder, items)),
    "open variable length": lambda folder, items: gpuslab.sequences(
        h5py.File(variable_length(folder, items))["x"], lengths=LENGTHS
    ),
    **{
        name: lambda folder, items, write=write: gpuslab.sequences(
            write(folder, np.concatenate(items)), lengths=LENGTHS
        )
        for name, write in FORMATS.items()
    },
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_give_them(tmp_path, way):
    items = ragged(LENGTHS, () if "variable" in way else (3,))
    sequences = WAYS[way](tmp_path, items)
    assert_same(sequences.lengths, LENGTHS)
    for got, item in zip([*sequences, *sequences[::-3], sequences[-1]], [*items, *items[::-3], items[-1]]):
        assert_same(got, item)
    assert_same(sequences[2, ...], items[2])
    ((batch, mask),) = gpuslab.batches(sequences, batch_size=8, shuffle=False)
    assert_same(batch, padded(items)[0])
    assert_same(mask, padded(items)[1])


@settings(max_examples=examples(150))
@given(st.data())
def test_any_settings_against_numpy(data):
    n = data.draw(st.integers(24, 200))
    random = np.random.RandomState(data.draw(st.integers(0, 9)))
    source, target = (ragged(random.lognormal(2, 0.8, n).astype(int), shape) for shape in ((2,), ()))
    options = {
        "batch_size": data.draw(st.integers(1, 4)),
        "shuffle": data.draw(st.sampled_from([True, False, "full"])),
        "max_tokens": data.draw(st.sampled_from([None, 200])),
        "time_major": data.draw(st.booleans()),
        "rows": data.draw(st.sampled_from([None, np.arange(n)[::-2]])),
    }
    world, served = data.draw(st.integers(1, 3)), []
    for rank in range(world):
        arrays = by_lengths(source), np.arange(n), gpuslab.sequences(target)
        batches = gpuslab.batches(*arrays, shard=(rank, world), equal_shards=False, **options)
        epoch = list(batches)
        assert len(epoch) == len(batches)
        for *first, rows, second, second_mask in epoch:
            expected = [
                a for items in (source, target) for a in padded([items[r] for r in rows], options["time_major"])
            ]
            for got, wanted in zip([*first, second, second_mask], expected):
                assert_same(got, wanted)
            assert len(rows) <= options["batch_size"]
            assert max(first[1].size, second_mask.size) <= (options["max_tokens"] or np.inf)
            served += rows.tolist()
    assert sorted(served) == sorted(range(n) if options["rows"] is None else options["rows"])


def numbered(lengths, **options):
    sequences = gpuslab.sequences(np.zeros(lengths.sum(), "uint8"), lengths=lengths)
    return gpuslab.batches(sequences, np.arange(len(lengths)), **options)


@pytest.mark.parametrize("sigma", [0.4, 1.0])
@pytest.mark.parametrize("options", [{"batch_size": 32}, {"batch_size": 128}, {"max_tokens": 20_000}])
@pytest.mark.parametrize("n", [2000, 20_000])
def test_padding_on_log_normal_lengths(sigma, options, n):
    lengths = np.random.RandomState(0).lognormal(4, sigma, n).astype(int) + 1
    batches, spent = numbered(lengths, **options), Spent()
    first, second = list(batches), list(batches)
    assert sum(mask.size for _, mask, _ in first) < 1.1 * lengths.sum()
    assert spent.bytes_read < 3.1 * (lengths.sum() + 8 * n)  # two epochs, and the start of a third
    together = {frozenset(rows) for *_, rows in first} & {frozenset(rows) for *_, rows in second}
    assert sum(len(rows) for rows in together if len(rows) < n / 20) < n / 10  # a huge batch may hold whole lengths
    assert abs(np.corrcoef(range(len(first)), [np.log(mask.shape[1]) for _, mask, _ in first])[0, 1]) < 0.7


def test_the_order_is_pinned():
    batches = numbered(np.arange(12) % 3 + 50, batch_size=4, seed=3)
    assert [[rows.tolist() for *_, rows in batches] for _ in range(2)] == [
        [[10, 5, 1, 2], [7, 4, 11, 8], [6, 9, 0, 3]],
        [[0, 1, 8, 4], [5, 7, 2, 11], [3, 6, 10, 9]],
    ]


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"max_tokens": 900}, {"shuffle": "full"}])
def test_no_batch_exceeds_what_is_known_beforehand(options):
    batches = numbered(np.random.RandomState(1).lognormal(4, 0.6, 505).astype(int), batch_size=8, **options)
    known = {(rows, length) for rows, (length,) in zip(*batches._sampler.buckets.extents())}
    dropped = set()
    for _ in range(12):
        epoch = list(batches)
        assert all(any(len(m) == rows and m.shape[1] <= length for rows, length in known) for _, m, _ in epoch)
        dropped |= set(range(505)) - {row for *_, rows in epoch for row in rows}
    assert len(dropped) > 6 if "drop_last" in options else not dropped


@pytest.mark.parametrize("shuffle", [True, False])
def test_resuming_with_other_ranks(shuffle):
    lengths = np.random.RandomState(2).randint(1, 60, 400)
    options = {"max_tokens": 200, "shuffle": shuffle}
    served = []
    for rank in range(2):
        batches = numbered(lengths, shard=(rank, 2), **options)
        list(batches)
        served += [rows for _, (*_, rows) in zip(range(5), batches)]
    state = json.loads(json.dumps(batches.state_dict()))
    counts = set()
    for rank in range(3):
        resumed = numbered(lengths, shard=(rank, 3), **options)
        resumed.load_state_dict(state)
        rest = [rows for *_, rows in resumed]
        served += rest
        counts.add(len(rest))
    assert len(counts) == 1
    assert len(set(np.concatenate(served))) == sum(map(len, served))
    assert len(served) > len(numbered(lengths, **options)) - 3
    with pytest.raises(ValueError, match="other values"):
        numbered(lengths[::-1], **options).load_state_dict(state)


def test_a_transform_sees_the_padded_batch():
    items = ragged(LENGTHS, (3,))
    options = {"batch_size": 8, "shuffle": False, "time_major": True}
    ((batch,),) = gpuslab.batches(by_lengths(items), transform=lambda x, mask, rng: x + mask[..., None], **options)
    x, mask = padded(items, time_major=True)
    assert_same(batch, x + mask[..., None])


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: numbered(LENGTHS, max_tokens=8), r"2 of .* number 4 has 20 elements.*rows=sequences.lengths <= 8"),
        (lambda: numbered(LENGTHS, max_tokens=20, drop_last=True, batch_size=2), "none is short"),
        (lambda: numbered(LENGTHS), "batch_size"),
        (lambda: numbered(LENGTHS, batch_size=8, shard=(0, 2)), "no batch"),
        (lambda: gpuslab.batches(np.zeros(5), max_tokens=5), "for sequences"),
        (lambda: gpuslab.batches(gpuslab.sequences([[1], [2]]), np.zeros(3), batch_size=1), "same number of rows"),
        (lambda: gpuslab.sequences(np.zeros(9)), "lengths= or offsets="),
        (lambda: gpuslab.sequences(np.zeros(9), lengths=[4, 4]), "add up to 8"),
        (lambda: gpuslab.sequences(np.zeros(9), lengths=[10, -1]), "whole numbers"),
        (lambda: gpuslab.sequences(np.zeros(9), offsets=[4, 9]), "rise from 0"),
        (lambda: gpuslab.sequences(np.zeros(9), offsets=[0, 12]), "rise from 0"),
        (lambda: gpuslab.sequences(np.zeros(9), offsets=[0, 4], lengths=[4, 6]), "Sequence 1 ends past"),
        (lambda: gpuslab.sequences([np.zeros((2, 3)), np.zeros((2, 1))]), "first axis only"),
        (lambda: gpuslab.sequences([[1], [300]], dtype="int8")[1], "Row 1 .* 300"),
    ],
)
def test_bad_arguments(make, words):
    with pytest.raises(gpuslab.GpuslabError, match=words):
        make()


def test_wrong_lengths_for_a_variable_length_dataset(tmp_path):
    sequences = gpuslab.sequences(variable_length(tmp_path, ragged([2, 3], ())), lengths=[2, 1])
    with pytest.raises(gpuslab.GpuslabError, match="Sequence 1"):
        sequences[1]
