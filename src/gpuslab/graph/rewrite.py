"""gpuslab's one entry in Theano's optimizer. Importing this module registers it."""

from __future__ import annotations

from functools import partial
from typing import Any

from gpuslab.framework import fw
from gpuslab.graph.analysis import Variables, rebuilt
from gpuslab.graph.estimate.forecast import forecast
from gpuslab.graph.extremes import with_maxima_by_position, with_true_minima
from gpuslab.graph.lazy_ops import ConstantSlice, Data, Indexes
from gpuslab.graph.passes import served_from_slabs
from gpuslab.graph.preparation import with_composites_expanded, with_fewer_passes, with_stable_logarithms
from gpuslab.graph.scans import datasets_in, with_scans_rewritten
from gpuslab.graph.turning import with_batches_on_any_axis, with_long_rows_turned, with_time_major_sets


def rewrite(outputs: Variables, kept: list[Any]) -> Variables:
    """`kept` is given what the new Ops refer to weakly."""
    outputs = with_composites_expanded(with_batches_on_any_axis(with_long_rows_turned(rebuilt(outputs, _as_stock))))
    outputs = with_scans_rewritten(with_time_major_sets(outputs), partial(rewrite, kept=kept))
    kept += datasets_in(fw.nodes_of(outputs))
    outputs = with_maxima_by_position(with_true_minima(outputs))
    return served_from_slabs(with_fewer_passes(with_stable_logarithms(outputs)), kept)


def _as_stock(node: fw.Apply, inputs: Variables) -> Variables | None:
    """Leaves stock Ops and `Data` only."""
    op = node.op
    if not isinstance(op, Indexes):
        return None
    parent = inputs[0].owner
    # `givens` may have put something else in the parent's place. Then this is an ordinary slice of that.
    if isinstance(op, ConstantSlice) and parent and getattr(parent.op, "dataset", None) is op.dataset.parent:
        return [Data(op.dataset, node.outputs[0].type)(*parent.inputs)]
    if isinstance(op, ConstantSlice) and op.dataset.own_view:
        return [Data(op.dataset, node.outputs[0].type)(fw.T.constant(0, dtype="int64"))]
    return fw.Apply(op.stock(), inputs, [node.outputs[0].type()]).outputs


def _serve_datasets(graph: Any) -> Variables | None:
    if any(hasattr(variable.tag, "gpuslab_stand_in") for variable in graph.inputs):  # a feed's
        forecast().watch(graph)
    datasets = datasets_in(list(graph.apply_nodes))
    if not datasets and not any(isinstance(node.op, Indexes) for node in graph.apply_nodes):
        return None
    fw.keep_with(graph, kept := list(datasets))
    return rewrite(list(graph.outputs), kept)


fw.register_rewrite("gpuslab_serve_datasets", _serve_datasets)
