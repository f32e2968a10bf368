"""Theano or PyTensor. `fw` is the adapter of this process's one framework, chosen when it is first needed."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from gpuslab.errors import ArgumentError, NotInstalledError

if TYPE_CHECKING:
    from gpuslab.framework import for_theano as fw

__all__ = ["choose", "fw"]

NAMES = ("theano", "pytensor")
_chosen: list[str] = []


def choose(feature: str, backend: str | None = None, among: tuple[str, ...] = NAMES) -> str:
    """`backend`, else the framework that the program has imported, else the one that is installed."""
    if backend not in (None, *NAMES):
        raise ArgumentError(f"backend={backend!r} is not one of 'theano' and 'pytensor'.")
    imported = [name for name in NAMES if name in sys.modules]
    wanted = [backend] if backend else _chosen or imported or NAMES
    usable = [name for name in wanted if name in among and (name in imported or importlib.util.find_spec(name))]
    if not usable:
        extras = " or ".join(f"[{name}]" for name in ([backend] if backend else among))
        raise NotInstalledError(
            f"{feature} needs gpuslab's {extras} extra. Theano runs on Python 3.8 to 3.10, and PyTensor from 3.12. "
            "gpuslab.open and gpuslab.batches need neither."
        )
    if _chosen and usable[0] not in _chosen:
        raise ArgumentError(f"This process uses gpuslab with {_chosen[0]} already. Use one framework.")
    _chosen[:] = usable[:1]
    return usable[0]


def __getattr__(name: str) -> Any:
    if name != "fw":
        raise AttributeError(name)
    chosen = choose("A dataset variable")
    importlib.import_module(chosen)  # before its adapter, which gpuslab.auto needs as soon as this import ends
    return importlib.import_module(f"gpuslab.framework.for_{chosen}")
