"""Restating minima and the places of maxima, so that cutting the graph can't change them."""

from __future__ import annotations

from gpuslab.framework import fw
from gpuslab.graph.ops.lazy_ops import Data
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.rewrite.rowwise import reduced_axes
from gpuslab.graph.traversal import Variables, rebuilt, scalar_op_of, with_inputs


def with_true_minima(outputs: Variables) -> Variables:
    """The graph with one Op for each minimum of integers over a whole set.

    The frameworks build a minimum as `-max(-x)`, which misses an integer dtype's lowest value. A late rewrite of theirs
    mends that, but not once the maximum is in a pass.
    """
    lazy = LazyVariables(outputs)

    def restate(node: fw.Apply, inputs: Variables) -> Variables | None:
        if scalar_op_of(node) != "Neg" or not node.outputs[0].dtype.startswith("int"):
            return None
        if lazy.total_of(_without_new_axes(node.inputs[0])) != "maximum":
            return None
        largest = _without_new_axes(inputs[0])
        if not _is_maximum(largest) or scalar_op_of(negation := largest.owner.inputs[0].owner) != "Neg":
            return None
        smallest = fw.minimum_along(negation.inputs[0], reduced_axes(largest.owner))
        return rebuilt(inputs, replacing={largest: smallest})

    return rebuilt(outputs, restate)


def with_maxima_by_position(outputs: Variables) -> Variables:
    """The graph in which `eq(maximum, values)` also holds in the row where the maximum was found.

    The gradient of a maximum finds its row that way, in a later pass than the maximum's. That pass computes the values
    anew, perhaps with other roundings.
    """
    lazy = LazyVariables(outputs)

    def restate(node: fw.Apply, inputs: Variables) -> Variables | None:
        for place in (0, 1) if scalar_op_of(node) == "EQ" else ():
            largest, values = _without_new_axes(node.inputs[place]), node.inputs[1 - place]
            if lazy.total_of(largest) != "maximum" or not _is_maximum(largest) or largest.owner.inputs[0] is not values:
                continue
            is_rounded = values.dtype.startswith("float") and not isinstance(values.owner.op, Data)
            axes = reduced_axes(largest.owner)
            if is_rounded and lazy[values].outer_repeats == 1 and _keeps_axes(node.inputs[place], axes):
                is_a_number = fw.T.eq(inputs[place], inputs[place])
                return [with_inputs(node, inputs)[0] | (_is_first_largest(inputs[1 - place], axes) & is_a_number)]
        return None

    return rebuilt(outputs, restate)


def _is_first_largest(values: fw.Variable, axes: list[int]) -> fw.Variable:
    position = fw.T.constant(0, dtype="int64")
    for axis in axes:
        order = [0 if other == axis else "x" for other in range(values.ndim)]
        numbers = fw.T.arange(values.shape[axis], dtype="int64").dimshuffle(order)
        position = position * values.shape[axis] + numbers
    return fw.with_pattern(fw.T.eq(position, fw.T.argmax(values, axes, keepdims=True)), values.broadcastable)


def _is_maximum(variable: fw.Variable) -> bool:
    return variable.owner is not None and variable.index == 0 and isinstance(variable.owner.op, fw.REDUCTIONS)


def _without_new_axes(variable: fw.Variable) -> fw.Variable:
    while variable.owner and isinstance(variable.owner.op, fw.DimShuffle):
        variable = variable.owner.inputs[0]
    return variable


def _keeps_axes(padded: fw.Variable, axes: list[int]) -> bool:
    """Whether a reduction along these axes was given them back as `keepdims` does."""
    order: list[int | str] = list(range(_without_new_axes(padded).ndim))
    shuffles = []
    while padded.owner and isinstance(padded.owner.op, fw.DimShuffle):
        shuffles.append(padded.owner.op.new_order)
        padded = padded.owner.inputs[0]
    kept = list(order)
    for new_order in reversed(shuffles):
        order = ["x" if axis == "x" else order[axis] for axis in new_order]
    return [axis for axis, each in enumerate(order) if each == "x"] == axes and [e for e in order if e != "x"] == kept
