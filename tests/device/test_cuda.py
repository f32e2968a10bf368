"""The CUDA back end, on the simulated card. Times are those of its modelled clock, which no real load moves."""

import gc
import os
import threading

import numpy as np
import pytest
import theano
import theano.tensor as T

import gpuslab
from gpuslab.device.backends.choice import backend_for
from gpuslab.device.ledger import ledger
from tests.device import modelled_steps
from tests.simulated_card import Card
from tests.support import assert_same, command_line, run_python, sample, slow, write_npy

pytestmark = pytest.mark.graph

MiB = 2**20
LARGE = np.broadcast_to(np.arange(2**20, dtype="float32")[:, None], (2**20, 256))  # 1 GiB that takes no RAM


@pytest.fixture
def card():
    """With 512 MiB free, whatever earlier tests left in Theano's cache."""
    gc.collect()
    card = Card()
    before = {name: card[name] for name in ("memory", "flops")}
    card["memory"], card["refusals"] = card["allocated"] + 512 * MiB, 0
    yield card
    for name, value in {**before, "taken": 0}.items():
        card[name] = value


def scanner(x):
    i = T.lscalar()
    function = theano.function([i], x[i * 256 : (i + 1) * 256, 0])

    def scan(n_batches=8):
        for index in range(n_batches):
            assert_same(function(index), LARGE[index * 256 : (index + 1) * 256, 0])

    return scan


def require_room(card, nbytes):
    """As the model would ask the driver, but without leaving the memory in Theano's cache."""
    backend_for().allocate((nbytes,), np.dtype("uint8"))
    backend_for().free_unused()
    assert card["refusals"] == 0


def run_program(name, flags="", **variables):
    program = f"from tests.device import card_programs; card_programs.{name}()"
    return run_python(program, THEANO_FLAGS=f"{os.environ['THEANO_FLAGS']},{flags}", **variables)


@pytest.mark.parametrize("compute_over_upload", [slow(0.25), 1])
def test_uploads_hide_behind_kernels(card, tmp_path, compute_over_upload):
    for way, ratio, pageable_share in modelled_steps.ratios(tmp_path, 256, compute_over_upload):
        assert ratio <= 1.15, way
        assert pageable_share < 0.05, way


@pytest.mark.parametrize(
    ("order", "flags"),
    [
        ("late", ""),
        slow("uploads-first", ""),
        slow("late", "gpuarray.single_stream=False"),
        slow("early", ""),
        slow("uploads-first", "gpuarray.single_stream=False"),
        slow("late", "gpuarray.preallocate=-1"),
    ],
)
def test_weights_are_those_of_theano_shared(order, flags):
    pinned_peak = float(run_program("trains_as_theano_shared", flags, CARD_ORDER=order).split()[-1])
    assert 6 * MiB < pinned_peak <= 9 * MiB + 8 * MiB  # the user's three arrays, and host_memory


@pytest.mark.parametrize(
    ("order", "flags"),
    [("late", ""), slow("uploads-first", ""), slow("early", ""), slow("uploads-first", "gpuarray.single_stream=False")],
)
def test_crops_are_those_of_batches(order, flags):
    run_program("crops_while_the_host_runs_ahead", flags, CARD_ORDER=order)


@pytest.mark.parametrize("pinnable", [3000 * 1024 + 16, slow(4 * MiB)])
def test_where_memory_cannot_be_pinned(pinnable):
    assert float(run_program("trains_as_theano_shared", CARD_PINNABLE=str(pinnable))) <= pinnable


@pytest.mark.parametrize(("pinnable", "words"), [slow("1e9", "Uploads overlap"), ("4096", "can't be page-locked")])
def test_doctor_tells_whether_memory_can_be_pinned(pinnable, words):
    done = command_line("doctor", input="", CARD_PINNABLE=pinnable)
    assert (done.returncode, words in done.stdout) == (0, True), done.stdout


def test_a_feeds_array_on_the_host_never_lies_in_a_buffer_that_is_refilled(tmp_path):
    gpuslab.configure(memory="2MiB", host_memory="16MiB")
    path, total = write_npy(tmp_path, sample((20_000, 256))), theano.shared(np.zeros(256, "float32"))
    feed = gpuslab.Feed(path, gpuslab.load(path, target="cpu"), batch_size=100, window_rows=1000)
    step = theano.function([feed.index], updates={total: total + abs(feed.batch[0] - feed.batch[1]).sum(0)})
    for index in feed.steps(400):
        step(index)
    assert not total.get_value().any()


def test_reserve_frees_memory_at_once(card):
    scan = scanner(gpuslab.load(LARGE))
    scan()
    assert ledger().held_bytes() > 200 * MiB
    gpuslab.reserve("400MiB")
    require_room(card, 400 * MiB)
    scan()
    assert ledger().held_bytes() > 50 * MiB
    require_room(card, 400 * MiB)


@pytest.mark.parametrize("collected_by", ["this thread", "another thread"])
@pytest.mark.parametrize("kind", ["load", "Feed"])
def test_a_dropped_dataset_is_free_for_the_model(card, kind, collected_by):
    user = scanner(gpuslab.load(LARGE)) if kind == "load" else iter(gpuslab.Feed(gpuslab.load(LARGE), batch_size=256))
    user() if kind == "load" else next(user)
    assert ledger().held_bytes() > 200 * MiB
    box, user = [user], None
    if collected_by == "another thread":
        thread = threading.Thread(target=lambda: (box.clear(), gc.collect()))
        thread.start(), thread.join()
    box.clear(), gc.collect()
    require_room(card, 460 * MiB)


@pytest.mark.parametrize("kind", ["load", "Feed"])
def test_large_batches_fit_a_tight_card_and_go_back_too(card, kind):
    card["taken"], size, i = 384 * MiB, 23 * 1024, T.lscalar()
    allocated, x = card["allocated"], gpuslab.load(LARGE[: 7 * size])
    feed = gpuslab.Feed(x, batch_size=size) if kind == "Feed" else range(7)
    batch = feed.batch[0] if kind == "Feed" else x[i * size : (i + 1) * size]
    step = theano.function([feed.index if kind == "Feed" else i], batch[-1])
    for _ in range(2):
        for index in feed:
            assert step(index)[0] == (feed.rows(index)[-1] if kind == "Feed" else (index + 1) * size - 1)
    del x, feed, batch, step
    gc.collect()
    assert (card["refusals"], card["allocated"] <= allocated + 4 * MiB) == (0, True)


def test_a_result_that_points_into_a_slab_keeps_it(card):
    x = gpuslab.load(LARGE[:4096])
    half = T.split(x, [2048, 2048], 2)[1].transfer(None)
    kept = theano.function([], theano.Out(half, borrow=True))()
    x.set_value(LARGE[:1])
    gc.collect(), backend_for().free_unused()
    assert_same(kept, LARGE[2048:4096])


@pytest.mark.parametrize("budget", [None, "300MiB"])
@pytest.mark.filterwarnings("ignore:The device refused")
def test_a_card_that_fills_gives_a_smaller_slab_which_grows_again(card, budget):
    gpuslab.configure(memory=budget)
    scan = scanner(gpuslab.load(LARGE))
    assert ledger().budget() >= 250 * MiB
    card["taken"] = 400 * MiB
    scan()
    assert 30 * MiB < ledger().held_bytes() < 80 * MiB
    card["taken"] = 0
    scan(40)
    assert ledger().held_bytes() > 200 * MiB
    assert card["refusals"] == 0


def test_a_feed_of_two_arrays_grows_its_slab_again(card):
    feed = gpuslab.Feed(gpuslab.load(LARGE), gpuslab.load(LARGE[:, 0]), batch_size=256, epoch_size=1024)
    card["taken"] = 400 * MiB
    list(feed)
    assert ledger().held_bytes() < 80 * MiB
    card["taken"] = 0
    list(feed)
    assert ledger().held_bytes() > 200 * MiB


def test_slabs_live_in_the_preallocated_block():
    flags, memory = "gpuarray.preallocate=0.9", str(256 * MiB)
    output = run_program("slabs_live_in_the_preallocated_block", flags, CARD_MEMORY=memory)
    slab_mib, newly_allocated_mib, refusals = map(int, output.split()[-3:])
    assert (slab_mib > 100, newly_allocated_mib, refusals) == (True, 0, 0)


def test_a_lost_context_is_diagnosed():
    program = """
        import numpy as np, gpuslab
        from tests.simulated_card import Card
        feed = gpuslab.Feed(gpuslab.sequences(np.ones(90, "float32"), lengths=[3] * 30), batch_size=2)
        Card()["fail_at_launch"] = Card()["launches"] + 3
        try:
            list(feed)
        except gpuslab.GpuslabError as error:
            print(error)
    """
    assert "context-lost" in run_python(program)
