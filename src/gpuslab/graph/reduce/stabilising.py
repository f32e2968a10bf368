"""The frameworks' stabilising rewrites that reach across a reduction, which they can't see once that is in a pass.

All others join elementwise Ops, softmax and cross-entropy, and a piece or a batch has those together.
"""

from __future__ import annotations

from typing import Callable

from gpuslab.framework import fw
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.rewrite.rowwise import OnePassReduction, reduced_axes
from gpuslab.graph.totals import ADD, ARGMAX, LOG_SUM_EXP
from gpuslab.graph.traversal import Variables, like, rebuilt, scalar_op_of, with_inputs

_SATURATING = ("Exp", "Log", "Tanh", "ScalarSigmoid", "ScalarSoftplus")


def with_stable_reductions(outputs: Variables) -> Variables:
    """The graph with stable forms of a logarithm, a softmax and an argmax that reach across a whole set's rows."""
    lazy = LazyVariables([])
    used = {*outputs, *(variable for node in fw.nodes_of(outputs) for variable in node.inputs)}
    logarithms: dict[fw.Variable, fw.Variable] = {}  # of each softmax over rows

    def restate(node: fw.Apply, inputs: Variables) -> Variables:
        same = with_inputs(node, inputs)
        lazy.extend(same)
        if lazy.total_of(same[-1]) == ARGMAX and fw.pushes_argmax_down() and node.outputs[0] not in used:
            return with_inputs(node, [_before_saturation(inputs[0])])
        if scalar_op_of(node) == "Log" and inputs[0] in logarithms:
            return [like(same[0], logarithms[inputs[0]])]
        rule = _RULES.get(scalar_op_of(node))
        stable = rule(lazy, *inputs) if rule and same[0].dtype.startswith("float") else None
        if stable is None:
            return same
        output = like(same[0], stable)
        if rule is _softmax:
            logarithms[output] = stable.owner.inputs[0]
        return [output]

    return rebuilt(outputs, restate)


def _before_saturation(values: fw.Variable) -> fw.Variable:
    """The argument of a sigmoid, say. Theano takes the argmax of that, where confident ones don't tie."""
    while scalar_op_of(values.owner) in _SATURATING and values.owner.inputs[0].type == values.type:
        values = values.owner.inputs[0]
    return values


def _logarithm(lazy: LazyVariables, values: fw.Variable) -> fw.Variable | None:
    node = values.owner
    if (total := _log_sum_exp(lazy, values)) is not None:
        return total
    if (quotient := _divided_sum(lazy, values)) is not None:
        total, divisor = quotient
        return total - fw.T.log(divisor)
    if node and isinstance(node.op, fw.DimShuffle):
        inner = _logarithm(lazy, node.inputs[0])
        return None if inner is None else inner.dimshuffle(node.op.new_order)
    is_absolute = scalar_op_of(node) == "Abs"
    product = node.inputs[0] if is_absolute else values
    if lazy.total_of(product) != "multiply" or not product.dtype.startswith("float"):
        return None
    factors, axes = product.owner.inputs[0].astype("float64"), reduced_axes(product.owner)
    magnitude = fw.T.log(abs(factors)).sum(axes)
    return magnitude if is_absolute else magnitude + fw.T.log(1 - 2 * ((factors < 0).sum(axes) % 2))


def _divided_sum(lazy: LazyVariables, values: fw.Variable) -> tuple[fw.Variable, fw.Variable] | None:
    """The logarithm of the sum and the divisor, if these values are a divided sum of exponentials, such as a mean.

    Several divisors are multiplied, since two negative ones have a logarithm only together.
    """
    node = values.owner
    if node and isinstance(node.op, fw.DimShuffle) and (inner := _divided_sum(lazy, node.inputs[0])):
        return inner[0].dimshuffle(node.op.new_order), inner[1].dimshuffle(node.op.new_order)
    if scalar_op_of(node) != "TrueDiv":
        return None
    numerator, divisor = node.inputs[0], node.inputs[1].astype("float64")
    if (total := _log_sum_exp(lazy, numerator)) is not None:
        return total, divisor
    inner = _divided_sum(lazy, numerator)
    return None if inner is None else (inner[0], inner[1] * divisor)


def _softmax(lazy: LazyVariables, numerator: fw.Variable, denominator: fw.Variable) -> fw.Variable | None:
    if scalar_op_of(numerator.owner) != "Exp" or (total := _log_sum_exp(lazy, denominator)) is None:
        return None
    return fw.T.exp(numerator.owner.inputs[0] - total)


def _log_sum_exp(lazy: LazyVariables, total: fw.Variable) -> fw.Variable | None:
    """The logarithm of `total` in float64, if that is a sum of exponentials over the rows."""
    node = total.owner
    if node and isinstance(node.op, fw.DimShuffle):
        inner = _log_sum_exp(lazy, node.inputs[0])
        return None if inner is None else inner.dimshuffle(node.op.new_order)
    if lazy.total_of(total) != ADD or type(node.op).__name__ != "Sum" or not total.dtype.startswith("float"):
        return None
    power = node.inputs[0].owner
    return OnePassReduction(LOG_SUM_EXP, reduced_axes(node))(power.inputs[0]) if scalar_op_of(power) == "Exp" else None


_RULES: dict[str, Callable[..., fw.Variable | None]] = {"Log": _logarithm, "TrueDiv": _softmax}
