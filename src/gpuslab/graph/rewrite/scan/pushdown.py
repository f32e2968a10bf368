"""Rebuilding a scan over time for some of its rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

from gpuslab.framework import fw
from gpuslab.graph.ops.steps import PieceByNumbers
from gpuslab.graph.rewrite.analysis import Variables
from gpuslab.graph.rewrite.rowwise import Part
from gpuslab.graph.rewrite.scan.splits import ScanSplit, addends, is_reshaped

if TYPE_CHECKING:
    from gpuslab.graph.rewrite.pushdown import Pushdown

_SAME_ROWS = "A scan's step reshapes its rows otherwise than when this function was compiled. Compile it anew"


def scan_on_rows(node: fw.Apply, split: ScanSplit, inputs: list[Any], part: Part, step: Pushdown) -> Variables:
    """`inputs` are cut already. `step` is a pushdown of the inner graph, where a shape still is that of all rows."""
    lazy, piece = split.inner, PieceByNumbers()
    given = [step.take_as_cut(each, piece.n_units) if each in lazy else each for each in split.inner_inputs]
    places = node.op.get_oinp_iinp_iout_oout_mappings()["outer_inp_from_inner_inp"]
    for place in {places[k] for k, each in enumerate(split.inner_inputs) if each in split.sums}:
        inputs[place] = part.once(inputs[place])
    for each in lazy.nodes:
        if any(output in split.sums for output in each.outputs):
            outputs = _addends(each, split, step, piece)
        else:
            outputs = () if each.outputs[0] in lazy else step.in_full(each)
        step.built.update({old: new for old, new in zip(each.outputs, outputs) if old not in lazy})
    results = [step.rows(y, lazy[y].axis, piece) if y in lazy else step.full(y) for y in split.inner_outputs]
    for place, y in enumerate(split.inner_outputs):
        if y in lazy and is_reshaped(y, lazy):
            results[place] = fw.Assert(_SAME_ROWS)(results[place], fw.T.eq(step.length(y), piece.n_units))
    scan = fw.scan_like(node.op, [*given, piece.numbers, piece.n_units], results)
    return scan(*inputs, part.numbers, part.length, return_list=True)


def _addends(node: fw.Apply, split: ScanSplit, step: Pushdown, piece: PieceByNumbers) -> Sequence[Any]:
    """What the piece's rows add to the node's outputs."""
    if node in split.inner.splits:
        return step.outputs(node, piece)
    inputs = list(map(step.full, node.inputs))
    for place in addends(node):
        if node.inputs[place] not in split.sums:
            inputs[place] = Part(piece.numbers, piece.n_units).once(inputs[place])
    return fw.on_fewer_rows(node, inputs)
