"""Moving the reductions over whole sets out of a scan's step, where they are the same in every step.

A step has its own copy of each expression that it uses by closure, and so has the step of its gradient. Each copy
would be a pass of its own, with other roundings, and a maximum's gradient would then miss its row.
"""

from __future__ import annotations

from gpuslab.framework import fw
from gpuslab.graph.ops.lazy_ops import Indexes
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.rewrite.stock_graph import with_composites_expanded, with_stock_ops
from gpuslab.graph.traversal import Variables, is_stock, rebuilt, with_inputs


def with_totals_outside_scans(outputs: Variables) -> Variables:
    lazy = LazyVariables([])

    def move_out(node: fw.Apply, inputs: Variables) -> Variables | None:
        if not isinstance(node.op, fw.Scan):
            return None
        lazy.extend(inputs)
        fixed = node.op.outer_non_seqs(inputs)
        if not any(map(lazy.is_whole, fixed)):
            return None
        inner_inputs, inner_outputs = fw.inner_graph(node.op)
        outside = _outside(inner_outputs, dict(zip(inner_inputs[len(inner_inputs) - len(fixed) :], fixed)))
        outside = dict(zip(outside, with_composites_expanded(with_stock_ops(list(outside.values())))))
        lazy.extend(list(outside.values()))
        totals = {inner: inner.type() for inner in outside if inner.owner and lazy.total_of(outside[inner])}
        if not totals:
            return None
        scan = fw.scan_like(node.op, [*inner_inputs, *totals.values()], rebuilt(inner_outputs, replacing=totals))
        return scan(*inputs, *(outside[inner] for inner in totals), return_list=True)

    moved = rebuilt(outputs, move_out)
    return outputs if all(new is old for new, old in zip(moved, outputs)) else _merged(moved)


def _outside(inner_outputs: Variables, fixed: dict[fw.Variable, fw.Variable]) -> dict[fw.Variable, fw.Variable]:
    """The outer graph's twin of each variable of a step that follows from its non-sequences alone."""
    outside = dict(fixed)
    for node in fw.nodes_of(inner_outputs):
        is_known = is_stock(node.op) or isinstance(node.op, Indexes)
        if is_known and all(each in outside or isinstance(each, fw.Constant) for each in node.inputs):
            inputs = [outside[each] if each in outside else each.clone() for each in node.inputs]
            outside.update(zip(node.outputs, node.clone_with_new_inputs(inputs).outputs))
    return outside


def _merged(outputs: Variables) -> Variables:
    """The same graph, with one node for each Op on the same inputs."""
    seen: dict[tuple[object, ...], Variables] = {}

    def first_of_its_kind(node: fw.Apply, inputs: Variables) -> Variables:
        key = node.op, *(each.signature() if isinstance(each, fw.Constant) else each for each in inputs)
        if key not in seen:
            seen[key] = with_inputs(node, inputs)
        return seen[key]

    return rebuilt(outputs, first_of_its_kind)
