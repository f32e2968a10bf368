"""Where a column's rows lie in storage. A shuffle takes its blocks by that, so that it decodes a chunk once."""

from __future__ import annotations

from typing import Callable

import numpy as np

from gpuslab.columns.column import Column
from gpuslab.columns.kinds import column_of
from gpuslab.columns.prepared import PreparedColumn
from gpuslab.columns.windows.layout import locality_key_of
from gpuslab.common.rows import as_vector, split_at_edges
from gpuslab.sources.derived.prepared import Concatenated, Subset

_MOST_JOINED_ROWS = 2**22  # whose places are listed; the blocks of a longer join may straddle two bands
_BANDS_OF_A_PART = 2**32


def places_of(column: Column) -> Callable[[np.ndarray], np.ndarray] | None:
    """The places of rows, of which each `band_rows` from `band_offset` on share a band. None for their own numbers."""
    view = column.view
    if isinstance(column, PreparedColumn):
        if not isinstance(column.view.source, Subset):
            return places_of(column.inner)
        return _placed(column.inner, as_vector(column.inner_rows(range(column.shape[0])))).take
    if not (view and isinstance(view.source, Concatenated) and 0 < view.shape[0] <= _MOST_JOINED_ROWS):
        return locality_key_of(view)
    places, layout = np.empty(view.shape[0], np.int64), column.layout
    for number, rows, positions in split_at_edges(as_vector(view.axes[0]), view.source.edges):
        part = column_of(view.source.views[number])
        within = (_placed(part, as_vector(rows)) - part.layout.band_offset) // abs(view.axes[0].step)
        places[positions] = within + number * _BANDS_OF_A_PART * layout.band_rows + layout.band_offset
    return places.take


def _placed(column: Column, rows: np.ndarray) -> np.ndarray:
    places = places_of(column)
    return places(rows) if places else rows
