"""Restating `topk`, and a slice of a sort over the rows of a whole set, as a total that a pass can give."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

from gpuslab.framework import fw
from gpuslab.graph.ops.top_rows import FromNearerEnd, TopRows
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.rewrite.rowwise import OnePassReduction, is_softmax, softmax_axes, sorted_axis, splits
from gpuslab.graph.rewrite.selections import selection_of
from gpuslab.graph.row_steps import Step, row_numbers
from gpuslab.graph.totals import LOG_SUM_EXP
from gpuslab.graph.traversal import Variables, in_order, is_stock, like, rebuilt, scalar_op_of, with_inputs

_SORTS = ("SortOp", "ArgSortOp", "TopKOp")


class _Sorted(NamedTuple):
    """A variable that follows from a sort over rows, by slices and by work on each value."""

    scores: fw.Variable  # with their rows last
    gives_positions: bool
    steps: tuple[Step, ...]  # the choice of ranks so far
    finish: Callable[[fw.Variable], fw.Variable]  # from the chosen ranks, which are first, to the variable
    axis: int | None  # of the ranks in the variable, if they are still an axis

    def then(self, node: fw.Apply, inputs: Variables) -> _Sorted | None:
        """The same for the output of a node that takes this variable first."""
        op, steps, axis = node.op, self.steps, self.axis
        if axis is None:
            return None
        if type(op) is fw.Subtensor and (selection := selection_of(op, inputs, axis)):
            op, steps, axis = selection.finish, steps + selection.steps, selection.row_axis
        elif isinstance(op, fw.DimShuffle):
            axis = list(op.new_order).index(axis) if axis in op.new_order else None
        elif not scalar_op_of(node) or len(inputs) > 1 or len(node.outputs) > 1:
            return None
        return self._replace(steps=steps, finish=lambda top: op(self.finish(top)), axis=axis)

    @property
    def is_bounded(self) -> bool:
        return any(not step.form or any(step.form[:2]) for step in self.steps)

    def from_top_rows(self) -> fw.Variable:
        length = self.scores.shape[-1]
        k, places = FromNearerEnd()(row_numbers(length, self.steps), length)
        top = TopRows(is_topk=False)(self.scores, k)[1 if self.gives_positions else 0]
        return self.finish(_moved(top, top.ndim - 1, 0)[places])


def with_top_rows(outputs: Variables) -> Variables:
    """The graph with `TopRows` for each end of a sort. Which end is told in each call, as bounds may be symbolic."""
    scores_of = _Scores()
    from_sorts: dict[fw.Variable, _Sorted] = {}  # by the variables of the old graph
    axes_of_tops: dict[fw.Variable, int | None] = {}

    def restate(node: fw.Apply, inputs: Variables) -> Variables | None:
        name, output = type(node.op).__name__, node.outputs[0]
        if name in _SORTS and is_stock(node.op):
            axis = sorted_axis(node)
            if axis is None or (scores := scores_of.with_rows_last(inputs[0], axis)) is None:
                return None
            if name == "TopKOp":
                axes_of_tops.update(dict.fromkeys(node.outputs, axis))
                return _topk(node, scores, inputs[1], axis)
            from_sorts[output] = _Sorted(scores, name == "ArgSortOp", (), lambda top: _moved(top, 0, axis), axis)
        elif inputs and (source := from_sorts.get(node.inputs[0])):
            if isinstance(node.op, fw.Shape) and type((sort := inputs[0].owner).op).__name__ in _SORTS:
                return [_moved(source.scores, sort.outputs[0].ndim - 1, source.axis or 0).shape]
            if found := source.then(node, inputs):
                from_sorts[output], axes_of_tops[output] = found, found.axis
                return [like(output, found.from_top_rows())] if found.is_bounded else None
        elif name == "AdvancedSubtensor":  # as in `scores[arange(n)[:, None], top]`
            for index in filter(axes_of_tops.__contains__, node.inputs[1:]):
                if (scores := scores_of.forms.get((inputs[0], axes_of_tops[index]))) is not None:
                    return with_inputs(node, [scores, *inputs[1:]])
        return None

    return rebuilt(outputs, restate)


def _topk(node: fw.Apply, scores: fw.Variable, k: fw.Variable, axis: int) -> Variables:
    values, keys = TopRows(is_topk=True)(scores, k.astype("int64"))
    given = [values] if node.op.return_values else []
    if node.op.return_indices:
        given.append(abs(keys))
    return [like(old, _moved(new, new.ndim - 1, axis)) for old, new in zip(node.outputs, given)]


def _moved(variable: fw.Variable, axis: int, to: int) -> fw.Variable:
    order = [other for other in range(variable.ndim) if other != axis]
    return variable if axis == to else variable.dimshuffle([*order[:to], axis, *order[to:]])


class _Scores:
    """For a variable and an axis, the same values in a form that a pass can give piece by piece along that axis.

    The analysis alone follows the queries' rows where those come from a dataset too, and stops at a softmax over rows.
    """

    def __init__(self) -> None:
        self._lazy = LazyVariables([])
        self._seen: set[fw.Apply] = set()
        self.forms: dict[tuple[fw.Variable, int | None], fw.Variable] = {}

    def with_rows_last(self, scores: fw.Variable, axis: int) -> fw.Variable | None:
        """The scores with this axis last, for a pass.

        None if that axis has no whole set's rows, or if the other axes have those of a larger set.
        """
        lazy = self._lazy
        lazy.extend([scores])
        for node in in_order([scores], is_done=self._seen.__contains__):
            self._seen.add(node)
            self._add_forms(node)
        if lazy.is_whole(scores) and lazy[scores].axis != axis:
            shape = lazy.known.shape(scores)
            if shape is None or shape[axis] <= math.prod(shape[:axis] + shape[axis + 1 :]):
                return None
        form = self.forms.get((scores, axis))
        return None if form is None else _moved(form, axis, form.ndim - 1)

    def _add_forms(self, node: fw.Apply) -> None:
        for output in node.outputs:
            if self._lazy.is_whole(output):
                self._offer(output, self._lazy[output].axis, output)
        self._add_softmax(node)
        for split in splits(node, with_layers=True):
            keys = list(zip(node.inputs, [*split.inputs, *[None] * len(node.inputs)]))
            cut = [key for key in keys if key[1] is not None]
            cuts_across_rows = any(self._lazy.is_whole(key[0]) and key not in self.forms for key in cut)
            if any(key in self.forms for key in cut) and not cuts_across_rows:
                inputs = [self.forms[key] if key in self.forms else self._in_full(key[0]) for key in keys]
                for old, axis, new in zip(node.outputs, split.outputs, with_inputs(node, inputs)):
                    self._offer(old, axis, new)

    def _add_softmax(self, node: fw.Apply) -> None:
        """Offer a softmax over rows, or its logarithm, with a denominator that a first pass gives.

        The frameworks' own stable logarithm wouldn't be found after that.
        """
        output, is_logarithm = node.outputs[0], type(node.op).__name__ == "LogSoftmax" and is_stock(node.op)
        if scalar_op_of(node) == "Log" and node.inputs[0].owner and is_softmax(node.inputs[0].owner):
            node, is_logarithm = node.inputs[0].owner, True
        axes = softmax_axes(node) if is_logarithm or is_softmax(node) else []
        for axis in axes:
            if (logits := self.forms.get((node.inputs[0], axis))) is not None:
                logits = sum(node.inputs[1:], logits)  # a bias
                total = OnePassReduction(LOG_SUM_EXP, axes)(logits)
                kept = iter(range(total.ndim))
                logarithm = logits - total.dimshuffle(["x" if k in axes else next(kept) for k in range(logits.ndim)])
                self._offer(output, axis, like(output, logarithm if is_logarithm else fw.T.exp(logarithm)))

    def _in_full(self, variable: fw.Variable) -> fw.Variable:
        """The variable, or a copy if it is lazy. A copy is never split, so the analysis follows no rows through it."""
        return fw.core.compile.ops.deep_copy_op(variable) if variable in self._lazy else variable

    def _offer(self, variable: fw.Variable, axis: int | str, form: fw.Variable) -> None:
        if isinstance(axis, int) and (variable, axis) not in self.forms:
            self._lazy.extend([form])
            if self._lazy.is_whole(form) and self._lazy[form].axis == axis:
                self.forms[variable, axis] = form
