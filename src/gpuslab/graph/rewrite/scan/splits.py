"""When a `scan` can run on some rows at a time: its steps are rows, or each step treats the rows on their own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Iterator, NamedTuple, Sequence

from gpuslab.framework import fw
from gpuslab.graph.rewrite.rowwise import Split
from gpuslab.graph.rewrite.static_shapes import StaticShapes, datasets_under
from gpuslab.graph.totals import ADD
from gpuslab.graph.traversal import is_stock, scalar_op_of

if TYPE_CHECKING:
    from gpuslab.graph.rewrite.analysis import Lazy, LazyVariables

SAME = "maximum"  # the kind of total for an output that is the same in each piece


class ScanSplit(NamedTuple):
    """As `Split`, for a scan over time whose inner graph is split."""

    inputs: Sequence[int | None]
    outputs: Sequence[int | str]
    inner: LazyVariables
    inner_inputs: Sequence[fw.Variable]
    inner_outputs: Sequence[fw.Variable]
    sums: set[fw.Variable]  # inner variables that are sums over the rows, such as the gradient of a weight
    counter: None = None
    stated: Sequence[int] = ()
    scatters: bool = False


def scan_splits(
    node: fw.Apply, lazy: LazyVariables, analyse: Callable[..., LazyVariables]
) -> Iterator[Split | ScanSplit]:
    op = node.op
    if not fw.runs_a_fixed_course(op) or datasets_under(list(fw.inner_outputs(op))):
        return
    if _is_a_map(node, lazy):
        n_sequences, n_outputs = len(op.outer_seqs(node.inputs)), len(node.outputs)
        numbers_of_steps = [0, *range(1 + n_sequences, 1 + n_sequences + n_outputs)]
        yield Split([None, *[0] * n_sequences], [0] * n_outputs, None, numbers_of_steps)
    elif split := _over_time(node, lazy, analyse):
        yield split


def _is_a_map(node: fw.Apply, lazy: LazyVariables) -> bool:
    """Whether its steps are rows, and no step depends on another or looks rows up."""
    op, inputs = node.op, node.inputs
    has_state = len(op.outer_nitsot(inputs)) < len(node.outputs) or op.truncate_gradient != -1
    steps_are_rows = any(lazy.is_whole(each) and lazy[each].axis == 0 for each in op.outer_seqs(inputs))
    return steps_are_rows and not has_state and not any(each in lazy for each in op.outer_non_seqs(inputs))


def _over_time(node: fw.Apply, lazy: LazyVariables, analyse: Callable[..., LazyVariables]) -> ScanSplit | None:
    inputs, outputs = fw.inner_graph(node.op)
    places = node.op.get_oinp_iinp_iout_oout_mappings()
    source = [places["outer_inp_from_inner_inp"][k] for k in range(len(inputs))]
    state_of = [places["outer_inp_from_inner_out"][k] for k in range(len(outputs))]
    lead = {place: getattr(node.inputs[place], "ndim", 0) - getattr(x, "ndim", 0) for x, place in zip(inputs, source)}
    cut: dict[int, Lazy] = {}  # by the place of the outer input, with the inner axis
    for place in set(source):
        if (found := lazy.get(node.inputs[place])) and found.is_whole:
            if found.axis < lead[place] or found.outer_repeats > 1:
                return None
            cut[place] = found._replace(axis=found.axis - lead[place])
    while True:  # a state has rows if what is written to it has
        inner = analyse(outputs, {x: cut[place] for x, place in zip(inputs, source) if place in cut})
        more = {place: inner[y] for y, place in zip(outputs, state_of) if y in inner and place in lead}
        if more.keys() <= cut.keys():
            break
        cut = {**more, **cut}
    sums = _sums_in(inner, list(zip(inputs, source)), list(zip(outputs, state_of)))
    if not cut or sums is None or any(inner.get(y) != cut[k] for y, k in zip(outputs, state_of) if k in cut):
        return None
    ways: dict[int, int | str] = {}
    sizes = _sizes_in_a_step(node, lazy, dict(zip(inputs, source)), lead)
    for k, y in enumerate(outputs):
        if y in inner and (inner[y].outer_repeats > 1 or not inner[y].is_whole or _changes_rows(y, inner, sizes)):
            return None
        ways[places["outer_out_from_inner_out"][k]] = inner[y].axis + 1 if y in inner else ADD if y in sums else SAME
    if set(ways.values()) == {SAME}:  # the step uses no values of the rows
        return None
    axes = [cut[place].axis + lead[place] if place in cut else None for place in range(len(node.inputs))]
    if any(axis is not None and each.broadcastable[axis] for each, axis in zip(node.inputs, axes)):
        return None
    return ScanSplit(axes, [ways[k] for k in range(len(node.outputs))], inner, inputs, outputs, sums)


def _sizes_in_a_step(
    node: fw.Apply, lazy: LazyVariables, source: dict[fw.Variable, int], lead: dict[int, int]
) -> StaticShapes:
    shapes = {x: lazy.known.shape(node.inputs[place]) for x, place in source.items() if getattr(x, "ndim", 0)}
    return StaticShapes({x: shape[lead[source[x]] :] for x, shape in shapes.items() if shape})


def is_reshaped(output: fw.Variable, inner: LazyVariables) -> bool:
    return any(isinstance(node.op, fw.Reshape) and node.outputs[0] in inner for node in fw.nodes_of([output]))


def _changes_rows(output: fw.Variable, inner: LazyVariables, sizes: StaticShapes) -> bool:
    """Whether a step's output may have more or fewer rows than its inputs, as it has where it flattens one."""
    if not is_reshaped(output, inner):
        return False
    with_rows = [output, *(root for root in fw.roots_of([output]) if root in inner)]
    lengths = {shape[inner[each].axis] if (shape := sizes.shape(each)) else None for each in with_rows}
    return None in lengths or len(lengths) > 1


def _sums_in(
    inner: LazyVariables, inputs: list[tuple[fw.Variable, int]], outputs: list[tuple[fw.Variable, int]]
) -> set[fw.Variable] | None:
    """A step's variables that are sums over the rows, or None if it needs anything else of all the rows.

    In a gradient's scan each piece gives its part of a weight's gradient. Any other addend counts in the first piece.
    """
    sums: set[fw.Variable] = set()
    while True:
        for node in inner.nodes:
            if not _note_sums(node, inner, sums):
                return None
        states = {place for y, place in outputs if y in sums}
        if (carried := {x for x, place in inputs if place in states}) <= sums:
            return sums if all(y in sums for y, place in outputs if place in states and carried) else None
        sums |= carried


def _note_sums(node: fw.Apply, inner: LazyVariables, sums: set[fw.Variable]) -> bool:
    if isinstance(node.op, (fw.Shape, fw.Shape_i)):
        return True
    places = [place for place, variable in enumerate(node.inputs) if variable in sums]
    if rows := [place for place, variable in enumerate(node.inputs) if variable in inner]:
        selection = inner.selection(node)
        is_split = node in inner.splits or (node.outputs[0] in inner and not (selection and selection.steps))
        totals = {output: inner.total_of(output) for output in node.outputs if output not in inner}
        sums.update(totals)
        return is_split and not places and rows == inner.row_inputs(node) and set(totals.values()) <= {ADD}
    if places == [0] and is_fill(node):
        return True
    sums.update(node.outputs if places else ())
    return not places or set(places) <= set(addends(node) or _factors(node, places))


def is_fill(node: fw.Apply) -> bool:
    """Whether the node is `ones_like` or one of its kin, which use only the shape of their first input."""
    return scalar_op_of(node) == "Second"


def addends(node: fw.Apply) -> list[int]:
    """The inputs that a node adds up or moves about."""
    name = scalar_op_of(node) or type(node.op).__name__
    if name in ("Add", "Sub", "Neg", "Identity") or (name == "Cast" and "float" in node.outputs[0].dtype):
        return list(range(len(node.inputs)))
    if name in ("DimShuffle", "Sum", "Reshape", "Subtensor") or isinstance(node.op, fw.PASSING_ON):
        return [0]
    return [0, 1] if "IncSubtensor" in name and is_stock(node.op) else []


def _factors(node: fw.Apply, places: list[int]) -> list[int]:
    """The inputs that a node is linear in: any one of a product's, and a quotient's first."""
    name = scalar_op_of(node)
    return places[:1] if fw.is_dot(node) or name == "Mul" else ([0] if name == "TrueDiv" else [])
