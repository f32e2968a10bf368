"""Learning when the program imports NumPy or its framework, whose settings it may change until then."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, Sequence


def when_imported(names: Sequence[str], react: Callable[[str], None]) -> None:
    """Call `react` with the name of the first of these modules that is imported: now, if one is."""
    if imported := [name for name in names if name in sys.modules]:
        react(imported[0])
    else:
        sys.meta_path.insert(0, _Finder(names, react))


class _Finder:
    """Finds a module as the other finders do, and adds a step to its loader."""

    def __init__(self, names: Sequence[str], react: Callable[[str], None]) -> None:
        self._names, self._react, self._is_asking_others = names, react, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._names or self._is_asking_others:
            return None
        self._is_asking_others = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking_others = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_react(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._react(name)

        spec.loader.exec_module = execute_and_react
        return spec
