"""How a feed's batches lie on the device, and how the graph finds one of them."""

from __future__ import annotations

import abc
import sys
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Sequence, Tuple, cast

import numpy as np

from gpuslab.columns.column import Column
from gpuslab.columns.kinds import column_of
from gpuslab.common.sizes import Size, format_size
from gpuslab.device.arithmetic import widener
from gpuslab.device.backends.cpu import CPU, HostArray
from gpuslab.device.ledger import ledger
from gpuslab.device.route import Route, array_of
from gpuslab.errors import TooLargeError
from gpuslab.framework import fw, require_estimates
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.estimate import stand_ins
from gpuslab.graph.feed.input import FeedInput
from gpuslab.graph.feed.stream import Cropping
from gpuslab.graph.ops.widening import widened
from gpuslab.planning.slab_size import batches_per_piece
from gpuslab.sampling.crops import RandomCrop, cropped_shape
from gpuslab.sampling.epoch_sampler import Position, Sampler
from gpuslab.sources.derived.bus import Widening, for_the_bus
from gpuslab.sources.view import View

if TYPE_CHECKING:
    from gpuslab.graph.estimate.report import Estimate

Expressions = Tuple[fw.TensorVariable, ...]

STALE = "This batch index is not in the feed's slab. Use each index inside the loop that gave it; do not collect them."


class FeedLayout(abc.ABC):
    """The part of a feed that depends on whether its samples are rows or sequences.

    Attributes:
        columns: The arrays, each in the dtype in which it crosses the bus.
        datasets: For each array, the owner of its slab and its options.
        inputs: The shared variables that the graph reads, and after those any that only give the stream room.
        cropping: The last stage of the first array, if there is one.
    """

    def __init__(self, columns: Sequence[Column], datasets: list[Dataset], sampler: Sampler) -> None:
        self.columns, self.datasets = [column.narrowest() for column in columns], datasets
        self.inputs: list[FeedInput] = []
        self._dtypes: list[np.dtype] = []  # in which the graph sees the inputs
        self._widenings: dict[int, Widening] = {}  # that the graph does on an input
        self._sampler = sampler
        self.cropping: Cropping | None = None

    @property
    @abc.abstractmethod
    def largest_rows(self) -> int:
        """The rows of the fullest batch."""

    @abc.abstractmethod
    def expressions(self, index: fw.Variable, first: fw.Variable) -> tuple[Expressions, Expressions]:
        """The feed's `batch` and `slab`. `first` is the index of the first batch that the inputs hold."""

    @abc.abstractmethod
    def size_pieces(self, most_batches: int) -> int:
        """Ask for room for a piece of each input. Gives the batches in a piece."""

    @abc.abstractmethod
    def routes(self) -> list[Route]:
        """Each array's way to its inputs."""

    @abc.abstractmethod
    def check(self, fn: fw.Function, examples: Sequence[object], memory: Size | None) -> Estimate:
        """The estimate for `Feed.check`."""

    def close(self) -> None:
        for each in self.inputs:
            each.close()
        self.columns, self.datasets, self.inputs = [], [], []

    @property
    def arrivals(self) -> list[FeedInput]:
        """The inputs whose slots the routes fill."""
        return [self.inputs[-1], *self.inputs[1:-1]] if self.cropping else self.inputs

    def finished_shape(self, k: int, row_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape in which the graph sees a row of input k, which arrives in `row_shape`."""
        return self._widenings[k].row_shape if k in self._widenings else row_shape

    def _bytes_and_limits(self, n_rows: Sequence[int]) -> list[tuple[int, int]]:
        """The bytes of this many rows of each input, with their limit: first together, then input by input."""
        sizes = [n * each.need.row_bytes for n, each in zip(n_rows, self.inputs)]
        in_budget = sum(size for size, each in zip(sizes, self.inputs) if each.is_budgeted)
        return [(max(1, in_budget), ledger().budget()), *zip(sizes, (each.largest_request for each in self.inputs))]


class RowLayout(FeedLayout):
    """Batches of rows, of which several lie in a piece, one after the other.

    Args:
        transformed: An example of the transform's results, if there is a transform. The inputs are then for those.
    """

    def __init__(
        self, columns: Sequence[Column], datasets: list[Dataset], sampler: Sampler, transformed: list[np.ndarray] | None
    ) -> None:
        super().__init__(columns, datasets, sampler)
        splits = [for_the_bus(cast(View, column.view)) for column in columns]
        self.columns = [column_of(narrow) for narrow, _ in splits]
        if transformed is None:
            self._widenings = {k: widening for k, (_, widening) in enumerate(splits) if widening}
            pairs = zip(self.columns, datasets)
            self.inputs = [FeedInput(c.shape[1:], c.dtype, d.memory_limit, d.shared_options.on_host) for c, d in pairs]
            self._dtypes = [column.dtype for column in columns]
            return
        on_host = [dataset.shared_options.on_host for dataset in datasets]
        if len(transformed) != len(on_host):
            on_host = [all(on_host)] * len(transformed)
        for array, is_on_host in zip(transformed, on_host):
            self.inputs.append(
                FeedInput(array.shape[1:], np.dtype(array.dtype.name), datasets[0].memory_limit, is_on_host)
            )
            self._dtypes.append(array.dtype)

    def crop_first(self, crop: RandomCrop) -> None:
        """Give the graph crops of the first array. Its whole images keep their room, as the last input."""
        whole = self.inputs[0]
        shape, on_host = cropped_shape(crop, self.finished_shape(0, whole.need.row_shape)), whole.backend is CPU
        # Arithmetic comes before the crop, since its operands are of whole images, and the padding is zero after it.
        widening = self._widenings.pop(0, None)
        widen = widener(widening) if widening and not widening.is_cast else None
        self.inputs[0] = FeedInput(
            shape, self._dtypes[0] if widen else whole.need.dtype, self.datasets[0].memory_limit, on_host
        )
        self.inputs.append(whole)
        self.cropping = Cropping(crop, self._sampler, self.inputs[0].slots, widen)

    @property
    def largest_rows(self) -> int:
        return min(self._sampler.batch_size, self._sampler.n_rows(Position()))

    def expressions(self, index: fw.Variable, first: fw.Variable) -> tuple[Expressions, Expressions]:
        size = fw.shared(np.int64(self._sampler.batch_size), name="gpuslab batch size")
        size.tag.gpuslab_stand_in = stand_ins.BatchSize(self.largest_rows)
        piece = batches_per_piece(self.largest_rows * sum(i.need.row_bytes for i in self.arrivals), sys.maxsize)
        piece_rows = min(piece, self._sampler.n_batches(Position())) * self.largest_rows
        start, batch, slab = (index - first) * size, [], []
        for k, (each, dtype) in enumerate(zip(self.inputs, self._dtypes)):
            each.variable.tag.gpuslab_stand_in = stand_ins.Staged(piece_rows, each.need.row_shape)
            rows = fw.T.as_tensor_variable(each.variable)
            checked_start = fw.Assert(STALE)(start, start >= 0, start < rows.shape[0])
            widen = partial(widened, widening=self._widenings.get(k), on_gpu=each.backend.is_gpu)
            batch.append(fw.T.cast(widen(rows[checked_start : checked_start + size]), dtype.name))
            slab.append(fw.T.cast(widen(rows), dtype.name))
        return tuple(batch), tuple(slab)

    def size_pieces(self, most_batches: int) -> int:
        batch_rows = self.largest_rows
        limits = self._bytes_and_limits([batch_rows] * len(self.inputs))
        for needed, limit in limits:
            if needed > limit:
                raise TooLargeError(
                    f"A batch of {batch_rows:,} rows takes {format_size(needed)}; the budget is {format_size(limit)}. "
                    f"Use a batch_size of at most {batch_rows * limit // needed:,}, or raise the budget with "
                    "gpuslab.configure(memory=...)."
                )
        if self.cropping:  # a piece is sized for the bus, which the crops don't cross
            limits[0] = max(1, limits[0][0] - limits[1][0]), limits[0][1]
        piece_batches = min(most_batches, *(batches_per_piece(needed, limit) for needed, limit in limits))
        for each in self.inputs:
            each.resize(piece_batches * batch_rows)
        return piece_batches

    def routes(self) -> list[Route]:
        for dataset, each in zip(self.datasets, self.arrivals):
            dataset.slab(each.backend)  # so that all count when the budget is divided
        # A slab that takes its share may take it from an earlier one, whose route is then void.
        for may_keep_rows in (True, True, False):
            routes = [self._route(k, may_keep_rows) for k in range(len(self.columns))]
            if not any(route.is_outdated for route in routes):
                break
        return routes

    def _route(self, k: int, may_keep_rows: bool) -> Route:
        slots, column, draws = self.arrivals[k].slots, self.columns[k], self._sampler.order.draws
        if (slab := self.datasets[k].slab(slots.backend)) is None:
            array = array_of(column)
            return Route(column, slots, None if array is None else HostArray(array))
        fills = draws is not None and draws.edges is not None  # by weight, some rows would stay absent for ever
        return slab.route(slots, may_keep_rows and (self._keeps_a_part or slab.fits()), fills)

    @property
    def _keeps_a_part(self) -> bool:
        """Whether the first rows of an array that doesn't fit are worth keeping."""
        order = self._sampler.order
        if order.subset is not None or not order.shuffle:
            return order.subset is None and self._sampler.world == 1
        return ledger().device.is_gpu  # the CPU has no bus to spare

    def check(self, fn: fw.Function, examples: Sequence[object], memory: Size | None) -> Estimate:
        worst = estimates().estimate_call(fn, examples)
        if estimates().fit_test(memory)(worst):
            return worst
        fitting = estimates().max_batch_size(fn, *examples, memory=memory)
        error = TooLargeError(
            f"A batch of {self.largest_rows:,} rows needs {format_size(worst.peak_bytes)}, and "
            f"{estimates().describe_memory(memory)}. Use batch_size={fitting}.\n\n{worst}"
        )
        vars(error)["batch_size"] = fitting
        raise error


def estimates() -> ModuleType:
    """The module that estimates a function's memory, which needs Theano."""
    require_estimates("feed.check")
    from gpuslab.graph.estimate import functions

    return functions
