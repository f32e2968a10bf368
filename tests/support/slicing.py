"""A small dataset, and functions that slice it."""

import numpy as np

from tests.support import sample
from tests.support.framework import T, theano

X = sample((200, 6))


def slicer(x, **options):
    a, b = T.lscalars(2)
    return theano.function([a, b], x[a:b], **options)


def one_pass(rows, n_rows=200, batch=10):
    return np.concatenate([rows(a, a + batch) for a in range(0, n_rows, batch)])
