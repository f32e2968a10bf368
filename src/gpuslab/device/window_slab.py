"""Windows whose source fits the device: it is uploaded once, and each batch is cut there."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.watched import Watch, is_slow_to_check, may_change
from gpuslab.columns.window_frame import Frame
from gpuslab.common.row_set import RowSet
from gpuslab.common.rows import Rows, as_vector, groups, pick, runs_of, union_of_runs
from gpuslab.common.sizes import MiB, c_strides
from gpuslab.device.backend import Backend
from gpuslab.device.ledger import Allowance, ledger
from gpuslab.device.limits import require_whole_fits, too_large
from gpuslab.device.misses import Misses
from gpuslab.device.permutation_uploader import LongerVector, unknown
from gpuslab.device.slab import Slab
from gpuslab.errors import ArgumentError
from gpuslab.sources.joined import Joined
from gpuslab.sources.view import View
from gpuslab.sources.windows import Windows

_MOST_SHAPES = 256  # each has a slab, and a launch in each batch
_LOOKS_BEFORE_UPLOAD = 64  # windows come one by one until they add up to this part of the source
_LONG_RUN = 256
_CHEAP_CHECK = 16 * MiB, 8  # of a writable source: its bytes, or how many times a window's it checks


class _Stack(NamedTuple):
    """The arrays whose rows have one shape, end to end."""

    slab: Slab
    shape: tuple[int, ...]


class _SourceWatch(NamedTuple):
    watches: list[Watch | None]  # of each stack
    locate: Callable[[Rows], tuple[np.ndarray, np.ndarray]]
    length: int  # a stack's rows under one window

    def has_changed(self, rows: Rows) -> bool:
        """Whether the source's rows under these windows differ from those that were uploaded."""
        stacks, corners = self.locate(rows)
        for number, some in groups(stacks):
            if watch := self.watches[number]:
                under = union_of_runs(corners[some, 0], self.length) if watch.is_on else range(0)
                if any(map(watch.has_changed, _in_long_runs(under))):
                    return True
        return False


def _in_long_runs(rows: Rows) -> list[Rows]:
    """Long runs are checked faster one by one, as slices."""
    if isinstance(rows, range) or len(runs := runs_of(rows)) * _LONG_RUN > len(rows):
        return [rows]
    return [range(rows[start], rows[stop - 1] + 1) for start, stop in runs]


class _Arrays(Sequence[View]):
    """Some of the windows' arrays, converted as the windows are. None is kept, since each may hold a file open."""

    def __init__(self, frame: Frame, casts: tuple[np.dtype, ...], numbers: list[int]) -> None:
        self._frame, self._casts, self._numbers = frame, casts, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return functools.reduce(View.astype, self._casts, self._frame.array(self._numbers[index]))


def slab_for(view: View, backend: Backend, allowance: Allowance) -> Slab | WindowSlab:
    shapes = shapes_to_keep(view)
    return WindowSlab(view, shapes, backend, allowance) if shapes else Slab(view, backend, allowance)


def shapes_to_keep(view: View) -> list[tuple[int, ...]]:
    """Those of the arrays under these windows. None for other data, and where windows are better uploaded as rows."""
    if not (isinstance(view.source, Windows) and view.nbytes):
        return []
    frame, column = Frame(view), DenseColumn(view)
    shapes = [frame.array(number).shape for number in range(len(view.source.views))]
    nbytes = sum(map(math.prod, shapes)) * view.narrowest().dtype.itemsize
    values_checked = frame.shape_of(frame.span)[0] * max(math.prod(shape[1:]) for shape in shapes)
    is_cheap = nbytes <= _CHEAP_CHECK[0] or values_checked <= _CHEAP_CHECK[1] * math.prod(view.shape[1:])
    is_checkable = not may_change(column) or (is_cheap and not is_slow_to_check(column, 1, 1))
    is_few = len({shape[1:] for shape in shapes}) <= _MOST_SHAPES
    return shapes if is_checkable and is_few and nbytes < view.narrowest().nbytes else []


class WindowSlab:
    """Serves `load` and `Feed` as a `Slab` does, from slabs of the source. Once that doesn't fit, it is outgrown."""

    def __init__(self, view: View, shapes: list[tuple[int, ...]], backend: Backend, allowance: Allowance) -> None:
        self._requested, self._view, self._frame = view, view.narrowest(), Frame(view)
        self._backend, self._allowance, self._ledger = backend, allowance, ledger()
        self._misses = Misses(DenseColumn(self._view), backend)
        self._stack_of, self._first_rows = np.zeros((2, len(shapes)), np.int64)  # of each array
        self._stacks: list[_Stack] = []
        for row_shape in dict.fromkeys(shape[1:] for shape in shapes if math.prod(shape)):
            numbers = [number for number, shape in enumerate(shapes) if shape[1:] == row_shape]
            arrays = _Arrays(self._frame, self._view.casts, numbers)
            stack = View.whole(Joined(arrays)) if len(shapes) > 1 else arrays[0]
            self._stack_of[numbers] = len(self._stacks)
            self._first_rows[numbers] = np.cumsum([0, *(shapes[number][0] for number in numbers[:-1])])
            self._stacks.append(_Stack(Slab(stack, backend, allowance), stack.shape))
        self._bytes_until_upload = sum(map(math.prod, shapes)) * self._view.dtype.itemsize // _LOOKS_BEFORE_UPLOAD
        self._resident, self._has_fitted = RowSet.full(view.shape[0]), False

    @property
    def is_outgrown(self) -> bool:
        return not self._stacks

    @property
    def watch(self) -> _SourceWatch | None:
        """It answers for the windows that are cut until the source is uploaded anew."""
        watches = [stack.slab.watch for stack in self._stacks]
        return _SourceWatch(watches, self._locate, self._frame.shape_of(self._frame.span)[0]) if any(watches) else None

    def fits(self) -> bool:
        if not self._has_fitted and not all(stack.slab.fits() for stack in self._stacks):
            self._give_up()
        self._has_fitted = True
        return not self.is_outgrown

    def fill(self) -> None:
        self._sources()

    def resident_rows(self) -> RowSet:
        self.fill()
        return self._resident

    def drop_outdated_rows(self) -> None:
        for stack in self._stacks:
            stack.slab.drop_outdated_rows()

    def fetch(self, rows: Rows, longer_vector: LongerVector = unknown, may_lend: bool = False) -> Any:
        with self._ledger.lock:
            if len(rows) * self._requested.row_bytes > (limit := self._largest_request()):
                raise too_large(self._requested, len(rows), limit)
            self._bytes_until_upload -= len(rows) * self._view.row_bytes
            sources = self._sources() if self._bytes_until_upload <= 0 else None
            if sources and (watch := self.watch) and watch.has_changed(rows):
                del sources
                self.drop_outdated_rows()
                sources = self._sources()
            return self._batch(rows, sources).astype(self._requested.dtype, "C", copy=False)

    def whole(self, companions: Sequence[View] = (), needed_by: str = "") -> Any:
        require_whole_fits(self._requested, self._largest_request(), companions, needed_by)
        return self.fetch(range(self._view.shape[0]))

    def assemble(self, rows: np.ndarray, is_uploaded: np.ndarray, uploaded: Any) -> Any:
        return uploaded if is_uploaded.all() else self._batch(rows, self._sources())

    def _largest_request(self) -> int:
        return min(self._ledger.limit(self._allowance), self._ledger.largest_allocation(self._backend))

    def _sources(self) -> list[Any] | None:
        """Each stack on the device."""
        try:
            arrays = [stack.slab.as_one_array() for stack in self._stacks] if self.fits() else []
        except ArgumentError:  # a value that the dtype can't hold, and that may lie in no window that is asked for
            arrays = [None]
        if any(array is None for array in arrays):
            self._give_up()
        return None if self.is_outgrown else arrays

    def _give_up(self) -> None:
        self._stacks, self._resident = [], RowSet(0)

    def _locate(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Each window's stack, and its corner there along all axes."""
        numbers, corners = self._frame.locate(pick(self._view.axes[0], rows))
        in_stack = np.zeros((len(rows), len(self._frame.steps)), np.int64)
        in_stack[:, self._frame.axes] = corners
        in_stack[:, 0] += self._first_rows[numbers]
        return self._stack_of[numbers], in_stack

    def _batch(self, rows: Rows, sources: list[Any] | None) -> Any:
        view, frame = self._view, self._frame
        if sources is None:
            return self._misses.upload_rows(as_vector(rows), len(rows))
        batch = self._backend.empty((len(rows), *view.shape[1:]), view.dtype)
        stacks, corners = self._locate(rows)
        steps, lengths = np.array(frame.steps), list(map(len, view.axes[1:]))
        corners += np.where(steps < 0, np.array(frame.shape_of(frame.span)) - 1, 0)
        for number, to in groups(stacks):
            strides = np.array(c_strides(self._stacks[number].shape))
            self._backend.cut(batch, to, sources[number], corners[to] @ strides, lengths, (strides * steps).tolist())
        return batch
