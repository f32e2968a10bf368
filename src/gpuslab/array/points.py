"""Indexing later axes by vectors, without reading all that lies between the points that they name."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Iterator, Sequence

import numpy as np

from gpuslab.columns.chunks import chunk_bytes
from gpuslab.columns.column import Job
from gpuslab.columns.kinds import column_of
from gpuslab.common.ram import require_ram
from gpuslab.common.rows import checked
from gpuslab.common.sizes import KiB, MiB, c_strides
from gpuslab.io.reads import run_jobs
from gpuslab.sources.protocol import Source
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.axes import is_rows_permuted

_WIDEST_BOX = 64 * KiB  # of a stored row, between two points that are read together
_BLOCK_BYTES = 4 * MiB


def suits(view: View, entries: Sequence[Any]) -> bool:
    """Whether the index has a vector on a later axis of large rows."""
    source = view.source
    arrays = [entry for entry in entries if isinstance(entry, np.ndarray)]
    later = [entry for entry in entries if entry is not None and entry is not Ellipsis][1:]
    return (
        _lies_in_order(source)
        and math.prod(source.shape[1:]) * source.dtype.itemsize > _WIDEST_BOX
        and any(isinstance(entry, np.ndarray) and entry.ndim for entry in later)
        and all(array.dtype != bool and array.size for array in arrays)
    )


def _lies_in_order(source: Source) -> bool:
    """Whether each chunk is a short stretch of a row. Any other would be decoded anew for many boxes."""
    if source.chunks is None or is_rows_permuted(source):
        return True
    first = next((axis for axis, size in enumerate(source.chunks) if size > 1), 0)
    is_stretch = source.chunks[first + 1 :] == source.shape[first + 1 :]
    return first > 0 and is_stretch and chunk_bytes(source) <= _BLOCK_BYTES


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
    run_jobs(_Points(view, picked, points, out).jobs(), view.is_remote)
    return result


class _Points:
    """Reads boxes around points that lie close together. `out` has the points first, and then the sliced axes."""

    def __init__(self, view: View, picked: list[int], points: np.ndarray, out: np.ndarray) -> None:
        self._view, self._picked, self._points, self._out = view, picked, points, out
        source = view.source
        stored_strides = c_strides(source.shape, source.dtype.itemsize)
        strides = [abs(view.axes[k].step) * stored_strides[k] for k in view.kept_axes]
        self._strides = np.array(strides)[picked]
        self._widest = _WIDEST_BOX * (16 if view.is_remote or source.chunks else 1)

    def jobs(self) -> Iterator[Job]:
        waiting = [np.arange(self._points.shape[1])]
        while waiting:
            numbers = waiting.pop()
            some = self._points[:, numbers]
            low, high = some.min(1), some.max(1)
            widths = (high - low) * self._strides
            if widths.sum() > min(self._widest * (len(numbers) - 1), _BLOCK_BYTES):
                widest = widths.argmax()
                is_low = some[widest] <= (low[widest] + high[widest]) // 2
                waiting += [numbers[~is_low], numbers[is_low]]
                continue
            for block in self._blocks(int(np.prod(high - low + 1)), len(numbers)):
                yield partial(self._read, numbers, low.tolist(), high.tolist(), block)

    def _blocks(self, box_size: int, n_points: int) -> Iterator[tuple[slice, ...]]:
        """The parts of the sliced axes that one job each reads."""
        lengths, nbytes = self._out.shape[1:], max(box_size, n_points) * self._out.itemsize
        steps = [max(1, _BLOCK_BYTES // (nbytes * math.prod(lengths[k + 1 :]))) for k in range(len(lengths))]
        for corner in np.ndindex(*(-(-length // step) for length, step in zip(lengths, steps))):
            yield tuple(slice(at * step, (at + 1) * step) for at, step in zip(corner, steps))

    def _read(self, numbers: np.ndarray, low: list[int], high: list[int], block: tuple[slice, ...]) -> None:
        index = list(block)
        for axis, first, last in zip(self._picked, low, high):
            index.insert(axis, slice(first, last + 1))
        box = self._view.sliced(index)
        values = column_of(box).read_now(range(box.shape[0]))
        within = self._points[:, numbers] - np.array(low)[:, None]
        values = np.moveaxis(values, self._picked, range(len(low)))
        place = (numbers, *block)
        self._out[place] = values[tuple(within)]
