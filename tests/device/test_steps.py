"""What a steady step costs the thread that calls Theano, in counts that are the same on any machine."""

import collections
import gc
import sys

import pytest

import gpuslab
from benchmarks.step import Contest, Model, functions_entered
from gpuslab.device.backends.cuda.driver import Driver
from tests.simulated_card import Card

pytestmark = pytest.mark.graph

# A piece is one batch here, as it is for photographs, so every step of a stream pays for a piece.
ONE_BATCH = Model(columns=40_000, batch_rows=4, n_steps=192)
MANY_BATCHES = Model(columns=256, batch_rows=16, n_steps=1024)
HITS = ["load, npy that fits", "load, writable ndarray", "load, writable ndarray that fits"]
PIECES = ["load, read-only ndarray", "load, npy"]
PIECES += [f"Feed, {data}" for data in ("npy that fits", "read-only ndarray", "writable ndarray", "npy")]
COUNTS = ["calls", "calls_of_other_threads", "pageable_bytes"]


@pytest.fixture
def card():
    """In real time it runs no kernels, which would take long and change no count."""
    card = Card()
    card["real_time"], memory, card["memory"] = 1, card["memory"], 4e9
    yield card
    card["real_time"], card["memory"] = 0, memory


def warmed_up(epochs):
    """All at once, since the calls that an allocation makes depend on which blocks pygpu has at hand."""
    gc.collect()
    for epoch in epochs:
        list(epoch()), list(epoch())
    gc.collect()
    return epochs


def counted(card, epoch, n_steps, made):
    """The calls that one step makes."""
    made.clear()
    before = {name: card[name] for name in COUNTS}
    functions = functions_entered(epoch)
    return {"functions": functions, **{name: (card[name] - before[name]) / n_steps for name in COUNTS}}


@pytest.mark.parametrize("model", [ONE_BATCH, MANY_BATCHES], ids=["a batch a piece", "small batches"])
@pytest.mark.parametrize("way", HITS + PIECES)
def test_a_steady_step(card, tmp_path, monkeypatch, model, way):
    made, create = [], Driver.create  # of events and of device memory
    monkeypatch.setattr(Driver, "create", lambda *arguments: made.append(arguments[1]) or create(*arguments))
    ways = Contest(model, tmp_path).ways()
    epochs = warmed_up([ways["resident"](), ways[way]()])
    resident, ours = (counted(card, epoch, model.n_steps, made) for epoch in epochs)
    more = {name: ours[name] - resident[name] for name in ours}
    assert more["functions"] <= (0.1 if way in HITS else 40)
    assert more["calls"] <= (0 if way == HITS[0] else 25)
    assert (ours["calls_of_other_threads"], {"cuEventCreate", "cuMemAlloc_v2"} & set(made)) == (0, set())
    if model is ONE_BATCH:  # writable labels are too few to lock
        assert more["pageable_bytes"] <= 4 * model.batch_rows


@pytest.mark.parametrize("way", ["load, npy", "load, read-only ndarray", "Feed, npy", "Feed, writable ndarray"])
def test_pieces_need_neither_the_ledger_nor_planning(card, tmp_path, way):
    epoch = Contest(ONE_BATCH, tmp_path).ways()[way]()
    list(epoch())
    steps, files = epoch(), collections.Counter()
    for _ in range(64):
        next(steps)
    sys.setprofile(lambda frame, event, argument: files.update([frame.f_code.co_filename]))
    for _ in range(64):
        next(steps)
    sys.setprofile(None)
    entered = {name[len(gpuslab.__path__[0]) + 1 :] for name in files if name.startswith(gpuslab.__path__[0])}
    assert "device/route.py" in entered
    assert not entered & {"device/ledger.py", "device/planner.py", "io/prefetcher.py", "sampling/epoch_sampler.py"}
