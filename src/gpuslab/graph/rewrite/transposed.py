"""The datasets whose rows are another axis of their parent, perhaps after a reshape, or its points."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple, cast

import numpy as np

from gpuslab.array.snapshot import viewing
from gpuslab.common.rows import as_slice
from gpuslab.errors import RowIndexError
from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.ops.reshapes import resolved
from gpuslab.graph.row_steps import SliceMask, chosen_rows
from gpuslab.graph.traversal import Cell
from gpuslab.pickles import stable_name
from gpuslab.sources.derived.folded import Folded, merged
from gpuslab.sources.view import Derived, View
from gpuslab.sources.wrappers.axes import permuted
from gpuslab.sources.wrappers.composite import Composite


@stable_name
class BatchAxis(NamedTuple):
    axis: int
    is_folded: bool = False  # then `SetReshape` gives the other two, in each call
    rows: range = range(0)
    shape: tuple[int, ...] = ()


@stable_name
class TransposedDataset(Dataset):
    """A dataset whose rows are another axis of its parent.

    Its `index` is a `BatchAxis`. It has a slab of its own, and so resident rows and read-ahead like any dataset.
    """

    @classmethod
    def of(cls, parent: Dataset, batch_axis: BatchAxis) -> TransposedDataset:
        """The parent's dataset along this axis. All functions share one, unless its shape follows their inputs."""
        same = [
            each
            for each in parent._slices
            if isinstance(each, cls) and each.index == batch_axis and not batch_axis.is_folded
        ]
        return same[0] if same else cls(None, parent.memory_limit, parent.shared_options, parent, batch_axis)  # type: ignore[arg-type]

    @property
    def view(self) -> View:
        if self._view is None:
            batch_axis, whole = self.index, self.parent.view
            part = whole.sliced([as_slice(batch_axis.rows)]) if batch_axis.is_folded else whole
            shape = batch_axis.shape if batch_axis.is_folded else whole.shape
            if not shape or np.prod(shape, dtype=object) != np.prod(part.shape, dtype=object):
                raise RowIndexError(f"{whole} hasn't been reshaped yet")
            self._view = _along(part, shape, batch_axis.axis)
        return self._view

    def fold(self, rows: range, shape: list[int]) -> None:
        old_shape = [len(rows), *self.parent.view.shape[1:]]
        batch_axis = self.index._replace(rows=rows, shape=tuple(resolved(old_shape, shape)))
        if batch_axis != self.index:
            self.index = batch_axis
            self._refresh()


@stable_name
class MergedDataset(Dataset):
    """A dataset whose rows are its parent's points. Its `index` is the number of first axes that are merged."""

    @classmethod
    def of(cls, parent: Dataset, n_axes: int) -> MergedDataset:
        """The parent's dataset of points. All functions share one, and so its slab."""
        same = [each for each in parent._slices if isinstance(each, cls) and each.index == n_axes]
        return same[0] if same else cls(None, parent.memory_limit, parent.shared_options, parent, n_axes)  # type: ignore[arg-type]

    @property
    def view(self) -> View:
        if self._view is None:
            self._view = merged(self.parent.view, self.index)
        return self._view


def _along(view: View, shape: tuple[int, ...], axis: int) -> View:
    source, array = view.source, view.in_memory
    if array is not None and (shape == view.shape or array.flags.c_contiguous):
        transposed = viewing(np.moveaxis(array.reshape(shape), axis, 0), source.borrowed, view.casts)
        return dataclasses.replace(transposed, hold=view.hold)
    if (
        shape == view.shape
        and (hasattr(source, "permuted") or source.chunks)
        and not isinstance(source, (Composite, Derived))
    ):
        first = view.kept_axes[axis]
        order = [first, *(stored for stored in range(len(view.axes)) if stored != first)]
        axes, dropped = tuple(view.axes[stored] for stored in order), frozenset(map(order.index, view.dropped))
        return dataclasses.replace(view, source=permuted(source, order), axes=axes, dropped=dropped)
    return View.whole(Folded(view.narrowest(), shape, axis), view.location).astype(view.dtype)


@stable_name
@fw.runs_in_python
class SetReshape(fw.Op):
    """Gives a `TransposedDataset` its shape, and then its token. Inputs: the token, the shape, and the slices'."""

    __props__ = ("handle", "forms")

    def __init__(self, dataset: TransposedDataset, forms: tuple[SliceMask, ...]) -> None:
        self.handle, self.forms = dataset.handle, forms

    def make_node(self, *inputs: fw.Variable) -> fw.Apply:
        return fw.Apply(self, list(map(fw.T.as_tensor_variable, inputs)), [fw.T.lscalar()])

    def perform(self, node: fw.Apply, inputs: list[np.ndarray], outputs: list[Cell]) -> None:
        dataset = cast(TransposedDataset, self.handle.dataset)
        rows = chosen_rows(dataset.parent.view.shape[0], self.forms, inputs[2:])
        dataset.fold(cast(range, rows), inputs[1].tolist())
        outputs[0][0] = np.zeros((), np.int64)

    def do_constant_folding(self, *place: object) -> bool:
        return False
