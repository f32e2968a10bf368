"""Checking users' arguments."""

from __future__ import annotations

import operator
from typing import Any

from gpuslab.errors import ArgumentError


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise ArgumentError(f"{name}={value!r} must be a whole number from {least}.")
    return operator.index(value)
