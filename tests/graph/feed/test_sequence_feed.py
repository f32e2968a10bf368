import numpy as np
import pytest

import gpuslab
from tests.support import Spent, assert_same, padded, ragged, run_python
from tests.support.framework import DEVICE, T, theano, theano_only

pytestmark = pytest.mark.graph

LENGTHS = np.random.RandomState(0).lognormal(2, 0.8, 90).astype(int)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("options", [{"batch_size": 8}, {"max_tokens": 100, "shuffle": False}, {"batch_size": 1}])
def test_batches_are_padded_on_the_device(time_major, options):
    source, target, labels = ragged(LENGTHS, (3,), "uint8"), ragged(LENGTHS[::-1], (), "int64"), np.arange(90)
    points = gpuslab.sequences(np.concatenate(source), lengths=LENGTHS, dtype="float32")
    feed = gpuslab.Feed(points, labels, gpuslab.sequences(target), time_major=time_major, **options)
    function, spent, kept = theano.function([feed.index], list(feed.batch)), Spent(), []
    for i in feed:
        kept.append((feed.rows(i), function(i)))
    for rows, batch in kept:
        first = padded([source[row].astype("float32") for row in rows], time_major)
        for got, wanted in zip(batch, [*first, rows, *padded([target[row] for row in rows], time_major)]):
            assert_same(got, wanted)
    assert sorted(np.concatenate([rows for rows, _ in kept])) == list(labels)
    assert spent.bytes_uploaded == LENGTHS.sum() * (3 + 8) + labels.nbytes
    for stale in (i - 1, i + 1):
        with pytest.raises(AssertionError, match="not in the feed's slab"):
            function(stale)


def compiled(**options):
    feed = gpuslab.Feed(gpuslab.sequences(ragged(LENGTHS, (3,))), batch_size=16, **options)
    states = T.dot(feed.batch[0], theano.shared(np.ones((3, 1000), "float32")))
    return feed, theano.function([feed.index], [states.sum(), feed.batch[1].size])


@theano_only
def test_check_advises_what_fits():
    feed, function = compiled()
    assert feed.check(function).peak_bytes > 4000 * max(function(i)[1] for i in feed)
    with pytest.raises(MemoryError, match=r"Use max_tokens=\d+") as refusal:
        feed.check(function, memory="800kB")
    feed, function = compiled(max_tokens=refusal.value.max_tokens)
    assert feed.check(function, memory="800kB").peak_bytes <= 800_000
    larger, its_function = compiled(max_tokens=int(1.05 * refusal.value.max_tokens))
    with pytest.raises(MemoryError):
        larger.check(its_function, memory="800kB")
    assert max(function(i)[1] for i in feed) <= 200


@theano_only
def test_check_reports_sequences_that_dont_fit_alone():
    feed, function = compiled()
    with pytest.raises(MemoryError, match=rf"{(LENGTHS > 21).sum()} sequences don't fit even alone"):
        feed.check(function, memory="100kB")


@theano_only
@pytest.mark.slow
@pytest.mark.examples
@pytest.mark.skipif(not DEVICE.startswith("opencl"), reason="only PoCL can be made a 1 GiB device")
def test_the_example_of_a_late_long_batch():
    output = run_python("from examples import long_tracks; long_tracks.main(epochs=1)", POCL_MEMORY_LIMIT="1")
    for words in ("The plain loop failed at batch 4 of 4", "feed.check refused", "Trained to the end"):
        assert words in output
