"""The sizes in a graph as they are now, without running it. `set_value` may change them, so they only guide choices."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import numpy as np

from gpuslab.device.ledger import ledger
from gpuslab.errors import GpuslabError
from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.ops.lazy_ops import Data
from gpuslab.graph.row_steps import Step, chosen_rows, row_numbers
from gpuslab.graph.shapes import Lengths, Rule, Shapes, Unknown


def _fetch(shapes: Shapes, node: fw.Apply) -> list[Lengths]:
    n_rows, *row_shape = node.op.handle.dataset.view.shape
    return [(_count(shapes, n_rows, node), *row_shape)]


def _count(shapes: Shapes, n_rows: int, node: fw.Apply) -> int:
    """The exact number of rows that a node's steps choose. An estimate takes an upper bound instead."""
    if node.op.forms and not node.op.forms[-1] and node.inputs[-1].dtype != "bool":
        return math.prod(shapes.of(node.inputs[-1]))
    return len(chosen_rows(n_rows, node.op.forms, list(map(shapes.value, node.inputs[1:]))))


_RULES: dict[str, Rule] = {
    "Data": lambda shapes, node: [node.op.dataset.view.shape],
    "Fetch": _fetch,
    "RowNumbers": lambda shapes, node: [(_count(shapes, shapes.integer(node.inputs[0]), node),)],
}


class StaticShapes(Shapes):
    """Today's shapes in a graph, or None where a size depends on the function's inputs or on the data."""

    def __init__(self, given: Mapping[fw.Variable, Any] | None = None) -> None:
        super().__init__(given or {}, _RULES, None)

    def shape(self, variable: fw.Variable) -> Lengths | None:
        try:
            return self.of(variable)
        except (Unknown, GpuslabError):
            return None

    def nbytes(self, variable: fw.Variable) -> int | None:
        shape = self.shape(variable)
        return None if shape is None else math.prod(shape) * np.dtype(variable.dtype).itemsize

    def count_chosen(self, n_rows: int, steps: Sequence[Step]) -> int | None:
        """How many of `n_rows` rows the steps choose."""
        shape = self.shape(row_numbers(fw.T.constant(n_rows, dtype="int64"), steps))
        return None if shape is None else shape[0]

    def nbytes_chosen(self, variable: fw.Variable, axis: int, steps: Sequence[Step]) -> int | None:
        """The bytes that the steps choose along this axis."""
        shape, nbytes = self.shape(variable), self.nbytes(variable)
        if shape is None or not nbytes:
            return nbytes
        count = self.count_chosen(shape[axis], steps)
        return None if count is None else nbytes // shape[axis] * count

    def of(self, variable: fw.Variable) -> Lengths:
        if variable.owner is None and variable not in self._shapes and getattr(variable, "ndim", 0) > 0:
            return tuple(_held_by(variable).shape)
        return super().of(variable)

    def value(self, variable: fw.Variable) -> Any:
        if variable.owner is None and variable not in self._values:
            self._values[variable] = _held_by(variable)
        return super().value(variable)

    def _memo_of(self, node: fw.Apply) -> dict[str, Any]:
        return {}  # a rewrite's clones would inherit the tag

    def _guess(self, node: fw.Apply) -> list[Lengths]:
        raise Unknown


def _held_by(variable: fw.Variable) -> Any:
    if isinstance(variable, fw.Constant):
        return variable.data
    if not hasattr(variable, "container"):
        raise Unknown
    return variable.container.storage[0]


def datasets_under(variables: list[fw.Variable]) -> list[Dataset]:
    return list(dict.fromkeys(node.op.dataset for node in fw.nodes_of(variables) if isinstance(node.op, Data)))


def limit_of(datasets: list[Dataset]) -> int:
    """The most device memory that any of them may take."""
    return min((ledger().limit(dataset.memory_limit) for dataset in datasets), default=ledger().budget())


def fit_whole(datasets: list[Dataset]) -> bool:
    try:
        sizes = [dataset.view.nbytes for dataset in datasets]
    except IndexError:  # a slice of columns that aren't there yet
        return True
    return sum(sizes) <= ledger().budget() and all(size <= limit_of([each]) for size, each in zip(sizes, datasets))
