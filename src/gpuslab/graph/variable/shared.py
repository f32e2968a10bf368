"""The shared variable that `gpuslab.load` gives, and its constant slices."""

from __future__ import annotations

import copy
import functools
import sys
from typing import Any, Iterator, Sequence

import numpy as np

import gpuslab.graph.stages  # noqa: F401 (registers the rewrite, also when a variable is unpickled)
from gpuslab.array.indexing import is_integer
from gpuslab.array.lazy import LazyArray
from gpuslab.array.preview import PreviewMixin
from gpuslab.common.arguments import unnamed_in_errors
from gpuslab.device.backends.choice import backend_for
from gpuslab.device.ledger import MemoryLimit
from gpuslab.errors import WrongTypeError
from gpuslab.framework import fw, share_as_ndarray
from gpuslab.graph.datasets.containers import (
    as_data,
    assign,
    dataset_of,
    empty_array,
    hold_dataset,
    require_shape,
    value_of,
)
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.datasets.options import SharedOptions
from gpuslab.graph.ops.lazy_ops import ConstantSlice
from gpuslab.graph.rewrite.residence import may_become_resident
from gpuslab.graph.variable.debug_values import DatasetTag, first_rows, with_true_test_values
from gpuslab.pickles import stable_name
from gpuslab.sources.view import View


def dataset_variable(
    view: View, name: str | None, broadcastable: Sequence[bool] | None, limit: int | None, shared_options: SharedOptions
) -> SharedDataset:
    """A new shared variable for a view, which may hold `limit` bytes of the device."""
    pattern = (False,) * len(view.shape) if broadcastable is None else tuple(broadcastable)
    try:
        tensor_type = fw.TensorType(view.dtype.name, pattern)
    except TypeError as error:
        raise WrongTypeError(f"Theano has no dtype {view.dtype}. Convert with dtype='float32', for example.") from error
    require_shape(view, tensor_type)
    backend_for(view.dtype)  # warns now if the GPU didn't start
    variable = fw.TensorSharedVariable(name=name, type=tensor_type, value=empty_array(tensor_type), strict=False)
    fw.add_tag_trace(variable)
    return page(variable, Dataset(view, MemoryLimit(limit), shared_options))


def page(variable: fw.Variable, dataset: Dataset) -> SharedDataset:
    """Makes an ordinary shared variable this dataset's, in place."""
    hold_dataset(variable.container, dataset)
    if not isinstance(variable, SharedDataset):
        variable.__class__ = _paged_class(variable.__class__)
    return variable


@unnamed_in_errors
class DatasetMethods(PreviewMixin):
    """The methods that a paged variable and its slices have. Once it is resident, they are the framework's own."""

    __slots__ = ()
    name: str | None
    type: Any
    ndim: int
    container: Any

    @property
    def _dataset(self) -> Dataset | None:
        raise NotImplementedError

    @property
    def _view(self) -> View:  # type: ignore[override]
        if self._dataset is None:
            raise AttributeError(f"{self} is an ordinary variable now, since a function needs it whole.")
        return self._dataset.view

    @property
    def _ordinary(self) -> Any:
        return super()

    def __repr__(self, *options: Any, **more: Any) -> str:
        return f"<gpuslab dataset: {self._view}>" if self._dataset else self._ordinary.__repr__(*options, **more)

    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> Any:
        """The data as a lazy array: a private copy that can be changed, or with `borrow` a read-only view."""
        if self._dataset is None:
            return self._ordinary.get_value(borrow, return_internal_type)
        if fw.asks_for_a_test_value(sys._getframe(1)):
            is_whole = isinstance(self, SharedDataset) and may_become_resident(self.container)
            return self.type.filter(LazyArray(self._view).copy() if is_whole else first_rows(self._dataset))
        return value_of(self._dataset, borrow)

    def set_value(self, new_value: object = None, borrow: bool = False, *, value: object = None) -> None:
        """Swap the data, also under compiled functions, for anything that `load` takes.

        As in Theano, an ndarray in RAM is copied unless `borrow` is true. The rank and dtype stay: data that would
        lose precision is refused, unless `load` was given `allow_downcast=True` or a `dtype`. `value` is the name
        that `new_value` has on Theano's GPU.
        """
        given = value if new_value is None else new_value
        if self._dataset is None:
            self._ordinary.set_value(given, borrow)
        else:
            assign(self._dataset, self.type, as_data(given), borrow)

    def eval(self, inputs_to_values: object = None, **options: Any) -> Any:
        if inputs_to_values or self._dataset is None:
            return self._ordinary.eval(inputs_to_values, **options)
        return self.get_value()

    def __getitem__(self, index: object) -> fw.TensorVariable:
        if self._dataset is None:
            return self._ordinary.__getitem__(index)
        entries = index if isinstance(index, tuple) else (index,)
        if (constant := _constant_slice(entries, self.ndim)) is not None:
            with fw.without_test_values():
                node = self._ordinary.__getitem__(constant).owner
            return DatasetVariable.in_place_of(node, self._dataset.sliced(constant))
        first, rest = (entries or (None,))[0], entries[1:]
        if isinstance(first, slice) and any(bound is not None for bound in _leaves(first)) and _has_new_axis(rest):
            within_batch = (slice(None), *rest)
            return self[first][within_batch]  # Theano would add the axis first, to the whole array
        return with_true_test_values(lambda: self._ordinary.__getitem__(index), self, list(_leaves(index)))

    def take(self, indices: object, axis: int | None = None, mode: str = "raise") -> fw.TensorVariable:
        take = functools.partial(self._ordinary.take, indices, axis, mode)
        return with_true_test_values(take, self, list(_leaves(indices))) if self._dataset else take()


@unnamed_in_errors
class SharedDataset(DatasetMethods):
    """A shared variable of which a function reads only the rows that it uses."""

    __slots__ = ()

    @property
    def _dataset(self) -> Dataset | None:
        return dataset_of(self)

    def zero(self, borrow: bool = False) -> None:
        if self._dataset is None:
            self._ordinary.zero(borrow)
        elif borrow and isinstance(own := self.get_value(borrow=True), np.ndarray):
            own[...] = 0
        else:
            self.set_value(np.zeros(self._view.shape, self._view.dtype), borrow=True)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Its pickle, which is of the framework's own class if the variable has become resident."""
        ordinary_class, state = type(self).__bases__[-1], self._ordinary.__reduce_ex__(2)[2]
        return new_shared_dataset if self._dataset else object.__new__, (ordinary_class,), state


def _mixed(methods: Any, ordinary_class: Any) -> Any:
    """A subclass in which `methods` come first. Its layout stays the same, so that a variable can take it on."""
    same_layout = type(ordinary_class.__name__, (ordinary_class,), {"__slots__": ()})
    return type(methods.__name__, (same_layout, *methods.__mro__[:-1], ordinary_class), {"__slots__": ()})


@functools.lru_cache(maxsize=None)
def _paged_class(ordinary_class: object) -> Any:
    return _mixed(SharedDataset, ordinary_class)


@stable_name
def new_shared_dataset(ordinary_class: type) -> SharedDataset:
    return object.__new__(_paged_class(ordinary_class))


@stable_name
@unnamed_in_errors
class DatasetVariable(_mixed(DatasetMethods, fw.TensorVariable)):  # type: ignore[misc]
    """A constant slice of a dataset. It is an expression of its parent, with a shared variable's methods."""

    __slots__ = ()
    owner: Any
    tag: Any

    @classmethod
    def in_place_of(cls, subtensor: fw.Apply, dataset: Dataset) -> DatasetVariable:
        variable = cls(subtensor.outputs[0].type, None)
        variable.tag = DatasetTag(dataset)
        fw.add_tag_trace(variable)
        fw.Apply(ConstantSlice(subtensor.op.idx_list, dataset), subtensor.inputs, [variable])
        return variable

    @property
    def _dataset(self) -> Dataset | None:
        dataset, parent = self.owner.op.dataset, self.owner.inputs[0]
        if not isinstance(parent, DatasetMethods):  # the transfer from a variable of the GPU's type
            parent = parent.owner.inputs[0]
        return dataset if dataset.own_view or parent._dataset else None

    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> Any:
        return super().get_value(borrow) if self._dataset else self.eval()

    def clone(self, **options: Any) -> fw.TensorVariable:
        """A plain variable, since a clone may end up without this one's owner."""
        clone = fw.TensorVariable(self.type, None, name=options.get("name", self.name))
        clone.tag = copy.copy(self.tag)
        return clone

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases pickled a whole dataset as one of these too, and it becomes a shared variable."""
        for name, value in state.items():
            setattr(self, name, value)
        if (dataset := self.tag._dataset).parent is None:
            shared = fw.TensorSharedVariable(name=self.name, type=self.type, value=empty_array(self.type), strict=False)
            self.__class__ = fw.TensorSharedVariable
            for name, value in {"owner": None, "index": None, "tag": shared.tag, **vars(shared)}.items():
                setattr(self, name, value)
            page(self, dataset)


def _leaves(index: object) -> Iterator[object]:
    """The entries of an index, with its slices and lists taken apart."""
    if isinstance(index, (tuple, list, slice)):
        for part in (index.start, index.stop, index.step) if isinstance(index, slice) else index:
            yield from _leaves(part)
    else:
        yield index


def _has_new_axis(entries: Sequence[object]) -> bool:
    return any(entry is None for entry in entries)


def _constant_slice(entries: tuple[Any, ...], ndim: int) -> tuple[slice | int, ...] | None:
    """The index without its ellipsis, if it is made of plain numbers and keeps the axis of rows."""
    ellipses = [at for at, entry in enumerate(entries) if entry is Ellipsis]
    if len(ellipses) == 1:
        entries = (*entries[: ellipses[0]], *[slice(None)] * (ndim + 1 - len(entries)), *entries[ellipses[0] + 1 :])
    is_constant = all(
        all(bound is None or is_integer(bound) for bound in _leaves(entry))
        if isinstance(entry, slice)
        else is_integer(entry)
        for entry in entries
    )
    return entries if entries and is_constant and isinstance(entries[0], slice) else None


share_as_ndarray(LazyArray)  # or `theano.shared(x.get_value()[:10])` would give a variable that is no tensor
