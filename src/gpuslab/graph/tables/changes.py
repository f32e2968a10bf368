"""Which rows an expression of tables changes, and what it leaves in all the others.

A zero times or over anything counts as zero. So a rate or a divisor that would make NaNs in Theano makes them in the
chosen rows only.
"""

from __future__ import annotations

from typing import Any, Collection, NamedTuple, Sequence, TypeVar, Union

import numpy as np

from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.ops.lazy_ops import Data
from gpuslab.graph.rewrite.rowwise import reduced_axes
from gpuslab.graph.rewrite.static_shapes import StaticShapes, limit_of
from gpuslab.graph.row_steps import Step
from gpuslab.graph.traversal import Variables, is_stock, scalar_op_of

Elsewhere = Union[Dataset, float, None]
Item = TypeVar("Item")


class Change(NamedTuple):
    """A variable each of whose rows follows from the same row of some tables, and from writes to chosen rows."""

    elsewhere: Elsewhere  # the rows that no step chooses: a table's own, all one number, or None for anything else
    steps: tuple[Step, ...] = ()
    tables: tuple[Dataset, ...] = ()


class Changes(dict):
    """Maps each variable under `outputs` that follows row by row from `tables` to its `Change`.

    Attributes:
        steps: The rows that each of their `inc_subtensor` and `set_subtensor` nodes chooses.
    """

    def __init__(self, outputs: Variables, tables: Collection[Dataset]) -> None:
        super().__init__()
        self._tables, self._known = tables, StaticShapes()
        self.steps: dict[fw.Apply, Step] = {}
        for node in fw.nodes_of(outputs):
            if (change := self._of(node)) and not node.outputs[0].broadcastable[0]:
                self[node.outputs[0]] = change

    def _of(self, node: fw.Apply) -> Change | None:
        if isinstance(node.op, Data):
            return Change(node.op.dataset, (), (node.op.dataset,)) if node.op.dataset in self._tables else None
        if len(node.outputs) > 1 or not node.inputs or not is_stock(node.op):
            return None
        first = self.get(node.inputs[0])
        if (entries := written_entries(node.op, node.inputs)) and (first or fw.constant_of(node.inputs[0]) == 0):
            first, step = first or Change(0), Step.of(entries[0])
            self.steps[node] = step
            is_few = not step.form or self._is_short(step, node.inputs[0])
            return first._replace(steps=_joined(first.steps, [step])) if is_few else None
        if isinstance(node.op, fw.Elemwise) and (given := [self[each] for each in node.inputs if each in self]):
            inputs = [self[each].elsewhere if each in self else fw.constant_of(each) for each in node.inputs]
            steps, tables = _joined(*(each.steps for each in given)), _joined(*(each.tables for each in given))
            return Change(_elementwise(node, inputs), steps, tables)
        if first and isinstance(node.op, fw.PASSING_ON) and not isinstance(node.op, fw.Assert):
            return first
        keeps_rows = isinstance(node.op, fw.DimShuffle) and tuple(node.op.new_order[:1]) == (0,)
        if first and (keeps_rows or (is_sum(node) and 0 not in reduced_axes(node))):
            return first._replace(elsewhere=0 if first.elsewhere == 0 else None)
        return None

    def _is_short(self, step: Step, variable: fw.Variable) -> bool:
        """Whether a slice's rows can be fetched at once, as far as is known."""
        if not step.inputs:  # a bare colon
            return False
        nbytes = self._known.nbytes_chosen(variable, 0, [step])
        return nbytes is None or nbytes <= limit_of(list(self._tables)) // 2


def written_entries(op: fw.Op, inputs: Variables) -> list[Any] | None:
    """The index of an `inc_subtensor` or a `set_subtensor`, if its first entry chooses rows by itself."""
    entries = None
    if type(op).__name__ == "IncSubtensor":
        entries = list(fw.get_idx_list(inputs[1:], op.idx_list))
    elif "IncSubtensor" in type(op).__name__:
        entries = fw.index_entries(fw.Apply(op, inputs, []))
    if not entries or entries[0] is None:
        return None
    is_mask = getattr(entries[0], "dtype", None) == "bool"
    if is_mask and (entries[0].ndim != 1 or not all(isinstance(entry, slice) for entry in entries[1:])):
        return None
    return entries


def is_sum(node: fw.Apply) -> bool:
    return type(node.op).__name__ == "Sum" and is_stock(node.op)


def _elementwise(node: fw.Apply, inputs: list[Elsewhere]) -> Elsewhere:
    """What an elementwise node leaves in the rows that no step chooses, from what its inputs have there."""
    name, dtype = scalar_op_of(node), node.outputs[0].dtype
    if all(isinstance(each, (int, float)) for each in inputs):
        try:
            with np.errstate(all="raise"):
                return np.array(
                    node.op.scalar_op.impl(*map(np.array, inputs, [x.dtype for x in node.inputs])), dtype
                ).item()
        except Exception:  # an Op's own code may raise anything
            return None
    if (name == "Mul" and 0 in inputs) or (name == "TrueDiv" and inputs[0] == 0):
        return 0
    if name in ("Add", "Mul"):
        neutral = 0 if name == "Add" else 1
        inputs = [each for each in inputs if each != neutral]
    elif (name, inputs[1:]) in (("Sub", [0]), ("TrueDiv", [1])):
        inputs = inputs[:1]
    elif name == "Second" or (name == "Switch" and inputs[1] == inputs[2]):
        inputs = inputs[-1:]
    elif name not in ("Cast", "Identity"):
        return None
    if len(inputs) != 1:
        return None
    (value,) = inputs
    is_exact = np.can_cast(value.view.dtype, dtype) if isinstance(value, Dataset) else value in (0, 1)
    return value if is_exact else None


def _joined(*sequences: Sequence[Item]) -> tuple[Item, ...]:
    return tuple(dict.fromkeys(each for sequence in sequences for each in sequence))
