"""From any argument that names data to a view of it."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuslab.common.ram import require_ram
from gpuslab.errors import WrongTypeError
from gpuslab.loader.lazy import LazyArray
from gpuslab.sources.meaning import warn_of_meaning
from gpuslab.sources.memory import MemorySource
from gpuslab.sources.options import Options
from gpuslab.sources.view import View


def open_view(data: Any, key: str | None = None, *, dtype: Any = None, borrow: bool = True, **options: Any) -> View:
    chosen = Options(key, **options)
    if hasattr(data, "owner") and hasattr(data, "type"):  # a Theano variable
        if not hasattr(data, "get_value"):
            raise WrongTypeError(f"{data} is a symbolic expression, not data. Pass the dataset that it is made from.")
        data = data.get_value(borrow=True)
    if isinstance(data, LazyArray):
        chosen.refuse("key field axis split strict stored_dtype shape offset", "This array is already open")
        view = data._view
    else:
        view = View.of(data, chosen)
        warn_of_meaning(view.source)
    if not borrow:
        view = _unshared(view)
    return view if dtype is None else view.astype(dtype)


def _unshared(view: View) -> View:
    array = view.in_memory
    if array is None or not view.source.borrowed:
        return view
    require_ram(array.nbytes, f"A private copy of {view}", "Pass borrow=True to use the array where it is.")
    copy = MemorySource(np.array(array, order="C"), borrowed=False)
    return View(copy, None, tuple(map(range, copy.shape)), frozenset(), view.casts)
