"""Today's code gives the orders of the last release, and opens what it stored."""

import json
import pickle
import re

import numpy as np
import pytest

import gpuslab
from tests.released import cases
from tests.released.cases import DATA, FOLDER_MARK, STORED
from tests.support import assert_same

VALUES = json.loads((STORED / "values.json").read_text())


def stored_pickle(things, folder):
    np.save(folder / "data.npy", DATA)
    return (STORED / f"{things.__name__}.pickle").read_bytes().replace(FOLDER_MARK, bytes(folder))


def new_pickle(things):
    pickled = pickle.dumps(things, protocol=2)
    assert set(re.findall(rb"c(gpuslab[\w.]*)\n", pickled)) == {b"gpuslab.pickles"}
    return pickled


@pytest.mark.parametrize("name", cases.STORAGE)
def test_orders_at_the_default_sizes(tmp_path, name):
    assert cases.default_orders(name, tmp_path) == VALUES["default orders"][name]


def test_full_shuffles_buckets_and_the_transforms_generator():
    assert cases.other_orders() == VALUES["orders"]


@pytest.mark.parametrize("kind", ["rows", "sequences"])
def test_a_feeds_state(kind):
    stored, batches = VALUES["states"][kind], cases.resumable(kind, shard=(1, 3))
    batches.load_state_dict(stored["state"])
    assert cases.two_epochs(batches) == stored["goes on"]
    todays = cases.saved_state(kind)
    for array, then in zip(todays["state"]["arrays"], stored["state"]["arrays"]):
        array["fingerprint"] = then["fingerprint"]
    assert todays == {**stored, "state": {**stored["state"], "version": 2}}


@pytest.mark.parametrize("made_by", ["the release", "today's code"])
def test_pickles_without_theano(tmp_path, made_by):
    fresh = cases.things_without_theano(tmp_path)
    pickled = stored_pickle(cases.things_without_theano, tmp_path) if made_by == "the release" else new_pickle(fresh)
    things = pickle.loads(pickled)
    assert_same(things["lazy array"], DATA[5:, 1:].astype("float64"))
    assert_same(things["lazy array in RAM"], DATA[::2])
    assert_same(things["sequences"][1], DATA[10:30])
    assert_same(things["listed sequences"][1], DATA[2:5])
    assert_same(things["description"].max, fresh["description"].max)
    assert (things["plan"].dataset_bytes, things["stats"].bytes_read) == (40_000, 7)
    assert type(things["batches"]) is gpuslab.batches
    assert cases.two_epochs(things["batches"]) == cases.two_epochs(fresh["batches"])


@pytest.mark.parametrize("made_by", ["the release", "today's code"])
def test_a_pickle_of_batches_under_way(tmp_path, made_by):
    fresh = cases.batches_under_way(tmp_path)
    pickled = stored_pickle(cases.batches_under_way, tmp_path) if made_by == "the release" else new_pickle(fresh)
    batches = pickle.loads(pickled)
    assert batches.state_dict() == fresh.state_dict()
    assert cases.two_epochs(batches) == cases.two_epochs(fresh)
