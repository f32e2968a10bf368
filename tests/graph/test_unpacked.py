"""A variable and a feed over packed values."""

import pickle

import h5py
import numpy as np
import pytest

import gpuslab
from tests.support import assert_same, sample, write_hdf5
from tests.support.framework import T, theano

pytestmark = pytest.mark.graph

STORED = sample((60, 40), "int16")
MEANT = np.where(STORED == 7, np.nan, STORED * 0.5).astype("float32")


@pytest.mark.parametrize("options", [{}, {"chunks": (7, 9)}], ids=["flat", "chunked"])
def test_batches_along_both_axes_a_pickle_and_a_feed(tmp_path, options):
    with h5py.File(path := write_hdf5(tmp_path, STORED, **options), "a") as file:
        file["group/x"].attrs.update(scale_factor=np.float32(0.5), _FillValue=np.int16(7))
    x, i = gpuslab.load(path, unpack=True, memory=4000), T.lscalar()
    for batch, expected in [(x[i : i + 5], MEANT[3:8]), (x[:, i : i + 2], MEANT[:, 3:5])]:
        assert_same(theano.function([i], batch)(3), expected)
    assert_same(pickle.loads(pickle.dumps(x)).get_value(), MEANT)
    with gpuslab.Feed(gpuslab.open(path, unpack=True), np.arange(60), batch_size=8) as feed:
        read = theano.function([feed.index], list(feed.batch))
        for values, rows in map(read, feed):
            assert_same(values, MEANT[np.asarray(rows)])
