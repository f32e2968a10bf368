"""Shuffled epochs for a Theano function, served with stock Ops."""

from __future__ import annotations

import contextlib
import sys
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence

import numpy as np

from gpuslab.array.sequences import Sequences
from gpuslab.columns.borrowed import are_as_noted
from gpuslab.columns.casts import narrowed
from gpuslab.common.sizes import Size
from gpuslab.device.backends.cpu import DeviceArray
from gpuslab.device.ledger import MemoryLimit, count_cells, ledger
from gpuslab.device.route import Route
from gpuslab.epochs.loop import Epochs
from gpuslab.errors import ArgumentError, RowIndexError, WrongTypeError
from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.datasets.failures import diagnosed
from gpuslab.graph.datasets.options import SharedOptions
from gpuslab.graph.estimate import stand_ins
from gpuslab.graph.estimate.forecast import forecast
from gpuslab.graph.feed.input import index_variable
from gpuslab.graph.feed.layout import STALE, FeedLayout, RowLayout
from gpuslab.graph.feed.sequence_layout import SequenceLayout
from gpuslab.graph.feed.stream import FeedStream
from gpuslab.graph.variable.shared import DatasetMethods
from gpuslab.io.prefetcher import Batch
from gpuslab.io.reads import read_samples
from gpuslab.io.workers import Task
from gpuslab.planning.slab_size import SMALL_BATCH_BYTES

if TYPE_CHECKING:
    from gpuslab.graph.estimate.report import Estimate

_NO_PIECE = (np.empty(0, np.int64), (), ())


class Feed(Epochs[Any]):
    __doc__ = f"""Epochs of batch indices. `batch[k]` is array k's batch number `index`, to be used in `givens`.

    >>> feed = gpuslab.Feed(np.ones((10, 3), "float32"), batch_size=4)
    >>> total = theano.function([feed.index], feed.batch[0].sum())
    >>> [float(total(i)) for i in feed]
    [12.0, 12.0, 6.0]

    {Epochs.__doc__}"""

    index: fw.TensorVariable
    batch: tuple[fw.TensorVariable, ...]
    slab: tuple[fw.TensorVariable, ...]  # each array's rows of all the batches that `slabs` last gave

    def _set_up(self, arrays: tuple[Any, ...]) -> None:
        count_cells()
        self._layout = self._make_layout(arrays)
        if any(each.need.row_bytes == 0 for each in self._layout.inputs):
            raise WrongTypeError("An array of this feed has empty rows. Leave it out.")
        self._ledger = ledger()
        self._generation = self._data_generation = -1  # the ledger's, when the stream and the data were last seen to
        self._n_batches = self._n_epoch_batches = len(self)  # the second is less where an epoch is resumed
        self._piece_batches = 1
        self._held = range(0)  # the indices of the present piece
        self._stream: FeedStream | None = None  # that it came from, which may have been closed
        self._piece: Any = _NO_PIECE  # its rows, its arrays and its loads on demand, as the stream's `take` gave them
        # Checkpoints' functions, which are called if the loop comes back from a range of `slabs`.
        self._at_range_end: set[Callable[[], None]] = set()
        self._build_graph()
        self._first_cell = self._first.container.storage

    def _make_layout(self, arrays: tuple[Any, ...]) -> FeedLayout:
        # A loaded array's dataset has the slab that its slices use too.
        datasets = [
            (isinstance(x, DatasetMethods) and x._dataset) or Dataset(column.view, MemoryLimit(), SharedOptions())
            for x, column in zip(arrays, self._columns)
        ]
        if not any(isinstance(array, Sequences) for array in arrays):
            transformed = self._transformed_example() if self._transform else None
            layout = RowLayout(self._columns, datasets, self._sampler, transformed)
            if self._augment:
                layout.crop_first(self._augment)
            return layout
        if self._transform:
            raise ArgumentError("A Feed pads sequences on the device, after any transform could run. Use batches.")
        return SequenceLayout(self._columns, datasets, self._sampler, self._time_major)

    def _transformed_example(self) -> list[np.ndarray]:
        """The transform's results for one batch. The graph needs their dtypes and ranks now."""
        rows = np.arange(min(self._sampler.batch_size, self._columns[0].shape[0]))
        batch, finish = Batch(0, 0, rows, [read_samples(column, rows) for column in self._columns]), self._finisher()
        assert finish is not None
        Task([partial(finish, batch)]).wait()
        return list(batch.arrays)

    def _build_graph(self) -> None:
        self.index = index_variable()
        self._first = fw.shared(np.int64(0), name="gpuslab first batch")
        self.index.tag.gpuslab_stand_in = self._first.tag.gpuslab_stand_in = stand_ins.zero
        with fw.without_test_values():
            self.batch, self.slab = self._layout.expressions(self.index, self._first)
        if fw.computes_test_values():
            self.index.tag.test_value = 0
            for k, (each, *variables) in enumerate(zip(self._layout.inputs, self.batch, self.slab)):
                shape = each.variable.tag.gpuslab_stand_in(self._layout.largest_rows, ())
                shape = (shape[0], *self._layout.finished_shape(k, tuple(shape[1:])))
                for variable in variables:
                    variable.tag.test_value = np.zeros(shape, variable.dtype)

    def _take(self) -> tuple[int, int]:
        """The next index. Indices go on counting from epoch to epoch, so that an old one never means other rows."""
        return self._hand_out(1).start, 1

    def slabs(self) -> Iterator[range]:
        """An epoch as ranges of indices. All of a range are on the device until the next range is asked for."""

        def take() -> tuple[range, int]:
            if self._next_index() in self._held[1:]:
                self._forget()  # `slab` must begin with the first batch of the range
            indices = self._hand_out(sys.maxsize)
            return indices, len(indices)

        for indices in self._pass(take):
            self._at_range_end.clear()
            yield indices
            while self._at_range_end:
                self._at_range_end.pop()()

    def rows(self, index: int) -> np.ndarray:
        """The dataset's row numbers in this batch."""
        if int(index) not in self._held:
            raise RowIndexError(STALE)
        start = (int(index) - self._held.start) * self._sampler.batch_size
        return self._piece[0][start : start + self._sampler.batch_size].copy()

    def check(self, fn: fw.Function, *examples: object, memory: Size | None = None) -> Estimate:
        """Estimate `fn` on the worst batch of any epoch, and raise a MemoryError now if that won't fit.

        The error names the `batch_size`, or for sequences the `max_tokens`, that fits, and has it as an attribute of
        that name. `examples` and `memory` are as for `max_batch_size`.
        """
        return self._layout.check(fn, examples, memory)

    def close(self) -> None:
        super().close()
        self._layout.close()

    def _next_index(self) -> int:
        return self._position.epoch * self._n_batches + self._position.batch

    def _hand_out(self, most: int) -> range:
        """Show the function some batches from the next one on, as their arrays are now. Gives their indices."""
        changes, epoch, number = self._changes, self._position.epoch, self._position.batch
        index = epoch * self._n_batches + number
        if changes.flags and not are_as_noted(changes.flags):
            self._forget()
        while True:
            if index not in self._held:
                self._refill(index)
            indices = range(index, self._held.stop)[:most]
            if self._piece[2]:
                self._read_on_demand(indices)
            if not (changes.compared and any(changes.finds_change(epoch, number + k) for k in range(len(indices)))):
                return indices
            self._forget()

    @diagnosed
    def _refill(self, index: int) -> None:
        self._held, self._piece = range(0), _NO_PIECE
        for each in self._layout.inputs:
            each.cell[0] = each.nothing
        # A transform may call a function on a dataset, and this thread waits for it. It uses no slab itself.
        with contextlib.nullcontext() if self._transform else self._ledger.lock:
            is_settled = self._readers and self._generation == self._ledger.generation
            stream = self._stream if self._stream and is_settled else self._settle()
            self._piece = _, arrays, on_demand = stream.take()
        if not on_demand:
            self._show(index, arrays)
        n_left = self._n_epoch_batches - self._position.batch
        self._held = range(index, index + (n_left if n_left < self._piece_batches else self._piece_batches))

    @diagnosed
    def _read_on_demand(self, indices: range) -> None:
        """Read the writable arrays' rows of these batches, and show those batches alone."""
        assert self._stream is not None
        for each in self._layout.inputs:
            each.cell[0] = each.nothing
        (rows, arrays, loads), first = self._piece, self._held.start
        arrays = self._stream.batches_now(rows, arrays, loads, indices.start - first, indices.stop - first)
        self._show(indices.start, arrays)

    def _show(self, index: int, arrays: list[list[DeviceArray]]) -> None:
        """Point the variables at each route's arrays, which begin with this batch."""
        k = 0
        for of_route in arrays:
            for array in of_route:
                self._layout.inputs[k].cell[0], k = array, k + 1
        self._first_cell[0] = np.array(index, np.int64)

    def _settle(self) -> FeedStream:
        """The stream, with room made for it. That holds until the epoch ends or the ledger's generation does."""
        forecast().tell_ledger()
        if self._readers and self._stream:
            for each in self._layout.inputs:
                each.take_room()
            for dataset, route in zip(self._layout.datasets, () if self._transform else self._stream.all_routes):
                if route.keeps_rows and (slab := dataset.slab(route.backend)):
                    slab.settle()
            if self._stream.is_outdated:
                self._forget()
        self._stream = stream = self._reader(self._start)
        piece_bytes = sum(each.need.nbytes for each in self._layout.inputs)
        stream.sends_ahead = stream.works_ahead and self._ledger.may_upload_ahead(piece_bytes)
        # A plain loop's next epoch may never come, so its first piece is uploaded only where the wait would show.
        stream.horizon.crosses_epochs = stream.sends_ahead and piece_bytes >= SMALL_BATCH_BYTES
        stream.horizon.epoch = self._last_epoch_to_read()
        self._n_epoch_batches, self._generation = self._sampler.n_batches(self._position), self._ledger.generation
        return stream

    def _require_same_data(self) -> None:
        if self._data_generation != self._ledger.generation:  # which `set_value` raises
            super()._require_same_data()
            self._data_generation = self._ledger.generation

    def _begin_loop(self, is_stepping: bool) -> None:
        super()._begin_loop(is_stepping)
        self._generation = -1

    def _end_epoch(self) -> None:
        super()._end_epoch()
        self._give_way()

    def _forget(self) -> None:
        super()._forget()
        self._held, self._piece, self._stream = range(0), _NO_PIECE, None
        for each in self._layout.inputs:
            each.cell[0] = each.nothing
        self._give_way()

    def _give_way(self) -> None:
        self._generation = -1
        for each in self._layout.inputs:
            each.give_way()

    def _start(self) -> FeedStream:
        most_batches = 1 if self._transform and self._changes.has_given_up_comparing else len(self)
        self._piece_batches = self._layout.size_pieces(most_batches)
        for each in self._layout.inputs:
            each.take_room()
        transform = self._finisher()
        on_demand = self._changes.prepare(has_transform=transform is not None)
        layout = self._layout
        if transform:
            expected = [(each.need.row_shape, each.need.dtype.name) for each in layout.arrivals]
            stored = [[c.dtype for c in layout.columns] if each.backend.is_gpu else [] for each in layout.arrivals]
            transform = self._changes.remembering(partial(_conform, transform, expected, stored))
        routes = [Route(None, each.slots) for each in layout.arrivals] if transform else layout.routes()
        columns = self._columns if transform else layout.columns
        return FeedStream(
            routes, columns, on_demand, transform, self._sampler, self._position, self._piece_batches, layout.cropping
        )


def _conform(
    transform: Callable[[Batch], None],
    expected: Sequence[tuple[tuple[int, ...], str]],
    stored: Sequence[Sequence[np.dtype]],
    batch: Batch,
) -> None:
    """Transform a batch, and make each result ready for the bus, in one of its `stored` dtypes if that holds it."""
    transform(batch)
    if (found := [(array.shape[1:], array.dtype.name) for array in batch.arrays]) != expected:
        raise WrongTypeError(
            f"transform must give the same row shapes and dtypes for every batch of a Feed. It gave {expected} "
            f"at first, and then {found}."
        )
    batch.arrays = list(map(narrowed, batch.arrays, stored))
