"""A symbolic choice of rows: slices, integer indices and masks, applied one after another."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence, Tuple

import numpy as np

from gpuslab.common.rows import Rows, as_vector, checked, pick
from gpuslab.errors import RowIndexError
from gpuslab.framework import fw
from gpuslab.graph.traversal import Cell
from gpuslab.pickles import stable_name

# Which of start, stop and step a slice has; () for an integer index or a mask.
SliceMask = Tuple[bool, ...]


class Step(NamedTuple):
    """One slice, integer index or mask along the rows."""

    form: SliceMask
    inputs: tuple[fw.Variable, ...]

    @classmethod
    def of(cls, index: slice | fw.Variable) -> Step:
        if not isinstance(index, slice):
            return cls((), (_as_tensor(index),))
        bounds = (index.start, index.stop, index.step)
        given = tuple(_as_tensor(bound) for bound in bounds if bound is not None)
        return cls(tuple(bound is not None for bound in bounds), given)

    def applied_to(self, variable: fw.Variable, axis: int) -> fw.Variable:
        """The same choice on an ordinary tensor, with stock Ops."""
        if self.form:
            chosen = variable[(slice(None),) * axis + (_slice(self.form, iter(self.inputs)),)]
        else:
            (index,) = self.inputs
            chosen = variable.take(index.nonzero()[0] if index.dtype == "bool" else index.flatten(), axis=axis)
        return fw.with_pattern(chosen, variable.broadcastable)


class Piece:
    """The same share of every array in a pass. Each has a whole number of rows for each of the pass's units."""

    def __init__(self) -> None:
        self.start, self.stop, self.n_units = fw.T.lscalars("start", "stop", "n_units")
        self.steps: dict[fw.Variable, Step] = {}  # by the length that they choose from
        self.checks: list[tuple[str, fw.Variable]] | None = []  # messages and conditions; None to check in place

    def along(self, length: fw.Variable) -> Step:
        if length not in self.steps:
            self.steps[length] = self._step(length // at_least_one(self.n_units))
        return self.steps[length]

    def _step(self, unit: fw.Variable) -> Step:
        return Step.of(slice(self.start * unit, self.stop * unit))


class PieceByNumbers(Piece):
    """A piece of any `numbers` among `n_units` rows, as a scan's step sees it."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers, self.checks = fw.T.lvector("numbers"), None

    def _step(self, unit: fw.Variable) -> Step:
        return Step.of((self.numbers.dimshuffle(0, "x") * unit + fw.T.arange(unit)).flatten())


def is_all(entry: object) -> bool:
    """Whether this entry of an index is a bare colon."""
    return isinstance(entry, slice) and entry.start is None and entry.stop is None and entry.step is None


def at_least_one(count: fw.Variable) -> fw.Variable:
    """The count as a divisor, with 1 for 0. Theano's `maximum` of integers doesn't compile on OpenCL."""
    return count + fw.T.eq(count, 0)


def row_numbers(length: fw.Variable, steps: Sequence[Step]) -> fw.Variable:
    return RowNumbers(forms_of(steps))(length, *inputs_of(steps))


@stable_name
@fw.runs_in_python
class RowNumbers(fw.Op):
    """From a length and the steps' inputs, to the rows that they choose."""

    __props__ = ("forms",)

    def __init__(self, forms: tuple[SliceMask, ...]) -> None:
        self.forms = forms

    def make_node(self, *inputs: fw.Variable) -> fw.Apply:
        return fw.Apply(self, list(map(fw.T.as_tensor_variable, inputs)), [fw.T.lvector()])

    def perform(self, node: fw.Apply, inputs: list[np.ndarray], outputs: list[Cell]) -> None:
        outputs[0][0] = np.array(as_vector(chosen_rows(int(inputs[0]), self.forms, inputs[1:])), np.int64)


@stable_name
@fw.runs_in_python
class Matches(fw.Op):
    """From two vectors, to all pairs of positions at which they are equal, in the order of the second."""

    __props__ = ()

    def make_node(self, *vectors: fw.Variable) -> fw.Apply:
        return fw.Apply(self, list(vectors), [fw.T.lvector(), fw.T.lvector()])

    def perform(self, node: fw.Apply, inputs: list[np.ndarray], outputs: list[Cell]) -> None:
        first, second = inputs
        order = np.argsort(first, kind="stable")
        starts, stops = (np.searchsorted(first[order], second, side) for side in ("left", "right"))
        in_second = np.repeat(np.arange(len(second)), stops - starts)
        among_equals = np.arange(len(in_second)) - np.searchsorted(in_second, in_second)
        outputs[0][0], outputs[1][0] = order[starts[in_second] + among_equals], in_second


def forms_of(steps: Sequence[Step]) -> tuple[SliceMask, ...]:
    return tuple(step.form for step in steps)


def are_runs(forms: Sequence[SliceMask]) -> bool:
    """Whether these steps always choose consecutive rows."""
    return all(form and not form[2] for form in forms)


def inputs_of(steps: Sequence[Step]) -> list[fw.Variable]:
    return [variable for step in steps for variable in step.inputs]


def chosen_rows(n_rows: int, forms: Sequence[SliceMask], values: Sequence[np.ndarray]) -> Rows:
    """The rows that the steps choose, given their inputs' values at run time."""
    rows: Rows = range(n_rows)
    remaining = iter(values)
    for form in forms:
        rows = rows[_slice(form, remaining)] if form else pick(rows, _positions(next(remaining), len(rows)))
    return rows


def _positions(index: np.ndarray, n_rows: int) -> np.ndarray:
    if index.dtype != bool:
        return checked(index.ravel(), n_rows)
    if len(index) != n_rows:
        raise RowIndexError(f"a mask of {len(index)} values doesn't match {n_rows} rows")
    return np.flatnonzero(index)


def _slice(form: SliceMask, bounds: Iterator[fw.Variable | np.ndarray]) -> slice:
    return slice(*[next(bounds) if given else None for given in form])


def _as_tensor(index: fw.Variable) -> fw.Variable:
    if index.owner and isinstance(index.owner.op, fw.ScalarFromTensor):
        return index.owner.inputs[0]
    return fw.T.as_tensor_variable(index)
