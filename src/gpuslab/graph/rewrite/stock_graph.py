"""The first stages of the rewrite, which leave plain Ops only between a dataset and its uses."""

from __future__ import annotations

import math

from gpuslab.framework import fw
from gpuslab.graph.ops.lazy_ops import ConstantSlice, Data, Indexes, data_of
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.traversal import Variables, like, rebuilt, with_inputs


def with_stock_ops(outputs: Variables) -> Variables:
    """The graph with stock Ops only around `Data`.

    A constant slice becomes `Data`. A transfer to the card and back goes, and so does an `OpFromGraph` on `Data`.
    """
    return rebuilt(outputs, _as_stock)


def _as_stock(node: fw.Apply, inputs: Variables) -> Variables | None:
    op, parent = node.op, inputs[0].owner if inputs else None
    if parent and (type(op).__name__, type(parent.op).__name__) == ("HostFromGpu", "GpuFromHost"):
        return parent.inputs
    if parent and isinstance(op, (fw.Shape, fw.Shape_i)) and type(parent.op).__name__ == "GpuFromHost":
        return [op(*parent.inputs)]  # or the shape of a variable of the card's type would need all its values
    if type(op) is fw.OpFromGraph and any(each.owner and isinstance(each.owner.op, Data) for each in inputs):
        inlined = fw.expanded(node.clone_with_new_inputs(inputs))
        return inlined and rebuilt(inlined, _as_stock, {each: each for each in inputs})
    if not isinstance(op, Indexes):
        return None
    # `givens` may have put something else in the parent's place. Then this is an ordinary slice of that.
    if isinstance(op, ConstantSlice) and (
        op.dataset.own_view or (parent and getattr(parent.op, "dataset", None) is op.dataset.parent)
    ):
        return [data_of(op.dataset, node.outputs[0].type)]
    return fw.Apply(op.stock(), inputs, [node.outputs[0].type()]).outputs


def with_composites_expanded(outputs: Variables) -> Variables:
    """The graph with Ops on whole sets expanded: batch normalisation, say, into reductions and work on rows."""
    lazy = LazyVariables([])

    def expand(node: fw.Apply, inputs: Variables) -> Variables:
        same = with_inputs(node, inputs)
        lazy.extend(same)
        if same[0].owner in lazy.splits or not any(map(lazy.is_whole, inputs)):
            return same
        if isinstance(node.op, fw.Reshape) and same[0] not in lazy and lazy.is_whole(inputs[0]):
            return _reshaped_in_two_steps(node, inputs, lazy) or same
        graph = fw.expanded(same[0].owner)
        return same if graph is None else rebuilt(graph, expand, {variable: variable for variable in inputs})

    return rebuilt(outputs, expand)


def _reshaped_in_two_steps(node: fw.Apply, inputs: Variables, lazy: LazyVariables) -> Variables | None:
    """A reshape of rows that aren't outermost, in a form that can be split, or None.

    They are merged with later axes while they are put first.
    """
    array, axis = inputs[0], lazy[inputs[0]].axis
    for stop in range(axis + 2, array.ndim + 1):
        rows_first = array.dimshuffle([*range(axis, array.ndim), *range(axis)])
        lengths = [rows_first.shape[k] for k in range(array.ndim)]
        merged = rows_first.reshape([math.prod(lengths[: stop - axis]), *lengths[stop - axis :]])
        n_inner = merged.ndim - axis
        merged = merged.dimshuffle([*range(n_inner, merged.ndim), *range(n_inner)])
        outputs = [like(node.outputs[0], merged.reshape(inputs[1], ndim=node.outputs[0].ndim))]
        lazy.extend(outputs)
        if outputs[0] in lazy:
            return outputs
    return None
