"""A sparse matrix is a dense one in a graph."""

import pickle

import numpy as np
import pytest

import gpuslab
from tests.support import assert_same
from tests.support.feeds import SMALL, assert_serves
from tests.support.framework import T, theano
from tests.support.sparse_files import SOURCES, matrix

pytestmark = pytest.mark.graph

M = matrix(dtype="int16")
DENSE, IDS = M.toarray().astype("float32"), np.arange(300)


@pytest.mark.parametrize("memory", [12_000, 200_000], ids=["streams", "fits"])
@pytest.mark.parametrize("name", ["h5ad, gzip", "shards", "in RAM"])
def test_load_and_feed(tmp_path, name, memory):
    gpuslab.configure(memory=memory)
    x, i = gpuslab.load(SOURCES[name](tmp_path, M), dtype="float32"), T.lscalar()
    rows = theano.function([i], x[i * 20 : (i + 1) * 20])
    assert_same(np.concatenate([np.array(rows(k)) for k in range(15)]), DENSE)
    assert_same(pickle.loads(pickle.dumps(rows))(3), DENSE[60:80])
    assert_serves(gpuslab.Feed(IDS, x, **SMALL), gpuslab.batches(IDS, DENSE, **SMALL))


def test_batches_of_columns(tmp_path):
    x, i = gpuslab.load(SOURCES["npz"](tmp_path, M), dtype="float32"), T.lscalar()
    assert_same(theano.function([i], x[:, i * 4 : (i + 1) * 4])(2), DENSE[:, 8:12])


def test_a_borrowed_matrix_is_followed_and_a_copy_is_not():
    values, i = M.astype("float32"), T.lscalar()
    lent, copied = gpuslab.load(values, borrow=True), gpuslab.load(values, borrow=False)
    read = theano.function([i], [x[i * 20 : (i + 1) * 20] for x in (lent, copied)])
    read(1)
    values.data = values.data * 2
    assert_same(np.stack(read(1)), np.stack([2 * DENSE[20:40], DENSE[20:40]]))
