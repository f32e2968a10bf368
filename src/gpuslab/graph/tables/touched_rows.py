"""An update by rows, restated on a small table of the distinct rows that it touches.

The framework's own Ops then work on that, so repeated ids mean what they mean on a shared variable.
"""

from __future__ import annotations

from typing import Mapping

from gpuslab.framework import fw
from gpuslab.graph.ops.lazy_ops import Data
from gpuslab.graph.ops.slab_ops import Fetch
from gpuslab.graph.ops.table_ops import DistinctRows, FetchTouched
from gpuslab.graph.rewrite.rowwise import reduced_axes, write_like
from gpuslab.graph.rewrite.selections import selection_of
from gpuslab.graph.row_steps import Step, is_all, row_numbers
from gpuslab.graph.tables.changes import Changes, is_sum, written_entries
from gpuslab.graph.traversal import Variables, groups_that_share, like, rebuilt


class TouchedRows:
    """The rows that some updates touch, and the values there of the variables that lead to them.

    Attributes:
        rows: Their numbers, each once.
    """

    def __init__(self, updates: Variables, changes: Changes, new_inputs: Mapping[fw.Apply, Variables]) -> None:
        self._changes, self._new_inputs = changes, new_inputs
        self._tables = list(dict.fromkeys(table for each in updates for table in changes[each].tables))
        self._written_to = [changes[each].elsewhere for each in updates]
        steps = {step: each for each in updates for step in changes[each].steps}
        vectors = [_ids(step, _table_under(each, changes)) for step, each in steps.items()]
        self.rows, *places = DistinctRows(self._tables)(*vectors)
        self._places = dict(zip(steps, places))
        self._values: dict[fw.Variable, fw.Variable] = {}

    def instead_of(self, node: fw.Apply, inputs: Variables) -> fw.Variable | None:
        """The node's output from these rows alone, if it reads some of them, or sums what is zero elsewhere."""
        change = self._changes.get(node.inputs[0]) if node.inputs else None
        if not (change and change.tables and set(change.tables) <= set(self._tables)):
            return None
        if not set(change.steps) <= set(self._places):
            return None
        if is_sum(node) and change.elsewhere == 0 and 0 in reduced_axes(node):
            return node.op(self.values(node.inputs[0]))
        selection = selection_of(node.op, inputs, 0)
        if selection and len(selection.steps) == 1 and selection.steps[0] in self._places:
            rows = self.values(node.inputs[0])[self._places[selection.steps[0]]]
            return selection.finish(fw.with_pattern(rows, node.inputs[0].broadcastable))
        return None

    def values(self, variable: fw.Variable) -> fw.Variable:
        """These rows of a variable that has a `Change`."""
        if variable not in self._values:
            self._values[variable] = fw.with_pattern(self._computed(variable.owner), variable.broadcastable)
        return self._values[variable]

    def _computed(self, node: fw.Apply) -> fw.Variable:
        inputs = list(self._new_inputs[node])
        if isinstance(node.op, Data):
            fetch = FetchTouched if node.op.dataset in self._written_to else Fetch
            return fetch(node.op.dataset, node.op.type, ((),)).tensor(*inputs, self.rows)
        for place, old in enumerate(node.inputs if isinstance(node.op, fw.Elemwise) else node.inputs[:1]):
            inputs[place] = self.values(old) if old in self._changes else self._of_another(inputs[place])
        return self._written(node, inputs) if node in self._changes.steps else fw.on_fewer_rows(node, inputs)[0]

    def _of_another(self, variable: fw.Variable) -> fw.Variable:
        if variable.broadcastable[0]:
            return variable
        if fw.constant_of(variable) == 0:  # which must never be made whole
            lengths = [self.rows.shape[0], *(variable.shape[axis] for axis in range(1, variable.ndim))]
            return fw.with_pattern(fw.T.zeros(lengths, variable.dtype), variable.broadcastable)
        return fw.with_pattern(variable[self.rows], variable.broadcastable)

    def _written(self, node: fw.Apply, inputs: Variables) -> fw.Variable:
        (array, values), (first, *rest) = inputs[:2], written_entries(node.op, inputs) or []
        places = self._places[self._changes.steps[node]]
        if isinstance(first, slice) or first.dtype == "bool":  # no row comes twice
            if all(map(is_all, rest)):
                return write_like(node, array[places], values)
            within_rows = (slice(None), *rest)
            return fw.T.set_subtensor(array[places], write_like(node, array[places][within_rows], values))
        if not getattr(first, "ndim", 0):
            in_one_row = (places[0], *rest)
            return write_like(node, array[in_one_row], values)
        places = places if first.ndim == 1 else places.reshape(first.shape, ndim=first.ndim)
        return node.op(array, values, fw.with_pattern(places, first.broadcastable), *inputs[3:])


def _table_under(variable: fw.Variable, changes: Changes) -> fw.Variable:
    while not isinstance(variable.owner.op, Data):
        variable = next(each for each in variable.owner.inputs if each in changes and changes[each].tables)
    return variable


def _ids(step: Step, table: fw.Variable) -> fw.Variable:
    if step.form or step.inputs[0].dtype == "bool":
        return row_numbers(table.shape[0], [step])
    (index,) = step.inputs
    return index if index.ndim == 1 else index.flatten()


def on_touched_rows(
    outputs: Variables, updates: Variables, changes: Changes
) -> tuple[list[fw.Variable], list[tuple[fw.Variable, fw.Variable]]]:
    """The outputs, which fetch a touched row once, and for each update its new rows with their numbers."""
    new_inputs: dict[fw.Apply, Variables] = {}
    touched: dict[fw.Variable, TouchedRows] = {}
    for group in groups_that_share({update: set(changes[update].tables) for update in updates}):
        touched.update(dict.fromkeys(group, TouchedRows(group, changes, new_inputs)))
    groups = list(dict.fromkeys(touched.values()))
    before_the_ids = set(fw.nodes_of([group.rows for group in groups]))

    def restate(node: fw.Apply, inputs: Variables) -> Variables | None:
        new_inputs[node] = inputs
        for group in groups if node not in before_the_ids else ():
            if (output := group.instead_of(node, inputs)) is not None:
                return [fw.copy_stack_trace(node.outputs[0], like(node.outputs[0], output))]
        return None

    restated = rebuilt([*outputs, *updates], restate)[: len(outputs)]
    return restated, [(touched[each].values(each), touched[each].rows) for each in updates]
