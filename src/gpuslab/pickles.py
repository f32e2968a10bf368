"""The one module that gpuslab's pickles name, so that code can move and they still load.

A name here keeps its meaning for good: a class whose state changes must read the old state too, or take a new name.
Old states are read by `__setstate__` of `batches`, `Dataset`, `SharedOptions` and `DatasetVariable`, and old Ops are in
`graph/ops/old_ops.py`. `tests/released/stored` has the pickles, checkpoints and states of each release.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any, TypeVar

Pickled = TypeVar("Pickled")

# Today's module, the module that the first release's pickles name if that is another, and the names in it.
_HOMES = [
    ("array.contents", None, "ArrayInfo Contents"),
    ("array.lazy", "arrays.lazy", "LazyArray"),
    ("array.lazy", None, "BorrowedValue"),
    ("array.private_copy", None, "LazyResult PrivateCopy"),
    ("array.reductions", "arrays.reductions", "Description"),
    ("array.sequences", "arrays.sequences", "Sequences"),
    ("columns.kinds", None, "column_of"),
    ("array.text", None, "StoredText TextArray"),
    ("columns.ragged", "reading.elements", "InOneArray OneByOne RaggedColumn"),
    ("columns.windows.layout", None, "LocalityKey"),
    ("common.counters", "counters", "Stats"),
    ("device.ledger", None, "MemoryLimit"),
    ("diagnosis.diagnose", None, "Diagnosis"),
    ("epochs.batches", "arrays.batches", "batches"),
    ("epochs.fingerprints", None, "Fingerprint _Reopener _reopen_windows"),
    ("graph.datasets.containers", None, "DatasetContainer"),
    ("graph.datasets.dataset", "graph.dataset", "Dataset"),
    ("graph.datasets.options", None, "SharedOptions"),
    ("graph.estimate.report", None, "Allocation Estimate"),
    ("graph.estimate.stand_ins", None, "BatchSize Staged zero"),
    ("graph.feed.input", None, "filter_index"),
    ("graph.ops.lazy_ops", "graph.lazy_ops", "ConstantSlice Data LazySubtensor"),
    ("graph.ops.reshapes", "graph.reshapes", "SourceRows TakeReshaped"),
    ("graph.ops.reshapes", None, "PointNumbers"),
    ("graph.ops.slab_ops", "graph.slab_ops", "DataShape Fetch FetchRun FetchWhole"),
    ("graph.ops.old_ops", "graph.twins", "LazyAdvancedSubtensor LazyBooleanSubtensor LazyShape LazyTake"),
    ("graph.ops.table_ops", None, "After DistinctRows FetchTouched WriteTable"),
    ("graph.ops.top_rows", None, "FromNearerEnd TopRows"),
    ("graph.ops.uploads", None, "AwaitUploads"),
    ("graph.ops.widening", None, "Widen"),
    ("graph.reduce.piece_size", None, "PieceSize"),
    ("graph.reduce.piecewise", None, "Pass Piecewise Result"),
    ("graph.reduce.statistics", None, "ResultCache"),
    ("graph.rewrite.transposed", None, "BatchAxis MergedDataset SetReshape TransposedDataset"),
    ("graph.row_steps", "graph.steps", "Matches RowNumbers"),
    ("graph.variable.debug_values", "graph.debug_values", "DatasetTag"),
    ("graph.variable.shared", None, "DatasetVariable new_shared_dataset"),
    ("planning.plan", None, "Array Card"),
    ("sampling.bucket_sampler", "arrays.ragged", "BucketSampler"),
    ("sampling.buckets", "schedule.buckets", "Buckets DrawnBuckets"),
    ("sampling.crops", None, "RandomCrop"),
    ("sampling.draws", None, "Draws"),
    ("sampling.epoch_sampler", "arrays.itinerary", "Position Sampler"),
    ("sampling.order", "schedule.order", "Blocking Order"),
    ("sources.absent", None, "withheld"),
    ("sources.derived.bus", None, "Tagged Widening"),
    ("sources.derived.joined", None, "Joined"),
    ("sources.derived.prepared", None, "Computed Concatenated Rearranged Subset"),
    ("sources.derived.steps", None, "Step"),
    ("sources.derived.windows", None, "Corners Grid Windows"),
    ("sources.formats.foreign", "sources.foreign", "ForeignSource"),
    ("sources.formats.ndarray", "sources.memory", "MemorySource _map_again"),
    ("sources.formats.sliceable", "sources.sliceable", "SliceableSource"),
    ("sources.formats.sparse", None, "ScipyMatrix SparseMatrix"),
    ("sources.formats.table", None, "PieceReader _from_pieces"),
    ("sources.formats.variables", None, "VariableSource"),
    ("sources.opening.open_in_turn", None, "OpenInTurn _from_recipes"),
    ("sources.opening.views", None, "_reopen"),
    ("sources.options", None, "Location Options"),
    ("sources.view", None, "View"),
    ("sources.wrappers.axes", "sources.axes", "Permuted"),
    ("sources.wrappers.composite", "sources.composite", "Picked"),
    ("sources.wrappers.fields", "sources.fields", "FieldSource"),
    ("sources.wrappers.unpacking", None, "Unpacked"),
    ("tools.calculator", "calculator", "Plan"),
]
_RENAMED = {
    "Itinerary": "Sampler",
    "RaggedItinerary": "BucketSampler",
    "Allowance": "MemoryLimit",
    "Entry": "ArrayInfo",
    "Cover": "SourceRows",
    "Cut": "TakeReshaped",
    "DenseColumn": "column_of",
    "Fold": "SetReshape",
    "Manners": "SharedOptions",
    "_Permuted": "Permuted",
    "Places": "LocalityKey",
    "Remembered": "ResultCache",
    "Turn": "BatchAxis",
    "Turned": "TransposedDataset",
}

_HOME_OF = {name: home for home, _, names in _HOMES for name in names.split()}
_OLD_MODULES = ["arrays", "reading", "reading.changes", "schedule", *(old for _, old, _ in _HOMES if old)]


def stable_name(pickled: Pickled) -> Pickled:
    """Makes pickles name this class or function by this module. It must be in the table."""
    assert f"gpuslab.{_HOME_OF[pickled.__name__]}" == pickled.__module__  # type: ignore[attr-defined]
    pickled.__module__ = __name__
    return pickled


def __getattr__(name: str) -> Any:
    if name in ("ChangeDetector", "_Sample"):
        return _Unused
    name = _RENAMED.get(name, name)
    if name not in _HOME_OF:
        raise AttributeError(f"gpuslab has no {name!r}. If a later gpuslab wrote this pickle, upgrade.")
    return getattr(importlib.import_module(f"gpuslab.{_HOME_OF[name]}"), name)


class _Unused:
    """Stands for what the first release kept in a `batches`, and nothing reads any more."""


# `pickle` finds this module under the names of those that have moved.
sys.modules.update({f"gpuslab.{name}": sys.modules[__name__] for name in _OLD_MODULES})
