"""Train Theano models on arrays larger than the GPU. Each name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any, List

from gpuslab import framework, pickles  # noqa: F401 (which lets old pickles load)
from gpuslab.errors import GpuslabError, GpuslabWarning

if TYPE_CHECKING:
    from gpuslab.api import load, open
    from gpuslab.array.contents import info
    from gpuslab.array.sequences import sequences
    from gpuslab.array.windows import windows
    from gpuslab.checkpoint.checkpoint import Checkpoint
    from gpuslab.checkpoint.weights import restore
    from gpuslab.common.counters import stats
    from gpuslab.common.settings import configure
    from gpuslab.diagnosis.diagnose import diagnose
    from gpuslab.epochs.batches import batches
    from gpuslab.graph.estimate.functions import estimate, max_batch_size, reserve
    from gpuslab.graph.feed.feed import Feed
    from gpuslab.sampling.crops import RandomCrop
    from gpuslab.tools.calculator import plan
    from gpuslab.tools.writing.saving import save
    from gpuslab.tools.writing.writer import create

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "Feed",
    "GpuslabError",
    "GpuslabWarning",
    "RandomCrop",
    "batches",
    "configure",
    "create",
    "diagnose",
    "estimate",
    "info",
    "load",
    "max_batch_size",
    "open",
    "plan",
    "reserve",
    "restore",
    "save",
    "sequences",
    "stats",
    "windows",
]

_HOMES = {
    "Checkpoint": "checkpoint.checkpoint",
    "Feed": "graph.feed.feed",
    "RandomCrop": "sampling.crops",
    "batches": "epochs.batches",
    "configure": "common.settings",
    "create": "tools.writing.writer",
    "diagnose": "diagnosis.diagnose",
    "estimate": "graph.estimate.functions",
    "info": "array.contents",
    "load": "api",
    "max_batch_size": "graph.estimate.functions",
    "open": "api",
    "plan": "tools.calculator",
    "reserve": "graph.estimate.functions",
    "restore": "checkpoint.weights",
    "save": "tools.writing.saving",
    "sequences": "array.sequences",
    "stats": "common.counters",
    "windows": "array.windows",
}


def __getattr__(name: str) -> Any:
    if name == "plots":
        return importlib.import_module("gpuslab.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'gpuslab' has no attribute {name!r}")
    if _HOMES[name].startswith("graph.estimate"):
        framework.require_estimates(f"gpuslab.{name}")
    elif _HOMES[name].startswith("graph."):
        framework.choose(f"gpuslab.{name}")
    globals()[name] = getattr(importlib.import_module(f"gpuslab.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> List[str]:
    return __all__
