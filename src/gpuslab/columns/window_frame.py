"""Which part of its arrays each row of a view of windows is, and the boxes that hold many such rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, cast

import numpy as np

from gpuslab.common.rows import Rows, as_slice, as_vector
from gpuslab.common.sizes import KiB
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.windows import Windows

_COPIED_ALONE_BYTES = 8 * KiB  # smaller windows are cut together, through a temporary


class Boxes(NamedTuple):
    """Each is the smallest that holds some windows of one array."""

    order: np.ndarray  # of the windows, box after box
    edges: np.ndarray  # where each box's begin among those, and where the last one's end
    numbers: np.ndarray  # of each box's array
    low: np.ndarray
    high: np.ndarray

    def members(self, box: int) -> np.ndarray:
        return self.order[self.edges[box] : self.edges[box + 1]]


class WindowGeometry:
    """The view may take a part of each window. `span` is that part's extent along the windowed axes."""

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

    def locate(self, stored_rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The number of each row's array, and where its span begins."""
        numbers, corners = self.source.corners.locate(as_vector(stored_rows))
        return numbers, corners + self._offset

    def array(self, number: int) -> View:
        """Without the parts of its other axes that the view leaves out."""
        return self.source.views[number].sliced(self._others)

    def box(self, number: int, low: np.ndarray, high: np.ndarray) -> View:
        index = list(self._others)
        for axis, start, stop in zip(self.axes, low.tolist(), high.tolist()):
            index[axis] = slice(start, stop)
        return self.source.views[number].sliced(index)

    def shape_of(self, extent: Any) -> tuple[int, ...]:
        """The shape of a box with these lengths along the windowed axes."""
        extents = dict(zip(self.axes, map(int, extent)))
        return tuple(extents.get(axis, length) for axis, length in enumerate(self._lengths))

    def boxes(self, numbers: np.ndarray, corners: np.ndarray, waste_bytes: int, most_bytes: int | None = None) -> Boxes:
        """Windows share a box, which runs along the last axis, if that wastes at most `waste_bytes` for each."""
        span, along = self.span, corners[:, -1]
        keys = [numbers, *(corners[:, :-1] // span[:-1]).T]
        line_bytes = self.span_bytes // int(span[-1])
        if most_bytes:
            keys.append(along // max(2 * span[-1], most_bytes // line_bytes))
        order = np.lexsort((along, *keys[::-1]))
        corners = corners[order]
        begins = np.append(True, np.diff(corners[:, -1]) > span[-1] + waste_bytes // line_bytes)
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
        if self.span_bytes < _COPIED_ALONE_BYTES and len(corners) > 4:
            out[positions] = self.all_windows(array)[tuple(corners.T)]
            return
        steps, index = tuple(slice(None, None, step) for step in self.steps), [slice(None)] * array.ndim
        span = self.span.tolist()
        for position, corner in zip(positions.tolist(), corners.tolist()):
            for axis, start, length in zip(self.axes, corner, span):
                index[axis] = slice(start, start + length)
            out[position] = array[tuple(index)][steps]

    def all_windows(self, array: np.ndarray) -> np.ndarray:
        """By their corners."""
        counts = [array.shape[axis] - length + 1 for axis, length in zip(self.axes, self.span.tolist())]
        strides = [*(array.strides[axis] for axis in self.axes), *array.strides]
        windows = np.lib.stride_tricks.as_strided(array, (*counts, *self.shape_of(self.span)), strides, writeable=False)
        index: Any = (..., *(slice(None, None, step) for step in self.steps))
        return windows[index]
