"""Keeping the results that depend on datasets alone, until the data changes."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from gpuslab.array.snapshot import can_be_held, can_change, held, is_small
from gpuslab.columns.borrowed import are_as_noted, write_flags
from gpuslab.columns.kinds import column_of
from gpuslab.common.sizes import MiB
from gpuslab.device.ledger import ledger
from gpuslab.errors import warn_once
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.io.reads import read_rows
from gpuslab.pickles import stable_name
from gpuslab.sources.formats.ndarray import array_under
from gpuslab.sources.view import View

_LARGEST_KEPT = 64 * MiB


class _ChangeCheck:
    """Tells whether a view is as it was. A small writable array is compared with a copy, and a large one is held."""

    def __init__(self, view: View) -> None:
        self._view, is_exposed = view, can_change(view)
        self._bytes = _stored_bytes(view).copy() if is_exposed and is_small(view) else None
        self._held = held(view) if is_exposed and not is_small(view) else None
        self._flags = write_flags(column_of(view))

    def is_unchanged(self) -> bool:
        if self._held:
            return not any(array.flags.writeable for array, _ in self._flags) and _has_its_file(self._held)
        if self._bytes is not None:
            return np.array_equal(self._bytes, _stored_bytes(self._view))
        return are_as_noted(self._flags)


def _has_its_file(view: View) -> bool:
    """Whether the file under a held memmap is as it was."""
    try:
        if (array := array_under(view.source)) and array.mapping is not None:
            array.require_file_unchanged()
    except OSError:
        return False
    return True


def _stored_bytes(view: View) -> np.ndarray:
    values = read_rows(view.as_stored(), range(view.shape[0])) if view.in_memory is None else view.in_memory
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


@stable_name
class ResultCache:
    """The results of one pass. `in_a_step`: the function is called for each batch, so it can't afford a pass each."""

    def __init__(self, datasets: list[Dataset], in_a_step: bool) -> None:
        self.datasets, self._in_a_step = datasets, in_a_step
        self.forget()

    def __reduce__(self) -> tuple[object, ...]:
        return ResultCache, (self.datasets, self._in_a_step)

    def forget(self) -> None:
        self._checks: list[_ChangeCheck] = []
        self._values: list[Any] | None = None

    def values(self, compute: Callable[[], list[Any]]) -> list[Any]:
        if self._values is None or not all(check.is_unchanged() for check in self._checks):
            self.forget()
            values = compute()
            limit = min(filter(None, [_LARGEST_KEPT, *(each.configured_limit for each in self.datasets)]))
            is_worth_keeping = sum(value.size * value.itemsize for value in values) <= limit
            if not (is_worth_keeping and all(self._may_rely_on(dataset.view) for dataset in self.datasets)):
                return values
            self._checks, self._values = [_ChangeCheck(dataset.view) for dataset in self.datasets], values
            for dataset in self.datasets:
                dataset.statistics.add(self)
        ledger().keep_to_the_budget()  # which may have been lowered, and no slab is asked for anything
        return [value.copy() for value in self._values]  # the graph may write to them

    def _may_rely_on(self, view: View) -> bool:
        """Whether a result of this view may be kept. A function on whole sets passes again rather than hold it."""
        if not can_change(view) or is_small(view):
            return True
        if self._in_a_step and not can_be_held(view):
            warn_once(
                f"A statistic of {view} is used in each step, and that array may be written to. So each step reads all "
                "of it. Open it read-only, or pass its path.",
                about=f"statistics of {view}",
            )
        return self._in_a_step and can_be_held(view)
