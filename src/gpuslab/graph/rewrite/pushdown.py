"""Moving a choice of rows down to the datasets, so that only those rows are read and computed."""

from __future__ import annotations

import math
from typing import Sequence, Tuple, Union

from gpuslab.framework import fw
from gpuslab.graph.ops.lazy_ops import Data
from gpuslab.graph.ops.reshapes import SourceRows, TakeReshaped
from gpuslab.graph.ops.slab_ops import DataShape, Fetch, FetchRun
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.rewrite.rowwise import Part, Split, is_softmax, splits
from gpuslab.graph.rewrite.scan.splits import ScanSplit, addends, is_reshaped
from gpuslab.graph.row_steps import (
    Piece,
    PieceByNumbers,
    Step,
    are_runs,
    at_least_one,
    forms_of,
    inputs_of,
    row_numbers,
)
from gpuslab.graph.shapes import as_lengths, symbolic_shapes
from gpuslab.graph.traversal import Variables, in_order, with_inputs

Choice = Union[Tuple[Step, ...], Piece]

_SAME_LENGTH = "Arrays that are combined row by row have different numbers of rows"
_SAME_ROWS = "A scan's step reshapes its rows otherwise than when this function was compiled. Compile it anew"
_SAME_LAYOUT = "A reshape puts the rows on another axis than when this function was compiled. Compile it anew"


class Pushdown:
    """Builds a new graph, in which the variables of an analysed one are there in full, by rows, or by their shapes.

    A piece of a pass is one more choice of rows. A shape always means that of all rows, also within a piece; only the
    rules for `alloc`, `arange` and `reshape` put in a piece's length.
    """

    def __init__(self, lazy: LazyVariables) -> None:
        self.lazy = lazy
        self.built: dict[fw.Variable, fw.Variable] = {}
        self._by_rows: set[fw.Variable] = set()
        self._cut: dict[fw.Variable, fw.Variable] = {}
        self._chosen: dict[tuple[fw.Apply, int | None, Choice], Variables] = {}
        self._shapes: dict[fw.Variable, Variables] = {}
        self._outer_repeats: dict[fw.Variable, fw.Variable] = {}
        self._parts: dict[tuple[Choice, fw.Variable], Part] = {}
        self._checks: list[tuple[str, fw.Variable]] | None = None  # of the batch that is being built

    def full(self, variable: fw.Variable) -> fw.Variable:
        """The variable in the new graph. One that is never computed in full stands for itself, to tell its type."""
        return self.built.get(variable, variable)

    def build(self, old: fw.Variable, new: fw.Variable, by_rows: bool = False) -> None:
        """Record `new` as the variable that stands for `old`.

        `by_rows`: whatever wants some of its rows computes those all the same.
        """
        if new.type != old.type:
            new = old.type.filter_variable(fw.with_pattern(new, old.broadcastable))
        self.built[old] = new
        if by_rows:
            self._by_rows.add(old)

    def take_as_cut(self, variable: fw.Variable, length: fw.Variable) -> fw.Variable:
        """A new input of a scan's step in place of this one, which has only the chosen ones of its `length` rows."""
        rows = self._cut[variable] = fw.TensorType(variable.dtype, variable.broadcastable)()
        self._give_shape(
            variable, [length if k == self.lazy[variable].axis else rows.shape[k] for k in range(rows.ndim)]
        )
        return rows

    def is_pending(self, variable: fw.Variable) -> bool:
        return variable in self.lazy and (variable not in self.built or variable in self._by_rows)

    def in_full(self, node: fw.Apply) -> Variables:
        op, inputs = node.op, list(map(self.full, node.inputs))
        if inputs and self.is_pending(first := node.inputs[0]):
            if isinstance(op, fw.Shape_i):
                return [self.shape(first)[op.i]]
            if isinstance(op, fw.Shape):
                return [fw.MakeVector("int64")(*self.shape(first))]
            if (selection := self.lazy.selection(node, inputs)) and (selection.steps or first not in self.built):
                batch = selection.finish(self._checked_rows(first, selection.steps))
                return [fw.copy_stack_trace(node.outputs[0], batch)]
        return with_inputs(node, inputs)

    def _checked_rows(self, variable: fw.Variable, steps: tuple[Step, ...]) -> fw.Variable:
        """A batch, and then its checks. Between its Ops they would part what Theano's stabilising rewrites join."""
        outer, self._checks = self._checks, []
        rows, checks = self.rows(variable, self.lazy[variable].axis, steps), self._checks
        self._checks = outer
        for message, condition in checks:
            rows = fw.Assert(message)(rows, condition)
        return rows

    def of_a_piece(self, variable: fw.Variable, piece: Piece) -> fw.Variable:
        """A piece's rows of the variable, or its part of a total.

        The pass also makes the checks of any batches that lie on the way.
        """
        outer, self._checks = self._checks, piece.checks
        part = self.outputs(variable.owner, piece)[variable.index]
        self._checks = outer
        return part

    def rows(self, variable: fw.Variable, axis: int, choice: Choice) -> fw.Variable:
        """`variable` with `choice` applied along `axis`, and its broadcast pattern unchanged."""
        # A step has one choice, but for that of the first row, whose shape is all that counts.
        if variable in self._cut:
            return self._cut[variable]
        if self.is_pending(variable) and self.lazy[variable].axis == axis:
            return fw.with_pattern(self.outputs(variable.owner, choice)[variable.index], variable.broadcastable)
        node = variable.owner
        # Such as `zeros((n, k))`, which would grow with the data, and a softmax, which must stay beside its logarithm.
        if node and variable not in self.lazy and (is_softmax(node) or not any(x in self.lazy for x in node.inputs)):
            for split in splits(node, with_layers=is_softmax(node)):
                if split.outputs[variable.index] == axis and split.counter is None:
                    if (key := (node, axis, choice)) not in self._chosen:
                        self._chosen[key] = self._split(node, split, choice)
                    return fw.with_pattern(self._chosen[key][variable.index], variable.broadcastable)
        result = self.full(variable)
        if variable in self.lazy and self.lazy[variable].axis == axis and self.lazy[variable].outer_repeats > 1:
            choice = self._in_all_repeats(choice, self.length(variable), self.outer_repeats(variable))
        for step in self._steps(choice, self.shape(variable)[axis]):
            result = step.applied_to(result, axis)
        return result

    def outputs(self, node: fw.Apply, choice: Choice) -> Variables:
        """The chosen rows of each output of a lazy node, or their part of a reduction's total."""

        def needs(each: fw.Apply) -> Variables:
            return self.same_rows(each) if isinstance(choice, Piece) or not isinstance(each.op, fw.Reshape) else []

        for each in in_order(node.outputs[:1], needs, lambda each: (each, None, choice) in self._chosen):
            self._chosen[each, None, choice] = self._rows_of_outputs(each, choice)
        return self._chosen[node, None, choice]

    def same_rows(self, node: fw.Apply) -> Variables:
        """The pending inputs of which a piece of this node needs the same piece."""
        selection = self.lazy.selection(node)
        places = [] if selection and selection.steps else self.lazy.row_inputs(node)
        return [node.inputs[place] for place in places if self.is_pending(node.inputs[place])]

    def _rows_of_outputs(self, node: fw.Apply, choice: Choice) -> Variables:
        if node in self.lazy.splits:
            return self._split(node, self.lazy.splits[node], choice)
        op, first, inputs = node.op, node.inputs[0], list(map(self.full, node.inputs))
        if isinstance(op, fw.Reshape):
            return [self._reshaped(node, choice)]
        selection = self.lazy.selection(node, inputs)
        if selection and not selection.steps:
            return [selection.finish(self.rows(first, self.lazy[first].axis, choice))]
        steps = self._steps(choice, self.length(node.outputs[0])) if isinstance(choice, Piece) else choice
        if selection:
            return [selection.finish(self.rows(first, self.lazy[first].axis, selection.then(steps)))]
        fetch = (FetchRun if are_runs(forms_of(steps)) else Fetch)(op.dataset, op.type, forms_of(steps))
        return [fetch.tensor(*inputs, *inputs_of(steps))]

    def _steps(self, choice: Choice, length: fw.Variable) -> tuple[Step, ...]:
        return (choice.along(length),) if isinstance(choice, Piece) else choice

    def _part(self, choice: Choice, length: fw.Variable) -> Part:
        if (choice, length) not in self._parts:
            self._parts[choice, length] = Part(row_numbers(length, self._steps(choice, length)), length)
        return self._parts[choice, length]

    def _checked(self, rows: fw.Variable, choice: Choice, message: str, pairs: Sequence[Variables]) -> fw.Variable:
        """The rows, with a check that each pair is equal.

        A pass makes its checks once, and so keeps them out of the way of Theano's rewrites.
        """
        conditions = [fw.T.eq(one, other) for one, other in pairs if one is not other]
        checks = choice.checks if isinstance(choice, Piece) else self._checks
        if checks is not None:
            checks += [(message, condition) for condition in conditions]
            return rows
        return fw.Assert(message)(rows, *conditions) if conditions else rows

    def _split(self, node: fw.Apply, split: Split | ScanSplit, choice: Choice) -> Variables:
        inputs = list(map(self.full, node.inputs))
        cut = [(place, axis) for place, axis in enumerate(split.inputs) if axis is not None]
        lengths = [self.shape(node.inputs[place])[axis] for place, axis in cut]
        lengths += [inputs[place] for place in split.stated]
        length = lengths[0] if lengths else self.shape(node.outputs[0])[int(split.outputs[0])]
        outer_repeats = {
            k: self.outer_repeats(node.inputs[k])
            for k in self.lazy.row_inputs(node)
            if self.lazy[node.inputs[k]].outer_repeats > 1
        }
        repeats = list(outer_repeats.values())
        in_all_repeats = self._in_all_repeats(choice, length, repeats[0]) if repeats else choice
        for place, axis in cut:
            inputs[place] = self.rows(node.inputs[place], axis, choice if place in outer_repeats else in_all_repeats)
        part = self._part(in_all_repeats, length)
        for place in split.stated:
            inputs[place] = part.count
        if cut:  # their rows could agree in number, and be misaligned in silence
            pairs = [(length, other) for other in lengths] + [(repeats[0], other) for other in repeats]
            inputs[cut[0][0]] = self._checked(inputs[cut[0][0]], choice, _SAME_LENGTH, pairs)
        if isinstance(split, ScanSplit):
            return _scan_on_rows(node, split, inputs, part, Pushdown(split.inner))
        return split.build(inputs, part) if split.build else fw.on_fewer_rows(node, inputs)

    def _in_all_repeats(self, choice: Choice, length: fw.Variable, outer_repeats: fw.Variable) -> tuple[Step, ...]:
        n_rows = length // outer_repeats
        return (Step.of(fw.T.arange(outer_repeats).dimshuffle(0, "x") * n_rows + self._part(choice, n_rows).numbers),)

    def _reshaped(self, node: fw.Apply, choice: Choice) -> fw.Variable:
        first, output = node.inputs[0], node.outputs[0]
        old, new = self.lazy[first], self.lazy[output]
        is_outermost = (old.axis, old.outer_repeats) == (0, 1)
        if is_outermost and not isinstance(choice, Piece):
            old_shape = fw.MakeVector("int64")(*self.shape(first))
            rows, starts, shape = SourceRows(forms_of(choice))(old_shape, self.full(node.inputs[1]), *inputs_of(choice))
            any_length = fw.TensorType(first.dtype, output.broadcastable)
            return TakeReshaped(any_length).tensor(self.rows(first, 0, (Step.of(rows),)), starts, shape)
        old_shape, shape = self.shape(first), list(self.shape(output))
        pairs = [(math.prod(old_shape), math.prod(shape))]
        piece = self._checked(self.rows(first, old.axis, choice), choice, f"Cannot reshape {first}", pairs)
        if not is_outermost:
            n_rows = self.length(first) // self.outer_repeats(first)
            outer = math.prod(old_shape[: old.axis + 1]), math.prod(shape[: new.axis + 1])
            pairs = [(n_rows * self.outer_repeats(output), shape[new.axis]), outer]
            piece = self._checked(piece, choice, _SAME_LAYOUT, pairs)
            shape[new.axis] = self._part(choice, n_rows).count * self.outer_repeats(output)
        else:
            assert isinstance(choice, Piece)
            if choice.checks is None:  # in a scan's step; a pass chooses units that divide every length
                piece = self._checked(piece, choice, _SAME_LAYOUT, [(shape[0] % choice.n_units, 0)])
            shape[0] = self._part(choice, shape[0]).count
        return piece.reshape(shape, ndim=len(shape))

    def length(self, variable: fw.Variable) -> fw.Variable:
        return self.shape(variable)[self.lazy[variable].axis]

    def outer_repeats(self, variable: fw.Variable) -> fw.Variable:
        """`Lazy.outer_repeats`, at the time of the call."""
        if self.lazy[variable].outer_repeats == 1:
            return fw.T.constant(1, dtype="int64")
        if variable not in self._outer_repeats:
            node = variable.owner
            source = max(
                (node.inputs[k] for k in self.lazy.row_inputs(node)), key=lambda each: self.lazy[each].outer_repeats
            )
            self._outer_repeats[variable] = self.outer_repeats(source)
            if isinstance(node.op, fw.Reshape):
                self._outer_repeats[variable] = self.length(variable) // at_least_one(
                    self.length(source) // self.outer_repeats(source)
                )
        return self._outer_repeats[variable]

    def shape(self, variable: fw.Variable) -> Variables:
        if variable not in self._shapes and not self.is_pending(variable):
            self._give_shape(variable, [self.full(variable).shape[axis] for axis in range(variable.ndim)])
        if variable not in self._shapes:
            for node in in_order([variable], self._pending_inputs, self._has_shapes):
                for output, shape in zip(node.outputs, self._inferred(node)):
                    if self.is_pending(output):
                        self._note_shape(output, list(shape))
        return self._shapes[variable]

    def _give_shape(self, variable: fw.Variable, shape: Variables) -> None:
        self._shapes[variable] = as_lengths(variable, shape)

    def _pending_inputs(self, node: fw.Apply) -> Variables:
        return list(filter(self.is_pending, node.inputs))

    def _has_shapes(self, node: fw.Apply) -> bool:
        return all(output in self._shapes for output in node.outputs if self.is_pending(output))

    def _note_shape(self, variable: fw.Variable, shape: list[fw.Variable | None]) -> None:
        node, axis = variable.owner, self.lazy[variable].axis
        selection = self.lazy.selection(node)
        if node in self.lazy.splits or (selection and not selection.steps):  # the very same variable needs no check
            shape[axis] = self.length(node.inputs[self.lazy.row_inputs(node)[0]])
        self._give_shape(variable, [0 if length is None else length for length in shape])
        if any(length is None for length in shape):  # the first row has to tell
            first_row = self.rows(variable, axis, (Step.of(slice(None, fw.T.constant(1, dtype="int64"))),))
            self._give_shape(variable, [first_row.shape[k] if n is None else n for k, n in enumerate(shape)])

    def _inferred(self, node: fw.Apply) -> Sequence[Sequence[fw.Variable | None]]:
        """The outputs' lengths, with None for those that Theano can't infer."""
        inputs = list(map(self.full, node.inputs))
        if isinstance(node.op, Data):
            return [DataShape(node.op.dataset, node.outputs[0].ndim)(*inputs, return_list=True)]
        selection = self.lazy.selection(node, inputs)
        if selection and not isinstance(node.op, fw.Subtensor) and fw.take_axis(node.op, inputs) is None:
            # The index counts the rows, and no rows at all tell the other lengths.
            (index,) = selection.steps[0].inputs
            others = selection.finish(fw.T.zeros([0, *self.shape(node.inputs[0])[1:]], node.inputs[0].dtype))
            n_rows = fw.T.sum(index) if index.dtype == "bool" else index.size
            return [[n_rows, *(others.shape[k] for k in range(1, others.ndim))]]
        twin = node.clone_with_new_inputs(inputs)
        return symbolic_shapes(
            twin, [self.shape(x) if isinstance(x.type, fw.TensorType) else None for x in node.inputs]
        )


def _scan_on_rows(node: fw.Apply, split: ScanSplit, inputs: list[fw.Variable], part: Part, step: Pushdown) -> Variables:
    """A scan over time on inputs that are cut already. In `step`, of the inner graph, a shape is that of all rows."""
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


def _addends(node: fw.Apply, split: ScanSplit, step: Pushdown, piece: PieceByNumbers) -> Variables:
    """What the piece's rows add to the node's outputs."""
    if node in split.inner.splits:
        return step.outputs(node, piece)
    inputs = list(map(step.full, node.inputs))
    for place in addends(node):
        if node.inputs[place] not in split.sums:
            inputs[place] = Part(piece.numbers, piece.n_units).once(inputs[place])
    return fw.on_fewer_rows(node, inputs)
