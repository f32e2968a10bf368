"""From any argument that names data to a view of it."""

from __future__ import annotations

from typing import Any

from gpuslab.array.lazy import LazyArray
from gpuslab.array.snapshot import detached
from gpuslab.errors import ArgumentError, WrongTypeError
from gpuslab.sources.formats.variables import VariableSource
from gpuslab.sources.opening.views import joined_views, view_of
from gpuslab.sources.options import AS_MEANT, Options
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.unpacking import has_meaning, is_unpacked


def open_view(
    data: object,
    key: str | None = None,
    *,
    dtype: object = None,
    borrow: bool = True,
    unpack: bool | str | None = None,
    **options: Any,
) -> View:
    if isinstance(data, (list, tuple)) and any(map(_is_open, data)):
        view = joined_views([open_view(each, key, borrow=borrow, unpack=unpack, **options) for each in data])
    else:
        unpack = AS_MEANT if unpack is None else unpack if isinstance(unpack, str) else bool(unpack)
        view = _view_of(data, Options(key, unpack=unpack, is_checked=True, **options), borrow)
    view = view if borrow else detached(view)
    return view if dtype is None else view.astype(dtype)


def _is_open(data: object) -> bool:
    return isinstance(data, LazyArray) or (hasattr(data, "owner") and hasattr(data, "_view"))


def _view_of(data: object, chosen: Options, borrow: bool) -> View:
    if hasattr(data, "owner") and hasattr(data, "type"):  # a Theano variable
        if not hasattr(data, "get_value"):
            raise WrongTypeError(f"{data} is a symbolic expression, not data. Pass the dataset that it is made from.")
        data = data.get_value(borrow=True)
    if not isinstance(data, LazyArray):
        return view_of(data, chosen)
    chosen.refuse("key field axis split stored_dtype shape offset", "This array is already open")
    view = data._borrowed_view() if borrow else data._view
    if view.location and may_lack_chunks(view) and not view.location.options.strict:
        chosen.refuse("strict", "This array is already open")
    if _differs_in_unpacking(view, chosen.unpack):
        raise ArgumentError(f"This array is already open. Open it anew with unpack={bool(chosen.unpack)}.")
    return view


def _differs_in_unpacking(view: View, unpack: bool | str) -> bool:
    if unpack is True:
        gives_floats = view.dtype.kind in "fc" and not has_meaning(view.source)
        by_its_library = isinstance(view.source, VariableSource)
        return not gives_floats or not (by_its_library or is_unpacked(view.source) or may_lack_chunks(view))
    if unpack is False:
        return is_unpacked(view.source) or view.must_check
    return unpack != AS_MEANT and has_meaning(view.source)


def may_lack_chunks(view: View) -> bool:
    """Whether it lies in HDF5 or Zarr, which `strict=` looks into. A member of an npz file passes for that too."""
    if view.location is None:
        return False
    source: Any = view.source
    while getattr(source, "inner", None) is not None:
        source = source.inner
    return bool(view.location.options.key or source.chunks)
