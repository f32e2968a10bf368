"""Shards of labels, each of which numbers its classes in its own way."""

from __future__ import annotations

import numpy as np

from gpuslab.errors import UnreadableError
from gpuslab.sources.protocol import Source, details_of
from gpuslab.sources.wrappers.annotations import class_names
from gpuslab.sources.wrappers.elementwise import Elementwise


class Classes:
    """The union of the shards' class names, in the order in which they first appear."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._first: tuple[str, bool] | None = None  # a shard's name, and whether it names its classes

    def relabelled(self, source: Source) -> Source:
        """The source with the union's codes, which is `source` itself where those are its own."""
        names = class_names(details_of(source), source.name) if source.dtype.kind in "iuf" else None
        self._first = first, has_names = self._first or (source.name, names is not None)
        if has_names != (names is not None):
            named, other = (first, source.name) if has_names else (source.name, first)
            raise UnreadableError(f"{named} names its classes and {other} doesn't, so their codes can't be matched.")
        if names is None:
            return source
        if names[: len(self.names)] == self.names[: len(names)]:
            self.names = max(self.names, names, key=len)
            return source
        if len(set(names)) < len(names) or len(set(self.names)) < len(self.names):
            raise UnreadableError(
                f"{source.name} lists its classes otherwise than {first}, and a name occurs twice, so their codes "
                "can't be matched. Give each class its own name."
            )
        if len(names) in source.shape[1:]:
            raise UnreadableError(
                f"{source.name} has a value for each class, and lists its classes otherwise than {first}. Save them "
                "in one order, or as one code for each row."
            )
        self.names = list(dict.fromkeys([*self.names, *names]))
        numbers = {name: number for number, name in enumerate(self.names)}
        return Relabelled(source, [numbers[name] for name in names], self)


class Relabelled(Elementwise):
    """A shard's labels in the codes of all shards. A code that names no class, such as -1, stays."""

    def __init__(self, inner: Source, codes: list[int], classes: Classes) -> None:
        super().__init__(inner)
        self._classes = classes
        largest = -max(codes) - 1 if inner.dtype.kind == "i" else max(codes)
        self.dtype = np.promote_types(inner.dtype, np.min_scalar_type(largest))
        self._codes = np.array(codes, self.dtype)

    def convert(self, stored: np.ndarray, out: np.ndarray) -> None:
        is_named = (stored >= 0) & (stored < len(self._codes))
        if ((stored >= len(self._codes)) & (stored < len(self._classes.names))).any():
            raise OSError(f"it names {len(self._codes)} classes, and holds a higher code")
        if stored.dtype.kind == "f" and (stored[is_named] % 1).any():
            raise OSError(
                "it lists its classes otherwise than the first shard, and holds fractions, which are no codes"
            )
        out[...] = stored
        out[is_named] = self._codes[stored[is_named].astype(np.intp)]
