"""Telling the framework's own Ops from a user's, which may have any name, and may depend on more than their inputs."""

from __future__ import annotations

from gpuslab.framework import fw


def is_stock(op: fw.Op) -> bool:
    return type(op).__module__.startswith(f"{fw.core.__name__}.") and type(op).__name__ != "FromFunctionOp"


def scalar_op_of(node: fw.Apply | None) -> str:
    """The name of what an elementwise node computes, such as "Add". Empty for any other."""
    return type(node.op.scalar_op).__name__ if node and isinstance(node.op, fw.Elemwise) else ""
