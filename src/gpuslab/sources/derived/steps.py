"""The casts and the arithmetic that a lazy array owes to each of its values."""

from __future__ import annotations

import operator
from typing import Any, Callable, NamedTuple, Tuple

import numpy as np

from gpuslab.pickles import stable_name

CAST = "astype"
# The operators that a card works out as NumPy does, as C.
C_EXPRESSIONS = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "truediv": "{} / {}", "neg": "-{}"}


@stable_name
class Step(NamedTuple):
    """A cast, or an operator that keeps the dtype. NumPy's promotion was settled when the step was made."""

    name: str  # `CAST`, or a function of the module `operator`
    dtype: np.dtype  # of the result, and of the operand
    operand: np.ndarray | None = None  # of the array's rank, with the length 1 along the rows and where it is constant
    is_reflected: bool = False  # the operand comes first

    @property
    def key(self) -> tuple[object, ...]:
        """A hashable value, which is equal for equal steps."""
        operand = None if self.operand is None else (self.operand.shape, self.operand.tobytes())
        return self.name, self.dtype.name, operand, self.is_reflected

    def apply(self, values: np.ndarray) -> np.ndarray:
        if self.name == CAST:
            return (values if self.dtype.kind in "bc" else values.real).astype(self.dtype)
        operands: list[Any] = [values] if self.operand is None else [values, self.operand]
        if self.name == "pow" and not self.is_reflected and operands[1].size == 1 and self.dtype.kind in "fc":
            operands[1] = operands[1].item()  # NumPy has exact ways for some exponents, if they are numbers
        return getattr(operator, self.name)(*operands[:: -1 if self.is_reflected else 1]).astype(self.dtype, copy=False)

    def suits_a_card(self, before: np.dtype) -> bool:
        """Whether a card gives NumPy's result for values of the dtype `before`."""
        if self.dtype.kind not in "iuf" or self.dtype == np.float16 or before.kind == "c":
            return False
        if self.name == CAST:
            return self.dtype.kind == "f" or before.kind != "f"
        return self.name in C_EXPRESSIONS


Steps = Tuple[Step, ...]


def applied(steps: Steps, values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        for step in steps:
            values = step.apply(values)
    return values


def with_operands(steps: Steps, change: Callable[[np.ndarray], np.ndarray]) -> Steps:
    """The steps for an array whose values have moved. `change` moves an operand's in the same way."""
    return tuple(s if s.operand is None else s._replace(operand=change(s.operand).copy()) for s in steps)
