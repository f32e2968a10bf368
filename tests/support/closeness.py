"""Comparing a result with its oracle, within rounding."""

import numpy as np

from tests.support import assert_same


def assert_close(ours, plain):
    for one, other in zip(ours, plain):
        one, other = np.asarray(one), np.asarray(other)
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        if one.dtype.kind == "f":
            np.testing.assert_allclose(
                one, other, rtol=2e-4, atol=2e-5 * np.abs(other[np.isfinite(other)]).max(initial=0)
            )
        else:
            assert_same(one, other)
