"""A lazy array's casts and arithmetic, on a batch that has crossed the bus."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Callable

import numpy as np

from gpuslab.device.backends.cpu import DeviceArray
from gpuslab.sources.derived.bus import Widening
from gpuslab.sources.derived.steps import C_EXPRESSIONS, CAST, Steps, applied

Widen = Callable[[DeviceArray], DeviceArray]


def copier(dtype: np.dtype) -> Widen:
    """A function that copies a batch to this dtype, and that C can call without entering Python."""
    return operator.methodcaller("astype", dtype, "C")


def widener(widening: Widening) -> Widen:
    """A function that gives a batch's finished values, in a new array."""
    if widening.is_cast:
        return copier(widening.dtype)
    branches = list(map(_Arithmetic, widening.branches))
    return branches[0] if len(branches) == 1 else functools.partial(_by_tags, branches, widening.row_shape)


class _Arithmetic:
    """A function that applies some steps to a batch.

    Each step is a kernel of its own, since a fused multiplication and addition would round otherwise than NumPy.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._operands: list[list[DeviceArray]] = []  # each step's, on the card

    def __call__(self, batch: Any) -> DeviceArray:
        if isinstance(batch, np.ndarray):
            return np.ascontiguousarray(applied(self._steps, batch))
        import pygpu

        context, steps = batch.context, self._steps
        if not self._operands:
            self._operands = [[] if s.operand is None else [pygpu.array(s.operand, context=context)] for s in steps]
        if not batch.size:
            return pygpu.empty(batch.shape, steps[-1].dtype, context=context)
        for step, operands in zip(steps, self._operands):
            if step.name == CAST:
                batch = batch.astype(step.dtype, "C")
            else:
                _update(C_EXPRESSIONS[step.name].format(*"ba" if step.is_reflected else "ab"), batch, *operands)
        return batch


def _by_tags(branches: list[_Arithmetic], row_shape: tuple[int, ...], tagged: Any) -> DeviceArray:
    """Each row's values by the branch that its tag names."""
    n_rows, size = tagged.shape[0], math.prod(row_shape)
    flat = tagged.reshape((n_rows, tagged.shape[-1]))
    values = flat[:, :size].copy("C").reshape((n_rows, *row_shape))
    tags = flat[:, size].copy("C").reshape((n_rows, *[1] * len(row_shape)))
    result: Any = branches[0](values)
    for number, branch in enumerate(branches[1:] if n_rows else (), 1):
        if isinstance(result, np.ndarray):
            chosen = tags.ravel() == number
            result[chosen] = branch(values[chosen])
        else:
            _update(f"c == {number} ? b : a", result, branch(values), tags)
    return result


def _update(expression: str, *arrays: Any) -> None:
    """Give the first array, `a`, the values of a C expression of it and of the others, `b` and `c`."""
    _kernel(arrays[0].context, expression, *(array.dtype for array in arrays))(*arrays, broadcast=True)


@functools.lru_cache(maxsize=None)
def _kernel(context: object, expression: str, *dtypes: np.dtype) -> Any:
    from pygpu.elemwise import GpuElemwise, arg

    arguments = [arg(name, dtype, read=True, write=name == "a") for name, dtype in zip("abc", dtypes)]
    return GpuElemwise(context, f"a = {expression}", arguments)
