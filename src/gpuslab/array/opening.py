"""From any argument that names data to a view of it."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Sequence

from gpuslab.array.lazy import LazyArray
from gpuslab.array.snapshot import detached
from gpuslab.array.text import TextArray, open_text
from gpuslab.errors import ArgumentError, ArrayKeyError, WrongTypeError
from gpuslab.sources.formats.variables import VariableSource
from gpuslab.sources.names import is_path
from gpuslab.sources.opening.detect import files_and_keys
from gpuslab.sources.opening.members import is_text
from gpuslab.sources.opening.views import joined_views, view_of
from gpuslab.sources.options import AS_MEANT, Options
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.unpacking import has_meaning, is_unpacked


def open_array(data: Any, key: str | None = None, **options: Any) -> View | TextArray:
    """The view that `open_view` gives, or a stored vector of text if no option for numbers is given."""
    is_plain = not any(options.get(name) for name in ("field", "axis", "split")) and options.get("dtype") is None
    if isinstance(data, TextArray) and is_plain and key is None:
        return data
    try:
        return open_view(data, key, **options)
    except WrongTypeError:
        names = data if isinstance(data, (list, tuple)) else [data]
        if is_plain and names and all(map(is_path, names)):
            paths, (own_key, *_) = files_and_keys(names, key)
            text = open_text(paths, Options(own_key or key, storage_options=options.get("storage_options")))
            if text is not None:
                return text
        raise


def open_view(
    data: object,
    key: str | None = None,
    *,
    dtype: object = None,
    borrow: bool = True,
    unpack: bool | str | None = None,
    passes_over_text: bool = True,
    **options: Any,
) -> View:
    """The view of anything that `open` takes.

    With `passes_over_text`, a file's only array of numbers needs no key, whatever text lies beside it.
    """
    if isinstance(data, (list, tuple)) and any(map(_is_open, data)):
        view = joined_views([open_view(each, key, borrow=borrow, unpack=unpack, **options) for each in data])
    else:
        unpack = AS_MEANT if unpack is None else unpack if isinstance(unpack, str) else bool(unpack)
        chosen = Options(key, unpack=unpack, is_checked=True, **options)
        try:
            view = _view_of(data, chosen, borrow)
        except ArrayKeyError as error:
            if not (passes_over_text and error.choices and (only := _only_numbers(data, chosen, error.choices))):
                raise
            view = view_of(*only)
    view = view if borrow else detached(view)
    return view if dtype is None else view.astype(dtype)


def _only_numbers(data: Any, options: Options, keys: Sequence[str]) -> tuple[list[str], Options] | None:
    """The files and the options of the one array among these that is no text, if it is one."""
    paths, _ = files_and_keys([data] if is_path(data) else data, options.key)
    candidates = (dataclasses.replace(options, key=key) for key in keys)
    numbers = list(itertools.islice((each for each in candidates if not is_text(paths, each)), 2))
    return (paths, numbers[0]) if len(numbers) == 1 else None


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
