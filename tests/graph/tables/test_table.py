"""Where a table's values are, and what its readers, its copies and its files see of an update."""

import copy
import gc
import mmap
import pickle
import tracemalloc

import numpy as np
import pytest

import gpuslab
from gpuslab.errors import GpuslabError
from tests.support import assert_same, read_only, sample, write_npy
from tests.support.framework import DEVICE, T, theano

pytestmark = pytest.mark.graph

TABLE = np.arange(1600, dtype="f4").reshape(200, 8)
IDS = [0, 199, 3, 0, 120]
ids = T.lvector()


@pytest.fixture(autouse=True)
def small_budget():
    gpuslab.configure(memory=TABLE.nbytes // 2)


def counter(E):
    """A function that gives some rows, and adds 1 to them."""
    return theano.function([ids], E[ids], updates={E: T.inc_subtensor(E[ids], np.float32(1))})


def counted(times, table=TABLE):
    table = table.copy()
    np.add.at(table, IDS, times)
    return table


def values(variable):
    return np.asarray(variable.get_value())


@pytest.mark.backend
@pytest.mark.parametrize("layout", [np.copy, np.asfortranarray, lambda table: np.tile(table, 2)[:, :8]])
def test_a_borrowed_array_is_updated_in_place(layout):
    table = layout(TABLE)
    step = counter(gpuslab.load(table))
    for times in range(3):
        assert_same(step(IDS), counted(times)[IDS])
        np.testing.assert_array_equal(table, counted(times + 1))


def mapped_by_hand(path):
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), "f4")[-TABLE.size :].reshape(TABLE.shape)


KEPT_APART = {
    "npy": lambda path: (path, {}),
    "memmap": lambda path: (np.load(path, mmap_mode="r+"), {}),
    "mapped by hand": lambda path: (mapped_by_hand(path), {}),
    "borrow=False": lambda path: (np.load(path), {"borrow": False}),
    "read-only": lambda path: (read_only(np.load(path)), {}),
    "another dtype": lambda path: (np.load(path).astype("f8"), {"dtype": "float32"}),
}


@pytest.mark.parametrize("kind", KEPT_APART)
def test_anything_else_is_trained_in_a_copy(tmp_path, kind):
    source, options = KEPT_APART[kind](path := write_npy(tmp_path, TABLE))
    E = gpuslab.load(source, **options)
    before, twin = E.get_value(), gpuslab.load(E.get_value())
    counter(E)(IDS)
    assert_same(values(E), counted(1))
    for unchanged in (before, values(twin), np.load(path), gpuslab.open(source)):
        np.testing.assert_array_equal(unchanged, TABLE)


@pytest.mark.backend
def test_a_writable_file_gets_updates_and_new_values(tmp_path):
    E = gpuslab.load(path := write_npy(tmp_path, TABLE), writable=True)
    step = counter(E)
    step(IDS)
    assert_same(np.load(path), counted(1))
    stored = pickle.dumps(E)
    E.set_value(E.get_value()[::-1])
    assert_same(step(IDS), counted(1)[::-1][IDS])
    with pytest.raises(GpuslabError, match="keeps its shape"):
        E.set_value(TABLE[:5])
    counter(unpickled := pickle.loads(stored))(IDS)
    assert_same(values(unpickled), counted(2))
    assert_same(np.load(path), counted(1, counted(1)[::-1]))


FROM_THE_SAME_FILE = {
    "memmap": lambda path, E: np.load(path, mmap_mode="r")[::-1],
    "lazy array": lambda path, E: gpuslab.open(path)[::-1],
    "arithmetic": lambda path, E: gpuslab.open(path)[::-1] * 1,
    "cast": lambda path, E: gpuslab.open(E.get_value(borrow=True)[::-1], dtype="f2"),
    "itself": lambda path, E: E.get_value(borrow=True)[::-1],
}


@pytest.mark.parametrize("kind", FROM_THE_SAME_FILE)
def test_a_writable_file_may_be_given_values_that_are_read_from_it(tmp_path, kind):
    gpuslab.configure(memory="2MiB", host_memory="16MiB")
    table = sample((24_000, 256))
    E = gpuslab.load(path := write_npy(tmp_path, table), writable=True)
    E.set_value(FROM_THE_SAME_FILE[kind](path, E))
    assert_same(np.load(path), table[::-1])


def test_two_tables_of_one_file_see_each_others_updates(tmp_path):
    path = write_npy(tmp_path, TABLE)
    (first := counter(gpuslab.load(path, writable=True)))(IDS)
    second = counter(gpuslab.load(path, writable=True))
    for times, step in enumerate([second, first, second, first], 1):
        assert_same(step(IDS), counted(times)[IDS])


@pytest.mark.parametrize("borrow", [False, True])
def test_a_table_can_be_saved_over_its_own_file(tmp_path, large, borrow):
    E = gpuslab.load(path := write_npy(tmp_path, large), writable=True)
    counter(E)(IDS)
    for target in (tmp_path / "other.npy", path.with_suffix("")):
        np.save(target, E.get_value(borrow=borrow))
        assert_same(np.load(target.with_suffix(".npy")), counted(1, large))


def test_only_an_npy_file_as_it_is_stored_can_be_writable(tmp_path):
    np.savez(tmp_path / "table.npz", TABLE)
    np.save(tmp_path / "swapped.npy", TABLE.astype(">f4"))
    np.save(square := tmp_path / "square.npy", TABLE[:8])
    for source in (TABLE, tmp_path / "table.npz", tmp_path / "swapped.npy", [square, square]):
        with pytest.raises(GpuslabError, match="writable=True takes"):
            gpuslab.load(source, writable=True)
    for options in ({"dtype": "f8"}, {"axis": 1}):
        with pytest.raises(GpuslabError, match="as it is stored"):
            gpuslab.load(square, writable=True, **options)


def test_a_write_of_the_users_is_seen_or_refused():
    table = TABLE.copy()
    step = counter(gpuslab.load(table))
    step(IDS)
    if DEVICE != "cpu":
        with pytest.raises(ValueError, match="read-only"):
            table[0] = 5
        table.flags.writeable = True
    for value in (5, 9):
        table[0] = value
        assert (step(IDS)[0] == value).all()


def test_an_array_is_writable_again_when_its_table_is_gone():
    table = TABLE.copy()
    counter(E := gpuslab.load(table))(IDS)
    E.set_value(TABLE)
    table[0] = 0
    assert_same(values(E), TABLE)


def test_two_tables_on_one_array_stay_apart():
    table = TABLE.copy()
    first, second = gpuslab.load(table), gpuslab.load(table)
    steps = counter(first), counter(second)
    for step in (*steps, steps[1]):
        step(IDS)
    assert_same([values(first), values(second), table], [counted(1), counted(2), counted(2)])


@pytest.mark.backend
@pytest.mark.parametrize("sliced", [np.asarray, gpuslab.open])
def test_two_tables_in_parts_of_one_array(sliced):
    both = np.concatenate([TABLE, TABLE])
    steps = [counter(gpuslab.load(part)) for part in (sliced(both)[:200], sliced(both)[200:])]
    for step in (*steps, steps[1]):
        step(IDS)
    assert_same(both, np.concatenate([counted(1), counted(2)]))


@pytest.mark.backend
def test_readers_see_each_update_also_after_reading_ahead(tmp_path):
    E, i = gpuslab.load(write_npy(tmp_path, TABLE)), T.lscalar()
    order = theano.shared(np.random.default_rng(0).permutation(200))
    batch = slice(i * 10, (i + 1) * 10)
    ids = order[batch]
    read = theano.function([i], [E[batch], E[order[batch]], E[100:][:, :2].sum(0), E[ids, ids % 8], E.T[i % 8]])
    for number in range(5):
        read(number)
    step, table = counter(E), TABLE.copy()
    for number in [*range(5, 20), *range(20)]:
        step(np.arange(number % 2, 200, 4))
        table[number % 2 :: 4] += 1
        rows = np.s_[number * 10 : (number + 1) * 10]
        chosen = order.get_value()[rows]
        wanted = [table[rows], table[chosen], table[100:, :2].sum(0), table[chosen, chosen % 8], table.T[number % 8]]
        for given, expected in zip(read(number), wanted):
            assert_same(given, expected)


def test_a_feed_of_a_table_gives_its_present_rows():
    E = gpuslab.load(TABLE, borrow=False)
    step, feed = counter(E), gpuslab.Feed(E, batch_size=10, shuffle=False, progress=False)
    read = theano.function([feed.index], feed.batch[0])
    for number, index in enumerate(feed):
        assert_same(read(index), TABLE[number * 10 : (number + 1) * 10] + number)
        step(np.arange(0, 200, 4)), step(np.arange(1, 200, 4)), step(np.arange(2, 200, 4)), step(np.arange(3, 200, 4))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, *(lambda x, p=p: pickle.loads(pickle.dumps(x, p)) for p in (0, 2, 4))]
)
def test_a_copy_of_a_function_goes_on_with_a_table_of_its_own(duplicate):
    step = counter(E := gpuslab.load(TABLE.copy()))
    step(IDS)
    other_step, other = duplicate((step, E))
    other_step(IDS)
    assert_same(other_step(IDS), counted(2)[IDS])
    assert_same([values(E), values(other)], [counted(1), counted(3)])


@pytest.fixture
def large():
    """A table that is held, not copied, for `get_value` and a statistic."""
    gpuslab.configure(memory="2MiB", host_memory="16MiB")
    return np.arange(2**24 + 8, dtype="f4").reshape(-1, 8) % 64


def test_get_value_and_a_statistic_of_a_large_table_keep_up(large):
    E, first = gpuslab.load(large), large.copy()
    before = E.get_value()
    step = counter(E)
    shifted = theano.function([ids], (E - E.max(0))[ids])
    step(IDS), shifted(IDS)
    between = E.get_value()
    for _ in range(40):
        step(IDS)
    assert_same(shifted(IDS), (large - large.max(0))[IDS])
    assert_same([np.asarray(before), np.asarray(between), large], [first, counted(1, first), counted(41, first)])


def peak_bytes(work):
    gc.collect()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:The update of")
def test_training_and_saving_make_no_second_copy(tmp_path, large):
    E, limit = gpuslab.load(large, "E", borrow=False), large.nbytes // 2
    loaded_at = E._view.held_array.ctypes.data
    step, shrink = counter(E), theano.function([], updates={E: E * np.float32(0.5)})
    step(IDS), shrink()  # Numba compiles at the first call
    assert E._view.held_array.ctypes.data == loaded_at
    assert peak_bytes(lambda: (step(IDS), shrink())) < limit
    expected = counted(1, counted(1, large) / 2) / 2

    checkpoint = gpuslab.Checkpoint(tmp_path / "run", [step])

    def save():
        np.save(tmp_path / "E.npy", E.get_value())
        np.save(tmp_path / "borrowed.npy", E.get_value(borrow=True))
        for name, thing in {"variable": E, "values": E.get_value()}.items():
            with open(tmp_path / name, "wb") as file:
                pickle.dump(thing, file, 4)
        checkpoint.save()

    assert peak_bytes(save) < limit
    step(IDS)
    assert peak_bytes(checkpoint.restore) < limit
    assert_same(step(IDS), expected[IDS])
    stored = [np.load(tmp_path / "E.npy"), np.load(tmp_path / "borrowed.npy")]
    stored += [
        values(pickle.loads((tmp_path / "variable").read_bytes())),
        pickle.loads((tmp_path / "values").read_bytes()),
    ]
    for each in stored:
        assert_same(np.asarray(each), expected)


def test_a_checkpoint_restores_a_writable_file(tmp_path):
    path = write_npy(tmp_path, TABLE)
    step = counter(gpuslab.load(path, "E", writable=True))
    checkpoint = gpuslab.Checkpoint(tmp_path / "run", [step])
    step(IDS)
    checkpoint.save()
    step(IDS)
    assert checkpoint.restore()
    assert_same(np.load(path), counted(1))
    assert_same(step(IDS), counted(1)[IDS])
