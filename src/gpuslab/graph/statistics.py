"""Keeping the results that depend on datasets alone, until the data changes."""

from __future__ import annotations

import itertools
from typing import Any, Callable

from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.watched import may_change, watch
from gpuslab.common.sizes import MiB, format_size
from gpuslab.errors import warn_once
from gpuslab.graph.dataset import Dataset
from gpuslab.pickles import stable_name
from gpuslab.sources.view import View

_CHECKED_IN_A_STEP = 16 * MiB
_LARGEST_KEPT = 64 * MiB


class _Witness:
    """Tells whether a view still holds what it held when this was made."""

    def __init__(self, view: View, in_a_step: bool) -> None:
        self.view, self._rows = view, range(view.shape[0])
        self._watch = watch(DenseColumn(view))
        self._n_turns = min(view.shape[0], -(-view.nbytes // _CHECKED_IN_A_STEP)) if in_a_step else 1
        self._turns = itertools.cycle(range(self._n_turns))
        if self._watch:
            self._watch.has_changed(self._rows)  # notes them

    def is_unchanged(self) -> bool:
        if self._watch is None:
            return True
        if self._n_turns > 1 and may_change(DenseColumn(self.view)):
            warn_once(
                f"A statistic of {self.view} is used in each step, and that array may be written to. Each call checks "
                f"{format_size(_CHECKED_IN_A_STEP)} of it, so a change to a few rows may go unseen for "
                f"{self._n_turns} calls. Mark it read-only, or call set_value after such a change.",
                about=f"statistics of {self.view}",
            )
        return not self._watch.has_changed(self._rows[next(self._turns) :: self._n_turns])


@stable_name
class Remembered:
    """The results of one pass. `in_a_step`: the function is called for each batch, so it can't check all the rows."""

    def __init__(self, datasets: list[Dataset], in_a_step: bool) -> None:
        self.datasets, self._in_a_step = datasets, in_a_step
        self._witnesses: list[_Witness] = []
        self._values: list[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Remembered, (self.datasets, self._in_a_step)

    def values(self, compute: Callable[[], list[Any]]) -> list[Any]:
        pairs = zip(self.datasets, self._witnesses)
        if self._values is None or not all(each.view is seen.view and seen.is_unchanged() for each, seen in pairs):
            self._values, self._witnesses = None, []
            values = compute()
            limit = min(filter(None, [_LARGEST_KEPT, *(each.configured_limit for each in self.datasets)]))
            if sum(value.size * value.itemsize for value in values) > limit:
                return values
            self._witnesses = [_Witness(dataset.view, self._in_a_step) for dataset in self.datasets]
            self._values = values
        return [value.copy() for value in self._values]  # the graph may write to them
