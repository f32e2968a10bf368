"""Forecast six hours from the day before: scripts/in-env python -m examples.forecaster"""

import tempfile
from pathlib import Path

import numpy as np
import theano
import theano.tensor as T

import gpuslab
from examples import fields

PAST, AHEAD, GRID = 24, 6, (8, 24)


def pairs(series):
    """Each day of the series, and the hours that follow it. No pair reaches past the series."""
    return gpuslab.windows(series[:-AHEAD], PAST), gpuslab.windows(series[PAST:], AHEAD)


def main(folder, epochs=8):
    with gpuslab.create(folder / "t2m.zarr", GRID, "float32") as writer:
        writer.append(fields.temperatures(1000, GRID))
    series = gpuslab.open(folder / "t2m.zarr")
    training, held_out = series[:800], series[800:]
    climate = training.mean(0)

    # Each place's next hours are a weighted sum of the day's hours there and up to AHEAD steps to the west.
    past, future = T.ftensor4("past"), T.ftensor4("future")
    weights = theano.shared(np.zeros((AHEAD + 1, PAST, AHEAD), "float32"))
    anomalies = (past - climate).dimshuffle(0, 2, 3, 1)
    forecast = sum(T.roll(anomalies, west, axis=2).dot(weights[west]) for west in range(AHEAD + 1))
    error = T.sqr(forecast.dimshuffle(0, 3, 1, 2) + climate - future).mean()
    persistence = T.sqr(past[:, -1:, :, :].mean(1, keepdims=True) - future).mean()

    feed = gpuslab.Feed(*pairs(training), batch_size=16)
    updates = [(weights, weights - np.float32(0.002) * T.grad(error, weights))]
    train = theano.function([feed.index], error, updates=updates, givens=dict(zip([past, future], feed.batch)))
    for i in feed.steps(epochs * len(feed)):
        train(i)

    whole_set = dict(zip([past, future], map(gpuslab.load, pairs(held_out))))
    errors = theano.function([], [error, persistence], givens=whole_set)()
    return dict(zip(["forecast", "persistence"], map(float, np.sqrt(errors))))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("Errors on held-out days, in kelvin:", main(Path(scratch)))
