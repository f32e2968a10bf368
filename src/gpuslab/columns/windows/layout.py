"""Which windows lie together in storage. The order of a shuffle follows from this, so it stays as it is."""

from __future__ import annotations

import math
from typing import cast

import numpy as np

from gpuslab.columns.column import CompactSize, RowLocality
from gpuslab.columns.windows.geometry import WindowGeometry
from gpuslab.common.rows import as_vector, pick
from gpuslab.common.sizes import GOOD_READ_BYTES
from gpuslab.pickles import stable_name
from gpuslab.sources.derived.windows import Grid, Windows
from gpuslab.sources.view import Derived, View

# These numbers set the size of a shuffle's blocks. Any other value gives another order for a seed, so that a stored
# state would repeat some windows and skip others.
_MOST_DECODED_TWICE = 0.35  # neighbouring blocks both decode their overlap; a block grows until that is this share
_NEGLIGIBLE = 128  # it need not grow once its windows are so many times larger than that overlap
# Where a flat file's value lies in more windows than this, a block's windows are nearly alike. They get a true shuffle,
# which has nothing to decode there.
_MOST_REPEATS = 32
# The fewest blocks in a shuffle buffer. Where there are chunks, shorter blocks would decode them many times over.
_FEWEST_FLAT_BLOCKS, _FEWEST_CROP_BLOCKS, _FEWEST_SERIES_BLOCKS = 16, 8, 6


@stable_name
class LocalityKey:
    """Numbers for a view's windows, such that those with close numbers overlap.

    A beam is the windows whose corners lie within one window's size on all axes but the last. The numbers run along one
    beam after another, and are about as many as the windows. They depend on the corners, and not on the storage.
    """

    def __init__(self, source: Windows, taken: range) -> None:
        self._corners, self._taken, size = source.corners, taken, np.array(source.size)
        if isinstance(grid := source.corners, Grid):
            across = np.minimum(-(-size // grid.step), grid.counts.max(0))[:-1]
            self._beam = across * grid.step[:-1]
            self._beams = -(-grid.counts[:, :-1] // across)
            self._scale = int(across.prod())
            self._edges = np.append(0, (self._beams.prod(1) * grid.counts[:, -1]).cumsum())
            self.section = np.minimum(self._beam - grid.step[:-1], (across - 1) * size[:-1]) + size[:-1]
            self.advance = min(size[-1], grid.step[-1]) / self._scale
            self._listed = None
        else:
            numbers, corners = grid.locate(as_vector(taken))
            keys = [numbers, *(corners[:, :-1] // size[:-1]).T]
            order = np.lexsort((corners[:, -1], *keys[::-1]))
            self._listed = np.empty_like(order)
            self._listed[order] = np.arange(len(order))
            is_same_beam = np.all([np.diff(key[order]) == 0 for key in keys], axis=0)
            moves = np.where(is_same_beam, np.minimum(np.diff(corners[order, -1]), size[-1]), size[-1])
            self.section, self.advance = 2 * size[:-1] - 1, (int(moves.sum()) + 1) / max(1, len(order))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if self._listed is not None:
            return self._listed[rows]
        grid = cast(Grid, self._corners)
        numbers, corners = grid.locate(as_vector(pick(self._taken, rows)))
        beams: int | np.ndarray = 0
        for axis, width in enumerate(self._beam):
            beams = beams * self._beams[numbers, axis] + corners[:, axis] // width
        along = self._edges[numbers] + beams * grid.counts[numbers, -1] + corners[:, -1] // grid.step[-1]
        return along * self._scale // abs(self._taken.step)


def locality_key_of(view: View | None) -> LocalityKey | None:
    """The key by which a shuffle takes its blocks. None where the rows' own numbers are in the order of storage."""
    source = view and view.source
    return (
        LocalityKey(source, view.axes[0]) if view and isinstance(source, Windows) and not _is_series(source) else None
    )


def _is_series(source: Windows) -> bool:
    return isinstance(source.corners, Grid) and len(source.axes) == 1


def layout_of(view: View) -> RowLocality:
    geometry, taken = WindowGeometry(view), view.axes[0]
    source, first = geometry.source, geometry.source.views[0]
    is_flat = first.source.chunks is None and not (isinstance(first.source, Derived) or source.is_remote)
    in_any_order = RowLocality(view.row_bytes, 1, 0, in_ram=True)
    if (
        source.in_ram
        or not view.nbytes
        or (is_flat and len(geometry.axes) > 1 and geometry.span_bytes >= GOOD_READ_BYTES)
    ):
        return in_any_order

    places, size, chunks = LocalityKey(source, taken), np.array(source.size), _chunks_along(first, geometry.axes)
    is_series = _is_series(source)
    advance = min(places.advance * (abs(taken.step) if isinstance(source.corners, Grid) else 1), geometry.span[-1])
    line_bytes = math.prod((places.section - size[:-1] + geometry.span[:-1]).tolist()) * geometry.point_bytes
    if is_flat and geometry.span[-1] > _MOST_REPEATS * advance:
        return in_any_order
    overlap = max(0, geometry.span[-1] - advance)
    band_rows, band_offset = _bands(view, int(chunks[-1])) if is_series else (1, 0)
    decoded_twice = -(-overlap // chunks[-1]) * chunks[-1] if band_rows > 1 else overlap + chunks[-1] - 1
    fewest_rows = GOOD_READ_BYTES / (advance * line_bytes)
    block_rows = max(fewest_rows, decoded_twice / advance / _MOST_DECODED_TWICE)
    compact = CompactSize(
        n_rows=len(taken),
        # Each array ends in an overlap of its own.
        row_bytes=line_bytes * (advance + overlap * (len(source.views) - 1) / source.shape[0] * is_series),
        run_bytes=int(line_bytes * overlap),
        lone_bytes=geometry.span_bytes,
        block_rows=math.ceil(block_rows / band_rows) * band_rows,
        fewest_blocks=_FEWEST_FLAT_BLOCKS if is_flat else _FEWEST_SERIES_BLOCKS if is_series else _FEWEST_CROP_BLOCKS,
        enough_rows=max(fewest_rows, _NEGLIGIBLE * decoded_twice * line_bytes / geometry.span_bytes),
    )
    return RowLocality(view.row_bytes, band_rows, band_offset, False, compact)


def _chunks_along(view: View, axes: tuple[int, ...]) -> np.ndarray:
    stored = view.kept_axes
    chunks = view.source.chunks or [1] * len(view.axes)
    return np.array([-(-min(chunks[stored[a]], view.shape[a]) // abs(view.axes[stored[a]].step)) for a in axes])


def _bands(view: View, chunk: int) -> tuple[int, int]:
    """The windows that begin in one chunk, and the first that begins a chunk, where that is the same all along."""
    geometry, taken = WindowGeometry(view), view.axes[0]
    array, step = geometry.source.views[0], int(cast(Grid, geometry.source.corners).step[0]) * taken.step
    if len(geometry.source.views) > 1 or geometry.axes != (0,) or step < 0 or chunk % step or array.band_rows != chunk:
        return 1, 0
    start = int(geometry.locate(taken[:1])[1][0, 0])
    return chunk // step, -((start - array.band_start(start)) // step) % (chunk // step)
