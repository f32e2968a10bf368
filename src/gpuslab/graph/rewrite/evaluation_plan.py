"""How each node of a graph is computed: in full, by a pass over the rows, or only for the rows that are chosen."""

from __future__ import annotations

import collections

from gpuslab.framework import fw
from gpuslab.graph.ops.lazy_ops import Data
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.rewrite.static_shapes import datasets_under, fit_whole
from gpuslab.graph.totals import ADD
from gpuslab.graph.traversal import Variables


class EvaluationPlan:
    """The way in which each node is computed. One in neither `in_full` nor `by_pass` gives only rows or shapes.

    Attributes:
        in_full: The nodes that run as they are.
        by_pass: The variables that a pass gives.
        needed_by: For each variable that is wanted in full, the node that can't do with less; None for a result.
        of_labels: The nodes that take the shape of an integer vector that an Op needs in full, and take it from that.
        depth: For each variable in full, the number of passes that must run one after another to give it.
    """

    def __init__(self, lazy: LazyVariables, outputs: Variables) -> None:
        self._lazy = lazy
        self.in_full: set[fw.Apply] = set()
        self.by_pass: set[fw.Variable] = set()
        self.needed_by: dict[fw.Variable, fw.Apply | None] = dict.fromkeys(outputs)
        self.depth: dict[fw.Variable, int] = collections.defaultdict(int)
        self._spared: dict[fw.Apply, list[int]] = {}  # the inputs that aren't wanted in full
        self._choosers: dict[fw.Variable, set[fw.Apply]] = collections.defaultdict(set)
        for node in reversed(lazy.nodes):
            self._decide(node)
        # Theano's stable cross-entropy is found only where the rows are counted by the labels' own shape.
        self.of_labels = {node for node in self.in_full if isinstance(node.op, fw.Shape) and self._are_labels(node)}
        self._spared.update({node: [] for node in self.of_labels})
        of_rows: dict[fw.Variable, int] = collections.defaultdict(int)
        for node in lazy.nodes:
            depths = [(of_rows if k in self._spared[node] else self.depth)[x] for k, x in enumerate(node.inputs)]
            for output in node.outputs:
                of_rows[output] = max(depths, default=0)
                self.depth[output] = of_rows[output] + (output in self.by_pass)

    def _decide(self, node: fw.Apply) -> None:
        lazy, selection = self._lazy, self._lazy.selection(node)
        wanted = [output for output in node.outputs if output in self.needed_by]
        chosen_by = set().union(*(self._choosers[output] for output in node.outputs))
        spared = lazy.row_inputs(node)
        if wanted and is_end_of_a_sum(node, lazy):
            self.by_pass.update(wanted)
            spared = [0]
        elif any(map(lazy.total_of, wanted)) or (wanted and all(map(self._is_gathered, wanted))):
            self.by_pass.update(wanted)
        # A batch that is cut up in several ways is fetched once.
        elif wanted or (selection and selection.is_batch and len(chosen_by) > 1):
            self.in_full.add(node)
            chooses = selection and (selection.steps or not lazy.is_whole(node.inputs[0]))
            spared = spared if chooses or isinstance(node.op, (fw.Shape, fw.Shape_i)) else []
            chosen_by = {node} if selection else set()
        self._spared[node] = spared
        passes_rows_on = lazy.row_inputs(node) if wanted and all(map(lazy.is_whole, wanted)) else []
        for place, variable in enumerate(node.inputs):
            if place in spared:
                self._choosers[variable] |= chosen_by
            elif self.needed_by.get(variable) is None:
                self.needed_by[variable] = (place in passes_rows_on and self.needed_by[wanted[0]]) or node

    def _are_labels(self, shape: fw.Apply) -> bool:
        (array,) = shape.inputs
        return self.needed_by.get(array) is not None and array.ndim == 1 and "int" in array.dtype

    def _is_gathered(self, variable: fw.Variable) -> bool:
        """Whether its rows are put together on the host. For an Op that is worth it only if they are the smaller."""
        if not self._lazy.is_whole(variable):
            return False
        if self.needed_by[variable] is None:
            return True
        datasets, nbytes = datasets_under([variable]), self._lazy.known.nbytes(variable)
        if isinstance(variable.owner.op, Data) or fit_whole(datasets):
            return False
        return nbytes is None or nbytes < max(dataset.view.nbytes for dataset in datasets)


def is_end_of_a_sum(node: fw.Apply, lazy: LazyVariables) -> bool:
    """Whether the node takes the last of a scan's running sums, as a scan's gradient does.

    Where a piece gives only that, Theano keeps no others.
    """
    if type(node.op) is not fw.Subtensor or lazy.total_of(node.inputs[0]) != ADD:
        return False
    return isinstance(node.inputs[0].owner.op, fw.Scan) and all(isinstance(x, fw.Constant) for x in node.inputs[1:])
