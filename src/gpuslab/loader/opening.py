"""From any argument that names data to a view of it."""

from __future__ import annotations

from typing import Any

from gpuslab.errors import ArgumentError, WrongTypeError
from gpuslab.loader.lazy import LazyArray
from gpuslab.loader.snapshot import detached
from gpuslab.sources.meaning import warn_of_meaning
from gpuslab.sources.options import WHERE_PACKED, Options
from gpuslab.sources.unpacking import Unpacked
from gpuslab.sources.variables import VariableSource
from gpuslab.sources.view import View


def open_view(data: Any, key: str | None = None, *, dtype: Any = None, borrow: bool = True, **options: Any) -> View:
    chosen = Options(key, **options)
    if hasattr(data, "owner") and hasattr(data, "type"):  # a Theano variable
        if not hasattr(data, "get_value"):
            raise WrongTypeError(f"{data} is a symbolic expression, not data. Pass the dataset that it is made from.")
        data = data.get_value(borrow=True)
    if isinstance(data, LazyArray):
        chosen.refuse("key field axis split stored_dtype shape offset", "This array is already open")
        view = data._borrowed_view() if borrow else data._view
        if view.location and may_lack_chunks(view) and not view.location.options.strict:
            chosen.refuse("strict", "This array is already open")
        if chosen.unpack and chosen.unpack != WHERE_PACKED and not _was_opened_unpacked(view):
            raise ArgumentError("This array is already open, with its values as stored. Open it anew with unpack=True.")
    else:
        view = View.of(data, chosen)
        warn_of_meaning(view.source)
    view = view if borrow else detached(view)
    return view if dtype is None else view.astype(dtype)


def _was_opened_unpacked(view: View) -> bool:
    if view.location:
        return bool(view.location.options.unpack)
    return isinstance(view.source, (Unpacked, VariableSource))


def may_lack_chunks(view: View) -> bool:
    """Whether it lies in HDF5 or Zarr, which `strict=` looks into. A member of an npz file passes for that too."""
    if view.location is None:
        return False
    source: Any = view.source
    while getattr(source, "inner", None) is not None:
        source = source.inner
    return bool(view.location.options.key or source.chunks)
