"""What tells shared variables of one name apart: when they were made, and whether they are an optimizer's."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING, Callable, Iterable, Protocol, Sequence

from gpuslab import framework

if TYPE_CHECKING:
    from gpuslab.framework import fw
    from gpuslab.framework.for_theano import Variable


class SharedVariable(Protocol):
    """What a checkpoint uses of Theano's or PyTensor's shared variable."""

    name: str | None
    auto_name: str  # "auto_" and a number that counts the variables made
    ndim: int
    container: fw.Container

    def get_value(self, borrow: bool) -> object: ...

    def set_value(self, new_value: object, borrow: bool) -> None: ...


def number_of(variable: SharedVariable) -> int:
    """The variable's place among all that the process has made. A deep copy has its original's."""
    return int(variable.auto_name.rpartition("_")[2])


def first_numbers(variables: Iterable[SharedVariable]) -> dict[SharedVariable, int]:
    """For each variable, the number of the oldest one that shares its values.

    Lasagne's batch normalisation updates its averages through clones, which it makes in another order than the layers.
    The originals are in no graph, and only the container leads to them.
    """
    variables = list(variables)
    oldest = {id(each.container): number_of(each) for each in variables}
    cloned = [each.container for each in variables if each.name and getattr(each, "default_update", None) is not None]
    for holder in gc.get_referrers(*cloned) if cloned else ():
        fields = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        if (key := id(fields.get("container"))) in oldest and "auto_name" in fields:
            oldest[key] = min(oldest[key], int(fields["auto_name"].rpartition("_")[2]))
    return {each: oldest[id(each.container)] for each in variables}


def optimizer_variables(updates: Sequence[tuple[Variable, Variable]], outputs: Sequence[Variable]) -> set[Variable]:
    """The updated variables that go into an older variable's update, and nowhere but element by element into updates.

    A weight isn't one, since a cost sums over it. Nor is an average of weights or of batches, which nothing else reads.
    """
    mixed = [
        each
        for array in _inputs_of([new for _, new in updates], lambda array: True)
        if array.owner and not _keeps_elements_apart(array)
        for each in array.owner.inputs
    ]
    found: set[Variable] = set()
    for variable, new in updates:
        sources = _inputs_of([new], _keeps_elements_apart)
        found.update(each for each in sources if hasattr(each, "container") and number_of(each) > number_of(variable))
    return (found & {variable for variable, _ in updates}) - _inputs_of([*outputs, *mixed], lambda array: True)


def _keeps_elements_apart(array: Variable) -> bool:
    fw, op = framework.fw, array.owner.op
    by_name = ("DimShuffle", "Subtensor", "HostFromGpu", "GpuFromHost")  # each has many classes
    return isinstance(op, (fw.Elemwise, fw.Shape, *fw.PASSING_ON)) or any(each in type(op).__name__ for each in by_name)


def _inputs_of(arrays: Iterable[Variable], goes_through: Callable[[Variable], bool]) -> set[Variable]:
    """The arrays, and all that they are made of by the Ops that `goes_through` allows."""
    found = set(arrays)
    waiting = list(found)
    while waiting:
        if (array := waiting.pop()).owner and goes_through(array):
            waiting += set(array.owner.inputs) - found
            found.update(array.owner.inputs)
    return found
