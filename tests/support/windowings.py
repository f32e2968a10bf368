"""Drawn windows, and NumPy's values for them."""

import numpy as np
from hypothesis import strategies as st

from tests.support import (
    sample,
)

VOLUME = sample((23, 9, 14))


def by_numpy(array, size, step=1, axis=None):
    size = np.atleast_1d(size)
    axes = np.arange(len(size)) if axis is None else np.atleast_1d(axis) % array.ndim
    if (np.array(array.shape)[axes] < size).any():
        shape = np.array(array.shape)
        shape[axes] = size
        return np.empty((0, *shape), array.dtype)
    slid = np.lib.stride_tricks.sliding_window_view(array, tuple(size), tuple(axes))
    steps = dict(zip(axes, np.broadcast_to(step, size.shape)))
    slid = slid[tuple(slice(None, None, steps.get(k, 1)) for k in range(array.ndim))]
    within = {axis: array.ndim + k for k, axis in enumerate(axes)}
    slid = slid.transpose(*sorted(axes), *(within.get(k, k) for k in range(array.ndim)))
    return slid.reshape(-1, *slid.shape[len(axes) :])


@st.composite
def windowings(draw, shape=VOLUME.shape):
    axes = draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    size = [draw(st.integers(1, shape[axis])) for axis in axes]
    step = [draw(st.sampled_from([1, 1, 2, 3, 7])) for _ in axes]
    return {"size": size, "step": step, "axis": [axis - len(shape) * draw(st.booleans()) for axis in axes]}


def slices_of(draw, shape):
    """Some of a lazy array that is a lazy array again."""
    later = [st.one_of(st.just(slice(None)), st.slices(length), st.integers(0, length - 1)) for length in shape[1:]]
    return (draw(st.one_of(st.just(slice(None)), st.slices(shape[0]))), *map(draw, later))
