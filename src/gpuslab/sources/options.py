"""How a source is named, beyond its path."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, NamedTuple

from gpuslab.common.rows import Rows
from gpuslab.errors import ArgumentError, NoKeysError
from gpuslab.pickles import stable_name
from gpuslab.sources.protocol import Source
from gpuslab.sources.secrets import public_options, public_url

# Besides True, for floats, and False, for what is stored, `unpack` may be one of these.
AS_MEANT = "as meant"  # the default: floats where values are packed, and integers stay integers
# `unpack=True` where several arrays are taken: those that declare nothing, such as labels, stay as they are.
WHERE_PACKED = "where packed"
OPEN_ARGUMENTS = "key field dtype axis split strict unpack stored_dtype shape offset storage_options".split()  # noqa: SIM905


def for_several_arrays(unpack: bool | None) -> bool | str | None:
    return WHERE_PACKED if unpack else unpack


@stable_name
@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `gpuslab.open` that choose an array."""

    key: str | None = None
    field: str | None = None
    axis: int = 0
    split: str | None = None
    strict: bool = False
    stored_dtype: Any = None
    shape: Any = None
    offset: int = 0
    storage_options: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    unpack: bool | str = False
    is_checked: bool = False  # for what is ambiguous; the pickles of earlier releases open without that, as they did
    any_sparse_format: bool = False  # for `convert`, which alone can read those that aren't stored by rows

    def refuse(self, names: str, reason: str) -> None:
        """Raises if one of these options is set: they mean nothing to some source, and must not be ignored."""
        for name in names.split():
            value, default = getattr(self, name), getattr(Options(), name)
            is_set = value is not None if default is None else value != default  # a shape may be an ndarray
            if is_set:
                raise (NoKeysError if name == "key" else ArgumentError)(f"{reason}. Leave {name}= out.")


@stable_name
class Location(NamedTuple):
    """Enough to open an array again in another process. Its pickle holds no credential."""

    path: str | tuple[str, ...]
    options: Options

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path

    def __reduce__(self) -> tuple[object, ...]:
        path = public_url(self.path) if isinstance(self.path, str) else tuple(map(public_url, self.path))
        storage_options = public_options(self.options.storage_options or {}) or None
        return Location, (path, dataclasses.replace(self.options, storage_options=storage_options))

    def __deepcopy__(self, memo: object) -> Location:
        return self


class Opened(NamedTuple):
    """A source, with what opening learnt of it."""

    source: Source
    key: str | None = None  # in full
    rows: Rows | None = None  # those of a split
