"""Indexing later axes by vectors, without reading all that lies between the points that they name."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from gpuslab.columns.chunks import chunk_bytes
from gpuslab.columns.kinds import column_of
from gpuslab.columns.points import BLOCK_BYTES, WIDEST_BOX, PointReader
from gpuslab.common.ram import require_ram
from gpuslab.common.rows import checked
from gpuslab.io.reads import run_jobs
from gpuslab.sources.protocol import Source
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.axes import is_rows_permuted


def suits(view: View, entries: Sequence[Any]) -> bool:
    """Whether the index has a vector on a later axis of large rows."""
    source = view.source
    arrays = [entry for entry in entries if isinstance(entry, np.ndarray)]
    later = [entry for entry in entries if entry is not None and entry is not Ellipsis][1:]
    return (
        _lies_in_order(source)
        and math.prod(source.shape[1:]) * source.dtype.itemsize > WIDEST_BOX
        and any(isinstance(entry, np.ndarray) and entry.ndim for entry in later)
        and all(array.dtype != bool and array.size for array in arrays)
    )


def _lies_in_order(source: Source) -> bool:
    """Whether each chunk is a short stretch of a row. Any other would be decoded anew for many boxes."""
    if source.chunks is None or is_rows_permuted(source):
        return True
    first = next((axis for axis, size in enumerate(source.chunks) if size > 1), 0)
    is_stretch = source.chunks[first + 1 :] == source.shape[first + 1 :]
    return first > 0 and is_stretch and chunk_bytes(source) <= BLOCK_BYTES


def read_points(view: View, entries: Sequence[Any]) -> np.ndarray:
    """The result of a normalised index that `suits`."""
    shape = np.broadcast_to(False, view.shape)[tuple(entries)].shape
    require_ram(math.prod(shape) * view.dtype.itemsize, f"Reading this much of {view.source.name}", "Work in batches.")
    result = np.empty(shape, view.dtype)
    if not result.size:
        return result
    of_axes = [entry for entry in entries if entry is not None and entry is not Ellipsis]
    view = view.sliced([entry if isinstance(entry, slice) else slice(None) for entry in of_axes])
    picked = [axis for axis, entry in enumerate(of_axes) if not isinstance(entry, slice)]
    vectors = np.broadcast_arrays(*(checked(np.asarray(of_axes[axis]), view.shape[axis]) for axis in picked))
    points = np.stack([vector.ravel() for vector in vectors])

    # NumPy puts the points' axis in place of the vectors if those stand together, and else first.
    places = [at for at, entry in enumerate(entries) if isinstance(entry, (int, np.ndarray))]
    before = picked[0] if places[-1] - places[0] == len(places) - 1 else 0
    lengths = [length for axis, length in enumerate(view.shape) if axis not in picked]
    out = np.moveaxis(result.reshape(*lengths[:before], points.shape[1], *lengths[before:]), before, 0)
    run_jobs(PointReader(view, picked, points, out, column_of).jobs(), view.is_remote)
    return result
