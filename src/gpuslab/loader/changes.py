"""Keeping the batches of a feed equal to what its borrowed arrays hold now."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from gpuslab.columns.column import Column
from gpuslab.columns.watched import Watch, is_slow_to_check, may_change, watch
from gpuslab.common.rows import Rows
from gpuslab.errors import warn_once
from gpuslab.sampling.epoch_sampler import Sampler


class ChangeGuard:
    """Decides how each borrowed array is read, and checks each batch that was read ahead before it is served.

    After a change, the feed drops what it has read and begins again. Where that happens too often in one loop, the
    borrowed arrays are read on demand for the rest of it.
    """

    def __init__(self, columns: Sequence[Column], sampler: Sampler) -> None:
        self._columns, self._n_changes = columns, 0
        self._watches: list[Watch] = []
        n_runs = sampler.batch_size if sampler.order.shuffle else 1
        self._unchecked = {k for k, c in enumerate(columns) if is_slow_to_check(c, sampler.batch_size, n_runs)}

    @property
    def reads_on_demand(self) -> bool:
        return self._n_changes > len(self._columns)  # each array's change may show in another batch

    def begin_loop(self) -> bool:
        """Gives whether the feed must drop what it has read."""
        for k in self._unchecked:
            warn_once(
                f"{self._columns[k]} may be written to, but checking each batch of it would be slow. A change shows "
                "from the next loop on. If you make none, open it read-only or pass its path.",
                about=f"changes to {self._columns[k]}",
            )
        must_drop, self._n_changes = bool(self._unchecked) or self.reads_on_demand, 0
        return must_drop

    def may_stay(self, k: int) -> bool:
        """Whether rows of this array may stay on the device."""
        return k not in self._unchecked and not (self.reads_on_demand and may_change(self._columns[k]))

    def prepare(
        self, columns: Sequence[Column], watches: Mapping[int, Any] = {}, copies_late: bool = False
    ) -> tuple[list[Any], set[int]]:
        """For a new reader: the columns to read in place of these, and the numbers of those to read on demand.

        Args:
            watches: Those that slabs have already, by the column's number.
            copies_late: Read arrays in RAM on demand in any case, since copying a batch costs no more than checking it.
        """
        checked = [k for k in range(len(columns)) if k not in self._unchecked]
        on_demand = {
            k
            for k in checked
            if may_change(columns[k]) and (self.reads_on_demand or (copies_late and columns[k].in_ram))
        }
        chosen = {k: watches.get(k) or watch(columns[k]) for k in checked if k not in on_demand}
        self._watches = [each for each in chosen.values() if each]
        return [chosen.get(k) or column for k, column in enumerate(columns)], on_demand

    def finds_change(self, rows: Rows) -> bool:
        found = False
        for each in self._watches:
            found |= each.has_changed(rows)
        self._n_changes += found
        return found
