"""A lazy array's casts and arithmetic, on a batch that has crossed the bus."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable

import numpy as np

from gpuslab.device.backends.cpu import DeviceArray
from gpuslab.sources.derived.steps import C_EXPRESSIONS, CAST, Steps, applied

Widen = Callable[[DeviceArray], DeviceArray]


def copier(dtype: np.dtype) -> Widen:
    """A function that C can call without entering Python."""
    return operator.methodcaller("astype", dtype, "C")


def widener(steps: Steps) -> Widen:
    """A function that gives a new array, with a batch's values after the steps. The first of them is a cast."""
    return copier(steps[0].dtype) if len(steps) == 1 else _Arithmetic(steps)


class _Arithmetic:
    """Each step is a kernel of its own, since a fused multiplication and addition would round otherwise than NumPy."""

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
                _kernel(context, step.name, step.dtype, step.is_reflected)(batch, *operands, broadcast=True)
        return batch


@functools.lru_cache(maxsize=None)
def _kernel(context: object, name: str, dtype: np.dtype, is_reflected: bool) -> Any:
    """A kernel that works in place on its first argument."""
    from pygpu.elemwise import GpuElemwise, arg

    expression = C_EXPRESSIONS[name].format(*"ba" if is_reflected else "ab")
    operands = [arg("b", dtype, read=True)] if "b" in expression else []
    return GpuElemwise(context, f"a = {expression}", [arg("a", dtype, read=True, write=True), *operands])
