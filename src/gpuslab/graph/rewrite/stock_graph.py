"""The first stage of the rewrite, which leaves nothing between a dataset and its uses."""

from __future__ import annotations

from gpuslab.framework import fw
from gpuslab.graph.ops.lazy_ops import ConstantSlice, Data, Indexes, data_of
from gpuslab.graph.rewrite.analysis import Variables, rebuilt


def with_stock_ops(outputs: Variables) -> Variables:
    """A constant slice becomes `Data`. A transfer to the card and back goes, and so does an `OpFromGraph` on `Data`."""
    return rebuilt(outputs, _as_stock)


def _as_stock(node: fw.Apply, inputs: Variables) -> Variables | None:
    op, parent = node.op, inputs[0].owner if inputs else None
    if parent and (type(op).__name__, type(parent.op).__name__) == ("HostFromGpu", "GpuFromHost"):
        return parent.inputs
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
