"""The Op that does a lazy array's casts and arithmetic on a feed's batch."""

from __future__ import annotations

from typing import Any, Sequence

from gpuslab.device.arithmetic import widener
from gpuslab.framework import fw
from gpuslab.graph.ops.slab_ops import OnDevice
from gpuslab.graph.traversal import Cell, Variables
from gpuslab.pickles import stable_name
from gpuslab.sources.derived.bus import Widening


def widened(rows: fw.Variable, widening: Widening | None, on_gpu: bool) -> fw.Variable:
    """The finished rows. Stock Ops would round otherwise than NumPy, since `x / 255` becomes a product."""
    if widening is None or widening.is_cast:
        return fw.T.cast(rows, widening.dtype.name) if widening else rows
    return Widen(fw.TensorType(widening.dtype.name, rows.broadcastable), widening, on_gpu).tensor(rows)


@stable_name
class Widen(OnDevice):
    """A new array with the finished values of its input's rows."""

    __props__ = ("type", "on_gpu", "keys", "row_shape")

    def __init__(self, type: fw.TensorType, widening: Widening, on_gpu: bool) -> None:
        super().__init__(type)
        self.on_gpu &= on_gpu
        self.widening, self.row_shape, self._widen = widening, widening.row_shape, widener(widening)
        self.keys = tuple(tuple(step.key for step in steps) for steps in widening.branches)

    def __reduce__(self) -> tuple[object, ...]:
        return Widen, (self.type, self.widening, self.on_gpu)

    def make_node(self, rows: fw.Variable) -> fw.Apply:
        rows = fw.core.gpuarray.as_gpuarray_variable(rows, None) if self.on_gpu else fw.T.as_tensor_variable(rows)
        return fw.Apply(self, [rows], [self.new_output()])

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        outputs[0][0] = self._widen(inputs[0])

    def infer_shape(self, node: fw.Apply, shapes: Sequence[Variables]) -> Sequence[Variables]:
        return [(shapes[0][0], *(fw.T.constant(length, dtype="int64") for length in self.row_shape))]

    def __str__(self) -> str:
        return f"Widen{{{', '.join(step.name for step in self.widening.branches[0])}}}"
