"""Telling whether the user may write to a column's values. Of those that may change, no copy is kept."""

from __future__ import annotations

from typing import Any, Tuple

import numpy as np

from gpuslab.columns.chunks import is_foreign
from gpuslab.columns.column import Column
from gpuslab.common.sizes import KiB, MiB
from gpuslab.sources.formats.ndarray import aliases_under, array_under, is_writable
from gpuslab.sources.wrappers.derived import Derived

_CALL_BYTES = 64 * KiB  # take as long to decode as one call of another library does
_CHEAP_BYTES = MiB

# Some ndarrays, each with its flag `writeable` as it was. The user may set that at any time.
WriteFlags = Tuple[Tuple[np.ndarray, bool], ...]


def may_change(column: Column) -> bool:
    return column.is_borrowed and (column.view is None or is_writable(column.view.source))


def write_flags(column: Column) -> WriteFlags:
    """The flags on which `may_change` depends."""
    aliases = aliases_under(column.view.source) if column.is_borrowed and column.view else []
    return tuple((array, array.flags.writeable) for array in aliases)


def are_as_noted(flags: WriteFlags) -> bool:
    for array, was_writable in flags:  # noqa: SIM110 (a generator would be entered for each, in every step)
        if array.flags.writeable != was_writable:
            return False
    return True


def is_slow_on_demand(column: Column, n_rows: int, n_runs: int) -> bool:
    """Whether a batch that may change costs far more to read alone than its bytes, as it does in chunks."""
    view = column.view
    if view is None or array_under(view.source) is not None or not may_change(column):
        return False
    if isinstance(view.source, Derived):
        return view.nbytes > _CHEAP_BYTES and any(map(_may_lie_in_chunks, view.source.borrowed_sources))
    read_bytes = min(view.nbytes, n_runs * max(_CALL_BYTES, view.band_rows * view.row_bytes))
    return read_bytes > max(_CHEAP_BYTES, 4 * n_rows * column.layout.row_bytes)


def _may_lie_in_chunks(source: Any) -> bool:
    """Another library's array needn't tell."""
    if isinstance(source, Derived):
        return any(map(_may_lie_in_chunks, source.borrowed_sources))
    return bool(source.chunks) or is_foreign(source)
