"""How many rows a piece of a pass has, so that they fit together with all that is computed from them."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from gpuslab.common import settings
from gpuslab.common.sizes import MiB
from gpuslab.device.backends.choice import backend_for
from gpuslab.device.ledger import ledger
from gpuslab.errors import GpuslabError
from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.estimate.forecast import forecast
from gpuslab.graph.ops.slab_ops import Fetch
from gpuslab.graph.rewrite.static_shapes import StaticShapes, fit_whole, limit_of
from gpuslab.pickles import stable_name

if fw.IS_THEANO:
    from gpuslab.graph.estimate.functions import estimate_graph
    from gpuslab.graph.estimate.walk import execution_order

_MOST_DATA = 32 * MiB  # enough to keep a card and its bus busy
_MOST_IN_ALL = 256 * MiB  # with all that is computed from it; libgpuarray never gives that memory back


@stable_name
class PieceSize:
    """The rows that one piece may have. `inputs` and `outputs` are its function's graph before it was compiled."""

    def __init__(
        self, function: fw.Function, inputs: list[fw.Variable], outputs: list[fw.Variable], datasets: list[Dataset]
    ) -> None:
        self._function, self._inputs, self._outputs, self._datasets = function, inputs, outputs, datasets
        self._latest: tuple[object, int] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_latest": None}

    def units(self, n_units: int, fixed: Sequence[Any]) -> int:
        """The number of units in a piece. `fixed` are the function's other inputs, or their shapes."""
        lengths = [int(x) if getattr(x, "shape", None) == () and x.dtype.kind in "iu" else _shape_of(x) for x in fixed]
        views = [(each.view.shape, each.view.dtype) for each in self._datasets]
        key = (n_units, lengths, views, settings.revision())
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self._largest(n_units, fixed) if n_units > 1 else n_units
            graph = self._function.maker.fgraph
            forecast().watch(graph, {x: each.storage for x, each in zip(graph.inputs, self._function.input_storage)})
        return self._latest[1]

    def _largest(self, n_units: int, fixed: Sequence[Any]) -> int:
        limit, room = limit_of(self._datasets), _room_for_a_piece()

        def arguments(units: int) -> list[Any]:
            return [*(np.array(number, np.int64) for number in (0, units, n_units)), *fixed]

        for_weights = self._peak(arguments(1))
        # A small set is one piece, whose arithmetic is that on a shared variable to the last bit.
        if fit_whole(self._datasets) and self._peak(arguments(n_units)) - for_weights <= room:
            return n_units
        most = min(limit, room // 3, _MOST_DATA)  # two more pieces may be on their way while one is computed on
        units = max(1, min(n_units, most // max(1, self._bytes_of(arguments(1), Fetch))))
        room = min(room, 2 * limit)  # a small `memory=` also bounds what is computed from the rows
        while units > 1 and (for_rows := self._peak(arguments(units)) - for_weights) > room:
            units = max(1, min(units * room // for_rows, units * 7 // 8))  # at least an eighth, to end in few rounds
        return units

    def _peak(self, arguments: list[Any]) -> int:
        if not fw.IS_THEANO:  # there is no estimate, and this is more than any peak
            return self._bytes_of(arguments, object)
        graph = self._function.maker.fgraph
        try:
            return estimate_graph(graph, execution_order(graph), arguments, fw.core.config.allow_gc).peak_bytes
        except GpuslabError:  # the call will say what is wrong
            return 0

    def _bytes_of(self, arguments: list[Any], kind: type) -> int:
        """The bytes of all that the Ops of this kind give."""
        known = StaticShapes(dict(zip(self._inputs, arguments)))
        outputs = [
            output for node in fw.nodes_of(self._outputs) if isinstance(node.op, kind) for output in node.outputs
        ]
        return sum(known.nbytes(output) or 0 for output in outputs if getattr(output, "ndim", 0))


def _room_for_a_piece() -> int:
    """Half of the memory that the slabs leave. The other half is for the function that the pass is a part of."""
    free = ledger().free_without_slabs()
    headroom = max(free - ledger().budget(), free // 4)  # a budget may claim all; the default leaves a quarter
    return min(headroom // 2, _MOST_IN_ALL, backend_for().largest_array())


def _shape_of(value: object) -> tuple[int, ...] | None:
    return value if isinstance(value, tuple) else getattr(value, "shape", None)
