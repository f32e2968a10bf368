"""The ndarray that a lazy private copy gives for a row."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

WRITING_FUNCTIONS = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)


class LentRows(np.ndarray):
    """It is flagged read-only, so that no write goes unnoticed. The usual ones make the copy real, and then go on."""

    _copy: weakref.ref[Any] | None = None

    @classmethod
    def of(cls, values: np.ndarray, copy: Any) -> LentRows:
        rows = values.view(cls)
        rows.flags.writeable, rows._copy = False, weakref.ref(copy)
        return rows

    def __array_finalize__(self, parent: Any) -> None:
        self._copy = None if self.flags.writeable else getattr(parent, "_copy", None)

    def _unlocked(self) -> np.ndarray:
        if self._copy is not None:
            if (copy := self._copy()) is not None:
                copy.make_real()
            self.flags.writeable, self._copy = True, None
        return np.asarray(self)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._unlocked()[index] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if out := options.get("out"):
            options["out"] = tuple(map(_for_writing, out))
        if method == "at":
            _for_writing(inputs[0])
        if "where" in options:
            options["where"] = _plain(options["where"])
        result = getattr(ufunc, method)(*map(_plain, inputs), **options)
        return out[0] if out and len(out) == 1 else result

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        _for_writing(arguments[0] if function in WRITING_FUNCTIONS and arguments else options.get("out"))
        return super().__array_function__(function, types, arguments, options)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)


def _for_writing(array: Any) -> Any:
    return array._unlocked() if isinstance(array, LentRows) else array


def _plain(array: Any) -> Any:
    return np.asarray(array) if isinstance(array, LentRows) else array


def _writing(name: str) -> Any:
    return lambda self, *arguments, **options: getattr(self._unlocked(), name)(*arguments, **options)


for _name in ("fill", "partition", "put", "sort"):
    setattr(LentRows, _name, _writing(_name))
