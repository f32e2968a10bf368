"""The rows that stay on the device."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from gpuslab.common import counters
from gpuslab.common.row_set import RowSet
from gpuslab.common.rows import Rows, as_vector, groups, is_run
from gpuslab.device.backends.cpu import Backend, DeviceArray, Gather
from gpuslab.device.ledger import SlabSpec
from gpuslab.planning.slab_size import SlabPlan


class ResidentRows:
    """Room for a dataset's first rows, allocated once.

    It is one `theano.shared` variable, or several where a single allocation would be too large. The rows are fixed,
    since eviction by age never hits under a repeated scan. Each is uploaded when it is first wanted.

    Attributes:
        present: The rows that have arrived. It is another object whenever they are lost.
        cells: The variables' storage, each of which holds an allocation. `get_value` would download it.
    """

    def __init__(self, backend: Backend, need: SlabSpec, plan: SlabPlan) -> None:
        self._backend, self.rows_per_allocation = backend, plan.rows_per_allocation
        self.present = RowSet(plan.resident_rows)
        self.cells: list[list[DeviceArray]] = []
        try:
            for start in range(0, plan.resident_rows, self.rows_per_allocation):
                shape = (min(self.rows_per_allocation, plan.resident_rows - start), *need.row_shape)
                self.cells.append(backend.as_shared(backend.allocate(shape, need.dtype)).container.storage)
                counters.totals().device_allocations += 1
        except BaseException:
            self.close()
            backend.free_unused()
            raise

    def close(self) -> None:
        self.present = RowSet(0)
        while self.cells:  # a variable may be in a cycle, which would keep the memory until a collection
            self.cells.pop()[0] = None

    def forget(self, n_rows: int) -> None:
        """Make all rows absent, and use room for this many only."""
        self.present = RowSet(n_rows)

    def views(self, start: int, stop: int) -> Iterator[DeviceArray]:
        """These rows, as one view for each allocation that they lie in."""
        while start < stop:
            number, offset = divmod(start, self.rows_per_allocation)
            count = min(stop - start, self.rows_per_allocation - offset)
            yield self.cells[number][0][offset : offset + count]
            start += count

    def keep(self, rows: Rows, array: DeviceArray) -> None:
        """Copy those of these rows that belong here and are absent. `array` holds them all, on the device."""
        if is_run(rows):
            start, stop, done = rows[0], min(rows[-1] + 1, self.present.n_rows), 0
            if not self.present.holds_run(start, stop):
                for view in self.views(start, stop):
                    view[...] = array[done : done + len(view)]
                    done += len(view)
                self.present.add_run(start, stop)
            return
        rows = as_vector(rows)
        new = np.flatnonzero((rows < self.present.n_rows) & ~self.present.holds(rows))
        distinct, first = np.unique(rows[new], return_index=True)
        self._copy(array, new[first], distinct)
        self.present.add(distinct)

    def overwrite(self, rows: np.ndarray, array: DeviceArray) -> None:
        """Give those of these distinct rows that belong here their values in `array`, in a transfer of its own."""
        (places,) = (rows < self.present.n_rows).nonzero()
        with self._backend.context:
            self._backend.begin()
            self._copy(array, places, rows[places])
            self._backend.end()
        self._backend.drop_spent_buffers()

    def _copy(self, array: DeviceArray, places: np.ndarray, rows: np.ndarray) -> None:
        """Set these rows to `array[places]`."""
        parts = [(0, places, rows)] if len(rows) else []
        if len(self.cells) > 1:
            numbers, offsets = np.divmod(rows, self.rows_per_allocation)
            parts = [(number, places[some], offsets[some]) for number, some in groups(numbers)]
        for number, sources, targets in parts:
            gather = Gather(self._backend.indices(sources, targets), 0, len(sources), has_places=True)
            self._backend.copy_rows(self.cells[number][0], gather, array, array)

    def gathers(self, rows: np.ndarray, is_absent: np.ndarray, in_other: np.ndarray) -> list[tuple[int, Gather]]:
        """The kernels that put these rows together, each with its allocation. Any thread may ask.

        The first also takes the absent rows, from the rows `in_other` of another array. A launch of their own would
        take longer than a small copy.
        """
        if len(self.cells) <= 1:
            if len(in_other):
                rows = rows.copy()
                rows[is_absent] = -1 - in_other
            return [(0, Gather(self._backend.indices(rows), 0, len(rows)))]
        numbers, offsets = np.divmod(rows, self.rows_per_allocation)
        numbers[is_absent], offsets[is_absent] = numbers[~is_absent].min(), -1 - in_other
        return [
            (number, Gather(self._backend.indices(offsets[places], places), 0, len(places), has_places=True))
            for number, places in groups(numbers)
        ]
