"""Running the user's augmentation on a batch."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from gpuslab.errors import WrongTypeError
from gpuslab.io.prefetcher import Batch
from gpuslab.sampling.epoch_sampler import Sampler
from gpuslab.sampling.permutations import key_of


def apply_transform(transform: Callable[..., Any], sampler: Sampler, time_major: bool, batch: Batch) -> None:
    """The generator depends on the batch alone, and not on which thread gets there first."""
    rng = np.random.default_rng(key_of(sampler.order.seed, batch.epoch, sampler.rank, batch.number, "transform"))
    result = transform(*batch.arrays, rng)
    arrays = [np.asarray(array) for array in (result if isinstance(result, (tuple, list)) else [result])]
    has_rows = [len(batch.rows) in array.shape[: 1 + time_major] and array.dtype.kind in "biufc" for array in arrays]
    if not arrays or not all(has_rows):
        found = ", ".join(f"{array.dtype} {array.shape}" for array in arrays) or "nothing"
        raise WrongTypeError(
            f"transform must return a numeric array, or a tuple of them, with the batch's {len(batch.rows)} rows. "
            f"It returned {found}."
        )
    batch.arrays = arrays
