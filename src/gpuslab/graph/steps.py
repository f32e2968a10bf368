"""A symbolic choice of rows: slices, integer indices and masks, applied one after another."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence, Tuple

import numpy as np

from gpuslab.common.rows import Rows, checked, pick
from gpuslab.errors import RowIndexError
from gpuslab.framework import fw

# Which of start, stop and step a slice has; () for an integer index or a mask.
Form = Tuple[bool, ...]


class Step(NamedTuple):
    form: Form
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


def forms_of(steps: Sequence[Step]) -> tuple[Form, ...]:
    return tuple(step.form for step in steps)


def inputs_of(steps: Sequence[Step]) -> list[fw.Variable]:
    return [variable for step in steps for variable in step.inputs]


def chosen_rows(n_rows: int, forms: Sequence[Form], values: Sequence[np.ndarray]) -> Rows:
    """Carry the steps out, at run time."""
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


def _slice(form: Form, bounds: Any) -> slice:
    return slice(*[next(bounds) if given else None for given in form])


def _as_tensor(index: fw.Variable) -> fw.Variable:
    if index.owner and isinstance(index.owner.op, fw.ScalarFromTensor):
        return index.owner.inputs[0]
    return fw.T.as_tensor_variable(index)
