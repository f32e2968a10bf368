"""The variable that `gpuslab.load` gives."""

from __future__ import annotations

import copy
import functools
from typing import Any, Callable, Iterator, NoReturn, Sequence

import numpy as np

import gpuslab.graph.rewrite  # noqa: F401 (registers the rewrite, also when a variable is unpickled)
from gpuslab.common.arguments import unnamed_in_errors
from gpuslab.device.backends.choice import backend_for
from gpuslab.device.ledger import Allowance
from gpuslab.errors import WrongTypeError, warn_once
from gpuslab.framework import fw
from gpuslab.graph.analysis import Variables, rebuilt
from gpuslab.graph.dataset import Dataset
from gpuslab.graph.debug_values import DatasetTag, set_test_value
from gpuslab.graph.lazy_ops import ConstantSlice, Data
from gpuslab.graph.manners import Manners
from gpuslab.loader.indexing import is_integer
from gpuslab.loader.lazy import BorrowedValue, LazyArray
from gpuslab.loader.looking import Looks
from gpuslab.loader.opening import open_view
from gpuslab.loader.private_copy import PrivateCopy
from gpuslab.loader.snapshot import can_change, copied, is_affordable
from gpuslab.pickles import stable_name
from gpuslab.sources.view import View

if fw.IS_THEANO:
    from gpuslab.graph.twins import LazyShape, lazy_twin


def dataset_variable(
    view: View, name: str | None, broadcastable: Sequence[bool] | None, limit: int | None, manners: Manners
) -> DatasetVariable:
    pattern = (False,) * len(view.shape) if broadcastable is None else tuple(broadcastable)
    try:
        tensor_type = fw.TensorType(view.dtype.name, pattern)
    except TypeError as error:
        raise WrongTypeError(f"Theano has no dtype {view.dtype}. Convert with dtype='float32', for example.") from error
    _require_shape(view, tensor_type)
    backend_for(view.dtype)  # warns now if the GPU didn't start
    token = fw.core.shared(np.int64(0), name="gpuslab token")
    return _output_of(Data(Dataset(view, Allowance(limit), manners), tensor_type), [token], tensor_type, name)


def _output_of(op: Data | ConstantSlice, inputs: Variables, tensor_type: fw.TensorType, name: str | None) -> Any:
    variable = DatasetVariable(tensor_type, None, name=name)
    variable.tag = DatasetTag(op.dataset)
    fw.add_tag_trace(variable)
    fw.Apply(op, inputs, [variable])
    return variable


def _require_shape(view: View, tensor_type: fw.TensorType) -> None:
    pattern = tensor_type.broadcastable
    if len(pattern) != len(view.shape) or any(flag and length != 1 for flag, length in zip(pattern, view.shape)):
        raise WrongTypeError(
            f"{view} doesn't suit a variable of {len(pattern)} dimensions with broadcastable={pattern}. "
            "The rank must match, and a broadcastable axis must have length 1."
        )


@stable_name
@unnamed_in_errors
class DatasetVariable(fw.TensorVariable, Looks):
    """A read-only tensor with the methods of a shared variable. Only the rows that a function uses are read."""

    @property
    def _dataset(self) -> Dataset:
        return self.owner.op.dataset

    @property
    def _view(self) -> View:  # type: ignore[override]
        return self._dataset.view

    def __repr__(self, *options: Any, **more: Any) -> str:
        return f"<gpuslab dataset: {self._view}>"

    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> Any:
        """The data as a lazy array: a private copy that can be changed, or with `borrow` a read-only view."""
        view, manners = self._dataset.view, self._dataset.manners
        if not borrow:
            return PrivateCopy(view)
        if manners.exemption:  # a program written for Theano may write to it: a download, or the variable's own array
            if not _is_on_host(view, manners):
                return PrivateCopy(view)
            if view.plain_array is not None and view.source.borrowed:
                return view.plain_array
        return BorrowedValue(view)

    def eval(self, inputs_to_values: Any = None, **options: Any) -> Any:
        return super().eval(inputs_to_values, **options) if inputs_to_values else self.get_value()

    def set_value(self, new_value: Any, borrow: bool = False) -> None:
        """Swap the data, also under compiled functions, for anything that `load` takes.

        As in Theano, an ndarray in RAM is copied unless `borrow` is true. The rank and dtype stay: data that would
        lose precision is refused, unless `load` was given `allow_downcast=True` or a `dtype`.
        """
        manners = self._dataset.manners
        view = open_view(new_value, borrow=borrow or bool(manners.exemption))
        manners.require_castable(new_value, view, self.dtype)
        if view.nbytes == 0 and len(view.shape) != self.ndim:  # [] or [[]], to free the memory
            view = open_view(np.empty([int(flag) for flag in self.broadcastable], self.dtype))
        _require_shape(view, self.type)
        if manners.exemption and not borrow:
            view = as_theano_keeps(view, manners)
        self._dataset.swap(view.astype(self.dtype))

    def zero(self, borrow: bool = False) -> NoReturn:
        _refuse_update(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "default_update" and value is not None:  # Theano would ignore it
            _refuse_update(self)
        super().__setattr__(name, value)

    def clone(self, **options: Any) -> fw.TensorVariable:
        """A clone may end up without this one's owner, so it is a plain variable."""
        clone = fw.TensorVariable(self.type, None, name=options.get("name", self.name))
        clone.tag = copy.copy(self.tag)
        return clone

    @property
    def shape(self) -> fw.TensorVariable:
        return LazyShape()(self) if fw.IS_THEANO else super().shape

    def __getitem__(self, index: Any) -> fw.TensorVariable:
        entries = index if isinstance(index, tuple) else (index,)
        if (constant := _constant_slice(entries, self.ndim)) is not None:
            with fw.without_test_values():
                node = super().__getitem__(constant).owner
            op = ConstantSlice(node.op.idx_list, self._dataset.sliced(constant))
            return _output_of(op, node.inputs, node.outputs[0].type, None)
        first, rest = (entries or (None,))[0], entries[1:]
        if isinstance(first, slice) and any(bound is not None for bound in _leaves(first)) and _has_new_axis(rest):
            within_batch = (slice(None), *rest)
            return self[first][within_batch]  # Theano would add the axis first, to the whole array
        return self._lazily(lambda tensor: fw.TensorVariable.__getitem__(tensor, index), index)

    def take(self, indices: Any, axis: int | None = None, mode: str = "raise") -> fw.TensorVariable:
        return self._lazily(lambda tensor: fw.TensorVariable.take(tensor, indices, axis, mode), indices)

    def _lazily(self, build: Callable[[fw.TensorVariable], fw.TensorVariable], index: Any) -> fw.TensorVariable:
        """Let Theano build its usual graph, then make the Ops that touch the dataset their lazy twins."""
        if not fw.IS_THEANO:
            return build(self)
        stand_in = self.type()
        with fw.without_test_values():
            result = build(stand_in)
        given = {leaf: leaf for leaf in _leaves(index) if isinstance(leaf, fw.Variable)}

        def with_twin(node: fw.Apply, inputs: Variables) -> Variables:
            twin = lazy_twin(node.op) if inputs and inputs[0] is self else None
            if twin is None:
                return node.op(*inputs, return_list=True)
            node = fw.Apply(twin, inputs, [node.outputs[0].type()])
            set_test_value(node, LazyArray(self._view))
            return node.outputs

        return rebuilt([result], with_twin, {**given, stand_in: self})[0]


def _is_on_host(view: View, manners: Manners) -> bool:
    return manners.on_host or not backend_for(view.dtype).is_gpu


def as_theano_keeps(view: View, manners: Manners) -> View:
    """For `borrow=False` under gpuslab.auto: a copy of all that the program could change, where RAM allows."""
    if not (can_change(view) or (view.source.borrowed and view.in_memory is not None)):
        return view
    if is_affordable(view):
        return copied(view, borrowed=_is_on_host(view, manners))  # there, get_value(borrow=True) lends it
    if can_change(view):
        warn_once(
            f"{view} is too large to be copied, so the variable will follow any change that you make to it. "
            "Pass borrow=True if you make none.",
            about=f"a copy of {view}",
        )
    return view


def _refuse_update(variable: DatasetVariable) -> NoReturn:
    raise variable._dataset.manners.refusal_to_update(variable.name, variable._view) from None


def _explaining_updates(method: Callable[..., Any]) -> Callable[..., Any]:
    """Theano's error for an update of what is no shared variable has that variable as its last argument."""

    @functools.wraps(method)
    def explained(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except TypeError as error:
            if error.args and isinstance(error.args[-1], DatasetVariable) and "SharedVariable" in str(error.args[0]):
                _refuse_update(error.args[-1])
            raise

    return explained


def _leaves(index: Any) -> Iterator[Any]:
    if isinstance(index, (tuple, list, slice)):
        for part in (index.start, index.stop, index.step) if isinstance(index, slice) else index:
            yield from _leaves(part)
    else:
        yield index


def _has_new_axis(entries: Sequence[Any]) -> bool:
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


def _shared_from_lazy_array(value: Any, **options: Any) -> Any:
    """Without this, `theano.shared(x.get_value()[:10])` would give a variable that is no tensor."""
    return fw.core.shared(value.copy(), **{**options, "borrow": True})


fw.register_shared(LazyArray, _shared_from_lazy_array)
fw.wrap_update_checks(_explaining_updates)
