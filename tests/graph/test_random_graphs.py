"""Random graphs on datasets give what they give on `theano.shared`, or are refused as too large."""

import itertools
import os

import numpy as np
import pytest

import gpuslab
from gpuslab.graph.reduce.piece_size import PieceSize
from tests.graph.random_graphs import Exact, Smooth
from tests.support import examples, read_only
from tests.support.framework import DEVICE, IS_PYTENSOR, IS_THEANO, T, change_flags, theano

FIRST_SEED = int(os.environ.get("GPUSLAB_TEST_FIRST_GRAPH") or 0)
N_GRAPHS = int(os.environ.get("GPUSLAB_TEST_GRAPHS") or examples(40 if IS_THEANO else 12))
# Totals in a scan's closure, and stable forms beside a slice or a check of lengths: about one graph in 300 has one.
RARE_SEEDS = [277, 1289, 1853, 1930, 2206, 2678] if IS_THEANO else []
# No two graphs share their C code, and compiling it would take most of the time.
QUICKLY = {"mode": theano.compile.Mode("py" if IS_PYTENSOR else "vm", "fast_run"), "cxx": ""}

pytestmark = [
    pytest.mark.graph,
    pytest.mark.skipif(DEVICE != "cpu", reason="the graphs are split alike on every device"),
]


def computed(seed, dataset):
    i = T.lscalar()
    draw = (Smooth if seed % 3 else Exact)(seed, dataset, i)
    with np.errstate(all="ignore"):
        return theano.function([i], draw.results(), givens=draw.givens, on_unused_input="ignore")(1)


@pytest.fixture
def unequal_pieces(monkeypatch):
    """Each pass has pieces of another size, so that two passes don't round alike."""
    largest, divisors = PieceSize._largest, itertools.cycle([1, 3, 2, 7])
    monkeypatch.setattr(PieceSize, "_largest", lambda *given: max(1, largest(*given) // next(divisors)))


@pytest.mark.usefixtures("unequal_pieces")
@pytest.mark.parametrize("seed", dict.fromkeys([*range(FIRST_SEED, FIRST_SEED + N_GRAPHS), *RARE_SEEDS]))
def test_against_theano_shared(seed):
    sizes = []
    with change_flags(**QUICKLY):
        try:
            plain = computed(seed, lambda values: sizes.append(values.nbytes) or theano.shared(values))
        except Exception as error:
            pytest.skip(f"the framework itself fails on this graph: {type(error).__name__}")
        for budget in (sizes[0] // 4, 2**22):
            gpuslab.configure(memory=budget)
            try:
                ours = computed(seed, lambda values: gpuslab.load(read_only(values)))
            except gpuslab.errors.TooLargeError:
                assert budget < sizes[0]
                continue
            for one, other in zip(ours, plain):
                assert (one.shape, one.dtype) == (other.shape, other.dtype)
                if one.dtype.kind != "f":
                    np.testing.assert_array_equal(one, other)
                elif seed % 3 == 0 or np.isfinite(other).all():  # a model may be more stable than the framework's
                    tolerance = 1e-7 if one.dtype == "float64" else 1e-5
                    scale = max(1, abs(other[np.isfinite(other)]).max(initial=0))
                    np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance * scale / 100)
