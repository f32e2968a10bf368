"""Whether the user may write to a column's values. Those that may change are read when used, and never kept."""

from __future__ import annotations

from typing import Tuple

import numpy as np

from gpuslab.columns.chunks import is_foreign
from gpuslab.columns.column import Column
from gpuslab.common.sizes import KiB, MiB
from gpuslab.errors import warn_once
from gpuslab.sources.formats.ndarray import aliases_under, array_under, is_writable
from gpuslab.sources.protocol import Source
from gpuslab.sources.view import Derived

_CALL_BYTES = 64 * KiB  # take as long to decode as one call of another library does
_CHEAP_BYTES = MiB

# Some ndarrays, each with its flag `writeable` as it was. The user may set that at any time, so each step looks.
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


def warn_if_slow_on_demand(column: Column, n_rows: int, n_runs: int) -> None:
    if _is_slow_on_demand(column, n_rows, n_runs):
        warn_once(
            f"{column} may be written to, so each batch is read when it is used, which is slow in chunks. If you "
            "don't change it, open it read-only or pass its path.",
            about=f"changes to {column}",
        )


def _is_slow_on_demand(column: Column, n_rows: int, n_runs: int) -> bool:
    """Whether a batch that may change costs far more to read alone than its bytes, as it does in chunks."""
    view = column.view
    if view is None or array_under(view.source) is not None or not may_change(column):
        return False
    if isinstance(view.source, Derived):
        return view.nbytes > _CHEAP_BYTES and any(map(_may_lie_in_chunks, view.source.borrowed_sources))
    read_bytes = min(view.nbytes, n_runs * max(_CALL_BYTES, view.band_rows * view.row_bytes))
    return read_bytes > max(_CHEAP_BYTES, 4 * n_rows * column.layout.row_bytes)


def _may_lie_in_chunks(source: Source) -> bool:
    """Whether it has chunks, or is another library's array, which needn't tell."""
    if isinstance(source, Derived):
        return any(map(_may_lie_in_chunks, source.borrowed_sources))
    return bool(source.chunks) or is_foreign(source)
