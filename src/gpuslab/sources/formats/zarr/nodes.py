"""The arrays and groups of a Zarr store: where their metadata lies, and their attributes.

Consolidated metadata is never trusted for an array's shape, since it goes stale.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any, Iterator, NamedTuple

from gpuslab.common.sizes import format_size
from gpuslab.errors import UnreadableError
from gpuslab.sources.formats.sparse import marked_format
from gpuslab.sources.formats.zarr.grid import most_metadata_bytes, read_object
from gpuslab.sources.storage.stores import Store, joined

_DEEPEST = 32  # groups, since a link can make a loop


class ArrayNode(NamedTuple):
    """An array's place in its store, and its metadata."""

    store: Store
    key: str
    metadata_key: str
    metadata: dict[str, Any]

    @property
    def name(self) -> str:
        return name_at(self.store, self.key)

    @property
    def is_format_3(self) -> bool:
        return self.metadata_key.endswith("zarr.json")

    def dimension_keys(self) -> list[str | None]:
        """The key of each axis's coordinate. Empty if the axes have no names."""
        names = self.metadata.get("dimension_names") or attributes_at(self.store, self.key).get("_ARRAY_DIMENSIONS")
        if not isinstance(names, list) or len(names) != len(self.metadata["shape"]):
            return []
        return [name and joined(self.key.rpartition("/")[0], str(name)) for name in names]


def name_at(store: Store, key: str) -> str:
    return f"{store.name}:/{key}" if key else store.name


def json_at(store: Store, key: str) -> dict[str, Any] | None:
    text = read_object(store, key, most := most_metadata_bytes())
    if text is not None and len(text) > most:
        raise UnreadableError(
            f"{store.name}/{key} holds more than {format_size(most)} of metadata. If that is no damage, raise "
            "host_memory to four times its size."
        )
    try:
        return None if text is None else dict(json.loads(text) or {})
    except (RecursionError, TypeError, ValueError) as error:
        raise UnreadableError(f"{store.name}/{key} is not valid Zarr metadata: {error}.") from error


def array_at(store: Store, key: str) -> ArrayNode | None:
    if (metadata := json_at(store, joined(key, "zarr.json"))) is not None:
        is_array = metadata.get("node_type") == "array"
        return ArrayNode(store, key, joined(key, "zarr.json"), metadata) if is_array else None
    metadata = json_at(store, joined(key, ".zarray"))
    return None if metadata is None else ArrayNode(store, key, joined(key, ".zarray"), metadata)


def attributes_at(store: Store, key: str) -> dict[str, Any]:
    """The attributes of an array or a group. Raises if they can't be read, since they may say how values are packed."""
    if (metadata := json_at(store, joined(key, "zarr.json"))) is None:
        return json_at(store, joined(key, ".zattrs")) or {}
    if not isinstance(attributes := metadata.get("attributes") or {}, dict):
        raise UnreadableError(f"The attributes of {name_at(store, key)} are not valid Zarr metadata.")
    return attributes


def array_keys(store: Store, key: str) -> Iterator[str]:
    """The keys of the arrays and sparse matrices at or under this key."""
    try:
        is_array = array_at(store, key) is not None or bool(marked_format(attributes_at(store, key)))
    except UnreadableError:  # it is listed, and says what is wrong when it is opened
        if not key:
            raise
        is_array = True
    if is_array:
        yield key
    elif key.count("/") < _DEEPEST:
        for child in store.children(key):
            yield from array_keys(store, joined(key, child))


def groups_under(store: Store, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The key and the attributes of each readable group at or under this key."""
    with contextlib.suppress(UnreadableError):
        if array_at(store, key) is None and key.count("/") < _DEEPEST:
            yield key, attributes_at(store, key)
            for child in store.children(key):
                yield from groups_under(store, joined(key, child))


def groups_around(key: str) -> list[str]:
    """The keys of the groups that hold this key, from the root inwards."""
    parts = key.split("/") if key else []
    return ["/".join(parts[:depth]) for depth in range(len(parts))]
