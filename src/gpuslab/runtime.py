"""The owner of a process's settings, counters, workers, buffer pool and ledger.

Each of those is a class in its own layer, which asks for its instance with `owned`. The runtime imports none of them.
"""

from __future__ import annotations

import os
from typing import Any, TypeVar

Part = TypeVar("Part")


class Runtime:
    """One instance of each part, made when it is first asked for.

    A part may have `close`, `after_configure`, `after_fork` and `after_fork_in_parent`.
    """

    def __init__(self) -> None:
        self.parts: dict[type, Any] = {}

    def tell_parts(self, method: str) -> None:
        for part in list(self.parts.values()):
            if hasattr(part, method):
                getattr(part, method)()


_current = Runtime()


def owned(kind: type[Part]) -> Part:
    """The process's instance of this class."""
    parts = _current.parts
    return parts[kind] if kind in parts else parts.setdefault(kind, kind())


def tell_parts(method: str) -> None:
    _current.tell_parts(method)


def renew() -> None:
    """End the threads, free the memory, and go on with default settings and counters at zero."""
    global _current
    _current.tell_parts("close")
    _current = Runtime()


os.register_at_fork(
    after_in_child=lambda: tell_parts("after_fork"), after_in_parent=lambda: tell_parts("after_fork_in_parent")
)
