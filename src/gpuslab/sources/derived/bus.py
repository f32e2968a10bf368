"""What of a view crosses the bus, and what the device then does with it."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from gpuslab.common.rows import as_slice
from gpuslab.pickles import stable_name
from gpuslab.sources.derived import prepared
from gpuslab.sources.derived.prepared import Computed, Concatenated, OfOneView, Rearranged, Subset, split
from gpuslab.sources.derived.steps import CAST, Step, Steps
from gpuslab.sources.view import View, is_exact

_TAG_VALUES = 8  # so that rows stay aligned
_MOST_BRANCHES = 8  # the device works each out for all rows of a batch
_MOST_TAGGED_ROWS = 2**28


@stable_name
class Widening(NamedTuple):
    """The device's work on a batch. With several branches, its rows are `Tagged` with the number of their own."""

    branches: tuple[Steps, ...]  # each begins with a cast, and so with a copy
    row_shape: tuple[int, ...]  # of the result

    @property
    def dtype(self) -> np.dtype:
        return self.branches[0][-1].dtype

    @property
    def is_cast(self) -> bool:
        return sum(map(len, self.branches)) == 1


@stable_name
class Tagged(OfOneView):
    """A view's rows, each flat and followed by its tag. The rank stays."""

    def __init__(self, view: View, tags: np.ndarray) -> None:
        row_shape = (*[1] * (len(view.shape) - 2), math.prod(view.shape[1:]) + _TAG_VALUES)
        super().__init__(view, (view.shape[0], *row_shape), view.dtype, tags)
        self.tags = tags

    def apply(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        tagged = np.empty((len(values), self.shape[-1]), self.dtype)
        tagged[:, :-_TAG_VALUES], tagged[:, -_TAG_VALUES:] = values.reshape(len(values), -1), self.tags[rows, None]
        return tagged.reshape(len(values), *self.shape[1:])


def for_the_bus(view: View) -> tuple[View, Widening | None]:
    """The narrowest values from which a device can work this view's out, and how. None where they are its own."""
    if tagged := _with_branches(view):
        return tagged
    base, steps = split(view)
    dtypes = [base.dtype, *(step.dtype for step in steps)]
    is_exact_cast = len(steps) == 1 and steps[0].name == CAST and is_exact(*dtypes)
    first = 0 if is_exact_cast else _host_steps(base, steps)
    cut = min(range(len(steps), first - 1, -1), key=lambda k: dtypes[k].itemsize)
    if cut == len(steps):
        return view, None
    return prepared.after(base, steps[:cut]), Widening((steps[cut:],), view.shape[1:])


def _host_steps(base: View, steps: Steps) -> int:
    """The number of steps up to the last that a card can't do."""
    dtypes = [base.dtype, *(step.dtype for step in steps)]
    return max((k + 1 for k, step in enumerate(steps) if not step.suits_a_card(dtypes[k])), default=0)


def _with_branches(view: View) -> tuple[View, Widening] | None:
    """The tagged rows and the widening of a join whose parts have different steps. None for any other view.

    A mirrored copy after a mean for each pixel is such a part.
    """
    if len(view.shape) < 2 or (found := _variants(view)) is None:
        return None
    splits = list(map(split, found[0]))
    base = splits[0][0]
    tagged = dataclasses.replace(View.whole(Tagged(base, found[1])), hold=view.hold)
    if base.dtype == bool or tagged.row_bytes >= view.row_bytes or any(_host_steps(*each) for each in splits):
        return None
    branches = (steps if steps[0].name == CAST else (Step(CAST, base.dtype), *steps) for _, steps in splits)
    return tagged, Widening(tuple(branches), view.shape[1:])


def _variants(view: View) -> tuple[list[View], np.ndarray] | None:
    """Views that differ only in their steps, and for each row the number of the one that has this view's values."""
    source = view.source
    if isinstance(source, Concatenated) and source.shape[0] <= _MOST_TAGGED_ROWS:
        splits = list(map(split, source.views))
        keys = [tuple(step.key for step in steps) for _, steps in splits]
        branches = dict(zip(keys, (steps for _, steps in splits)))
        if not 1 < len(branches) <= _MOST_BRANCHES or len({base.dtype for base, _ in splits}) > 1:
            return None
        join = View.whole(Concatenated([base for base, _ in splits]))
        wholes = [prepared.after(join, steps) for steps in branches.values()]
        tags = np.array(list(map(list(branches).index, keys)), np.int8).repeat(np.diff(source.edges))
    elif isinstance(source, (Computed, Rearranged, Subset)) and (inner := _variants(source.views[0])):
        wholes = [_over(each, source) for each in inner[0]]
        tags = inner[1][source.rows] if isinstance(source, Subset) else inner[1]
    else:
        return None
    index = [taken[0] if axis in view.dropped else as_slice(taken) for axis, taken in enumerate(view.axes)]
    views = [functools.reduce(View.astype, view.casts, whole.sliced(index)) for whole in wholes]
    is_checked = any(isinstance(split(each)[0].source, Computed) for each in views)  # a cast, which the host must do
    return None if is_checked else (views, tags[as_slice(view.axes[0])])


def _over(view: View, source: Computed | Rearranged | Subset) -> View:
    """This view after the operation that the source stands for."""
    if isinstance(source, Rearranged):
        return prepared.reshaped(prepared.transposed(view, source.order), source.shape[1:])
    return prepared.subset(view, source.rows) if isinstance(source, Subset) else prepared.computed(view, source.steps)
