"""The data behind a variable: what `set_value` swaps, and what compiled functions keep hold of."""

from __future__ import annotations

import collections
import functools
import sys
import weakref
from typing import Any, Protocol, Sequence

import numpy as np

from gpuslab.array.indexing import read_to_ram
from gpuslab.common import counters, settings
from gpuslab.common.rows import Rows
from gpuslab.device.backends.choice import backend_for
from gpuslab.device.backends.cpu import CPU, Backend, DeviceArray
from gpuslab.device.ledger import MemoryLimit, count_cells, ledger
from gpuslab.device.limits import require_whole_fits
from gpuslab.device.published import Published, Run
from gpuslab.device.slab import Slab
from gpuslab.errors import TooLargeError
from gpuslab.framework import fw
from gpuslab.graph.datasets.failures import diagnosed
from gpuslab.graph.datasets.options import SharedOptions
from gpuslab.graph.datasets.table import Table
from gpuslab.io.reads import read_rows
from gpuslab.pickles import stable_name
from gpuslab.sampling.detectors import LongerVector, unknown
from gpuslab.sources.derived.windows import Windows
from gpuslab.sources.view import View


class Handle:
    """A weak reference to a dataset that pickles as the dataset.

    Theano's optimizer keeps every Op that it has seen for ever, so the Ops of a compiled graph hold only this.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._reference = weakref.ref(dataset)

    @property
    def dataset(self) -> Dataset:
        dataset = self._reference()
        assert dataset is not None, "the function's graph keeps its datasets alive"
        return dataset

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self.dataset, "handle")

    def __repr__(self) -> str:
        return str(self._reference())


class KeptStatistic(Protocol):
    """A result of a pass, which is kept until the data changes."""

    def forget(self) -> None: ...


@stable_name
class Dataset:
    """The data behind a variable: a view, or a constant slice of a parent dataset.

    A slice follows its parent until it is given a view of its own.
    """

    def __init__(
        self,
        view: View | None,
        memory_limit: MemoryLimit,
        shared_options: SharedOptions,
        parent: Dataset | None = None,
        index: Sequence[slice | int] = (),
    ) -> None:
        self.__setstate__((view, memory_limit, shared_options, parent, index))
        self._follow_private_copy()

    def __getstate__(self) -> tuple[Any, ...]:
        return self.own_view, self.memory_limit, self.shared_options, self.parent, self.index

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.own_view, self.memory_limit, self.shared_options, self.parent, self.index = state
        if isinstance(state[2], bool):  # the first release kept only whether `load` was given a dtype
            self.shared_options = SharedOptions(allow_downcast=state[2] or None)
        self._view: View | None = self.own_view
        self.handle = Handle(self)
        self.table: Table | None = None
        self._slabs: dict[Backend, Slab] = {}
        self.published: dict[Backend, Published] = collections.defaultdict(Published)
        self._slices: weakref.WeakSet[Dataset] = weakref.WeakSet()
        self.statistics: weakref.WeakSet[KeptStatistic] = weakref.WeakSet()
        if self.parent is not None:
            self.parent._slices.add(self)

    def sliced(self, index: Sequence[slice | int]) -> Dataset:
        return Dataset(None, self.memory_limit, self.shared_options, self, index)

    @property
    def root(self) -> Dataset:
        """The dataset whose `set_value` this one follows: itself, or an ancestor."""
        return self if self.own_view else self.parent.root

    @property
    def view(self) -> View:
        if self._view is None:
            self._view = self.parent.view.sliced(self.index)
        return self._view

    @property
    def configured_limit(self) -> int | None:
        return min(filter(None, (settings.memory(), self.memory_limit.limit)), default=None)

    @property
    def backend(self) -> Backend:
        """The back end of its batches."""
        return CPU if self.shared_options.on_host else backend_for(self.view.dtype)

    def swap(self, view: View, table: Table | None = None) -> None:
        """Give it other data, which its slices and its slabs follow."""
        self.own_view, self.table = view, table
        self._refresh()
        self._follow_private_copy()
        ledger().invalidate()  # so that feeds look too

    def _follow_private_copy(self) -> None:
        """Have a borrowed private copy swap its array in at its first write. Until then it is read from storage."""
        view, reference = self.own_view, weakref.ref(self)
        if view and view.borrower and not view.borrower.follow and view.axes == view.borrower.axes:
            view.borrower.follow = functools.partial(_follow, reference, weakref.ref(view))

    def forget_statistics(self) -> None:
        """Drop the results that are kept of it and of its slices."""
        for statistic in list(self.statistics):
            statistic.forget()
        for dataset in list(self._slices):
            dataset.forget_statistics()

    def forget_resident_rows(self) -> None:
        for slab in list(self._slabs.values()):
            slab.forget_rows()

    def _refresh(self) -> None:
        self._view = self.own_view
        for statistic in list(self.statistics):
            statistic.forget()
        for published in self.published.values():
            published.run = None
        try:
            for slab in list(self._slabs.values()):
                slab.swap(self.view, self.table is not None)
        except IndexError:  # this slice's columns are gone; as in Theano, that is an error only if it is used
            self._slabs.clear()
        for dataset in list(self._slices):
            if dataset.own_view is None:
                dataset._refresh()

    @diagnosed
    def lend(self, backend: Backend, rows: range, is_awaited_later: bool = False) -> DeviceArray:
        """Consecutive rows that aren't published. They must not be written to."""
        if not backend.is_gpu and (batch := self._lend_in_place(rows)) is not None:
            return batch
        slab = self._slabs[backend] if backend in self._slabs else self.slab(backend)
        if slab and rows and self.view.row_bytes:
            try:
                return slab.lend(rows.start, rows.stop, is_awaited_later)
            except TooLargeError as refusal:
                return self._beyond_the_budget(backend, rows, refusal)
        return self.fetch(backend, rows)

    def _lend_in_place(self, rows: range) -> np.ndarray | None:
        """These rows as a slice of the user's ndarray, for the CPU. None for other data."""
        array, row_bytes = self.view.plain_array, self.view.row_bytes
        if array is None or not (array.size and array.flags.c_contiguous and array.flags.aligned):
            return None
        limit = self.configured_limit if self._needs_slab(CPU) else None
        published, n_rows, most_rows = self.published[CPU], len(array), limit // row_bytes if limit else sys.maxsize
        terms = ledger(), ledger().generation, [0, 0]
        published.run = Run(array, 0, n_rows, n_rows, most_rows, *terms, totals=counters.totals(), row_bytes=row_bytes)
        return published.hit(rows.start, rows.stop)

    @diagnosed
    def foreseen(self, backend: Backend, index: np.ndarray) -> DeviceArray | None:
        """A copy of the rows with these numbers, if they have been read ahead. Else None."""
        return self._slabs[backend].foreseen(index) if backend in self._slabs else None

    @diagnosed
    def fetch(self, backend: Backend, rows: Rows, longer_vector: LongerVector = unknown) -> DeviceArray:
        """A copy of these rows."""
        slab = self._slabs.get(backend) or self.slab(backend)
        if len(rows) == 0:  # as a slice, since BLAS refuses the strides of an array that was made empty
            return backend.empty((1, *self.view.shape[1:]), self.view.dtype)[:0]
        try:
            return slab.fetch(rows, longer_vector) if slab else read_rows(self.view, rows)
        except TooLargeError as refusal:
            return self._beyond_the_budget(backend, rows, refusal)

    def _beyond_the_budget(self, backend: Backend, rows: Rows, refusal: TooLargeError) -> DeviceArray:
        """A batch that the slab refuses. Under gpuslab.auto it need only fit the device, as on plain Theano."""
        nbytes = len(rows) * self.view.row_bytes
        if not self.shared_options.is_automatic or nbytes > ledger().free_without_slabs():
            raise refusal
        ledger().reserve(nbytes)
        values = read_to_ram(self.view, rows)
        return fw.uploaded(values) if backend.is_gpu else values

    @diagnosed
    def whole(self, backend: Backend, companions: Sequence[Dataset], needed_by: str) -> DeviceArray:
        """All rows, which must not be written to. `companions` are needed whole with it, by the Op `needed_by`."""
        slab, array, others = self.slab(backend), self.view.plain_array, [other.view for other in companions]
        if slab and (backend.is_gpu or array is None):
            return slab.whole(others, needed_by)
        if slab:
            require_whole_fits(self.view, ledger().limit(self.memory_limit), others, needed_by)
        return read_to_ram(self.view, range(self.view.shape[0])) if array is None else np.require(array, None, "A")

    def whole_on_host(self, view: View) -> np.ndarray:
        """All its values as an ndarray, for a graph that no rewrite has seen."""
        if self._needs_slab(CPU):
            require_whole_fits(view, ledger().limit(self.memory_limit))
        return read_rows(view, range(view.shape[0]))

    def slab(self, backend: Backend) -> Slab | None:
        """Its slab on a back end, if it needs one. From the first call on, that counts when the budget is divided."""
        if not self._needs_slab(backend):
            self._slabs.pop(backend, None)
        elif backend not in self._slabs:
            count_cells()
            self._slabs[backend] = Slab(
                self.view, backend, self.memory_limit, self.published[backend], self.table is not None
            )
        return self._slabs.get(backend)

    def _needs_slab(self, backend: Backend) -> bool:
        """Whether rows go through a slab. On the CPU an ndarray is used where it lies, unless there is a budget."""
        if self.shared_options.on_host and not backend.is_gpu and backend_for().is_gpu:  # the budget is the card's
            return False
        is_at_hand = self.view.plain_array is not None or (isinstance(self.view.source, Windows) and self.view.in_ram)
        return backend.is_gpu or not is_at_hand or self.configured_limit is not None

    def __str__(self) -> str:
        return (self.own_view.source.name if self.own_view else str(self.parent))[-60:]


def _follow(reference: weakref.ref[Dataset], lazy: weakref.ref[View], real: View) -> None:
    if (dataset := reference()) is not None and dataset.own_view is lazy():
        dataset.swap(real.astype(dataset.view.dtype))
