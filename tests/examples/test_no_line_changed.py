"""The plain program gives the same figures under `python -m gpuslab.auto`, within a budget that its data exceeds."""

import os
import re
import sys

import numpy as np
import pytest

from tests.support import slow
from tests.support.programs import CHECKOUT, run

pytestmark = pytest.mark.examples

PROGRAM = CHECKOUT / "examples/larger_than_the_card.py"
BUDGET = 400_000  # bytes; the training set has 8,640,000 and the validation set 1,728,000
PRINT_STATS = """
import atexit, gpuslab
atexit.register(lambda: print(gpuslab.stats().slab_bytes_peak, gpuslab.stats().bytes_uploaded))
"""
READ_ONLY = """
import theano
shared = theano.shared
def read_only(array, *others, borrow=False):
    array = array.copy()
    array.flags.writeable = not borrow
    return shared(array, *others, borrow=borrow)
theano.shared = read_only
"""


def figures(output):
    return np.array(re.findall(r"\d+\.\d+", output), float).reshape(3, 3)


@pytest.mark.parametrize("is_writable", [True, slow(False)])
def test_the_same_figures_within_the_budget(tmp_path, is_writable):
    assert "gpuslab" not in PROGRAM.read_text()
    expected = figures(run(sys.executable, PROGRAM))
    assert expected[-1, -1] < 0.1

    (tmp_path / "measured.py").write_text(f"{PRINT_STATS}{'' if is_writable else READ_ONLY}\n{PROGRAM.read_text()}")
    settings = {"GPUSLAB_AUTO_MIN": "2kB", "GPUSLAB_MEMORY": str(BUDGET)}  # all but the weights is paged
    output = run(sys.executable, "-m", "gpuslab.auto", tmp_path / "measured.py", **settings)
    np.testing.assert_allclose(figures(output), expected, atol=1e-5)
    peak, uploaded = map(int, output.split()[-2:])
    is_on_a_card = "device=cpu" not in os.environ.get("THEANO_FLAGS", "")
    assert 0 < peak <= BUDGET if is_on_a_card and not is_writable else peak == 0  # no row of a writable array is kept
    assert uploaded > (3 if is_writable else 2) * 8_640_000 if is_on_a_card else uploaded == 0
