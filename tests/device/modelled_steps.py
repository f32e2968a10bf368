"""Steps on the simulated card's modelled clock, which shows whether uploads hide behind kernels."""

import numpy as np
import theano
import theano.tensor as T

import gpuslab
from tests.simulated_card import Card
from tests.support import read_only

COLUMNS, HIDDEN, N_BATCHES = 1024, 8, 48
WAYS = ["load", "Feed", "Feed, in order", "sequences"]


def training_step(inputs, batch, targets):
    weights = theano.shared(np.full((COLUMNS, HIDDEN), 0.01, "float32"))
    cost = T.sqr(T.dot(batch, weights) - targets[:, None]).sum()
    return theano.function(inputs, cost, updates={weights: weights - np.float32(1e-9) * T.grad(cost, weights)})


def epoch_of(way, x, y, size):
    """A function that trains for one epoch. `x` and `y` are a path and an array, or for "resident" two arrays."""
    i = T.lscalar()
    rows = slice(i * size, (i + 1) * size)
    if way == "sequences":
        feed = gpuslab.Feed(gpuslab.sequences(x, lengths=[16] * (len(y) // 16)), batch_size=size // 16)
        step = training_step([feed.index], feed.batch[0].reshape((size, COLUMNS)), feed.batch[1].reshape((size,)))
    elif way.startswith("Feed"):
        feed = gpuslab.Feed(x, y, batch_size=size, shuffle=way == "Feed")
        step = training_step([feed.index], *feed.batch)
    else:
        feed, load = range(N_BATCHES), theano.shared if way == "resident" else gpuslab.load
        step = training_step([i], load(x)[rows], load(y)[rows])
    return lambda: [step(index) for index in feed]


def modelled_step(card, epoch):
    """The seconds of a step in the second and third epochs, and the share of their bytes that were pageable."""
    epoch()
    before = {name: card[name] for name in ("clock", "pageable_bytes", "pinned_bytes")}
    epoch(), epoch()
    seconds, pageable, pinned = (card[name] - value for name, value in before.items())
    return seconds / (2 * N_BATCHES), pageable / max(1, pageable + pinned)


def ratios(folder, size, compute_over_upload):
    """For each way, its step over the longer of a resident step and the pinned upload, and the pageable share."""
    card, batch_bytes = Card(), size * COLUMNS * 4
    x = np.random.RandomState(0).rand(N_BATCHES * size, COLUMNS).astype("float32")
    np.save(folder / "x.npy", x)
    upload = batch_bytes / card["pinned_rate"]
    card["flops"] = 4 * size * COLUMNS * HIDDEN / (upload * compute_over_upload)
    resident, _ = modelled_step(card, epoch_of("resident", x, x[:, 0].copy(), size))
    gpuslab.configure(memory=x.nbytes // 12)
    for way in WAYS:
        step, pageable = modelled_step(card, epoch_of(way, folder / "x.npy", read_only(x[:, 0]), size))
        yield way, step / max(resident, upload), pageable
