"""The rows of a dataset that a step can have with a bounds check. published.c is the same check in C."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Callable, NamedTuple

from gpuslab.columns.borrowed import WriteFlags, are_as_noted
from gpuslab.common.counters import Stats
from gpuslab.device.backends.cpu import DeviceArray

if TYPE_CHECKING:
    from gpuslab.device.ledger import Ledger


class Run(NamedTuple):
    """Consecutive rows that are ready, and the terms on which slices of them are served."""

    array: DeviceArray
    first: int
    last: int  # the row after them
    n_rows: int  # of the dataset
    most_rows: int  # of a slice
    ledger: Ledger
    generation: int  # the ledger's, for which all this holds
    latest: list[int]  # is given each slice's start and stop
    flags: WriteFlags = ()
    convert: Callable[[DeviceArray], DeviceArray] | None = None  # gives a copy in the graph's dtype
    # For rows that lie in the user's array:
    totals: Stats | None = None  # counts them as read, and with `refill` as uploaded
    row_bytes: int = 0
    refill: Callable[[int, int, bool], int] | None = None  # copies a slice to the beginning of `array`, if it can
    fewest_rows: int = 1  # of a slice; a shorter one doesn't keep a large slot


class Published:
    """One dataset's present run on one back end."""

    __slots__ = ("__weakref__", "run")

    def __init__(self) -> None:
        self.run: Run | None = None

    def hit(self, start: int, stop: int, is_awaited_later: bool = False) -> DeviceArray | None:
        """These rows, which must not be written to, if they are ready."""
        run = self.run
        if run is None or run.generation != run.ledger.generation or not are_as_noted(run.flags):
            return None
        if not (run.first <= start and stop <= run.last and run.fewest_rows <= stop - start <= run.most_rows):
            return None
        if run.refill and not run.refill(start, stop, is_awaited_later):
            return None
        run.latest[:] = start, stop
        if run.totals:
            run.totals.bytes_read += (stop - start) * run.row_bytes
            run.totals.bytes_uploaded += (stop - start) * run.row_bytes if run.refill else 0
        first = start if run.refill else run.first
        batch = run.array[start - first : stop - first]
        return run.convert(batch) if run.convert else batch


def c_code() -> str:
    return f"enum {{ {', '.join(Run._fields).upper()} }};\n{Path(__file__).with_suffix('.c').read_text()}"
