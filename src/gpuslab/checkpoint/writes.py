"""Learning of each write to a shared variable, by a compiled function or by `set_value`.

The frameworks have no hook for that, and an update in place leaves no trace. So the two methods are wrapped.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Iterable, Mapping, Protocol, Sequence

from gpuslab import framework


class Listener(Protocol):
    def before_write(self, writer: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> None:
        """`writer` is the function that is called, or the variable that is set."""

    def after_write(self, writer: Any) -> None:
        """Not called if the write raises."""


_listeners: list[weakref.ref[Listener]] = []


def listen(listener: Listener, variables: Iterable[Any]) -> None:
    """Tells the listener of each write, for as long as it lives."""
    for variable in variables:
        _wrap(framework.fw.core.compile.Function, "__call__")
        _wrap(next(kind for kind in type(variable).__mro__ if "set_value" in vars(kind)), "set_value")
    _listeners[:] = [*(each for each in _listeners if each() is not None), weakref.ref(listener)]


def containers_written_by(writer: Any) -> list[Any]:
    if hasattr(writer, "maker"):
        return [getattr(each.variable, "container", None) for each in writer.maker.inputs if each.update is not None]
    return [writer.container]


@functools.lru_cache(None)  # once
def _wrap(kind: type, name: str) -> None:
    method: Callable[..., Any] = getattr(kind, name)

    @functools.wraps(method)
    def told(self: Any, /, *arguments: Any, **named: Any) -> Any:
        listeners = [listener for each in _listeners if (listener := each()) is not None]
        for listener in listeners:
            listener.before_write(self, arguments, named)
        result = method(self, *arguments, **named)
        for listener in listeners:
            listener.after_write(self)
        return result

    setattr(kind, name, told)
