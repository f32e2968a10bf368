"""The shared variables that training changes, as named arrays and back."""

from __future__ import annotations

import collections
import json
from typing import Any, Iterable, Mapping

import numpy as np

from gpuslab.errors import ArgumentError, WrongTypeError


class ModelState:
    """A variable is known by its name, and by its place among those of that name in the order of their making."""

    def __init__(self, functions: Iterable[Any], extra: Iterable[Any]) -> None:
        variables = []
        for function in functions:
            if not hasattr(function, "maker"):
                raise WrongTypeError(f"A {type(function).__name__} is not a compiled function. Pass those in a list.")
            variables += [each.variable for each in function.maker.inputs if each.update is not None]
        variables += extra
        for variable in variables:
            if not hasattr(variable, "container") or _as_array(variable).dtype.kind not in "biufc":
                raise WrongTypeError(f"{variable} can't be saved: it is no shared array or random stream.")
        seen: collections.Counter[str] = collections.Counter()
        self._variables = {}
        for variable in sorted(dict.fromkeys(variables), key=lambda each: int(each.auto_name.rpartition("_")[2])):
            name = str(variable.name or "unnamed")
            seen[name] += 1
            self._variables[f"{name} #{seen[name]}"] = variable

    def arrays(self) -> Iterable[tuple[str, np.ndarray]]:
        """One at a time, since each may be a download."""
        return ((name, _as_array(variable)) for name, variable in self._variables.items())

    def require_match(self, saved: Mapping[str, np.ndarray], where: str) -> None:
        now = {name: f"{array.dtype} {array.shape}" for name, array in self.arrays()}
        then = {name: f"{array.dtype} {array.shape}" for name, array in saved.items()}
        changes = [
            f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}"
            for name in {**then, **now}
            if then.get(name) != now.get(name)
        ]
        if changes:
            raise ArgumentError(f"{where} is of another model: {'; '.join(changes[:8])}. Use a new directory.")

    def load(self, saved: Mapping[str, np.ndarray]) -> None:
        for name, variable in self._variables.items():
            array = saved[name]
            if isinstance(variable.container.storage[0], np.random.RandomState):
                generator = np.random.RandomState()
                generator.set_state(
                    ("MT19937", array[:-3].astype(np.uint32), int(array[-3]), int(array[-2]), array[-1])
                )
                variable.set_value(generator, borrow=True)
            elif isinstance(stream := variable.container.storage[0], np.random.Generator):
                stream.bit_generator.state = json.loads(array.tobytes())
            else:
                variable.set_value(array, borrow=True)


def _as_array(variable: Any) -> np.ndarray:
    value = variable.get_value(borrow=True)
    if isinstance(value, np.random.RandomState):
        _, keys, *rest = value.get_state()
        return np.array([*keys, *rest], np.float64)  # which holds each of them exactly
    if isinstance(value, np.random.Generator):  # PyTensor's; padded, since a change of shape means another model
        return np.frombuffer(
            json.dumps(value.bit_generator.state, default=np.ndarray.tolist).ljust(8192).encode(), "u1"
        )
    return np.asarray(value)
