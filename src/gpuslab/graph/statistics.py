"""Keeping the results that depend on datasets alone, until the data changes."""

from __future__ import annotations

import itertools
from typing import Any, Callable

import numpy as np
from isal.isal_zlib import crc32

from gpuslab.columns.borrowed import are_as_noted, may_change, write_flags
from gpuslab.columns.dense import DenseColumn
from gpuslab.common.sizes import MiB, format_size
from gpuslab.errors import warn_once
from gpuslab.graph.dataset import Dataset
from gpuslab.io.scan import scan
from gpuslab.pickles import stable_name
from gpuslab.sources.view import View

_CHECKED_IN_A_STEP = 16 * MiB
_LARGEST_KEPT = 64 * MiB


class _Witness:
    """Tells whether a view still holds what it held when this was made. Its rows are looked at in turns."""

    def __init__(self, view: View, in_a_step: bool) -> None:
        self.view, self._flags = view, write_flags(DenseColumn(view))
        n_turns = max(1, min(view.shape[0], -(-view.nbytes // _CHECKED_IN_A_STEP))) if in_a_step else 1
        is_watched = view.nbytes and may_change(DenseColumn(view))
        self._turns = [view.as_stored().sliced([slice(k, None, n_turns)]) for k in range(n_turns) if is_watched]
        self._checksums = itertools.cycle(list(zip(self._turns, map(_checksum, self._turns))))

    def is_unchanged(self) -> bool:
        if not are_as_noted(self._flags):
            return False
        if not self._turns:
            return True
        if len(self._turns) > 1:
            warn_once(
                f"A statistic of {self.view} is used in each step, and that array may be written to. Each call checks "
                f"{format_size(_CHECKED_IN_A_STEP)} of it, so a change to a few rows may go unseen for "
                f"{len(self._turns)} calls. Mark it read-only, or call set_value after such a change.",
                about=f"statistics of {self.view}",
            )
        rows, checksum = next(self._checksums)
        return _checksum(rows) == checksum


def _checksum(view: View) -> int:
    checksum, array, step = 0, view.in_memory, max(1, MiB // view.row_bytes)
    for _, values in scan(view) if array is None else ((k, array[k : k + step]) for k in range(0, len(array), step)):
        checksum = crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8), checksum)
    return checksum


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
