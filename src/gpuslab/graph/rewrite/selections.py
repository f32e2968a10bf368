"""Taking a stock indexing Op apart: its choice of rows, and what it does with them."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from gpuslab.framework import fw
from gpuslab.graph.rewrite.static_shapes import datasets_under
from gpuslab.graph.row_steps import Step, is_all

_ALL = slice(None)


class Selection(NamedTuple):
    steps: tuple[Step, ...]  # none where all rows are kept
    finish: Callable[[fw.Variable], fw.Variable]  # from the chosen rows to the Op's output
    row_axis: int | None  # where the chosen rows are in the output, if they are still an axis of it

    @property
    def is_batch(self) -> bool:
        """Whether this looks like a training batch, rather than a split or a shuffle of the dataset."""
        for form, inputs in self.steps:
            if form and form[0] and form[1]:
                return varies(inputs)
            if not form:
                return bool(inputs[0].owner) and isinstance(inputs[0].owner.op, fw.Subtensor) and varies(inputs)
        return False

    @property
    def chooses_few(self) -> bool:
        """Whether it is a batch, or rows by numbers that don't follow from datasets."""
        numbers = [inputs[0] for form, inputs in self.steps if not form and not _is_mask(inputs[0])]
        return self.is_batch or (bool(numbers) and (varies(numbers) or not datasets_under(numbers)))

    def then(self, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        """Its steps and these. A slice of a long index is taken first, or each batch would check all of the index."""
        if len(self.steps) == 1 and not self.steps[0].form and steps and steps[0].form:
            (index,) = self.steps[0].inputs
            if index.ndim == 1 and not _is_mask(index):
                return (Step.of(steps[0].applied_to(index, 0)), *steps[1:])
        return self.steps + steps


def varies(variables: Sequence[fw.Variable]) -> bool:
    """Whether they depend on anything but constants and datasets."""
    return not all(isinstance(root, fw.Constant) for root in fw.roots_of(variables))


def selection_of(op: fw.Op, inputs: Sequence[fw.Variable], axis: int) -> Selection | None:
    """How `op` chooses along `axis` of its first input, or None if it is no indexing Op that gpuslab can split."""
    if type(op) is fw.Subtensor:
        return _basic(entries_of(op, inputs), axis)
    if (taken := fw.take_axis(op, inputs)) is not None:
        return Selection((Step.of(inputs[1]),), lambda rows: rows, axis) if taken == axis else None
    entries = fw.advanced_entries(op, inputs)
    return None if entries is None else _advanced(op, entries, axis)


def entries_of(op: fw.Op, inputs: Sequence[fw.Variable]) -> list[Any]:
    """The index of an indexing Op. Empty for any other."""
    if type(op) is fw.Subtensor:
        return list(fw.get_idx_list(inputs, op.idx_list))
    if (taken := fw.take_axis(op, inputs)) is not None:
        return [*[_ALL] * taken, inputs[1]]
    return fw.advanced_entries(op, inputs) or []


def is_numbers(entry: object) -> bool:
    """Whether this entry of an index is an integer, or an array of them."""
    return entry is not None and not isinstance(entry, slice) and not _is_mask(entry)


def _basic(entries: list[Any], axis: int) -> Selection:
    entries += [_ALL] * (axis + 1 - len(entries))
    chosen = entries[axis]
    is_slice = isinstance(chosen, slice)
    entries[axis] = _ALL if is_slice else 0
    row_axis = sum(isinstance(entry, slice) for entry in entries[:axis]) if is_slice else None
    step = Step.of(chosen)
    does_nothing = all(map(is_all, entries))
    return Selection(
        (step,) if step.inputs else (), lambda rows: rows if does_nothing else rows[tuple(entries)], row_axis
    )


def _advanced(op: fw.Op, entries: Sequence[Any], axis: int) -> Selection | None:
    consuming = [at for at, entry in enumerate(entries) if entry is not None]
    if axis >= len(consuming) or any(_is_mask(entries[at]) and entries[at].ndim != 1 for at in consuming[: axis + 1]):
        return None
    at = consuming[axis]
    chosen = entries[at]

    def finish_with(entry: Callable[[fw.Variable], Any]) -> Callable[[fw.Variable], fw.Variable]:
        return lambda rows: fw.indexed(op, rows, [*entries[:at], entry(rows), *entries[at + 1 :]])

    if isinstance(chosen, slice):
        step = Step.of(chosen)
        return Selection((step,) if step.inputs else (), finish_with(lambda rows: _ALL), None)
    if at == 0 and chosen.ndim == 1 and all(map(_is_basic, entries[1:])):
        return _basic([_ALL, *entries[1:]], 0)._replace(steps=(Step.of(chosen),))  # no second gather
    if _is_mask(chosen):
        return Selection((Step.of(chosen),), finish_with(lambda rows: fw.T.ones((rows.shape[axis],), "bool")), None)

    def positions(rows: fw.Variable) -> fw.Variable:
        in_order = fw.T.arange(chosen.size, dtype="int64").reshape(chosen.shape, ndim=chosen.ndim)
        return fw.with_pattern(in_order, chosen.broadcastable)

    return Selection((Step.of(chosen),), finish_with(positions), None)


def _is_basic(entry: object) -> bool:
    return isinstance(entry, slice) or (getattr(entry, "ndim", None) == 0 and not _is_mask(entry))


def _is_mask(entry: fw.Variable) -> bool:
    return getattr(entry, "dtype", None) == "bool"
