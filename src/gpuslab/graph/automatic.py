"""The constructor that makes a dataset of a large array given to `theano.shared`. Importing this registers it."""

from __future__ import annotations

import math
import os
import sys
import traceback
from types import FrameType
from typing import Any

import numpy as np

from gpuslab.common.sizes import MiB, parse_size
from gpuslab.device.backends.choice import backend_for
from gpuslab.device.sharing import own_share
from gpuslab.errors import WrongTypeError
from gpuslab.framework import fw
from gpuslab.graph.manners import Manners
from gpuslab.loader.lazy import LazyArray
from gpuslab.loader.opening import open_view
from gpuslab.sources.detect import is_stored_array

_MIN, _SKIP = "GPUSLAB_AUTO_MIN", "GPUSLAB_AUTO_SKIP"
_WORTH_ASKING_THE_CARD = MiB
_OPTIONS = {"name", "strict", "allow_downcast", "borrow", "broadcastable", "target" if fw.IS_THEANO else "shape"}


def _take(value: Any, **options: Any) -> Any:
    """A variable, or None for the framework's own constructors."""
    is_array = isinstance(value, (np.ndarray, LazyArray)) or is_stored_array(value)
    if not is_array or not value.shape or np.dtype(value.dtype).kind not in "biufc" or (caller := _caller()) is None:
        return None
    name, shape = options.get("name"), "x".join(map(str, value.shape))
    skipped = [each.strip() for each in os.environ.get(_SKIP, "").split(",") if each.strip()]
    if name in skipped or shape in skipped or not _is_large(math.prod(value.shape) * value.dtype.itemsize):
        # Theano would make no tensor of it, and the same program would then work on a small card only.
        return fw.core.shared(value[...], **{**options, "borrow": True}) if is_stored_array(value) else None
    if not _OPTIONS.issuperset(options) or options.get("target") not in ("cpu", None):
        return None

    # Not at the top, since the import of that module may be what imports Theano, and so this module.
    from gpuslab.graph.variable import as_theano_keeps, dataset_variable

    exemption = f"{_SKIP}={','.join([*skipped, shape])}"
    manners = Manners(
        bool(options.get("strict")), bool(options.get("allow_downcast")), options.get("target") == "cpu", exemption
    )
    try:
        pattern, given = _broadcast_pattern(value.shape, options), open_view(value)
        view = given if options.get("borrow") else as_theano_keeps(given, manners)
        variable = dataset_variable(view, name, pattern, None, manners)
    except WrongTypeError:  # such as a masked array: the framework decides
        return None
    place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
    print(f"gpuslab.auto: paging {f'{name!r}, ' if name else ''}{given}, from {place}", file=sys.stderr)
    return variable


def _caller() -> FrameType | None:
    """The frame that called `shared`. None for the framework or gpuslab, which update what they make."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((frame.f_back for frame in frames if frame.f_code is _SHARED), None)
    package = caller.f_globals.get("__name__", "").partition(".")[0] if caller else None
    return None if package in (fw.core.__name__, "gpuslab") else caller


def _is_large(nbytes: int) -> bool:
    if os.environ.get(_MIN) and nbytes > parse_size(os.environ[_MIN], _MIN):
        return True
    return nbytes > _WORTH_ASKING_THE_CARD and nbytes > own_share(backend_for()) // 4


def _broadcast_pattern(shape: tuple[int, ...], options: dict[str, Any]) -> Any:
    """PyTensor's `shape` may fix lengths. A dataset's type keeps those of 1 only, since a batch has its type too."""
    if options.get("broadcastable") is not None or options.get("shape") is None:
        return options.get("broadcastable")
    lengths = fw.TensorType("int8", options["shape"]).shape
    if any(length not in (None, actual) for length, actual in zip(lengths, shape)):
        raise WrongTypeError(f"{shape} is not {lengths}")
    return [length == 1 for length in lengths]


_SHARED = fw.core.shared.__code__
fw.precede_shared(_take)
