"""A plain Theano program that puts all its photographs in shared variables, and validates on a whole set at once.

Usage: larger_than_the_card.py [PHOTOGRAPHS [SIDE]]. With 38000 and 250, the data takes 28 GB of disk and of RAM.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import theano
import theano.tensor as T

HELD_OUT, BATCH, EPOCHS = 1000, 100, 3


def write_photographs(folder, count, side):
    """Flat rows of noise, of which those with the label 1 are a little redder."""
    rng = np.random.RandomState(0)
    labels = rng.randint(0, 2, (count, 1)).astype("float32")
    pixels = np.lib.format.open_memmap(folder / "pixels.npy", "w+", "float32", (count, side * side * 3))
    for row, label in zip(pixels, labels):
        row[:] = rng.standard_normal(len(row))
        row[::3] += (label - 0.5) * 4 / side
    np.save(folder / "labels.npy", labels)


def main(folder):
    pixels, labels = np.load(folder / "pixels.npy"), np.load(folder / "labels.npy")
    train_x, valid_x = (theano.shared(part, borrow=True) for part in np.split(pixels, [-HELD_OUT]))
    train_y, valid_y = (theano.shared(part, borrow=True) for part in np.split(labels, [-HELD_OUT]))

    X, Y, index = T.fmatrix("X"), T.fmatrix("Y"), T.lscalar("index")
    weights = theano.shared(np.zeros((pixels.shape[1], 1), "float32"), "weights")
    probability = T.nnet.sigmoid(X.dot(weights))
    loss = T.nnet.binary_crossentropy(probability, Y).mean()
    error = T.neq(probability > 0.5, Y).mean()

    rows = slice(index * BATCH, (index + 1) * BATCH)
    updates = [(weights, weights - np.float32(0.05) * T.grad(loss, weights))]
    train = theano.function([index], loss, updates=updates, givens={X: train_x[rows], Y: train_y[rows]})
    validate = theano.function([], [loss, error], givens={X: valid_x, Y: valid_y})

    for epoch in range(1, EPOCHS + 1):
        training_loss = np.mean([train(i) for i in range(train_x.get_value(borrow=True).shape[0] // BATCH)])
        valid_loss, valid_error = validate()
        print(f"epoch {epoch}: loss {training_loss:.6f}, validation loss {valid_loss:.6f}, error {valid_error:.3f}")


if __name__ == "__main__":
    count, side = (*map(int, sys.argv[1:]), *(6000, 12)[len(sys.argv) - 1 :])
    with tempfile.TemporaryDirectory() as scratch:
        write_photographs(Path(scratch), count, side)
        main(Path(scratch))
