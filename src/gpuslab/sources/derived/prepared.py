"""The sources behind NumPy's operations on a lazy array.

The functions here keep `Computed` outermost: rows are chosen, joined and rearranged in the stored dtype, and the
operands move with them. So all that widens the values comes last, where the device can do it.
"""

from __future__ import annotations

import dataclasses
from typing import Callable, Sequence

import numpy as np

from gpuslab.common.rows import as_slice
from gpuslab.pickles import stable_name
from gpuslab.sources.derived.joined import Joined
from gpuslab.sources.derived.steps import CAST, Step, Steps, with_operands
from gpuslab.sources.protocol import Details, details_of
from gpuslab.sources.view import Derived, View, is_exact


def _bands_as_chunks(views: Sequence[View], shape: tuple[int, ...]) -> tuple[int, ...] | None:
    bands = [view.band_rows for view in views if view.source.chunks]
    return (max(bands), *(max(1, length) for length in shape[1:])) if bands else None


def _classes_of(view: View) -> dict[str, Sequence[str]]:
    attributes = details_of(view.source).attributes
    return {"classes": attributes["classes"]} if "classes" in attributes else {}


class OfOneView(Derived):
    """A source each of whose rows is made of one row of a view. `arguments` are its constructor's, after the view."""

    def __init__(self, view: View, shape: tuple[int, ...], dtype: np.dtype, *arguments: object) -> None:
        super().__init__(view.source.name, shape, dtype, [view])
        self.arguments, self.chunks = arguments, _bands_as_chunks([view], shape)

    def __reduce__(self) -> tuple[Callable[..., OfOneView], tuple[object, ...]]:
        return type(self), (self.views[0], *self.arguments)

    def over(self, view: View) -> OfOneView:
        """The same source, made of another view of that shape."""
        kind, (_, *arguments) = self.__reduce__()
        return kind(view, *arguments)

    def details(self) -> Details:
        return Details(attributes=details_of(self.views[0].source).attributes)


@stable_name
class Subset(OfOneView):
    """Stands for `view[rows]`."""

    def __init__(self, view: View, rows: np.ndarray) -> None:
        super().__init__(view, (len(rows), *view.shape[1:]), view.dtype, rows)
        self.rows = rows


@stable_name
class Rearranged(OfOneView):
    """Stands for `view.transpose(order).reshape(shape)`, where each row stays a row."""

    def __init__(self, view: View, order: tuple[int, ...], row_shape: tuple[int, ...]) -> None:
        super().__init__(view, (view.shape[0], *row_shape), view.dtype, order, row_shape)
        self.order = order

    def apply(self, values: np.ndarray) -> np.ndarray:
        return values.transpose(self.order).reshape(len(values), *self.shape[1:])


@stable_name
class Computed(OfOneView):
    """Stands for a view's values after some steps."""

    def __init__(self, view: View, steps: Steps) -> None:
        super().__init__(view, view.shape, steps[-1].dtype, steps)
        self.steps = steps

    def details(self) -> Details:
        is_cast = all(step.name == CAST for step in self.steps)
        return Details(attributes=_classes_of(self.views[0]) if is_cast else {})


@stable_name
class Concatenated(Joined):
    """The join of `numpy.concatenate`.

    Unlike `Joined` it has its parts' bands as chunks. Giving those to `Joined` would change its order for a seed.
    """

    def __init__(self, views: Sequence[View]) -> None:
        super().__init__(views)
        self.chunks = _bands_as_chunks(views, self.shape)

    def details(self) -> Details:
        first, *others = (_classes_of(view).get("classes", ()) for view in self.views)
        return super().details() if all(np.array_equal(first, other) for other in others) else Details()


def split(view: View) -> tuple[View, Steps]:
    """A view of the same shape, and the steps that make this one's values of it."""
    source = view.source
    if not isinstance(source, Computed):
        narrow = view.narrowest()
        return narrow, () if narrow is view else (Step(CAST, view.dtype),)
    base, steps = sliced_steps(view)
    base = base.sliced([slice(None), *(0 if k in view.dropped else slice(None) for k in range(1, len(view.axes)))])
    steps = with_operands(steps, lambda operand: operand.squeeze(tuple(view.dropped)))
    is_of_small_integers = base.dtype.kind in "biu" and base.dtype.itemsize <= 2  # no usual sum overflows float32
    for dtype in view.casts:
        before = steps[-1].dtype
        if not (is_exact(before, dtype) or (is_of_small_integers and (before, dtype) == (np.float64, np.float32))):
            return view, ()  # the cast is checked, on the host
        steps += () if dtype == before else (Step(CAST, dtype),)
    return dataclasses.replace(base, hold=view.hold, borrower=view.borrower), steps


def sliced_steps(view: View) -> tuple[View, Steps]:
    """The view and the steps of a `Computed` source, for this slice of it. Axes that it has dropped are still there."""
    source = view.source
    assert isinstance(source, Computed)
    index = list(map(as_slice, view.axes))

    def sliced(operand: np.ndarray) -> np.ndarray:
        return operand[tuple(slice(None) if n == 1 else entry for n, entry in zip(operand.shape, index))]

    return source.views[0].sliced(index), with_operands(source.steps, sliced)


def computed(view: View, steps: Steps) -> View:
    """Any view's values after these steps, which join those that it has."""
    base, earlier = split(view)
    return after(base, earlier + steps)


def cast(view: View, dtype: np.dtype) -> View:
    """As `ndarray.astype`, which unlike `View.astype` lets a value change."""
    return view if dtype == view.dtype else computed(view, (Step(CAST, dtype),))


def transposed(view: View, order: tuple[int, ...]) -> View:
    base, steps = split(view)
    moved = _row_by_row(base, Rearranged, order, tuple(view.shape[axis] for axis in order[1:]))
    return after(moved, with_operands(steps, lambda operand: operand.transpose(order)))


def reshaped(view: View, row_shape: tuple[int, ...]) -> View:
    def reshape(operand: np.ndarray) -> np.ndarray:
        if operand.size == 1:
            return operand.reshape(1, *[1] * len(row_shape))
        return np.broadcast_to(operand, (1, *view.shape[1:])).reshape(1, *row_shape)

    base, steps = split(view)
    moved = _row_by_row(base, Rearranged, tuple(range(len(view.shape))), row_shape)
    return after(moved, with_operands(steps, reshape))


def subset(view: View, rows: np.ndarray) -> View:
    base, steps = split(view)
    return after(View.whole(Subset(base, rows)), steps)


def concatenated(views: Sequence[View]) -> View:
    """Views of one dtype and row shape, end to end."""
    bases, steps = common_steps(views)
    parts = [part for base in bases for part in _parts_of(base)]
    return after(View.whole(Concatenated(parts)), steps)


def common_steps(views: Sequence[View]) -> tuple[Sequence[View], Steps]:
    """The views before the steps that all of them end with, and those steps."""
    splits = list(map(split, views))
    kinds = {(base.dtype, *(step.key for step in steps)) for base, steps in splits}
    return ([base for base, _ in splits], splits[0][1]) if len(kinds) == 1 else (views, ())


def _parts_of(view: View) -> Sequence[View]:
    """The parts of a whole join, so that joining in a loop doesn't nest."""
    source = view.source
    is_whole = view.axes == tuple(map(range, source.shape)) and view.is_verbatim and not view.dropped
    return source.views if isinstance(source, Concatenated) and is_whole else [view]


def after(view: View, steps: Steps) -> View:
    """The values of a view that `split` gave, after these steps."""
    return _row_by_row(view, Computed, steps) if steps else view


def _row_by_row(view: View, kind: Callable[..., OfOneView], *arguments: object) -> View:
    """A source of this kind over all stored rows, of which the view's are taken. So its bands begin where they do."""
    all_rows = dataclasses.replace(view, axes=(range(view.source.shape[0]), *view.axes[1:]))
    whole = View.whole(kind(all_rows, *arguments))
    return dataclasses.replace(whole, axes=(view.axes[0], *whole.axes[1:]), hold=view.hold)
