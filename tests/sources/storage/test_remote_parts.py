"""Parts of rows, further arrays and checksums of npy and npz files behind a URL."""

import numpy as np
import pytest

import gpuslab
from tests.servers import WebServer
from tests.support import Spent, assert_same, examples, write_hdf5, write_npy, write_npz
from tests.support.indexes import SMALL, check_random_indexes, small_limits  # noqa: F401
from tests.support.numpy_files import X, damaged, epoch, names_in, refusal_of, saved, written

pytestmark = pytest.mark.servers


@pytest.fixture
def server(tmp_path):
    with WebServer(tmp_path) as server:
        yield server


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("order", "CF")
def test_any_index_gives_numpys_values(tmp_path, server, order):
    write_npy(tmp_path, np.asarray(SMALL, order=order))
    check_random_indexes(gpuslab.open(f"{server.url}/data.npy"), SMALL, 0, examples(40))


@pytest.mark.parametrize("write", [write_npy, write_npz, write_hdf5])
def test_a_corner_takes_a_few_small_requests(tmp_path, server, write):
    expected = np.resize(X, (2, 8, 512, 512))
    array = gpuslab.open(f"{server.url}/{write(tmp_path, expected).name}")
    requests, spent = [], Spent()
    server.sent, server.fault = 0, requests.append
    assert_same(array[1, :4, :16, :16], expected[1, :4, :16, :16])
    assert server.sent == spent.bytes_read < 4 * 16 * 2048
    assert len(requests) <= 8


def test_saved_twice(tmp_path, server):
    written(tmp_path / "x.npy", saved(X[:200], X[200:]))
    assert_same(gpuslab.open(names_in(refusal_of(f"{server.url}/x.npy"))[0]), X)


@pytest.mark.parametrize("read", [np.asarray, epoch])
@pytest.mark.parametrize("order", "CF")
def test_checksum(tmp_path, server, read, order):
    path = write_npz(tmp_path, np.asarray(np.resize(X, (2000, 300)), order=order))
    read(gpuslab.open(f"{server.url}/data.npz"))
    assert server.sent < 1.2 * path.stat().st_size
    with pytest.raises(gpuslab.GpuslabError, match="checksum"):
        read(gpuslab.open(f"{server.url}/{damaged(path).name}"))
