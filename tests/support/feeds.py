"""Data for feeds, and the check that a feed serves what `batches` does."""

import itertools

import numpy as np
import pytest

from tests.support import (
    assert_same,
    read_only,
    sample,
)
from tests.support.framework import theano

N = 1000
X = read_only(sample((N, 6)))
IDS = read_only(np.arange(N))
SMALL = {"batch_size": 32, "block_rows": 7, "window_rows": 150}
BUDGETS = pytest.mark.parametrize("memory", [1100, 20_000, 100_000], ids=["one batch", "streams", "fits"])


def reader(feed, **options):
    return theano.function([feed.index], list(feed.batch), **options)


def assert_serves(feed, expected, read=None):
    read = read or reader(feed)
    for i, arrays in itertools.zip_longest(feed, expected):
        for actual, wanted in zip(read(i), arrays):
            assert_same(actual, wanted)
        assert_same(feed.rows(i), arrays[0])
