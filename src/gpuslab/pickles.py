"""The one module that gpuslab's pickles name, so that code can move and they still load.

A name here keeps its meaning for good: a class whose state changes must read the old state too, or take a new name.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

Pickled = TypeVar("Pickled")

# Today's module, the module that version 0.1's pickles name if that is another, and the names in it.
_HOMES = [
    ("columns.dense", None, "DenseColumn"),
    ("columns.ragged", "reading.elements", "InOneArray OneByOne RaggedColumn"),
    ("columns.window_layout", None, "Places"),
    ("common.counters", "counters", "Stats"),
    ("device.ledger", None, "Allowance"),
    ("diagnosis.diagnose", None, "Diagnosis"),
    ("graph.containers", None, "DatasetContainer"),
    ("graph.dataset", None, "Dataset"),
    ("graph.debug_values", None, "DatasetTag"),
    ("graph.estimate.report", None, "Allocation Estimate"),
    ("graph.estimate.stand_ins", None, "BatchSize Staged zero"),
    ("graph.index_variable", None, "filter_index"),
    ("graph.lazy_ops", None, "ConstantSlice Data LazySubtensor"),
    ("graph.manners", None, "Manners"),
    ("graph.piece_size", None, "PieceSize"),
    ("graph.piecewise", None, "Pass Piecewise Result"),
    ("graph.reshapes", None, "Cover Cut"),
    ("graph.slab_ops", None, "DataShape Fetch FetchRun FetchWhole"),
    ("graph.statistics", None, "Remembered"),
    ("graph.steps", None, "Matches RowNumbers"),
    ("graph.turned", None, "Fold Turn Turned"),
    ("graph.twins", None, "LazyAdvancedSubtensor LazyBooleanSubtensor LazyShape LazyTake"),
    ("graph.uploads", None, "AwaitUploads"),
    ("graph.variable", None, "DatasetVariable new_shared_dataset"),
    ("loader.batches", "arrays.batches", "batches"),
    ("loader.contents", None, "Contents Entry"),
    ("loader.fingerprints", None, "Fingerprint _Reopener _reopen_windows"),
    ("loader.lazy", "arrays.lazy", "LazyArray"),
    ("loader.lazy", None, "BorrowedValue"),
    ("loader.private_copy", None, "PrivateCopy"),
    ("loader.reductions", "arrays.reductions", "Description"),
    ("loader.sequences", "arrays.sequences", "Sequences"),
    ("planning.plan", None, "Array Card"),
    ("sampling.bucket_sampler", "arrays.ragged", "BucketSampler"),
    ("sampling.buckets", "schedule.buckets", "Buckets DrawnBuckets"),
    ("sampling.draws", None, "Draws"),
    ("sampling.epoch_sampler", "arrays.itinerary", "Position Sampler"),
    ("sampling.order", "schedule.order", "Blocking Order"),
    ("sources.absent", None, "withheld"),
    ("sources.composite", None, "Picked"),
    ("sources.fields", None, "FieldSource"),
    ("sources.foreign", None, "ForeignSource"),
    ("sources.joined", None, "Joined"),
    ("sources.memory", None, "MemorySource _map_again"),
    ("sources.open_in_turn", None, "OpenInTurn _from_recipes"),
    ("sources.options", None, "Location Options"),
    ("sources.sliceable", None, "SliceableSource"),
    ("sources.sparse", None, "ScipyMatrix SparseMatrix"),
    ("sources.unpacking", None, "Unpacked"),
    ("sources.variables", None, "VariableSource"),
    ("sources.view", None, "View _reopen"),
    ("sources.windows", None, "Corners Grid Windows"),
    ("tools.calculator", "calculator", "Plan"),
]
_RENAMED = {"Itinerary": "Sampler", "RaggedItinerary": "BucketSampler"}

_HOME_OF = {name: home for home, _, names in _HOMES for name in names.split()}
_OLD_MODULES = {f"gpuslab.{name}" for _, old, _ in _HOMES if old for name in (old, old.split(".")[0])}
_OLD_MODULES.add("gpuslab.reading.changes")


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
    """Stands for what version 0.1 kept in a `batches`, and nothing reads any more."""


class _OldModules:
    """Lets `pickle` import the modules that have moved."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _OLD_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = __getattr__


# First, since an upgraded checkout may still have the old folders, which Python would take for packages.
sys.meta_path.insert(0, _OldModules())
