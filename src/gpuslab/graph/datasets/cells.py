"""Telling the ledger when IPython runs a cell."""

from __future__ import annotations

import sys
from typing import Any

from gpuslab.device.ledger import ledger


def _begin_cell(*event: Any) -> None:
    ledger().begin_cell()


def count_cells() -> None:
    """Have IPython tell the ledger of each new cell.

    A notebook keeps old datasets alive, and the ledger tells those by the cell that last used them.
    """
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None and _begin_cell not in shell.events.callbacks["pre_run_cell"]:
        shell.events.register("pre_run_cell", _begin_cell)
