"""A training step on CUDA with a random crop, beside one whose graph takes the middle of the same images.

Without a card it runs on the simulated one in real time, as `step` does.
"""

import concurrent.futures
import multiprocessing
from typing import NamedTuple

import numpy as np

import gpuslab
from benchmarks.measure import interleaved, ratio, report
from tests.simulated_card import Card, has_real_card
from tests.support import read_only


class Model(NamedTuple):
    side: int  # of the stored images
    crop: gpuslab.RandomCrop
    batch_rows: int
    n_steps: int
    hidden: tuple = ()


SMALL, PHOTOS = gpuslab.RandomCrop(32, flip=True, pad=4), gpuslab.RandomCrop(224, flip=True)
MODELS = {
    "small-linear": Model(32, SMALL, 128, 400),
    "small-mlp": Model(32, SMALL, 128, 400, (1024, 1024)),
    "photos-linear": Model(256, PHOTOS, 32, 64),
    "photos-mlp": Model(256, PHOTOS, 32, 64, (256,)),
}
WAYS = ["npy that fits", "npy", "read-only ndarray", "writable ndarray"]


def classifier(model):
    """A function that compiles a step for a feed, and gives a run of its epochs."""
    import theano
    import theano.tensor as T

    x, y, side = T.tensor4(), T.ivector(), model.crop.size[0]
    sizes, scores, weights = [side * side * 3, *model.hidden, 10], (x / np.float32(255)).flatten(2), []
    for shape in zip(sizes, sizes[1:]):
        weights.append(theano.shared(np.zeros(shape, "float32")))
        scores = (T.tanh(scores) if weights[1:] else scores).dot(weights[-1])
    weights.append(theano.shared(np.zeros(10, "float32")))
    cost = T.nnet.categorical_crossentropy(T.nnet.softmax(scores + weights[-1]), y).mean()
    updates = [(w, w - np.float32(1e-4) * g) for w, g in zip(weights, T.grad(cost, weights))]

    def compiled(feed, is_cropped):
        middle = slice((model.side - side) // 2, (model.side + side) // 2)
        images = feed.batch[0] if is_cropped or side == model.side else feed.batch[0][:, middle, middle]
        step = theano.function([feed.index], cost, updates=updates, givens={x: images, y: feed.batch[1]})
        return lambda: map(step, feed)

    return compiled


def measure(model, folder, rounds=11):
    """Seconds for a step in each round, by the way and the crop."""
    gpuslab.configure(host_memory="4GiB")
    compiled, random, n_rows = classifier(model), np.random.default_rng(0), model.n_steps * model.batch_rows
    data = random.integers(0, 256, (n_rows, model.side, model.side, 3), "uint8")
    labels = read_only(random.integers(0, 10, n_rows, "int32"))
    np.save(folder / "x.npy", data)
    if not has_real_card():
        Card()["memory"], Card()["real_time"] = 32e9, 1
    runs = {}
    for way, source in zip(WAYS, [folder / "x.npy", folder / "x.npy", read_only(data), data]):
        for crop in (None, model.crop):
            x = gpuslab.load(source, dtype="float32", memory=None if "fits" in way else data.nbytes // 4)
            feed = gpuslab.Feed(x, labels, batch_size=model.batch_rows, augment=crop, progress=False)
            runs[way, bool(crop)] = compiled(feed, bool(crop))
    return {name: each / model.n_steps for name, each in interleaved(runs, rounds).items()}


def against_no_crop(folder):
    seconds, label = {}, "" if has_real_card() else "MODELLED: "
    for name, model in MODELS.items():
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds[name] = pool.submit(measure, model, folder).result()
    rows = [(way, *(f"{np.median(each[way, False]) * 1e6:,.0f}" for each in seconds.values())) for way in WAYS]
    report(f"{label}microseconds for a step without a crop", ["images", *seconds], rows)
    rows = [(way, *(ratio(each[way, True], each[way, False]) for each in seconds.values())) for way in WAYS]
    report(f"{label}a step with a crop over one without (target: 1.1)", ["images", *seconds], rows)
