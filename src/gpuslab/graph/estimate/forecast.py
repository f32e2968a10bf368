"""The room that the functions compiled on datasets and feeds will need, which the slabs leave free."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from functools import partial
from typing import Any

from gpuslab.device.ledger import ledger
from gpuslab.errors import GpuslabError
from gpuslab.framework import fw
from gpuslab.graph.traversal import Cell, StorageMap
from gpuslab.runtime import owned

if fw.IS_THEANO:
    from gpuslab.graph.estimate.functions import estimate_graph, room_for
    from gpuslab.graph.estimate.walk import execution_order


@dataclasses.dataclass
class _Watched:
    """A compiled graph, and the room that it needs as far as that is known."""

    graph: weakref.ref
    cells: list[Cell]  # hold the inputs during a call
    shows_calls: bool  # those cells are the function's own, and not only its shared variables'
    room: int | None = None


class Forecast:
    """Estimates each function before the next batch is fetched, and again during its own first call."""

    def __init__(self) -> None:
        self._known: dict[int, _Watched] = {}
        self._pending: dict[int, _Watched] = {}  # whose room may still grow
        self._has_changed = False

    def watch(self, graph: Any, storage: StorageMap | None = None) -> None:
        """Count a compiled graph for as long as it lives."""
        if fw.IS_THEANO:  # estimates are of Theano's machine and Ops
            shared = {x: x.container.storage for x in graph.inputs if hasattr(x, "container")}
            cells = [(storage or shared).get(variable, [None]) for variable in graph.inputs]
            reference = weakref.ref(graph, partial(self._forget, id(graph)))
            self._known[id(graph)] = self._pending[id(graph)] = _Watched(reference, cells, storage is not None)
            ledger().invalidate()

    def _forget(self, key: int, reference: object) -> None:
        self._known.pop(key, None)
        self._pending.pop(key, None)
        self._has_changed = True
        ledger().invalidate()

    def tell_ledger(self) -> None:
        """Estimate the functions that are new or in their first call, and give the ledger the rooms of all."""
        for key, known in self._pending.copy().items() if self._pending else ():
            is_called = all(cell[0] is not None for cell in known.cells)
            if (is_called or known.room is None) and (graph := known.graph()) is not None:
                known.room, self._has_changed = max(known.room or 0, _room(graph, known.cells, is_called)), True
                if is_called or not known.shows_calls:
                    del self._pending[key]
        if self._has_changed:
            self._has_changed = False
            ledger().expect_functions(sorted({known.room or 0 for known in self._known.copy().values()}))


def forecast() -> Forecast:
    return owned(Forecast)


def _room(graph: Any, cells: list[Cell], is_called: bool) -> int:
    values = [cell[0] for cell in cells]
    # The call may be on the short last batch, so the first is tried too.
    first = [
        None if getattr(x, "ndim", 1) == 0 and not hasattr(x, "container") else v for x, v in zip(graph.inputs, values)
    ]
    return max(_room_for_call(graph, each) for each in ([values, first] if is_called else [values]))


def _room_for_call(graph: Any, values: list[Any]) -> int:
    with contextlib.suppress(GpuslabError):  # the call itself will say what is wrong
        return room_for(estimate_graph(graph, execution_order(graph), values, fw.core.config.allow_gc))
    return 0
