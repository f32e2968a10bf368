"""From a graph on `Data` to one that fetches batches, and passes over whole sets in pieces."""

from __future__ import annotations

import collections
from typing import Collection

from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.ops.lazy_ops import Data
from gpuslab.graph.ops.slab_ops import FetchWhole
from gpuslab.graph.reduce.piecewise import Pass, Piecewise, Result, placed
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.rewrite.evaluation_plan import EvaluationPlan, is_end_of_a_sum
from gpuslab.graph.rewrite.pushdown import Pushdown
from gpuslab.graph.rewrite.refusals import named, require_inputs_fit, require_known_to_fit
from gpuslab.graph.rewrite.residence import require_paging_suffices
from gpuslab.graph.rewrite.rowwise import is_softmax
from gpuslab.graph.rewrite.selections import varies
from gpuslab.graph.rewrite.static_shapes import StaticShapes
from gpuslab.graph.row_steps import Piece
from gpuslab.graph.totals import ADD
from gpuslab.graph.traversal import Variables, groups_that_share, in_order, is_stock, with_inputs


def served_from_slabs(
    outputs: Variables, kept: list[object], movable: Collection[Dataset], n_last: int = 0
) -> list[fw.Variable]:
    """The same values, from a graph of stock Ops and `Data` to one without `Data`. `kept` is given the passes.

    A pass is built even where the data fits, since `set_value` may bring more. The last `n_last` outputs get
    passes of their own, after all others.
    """
    lazy = LazyVariables(outputs)
    plan, pushdown = EvaluationPlan(lazy, outputs), Pushdown(lazy)
    whole = list(
        dict.fromkeys(node.op.dataset for node in lazy.nodes if isinstance(node.op, Data) and node in plan.in_full)
    )
    require_paging_suffices(lazy, whole, movable)
    last = plan.by_pass.intersection(outputs[len(outputs) - n_last :])
    plan.depth.update(dict.fromkeys(last, max(plan.depth.values(), default=0) + 1))
    nodes: dict[int, list[fw.Apply]] = collections.defaultdict(list)  # by their depth
    targets: dict[int, list[fw.Variable]] = collections.defaultdict(list)
    for node in lazy.nodes:
        if node in plan.in_full:
            nodes[plan.depth[node.outputs[0]]].append(node)
        for output in filter(plan.by_pass.__contains__, node.outputs):
            targets[plan.depth[output]].append(output)
    for depth in sorted({*nodes, *targets}):
        for group in groups_that_share({target: _rows_under(target, pushdown) for target in targets[depth]}):
            kept.append(_add_pass(group, plan, pushdown))
        for node in nodes[depth]:
            if isinstance(op := node.op, Data):
                reason = named(plan.needed_by[node.outputs[0]])
                require_known_to_fit(op.dataset, whole, reason)
                fetch = FetchWhole(op.dataset, op.type, tuple(each for each in whole if each is not op.dataset), reason)
                pushdown.build(node.outputs[0], fetch.tensor(*map(pushdown.full, node.inputs)), by_rows=True)
            else:
                # Theano stabilises `log(sigmoid(z))` and its kin only where it sees them together.
                is_repeated = node in lazy.splits and (isinstance(node.op, fw.Elemwise) or is_softmax(node))
                is_as_it_is = node in plan.of_labels
                built = with_inputs(node, [pushdown.full(node.inputs[0])]) if is_as_it_is else pushdown.in_full(node)
                for old, new in zip(node.outputs, built):
                    pushdown.build(old, new, by_rows=is_repeated)
    return [pushdown.full(variable) for variable in outputs]


def _source_of(target: fw.Variable, lazy: LazyVariables) -> fw.Variable:
    return target.owner.inputs[0] if is_end_of_a_sum(target.owner, lazy) else target


def _rows_under(target: fw.Variable, pushdown: Pushdown) -> set[Dataset | fw.Apply]:
    """The datasets and nodes that it follows from row by row. Targets that share any of them share a pass."""
    nodes = in_order([_source_of(target, pushdown.lazy)], pushdown.same_rows)
    return {node.op.dataset if isinstance(node.op, Data) else node for node in nodes}


def _add_pass(targets: Variables, plan: EvaluationPlan, pushdown: Pushdown) -> Pass:
    lazy, piece = pushdown.lazy, Piece()
    results, parts = [], []
    for target in targets:
        source = _source_of(target, lazy)
        given = pushdown.of_a_piece(source, piece)
        if source is not target:
            (given,) = with_inputs(target.owner, [given, *target.owner.inputs[1:]])
        given = list(given) if isinstance(given, tuple) else [given]
        if target in lazy:
            given.append(pushdown.outer_repeats(target))
            results.append(Result(target.type, lazy[target].axis, len(given), named(plan.needed_by[target])))
        else:
            given[0] = placed(fw.with_pattern(_not_narrowed(given[0]), target.broadcastable))
            results.append(Result(target.type, lazy.total_of(source) or ADD, len(given)))
        parts += given
    lengths = [fw.T.cast(length, "int64") for length in piece.steps]
    for message, condition in piece.checks or ():
        lengths[0] = fw.Assert(message)(lengths[0], condition)
    ops = ops_under([*lengths, *parts])
    outer, inner, parts = _cut_out(parts, [piece.start, piece.stop, piece.n_units])
    require_inputs_fit(outer, StaticShapes())
    work = Pass(inner, parts, results, len(lengths))
    is_pure = all(is_stock(op) or type(op).__module__.startswith("gpuslab.") for op in ops)
    if is_pure and not varies([*lengths, *outer]):
        in_a_step = any(selection and selection.chooses_few for selection in map(lazy.selection, lazy.nodes))
        work.remember([op.handle.dataset for op in ops if hasattr(op, "handle")], in_a_step)
    for target, output in zip(targets, Piecewise(work)(*lengths, *map(placed, outer), return_list=True)):
        pushdown.build(target, fw.T.as_tensor_variable(output), by_rows=True)
    for target, result in zip(targets, results):
        if result.needed_by:
            require_known_to_fit(lazy.known.nbytes(target), work.datasets, result.needed_by)
    return work


def _not_narrowed(part: fw.Variable) -> fw.Variable:
    """The part in float64 if it is a product, or a sum in float16, which may overflow where the whole doesn't."""
    op = part.owner.op if part.owner else None
    is_at_risk = (type(op).__name__, part.dtype) in (("Prod", "float32"), ("Prod", "float16"), ("Sum", "float16"))
    if op is None or not (is_at_risk and is_stock(op)):
        return part
    return type(op)(axis=op.axis)(part.owner.inputs[0].astype("float64"))


def ops_under(variables: Variables) -> list[fw.Op]:
    """The Ops under these variables, with those inside scans and passes."""
    ops = [node.op for node in fw.nodes_of(variables)]
    graphs = [fw.inner_outputs(op) for op in ops if isinstance(op, fw.Scan)]
    graphs += [op.work.outputs for op in ops if isinstance(op, Piecewise)]
    return [*ops, *(op for outputs in graphs for op in ops_under(list(outputs)))]


def _cut_out(outputs: Variables, bounds: Variables) -> tuple[list[fw.Variable], list[fw.Variable], list[fw.Variable]]:
    """The graph of one piece: the values that it takes from outside, its inputs (`bounds` first) and its outputs."""
    inside, fixed = set(bounds), set()
    for node in in_order(outputs):
        if any(variable in inside for variable in node.inputs):
            inside.update(node.outputs)
        elif is_stock(node.op) and all(x in fixed or isinstance(x, fw.Constant) for x in node.inputs):
            fixed.update(node.outputs)

    def is_outside(node: fw.Apply) -> bool:
        """Theano's rewrites need to see constants and broadcasts."""
        output = node.outputs[0]
        is_value = isinstance(output.type, fw.TensorType) and not isinstance(node.op, fw.DimShuffle)
        return is_value and output not in inside and output not in fixed

    new: dict[fw.Variable, fw.Variable] = {bound: bound for bound in bounds}
    outer, inner = [], list(bounds)

    def within(variable: fw.Variable) -> fw.Variable:
        if variable not in new and isinstance(variable, fw.Constant):
            new[variable] = variable.clone()
        elif variable not in new:
            outer.append(variable)
            inner.append(placed(variable).type())
            new[variable] = inner[-1] if inner[-1].type == variable.type else fw.T.as_tensor_variable(inner[-1])
        return new[variable]

    for node in in_order(outputs, is_done=is_outside):
        new.update(zip(node.outputs, node.clone_with_new_inputs(list(map(within, node.inputs))).outputs))
    return outer, inner, list(map(within, outputs))
