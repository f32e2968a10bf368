"""The column of windows. Those that overlap are cut from one box, which is read once."""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import Callable, Iterable, Iterator, cast

import numpy as np

from gpuslab.columns import chunks
from gpuslab.columns.casts import converted
from gpuslab.columns.column import Job, RowLocality, ShuffleBuffer, array_in
from gpuslab.columns.nested import NestedColumn
from gpuslab.columns.read_jobs import ROW_JOB_BYTES, naming_failures, run_here
from gpuslab.columns.windows.geometry import WindowGeometry
from gpuslab.columns.windows.layout import layout_of
from gpuslab.common import counters
from gpuslab.common.cached import cached_property
from gpuslab.common.rows import Rows, as_vector, groups, is_run, pick, simplified
from gpuslab.common.sizes import KiB, format_size
from gpuslab.errors import warn_once
from gpuslab.sources.derived.windows import Windows
from gpuslab.sources.formats.flat import RowMajorFile
from gpuslab.sources.formats.leases import leased_array, may_be_leased
from gpuslab.sources.formats.ndarray import MemorySource
from gpuslab.sources.view import View

_WASTE_BYTES = 32 * KiB  # take as long to copy as another box does to set up
_HELD_JOB_BYTES = 4 * ROW_JOB_BYTES  # neighbours share chunks, which two threads would both decode


class WindowColumn(NestedColumn):
    """Rows that are windows of other views."""

    @cached_property
    def geometry(self) -> WindowGeometry:
        return WindowGeometry(self.view)

    @cached_property
    def layout(self) -> RowLocality:
        return layout_of(self.view)

    def shuffle_buffer(self, rows: np.ndarray, memory: np.ndarray, keep_chunks: bool) -> ShuffleBuffer:
        return _BoxBuffer(self, as_vector(pick(self.view.axes[0], rows)), memory)

    def uncast_jobs(self, stored_rows: Rows, out: np.ndarray, keep_chunks: bool) -> Iterator[Job]:
        geometry = self.geometry
        numbers, corners = geometry.locate(stored_rows)
        is_one_box = geometry.axes == (0,) and is_run(stored_rows)
        if geometry.source.in_ram or (not is_one_box and may_be_leased(geometry.source.views[0].source)):
            order, step = np.argsort(numbers, kind="stable"), max(1, 2 * ROW_JOB_BYTES // geometry.span_bytes)
            for some in (order[start : start + step] for start in range(0, len(order), step)):
                yield partial(self._cut_from_arrays, numbers[some], corners[some], out, some)
        else:
            yield from self._box_jobs(numbers, corners, out, np.arange(len(out)))

    def _cut_from_arrays(self, numbers: np.ndarray, corners: np.ndarray, out: np.ndarray, to: np.ndarray) -> None:
        for number, some in groups(numbers):
            view, place = self.geometry.array(number), simplified(to[some])
            is_in_place = isinstance(place, range) and view.is_uncast
            shape = (len(some), *out.shape[1:])
            values = out[place[0] : place[-1] + 1] if is_in_place else np.empty(shape, view.source.dtype)
            first_rows = pick(view.axes[0], corners[some, 0] * (0 in self.geometry.axes))
            with naming_failures(view, first_rows):
                is_cut = self._cut_as_stored(view, corners[some], values)
            if not is_cut:
                run_here(self._box_jobs(numbers[some], corners[some], out, to[some]))
                continue
            counters.count_read(values.nbytes)
            if not is_in_place:
                out[to[some]] = converted(view, values, first_rows)

    def _cut_as_stored(self, view: View, corners: np.ndarray, out: np.ndarray) -> bool:
        """Fill `out` if the values lie in an ndarray or a flat file. Gives whether they do."""
        geometry, source, to = self.geometry, view.source, np.arange(len(out))
        if view.in_memory is not None:
            geometry.cut(view.in_memory, corners, out, to)
        elif _are_stretches(geometry, view) and set(geometry.steps) == {1}:
            _read_stretches(view, corners[:, 0], np.full(len(out), geometry.span[0]), out)
        elif not may_be_leased(source):
            return False
        else:
            with leased_array(source) as stored:
                if stored is not None:
                    geometry.cut(view.taken_from(stored), corners, out, to)
                elif isinstance(source, MemorySource) and len(geometry.axes) == 1:
                    source.copy_mapped(geometry.all_windows(view.taken_from(source.array)), corners[:, 0], out)
                else:
                    return False
        return True

    def _box_jobs(self, numbers: np.ndarray, corners: np.ndarray, out: np.ndarray, to: np.ndarray) -> Iterator[Job]:
        geometry = self.geometry
        boxes = geometry.boxes(numbers, corners, _WASTE_BYTES, ROW_JOB_BYTES)

        def read(box: int) -> None:
            members, low = boxes.members(box), boxes.low[box]
            column = self.column_of(geometry.box(boxes.numbers[box], low, boxes.high[box]))
            if len(members) == 1 and set(geometry.steps) == {1}:
                column.read_now(range(column.shape[0]), out[to[members[0]]])
            else:
                geometry.cut(column.read_now(range(column.shape[0])), corners[members] - low, out, to[members])

        sizes = np.diff(boxes.edges) * geometry.span_bytes
        return _bundled(read, sizes, 0 if geometry.source.is_remote else ROW_JOB_BYTES)


class _BoxBuffer:
    """A shuffle buffer of the boxes around its windows. Windows whose box has no room are read when gathered."""

    def __init__(self, column: WindowColumn, stored_rows: np.ndarray, memory: np.ndarray) -> None:
        self._column, self._stored_rows, self._memory = column, stored_rows, memory
        self._geometry = geometry = column.geometry
        numbers, self._corners = geometry.locate(stored_rows)
        self._boxes = boxes = geometry.boxes(numbers, self._corners, waste_bytes=0)
        self._sizes = sizes = (boxes.high - boxes.low).prod(1) * geometry.point_bytes
        by_worth = np.argsort(sizes / np.diff(boxes.edges), kind="stable")
        self._kept = np.sort(by_worth[sizes[by_worth].cumsum() <= len(memory)])
        self._starts = np.full(len(sizes), -1)  # in `memory`
        self._starts[self._kept] = sizes[self._kept].cumsum() - sizes[self._kept]
        self._box_of = np.empty_like(boxes.order)
        self._box_of[boxes.order] = np.repeat(np.arange(len(sizes)), np.diff(boxes.edges))

    def jobs(self) -> Iterator[Job]:
        sizes = self._sizes[self._kept]
        first = self._geometry.array(0)
        if len(self._geometry.source.views) == 1 and first.is_verbatim and _are_stretches(self._geometry, first):
            together = groups((sizes.cumsum() - sizes) // ROW_JOB_BYTES)
            return (partial(self._read_stretches, self._kept[some]) for _, some in together)
        is_split = (sizes > _HELD_JOB_BYTES) | self._geometry.source.is_remote
        small = self._kept[~is_split]
        bundles = _bundled(lambda k: run_here(self._box_jobs(small[k])), sizes[~is_split], _HELD_JOB_BYTES)
        return itertools.chain(bundles, itertools.chain.from_iterable(map(self._box_jobs, self._kept[is_split])))

    def _read_stretches(self, boxes: np.ndarray) -> None:
        out = self._memory[self._starts[boxes[0]] :][: self._sizes[boxes].sum()]
        low, high = self._boxes.low[boxes, 0], self._boxes.high[boxes, 0]
        view = self._geometry.array(0)
        with naming_failures(view, pick(view.axes[0], low)):
            _read_stretches(view, low, high - low, out)
        counters.count_read(out.nbytes)

    def _box_jobs(self, box: int) -> Iterable[Job]:
        view = self._geometry.box(self._boxes.numbers[box], self._boxes.low[box], self._boxes.high[box])
        return self._column.column_of(view).read_jobs(range(view.shape[0]), self._values(box), keep_chunks=True)

    def _values(self, box: int) -> np.ndarray:
        shape = self._geometry.shape_of(self._boxes.high[box] - self._boxes.low[box])
        return array_in(self._memory[self._starts[box] :], shape, self._geometry.source.dtype)

    def gather(self, slots: np.ndarray, out: np.ndarray) -> None:
        view = self._column.view
        out = out.reshape(len(slots), *map(len, view.axes[1:]))
        if view.is_uncast and view.dtype == out.dtype:
            self._cut(slots, out)
        else:
            self._cut(slots, values := np.empty(out.shape, view.source.dtype))
            out[...] = converted(view, values, self._stored_rows[slots])

    def _cut(self, slots: np.ndarray, out: np.ndarray) -> None:
        geometry, boxes = self._geometry, self._box_of[slots]
        is_held = self._starts[boxes] >= 0
        if not is_held.all():
            values = np.empty((np.count_nonzero(~is_held), *out.shape[1:]), out.dtype)
            run_here(self._column.uncast_jobs(self._stored_rows[slots[~is_held]], values, keep_chunks=True))
            out[~is_held] = values
        to = np.flatnonzero(is_held)
        boxes = boxes[to]
        corners = self._corners[slots[to]] - self._boxes.low[boxes]
        if geometry.axes == (0,) and len(to):  # all boxes together are one array
            shape = geometry.shape_of([len(self._memory) // geometry.point_bytes])
            corners += self._starts[boxes, None] // geometry.point_bytes
            geometry.cut(array_in(self._memory, shape, geometry.source.dtype), corners, out, to)
            return
        for box, some in groups(boxes):
            geometry.cut(self._values(box), corners[some], out, to[some])


def warn_of_repeated_decoding(view: View) -> None:
    """Warns where a scan's pieces of windows can't share their chunks, since those are too large to remember."""
    if isinstance(view.source, Windows) and view.source.axes[0] == 0:
        array = WindowGeometry(view).array(0)
        band_bytes = min(array.band_rows, array.shape[0]) * array.row_bytes
        if array.band_rows > view.source.size[0] and not chunks.has_room(band_bytes):
            warn_once(
                f"A pass over {view.source.name} decodes each chunk many times, since they are decoded in bands of "
                f"{format_size(band_bytes)}. Raise host_memory to {format_size(16 * band_bytes)}, or use Feed or "
                "batches, or store the array in chunks of a few whole rows.",
                about=f"repeated decoding of {view.source.name}",
            )


def _are_stretches(geometry: WindowGeometry, view: View) -> bool:
    """Whether each box of this array is one stretch of a local file."""
    return (
        geometry.axes == (0,) and isinstance(view.source, RowMajorFile) and view.has_whole_rows and is_run(view.axes[0])
    )


def _read_stretches(view: View, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with these runs of rows. A view for each would take longer than a small read."""
    flat, rows = cast(RowMajorFile, view.source), view.axes[0].start + starts
    row_bytes = math.prod(flat.shape[1:]) * flat.dtype.itemsize
    flat.read_stretches((flat.offset + rows * row_bytes).tolist(), (lengths * row_bytes).tolist(), out)
    flat.end_read(out.nbytes)


def _bundled(read: Callable[[int], None], sizes: np.ndarray, job_bytes: int) -> Iterator[Job]:
    """Jobs that each read consecutive boxes."""
    bundles = np.arange(len(sizes)) if job_bytes == 0 else (sizes.cumsum() - sizes) // job_bytes
    return (partial(run_here, [partial(read, box) for box in some]) for _, some in groups(bundles))
