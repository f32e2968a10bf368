"""The last stage for windows whose source fits the device: it is uploaded once, and each piece is cut there."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, NamedTuple, Protocol, Sequence

import numpy as np

from gpuslab.array.snapshot import can_change
from gpuslab.columns.windows.geometry import WindowGeometry
from gpuslab.common.rows import Rows, groups, pick
from gpuslab.common.sizes import c_strides
from gpuslab.device.backends.cpu import DeviceArray, Slots
from gpuslab.device.resident import ResidentRows
from gpuslab.errors import ArgumentError
from gpuslab.sources.derived.joined import Joined
from gpuslab.sources.derived.windows import Windows
from gpuslab.sources.view import View

_MOST_SHAPES = 256  # each has a slab, and a launch in each piece
_UPLOADED_AFTER_SHARE = 1 / 64  # windows come one by one until they add up to this share of the source


class SourceSlab(Protocol):
    """The slab of one stack of arrays."""

    def fits(self) -> bool: ...

    def resident_rows(self, filled: bool) -> ResidentRows: ...


class _Cut(NamedTuple):
    """The windows of a piece that lie in one stack."""

    stack: int
    places: np.ndarray  # in the piece
    starts: np.ndarray
    strides: list[int]


class _Arrays(Sequence[View]):
    """Some of the windows' arrays, converted as the windows are. None is kept, since each may hold a file open."""

    def __init__(self, geometry: WindowGeometry, casts: tuple[np.dtype, ...], numbers: list[int]) -> None:
        self._geometry, self._casts, self._numbers = geometry, casts, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return functools.reduce(View.astype, self._casts, self._geometry.array(self._numbers[index]))


def shapes_to_keep(view: View) -> list[tuple[int, ...]]:
    """The shapes of the arrays under these windows. Empty for other data, and where rows are better sent."""
    if not (isinstance(view.source, Windows) and view.nbytes) or can_change(view):
        return []
    geometry = WindowGeometry(view)
    shapes = [geometry.array(number).shape for number in range(len(view.source.views))]
    nbytes = sum(map(math.prod, shapes)) * view.narrowest().dtype.itemsize
    is_few = len({shape[1:] for shape in shapes}) <= _MOST_SHAPES
    return shapes if is_few and nbytes < view.narrowest().nbytes else []


def cutter_for(view: View, new_slab: Callable[[View], SourceSlab]) -> WindowCutter | None:
    """A cutter for windows that are worth cutting on the device, in the view's own dtype. None for other data."""
    shapes = shapes_to_keep(view)
    return WindowCutter(view, shapes, new_slab) if shapes else None


class _Stacks:
    """Where windows lie in their source, whose arrays are stacked end to end: one stack for each shape of a row."""

    def __init__(self, view: View, shapes: list[tuple[int, ...]]) -> None:
        self._rows, self._geometry = view.axes[0], WindowGeometry(view)
        self.window_shape = list(map(len, view.axes[1:]))
        self._stack_of, self._first_rows = np.zeros((2, len(shapes)), np.int64)  # of each array
        self.views: list[View] = []
        for row_shape in dict.fromkeys(shape[1:] for shape in shapes if math.prod(shape)):
            numbers = [number for number, shape in enumerate(shapes) if shape[1:] == row_shape]
            arrays = _Arrays(self._geometry, view.casts, numbers)
            self._stack_of[numbers] = len(self.views)
            self._first_rows[numbers] = np.cumsum([0, *(shapes[number][0] for number in numbers[:-1])])
            self.views.append(View.whole(Joined(arrays)) if len(shapes) > 1 else arrays[0])

    def cuts(self, rows: Rows) -> list[_Cut]:
        geometry, steps = self._geometry, np.array(self._geometry.steps)
        numbers, along_windows = geometry.locate(pick(self._rows, rows))
        corners = np.zeros((len(rows), len(steps)), np.int64)
        corners[:, geometry.axes] = along_windows
        corners[:, 0] += self._first_rows[numbers]
        corners += np.where(steps < 0, np.array(geometry.shape_of(geometry.span)) - 1, 0)
        cuts = []
        for stack, places in groups(self._stack_of[numbers]):
            strides = np.array(c_strides(self.views[stack].shape))
            cuts.append(_Cut(stack, places, corners[places] @ strides, (strides * steps).tolist()))
        return cuts


class Cutting:
    """The last stage that cuts windows. It holds for as long as these stacks stay on the device."""

    def __init__(self, stacks: _Stacks, residents: list[ResidentRows]) -> None:
        self._stacks, self._residents = stacks, residents
        self._present = [resident.present for resident in residents]

    @property
    def is_outdated(self) -> bool:
        return any(resident.present is not present for resident, present in zip(self._residents, self._present))

    def plan(self, rows: Rows) -> list[_Cut]:
        return self._stacks.cuts(rows)

    def apply(self, plan: list[_Cut], uploaded: None, slots: Slots) -> list[DeviceArray]:
        piece = slots.claim(sum(len(cut.places) for cut in plan))
        for stack, places, starts, strides in plan:
            source = self._residents[stack].cells[0][0]
            slots.backend.cut(piece, places, source, starts, self._stacks.window_shape, strides)
        return [piece]


class WindowCutter:
    """The ordinary slabs that hold the source of some windows. Hold the ledger's lock."""

    def __init__(self, view: View, shapes: list[tuple[int, ...]], new_slab: Callable[[View], SourceSlab]) -> None:
        self._stacks = _Stacks(view, shapes)
        self._slabs = list(map(new_slab, self._stacks.views))
        self._bytes_until_upload = int(sum(stack.nbytes for stack in self._stacks.views) * _UPLOADED_AFTER_SHARE)
        self._cutting: Cutting | None = None

    def is_due(self, nbytes: int) -> bool:
        """Whether the source is worth uploading, now that so many more bytes of windows are wanted."""
        self._bytes_until_upload -= nbytes
        return self._bytes_until_upload <= 0

    def fits(self) -> bool:
        return self._cutting is not None or all(slab.fits() for slab in self._slabs)

    def upload_source(self) -> Cutting | None:
        """The last stage, or None if the source can't be on the device with each stack in one allocation."""
        if not self.fits():
            return None
        try:
            residents = [slab.resident_rows(filled=True) for slab in self._slabs]
        except ArgumentError:  # a value that the dtype can't hold, and that may lie in no window that is asked for
            return None
        for resident, stack in zip(residents, self._stacks.views):
            if len(resident.cells) != 1 or not resident.present.holds_all_of(stack.shape[0]):
                return None
        if self._cutting is None or self._cutting.is_outdated:
            self._cutting = Cutting(self._stacks, residents)
        return self._cutting
