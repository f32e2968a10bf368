"""What a slab has on the device and on its way there, and the reading of rows that nothing foresaw."""

from __future__ import annotations

import contextlib

import numpy as np

from gpuslab.common.rows import Rows, as_vector, true_runs
from gpuslab.device.backends.cpu import Backend, DeviceArray, HostArray, RowMover
from gpuslab.device.cursors import PermutationCursor, ScanCursor
from gpuslab.device.ledger import SlabSpec
from gpuslab.device.published import Published
from gpuslab.device.resident import ResidentRows
from gpuslab.device.route import Route
from gpuslab.device.stream import DeviceStream, deliver
from gpuslab.device.windows import Cutting
from gpuslab.errors import ArgumentError
from gpuslab.planning.slab_size import NO_SLAB, PIECE_BYTES, SlabPlan
from gpuslab.sources.view import View

_MISSES_BEFORE_WHOLE_BANDS = 8


class SlabContents:
    """One slab's resident rows and streams. The ledger owns it, and the slab has it `show` a view before any use.

    A miss reads the rows that are asked for and no others, until misses on chunks prove frequent.
    """

    def __init__(
        self, backend: Backend, published: Published, keeps_rows: bool, need: SlabSpec, plan: SlabPlan
    ) -> None:
        self._backend, self._published = backend, published
        self.resident = ResidentRows(backend, need, plan if keeps_rows else NO_SLAB)
        self.nbytes = plan.resident_rows * plan.row_bytes if keeps_rows else 0
        self.view: View | None = None
        self.cutting: Cutting | None = None
        self.scan: ScanCursor | None = None
        self.mover: RowMover | None = None  # of a table whose resident rows are all present
        self.permutation: PermutationCursor | None = None

    def show(self, view: View, misses: Route, cutting: Cutting | None) -> None:
        """Serve this view's rows from now on. Those that nothing foresaw come by the route `misses`."""
        self.view, self._misses, self.cutting, self._n_misses = view, misses, cutting, 0
        self._drop_mover()

    @property
    def streams(self) -> list[DeviceStream]:
        return [cursor.stream for cursor in (self.scan, self.permutation) if cursor is not None]

    def stop_reading(self) -> None:
        streams, self.scan, self.permutation, self._published.run = self.streams, None, None, None
        self._drop_mover()
        for stream in streams:
            stream.close()

    def _drop_mover(self) -> None:
        if self.mover:
            self.mover.finish()
        self.mover = None

    def close(self) -> None:
        self.stop_reading()
        self.resident.close()

    def forget_rows(self, n_rows: int) -> None:
        """Make all rows absent, and use room for this many only. The slab must `show` a view again."""
        self.stop_reading()
        self.resident.forget(n_rows)
        self.view = None

    def fill_table(self, host: HostArray | None) -> None:
        """Upload all of a table's resident rows, since noting each as it arrives would slow every step.

        It then has a `mover`, if the back end can reach the table's array `host`.
        """
        n_rows = self.resident.present.n_rows
        if host and host.page_lock:  # now, or the resident rows would go through host buffers
            host.page_lock.request(host.values.nbytes)
        self.fill_run(0, n_rows)
        if host:
            self.mover = self._backend.row_mover(host, list(self.resident.views(0, n_rows)))

    def read(self, rows: Rows) -> DeviceArray:
        """A new array of these rows."""
        present = self.resident.present
        if present.n_rows == 0:
            return self._deliver(rows)
        rows = as_vector(rows)
        if not present.is_full:
            self._fill_bands(rows[(rows < present.n_rows) & ~present.holds(rows)])
        return self._deliver(rows, ~present.holds(rows))

    def read_run(self, start: int, stop: int) -> DeviceArray:
        """A new array of consecutive rows, of which those in the resident part must be present."""
        split = min(max(start, self.resident.present.n_rows), stop)
        if split == start:
            return self._deliver(range(start, stop))
        batch = joined(self._backend, list(self.resident.views(start, split)), stop - start)
        if split < stop:
            self._deliver(range(split, stop), into=batch[split - start :])
        return batch

    def fill_run(self, start: int, stop: int) -> None:
        """Make these rows present, as far as they lie in the resident part."""
        view, present = self.view, self.resident.present
        if view is None or present.holds_run(start, min(stop, present.n_rows)):
            return
        if self._wants_whole_bands(view):
            with contextlib.suppress(ArgumentError):  # a value that the dtype can't hold may be in no wanted row
                self._fill_gaps(max(0, view.band_start(start)), view.band_start(stop - 1) + view.band_rows)
        self._fill_gaps(start, stop)

    def _fill_gaps(self, start: int, stop: int) -> None:
        present = self.resident.present
        for first, last in true_runs(~present.flags(start, min(stop, present.n_rows))):
            row = start + first
            for part in self.resident.views(row, start + last):
                self._deliver(range(row, row + len(part)), into=part)
                present.add_run(row, row + len(part))
                row += len(part)

    def _fill_bands(self, absent: np.ndarray) -> None:
        view, present = self.view, self.resident.present
        if view is None or len(absent) == 0 or not self._wants_whole_bands(view):
            return
        bands = np.unique(view.band_start(absent))[:, None] + np.arange(view.band_rows)
        rows = np.unique(bands.clip(0, present.n_rows - 1))
        rows, step = rows[~present.holds(rows)], PIECE_BYTES // view.row_bytes
        with contextlib.suppress(ArgumentError):
            for start in range(0, len(rows), step):
                self._deliver(rows[start : start + step])

    def _wants_whole_bands(self, view: View) -> bool:
        """Whether to keep all that a chunk held, rather than decode it again for each row."""
        self._n_misses += 1
        return self._n_misses > _MISSES_BEFORE_WHOLE_BANDS and 1 < view.band_rows <= PIECE_BYTES // view.row_bytes

    def _deliver(self, rows: Rows, is_absent: np.ndarray | None = None, into: DeviceArray | None = None) -> DeviceArray:
        load = self._misses.plan(rows, is_absent)
        load = load if into is None else load._replace(is_kept=False)
        return deliver(self._backend, [self._misses], [load], into)[0][0]


def joined(backend: Backend, views: list[DeviceArray], n_rows: int) -> DeviceArray:
    """A new array of this length, which begins with the rows of these views."""
    batch, done = backend.empty((n_rows, *views[0].shape[1:]), views[0].dtype), 0
    for view in views:
        batch[done : done + len(view)] = view
        done += len(view)
    return batch
