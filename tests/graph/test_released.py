"""Checkpoints and pickled graphs of the last release still open."""

import pickle
import shutil

import numpy as np
import pytest

import gpuslab
from tests.released import cases
from tests.released.cases import DATA, STORED
from tests.released.test_released import VALUES, new_pickle, stored_pickle
from tests.support import assert_same


def test_a_checkpoint(tmp_path):
    shutil.copy(STORED / "checkpoint-00000001.npz", tmp_path)
    training = cases.Training(tmp_path)
    assert training.checkpoint.restore()
    assert (training.checkpoint.steps, training.checkpoint.values) == (11, {"best": 0.25})
    assert training.run() == VALUES["trained"]


@pytest.mark.parametrize("kind", ["rows", "sequences"])
def test_a_feed_takes_a_stored_state(kind):
    feed = cases.resumable(kind, gpuslab.Feed, shard=(1, 3))
    feed.load_state_dict(VALUES["states"][kind]["state"])
    assert cases.digest(feed.rows(index) for _ in range(2) for index in feed) == VALUES["states"][kind]["goes on"]


@pytest.mark.parametrize("made_by", ["the release", "today's code"])
def test_pickles_of_a_variable_and_a_function(tmp_path, made_by):
    if made_by == "the release":
        pickled = stored_pickle(cases.things_with_theano, tmp_path)
    else:
        pickled = new_pickle(cases.things_with_theano(tmp_path))
    things, rows = pickle.loads(pickled), DATA[:-10]
    expected = [rows[3:5], rows[[9, 1]], rows.reshape(-1, 8)[3], np.int64(50), rows]
    for actual, wanted in zip(things["function"](3, [9, 1]), expected):
        assert_same(actual, wanted)
    assert_same(things["expression"].eval({things["expression"].owner.inputs[1]: [4]}), rows[[4]])
    things["variable"].set_value(DATA + 1)
    assert_same(things["function"](3, [0])[0], DATA[3:5] + 1)


def test_the_releases_pickle_opens_without_its_data(tmp_path):
    pickled = stored_pickle(cases.things_with_theano, tmp_path)
    (tmp_path / "data.npy").rename(tmp_path / "moved.npy")
    things = pickle.loads(pickled)
    with pytest.raises(FileNotFoundError, match=r"data\.npy.*set_value"):
        things["function"](3, [0])
    things["variable"].set_value(tmp_path / "moved.npy")
    assert_same(things["function"](3, [0])[0], DATA[3:5])
