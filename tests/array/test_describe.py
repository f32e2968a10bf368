"""`describe(axis=...)`. The oracles are NumPy's functions that skip NaNs."""

import numpy as np
import pytest

import gpuslab
from gpuslab import GpuslabError
from tests.support import assert_same, sample, write_hdf5

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_describes(array, values, axis):
    described = array.describe(axis=axis)
    for name in ("min", "max", "mean", "std"):
        expected = getattr(np, f"nan{name}")(values.astype("f8"), axis)
        assert (type(getattr(described, name)), getattr(described, name).shape) == (type(expected), expected.shape)
        np.testing.assert_allclose(getattr(described, name), expected, rtol=1e-6 if name == "std" else 1e-12)
    assert_same(described.nans, np.isnan(values).sum(axis))


@pytest.mark.parametrize("axis", [0, None, (0, 2, 3), (-1, 0), 1, (1, 2, 3), ()], ids=str)
def test_each_choice_of_axes_in_one_pass(tmp_path, axis):
    values = sample((900, 3, 16, 16), "f8") + 1e9  # several blocks
    values[:500, 0], values[:, 1], values[::3, 2, 5] = np.nan, np.nan, np.nan
    assert_describes(gpuslab.open(write_hdf5(tmp_path, values, chunks=(100, 2, 16, 16))), values, axis)
    assert gpuslab.stats().bytes_read <= values.nbytes * 4 / 3


@pytest.mark.parametrize("dtype", ["bool", "u1", "i8", "f2"])
def test_other_dtypes(dtype):
    assert_describes(gpuslab.open(values := sample((3000, 4, 2), dtype)), values, (0, 2))


def test_an_infinite_value_stays_the_mean():
    values = np.ones(600_000)
    values[0] = np.inf
    assert_describes(gpuslab.open(values), values, 0)


@pytest.mark.parametrize(("shape", "axis"), [((0, 3), 0), ((3, 0), 1)])
def test_no_values(shape, axis):
    described = gpuslab.open(np.empty(shape)).describe(axis)
    assert_same(described[:4], np.full((4, 3), np.nan))
    assert_same(described.nans, [0, 0, 0])


@pytest.mark.parametrize("axis", [2, -3, (0, 0), (1, -1), 0.5, "0", True])
def test_bad_axes(axis):
    with pytest.raises(GpuslabError, match="axis="):
        gpuslab.open(np.ones((2, 2))).describe(axis)


def test_a_result_that_ram_cant_hold_is_refused():
    with pytest.raises(MemoryError, match="Reduce more axes"):
        gpuslab.open(np.broadcast_to(0.0, (10**13, 2))).describe(1)
