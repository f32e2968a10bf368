"""One rank's batches of sequences, epoch after epoch."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Iterator

import numpy as np

from gpuslab.pickles import stable_name
from gpuslab.sampling.buckets import Buckets
from gpuslab.sampling.epoch_sampler import Position, Sampler
from gpuslab.sampling.request import Request
from gpuslab.sampling.shares import share_size


@stable_name
@dataclasses.dataclass(frozen=True, eq=False)
class BucketSampler(Sampler):
    """Ranks take an epoch's batches in turn, so what all have served is the beginning of one list."""

    buckets: Buckets

    def _n_served(self, position: Position) -> int:
        return min(len(self.buckets), sum(world * rows // self.batch_size for world, rows in position.earlier))

    def n_batches(self, position: Position) -> int:
        return share_size(len(self.buckets) - self._n_served(position), self.rank, self.world, self.order.equal_shards)

    def _numbers(self, position: Position) -> np.ndarray:
        numbers = self.buckets.batch_order(self.order.seed, position.epoch)
        first_world = position.earlier[0][0] if position.earlier else self.world
        if not self.order.shuffle and self.order.equal_shards:  # or the same batches would be left over each time
            numbers = np.roll(numbers, position.epoch * (len(numbers) % first_world))
        return numbers[self._n_served(position) + self.rank :: self.world][: self.n_batches(position)]

    def rows_before(self, position: Position) -> Callable[[int], int]:
        return np.append(0, np.cumsum(np.diff(self.buckets.edges)[self._numbers(position)])).item

    def requests(self, position: Position, most_rows: int, band_start: Callable[[Any], Any]) -> Iterator[Request]:
        """A request for each batch."""
        subset = self.order.subset
        for here in position.onwards():
            batches = self.buckets.batches(self.order.seed, here.epoch, self._numbers(here)[here.batch :])
            for number, rows in enumerate(batches, here.batch):
                yield Request(rows if subset is None else subset[rows], (0, len(rows)), here.epoch, number)
