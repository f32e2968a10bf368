"""Segment volumes, trained on random crops of scans that differ in size: scripts/in-env python -m examples.segmenter"""

import itertools
import tempfile
from pathlib import Path

import h5py
import numpy as np
import theano
import theano.tensor as T

import gpuslab
from examples import fields

CROP = (16, 16, 16)


def write_scans(folder):
    paths = [folder / f"scan{number}.h5" for number in range(4)]
    for number, path in enumerate(paths):
        with h5py.File(path, "w") as file:
            for key, array in zip(["image", "mask"], fields.scan((48 + 8 * number, 64, 72 - 4 * number), number)):
                file.create_dataset(key, data=array, chunks=CROP, compression="gzip")
    return paths


def crops(paths, step):
    """Of the images and of the masks. The same number is the same place in both."""
    return [gpuslab.windows([f"{path}:/{key}" for path in paths], CROP, step) for key in ("image", "mask")]


def main(folder, steps=150):
    *training, held_out = write_scans(folder)

    # Logistic regression on each voxel and its 26 neighbours.
    image, mask = T.ftensor4("image"), T.tensor4("mask", "bool")
    weights, bias = theano.shared(np.zeros(27, "float32")), theano.shared(np.zeros((), "float32"))
    shifts = itertools.product([slice(0, -2), slice(1, -1), slice(2, None)], repeat=3)
    neighbours = T.stack([image[(slice(None), *shift)] for shift in shifts], axis=4)
    scores, truth = (neighbours - 0.5).dot(weights) + bias, mask[:, 1:-1, 1:-1, 1:-1]
    loss = T.nnet.softplus(T.switch(truth, -scores, scores)).mean()
    errors = [T.neq(guess, truth).mean() for guess in (scores > 0, image[:, 1:-1, 1:-1, 1:-1] > 0.5)]

    # At step 1 every possible crop is a row, and each epoch draws 400 new ones.
    feed = gpuslab.Feed(*crops(training, step=1), batch_size=8, epoch_size=400)
    updates = [(each, each - np.float32(0.2) * T.grad(loss, each)) for each in (weights, bias)]
    train = theano.function([feed.index], loss, updates=updates, givens=dict(zip([image, mask], feed.batch)))
    for i in feed.steps(steps):
        train(i)

    tiles = dict(zip([image, mask], map(gpuslab.load, crops([held_out], step=14))))
    return dict(zip(["model", "threshold"], map(float, theano.function([], errors, givens=tiles)())))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("Wrong voxels in a held-out scan:", main(Path(scratch)))
