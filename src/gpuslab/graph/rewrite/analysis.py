"""Which variables of a graph can be computed some rows at a time."""

from __future__ import annotations

import math
from functools import partial
from typing import Mapping, NamedTuple, Sequence

from gpuslab.framework import fw
from gpuslab.graph.ops.lazy_ops import Data
from gpuslab.graph.rewrite.rowwise import Split, splits
from gpuslab.graph.rewrite.scan.splits import ScanSplit, scan_splits
from gpuslab.graph.rewrite.selections import Selection, selection_of
from gpuslab.graph.rewrite.static_shapes import StaticShapes, datasets_under, limit_of
from gpuslab.graph.totals import ARGMAX
from gpuslab.graph.traversal import Variables, in_order, is_argument


class Lazy(NamedTuple):
    """A variable any of whose rows follow from a few rows of datasets."""

    axis: int
    is_batch: bool = False
    is_whole: bool = True  # it has a dataset's rows, or too many of them to be fetched at once
    outer_repeats: int = 1  # how often the axis runs through the rows, as it does once (time, rows) is flattened


class LazyVariables(dict):
    """Maps each lazy variable under `outputs` to its `Lazy`. `given` are the lazy inputs of an inner graph."""

    def __init__(self, outputs: Variables, given: Mapping[fw.Variable, Lazy] | None = None) -> None:
        super().__init__(given or {})
        self.known = StaticShapes()
        self.nodes: dict[fw.Apply, None] = {}
        self.splits: dict[fw.Apply, Split | ScanSplit] = {}
        self.extend(outputs)

    def extend(self, outputs: Variables) -> None:
        for node in in_order(outputs, is_done=self.nodes.__contains__):
            self.nodes[node] = None
            if isinstance(node.op, Data) or any(variable in self for variable in node.inputs):
                found = zip(node.outputs, self._of_outputs(node))
                self.update({output: lazy for output, lazy in found if lazy and not output.broadcastable[lazy.axis]})

    def is_whole(self, variable: fw.Variable) -> bool:
        return variable in self and self[variable].is_whole

    def total_of(self, variable: fw.Variable) -> str | None:
        """The kind of total, if the variable is a reduction over the rows of a whole set."""
        way = self.splits[variable.owner].outputs[variable.index] if variable.owner in self.splits else None
        return way if isinstance(way, str) else None

    def selection(self, node: fw.Apply, inputs: Variables | None = None) -> Selection | None:
        if not node.inputs or node.inputs[0] not in self or node in self.splits:
            return None
        lazy = self[node.inputs[0]]
        selection = selection_of(node.op, inputs or node.inputs, lazy.axis)
        return None if selection and selection.steps and lazy.outer_repeats > 1 else selection

    def exceeds_the_budget(self, variable: fw.Variable, selection: Selection) -> bool:
        """Whether the chosen rows of this variable are known to be too many to fetch at once."""
        nbytes = self.known.nbytes_chosen(variable, self[variable].axis, selection.steps)
        return nbytes is not None and nbytes > limit_of(datasets_under([variable]))

    def row_inputs(self, node: fw.Apply) -> list[int]:
        """The places of the lazy inputs that this node needs only some rows of, to give some of its own."""
        if node in self.splits:
            return self._lined_up(node, self.splits[node])
        return [0] if node.inputs and node.inputs[0] in self else []

    def _lined_up(self, node: fw.Apply, split: Split | ScanSplit) -> list[int]:
        pairs = enumerate(zip(node.inputs, split.inputs))
        return [place for place, (variable, axis) in pairs if variable in self and self[variable].axis == axis]

    def _of_outputs(self, node: fw.Apply) -> Sequence[Lazy | None]:
        if isinstance(node.op, Data):
            return [Lazy(0)]
        first, is_whole = self.get(node.inputs[0]), any(map(self.is_whole, node.inputs))
        if isinstance(node.op, fw.Reshape):
            return [first and self._reshaped(node, first)]
        if isinstance(node.op, fw.Scan):
            ways: list[Split | ScanSplit] = list(scan_splits(node, self, LazyVariables)) if is_whole else []
        else:
            ways = [way for way in splits(node, is_whole) if self._suits(node, way)]
        best = max(ways, key=partial(self._merit, node), default=None)
        if first and (selection := self.selection(node)) and not (best and 0 in self._lined_up(node, best)):
            return [self._selected(node, first, selection)]
        if best is None or not (cut := [self[node.inputs[place]] for place in self._lined_up(node, best)]):
            return []
        is_batch, outer_repeats = any(lazy.is_batch for lazy in cut), max(lazy.outer_repeats for lazy in cut)
        is_whole = any(lazy.is_whole for lazy in cut) and not is_batch
        reduces = any(isinstance(way, str) for way in best.outputs)
        # A batch's model begins at its first product, and its graph is left as Theano's own rewrites expect it.
        if (
            (reduces and not is_whole)
            or (is_batch and fw.is_dot(node))
            or (outer_repeats > 1 and ARGMAX in best.outputs)
        ):
            return []
        self.splits[node] = best
        return [
            None if isinstance(axis, str) else Lazy(axis, is_batch, is_whole, outer_repeats) for axis in best.outputs
        ]

    def _merit(self, node: fw.Apply, split: Split | ScanSplit) -> tuple[int, ...]:
        """The order among ways to split a node. The scores of a batch against a whole table follow the table's rows."""
        lined_up = self._lined_up(node, split)
        keeps_rows = not any(isinstance(way, str) for way in split.outputs)
        follows_a_whole_set = keeps_rows and any(self.is_whole(node.inputs[place]) for place in lined_up)
        return split.scatters, len(lined_up), split.counter is not None, follows_a_whole_set

    def _suits(self, node: fw.Apply, split: Split) -> bool:
        """Whether its inputs have the same rows. An `arange` that is too short chooses the first ones instead."""
        if type(node.op).__name__ == "IfElse":  # its branches may be sets of different sizes
            one, other = map(self.known.shape, node.inputs[1:])
            return one is not None and one == other
        if split.scatters:
            array, values = node.inputs[:2]
            is_on_rows = self.is_whole(array) and (self[array].axis, self[array].outer_repeats) == (split.inputs[0], 1)
            return is_on_rows and not self.is_whole(values)
        if split.counter is None:
            return True
        places = (0, split.counter)
        shapes, axes = [self.known.shape(node.inputs[k]) for k in places], [split.inputs[k] for k in places]
        if None in axes or not any(map(self.is_whole, node.inputs)):
            return False
        if None in shapes:
            is_scores = any(map(fw.is_dot, fw.nodes_of(node.inputs[:1]))) or node.inputs[0] not in self
            roots = fw.roots_of([node.inputs[split.counter]])
            return is_scores and not any(is_argument(root) and root.ndim == 0 for root in roots)
        return len({shape[axis] for shape, axis in zip(shapes, axes)}) == 1  # type: ignore[index]

    def _selected(self, node: fw.Apply, first: Lazy, selection: Selection) -> Lazy | None:
        if selection.row_axis is None:
            return None
        is_whole = first.is_whole
        if is_whole and selection.chooses_few:
            is_whole = self.exceeds_the_budget(node.inputs[0], selection)
        return Lazy(
            selection.row_axis, first.is_batch or (selection.is_batch and not is_whole), is_whole, first.outer_repeats
        )

    def _reshaped(self, node: fw.Apply, first: Lazy) -> Lazy | None:
        """The `Lazy` of a reshape's output.

        Rows that aren't outermost must stay as many, and today's lengths tell which axis they go to.
        """
        if first.axis == 0 and first.outer_repeats == 1:
            if not first.is_whole and (self.known.nbytes(node.outputs[0]) or 0) > limit_of(
                datasets_under(node.inputs[:1])
            ):
                first = Lazy(0)  # the new shape tells that it was no batch
            return first if node.outputs[0].ndim else None
        old, new = self.known.shape(node.inputs[0]), self.known.shape(node.outputs[0])
        if (
            not first.is_whole
            or not old
            or not new
            or 0 in old
            or (n_rows := old[first.axis] // first.outer_repeats) < 2
        ):
            return None
        outer = math.prod(old[: first.axis]) * first.outer_repeats
        for axis, length in enumerate(new):
            if length % n_rows == 0 and math.prod(new[: axis + 1]) == outer * n_rows:
                return first._replace(axis=axis, outer_repeats=length // n_rows)
        return None
