"""Keeping the batches of a feed equal to what its borrowed arrays hold when they are handed out."""

from __future__ import annotations

from functools import partial
from typing import Callable, Dict, Sequence, Tuple

from gpuslab.columns.borrowed import WriteFlags, may_change, warn_if_slow_on_demand, write_flags
from gpuslab.columns.column import Column
from gpuslab.common.rows import Rows
from gpuslab.io.prefetcher import Batch, Finish
from gpuslab.io.reads import read_samples
from gpuslab.sampling.epoch_sampler import Sampler

# By a batch's epoch and number: its rows, and the bytes of each compared array before the transform.
_Originals = Dict[Tuple[int, int], Tuple[Rows, Sequence[bytes]]]


class ChangeGuard:
    """The way in which a feed reads the arrays that the user may write to.

    Such an array is read on demand, when its batch is handed out. That is exact with no check. A transform must run
    ahead to be of any use, so its input is kept, and compared when the batch is handed out. After a difference the feed
    begins again, and where that keeps happening it reads on demand after all.

    Attributes:
        flags: Once these differ, the feed must begin again too.
        compared: The numbers of the arrays that `finds_change` looks at.
    """

    def __init__(self, columns: Sequence[Column], sampler: Sampler) -> None:
        self._columns, self._n_changes = columns, 0
        self._batch_size, self._n_runs = sampler.batch_size, sampler.batch_size if sampler.order.shuffle else 1
        self.flags: WriteFlags = ()
        self.compared: list[int] = []
        self._originals: _Originals = {}

    @property
    def has_given_up_comparing(self) -> bool:
        return self._n_changes > len(self._columns)  # each array's change may show in another batch

    def begin_loop(self) -> bool:
        """Note that a loop begins. Gives whether the feed must drop what it has read."""
        for column in self._columns:
            warn_if_slow_on_demand(column, self._batch_size, self._n_runs)
        must_drop, self._n_changes = self.has_given_up_comparing, 0
        return must_drop

    def prepare(self, has_transform: bool) -> list[int]:
        """Begin with a new reader. Gives the numbers of the arrays that it must read on demand."""
        self.flags = tuple(flag for column in self._columns for flag in write_flags(column))
        writable = [k for k, column in enumerate(self._columns) if may_change(column)]
        self.compared, self._originals = writable if has_transform and not self.has_given_up_comparing else [], {}
        return [] if self.compared else writable

    def remembering(self, finish: Finish | None) -> Finish | None:
        """`finish`, after it has kept what `finds_change` needs."""
        return partial(_remember, self._originals, self.compared, finish) if finish and self.compared else finish

    def finds_change(self, epoch: int, number: int) -> bool:
        """Whether an array differs from what this batch was prepared from. Then, or if asked twice, begin again."""
        if (epoch, number) not in self._originals:  # the first time was interrupted
            return True
        rows, originals = self._originals.pop((epoch, number))
        for k, original in zip(self.compared, originals):
            if read_samples(self._columns[k], rows).tobytes() != original:
                self._n_changes += 1
                return True
        return False


def _remember(originals: _Originals, numbers: list[int], finish: Callable[[Batch], None], batch: Batch) -> None:
    originals[batch.epoch, batch.number] = batch.rows, [batch.arrays[k].tobytes() for k in numbers]
    finish(batch)
