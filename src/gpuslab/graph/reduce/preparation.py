"""Restating a graph on whole sets so that more of it can be split, in fewer passes."""

from __future__ import annotations

import math
from typing import Any

from gpuslab.framework import fw
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.rewrite.rowwise import OnePassReduction, reduced_axes
from gpuslab.graph.rewrite.scan.splits import is_fill
from gpuslab.graph.row_steps import at_least_one
from gpuslab.graph.shapes import as_lengths, symbolic_shapes
from gpuslab.graph.totals import ADD, DEVIATIONS
from gpuslab.graph.traversal import Variables, like, rebuilt, scalar_op_of, with_inputs


def with_fewer_passes(outputs: Variables) -> Variables:
    """The graph in which nothing waits for a reduction only to have its shape, or a mean to take deviations from.

    The start of a gradient needs only such a shape.
    """
    lazy = LazyVariables(outputs)
    later: set[fw.Variable] = set()  # known only after a pass
    for node in lazy.nodes:
        if any(map(lazy.total_of, node.outputs)) or any(variable in later for variable in node.inputs):
            later.update(node.outputs)
    shapes = _Shapes()
    # Once a slice is the only use of an elementwise result, Theano moves it up, between a logarithm and its sigmoid.
    sliced = {node.inputs[0] for node in lazy.nodes if isinstance(node.op, fw.Subtensor)}
    sliced = {variable for variable in sliced if variable not in lazy and scalar_op_of(variable.owner)}

    def restate(node: fw.Apply, inputs: Variables) -> Variables:
        waits = inputs and inputs[0] in shapes.later and node.inputs[0] not in sliced
        if waits and (new := _from_the_shape(node, inputs, shapes.of(inputs[0]))):
            return [like(node.outputs[0], new[0])]
        outputs = with_inputs(node, inputs)
        found = _squared_difference(node) if lazy.total_of(node.outputs[0]) == ADD else None
        if found and lazy.is_whole(found[0]) and found[1] in later and (now := _squared_difference(outputs[0].owner)):
            outputs = [_in_one_pass(node, *now)]
        shapes.later.update(new for old, new in zip(node.outputs, outputs) if old in later and old not in lazy)
        return outputs

    return rebuilt(outputs, restate) if later else outputs


class _Shapes:
    """The symbolic shapes of variables. Those in `later` are inferred, so that a shape doesn't wait for a pass."""

    def __init__(self) -> None:
        self.later: set[fw.Variable] = set()
        self._found: dict[fw.Variable, list[fw.Variable]] = {}

    def of(self, variable: fw.Variable) -> Any:
        if not isinstance(variable.type, fw.TensorType):
            return None
        if variable not in self._found:
            lengths = [None] * variable.ndim
            if variable in self.later and variable.ndim:
                lengths = symbolic_shapes(variable.owner, list(map(self.of, variable.owner.inputs)))[variable.index]
            self._found[variable] = as_lengths(variable, lengths)
        return self._found[variable]


def _from_the_shape(node: fw.Apply, inputs: Variables, shape: Variables) -> Variables:
    if isinstance(node.op, fw.Shape):
        return [fw.MakeVector("int64")(*shape)]
    if isinstance(node.op, fw.Shape_i):
        return [shape[node.op.i]]
    if is_fill(node) and inputs[0].broadcastable == node.outputs[0].broadcastable:
        return [fw.T.alloc(inputs[1], *shape) if shape else inputs[1]]
    return []


def _squared_difference(node: fw.Apply) -> Variables | None:
    """`values` and `centre`, if this is the sum of `(values - centre) ** 2` along axes that the centre lacks."""
    square = node.inputs[0].owner if type(node.op).__name__ == "Sum" else None
    is_power = scalar_op_of(square) == "Pow" and fw.constant_of(square.inputs[1]) == 2  # type: ignore[union-attr]
    if (
        square is None
        or not (is_power or scalar_op_of(square) == "Sqr")
        or scalar_op_of(square.inputs[0].owner) != "Sub"
    ):
        return None
    values, centre = square.inputs[0].owner.inputs
    is_real = node.inputs[0].dtype.startswith("float") and values.broadcastable == node.inputs[0].broadcastable
    return (values, centre) if is_real and all(centre.broadcastable[axis] for axis in reduced_axes(node)) else None


def _in_one_pass(node: fw.Apply, values: fw.Variable, centre: fw.Variable) -> fw.Variable:
    axes, output = reduced_axes(node), node.outputs[0]
    count = math.prod(values.shape[axis] for axis in axes)
    mean = values.astype("float64").sum(axes) / at_least_one(count)  # Theano's rewrites mishandle sum's `dtype`
    offset = mean - centre.dimshuffle([axis for axis in range(centre.ndim) if axis not in axes])
    total = OnePassReduction(DEVIATIONS, axes)(values) + fw.T.switch(count, count * fw.T.sqr(offset), 0)
    return like(output, fw.T.switch(fw.T.isinf(offset), abs(offset), total))
