"""The plain program gives the same figures under `python -m gpuslab.auto`, within a budget that its data exceeds."""

import os
import re
import sys

import numpy as np

from tests.examples.test_programs import CHECKOUT, run

PROGRAM = CHECKOUT / "examples/larger_than_the_card.py"
BUDGET = 400_000  # bytes; the training set has 8,640,000 and the validation set 1,728,000
PRINT_STATS = """
import atexit, gpuslab
atexit.register(lambda: print(gpuslab.stats().slab_bytes_peak, gpuslab.stats().bytes_uploaded))
"""


def figures(output):
    return np.array(re.findall(r"\d+\.\d+", output), float).reshape(3, 3)


def test_the_same_figures_within_the_budget(tmp_path):
    assert "gpuslab" not in PROGRAM.read_text()
    expected = figures(run(sys.executable, PROGRAM))
    assert expected[-1, -1] < 0.1

    (tmp_path / "measured.py").write_text(f"{PRINT_STATS}\n{PROGRAM.read_text()}")
    settings = {"GPUSLAB_AUTO_MIN": "2kB", "GPUSLAB_MEMORY": str(BUDGET)}  # all but the weights is paged
    output = run(sys.executable, "-m", "gpuslab.auto", tmp_path / "measured.py", **settings)
    np.testing.assert_allclose(figures(output), expected, atol=1e-5)
    peak, uploaded = map(int, output.split()[-2:])
    assert peak == 0  # the arrays are writable, so no rows are kept
    assert uploaded == 0 if "device=cpu" in os.environ.get("THEANO_FLAGS", "") else uploaded > 3 * 8_640_000
