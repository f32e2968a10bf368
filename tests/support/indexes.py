"""Drawn indexes of arrays that are read in parts."""

import numpy as np
import pytest

import gpuslab
from gpuslab.array import points
from gpuslab.columns import points as boxes
from gpuslab.columns import read_jobs
from gpuslab.sources import regions
from gpuslab.sources.formats import npz
from tests.support import (
    assert_same,
)


def random_index(random, shape):
    n_points, index = random.randint(1, 9), []
    for length in shape:
        kind = random.choice(["all", "slice", "slice", "slice", "integer", "vector"])
        start, stop = (None if random.rand() < 0.4 else random.randint(-length, length) for _ in range(2))
        index.append(
            {
                "all": slice(None),
                "slice": slice(start, stop, random.choice([1, 1, 2, 7, -1, -3])),
                "integer": random.randint(-length, length),
                "vector": random.randint(-length, length, (2, 1) if random.rand() < 0.2 else n_points),
            }[kind]
        )
    if random.rand() < 0.3:
        index.insert(random.randint(len(index)), [None, Ellipsis][random.randint(2)])
    return tuple(index)


def check_random_indexes(array, expected, seed, count):
    random = np.random.RandomState(seed)
    for _ in range(count):
        lazy, values = array, expected
        if random.rand() < 0.3:
            lazy, values = gpuslab.open(lazy, dtype="float64"), values.astype("float64")
        if random.rand() < 0.3:
            lazy, values = lazy[::-1, 1:, ::-2], values[::-1, 1:, ::-2]
        index = random_index(random, values.shape)
        assert_same(lazy[index], values[index])


@pytest.fixture
def small_limits(monkeypatch):
    """So that small arrays are cut as huge ones are."""
    monkeypatch.setattr(regions, "TILE_BYTES", 3000)
    monkeypatch.setattr(regions, "MAPPED", regions.Costs(40, 16))
    monkeypatch.setattr(regions, "ON_DISK", regions.Costs(40, 16))
    monkeypatch.setattr(regions, "ON_A_SERVER", regions.Costs(500, 3000))
    monkeypatch.setattr(read_jobs, "TILE_BYTES", 3000)
    monkeypatch.setattr(read_jobs, "_LARGEST_WHOLE_ROW_BYTES", 64)
    for module in (points, boxes):
        monkeypatch.setattr(module, "WIDEST_BOX", 200)
        monkeypatch.setattr(module, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(npz, "_LARGEST_WHOLE_ROW", 1000)
    monkeypatch.setattr(npz, "MiB", 1000)


SMALL = np.arange(7 * 9 * 11 * 13, dtype="float32").reshape(7, 9, 11, 13)
