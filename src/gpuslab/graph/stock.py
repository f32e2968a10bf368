"""Telling the framework's own Ops from a user's, which may have any name, and may depend on more than their inputs."""

from __future__ import annotations

from gpuslab.framework import fw


def is_stock(op: fw.Op) -> bool:
    return type(op).__module__.startswith(f"{fw.core.__name__}.") and type(op).__name__ != "FromFunctionOp"
