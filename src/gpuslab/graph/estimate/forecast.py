"""The room that the functions compiled on datasets and feeds will need, which the slabs leave free."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from functools import partial
from typing import Any, Mapping

from gpuslab.device.ledger import ledger
from gpuslab.errors import GpuslabError
from gpuslab.framework import fw
from gpuslab.runtime import owned

if fw.IS_THEANO:
    from gpuslab.graph.estimate.functions import estimate_graph, room_for
    from gpuslab.graph.estimate.walk import execution_order


@dataclasses.dataclass
class _Known:
    graph: weakref.ref
    cells: list[list[Any]]  # hold the inputs during a call
    room: int | None = None
    is_final: bool = False  # the room is that of a real call


class Forecast:
    """Estimates each function before the next batch is fetched, and again during its own first call."""

    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}
        self._has_changed = False

    def watch(self, graph: Any, storage: Mapping[fw.Variable, list[Any]] | None = None) -> None:
        if fw.IS_THEANO:  # estimates are of Theano's machine and Ops
            shared = {x: x.container.storage for x in graph.inputs if hasattr(x, "container")}
            cells = [(storage or shared).get(variable, [None]) for variable in graph.inputs]
            self._known[id(graph)] = _Known(weakref.ref(graph, partial(self._forget, id(graph))), cells)

    def _forget(self, key: int, reference: object) -> None:
        self._known.pop(key, None)
        self._has_changed = True

    def tell_ledger(self) -> None:
        for known in self._known.copy().values():
            if not known.is_final and (known.room is None or all(cell[0] is not None for cell in known.cells)):
                _estimate(known)
                self._has_changed = True
        if self._has_changed:
            self._has_changed = False
            ledger().expect_functions(sorted({known.room or 0 for known in self._known.copy().values()}))


def forecast() -> Forecast:
    return owned(Forecast)


def _estimate(known: _Known) -> None:
    graph, values = known.graph(), [cell[0] for cell in known.cells]
    if graph is None:
        return
    known.is_final = all(value is not None for value in values)
    known.room = max(known.room or 0, _room_for_call(graph, values))
    if known.is_final:  # on the short last batch, perhaps
        is_index = [getattr(x, "ndim", 1) == 0 and not hasattr(x, "container") for x in graph.inputs]
        first = [None if flag else value for flag, value in zip(is_index, values)]
        known.room = max(known.room, _room_for_call(graph, first))


def _room_for_call(graph: Any, values: list[Any]) -> int:
    with contextlib.suppress(GpuslabError):  # the call itself will say what is wrong
        return room_for(estimate_graph(graph, execution_order(graph), values, fw.core.config.allow_gc))
    return 0
