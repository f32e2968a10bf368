"""The order of rows, without any I/O."""

import hashlib
import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuslab.columns.column import RowLocality
from gpuslab.sampling.order import Blocking, Order, default_blocking
from gpuslab.sampling.permutations import permuted, shuffled, spread
from gpuslab.sampling.shares import split_epoch
from gpuslab.sampling.streams import stream_of
from tests.support import examples


def order_of(n_rows, block=1, window=2**20, offset=0, subset=None, shuffle=True, seed=0, equal=True):
    return Order(n_rows, subset, shuffle, seed, Blocking(block, offset, window), equal)


def served(split, rank=0, start=0, stop=None):
    stop = split.size(rank) if stop is None else min(stop, split.size(rank))
    return [row for window in split.buffers(rank, start, stop) for row in window.tolist()]


@pytest.mark.parametrize("length", [1, 2, 3, 7, 64, 1000, 65537, 200_001])
@pytest.mark.parametrize("permutation", [permuted, spread])
def test_permutations_are_bijections(permutation, length):
    assert np.array_equal(np.sort(permutation(np.arange(length), length, 5)), np.arange(length))


def test_a_window_is_shuffled_uniformly():
    _, counts = np.unique([shuffled(4, key) for key in range(4800)], axis=0, return_counts=True)
    assert len(counts) == 24
    assert ((counts - 200) ** 2 / 200).sum() < 50  # chi-squared with 23 degrees of freedom, at 0.1%


def test_a_long_permutation_does_not_keep_neighbours_near():
    n = 300_000
    tenths = permuted(np.arange(n), n, 1) * 10 // n
    for before in (np.arange(n - 1) * 10 // n, tenths[:-1]):
        counts = np.bincount(before * 10 + tenths[1:])
        assert ((counts - n / 100) ** 2 / (n / 100)).sum() < 127  # 81 degrees of freedom, at 0.1%


@given(st.integers(64, 5000), st.integers(0, 2**64 - 1), st.data())
def test_any_run_of_blocks_covers_the_file(length, key, data):
    start = data.draw(st.integers(0, length - 64))
    quarters = np.bincount(spread(np.arange(start, start + 64), length, key) * 4 // length, minlength=4)
    assert quarters.min() >= 14


@st.composite
def orders(draw):
    n_rows, block, shuffle = draw(st.integers(1, 300)), draw(st.integers(1, 20)), draw(st.booleans())
    subset = draw(st.none() | st.lists(st.integers(0, 99), min_size=n_rows, max_size=n_rows).map(np.sort))
    window, offset = draw(st.integers(1, 80)), draw(st.integers(0, block - 1))
    return order_of(n_rows, block, window, offset, subset, shuffle, draw(st.integers(0, 9)), draw(st.booleans()))


@given(
    orders(),
    st.integers(0, 50),
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 40)), max_size=3),
    st.integers(1, 5),
)
@settings(max_examples=examples(400))
def test_every_row_once_however_the_ranks_change(order, epoch, earlier, world):
    rows = []
    for stage, (earlier_world, taken) in enumerate(earlier):
        split = split_epoch(order, epoch, earlier_world, earlier[:stage])
        rows += [row for rank in range(earlier_world) for row in served(split, rank, stop=taken)]
    split = split_epoch(order, epoch, world, earlier)
    shares = [served(split, rank) for rank in range(world)]
    left_over = split.left_over().tolist()

    expected = range(order.n_rows) if order.subset is None else order.subset
    assert sorted(itertools.chain(rows, *shares, left_over)) == list(expected)
    assert max(map(len, shares)) - min(map(len, shares)) <= (not order.equal_shards)
    assert len(left_over) < (world if order.equal_shards else 1)


@given(orders(), st.data())
def test_starting_anywhere_gives_the_same_rows(order, data):
    split, start = split_epoch(order, 3, 1), data.draw(st.integers(0, order.n_rows))
    assert served(split, start=start) == served(split)[start:]


def test_a_long_stream_is_the_same_in_any_parts():
    order, random = order_of(30_001, block=3, offset=1), np.random.default_rng(0)
    whole, stream = stream_of(order, 0, 1).rows(0, order.n_rows), stream_of(order, 0, 1)
    for start in [*range(0, order.n_rows, 700), *random.integers(order.n_rows, size=50).tolist()]:
        stop = min(start + 700, order.n_rows)
        assert stream.rows(start, stop).tolist() == whole[start:stop].tolist()


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_rows_left_over_change(shuffle):
    order = order_of(1003, block=10, window=200, shuffle=shuffle)
    assert len({tuple(split_epoch(order, epoch, 4).left_over()) for epoch in range(10)}) == 10


def test_seed_and_epoch_are_hashed_not_added():
    epochs = [served(split_epoch(order_of(50, seed=seed), epoch, 1)) for seed in range(3) for epoch in range(3)]
    assert len(set(map(tuple, epochs))) == 9


def test_ten_billion_rows_need_no_index():
    tracemalloc.start()
    split = split_epoch(order_of(10**10, block=83, window=20_000), 0, 1024, earlier=[(1000, 12_345)])
    window = next(split.buffers(1023, 5_000_000, 6_000_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(np.unique(window)) == len(window) > 0
    assert peak < 4 * 2**20


class TestThePromise:
    """A seed's order is the same in every release. If one of these fails, the code is wrong and not the test."""

    def test_first_rows(self):
        assert served(split_epoch(order_of(10), 0, 1)) == [1, 0, 7, 8, 9, 5, 4, 3, 2, 6]

    @pytest.mark.parametrize(
        ("order", "epoch", "rank", "world", "earlier", "digest"),
        [
            (order_of(1000), 0, 0, 1, [], "debcef38a976f348"),
            (order_of(10**9, seed=2**40), 7, 0, 1, [], "4282725e7ed91624"),
            (order_of(10**9, block=83, window=3000), 1, 5, 8, [], "b4626cd81bf8f94c"),
            (order_of(1003, block=10, window=200, offset=3), 2, 1, 3, [(2, 64)], "dee146760fa725da"),
            (order_of(1003, shuffle=False), 2, 2, 4, [], "6d5eeea1a6130ebb"),
            (order_of(1003, block=10, window=200, equal=False), 0, 0, 4, [], "df88843db1e8f3ee"),
            (order_of(600, block=10, window=200, subset=np.arange(600) ** 2 // 400), 0, 0, 1, [], "1f186c0b92b54f68"),
        ],
    )
    def test_orders(self, order, epoch, rank, world, earlier, digest):
        rows = served(split_epoch(order, epoch, world, earlier), rank, stop=5000)
        assert hashlib.sha256(str(rows).encode()).hexdigest()[:16] == digest

    @pytest.mark.parametrize(
        ("layouts", "n_rows", "world", "expected"),
        [
            ([(3136, 1, 0, False), (4, 1, 0, True)], 10**6, 1, (83, 0, 21372)),
            ([(3136, 1, 0, True)], 10**6, 1, (1, 0, 21399)),
            ([(3136, 334, 5, False), (4, 50_000, 0, False)], 10**6, 1, (334, 5, 32064)),
            ([(3136, 1000, 0, False)], 10**6, 1, (1000, 0, 64198)),
            ([(3136, 334, 0, False)], 10_000, 1, (1, 0, 32064)),
            ([(3136, 334, 0, False)], 10_000, 2, (334, 0, 32064)),
            ([(750_000, 1, 0, False)], 37_334, 1, (1, 0, 96)),
            ([(750_000, 584, 0, False)], 37_334, 1, (268, 0, 268)),
            ([(2, 1, 0, False)], 10**9, 1, (4096, 0, 1048576)),
        ],
    )
    def test_default_blocks_and_windows(self, layouts, n_rows, world, expected):
        assert default_blocking([RowLocality(*each) for each in layouts], n_rows, world, None, None) == expected
