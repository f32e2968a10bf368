"""Checkpoints and pickled graphs of the releases still open."""

import pickle
import shutil

import numpy as np
import pytest

import gpuslab
from tests.released import cases
from tests.released.cases import DATA, RELEASES, STORED
from tests.released.pickled import TODAY, VALUES, pickle_of
from tests.support import assert_same
from tests.support.framework import DEVICE, theano

pytestmark = pytest.mark.graph


@pytest.mark.parametrize("release", RELEASES)
def test_a_checkpoint(tmp_path, release):
    shutil.copy(STORED / release / "checkpoint-00000001.npz", tmp_path)
    training = cases.Training(tmp_path)
    with pytest.warns(gpuslab.GpuslabWarning, match="earlier release"):
        gpuslab.restore(tmp_path, training.total)
    alone = training.total.get_value().tolist()
    assert training.checkpoint.restore()
    assert training.total.get_value().tolist() == alone != [0] * 4
    assert (training.checkpoint.steps, training.checkpoint.values) == (11, {"best": 0.25})
    assert training.run() == VALUES[release]["trained"]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("kind", ["rows", "sequences"])
def test_a_feed_takes_a_stored_state(kind, release):
    feed, stored = cases.resumable(kind, gpuslab.Feed, shard=(1, 3)), VALUES[release]["states"][kind]
    feed.load_state_dict(stored["state"])
    assert cases.digest(feed.rows(index) for _ in range(2) for index in feed) == stored["goes on"]


@pytest.mark.parametrize("made_by", [*RELEASES, TODAY])
def test_pickles_of_a_variable_and_a_function(tmp_path, made_by):
    things, rows = pickle.loads(pickle_of(cases.things_with_theano, tmp_path, made_by)), DATA[:-10]
    expected = [rows[3:5], rows[[9, 1]], rows.reshape(-1, 8)[3], np.int64(50), rows]
    for actual, wanted in zip(things["function"](3, [9, 1]), expected):
        assert_same(actual, wanted)
    assert_same(things["expression"].eval({things["expression"].owner.inputs[1]: [4]}), rows[[4]])
    things["variable"].set_value(DATA + 1)
    assert_same(things["function"](3, [0])[0], DATA[3:5] + 1)


@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_variable_opens_as_a_shared_variable(tmp_path, release):
    whole = pickle.loads(pickle_of(cases.things_with_theano, tmp_path, release))["variable"].owner.inputs[0]
    assert isinstance(whole, theano.compile.SharedVariable)
    assert whole.name == "x"
    assert_same(whole[3:].max(0).eval(), DATA[3:].max(0))


@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_pickle_opens_without_its_data(tmp_path, release):
    pickled = pickle_of(cases.things_with_theano, tmp_path, release)
    (tmp_path / "data.npy").rename(tmp_path / "moved.npy")
    things = pickle.loads(pickled)
    with pytest.raises(FileNotFoundError, match=r"data\.npy.*set_value"):
        things["function"](3, [0])
    things["variable"].set_value(tmp_path / "moved.npy")
    assert_same(things["function"](3, [0])[0], DATA[3:5])


@pytest.mark.parametrize("made_by", [*RELEASES[1:], TODAY])
def test_pickles_of_passes_a_feeds_function_and_a_private_copy(tmp_path, made_by):
    if made_by == TODAY and DEVICE.startswith("opencl"):
        pytest.skip("on OpenCL, Theano can't pickle any function with a sum")
    things = pickle.loads(pickle_of(cases.whole_set_things, tmp_path, made_by))
    expected = [(DATA - DATA.mean(0))[3:5], DATA.max(0), DATA.T[3], DATA.reshape(2, -1)[:, 3:6], DATA.sum(1)]
    for actual, wanted in zip(things["function"](3), expected):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)
    assert_same(things["private copy"][:], DATA)
    with pytest.raises(AssertionError, match="not in the feed's slab"):
        things["a feed's function"](0)
