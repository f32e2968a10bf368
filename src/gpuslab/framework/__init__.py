"""Theano or one of its heirs. `fw` is the adapter of this process's one framework, chosen when it is first needed."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from gpuslab.errors import ArgumentError, NotInstalledError, VersionError
from gpuslab.framework.arrival import when_imported

if TYPE_CHECKING:
    from gpuslab.framework import for_theano as fw

__all__ = ["choose", "fw"]

# By the name that a program imports: the projects that gpuslab works with, and their versions.
_SUPPORTED = {
    "theano": {"Theano": "==1.0.5", "Theano-PyMC": "==1.1.2"},
    "pytensor": {"PyTensor": ">=3.4,<4"},
    "aesara": {"Aesara": "==2.9.*"},
}
NAMES = tuple(_SUPPORTED)
PROJECTS = {
    each.lower(): (each, versions) for row in _SUPPORTED.values() for each, versions in row.items()
}  # as in pip
_chosen: list[str] = []


def choose(feature: str, backend: str | None = None, among: tuple[str, ...] = NAMES) -> str:
    """`backend`, else the framework that the program has imported, else the one that is installed. It is imported."""
    if backend not in (None, *NAMES):
        raise ArgumentError(f"backend={backend!r} is not one of {', '.join(map(repr, NAMES))}.")
    imported = [name for name in NAMES if name in sys.modules]
    wanted = [backend] if backend else _chosen or imported or NAMES
    usable = [name for name in wanted if name in among and (name in imported or importlib.util.find_spec(name))]
    if not usable:
        extras = " or ".join(f"[{name}]" for name in ([backend] if backend else among))
        raise NotInstalledError(
            f"{feature} needs gpuslab's {extras} extra. Theano runs on Python 3.8 to 3.10, and PyTensor from 3.12. "
            "gpuslab.open and gpuslab.batches need none of them."
        )
    if _chosen and usable[0] not in _chosen:
        raise ArgumentError(f"This process uses gpuslab with {_chosen[0]} already. Use one framework.")
    if not _chosen:
        project_of(usable[0])
        _chosen[:] = usable[:1]
    return usable[0]


def project_of(name: str) -> str:
    """The project that `import name` gives, such as "Theano-PyMC". Raises for a version that gpuslab doesn't know."""
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion

    version = str(getattr(importlib.import_module(name), "__version__", "of no known version"))
    for project, versions in _SUPPORTED[name].items():
        with contextlib.suppress(InvalidVersion):
            if SpecifierSet(versions).contains(version, prereleases=True):
                return project
    choices = ", ".join(f"'{each}{versions}'" for each, (_, versions) in PROJECTS.items())
    raise VersionError(
        f"gpuslab doesn't work with {name} {version}. Install one of {choices}. "
        "gpuslab.open and gpuslab.batches work with any version."
    )


def require_estimates(feature: str) -> None:
    """Estimates are of Theano's own machine and Ops, which its forks have changed."""
    if (project := project_of(choose(feature, among=("theano",)))) != "Theano":
        raise NotInstalledError(f"{feature} needs gpuslab's [theano] extra. It doesn't work with {project}.")


@functools.lru_cache(maxsize=None)
def share_as_ndarray(kind: type) -> None:
    """Let `shared` make a tensor of this class's `copy()`, as soon as the program has imported its framework."""

    def register(name: str) -> None:
        with contextlib.suppress(VersionError):  # lazy arrays work beside any version
            if choose("shared") == name:
                adapter = __getattr__("fw")
                adapter.register_shared(
                    kind, lambda value, **options: adapter.shared(value.copy(), **{**options, "borrow": True})
                )

    for name in NAMES:
        when_imported([name], register)


def __getattr__(name: str) -> Any:
    if name != "fw":
        raise AttributeError(name)
    return importlib.import_module(f"gpuslab.framework.for_{choose('A dataset variable')}")
