"""Scattered points of a volume read and upload only themselves."""

import pickle

import numpy as np
import pytest

import gpuslab
from tests.support import FORMATS, Spent, assert_same, sample, slow, write_npy
from tests.support.framework import T, scan, theano

pytestmark = pytest.mark.graph

V = sample((12, 20, 30, 4))
MASK = sample((12, 20, 30), "int16")
I, J, K = POINTS = np.array([[3, -1, 3, 0, -8, 7], [5, 8, 5, -9, 0, -1], [9, -10, 9, 0, 7, 2]])  # noqa: E741
POINT_BYTES = V[0, 0, 0].nbytes

# Each takes the volume and three vectors. The number is that of the points that it reads.
TAKES = {
    "three vectors": (6, lambda v, i, j, k: v[i, j, k]),
    "reshaped": (6, lambda v, i, j, k: v.reshape((-1, v.shape[-1]))[i * 600 + j * 30 + k]),
    "reshaped, by a matrix": (36, lambda v, i, j, k: v.reshape((-1, 4))[i[:, None] * 600 + j]),
    "reshaped, then work": (6, lambda v, i, j, k: (v.reshape((-1, 4)) * 2)[i * 600 + j, 1:]),
    "reshaped to a volume": (6, lambda v, i, j, k: v.reshape((24, 10, 30, 4))[i, j, k]),
    "reshaped across points": (12, lambda v, i, j, k: v.reshape((-1, 3))[i * 700 + j]),
    "flat": (1.5, lambda v, i, j, k: v.flatten()[i * 2000 + j]),
    "two vectors": (180, lambda v, i, j, k: v[i, j]),
    "four vectors": (1.5, lambda v, i, j, k: v[i, j, k, k % 4]),
    "broadcast": (36, lambda v, i, j, k: v[i[:, None, None], j[:3, None], k[:2]]),
    "broadcast when called": (6, lambda v, i, j, k: v[i, j[: i[0] - 2], k]),
    "with scalars": (6, lambda v, i, j, k: v[i[1], j, -2]),
    "scalars": (1, lambda v, i, j, k: v[i[1], j[1], k[1]]),
    "constants": (6, lambda v, i, j, k: v[I, J, K]),
    "none": (0, lambda v, i, j, k: v[i[:0], j[:0], k[:0]]),
    "a slice after": (6, lambda v, i, j, k: v[i, j, k, 1:3]),
    "a new axis": (6, lambda v, i, j, k: v[i, j, k, None]),
    "a vector after a slice": (180, lambda v, i, j, k: v[i, j, :9, k % 4]),
    "work first": (6, lambda v, i, j, k: (v.astype("float64") * 2 - V[0, 0, 0])[..., ::-1][i, j, k]),
    "work, then reshaped": (6, lambda v, i, j, k: (v - V[0, 0, 0]).reshape((-1, 4))[i * 600 + j]),
    "masked": (6, lambda v, i, j, k: (v * MASK[..., None])[i, j, k]),
    "two slices": (12, lambda v, i, j, k: (v[1:] - v[:-1])[i, j, k]),
    "a constant slice": (6, lambda v, i, j, k: v[2:, ::-2, 5:, 1:][i, j, k]),
    "one channel": (6, lambda v, i, j, k: v[..., 2][i, j, k]),
    "a batch of them": (2, lambda v, i, j, k: v[i, j, k][i[0] : i[0] + 2]),
}
QUICK = ("three vectors", "reshaped", "broadcast")


def compiled(take, *volumes):
    indices = T.lvectors(3)
    return theano.function(indices, take(*volumes, *indices), on_unused_input="ignore")


def both_ways(v, i, j, k):
    return [v[i, j, k], v.reshape((-1, v.shape[-1]))[i * 40 + j]]


def check(function, volume):
    for ours, plain in zip(function(*POINTS), both_ways(volume, *POINTS)):
        assert_same(ours, plain)


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in TAKES])
def test_the_points_are_all_that_is_read(tmp_path, name):
    n_points, take = TAKES[name]
    gpuslab.configure(memory=V.nbytes // 16)  # less than one row
    function, spent = compiled(take, gpuslab.load(write_npy(tmp_path, V))), Spent()
    assert_same(function(*POINTS), take(V, *POINTS))
    assert max(spent.bytes_read, spent.bytes_uploaded) <= n_points * POINT_BYTES


@pytest.mark.parametrize("form", [name if name in ("ndarray", "shards") else slow(name) for name in FORMATS])
@pytest.mark.parametrize("part", [slow(np.s_[:]), np.s_[::-1, 2:, 1:, 1:], slow(np.s_[1:, 3])])
def test_in_any_format(tmp_path, form, part):
    gpuslab.configure(memory=V.nbytes // 4)
    volume = V if V[part].ndim == 4 else V.reshape(12, 4, 10, 15, 4)
    function, spent = compiled(both_ways, gpuslab.load(FORMATS[form](tmp_path, volume), dtype="float64")[part]), Spent()
    check(function, volume[part].astype("float64"))
    assert spent.bytes_uploaded <= 12 * POINT_BYTES


def test_only_the_points_chunks_are_decoded(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "v.h5", "w") as file:
        file.create_dataset("v", data=V, chunks=(2, 4, 5, 4), compression="gzip")
    function, spent = compiled(TAKES["three vectors"][1], gpuslab.load(f"{tmp_path}/v.h5:/v")), Spent()
    assert_same(function(*POINTS), V[I, J, K])
    assert spent.bytes_read == 5 * V[:2, :4, :5].nbytes


def test_they_follow_the_data_and_refuse_what_is_outside():
    gpuslab.configure(memory=V.nbytes // 16)
    data = V.copy()
    v = gpuslab.load(data)
    function = compiled(both_ways, v)
    check(function, data)
    data += 1
    check(function, data)
    for other in (np.asfortranarray(V), V.reshape(20, 10, 48, 3)):
        v.set_value(other)
        check(function, other)
    check(pickle.loads(pickle.dumps(function)), other)
    for outside in ([[20], [0], [0]], [[0], [10], [0]], [[1], [-11], [0]], [[0], [0], [48]], [[0, 1], [0, 1, 2], [0]]):
        with pytest.raises(IndexError):
            compiled(lambda v, i, j, k: v[i, j, k], v)(*outside) if len(outside[0]) > 1 else function(*outside)


@pytest.mark.slow
def test_volumes_of_different_shapes_are_not_combined():
    one, other = gpuslab.load(V), gpuslab.load(V + 1)
    function = compiled(lambda one, other, i, j, k: (one + other)[i, j, k], one, other)
    assert_same(function(*POINTS), (V + (V + 1))[I, J, K])
    other.set_value(V.reshape(12, 30, 20, 4))
    with pytest.raises(AssertionError, match=r"different shapes|Could not broadcast"):
        function(*POINTS)


def test_a_volume_that_fits_is_uploaded_once():
    data = V.copy().reshape(V.shape)
    data.base.flags.writeable = data.flags.writeable = False
    v = gpuslab.load(data)
    first, second = (compiled(take, v) for take in (TAKES["three vectors"][1], TAKES["reshaped"][1]))
    points = np.random.default_rng(0).integers(0, 12, (3, 500))
    first(*points)
    spent = Spent()
    assert_same(first(*points[:, ::-1]), V[tuple(points[:, ::-1])])
    assert_same(second(*points), V[tuple(points)])
    assert spent.bytes_uploaded == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", [pytest.param("indexed", marks=pytest.mark.versions), "reshaped", "reshaped outside", "scalars"]
)
def test_in_a_scan_and_its_gradient(tmp_path, way):
    steps = np.random.default_rng(0).integers(0, 12, (5, 3, 6))

    def gradient(v):
        w, points = theano.shared(np.full(4, 1e-5, "float32")), T.ltensor3()
        take = {
            "indexed": lambda p, v: v[p[0], p[1], p[2]],
            "reshaped": lambda p, v: v.reshape((-1, v.shape[-1]))[p[0] * 600 + p[1]],
            "reshaped outside": lambda p, v: v[p[0] * 600 + p[1]],
            "scalars": lambda p, v: v[p[0, 0], p[1, 0], p[2, 0]],
        }[way]
        fixed = v.reshape((-1, v.shape[-1])) if way == "reshaped outside" else v
        states = scan(lambda p, h, v: T.tanh(h + take(p, v) * w), points, T.zeros((6, 4), "float32"), fixed)
        return theano.function([points], theano.grad(states[-1].mean(), w))(steps)

    gpuslab.configure(memory=V.nbytes // 16)
    np.testing.assert_allclose(gradient(gpuslab.load(write_npy(tmp_path, V))), gradient(theano.shared(V)), rtol=1e-4)
    assert gpuslab.stats().bytes_read <= 2 * 5 * 6 * POINT_BYTES
