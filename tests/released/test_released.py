"""Today's code gives the orders of the releases, and opens what they stored."""

import pickle

import numpy as np
import pytest

import gpuslab
from gpuslab.sources.formats.ndarray import MemorySource
from gpuslab.sources.wrappers.axes import Permuted
from tests.released import cases
from tests.released.cases import DATA, RELEASES, STORED
from tests.released.pickled import TODAY, VALUES, pickle_of
from tests.support import assert_same


@pytest.mark.parametrize("name", cases.STORAGE)
def test_orders_at_the_default_sizes(tmp_path, name):
    orders = cases.default_orders(name, tmp_path)
    assert all(orders == values["default orders"][name] for values in VALUES.values())


def test_full_shuffles_buckets_and_the_transforms_generator():
    orders = cases.other_orders()
    assert all(orders == values["orders"] for values in VALUES.values())


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("kind", ["rows", "sequences"])
def test_a_feeds_state(kind, release):
    stored, batches = VALUES[release]["states"][kind], cases.resumable(kind, shard=(1, 3))
    batches.load_state_dict(stored["state"])
    assert cases.two_epochs(batches) == stored["goes on"]
    todays = cases.saved_state(kind)
    for array, then in zip(todays["state"]["arrays"], stored["state"]["arrays"]):
        array["fingerprint"] = then["fingerprint"]
    assert todays == {**stored, "state": {**stored["state"], "version": 2}}


@pytest.mark.parametrize("made_by", [*RELEASES, TODAY])
def test_pickles_without_theano(tmp_path, made_by):
    fresh = cases.things_without_theano(tmp_path)
    pickled = pickle_of(cases.things_without_theano, tmp_path, made_by)
    things = pickle.loads(pickled)
    assert_same(things["lazy array"], DATA[5:, 1:].astype("float64"))
    assert_same(things["lazy array in RAM"], DATA[::2])
    assert_same(things["sequences"][1], DATA[10:30])
    assert_same(things["listed sequences"][1], DATA[2:5])
    assert_same(things["description"].max, fresh["description"].max)
    assert (things["plan"].dataset_bytes, things["stats"].bytes_read) == (40_000, 7)
    assert type(things["batches"]) is gpuslab.batches
    assert cases.two_epochs(things["batches"]) == cases.two_epochs(fresh["batches"])


@pytest.mark.parametrize("made_by", [*RELEASES, TODAY])
def test_a_pickle_of_batches_under_way(tmp_path, made_by):
    fresh = cases.batches_under_way(tmp_path)
    pickled = pickle_of(cases.batches_under_way, tmp_path, made_by)
    batches = pickle.loads(pickled)
    assert batches.state_dict() == fresh.state_dict()
    assert cases.two_epochs(batches) == cases.two_epochs(fresh)


@pytest.mark.parametrize("made_by", [*RELEASES[1:], TODAY])
@pytest.mark.filterwarnings("ignore:.*carries scale_factor")
def test_pickles_of_derived_arrays_and_of_draws(tmp_path, made_by):
    expected = cases.derived_arrays(tmp_path)
    things = pickle.loads(pickle_of(cases.derived_things, tmp_path, made_by))
    for name, (_, values) in expected.items():
        assert_same(things["arrays"][name][:], values)
    assert {name: cases.two_epochs(each) for name, each in things["epochs"].items()} == VALUES["ae540be"][
        "drawn orders"
    ]


@pytest.mark.parametrize("name", ["converted.npy", "converted.h5", "converted.zarr"])
def test_converted_files(name):
    assert cases.digest([gpuslab.open(STORED / "ae540be" / name)[:]]) == VALUES["ae540be"]["converted"]


@pytest.mark.parametrize(("name", "order"), [("_Permuted", "_order"), ("Permuted", "order")])
def test_a_transposed_source_as_each_release_pickled_it(name, order):
    data = np.arange(12).reshape(3, 4)
    state = vars(Permuted(MemorySource(data), [1, 0]))
    state[order] = state.pop("order")
    source = object.__new__(pickle.loads(f"cgpuslab.sources.axes\n{name}\n.".encode()))
    source.__setstate__(state)
    assert source.read_chunk((0, 0), None).tolist() == data.T.tolist()
