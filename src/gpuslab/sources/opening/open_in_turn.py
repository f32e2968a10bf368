"""Arrays of more files than a process may have open."""

from __future__ import annotations

import functools
import os
from typing import Callable, Iterable, NamedTuple, Sequence, cast

from gpuslab.errors import UnreadableError
from gpuslab.pickles import stable_name
from gpuslab.sources.absent import AbsentSource
from gpuslab.sources.storage.files import OpenFile
from gpuslab.sources.storage.versions import Versions
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.composite import most_open_files


class _Closed(NamedTuple):
    """A view's file, and its recipe as `__reduce__` gives it. Pickles hold this as a plain tuple."""

    path: str
    make: Callable[..., View]
    arguments: tuple[object, ...]


@stable_name
class OpenInTurn(Sequence[View]):
    """A list of views. Of a long list, those in local files are closed, and opened again when they are asked for."""

    def __init__(self, views: Iterable[View]) -> None:
        self._entries: list[View | _Closed] = []
        self._versions, most = Versions(), most_open_files()
        self._reopened = functools.lru_cache(most)(functools.partial(_reopen, self._entries, self._versions))
        for view in views:
            paths = view.location.paths if view.location else ()
            if len(self._entries) < most or len(paths) != 1 or view.source.borrowed or not os.path.isfile(paths[0]):
                self._entries.append(view)
            else:
                OpenFile(paths[0], self._versions)  # notes the version
                self._entries.append(_Closed(paths[0], *view.__reduce__()))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, number: int) -> View:  # type: ignore[override]
        entry = self._entries[number]
        return entry if isinstance(entry, View) else self._reopened(number)

    def __reduce__(self) -> tuple[object, ...]:
        recipes = [(None, *entry.__reduce__()) if isinstance(entry, View) else tuple(entry) for entry in self._entries]
        return _from_recipes, (recipes,)


def _reopen(entries: list[View | _Closed], versions: Versions, number: int) -> View:
    path, make, arguments = cast(_Closed, entries[number])
    try:
        file, view = OpenFile(path, versions), make(*arguments)
        file.require_unchanged()
        if isinstance(view.source, AbsentSource):
            raise OSError(view.source.reason)
    except OSError as error:
        raise UnreadableError(f"Can't open {path} again: {error}") from error
    return view


@stable_name
def _from_recipes(entries: list[_Closed]) -> OpenInTurn:
    return OpenInTurn(make(*arguments) for _, make, arguments in entries)
