"""Checking users' arguments."""

from __future__ import annotations

import difflib
import operator
import types
from typing import Iterable, Sequence, TypeVar

from gpuslab.errors import ArgumentError, WrongTypeError

Class = TypeVar("Class", bound=type)

_MADE_BY = {
    "Contents": "info",
    "DatasetMethods": "load",
    "LazyArray": "open",
    "Plan": "plan",
    "Sequences": "sequences",
    "Writer": "create",
}


def whole_number(value: object, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise ArgumentError(f"{name}={value!r} must be a whole number from {least}.")
    return operator.index(value)


def require_known(given: Iterable[str], function: str, known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            guess = "".join(f" Did you mean {each}=?" for each in difflib.get_close_matches(name, known, 1))
            raise WrongTypeError(f"gpuslab.{function} has no argument {name!r}.{guess} It takes {', '.join(known)}.")


def unnamed_in_errors(private: Class) -> Class:
    """Keep a private class's name out of Python's own errors for a wrong argument, as before Python 3.10."""
    for method in vars(private).values():
        if isinstance(method, types.FunctionType):
            method.__qualname__ = method.__name__
    return private


def kind_of(value: object) -> str:
    """The name of the value's class, for a message. gpuslab's private ones are named by what made them."""
    own = [kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith("gpuslab")]
    return next((f"result of gpuslab.{_MADE_BY[name]}" for name in own if name in _MADE_BY), type(value).__name__)
