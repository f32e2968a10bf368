"""Moving datasets into `scan`'s inner graph, where the choice of their rows is."""

from __future__ import annotations

from typing import Callable

from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.ops.lazy_ops import ConstantSlice, Data
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.rewrite.static_shapes import datasets_under, fit_whole, limit_of
from gpuslab.graph.traversal import Variables, rebuilt


def datasets_in(nodes: list[fw.Apply]) -> set[Dataset]:
    found = set()
    for node in nodes:
        if isinstance(node.op, (Data, ConstantSlice)):
            found.add(node.op.dataset)
        elif isinstance(node.op, fw.Scan):
            found |= datasets_in(fw.nodes_of(fw.inner_outputs(node.op)))
    return found


def without_unused_scan_outputs(outputs: Variables) -> Variables:
    """The graph without scans' unused outputs. A gradient's scan has one, as large as the dataset, for the data."""
    lazy = LazyVariables(outputs)
    used = {*outputs, *(variable for node in lazy.nodes for variable in node.inputs)}

    def prune(node: fw.Apply, inputs: Variables) -> Variables | None:
        unused = [place for place, output in enumerate(node.outputs) if output not in used]
        if not (isinstance(node.op, fw.Scan) and unused and any(map(lazy.is_whole, node.inputs))):
            return None
        inner_inputs, inner_outputs, inputs, places, op_for = fw.scan_parts(node.op, inputs, unused)
        new = op_for(inner_inputs, inner_outputs)(*inputs, return_list=True)
        return [new[places[place]] if place in places else output for place, output in enumerate(node.outputs)]

    return rebuilt(outputs, prune)


def with_scans_rewritten(outputs: Variables, rewrite: Callable[[Variables], Variables]) -> Variables:
    """Apply `rewrite` inside each scan, before Theano's own rewrites lift whole datasets out of the loop."""
    lazy = LazyVariables(outputs)

    def rewrite_scan(node: fw.Apply, inputs: Variables) -> Variables | None:
        op = node.op
        if not isinstance(op, fw.Scan) or node in lazy.splits:
            return None
        datasets = [each for each in op.outer_non_seqs(node.inputs) if each in lazy and not lazy[each].is_batch]
        streams = any(_is_streamed(each, lazy) for each in op.outer_seqs(node.inputs))
        if not datasets and not streams and not datasets_in(fw.nodes_of(fw.inner_outputs(op))):
            return None
        inner_inputs, inner_outputs, inputs, places, op_for = fw.scan_parts(op, inputs, [])
        n_fixed = len(op.outer_non_seqs(node.inputs))
        fixed = dict(zip(inner_inputs[len(inner_inputs) - n_fixed :], inputs[len(inputs) - n_fixed :]))
        inner_inputs, inputs = inner_inputs[: len(inner_inputs) - n_fixed], inputs[: len(inputs) - n_fixed]
        if streams:
            rows = _by_number(inner_inputs, inputs, len(op.outer_seqs(node.inputs)), fixed)
            inner_outputs = rebuilt(inner_outputs, replacing=rows)
        inner_outputs = list(rewrite(rebuilt(inner_outputs, replacing=_move_inside(fixed))))
        new = op_for([*inner_inputs, *fixed], inner_outputs)(*inputs, *fixed.values(), return_list=True)
        return [new[places[place]] if place in places else output for place, output in enumerate(node.outputs)]

    return rebuilt(outputs, rewrite_scan)


def _is_streamed(sequence: fw.Variable, lazy: LazyVariables) -> bool:
    """Whether a scan's sequence is too large to be given whole.

    A row at a time is slower, so a sequence that fits is given whole.
    """
    if not lazy.is_whole(sequence) or lazy[sequence].axis != 0:
        return False
    datasets, nbytes = datasets_under([sequence]), lazy.known.nbytes(sequence)
    return not fit_whole(datasets) and (nbytes is None or nbytes > limit_of(datasets) // 2)


def _by_number(
    inner_inputs: list[fw.Variable], inputs: list[fw.Variable], n_sequences: int, fixed: dict[fw.Variable, fw.Variable]
) -> dict[fw.Variable, fw.Variable]:
    """Makes each streamed sequence a non-sequence, and puts the step's number in its place. Gives the step's rows."""
    lazy, rows = LazyVariables(inputs[1 : 1 + n_sequences]), {}
    for place, sequence in enumerate(inputs[1 : 1 + n_sequences]):
        if _is_streamed(sequence, lazy):
            whole, number = sequence.type(), fw.T.lscalar()
            rows[inner_inputs[place]] = inner_inputs[place].type.filter_variable(whole[number])
            fixed[whole] = sequence
            inner_inputs[place], inputs[1 + place] = number, fw.T.arange(inputs[0], dtype="int64")
    return rows


def _move_inside(fixed: dict[fw.Variable, fw.Variable]) -> dict[fw.Variable, fw.Variable]:
    """Inner expressions for those non-sequences that are datasets, or made from them row by row.

    `fixed` maps inner inputs to outer values. The datasets leave it, and what their expressions need joins it.
    """
    lazy = LazyVariables(list(fixed.values()))
    inside: dict[fw.Variable, fw.Variable] = {}

    def copy(variable: fw.Variable) -> fw.Variable:
        if variable not in inside:
            if isinstance(variable, fw.Constant):
                inside[variable] = variable.clone()
            elif variable in lazy or (variable.owner and not isinstance(variable.type, fw.TensorType)):
                node = variable.owner
                inside.update(zip(node.outputs, node.clone_with_new_inputs(list(map(copy, node.inputs))).outputs))
            else:
                inside[variable] = variable.type()
                fixed[inside[variable]] = variable
        return inside[variable]

    datasets = [inner for inner, outer in fixed.items() if outer in lazy and not lazy[outer].is_batch]
    return {inner: copy(fixed.pop(inner)) for inner in datasets}
