"""Which part of its arrays each row of a view of windows is, and the boxes that hold many such rows."""

from __future__ import annotations

import math
from typing import Iterable, NamedTuple, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuslab.common.rows import Rows, as_slice, as_vector, begins_read
from gpuslab.common.sizes import KiB
from gpuslab.sources.derived.windows import Windows
from gpuslab.sources.view import View

_COPIED_ALONE_BYTES = 8 * KiB  # smaller windows are cut together, through a temporary


class Boxes(NamedTuple):
    """Parts of the arrays, each the smallest that holds some windows of one array."""

    order: np.ndarray  # of the windows, box after box
    edges: np.ndarray  # where each box's begin among those, and where the last one's end
    numbers: np.ndarray  # of each box's array
    low: np.ndarray
    high: np.ndarray

    def members(self, box: int) -> np.ndarray:
        return self.order[self.edges[box] : self.edges[box + 1]]


class WindowGeometry:
    """Where a view's windows lie. The view may take a part of each, whose extent along the windowed axes is `span`."""

    def __init__(self, view: View) -> None:
        self.source = source = cast(Windows, view.source)
        self.axes, taken = source.axes, view.axes[1:]
        ends = [(each[0], each[-1]) if each else (0, 0) for each in (taken[axis] for axis in self.axes)]
        self._offset = np.array([min(pair) for pair in ends])
        self.span = np.array([max(pair) for pair in ends]) + 1 - self._offset
        self.steps = [each.step if axis in self.axes else 1 for axis, each in enumerate(taken)]
        self._others = [slice(None) if axis in self.axes else as_slice(each) for axis, each in enumerate(taken)]
        self._lengths = list(map(len, taken))
        others = (length for axis, length in enumerate(self._lengths) if axis not in self.axes)
        self.point_bytes = math.prod(others) * source.dtype.itemsize  # of one position along the windowed axes
        self.span_bytes = int(self.span.prod()) * self.point_bytes
        self._span_shape = self.shape_of(self.span)
        self._taken = (..., *(slice(None, None, step) for step in self.steps))  # of a span

    def locate(self, stored_rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The number of each row's array, and where its span begins."""
        numbers, corners = self.source.corners.locate(as_vector(stored_rows))
        return numbers, corners + self._offset

    def array(self, number: int) -> View:
        """One of the arrays, without the parts of its other axes that the view leaves out."""
        return self.source.views[number].sliced(self._others)

    def box(self, number: int, low: np.ndarray, high: np.ndarray) -> View:
        index = list(self._others)
        for axis, start, stop in zip(self.axes, low.tolist(), high.tolist()):
            index[axis] = slice(start, stop)
        return self.source.views[number].sliced(index)

    def shape_of(self, extent: Iterable[int]) -> tuple[int, ...]:
        """The shape of a box with these lengths along the windowed axes."""
        extents = dict(zip(self.axes, map(int, extent)))
        return tuple(extents.get(axis, length) for axis, length in enumerate(self._lengths))

    def boxes(self, numbers: np.ndarray, corners: np.ndarray, waste_bytes: int, most_bytes: int | None = None) -> Boxes:
        """The boxes of these windows. They share one, along the last axis, if it wastes at most `waste_bytes` each."""
        span, along = self.span, corners[:, -1]
        keys = [numbers, *(corners[:, :-1] // span[:-1]).T]
        line_bytes = self.span_bytes // int(span[-1])
        if most_bytes:
            keys.append(along // max(2 * span[-1], most_bytes // line_bytes))
        order = np.lexsort((along, *keys[::-1]))
        corners = corners[order]
        begins = begins_read(corners[:, -1], corners[:, -1] + span[-1], waste_bytes // line_bytes)
        for key in keys:
            begins[1:] |= np.diff(key[order]) != 0
        while True:
            starts = np.flatnonzero(begins)
            low, high = np.minimum.reduceat(corners, starts), np.maximum.reduceat(corners, starts) + span
            counts = np.diff(starts, append=len(order))
            is_wasteful = (high - low).prod(1) * self.point_bytes > counts * (self.span_bytes + waste_bytes)
            if not is_wasteful.any():
                return Boxes(order, np.append(starts, len(order)), numbers[order[starts]], low, high)
            begins |= np.repeat(is_wasteful, counts)

    def cut(self, array: np.ndarray, corners: np.ndarray, out: np.ndarray, positions: np.ndarray) -> None:
        """Fill `out[positions]` from an array or a box."""
        copy_windows(self.all_windows(array), corners, out, positions)

    def all_windows(self, array: np.ndarray) -> np.ndarray:
        """A view of all windows in an array or a box, which is indexed by their corners."""
        shape, strides = array.shape, array.strides
        counts = [shape[axis] - length + 1 for axis, length in zip(self.axes, self.span.tolist())]
        steps = [strides[axis] for axis in self.axes]
        return as_strided(array, (*counts, *self._span_shape), (*steps, *strides))[self._taken]


def copy_windows(all_windows: np.ndarray, corners: np.ndarray, out: np.ndarray, positions: np.ndarray) -> None:
    """Fill `out[positions]` with the windows at these corners."""
    if out[:1].nbytes < _COPIED_ALONE_BYTES and len(corners) > 4:
        out[positions] = all_windows[tuple(corners.T)]
    else:
        for position, corner in zip(positions.tolist(), zip(*corners.T.tolist())):
            out[position] = all_windows[corner]
