"""`checkpoint.values`: as JSON, and as it was a while ago."""

from __future__ import annotations

import itertools
import json
from typing import Any

import numpy as np

from gpuslab.errors import WrongTypeError

_MOST_COPIED = 64  # items that are copied in depth
_MOST_LISTED = 10_000  # items of a list or a dict; a longer one is taken for a history, which only grows
_MOST_COPIED_BYTES = 2**16


class _Beginning:
    def __init__(self, history: list[Any] | dict[Any, Any]) -> None:
        self._history, self._length = history, len(history)
        self._last = history[-1] if isinstance(history, list) else None

    def is_intact(self) -> bool:
        history = self._history
        return len(history) >= self._length and (isinstance(history, dict) or history[self._length - 1] is self._last)

    def tolist(self) -> Any:
        if isinstance(self._history, dict):
            return dict(itertools.islice(self._history.items(), self._length))
        return self._history[: self._length]


def noted(value: Any) -> Any:
    """What `as_json` later turns into today's value. It is cheap enough for each step, however long a history is."""
    if isinstance(value, np.ndarray):
        return value.copy() if value.nbytes <= _MOST_COPIED_BYTES else value
    if not isinstance(value, (list, dict)):
        return value
    if len(value) > _MOST_COPIED:
        return _Beginning(value) if len(value) > _MOST_LISTED else value.copy()
    return list(map(noted, value)) if isinstance(value, list) else {key: noted(each) for key, each in value.items()}


def is_intact(value: Any) -> bool:
    """Whether what `noted` took for histories has only grown since."""
    if isinstance(value, (list, dict)):
        return all(map(is_intact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, _Beginning) or value.is_intact()


def as_json(values: Any) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(values, default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise WrongTypeError(f"checkpoint.values must hold JSON values or NumPy's: {error}") from error
