"""Shuffled epochs for a Theano function, served with stock Ops."""

from __future__ import annotations

import contextlib
import sys
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence

import numpy as np

from gpuslab.common.row_set import RowSet
from gpuslab.common.sizes import Size, format_size
from gpuslab.device.feed_variable import FeedVariable
from gpuslab.device.ledger import Allowance, ledger
from gpuslab.device.slab import Slab
from gpuslab.device.uploader import Piece, Target, Uploader
from gpuslab.device.window_slab import WindowSlab
from gpuslab.errors import ArgumentError, RowIndexError, TooLargeError, WrongTypeError
from gpuslab.framework import choose, fw
from gpuslab.graph.cells import count_cells
from gpuslab.graph.dataset import Dataset
from gpuslab.graph.estimate import stand_ins
from gpuslab.graph.estimate.forecast import forecast
from gpuslab.graph.failures import diagnosed
from gpuslab.graph.index_variable import index_variable
from gpuslab.graph.manners import Manners
from gpuslab.graph.variable import DatasetVariable
from gpuslab.io.prefetcher import Batch
from gpuslab.io.reads import read_samples
from gpuslab.io.workers import Task
from gpuslab.loader.epoch_reads import epoch_reads
from gpuslab.loader.epochs import Epochs
from gpuslab.loader.sequences import Sequences
from gpuslab.planning.slab_size import SMALL_BATCH_BYTES, batches_per_piece
from gpuslab.sampling.epoch_sampler import Position, Sampler

if TYPE_CHECKING:
    from gpuslab.graph.estimate.report import Estimate

STALE = "This batch index is not in the feed's slab. Use each index inside the loop that gave it; do not collect them."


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

    def __new__(cls, *arrays: Any, **options: Any) -> Feed:
        from gpuslab.graph.sequence_feed import SequenceFeed

        is_ragged = cls is Feed and any(isinstance(array, Sequences) for array in arrays)
        return super().__new__(SequenceFeed if is_ragged else cls)

    def _set_up(self, arrays: tuple[Any, ...]) -> None:
        count_cells()
        self._narrow_columns = [column.narrowest() for column in self._columns]
        # A loaded array's dataset has the slab that its slices use too.
        self._datasets = [
            x._dataset if isinstance(x, DatasetVariable) else Dataset(column.view, Allowance(), Manners())
            for x, column in zip(arrays, self._columns)
        ]
        self._inputs, dtypes = self._make_inputs()
        if any(each.need.row_bytes == 0 for each in self._inputs):
            raise WrongTypeError("An array of this feed has empty rows. Leave it out.")
        self._slabs: list[Slab | WindowSlab | None] = []
        self._resident: list[RowSet | None] = []  # of each slab, when the uploader began
        self._uploaded: list[int] = []  # the numbers of the arrays that it reads
        self._n_batches, self._piece_batches = len(self), 1
        self._held, self._held_rows = range(0), np.empty(0, np.int64)
        self._build_graph(dtypes)

    def _make_inputs(self) -> tuple[list[FeedVariable], list[np.dtype]]:
        """With the dtypes that the graph is to see."""
        if self._transform:
            examples, allowance = self._transformed_example(), self._datasets[0].allowance
            inputs = [FeedVariable(a.shape[1:], np.dtype(a.dtype.name), allowance) for a in examples]
            return inputs, [array.dtype for array in examples]
        inputs = [FeedVariable(c.shape[1:], c.dtype, d.allowance) for c, d in zip(self._narrow_columns, self._datasets)]
        return inputs, [column.dtype for column in self._columns]

    def _transformed_example(self) -> list[np.ndarray]:
        """The graph needs dtypes and ranks now, and only running the transform tells them."""
        rows = np.arange(min(self._sampler.batch_size, self._columns[0].shape[0]))
        batch, finish = Batch(0, 0, rows, [read_samples(column, rows) for column in self._columns]), self._finisher()
        assert finish is not None
        Task([partial(finish, batch)]).wait()
        return list(batch.arrays)

    def _build_graph(self, dtypes: list[np.dtype]) -> None:
        self.index = index_variable()
        self._first = fw.core.shared(np.int64(0), name="gpuslab first batch")
        self.index.tag.gpuslab_stand_in = self._first.tag.gpuslab_stand_in = stand_ins.zero
        with fw.without_test_values():
            self.batch, self.slab = self._expressions(dtypes)
        if fw.computes_test_values():
            self.index.tag.test_value = 0
            for each, *variables in zip(self._inputs, self.batch, self.slab):
                shape = each.variable.tag.gpuslab_stand_in(self._largest_rows, ())
                for variable in variables:
                    variable.tag.test_value = np.zeros(shape, variable.dtype)

    @property
    def _largest_rows(self) -> int:
        return min(self._sampler.batch_size, self._sampler.n_rows(Position()))

    def _expressions(self, dtypes: list[np.dtype]) -> tuple[tuple[fw.TensorVariable, ...], ...]:
        size = fw.core.shared(np.int64(self._sampler.batch_size), name="gpuslab batch size")
        size.tag.gpuslab_stand_in = stand_ins.BatchSize(self._largest_rows)
        piece = batches_per_piece(self._largest_rows * sum(i.need.row_bytes for i in self._inputs), sys.maxsize)
        start, batch, slab = (self.index - self._first) * size, [], []
        for each, dtype in zip(self._inputs, dtypes):
            shape = stand_ins.Staged(min(piece, len(self)) * self._largest_rows, each.need.row_shape)
            each.variable.tag.gpuslab_stand_in = shape
            rows = fw.T.as_tensor_variable(each.variable)
            checked_start = fw.Assert(STALE)(start, start >= 0, start < rows.shape[0])
            batch.append(fw.T.cast(rows[checked_start : checked_start + size], dtype.name))
            slab.append(fw.T.cast(rows, dtype.name))
        return tuple(batch), tuple(slab)

    def _take(self) -> tuple[int, int]:
        """Indices go on counting from epoch to epoch, so that an old one can never mean other rows."""
        return self._upcoming(1).start, 1

    def slabs(self) -> Iterator[range]:
        """An epoch as ranges of indices. All of a range are on the device until the next range is asked for."""

        def take() -> tuple[range, int]:
            if self._next_index() in self._held[1:]:
                self._forget()  # `slab` must begin with the first batch of the range
            indices = self._upcoming(sys.maxsize)
            return indices, len(indices)

        return self._pass(take)

    def rows(self, index: int) -> np.ndarray:
        """The dataset's row numbers in this batch."""
        if int(index) not in self._held:
            raise RowIndexError(STALE)
        start = (int(index) - self._held.start) * self._sampler.batch_size
        return self._held_rows[start : start + self._sampler.batch_size].copy()

    def check(self, fn: Any, *examples: Any, memory: Size | None = None) -> Estimate:
        """Estimate `fn` on the worst batch of any epoch, and raise a MemoryError now if that won't fit.

        The error names the `batch_size`, or for sequences the `max_tokens`, that fits, and has it as an attribute of
        that name. `examples` and `memory` are as for `max_batch_size`.
        """
        worst = estimates().estimate_call(fn, examples)
        if estimates().fit_test(memory)(worst):
            return worst
        fitting = estimates().max_batch_size(fn, *examples, memory=memory)
        error = TooLargeError(
            f"A batch of {self._largest_rows:,} rows needs {format_size(worst.peak_bytes)}, and "
            f"{estimates().describe_memory(memory)}. Use batch_size={fitting}.\n\n{worst}"
        )
        vars(error)["batch_size"] = fitting
        raise error

    def close(self) -> None:
        super().close()
        for each in self._inputs:
            each.close()
        self._narrow_columns, self._datasets, self._slabs, self._inputs = [], [], [], []

    def _next_index(self) -> int:
        return self._position.epoch * self._n_batches + self._position.batch

    def _upcoming(self, most: int) -> range:
        """Some indices on the device from the next one on, after a refill if there is none or they are outdated."""
        index, size = self._next_index(), self._sampler.batch_size
        while True:
            if index not in self._held:
                # A transform may call a function on a dataset, and this thread waits for it. It uses no slab itself.
                with contextlib.nullcontext() if self._transform else ledger().lock:
                    self._refill(index)
            indices, start = range(index, self._held.stop)[:most], (index - self._held.start) * size
            if not self._changes.finds_change(self._held_rows[start : start + len(indices) * size]):
                return indices
            self._forget()

    @diagnosed
    def _refill(self, index: int) -> None:
        self._hide()
        forecast().tell_ledger()
        if self._readers and self._uploader_is_outdated():
            self._forget()
        uploader, position = self._reader(self._start), self._position
        n_left = self._sampler.n_batches(position) - position.batch
        piece_bytes = sum(each.need.nbytes for each in self._inputs)
        # A plain loop's next epoch may never come, so its first piece is uploaded only where the wait would show.
        is_wanted = self._is_stepping or n_left > self._piece_batches or piece_bytes >= SMALL_BATCH_BYTES
        is_wanted = is_wanted and not self._changes.reads_on_demand
        piece = uploader.take(self._last_epoch_to_read(), is_wanted and ledger().may_upload_ahead(piece_bytes))
        for each, array in zip(self._inputs, self._arrays_of(piece)):
            each.show(array)
        self._first.container.storage[0] = np.array(index, np.int64)
        self._held, self._held_rows = range(index, index + min(self._piece_batches, n_left)), piece.rows

    def _arrays_of(self, piece: Piece) -> list[Any]:
        """For each input."""
        if not any(self._slabs):
            return list(piece.arrays)
        uploaded, none = dict(zip(self._uploaded, piece.arrays)), np.zeros(len(piece.rows), bool)
        return [
            slab.assemble(piece.rows, piece.is_uploaded if k in uploaded else none, uploaded.get(k))
            if slab
            else uploaded[k]
            for k, slab in enumerate(self._slabs)
        ]

    def _hide(self) -> None:
        self._held = range(0)
        for each in self._inputs:
            each.hide()

    def _end_epoch(self) -> None:
        super()._end_epoch()
        for each in self._inputs:
            each.give_way()

    def _forget(self) -> None:
        super()._forget()
        self._hide()

    def _uploader_is_outdated(self) -> bool:
        """Whether a slab has lost its rows, or an array that the uploader reads has become resident."""
        resident = self._resident_rows()
        has_arrived = any(self._is_resident(resident[k]) for k in self._uploaded)
        return has_arrived or any(now is not then for now, then in zip(resident, self._resident))

    def _resident_rows(self) -> list[RowSet | None]:
        return [slab.resident_rows() if slab else None for slab in self._slabs]

    def _is_resident(self, rows: RowSet | None) -> bool:
        return rows is not None and rows.holds_all_of(self._columns[0].shape[0])

    def _start(self) -> Uploader:
        self._size_pieces()
        for each in self._inputs:
            each.make_room()
        self._slabs = self._choose_slabs()
        draws = self._sampler.order.draws
        for slab in filter(None, self._slabs):
            slab.drop_outdated_rows()
            if draws and draws.edges is not None:  # by weight, some rows would stay absent for ever
                with contextlib.suppress(ArgumentError):  # a value that the dtype can't hold may have no weight
                    slab.fill()
        self._resident = self._resident_rows()
        self._uploaded = [k for k, rows in enumerate(self._resident) if not self._is_resident(rows)]
        sampler, position, targets = self._sampler, self._position, self._targets()
        sizes = _piece_sizes(sampler, position, self._piece_batches)
        if transform := self._finisher():
            watched, on_demand = self._changes.prepare(self._columns)
            requests, plan = epoch_reads(self._columns, sampler, position, sampler.batch_size, has_transform=True)
            finish = partial(
                _conform, transform, [(each.need.row_shape, each.need.dtype.name) for each in self._inputs]
            )
            return Uploader(watched, targets, requests, plan.with_on_demand(on_demand), sizes, None, finish)
        uploaded, watches = self._uploaded, {k: slab.watch for k, slab in enumerate(self._slabs) if slab}
        watched, on_demand = self._changes.prepare(self._narrow_columns, watches)
        columns = [self._narrow_columns[k] for k in uploaded] or self._narrow_columns
        piece_rows = self._piece_batches * sampler.batch_size
        requests, plan = epoch_reads(columns, sampler, position, piece_rows, has_transform=False)
        plan = plan.with_on_demand([uploaded.index(k) for k in on_demand])
        plan = plan if uploaded else plan._replace(methods=[], wanted_bytes=0, held_bytes=0)
        resident = [self._resident[k] or RowSet(0) for k in uploaded]
        return Uploader([watched[k] for k in uploaded], [targets[k] for k in uploaded], requests, plan, sizes, resident)

    def _choose_slabs(self) -> list[Slab | WindowSlab | None]:
        """For each array that is uploaded. Only rows as they are stored can stay on the device."""
        if self._transform:
            return [None] * len(self._inputs)
        pairs = enumerate(zip(self._datasets, self._inputs))
        slabs = [dataset.slab(each.backend) if self._changes.may_stay(k) else None for k, (dataset, each) in pairs]
        return [slab if slab and (self._keeps_a_part or slab.fits()) else None for slab in slabs]

    @property
    def _keeps_a_part(self) -> bool:
        """Whether the first rows of an array that doesn't fit are worth keeping."""
        order = self._sampler.order
        if order.subset is not None or not order.shuffle:
            return order.subset is None and self._sampler.world == 1
        return ledger().device.is_gpu  # the CPU has no bus to spare

    def _targets(self) -> list[Target]:
        return [Target(each.backend, each.need.n_rows) for each in self._inputs]

    def _bytes_and_limits(self, n_rows: Sequence[int]) -> list[tuple[int, int]]:
        """What this many rows of each input take, and what they may: first together, then input by input."""
        sizes = [n * each.need.row_bytes for n, each in zip(n_rows, self._inputs)]
        return [(sum(sizes), ledger().budget()), *zip(sizes, (each.largest_request for each in self._inputs))]

    def _size_pieces(self) -> None:
        batch_rows = self._largest_rows
        limits = self._bytes_and_limits([batch_rows] * len(self._inputs))
        for needed, limit in limits:
            if needed > limit:
                raise TooLargeError(
                    f"A batch of {batch_rows:,} rows takes {format_size(needed)}; the budget is {format_size(limit)}. "
                    f"Use a batch_size of at most {batch_rows * limit // needed:,}, or raise the budget with "
                    "gpuslab.configure(memory=...)."
                )
        most_batches = 1 if self._changes.reads_on_demand else len(self)
        self._piece_batches = min(most_batches, *(batches_per_piece(needed, limit) for needed, limit in limits))
        for each in self._inputs:
            each.resize(self._piece_batches * batch_rows)


def _piece_sizes(sampler: Sampler, position: Position, piece_batches: int) -> Iterator[int]:
    for here in position.onwards():
        rows_before, last = sampler.rows_before(here), sampler.n_batches(here)
        for batch in range(here.batch, last, piece_batches):
            yield rows_before(min(batch + piece_batches, last)) - rows_before(batch)


def _conform(transform: Callable[[Batch], None], expected: Sequence[tuple[tuple[int, ...], str]], batch: Batch) -> None:
    transform(batch)
    if (found := [(array.shape[1:], array.dtype.name) for array in batch.arrays]) != expected:
        raise WrongTypeError(
            f"transform must give the same row shapes and dtypes for every batch of a Feed. It gave {expected} "
            f"at first, and then {found}."
        )
    batch.arrays = [np.require(array, array.dtype.name, ["C", "A"]) for array in batch.arrays]


def estimates() -> Any:
    choose("feed.check", among=("theano",))
    from gpuslab.graph.estimate import functions

    return functions
