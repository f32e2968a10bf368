"""The small shared variables that training functions only read, such as a learning rate."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from gpuslab.graph.variable.containers import dataset_of

_MOST_BYTES = 2**16


def small_ones(variables: Iterable[Any]) -> list[Any]:
    """Labels beside large data are left out: restored without it, they would belong to other rows."""
    variables = list(variables)
    large = [_shape(each) for each in variables if not is_small(each)]
    lengths = {shape[0] for shape in large if shape}
    return [each for each in variables if is_small(each) and not lengths.intersection(_shape(each)[:1])]


def is_small(variable: Any) -> bool:
    """A dataset never is, since its container holds no values."""
    held = variable.container.storage[0]
    if not hasattr(held, "flags") or np.dtype(held.dtype).kind not in "biufc":  # no array of the host or the device
        return False
    return not dataset_of(variable) and 0 < held.size * np.dtype(held.dtype).itemsize <= _MOST_BYTES


def _shape(variable: Any) -> tuple[int, ...]:
    dataset = dataset_of(variable)
    return tuple(dataset.view.shape if dataset else getattr(variable.container.storage[0], "shape", ()))
