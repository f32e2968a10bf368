"""Finding the scattered points that a graph takes of a dataset, and reading them as the rows of a merged one."""

from __future__ import annotations

import itertools
import math

from gpuslab.common.sizes import KiB
from gpuslab.framework import fw
from gpuslab.graph.ops.lazy_ops import Data
from gpuslab.graph.ops.reshapes import PointNumbers
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.rewrite.selections import entries_of, is_numbers, varies
from gpuslab.graph.rewrite.transposed import MergedDataset
from gpuslab.graph.row_steps import Step, is_all
from gpuslab.graph.traversal import Variables, in_order, like, rebuilt, with_inputs

_SAME_SHAPE = "Arrays that are combined point by point have different shapes"
_LONGEST_RECORD = 8 * KiB  # of a row that is read whole for a fixed column, since its other columns are used too
_MOST_WASTE = 8  # how many times longer than a reshape's row the row may be that is read for it


def with_points_as_rows(outputs: Variables) -> Variables:
    """The graph with `x[i, j, k]` and `x.reshape((-1, C))[k]` as rows of a dataset whose first axes are merged."""
    lazy = LazyVariables([])
    merger = _Merger(lazy)

    def as_rows(node: fw.Apply, inputs: Variables) -> Variables:
        same = with_inputs(node, inputs)
        lazy.extend(same)
        if not inputs or not lazy.is_whole(array := inputs[0]) or same[0].owner in lazy.splits:
            return same
        entries = entries_of(node.op, inputs)
        indices = [Step.of(entry).inputs[0] for entry in itertools.takewhile(is_numbers, entries)]
        if not indices or _is_a_column(array, indices, lazy):
            return same
        rows = merger.merged(array, len(indices))
        if rows is None or rows is array:
            return same
        if len(indices) == 1:
            return with_inputs(node, [rows, *inputs[1:]])
        index = (PointNumbers()(array.shape[: len(indices)], *indices), *entries[len(indices) :])
        return [fw.copy_stack_trace(same[0], like(same[0], rows[index]))]

    return rebuilt(outputs, as_rows)


def _is_a_column(array: fw.Variable, indices: Variables, lazy: LazyVariables) -> bool:
    """Whether the index is like `table[v, -1]`, which shares its rows with `table[v, :-1]`."""
    later, shape = indices[1:], lazy.known.shape(array)
    is_fixed = bool(later) and not varies(later) and not any(index.ndim for index in later)
    return is_fixed and (shape is None or (lazy.known.nbytes(array) or 0) <= _LONGEST_RECORD * shape[0])


class _Merger:
    def __init__(self, lazy: LazyVariables) -> None:
        self._lazy = lazy
        self._done: dict[tuple[fw.Apply, int], list[fw.Variable | None]] = {}

    def merged(self, variable: fw.Variable, n_axes: int) -> fw.Variable | None:
        """The same values with the first `n_axes` as one, or None if its rows can't be read alone."""
        if variable not in self._lazy:
            return None
        for node in in_order([variable], self._with_same_axes, lambda node: (node, n_axes) in self._done):
            self._done[node, n_axes] = [self._merged(output, n_axes) for output in node.outputs]
        return self._done[variable.owner, n_axes][variable.index]

    def _with_same_axes(self, node: fw.Apply) -> Variables:
        return [] if isinstance(node.op, fw.Reshape) else [node.inputs[k] for k in self._lazy.row_inputs(node)]

    def _merged(self, variable: fw.Variable, n_axes: int) -> fw.Variable | None:
        lazy, node = self._lazy, variable.owner
        if not lazy.is_whole(variable) or (lazy[variable].axis, lazy[variable].outer_repeats) != (0, 1):
            return None
        op, first = node.op, node.inputs[0]
        if isinstance(op, fw.Reshape):
            return self._reshaped(node, n_axes)
        if n_axes == 1:  # only a reshape below it has anything to merge
            merged = {place: self.merged(node.inputs[place], 1) for place in lazy.row_inputs(node)}
            inputs = [x if merged.get(place) is None else merged[place] for place, x in enumerate(node.inputs)]
            return with_inputs(node, inputs)[variable.index]
        if isinstance(op, Data):
            kind = fw.TensorType(variable.dtype, (False, *variable.broadcastable[n_axes:]))
            return Data(MergedDataset.of(op.dataset, n_axes), kind)(first)
        if isinstance(op, fw.Elemwise):
            operands = self._operands(node, n_axes)
            return None if operands is None else op(*operands, return_list=True)[variable.index]
        if isinstance(op, fw.DimShuffle) and list(op.new_order[:n_axes]) == list(range(n_axes)):
            rows, later = self.merged(first, n_axes), op.new_order[n_axes:]
            return None if rows is None else rows.dimshuffle(0, *(k if k == "x" else k - n_axes + 1 for k in later))
        if type(op) is fw.Subtensor and all(map(is_all, (entries := entries_of(op, node.inputs))[:n_axes])):
            rows, index = self.merged(first, n_axes), (slice(None), *entries[n_axes:])
            return None if rows is None else rows[index]
        return None

    def _operands(self, node: fw.Apply, n_axes: int) -> Variables | None:
        """An elementwise node's inputs, merged. None if one is repeated along only some of these axes."""
        operands, pattern = [], node.outputs[0].broadcastable[:n_axes]
        for x in node.inputs:
            if all(x.broadcastable[:n_axes]):
                operands.append(x.dimshuffle("x", *range(n_axes, x.ndim)))
                continue
            rows = self.merged(x, n_axes) if x in self._lazy else _merged_by_reshape(x, x, n_axes)
            if rows is None or x.broadcastable[:n_axes] != pattern:
                return None
            first = next(each for each in node.inputs if each.broadcastable[:n_axes] == pattern)
            if x is not first:  # they could have as many points, and be misaligned in silence
                rows = fw.Assert(_SAME_SHAPE)(rows, *(fw.T.eq(x.shape[k], first.shape[k]) for k in range(n_axes)))
            operands.append(rows)
        return operands

    def _reshaped(self, node: fw.Apply, n_axes: int) -> fw.Variable:
        """A reshape's output, merged. Any merger of its input gives the same, so today's lengths may choose one."""
        array, output = node.inputs[0], node.outputs[0]
        old, new = self._lazy.known.shape(array), self._lazy.known.shape(output)
        n_old = max(1, array.ndim - output.ndim + n_axes)
        if old and new:
            widths, width = [math.prod(old[k + 1 :]) for k in range(len(old))], math.prod(new[n_axes:])
            longest = width if width in widths else _MOST_WASTE * max(1, width)
            n_old = 1 + sum(each > longest for each in widths)
        rows = self.merged(array, n_old)
        rows = array if rows is None else rows
        if n_axes > 1:
            return _merged_by_reshape(rows, output, n_axes)
        return output if rows is array else like(output, node.op(rows, node.inputs[1]))


def _merged_by_reshape(values: fw.Variable, array: fw.Variable, n_axes: int) -> fw.Variable:
    """`values`, in the shape that `array` has once its first axes are one."""
    lengths = [array.shape[k] for k in range(array.ndim)]
    rows = values.reshape([math.prod(lengths[:n_axes]), *lengths[n_axes:]], ndim=array.ndim - n_axes + 1)
    return fw.with_pattern(rows, (False, *array.broadcastable[n_axes:]))
