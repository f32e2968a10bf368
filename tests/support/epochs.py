"""Passes over `gpuslab.batches`."""

import numpy as np

import gpuslab
from tests.support import assert_same


def ids_of(batches):
    """The row numbers in a pass whose first array holds them."""
    return [row for batch in batches for row in batch[0].tolist()]


def checked_epoch(source, expected, **options):
    """The rows that one epoch serves, in its order. Each batch must have those rows of the ndarray `expected`."""
    served = list(gpuslab.batches(np.arange(len(expected)), source, **options))
    for rows, values in served:
        assert_same(values, expected[rows])
    return np.concatenate([rows for rows, _ in served])
