"""One rank's rows, epoch after epoch: in stored order, shuffled in blocks, or fully shuffled."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Callable, Iterator

import numpy as np

from gpuslab.pickles import stable_name
from gpuslab.sampling.order import Order
from gpuslab.sampling.request import Request
from gpuslab.sampling.shares import Split, share_size, split_epoch


@stable_name
@dataclasses.dataclass(frozen=True)
class Position:
    """A place in the epochs, between two batches."""

    epoch: int = 0
    batch: int = 0  # handed out in this epoch, with today's number of ranks
    earlier: tuple[tuple[int, int], ...] = ()  # (world, rows that each rank took) of this epoch's earlier runs

    def onwards(self) -> Iterator[Position]:
        """This position, and the beginning of each later epoch."""
        return itertools.chain([self], map(Position, itertools.count(self.epoch + 1)))


@stable_name
@dataclasses.dataclass(frozen=True, eq=False)
class Sampler:
    """A pure function from a position to the requests that follow it. Another kind of order is a subclass."""

    order: Order
    batch_size: int
    drop_last: bool
    rank: int
    world: int

    def split(self, position: Position) -> Split:
        return split_epoch(self.order, position.epoch, self.world, position.earlier)

    def n_rows(self, position: Position) -> int:
        """The rows that this rank serves in the position's epoch, with today's number of ranks."""
        if position.earlier:
            size = self.split(position).size(self.rank)
        else:
            size = share_size(self.order.n_rows, self.rank, self.world, self.order.equal_shards)
        return size - size % self.batch_size if self.drop_last else size

    def n_batches(self, position: Position) -> int:
        return -(-self.n_rows(position) // self.batch_size)

    def rows_before(self, position: Position) -> Callable[[int], int]:
        """The rows that this rank serves before each batch of the position's epoch."""
        n_rows = self.n_rows(position)
        return lambda batch: min(batch * self.batch_size, n_rows)

    def largest_buffer(self, position: Position) -> int:
        size = share_size(self.order.n_rows, self.rank, self.world, self.order.equal_shards)
        usual = -(-size // -(-size // self.order.blocking.window_rows))
        return max(usual, self.split(position).largest_buffer(self.rank)) if position.earlier else usual

    def requests(self, position: Position, most_rows: int, band_start: Callable[[Any], Any]) -> Iterator[Request]:
        """A request for each shuffle buffer. In stored order one has up to `most_rows`, and ends where a band does."""
        size = self.batch_size
        for here in position.onwards():
            split, start, stop = self.split(here), here.batch * size, self.n_rows(here)
            if self.order.shuffle:
                parts = split.buffers(self.rank, start, stop)
            else:
                parts = self._in_stored_order(split, start, stop, most_rows, band_start)
            for rows in parts:
                edges = np.arange(start // size, -(-(start + len(rows)) // size) + 1) * size
                yield Request(rows, (np.minimum(edges, stop) - start).tolist(), here.epoch, start // size)
                start += len(rows)

    def _in_stored_order(
        self, split: Split, start: int, stop: int, most_rows: int, band_start: Callable[[Any], Any]
    ) -> Iterator[np.ndarray]:
        while start < stop:
            rows = split.unmixed(self.rank, start, min(start + most_rows + 1, stop))
            if len(rows) > most_rows:
                in_other_bands = (band_start(rows) != band_start(rows[-1])).nonzero()[0]
                rows = rows[: in_other_bands[-1] + 1 if len(in_other_bands) else most_rows]
            start += len(rows)
            yield rows
