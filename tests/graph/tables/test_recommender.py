"""The example of a recommender, on plain Theano and under `gpuslab.auto` with tables of eight times the budget."""

import re

import numpy as np
import pytest

from tests.support import run_python
from tests.support.framework import DEVICE, theano_only
from tests.support.programs import CHECKOUT

pytestmark = [pytest.mark.graph, pytest.mark.slow, theano_only]

BUDGET = 320_000
PROGRAM = f"import runpy; runpy.run_path({str(CHECKOUT / 'examples/recommender.py')!r}, run_name='__main__')"


def figures(output):
    return np.array(re.findall(r"\d+\.\d+", output), float).reshape(3, 2)


def test_it_learns_the_same():
    expected = figures(run_python(PROGRAM, THEANO_FLAGS="device=cpu"))
    assert expected[-1, 1] > 0.7
    program = f"import gpuslab.auto; {PROGRAM}; print(gpuslab.stats().slab_bytes_peak)"
    output = run_python(program, GPUSLAB_AUTO_MIN="1MB", GPUSLAB_MEMORY=str(BUDGET))
    np.testing.assert_allclose(figures(output)[:, 0], expected[:, 0], rtol=1e-3)
    np.testing.assert_allclose(figures(output)[:, 1], expected[:, 1], atol=0.02)  # one of 64 may be a near tie
    peak = int(output.split()[-1])
    assert peak == 0 if DEVICE == "cpu" else 0 < peak <= BUDGET
