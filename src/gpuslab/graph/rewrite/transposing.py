"""Finding the datasets whose samples lie along another axis than the first, and reading them along that one."""

from __future__ import annotations

import contextlib
import functools

from gpuslab.errors import GpuslabError
from gpuslab.framework import fw
from gpuslab.graph.ops.lazy_ops import Data
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.rewrite.rowwise import splits
from gpuslab.graph.rewrite.selections import Selection, selection_of, varies
from gpuslab.graph.rewrite.static_shapes import datasets_under, limit_of
from gpuslab.graph.rewrite.transposed import BatchAxis, SetReshape, TransposedDataset
from gpuslab.graph.row_steps import Step, forms_of, inputs_of
from gpuslab.graph.shapes import Unknown
from gpuslab.graph.traversal import Variables, rebuilt, with_inputs


def with_batches_on_any_axis(outputs: Variables) -> Variables:
    """The graph with `x[:, a:b]` and `x.reshape((B, n))[:, a:b]` as rows of a transposed dataset."""
    lazy, new = LazyVariables(outputs), LazyVariables([])
    wanted_whole = set(outputs)  # more is wanted of these than a few rows
    for node in reversed(lazy.nodes):
        selection = lazy.selection(node)
        is_plain = selection and (isinstance(node.op, fw.Subtensor) or selection.row_axis is not None)
        prepares = node in lazy.splits and not fw.is_dot(node) and any(splits(node, with_layers=False))
        if is_plain and selection and _takes_few_rows(node.inputs[0], selection, lazy):
            wanted_whole.difference_update(node.outputs)
        spares = (is_plain or prepares or isinstance(node.op, fw.Reshape)) and wanted_whole.isdisjoint(node.outputs)
        spared = lazy.row_inputs(node) if spares or isinstance(node.op, (fw.Shape, fw.Shape_i)) else []
        wanted_whole.update(variable for place, variable in enumerate(node.inputs) if place not in spared)
    transposer = _Transposer(new)

    def transpose(node: fw.Apply, inputs: Variables) -> Variables | None:
        new.extend(inputs)
        if not inputs or not new.is_whole(inputs[0]) or node.outputs[0] not in wanted_whole:
            return None
        axis = _batch_axis(node.op, inputs, new)
        transposed = None if axis is None else transposer.transposed(inputs[0], axis)
        return None if transposed is None else with_inputs(node, [transposed, *inputs[1:]])

    return rebuilt(outputs, transpose)


def _takes_few_rows(array: fw.Variable, selection: Selection, lazy: LazyVariables) -> bool:
    """Whether the selection takes few enough rows to read them whole."""
    is_known = lazy.known.shape(array) is not None
    sized = array if is_known else next(n.outputs[0] for n in fw.nodes_of([array]) if isinstance(n.op, Data))
    if not selection.steps or sized not in lazy or not (shape := lazy.known.shape(sized)):
        return False
    n_rows = shape[lazy[sized].axis]
    if (chosen := lazy.known.count_chosen(n_rows, selection.steps)) is not None:
        return 2 * chosen <= n_rows and not lazy.exceeds_the_budget(sized, selection)
    return (is_known or _is_step(selection)) and not _has_long_rows(sized, lazy)


def _has_long_rows(array: fw.Variable, lazy: LazyVariables) -> bool:
    """Whether even one row is over the budget."""
    shape, nbytes = lazy.known.shape(array), lazy.known.nbytes(array) or 0
    return shape is not None and nbytes > limit_of(datasets_under([array])) * shape[lazy[array].axis]


def _is_step(selection: Selection) -> bool:
    return selection.chooses_few and varies(inputs_of(selection.steps))


def _batch_axis(op: fw.Op, inputs: Variables, lazy: LazyVariables) -> int | None:
    array, row_axis = inputs[0], lazy[inputs[0]].axis
    for axis in range(array.ndim):
        selection = selection_of(op, inputs, axis)
        if axis == row_axis or not selection or not selection.steps or array.broadcastable[axis]:
            continue
        if not isinstance(op, fw.Subtensor) and selection.steps[0].inputs[0] in lazy:  # a label for each row
            continue
        shape = lazy.known.shape(array)
        if shape is None:
            return axis if _is_step(selection) else None
        if _has_small_rows(array, axis, lazy) and (_is_step(selection) or _is_narrow(op, inputs, axis, lazy)):
            return axis
    return None


def _has_small_rows(array: fw.Variable, axis: int, lazy: LazyVariables) -> bool:
    """Whether the rows along this axis are small enough. A tall table's columns aren't, so it is read as it lies."""
    shape, nbytes = lazy.known.shape(array), lazy.known.nbytes(array)
    return shape is not None and 4 * (nbytes or 0) <= limit_of(datasets_under([array])) * shape[axis]


def _is_narrow(op: fw.Op, inputs: Variables, axis: int, lazy: LazyVariables) -> bool:
    """Whether a fixed choice takes a small part of the longer axis."""
    shape, chosen = lazy.known.shape(inputs[0]), lazy.known.nbytes(op(*inputs))
    is_longer = shape and shape[axis] > shape[lazy[inputs[0]].axis]
    return bool(is_longer) and chosen is not None and 8 * chosen <= (lazy.known.nbytes(inputs[0]) or 0)


def with_long_rows_transposed(outputs: Variables) -> Variables:
    """The graph in which a set is passed over along its second axis, if one row of it is over the budget."""
    lazy = LazyVariables(outputs)
    if any(selection and _is_step(selection) for selection in map(lazy.selection, lazy.nodes)):
        return outputs
    sets = [node.outputs[0] for node in lazy.nodes if isinstance(node.op, Data) and node.outputs[0] in lazy]
    return _with_second_axes(outputs, [each for each in sets if _has_long_rows(each, lazy)], lazy)


def with_time_major_sets(outputs: Variables) -> Variables:
    """The graph in which a scan over the first axis of whole sets is split along their second, where it can be."""
    lazy = LazyVariables(outputs)
    if not (scans := _streamed_scans(lazy)):
        return outputs
    under = {
        node for scan in scans for node in fw.nodes_of(scan.op.outer_seqs(scan.inputs)) if isinstance(node.op, Data)
    }
    shapes = {node.outputs[0]: lazy.known.shape(node.outputs[0]) or () for node in under}
    sets = [each for each, shape in shapes.items() if len(shape) > 2 or (len(shape) == 2 and shape[1] > shape[0])]
    new = _with_second_axes(outputs, sets, lazy)
    return new if len(_streamed_scans(LazyVariables(new))) < len(scans) else outputs


def _with_second_axes(outputs: Variables, sets: Variables, lazy: LazyVariables) -> Variables:
    """The graph with these sets transposed, and those that are as long on that axis, such as masks and labels."""
    if not (sets := [each for each in sets if each.ndim > 1 and each in lazy and _has_small_rows(each, 1, lazy)]):
        return outputs
    shapes = {node.outputs[0]: lazy.known.shape(node.outputs[0]) for node in lazy.nodes if isinstance(node.op, Data)}
    lengths, transposer = {shape[1] for each, shape in shapes.items() if shape and each in sets}, _Transposer(lazy)
    transposed = {
        each: transposer.transposed(each, 1)
        for each, shape in shapes.items()
        if shape and len(shape) > 1 and shape[1] in lengths and each in lazy and (each in sets or shape[0] != shape[1])
    }
    return rebuilt(outputs, replacing={old: new for old, new in transposed.items() if new is not None})


def _streamed_scans(lazy: LazyVariables) -> list[fw.Apply]:
    scans = [node for node in lazy.nodes if isinstance(node.op, fw.Scan) and node not in lazy.splits]
    return [node for node in scans if any(map(lazy.is_whole, node.op.outer_seqs(node.inputs)))]


class _Transposer:
    def __init__(self, lazy: LazyVariables) -> None:
        self._lazy = lazy
        self.transposed = functools.lru_cache(maxsize=None)(self._transposed)

    def _transposed(self, variable: fw.Variable, axis: int) -> fw.Variable | None:
        """The same values, with their rows along `axis`, or None if they can't be had so."""
        lazy, node = self._lazy, variable.owner
        if lazy[variable].axis == axis:
            return variable
        if variable.broadcastable[axis]:
            return None
        if isinstance(node.op, Data):
            return _in_original_order(
                TransposedDataset.of(node.op.dataset, BatchAxis(axis)), node.inputs[0], variable, axis
            )
        if isinstance(node.op, fw.Reshape):
            return self._folded(node.inputs[0], (), node, axis)
        ways = [way.inputs for way in splits(node, with_layers=False) if way.outputs[variable.index] == axis]
        if type(node.op) is fw.Subtensor:
            selections = [selection_of(node.op, node.inputs, k) for k in range(node.inputs[0].ndim)]
            ways = [[k] for k, selection in enumerate(selections) if selection and selection.row_axis == axis]
        if not ways:
            return None
        axes = dict(enumerate(ways[0]))
        inputs = [
            x if not lazy.is_whole(x) else None if axes.get(k) is None else self.transposed(x, axes[k])
            for k, x in enumerate(node.inputs)
        ]
        return None if any(each is None for each in inputs) else with_inputs(node, inputs)[variable.index]

    def _folded(
        self, variable: fw.Variable, steps: tuple[Step, ...], reshape: fw.Apply, axis: int
    ) -> fw.Variable | None:
        """`variable`, sliced by `steps` and then reshaped."""
        node, output = variable.owner, reshape.outputs[0]
        if variable not in self._lazy:
            is_scalar = all(variable.broadcastable)
            return variable.dimshuffle(*["x"] * output.ndim) if is_scalar else None
        if isinstance(node.op, Data):
            dataset = TransposedDataset.of(node.op.dataset, BatchAxis(axis, is_folded=True))
            token = SetReshape(dataset, forms_of(steps))(node.inputs[0], reshape.inputs[1], *inputs_of(steps))
            with contextlib.suppress(Unknown, GpuslabError):  # so that its sizes are known before the first call
                fw.perform(token.owner, list(map(self._lazy.known.value, token.owner.inputs)))
            return _in_original_order(dataset, token, output, axis)
        if isinstance(node.op, fw.Reshape) and not steps:
            return self._folded(node.inputs[0], steps, reshape, axis)
        if type(node.op) is fw.Subtensor and len(node.op.idx_list) == 1 and isinstance(node.op.idx_list[0], slice):
            selection = selection_of(node.op, node.inputs, 0)
            return selection and self._folded(node.inputs[0], selection.steps + steps, reshape, axis)
        if isinstance(node.op, fw.Elemwise) and sum(each in self._lazy for each in node.inputs) == 1:
            inputs = [self._folded(each, steps, reshape, axis) for each in node.inputs]
            return None if any(each is None for each in inputs) else node.op(*inputs, return_list=True)[variable.index]
        return None


def _in_original_order(dataset: TransposedDataset, token: fw.Variable, old: fw.Variable, axis: int) -> fw.Variable:
    """The dataset's values, with their axes where `old` has them."""
    order = [axis, *(other for other in range(old.ndim) if other != axis)]
    dtype = dataset.parent.view.dtype.name
    rows = Data(dataset, fw.TensorType(dtype, [old.broadcastable[other] for other in order]))(token)
    return rows.dimshuffle([order.index(other) for other in range(old.ndim)])
