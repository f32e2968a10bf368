"""Which axes of a shared variable its updates can change: those that follow the batch, and those that grow."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from gpuslab import framework

if TYPE_CHECKING:
    from gpuslab.framework.for_theano import Variable


def changing_axes(variable: Variable, updates: Sequence[tuple[Variable, Variable]]) -> set[int]:
    """The axes whose length can change. `updates` are all the model's pairs of a variable and its new value."""
    fw = framework.fw
    tensors = [(each, new) for each, new in updates if hasattr(each.type, "broadcastable")]
    shape_of = fw.symbolic_shapes([new for _, new in tensors])
    seen: set[object] = set()

    def axis_changes(array: Variable, axis: int) -> bool:
        if (array, axis) in seen or isinstance(array, fw.Constant):
            return False
        seen.add((array, axis))
        if array.owner:
            return is_joined(array, axis) or length_changes(shape_of(array)[axis])
        if not hasattr(array, "container") or hasattr(array.tag, "gpuslab_stand_in"):  # an argument, or a feed's
            return True
        # A gradient's shape may be written in terms of the batch, but what is added to a weight has the weight's.
        return any(axis_changes(new, axis) for each, new in tensors if each is array and array not in _alike(new))

    def length_changes(length: Variable) -> bool:
        if length.owner is None or length in seen:
            return length.owner is None and not isinstance(length, fw.Constant)
        seen.add(length)
        op, inputs = length.owner.op, length.owner.inputs
        if isinstance(op, fw.Shape_i):
            return axis_changes(inputs[0], op.i)
        if isinstance(op, fw.Subtensor) and length.ndim == 0 and isinstance(inputs[-1], fw.Constant):
            whole = inputs[0].owner
            if whole and isinstance(whole.op, fw.Shape):
                return axis_changes(whole.inputs[0], int(inputs[-1].data) % whole.inputs[0].ndim)
        return not isinstance(op, fw.Shape) and any(map(length_changes, inputs))

    def is_joined(array: Variable, axis: int) -> bool:
        joins = (each.owner for each in _alike(array) if each.owner and isinstance(each.owner.op, fw.Join))
        return any(
            (fw.join_axis(node) or 0) % array.ndim == axis and any(variable in _alike(part) for part in node.inputs)
            for node in joins
        )

    def changes(axis: int) -> bool:
        seen.clear()
        return axis_changes(variable, axis)

    return set(filter(changes, range(getattr(variable, "ndim", 0))))


def _alike(array: Variable) -> set[Variable]:
    """The array, and the arrays that it is made of element by element."""
    fw, found, waiting = framework.fw, set(), [array]
    while waiting:
        found.add(array := waiting.pop())
        if array.owner and (
            isinstance(array.owner.op, (fw.Elemwise, *fw.PASSING_ON))
            or type(array.owner.op).__name__ in ("HostFromGpu", "GpuFromHost")
        ):
            waiting += [each for each in array.owner.inputs if each not in found]
    return found
