"""The rows that stay on the device."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

import numpy as np

from gpuslab.common import counters
from gpuslab.common.row_set import RowSet
from gpuslab.common.rows import groups
from gpuslab.device.backend import Backend
from gpuslab.device.ledger import Need
from gpuslab.planning.slab_size import SlabPlan


class ResidentRows:
    """Room for a dataset's first rows, allocated once. `present` are those that have arrived.

    It is one `theano.shared` variable, or several where a single allocation would be too large.
    """

    def __init__(self, backend: Backend, need: Need, plan: SlabPlan) -> None:
        self._backend, self._step = backend, plan.rows_per_allocation
        self.present = RowSet(plan.resident_rows)
        self._variables: list[Any] = []
        try:
            for start in range(0, plan.resident_rows, self._step):
                shape = (min(self._step, plan.resident_rows - start), *need.row_shape)
                self._variables.append(backend.as_shared(backend.allocate(shape, need.dtype)))
                counters.totals().device_allocations += 1
        except BaseException:
            self.close()
            backend.free_unused()
            raise

    def close(self) -> None:
        while self._variables:  # a variable may be in a cycle, which would keep the memory until a collection
            self._variables.pop().container.storage[0] = None

    def views(self, start: int, stop: int) -> Iterator[Any]:
        """These rows, as one view for each allocation that they lie in."""
        while start < stop:
            number, offset = divmod(start, self._step)
            count = min(stop - start, self._step - offset)
            yield self._array(number)[offset : offset + count]
            start += count

    def write(self, start: int, values: Any, from_host: bool) -> None:
        """Keep those of these consecutive rows that belong here."""
        stop, done = min(start + len(values), self.present.n_rows), 0
        for view in self.views(start, stop):
            if from_host:
                self._backend.wait(self._backend.upload(view, values[done : done + len(view)]))
            else:
                view[...] = values[done : done + len(view)]
            done += len(view)
        if done:
            self.present.add_run(start, stop)

    def scatter(self, rows: np.ndarray, source: Any) -> None:
        """Keep those of these rows that belong here and are absent. `source` holds them all, on the device."""
        new = np.flatnonzero((rows < self.present.n_rows) & ~self.present.holds(rows))
        distinct, first = np.unique(rows[new], return_index=True)
        for number, positions, offsets in self._by_allocation(distinct):
            self._backend.copy_rows(self._array(number), offsets, source, new[first[positions]])
        self.present.add(distinct)

    def gather(self, rows: np.ndarray, destination: Any, is_uploaded: np.ndarray, uploaded: Any) -> None:
        """`destination[...] = self[rows]`, on the device, but with `uploaded` for the rows that it holds."""
        own = np.flatnonzero(~is_uploaded)
        for number, positions, offsets in self._by_allocation(rows[own]):
            to = own[positions]
            if uploaded is not None:  # in the same launch, which would take longer than a small copy
                numbers = -np.cumsum(is_uploaded)
                numbers[to] = offsets
                to = np.union1d(to, np.flatnonzero(is_uploaded)) if len(to) < len(own) else np.arange(len(rows))
                offsets = numbers[to]
            self._backend.copy_rows(destination, to, self._array(number), offsets, uploaded)
            uploaded = None

    def _array(self, number: int) -> Any:
        return self._variables[number].container.storage[0]  # get_value would download it

    def _by_allocation(self, rows: np.ndarray) -> Iterable[tuple[int, Any, np.ndarray]]:
        if len(self._variables) == 1 and len(rows):
            return [(0, slice(None), rows)]
        numbers, offsets = np.divmod(rows, self._step)
        return [(number, positions, offsets[positions]) for number, positions in groups(numbers)]
