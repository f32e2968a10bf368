"""The container of a shared variable that is paged, and the `get_value` and `set_value` of its dataset."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from typing import Any

import numpy as np

from gpuslab.array.lazy import BorrowedValue, LazyArray
from gpuslab.array.opening import open_view
from gpuslab.array.private_copy import PrivateCopy
from gpuslab.array.snapshot import can_be_held, can_change, copied, held, is_affordable, is_small
from gpuslab.device.backends.choice import backend_for
from gpuslab.errors import ReadOnlyError, TooLargeError, WrongTypeError
from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.datasets.options import SharedOptions
from gpuslab.graph.datasets.writing import make_table, ready_table, write_whole
from gpuslab.graph.traversal import scalar_op_of
from gpuslab.pickles import stable_name
from gpuslab.sources.formats.ndarray import aliases_under
from gpuslab.sources.holds import ask_holders_to_copy
from gpuslab.sources.view import View


@stable_name
class DatasetContainer(fw.Container):
    """The container of a paged variable. It has a dataset, and in its storage an empty stand-in.

    Compiled functions share its `storage`, and never read it. Its `value` is the dataset's.
    """

    dataset: Dataset

    @property
    def value(self) -> Any:
        return value_of(self.dataset, borrow=True)

    @value.setter
    def value(self, new_value: object) -> None:
        assign(self.dataset, self.type, new_value, borrow=True)

    data = value

    def __deepcopy__(self, memo: dict[int, Any]) -> DatasetContainer:
        copied = super().__deepcopy__(memo)
        copied.dataset = copy.deepcopy(self.dataset, memo)
        return copied


def dataset_of(variable: object) -> Dataset | None:
    """The dataset of a shared variable that is paged. None for anything else."""
    return getattr(getattr(variable, "container", None), "dataset", None)


def dataset_behind(value: object) -> Dataset | None:
    """The dataset of a paged variable or of its constant slice, also behind the cast that PyMC puts on its data."""
    node = getattr(value, "owner", None) if isinstance(value, fw.Variable) else None
    variable = node.inputs[0] if node and scalar_op_of(node) == "Cast" else value
    return getattr(variable, "_dataset", None) if isinstance(variable, fw.Variable) else None


def as_data(value: Any) -> Any:
    """The lazy values of a variable that has a dataset behind it. Anything else stays as it is."""
    if (dataset := dataset_behind(value)) is None:
        return value
    return value.get_value(borrow=True) if hasattr(value, "get_value") else LazyArray(dataset.view.astype(value.dtype))


def hold_dataset(container: fw.Container, dataset: Dataset) -> None:
    """Make an ordinary container this dataset's. It changes in place, since a variable's clones share it."""
    container.storage[0] = container.type.filter(empty_array(container.type))
    container.__class__, container.dataset = DatasetContainer, dataset


def hold_array(container: fw.Container, array: object) -> None:
    """Make a dataset's container an ordinary one again, with an array of its type."""
    container.storage[0] = array
    container.__class__ = fw.Container
    del container.dataset


def value_of(dataset: Dataset, borrow: bool) -> np.ndarray | LazyArray | PrivateCopy:
    """The result of `get_value`: a private copy, or with `borrow` a read-only view."""
    view, shared_options = dataset.view, dataset.shared_options
    if not shared_options.is_automatic:
        return BorrowedValue(view) if borrow else PrivateCopy(view)
    # A program written for Theano expects an ndarray, and may write to it: a download, or the variable's own array.
    if borrow and is_on_host(view, shared_options):
        if view.plain_array is None or not view.is_borrowed:
            return BorrowedValue(view)
        with contextlib.suppress(TooLargeError, ReadOnlyError):
            ask_holders_to_copy(aliases_under(view.source))
        return view.plain_array
    if is_small(view):
        return LazyArray(view).copy()
    if borrow and can_change(view) and not can_be_held(view):
        return BorrowedValue(view)
    return PrivateCopy(view)


def assign(dataset: Dataset, kind: fw.TensorType, value: object, borrow: bool) -> None:
    """Gives the dataset of a variable of the type `kind` other data."""
    was_table = dataset.table is not None
    if dataset.table and dataset.table.is_in_file:
        ready_table(dataset)  # first, since `value` may be a private copy of it
        write_whole(dataset, _assigned_view(dataset.shared_options, kind, value, borrow=True))
        return
    dataset.swap(_assigned_view(dataset.shared_options, kind, value, borrow))
    if was_table:
        make_table(dataset)


def _assigned_view(shared_options: SharedOptions, kind: fw.TensorType, value: object, borrow: bool) -> View:
    view = open_view(value, borrow=borrow or shared_options.is_automatic)
    shared_options.require_castable(value, view, kind.dtype)
    if view.nbytes == 0 and len(view.shape) != kind.ndim:  # [] or [[]], to free the memory
        view = open_view(empty_array(kind))
    require_shape(view, kind)
    if shared_options.is_automatic and not borrow:
        view = as_theano_keeps(view, shared_options)
    return view.astype(kind.dtype)


def empty_array(kind: fw.TensorType) -> np.ndarray:
    """The smallest array of a tensor type."""
    return np.zeros([int(flag) for flag in kind.broadcastable], kind.dtype)


def require_shape(view: View, kind: fw.TensorType) -> None:
    pattern = kind.broadcastable
    if len(pattern) != len(view.shape) or any(flag and length != 1 for flag, length in zip(pattern, view.shape)):
        raise WrongTypeError(
            f"{view} doesn't suit a variable of {len(pattern)} dimensions with broadcastable={pattern}. "
            "The rank must match, and a broadcastable axis must have length 1."
        )


def is_on_host(view: View, shared_options: SharedOptions) -> bool:
    return shared_options.on_host or not backend_for(view.dtype).is_gpu


def as_theano_keeps(view: View, shared_options: SharedOptions) -> View:
    """A copy of all that the program could change, or else a hold on it: `borrow=False` under gpuslab.auto."""
    view = dataclasses.replace(view, borrower=None)
    if not (can_change(view) or (view.source.borrowed and view.in_memory is not None)):
        return view
    if is_affordable(view):
        return copied(view, borrowed=is_on_host(view, shared_options))  # there, get_value(borrow=True) lends it
    if can_change(view) and not can_be_held(view):
        raise TooLargeError(f"{view} is writable, and too large to be copied. Open it read-only, or pass borrow=True.")
    return held(view) if can_change(view) else view
