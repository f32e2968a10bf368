"""gpuslab's one rewrite, which every function goes through. Importing this module registers it."""

from __future__ import annotations

from functools import partial
from typing import Any, Collection

from gpuslab.framework import fw
from gpuslab.graph.datasets.containers import dataset_of
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.estimate.forecast import forecast
from gpuslab.graph.ops.lazy_ops import Indexes, data_of
from gpuslab.graph.reduce.extremes import with_maxima_by_position, with_true_minima
from gpuslab.graph.reduce.handover import HandedOver
from gpuslab.graph.reduce.passes import served_from_slabs
from gpuslab.graph.reduce.preparation import with_fewer_passes
from gpuslab.graph.reduce.stabilising import with_stable_reductions
from gpuslab.graph.reduce.top import with_top_rows
from gpuslab.graph.rewrite.points import with_points_as_rows
from gpuslab.graph.rewrite.residence import NeededWhole, make_resident, may_all_become_resident, may_become_resident
from gpuslab.graph.rewrite.scan.closures import datasets_in, with_scans_rewritten, without_unused_scan_outputs
from gpuslab.graph.rewrite.scan.totals import with_totals_outside_scans
from gpuslab.graph.rewrite.stock_graph import with_composites_expanded, with_stock_ops
from gpuslab.graph.rewrite.transposing import with_batches_on_any_axis, with_long_rows_transposed, with_time_major_sets
from gpuslab.graph.tables.updates import TableUpdates
from gpuslab.graph.traversal import Variables, rebuilt
from gpuslab.sources.opening.shard_order import require_same_shard_order


def rewrite(outputs: Variables, kept: list[object], movable: Collection[Dataset], n_last: int = 0) -> Variables:
    """The outputs after all stages.

    `kept` is given what the new Ops refer to weakly. The `movable` datasets may raise `NeededWhole`. The
    passes of the last `n_last` outputs come last.

    A batch's model is left alone, so that the framework optimizes it as on a shared variable.
    """
    saved = HandedOver(outputs)
    outputs = with_points_as_rows(with_stock_ops(saved.wanted))
    outputs = with_composites_expanded(with_batches_on_any_axis(with_long_rows_transposed(outputs)))
    outputs = with_time_major_sets(with_totals_outside_scans(without_unused_scan_outputs(outputs)))
    outputs = with_scans_rewritten(outputs, partial(rewrite, kept=kept, movable=movable))
    kept += datasets_in(fw.nodes_of(outputs))
    outputs = with_maxima_by_position(with_true_minima(with_stable_reductions(with_top_rows(outputs))))
    saved.require_rows(outputs := with_fewer_passes(outputs))
    return saved.with_receivers(served_from_slabs(outputs, kept, movable, n_last + saved.count))


def _uses_datasets(graph: Any) -> bool:
    if any(hasattr(variable.tag, "gpuslab_stand_in") for variable in graph.inputs):  # a feed's
        forecast().watch(graph)
    nodes = list(graph.apply_nodes)
    return any([*map(dataset_of, graph.inputs), *datasets_in(nodes), *(isinstance(n.op, Indexes) for n in nodes)])


def _serve_datasets(graph: Any) -> Variables:
    require_same_shard_order(each.root.view for each in map(dataset_of, graph.inputs) if each)
    while True:
        paged = {variable: dataset for variable in graph.inputs if (dataset := dataset_of(variable))}
        movable = {paged[each]: each.container for each in paged if may_become_resident(each.container)}
        data = {each: each.type.filter_variable(data_of(paged[each], each.type)) for each in paged}
        updated = {
            place: graph.inputs[k] for place, k in (graph.update_mapping or {}).items() if graph.inputs[k] in paged
        }
        updates = TableUpdates(rebuilt(graph.outputs, replacing=data), updated)
        in_full = [updated[place].container for place in updates.of_every_row]
        if in_full and may_all_become_resident(in_full):
            make_resident(in_full[0])
            continue
        kept: list[object] = [paged[variable] for variable in updated.values()]
        try:
            outputs = updates.with_writes(rewrite(updates.wanted(), kept, movable, len(in_full)))
        except NeededWhole as needed:
            make_resident(movable[needed.dataset])
        else:
            fw.keep_with(graph, kept)
            return outputs


fw.rewrite_first("gpuslab_serve_datasets", _uses_datasets, _serve_datasets)
