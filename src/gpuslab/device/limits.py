"""Refusing a request that is over the budget, with the sizes and the way out."""

from __future__ import annotations

from typing import Sequence

from gpuslab.common.sizes import format_size
from gpuslab.device.ledger import ledger
from gpuslab.errors import TooLargeError
from gpuslab.sources.view import View

_CANT_SPLIT = "{} can't be computed piece by piece, so it"
_IN_BATCHES = (
    "Loop over batches instead, with givens={X: x[i * B:(i + 1) * B]}. For a statistic, x.get_value().mean(0) and "
    "its kin stream through the host."
)


def require_whole_fits(view: View, limit: int, companions: Sequence[View] = (), needed_by: str = "") -> None:
    who = _CANT_SPLIT.format(needed_by) if needed_by else "This function"
    if view.nbytes > limit:
        allowed = f"the budget for one array is {format_size(limit)}"
        raise TooLargeError(f"{who} needs the whole of {view} at once, and {allowed}. {_IN_BATCHES}")
    total = view.nbytes + sum(other.nbytes for other in companions)
    if total > ledger().budget():
        raise TooLargeError(
            f"{who} needs the whole of {' and '.join(map(str, (view, *companions)))} at once: "
            f"{format_size(total)}, and the budget is {format_size(ledger().budget())}. {_IN_BATCHES}"
        )


def too_large_to_gather(nbytes: int, limit: int, needed_by: str) -> TooLargeError:
    return TooLargeError(
        f"{_CANT_SPLIT.format(needed_by)} needs the values of all rows at once. They take {format_size(nbytes)}, and "
        f"the budget is {format_size(limit)}. Make those values the function's result, and go on with NumPy."
    )


def too_large(view: View, n_rows: int, limit: int) -> TooLargeError:
    allowed = f"the budget for one array is {format_size(limit)}"
    if view.row_bytes > limit:
        return TooLargeError(
            f"One row of {view} takes {format_size(view.row_bytes)}, and {allowed}. "
            "Raise the budget with gpuslab.configure(memory=...), or store smaller rows."
        )
    if n_rows == view.shape[0]:
        return TooLargeError(f"This function needs the whole of {view} at once, and {allowed}. {_IN_BATCHES}")
    return TooLargeError(
        f"A batch of {n_rows:,} rows of {view} takes {format_size(n_rows * view.row_bytes)}, and {allowed}. "
        f"Use batches of at most {limit // view.row_bytes:,} rows, or raise it with gpuslab.configure(memory=...)."
    )
