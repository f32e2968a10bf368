import json
import re

import numpy as np
import pytest
import theano
import theano.tensor as T
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuslab
from gpuslab import runtime
from gpuslab.device.ledger import ledger
from tests.support import Spent, assert_same, examples, read_only, run_python, sample, slow

pytestmark = pytest.mark.graph

MiB = 2**20
ON_CPU = theano.config.device == "cpu"


@pytest.mark.parametrize("models", ["perceptron", slow("convolutional two_layer_gru encoder_decoder")])
def test_against_real_runs(tmp_path, models):
    program = """
        import json, pathlib, sys
        from benchmarks.estimates import measured_and_estimated
        for name, size, real, estimate in measured_and_estimated(pathlib.Path(sys.argv[1]), sys.argv[2:]):
            print(json.dumps([name, size, real, estimate.peak_bytes, estimate.unknown, estimate.float64]))
    """
    results = list(map(json.loads, run_python(program, tmp_path, *models.split()).splitlines()))
    assert len(results) == 3 * len(models.split())
    python_objects = 64 * 1024 * ON_CPU  # tracemalloc counts those too
    for name, size, real, estimated, unknown, float64 in results:
        assert real - python_objects <= estimated <= 1.15 * real, (name, size)
        assert unknown == float64 == []


@pytest.fixture(scope="module")
def layer():
    x, weights = T.fmatrix("x"), theano.shared(np.zeros((100, 1000), "float32"), name="weights")
    return theano.function([x], T.dot(x, weights).sum())


def test_it_names_the_line_and_runs_nothing(layer):
    estimate = gpuslab.estimate(layer, (10**9, 100))
    assert estimate.peak_bytes == pytest.approx(4.4e12, rel=1e-3)
    assert estimate.allocations[0][:3] == (4 * 10**12, (10**9, 1000), "float32")
    assert re.match(r"test_estimate.py:\d+: return theano.function", estimate.allocations[0].line)
    assert "weights" in repr(estimate)
    assert gpuslab.estimate(layer, np.zeros((7, 100), "float32")) == gpuslab.estimate(layer, (7, 100))


def test_float64_is_flagged():
    x, counts = T.fmatrix("x"), T.lvector("counts")
    scaled = x / counts
    estimate = gpuslab.estimate(theano.function([x, counts], scaled), (50, 9), (9,))
    assert "scaled = x / counts" in estimate.float64[-1].line
    assert "float64" in repr(estimate)


def test_an_op_of_unknown_shape_is_named_and_not_run():
    @theano.compile.ops.as_op([T.fmatrix], [T.fmatrix])
    def mystery(x):
        raise AssertionError

    x = T.fmatrix("x")
    estimate = gpuslab.estimate(theano.function([x], T.dot(mystery(x), theano.shared(sample((9, 9))))), (5000, 9))
    assert "mystery" in estimate.unknown[0]
    assert estimate.peak_bytes >= 2 * 5000 * 9 * 4


def test_max_batch_size(layer):
    rows = gpuslab.max_batch_size(layer, (None, 100), memory="10MB")
    assert (
        gpuslab.estimate(layer, (rows, 100)).peak_bytes <= 10**7 < gpuslab.estimate(layer, (rows + 1, 100)).peak_bytes
    )
    assert gpuslab.max_batch_size(layer, sample((3, 100)), memory="10MB") == rows
    assert gpuslab.max_batch_size(layer, (None, 100)) > rows
    with pytest.raises(MemoryError, match="even with one row"):
        gpuslab.max_batch_size(layer, (None, 100), memory="10kB")


@pytest.mark.parametrize(
    "examples, words", [((), "needs an example"), (((1, 2, 3),), "2 dimensions"), ((1, 2), "1 inputs")]
)
def test_bad_examples(layer, examples, words):
    with pytest.raises(gpuslab.GpuslabError, match=words):
        gpuslab.estimate(layer, *examples)


def test_a_slice_need_not_work_where_a_scalar_input_is_0():
    data, i, k = read_only(sample((20, 12))), T.lscalar(), T.lscalar()
    batch, width = gpuslab.load(data)[i : i + 5], T.constant([4, 8])[k - 3]
    for columns, expected in [(np.s_[::k], np.s_[::3]), (np.s_[:width], np.s_[:4])]:
        function = theano.function([i, k], batch[:, columns] * np.float32(2))
        assert_same(function(1, 3), data[1:6, expected] * 2)


def wide_layer(batch):
    return T.dot(batch, theano.shared(np.zeros((100, 1000), "float32"))).sum()


def test_batches_of_datasets_and_feeds_count_and_their_slabs_dont():
    data, i, spent = np.broadcast_to(np.float32(1), (10**7, 100)), T.lscalar(), Spent()
    feed = gpuslab.Feed(data, batch_size=500)
    by_feed = theano.function([feed.index], wide_layer(feed.batch[0]))
    by_slice = theano.function([i], wide_layer(gpuslab.load(data)[i * 500 : (i + 1) * 500]))
    for function in (by_feed, by_slice):
        assert gpuslab.estimate(function, 90).peak_bytes == pytest.approx(400_000 + 500 * 4400, rel=0.01)
        assert gpuslab.max_batch_size(function, memory=400_000 + 2000 * 4400) == pytest.approx(2000, rel=0.01)
    assert feed.check(by_feed) == gpuslab.estimate(by_feed)
    with pytest.raises(MemoryError, match=r"batch_size=99\b") as refusal:
        feed.check(by_feed, memory=400_000 + 100 * 4400)
    assert (refusal.value.batch_size, spent.bytes_read, spent.device_allocations) == (99, 0, 0)


@pytest.fixture
def small_device(monkeypatch):
    """The device's real report can't be made this small."""
    monkeypatch.setattr(ledger(), "_measure", lambda: 16 * MiB)


@pytest.mark.parametrize("told_by", ["the same function", "another function", "a feed's function", "reserve", "a size"])
def test_the_slab_leaves_room_for_the_model(small_device, layer, told_by):
    x, i = gpuslab.load(read_only(np.ones((50_000, 100))), dtype="float32"), T.lscalar()
    function = theano.function([i], x[i : i + 10].sum())
    function(0)
    assert ledger().held_bytes() > 7.5 * MiB
    if told_by == "reserve":
        gpuslab.reserve(layer, (2500, 100))
    elif told_by == "a size":
        gpuslab.reserve("12MB")
    elif told_by == "a feed's function":
        feed = gpuslab.Feed(x, batch_size=2500)
        large = theano.function([feed.index], wide_layer(feed.batch[0]))
    else:
        large = theano.function([i], wide_layer(x[i : i + 2500]))
    (large if told_by == "the same function" else function)(0)
    least = MiB // 2 if ledger().device.overlaps else 2 * MiB  # CUDA also leaves room for the batches on their way
    assert least < ledger().held_bytes() < 16 * MiB - 2500 * 4400


def test_room_is_left_before_the_first_allocation(small_device):
    x, rows = gpuslab.load(read_only(np.ones((50_000, 100))), dtype="float32"), T.lvector()
    theano.function([rows], wide_layer(x[rows]))(np.arange(2500))
    assert 0 < gpuslab.stats().slab_bytes_peak < 16 * MiB - 2500 * 4400


@settings(max_examples=examples(25))
@given(st.integers(50, 3000), st.integers(1, 40), st.integers(20_000, 400_000), st.integers(1, 50), st.booleans())
def test_a_run_never_exceeds_its_plan(n_rows, columns, memory, batch_size, uses_feed):
    arrays = read_only(sample((n_rows, columns))), read_only(sample(n_rows, "int32"))
    plan = gpuslab.plan(*arrays, memory=memory, batch_size=batch_size)
    runtime.renew()
    gpuslab.configure(memory=plan.budget_bytes)
    if uses_feed:
        with gpuslab.Feed(*arrays, batch_size=batch_size) as feed:
            assert len(list(feed)) == len(feed)
    else:
        i, datasets = (
            T.lscalar(),
            [gpuslab.load(read_only(a.astype(a.dtype.newbyteorder()))) for a in arrays],
        )  # needs a slab
        function = theano.function([i], [x[i : i + batch_size] for x in datasets])
        for start in range(0, n_rows, batch_size * 5):
            function(start)
        assert gpuslab.stats().slab_bytes_peak == gpuslab.plan(*arrays, memory=memory).slab_bytes
    assert 0 < gpuslab.stats().slab_bytes_peak <= plan.slab_bytes
