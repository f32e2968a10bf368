"""The Op that does a lazy array's casts and arithmetic on a feed's batch."""

from __future__ import annotations

from typing import Any, Sequence

from gpuslab.device.arithmetic import widener
from gpuslab.framework import fw
from gpuslab.graph.ops.slab_ops import OnDevice
from gpuslab.graph.traversal import Cell, Variables
from gpuslab.pickles import stable_name
from gpuslab.sources.derived.steps import Steps


def widened(rows: fw.Variable, steps: Steps, on_gpu: bool) -> fw.Variable:
    """The rows after the steps. Stock Ops would round otherwise than NumPy, since `x / 255` becomes a product."""
    if len(steps) < 2:
        return fw.T.cast(rows, steps[0].dtype.name) if steps else rows
    return Widen(fw.TensorType(steps[-1].dtype.name, rows.broadcastable), steps, on_gpu).tensor(rows)


@stable_name
class Widen(OnDevice):
    """A new array with its input's values after some steps."""

    __props__ = ("type", "on_gpu", "keys")

    def __init__(self, type: fw.TensorType, steps: Steps, on_gpu: bool) -> None:
        super().__init__(type)
        self.on_gpu &= on_gpu
        self.steps, self.keys, self._widen = steps, tuple(step.key for step in steps), widener(steps)

    def __reduce__(self) -> tuple[Any, ...]:
        return Widen, (self.type, self.steps, self.on_gpu)

    def make_node(self, rows: fw.Variable) -> fw.Apply:
        rows = fw.core.gpuarray.as_gpuarray_variable(rows, None) if self.on_gpu else fw.T.as_tensor_variable(rows)
        return fw.Apply(self, [rows], [self.new_output()])

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        outputs[0][0] = self._widen(inputs[0])

    def infer_shape(self, node: fw.Apply, shapes: Sequence[Variables]) -> Sequence[Variables]:
        return shapes

    def __str__(self) -> str:
        return f"Widen{{{', '.join(step.name for step in self.steps)}}}"
