"""Paging a large array that is given to `theano.shared` or to `set_value`. Importing this module turns that on."""

from __future__ import annotations

import functools
import importlib
import math
import os
import sys
import traceback
from types import FrameType
from typing import Any, Callable

import numpy as np

from gpuslab.array.lazy import LazyArray
from gpuslab.array.opening import open_view
from gpuslab.common.sizes import MiB, parse_size
from gpuslab.device.backends.choice import backend_for
from gpuslab.device.ledger import MemoryLimit
from gpuslab.device.sharing import own_share
from gpuslab.errors import WrongTypeError
from gpuslab.framework import fw, share_as_ndarray
from gpuslab.graph.datasets.options import SharedOptions
from gpuslab.sources.opening.detect import is_stored_array

_MIN, _SKIP = "GPUSLAB_AUTO_MIN", "GPUSLAB_AUTO_SKIP"
_WORTH_ASKING_THE_CARD = MiB
_OPTIONS = {"name", "strict", "allow_downcast", "borrow", "broadcastable", "target"} | (
    {"shape"} if fw.TYPES_HOLD_LENGTHS else set()
)


def _take(value: Any, **options: Any) -> Any:
    """The variable for a call of `shared`, or None if the framework's own constructors are to make it."""
    _watch_set_value()  # a GPU that has started since has a class of its own
    if not _is_array(value) or (caller := _caller()) is None:
        return None
    # It must see the functions that a later `set_value` concerns.
    importlib.import_module("gpuslab.graph.variable.shared")
    if not _is_wanted(value, options.get("name")):
        # Theano would make no tensor of it, and the same program would then work on a small card only.
        return fw.shared(value[...], **{**options, "borrow": True}) if is_stored_array(value) else None
    if not _OPTIONS.issuperset(options) or options.get("target") not in ("cpu", None):
        return None
    try:
        pattern = _broadcast_pattern(value.shape, options) or [False] * len(value.shape)
        options.update(
            {"shape": [int(flag) or None for flag in pattern]} if fw.TYPES_HOLD_LENGTHS else {"broadcastable": pattern}
        )
        empty = np.zeros([int(flag) for flag in pattern], np.dtype(value.dtype).name)
        variable = fw.shared(empty, **options)
        _page(variable, value, bool(options.get("borrow")), options.get("allow_downcast"))
    except WrongTypeError:  # such as a masked array: the framework decides
        return None
    _announce(variable, value, caller)
    return variable


def _take_later(variable: Any, value: object, borrow: bool) -> bool:
    """Pages a variable that `set_value` gives a large array, unless a function needs the variable whole."""
    from gpuslab.graph.datasets.containers import dataset_of, hold_array
    from gpuslab.graph.rewrite.recompiling import compile_in_place, functions_on
    from gpuslab.graph.rewrite.residence import stay_resident

    container = variable.container
    if container in stay_resident or dataset_of(variable) or not fw.takes_any_rows(variable.type):
        return False
    functions = functions_on(container)
    inputs = (pair for each in functions for pair in zip(each.maker.inputs, each.input_storage))
    specs = [spec for spec, cell in inputs if cell.storage is container.storage]
    is_own = all(spec.shared and spec.update is None for spec in specs)
    if not is_own or any(fw.source_graph(each.maker) is None for each in functions):
        stay_resident.add(container)
        return False
    before = container.storage[0]
    try:
        _page(variable, value, borrow, container.allow_downcast)
    except WrongTypeError:
        return False
    try:
        compile_in_place(functions)
    except BaseException:
        if dataset_of(variable):
            hold_array(container, before)
        raise
    return True


def _page(variable: Any, value: object, borrow: bool, allow_downcast: bool | None) -> None:
    # Not at the top, since the import of those modules may be what imports Theano, and so this module.
    from gpuslab.graph.datasets.containers import assign, empty_array
    from gpuslab.graph.datasets.dataset import Dataset
    from gpuslab.graph.variable.shared import page

    auto_skip_hint = f"{_SKIP}={','.join([*_skipped(), _shape_text(value)])}"
    on_host = isinstance(variable.type, fw.TensorType) and backend_for(variable.dtype).is_gpu
    shared_options = SharedOptions(bool(variable.container.strict), bool(allow_downcast), on_host, auto_skip_hint)
    dataset = Dataset(open_view(empty_array(variable.type)), MemoryLimit(), shared_options)
    assign(dataset, variable.type, value, borrow)
    page(variable, dataset)


def _announce(variable: Any, value: object, caller: FrameType) -> None:
    name = f"{variable.name!r}, " if variable.name else ""
    place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
    print(f"gpuslab.auto: paging {name}{open_view(value)}, from {place}", file=sys.stderr)


def _watch_set_value() -> None:
    for shared_class in fw.shared_array_classes():
        if shared_class not in _watched:
            _watched.add(shared_class)
            shared_class.set_value = _paging_large_arrays(shared_class.set_value)


def _paging_large_arrays(ordinary_set_value: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(ordinary_set_value)
    def set_value(variable: Any, *arguments: Any, **options: Any) -> None:
        value = arguments[0] if arguments else options.get("new_value", options.get("value"))
        if isinstance(value, fw.Variable):  # a dataset, as from `pm.set_data`
            from gpuslab.graph.datasets.containers import as_data

            if (data := as_data(value)) is not value:
                return set_value(variable, data if _is_wanted(data, variable.name) else data.copy())
        borrow = bool(arguments[1] if len(arguments) > 1 else options.get("borrow"))
        if not (_is_array(value) and _is_wanted(value, variable.name) and _take_later(variable, value, borrow)):
            ordinary_set_value(variable, *arguments, **options)
        elif hasattr(variable.container, "dataset"):
            _announce(variable, value, sys._getframe(1))

    return set_value


def _is_array(value: Any) -> bool:
    is_array = isinstance(value, (np.ndarray, LazyArray)) or is_stored_array(value)
    return is_array and bool(value.shape) and np.dtype(value.dtype).kind in "biufc"


def _is_wanted(array: Any, name: str | None) -> bool:
    is_large = _is_large(math.prod(array.shape) * array.dtype.itemsize)
    return is_large and not {name, _shape_text(array)}.intersection(_skipped())


def _skipped() -> list[str]:
    return [each.strip() for each in os.environ.get(_SKIP, "").split(",") if each.strip()]


def _shape_text(array: Any) -> str:
    return "x".join(map(str, array.shape))


def _caller() -> FrameType | None:
    """The frame that called `shared`. None for the framework or gpuslab, which update what they make."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((frame.f_back for frame in frames if frame.f_code is fw.shared.__code__), None)
    if caller and caller.f_globals.get("__name__") == "gpuslab.graph.variable.pymc_data":  # only passes the call on
        caller = caller.f_back
    package = caller.f_globals.get("__name__", "").partition(".")[0] if caller else None
    return None if package in (fw.core.__name__, "gpuslab") else caller


def _is_large(nbytes: int) -> bool:
    if os.environ.get(_MIN) and nbytes > parse_size(os.environ[_MIN], _MIN):
        return True
    return nbytes > _WORTH_ASKING_THE_CARD and nbytes > own_share(backend_for()) // 4


def _broadcast_pattern(shape: tuple[int, ...], options: dict[str, Any]) -> Any:
    """The broadcastable axes that `shared` was asked for, if any.

    PyTensor's `shape` may fix lengths. A dataset's type keeps those of 1 only, since a batch has its type too.
    """
    if options.get("broadcastable") is not None or options.get("shape") is None:
        return options.pop("broadcastable", None)
    lengths = fw.TensorType("int8", options["shape"]).shape
    if any(length not in (None, actual) for length, actual in zip(lengths, shape)):
        raise WrongTypeError(f"{shape} is not {lengths}")
    return [length == 1 for length in lengths]


_watched: set[type] = set()
share_as_ndarray(LazyArray)
fw.precede_shared(_take)
_watch_set_value()
