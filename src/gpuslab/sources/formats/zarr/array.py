"""Zarr arrays, formats 2 and 3.

Read here rather than through zarr-python, whose releases for the Pythons that run Theano don't know format 3.
Consolidated metadata is never trusted for an array's shape, since it goes stale.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
from typing import Any, Iterator

import numpy as np

from gpuslab.common.sizes import format_size
from gpuslab.errors import NoKeysError, NotInstalledError, UnreadableError, WrongTypeError
from gpuslab.sources.formats.keys import no_such_key, only_key
from gpuslab.sources.formats.sparse import marked_format, matrix_in_group
from gpuslab.sources.formats.zarr.extensions import require_understood
from gpuslab.sources.formats.zarr.grid import ChunkGrid, most_metadata_bytes, read_object
from gpuslab.sources.formats.zarr.metadata import codec_names, parse_format_2, parse_format_3
from gpuslab.sources.formats.zarr.neighbours import numbers_of
from gpuslab.sources.formats.zarr.texts import ZarrTexts, texts_at
from gpuslab.sources.options import Opened, Options
from gpuslab.sources.protocol import Details, Neighbour
from gpuslab.sources.storage.magic import is_zarr
from gpuslab.sources.storage.stores import Folder, Store, joined

_DEEPEST = 32  # groups, since a link can make a loop


def open_zarr(store: Store, options: Options, borrowed: bool = False) -> Opened:
    key = (options.key or "").strip("/")
    source = None if ".." in key.split("/") else _source_at(store, key, options.strict, borrowed)
    if source is None:
        if key and _array_metadata(store, "") is not None:
            raise NoKeysError(f"{store.name} has no array {key!r}: it is itself one array. Leave key= out.")
        keys = list(_array_keys(store, ""))
        # The store may have been zipped together with its folder.
        prefixes = [key, *(joined(top, key) for top in store.children("") if len(store.children("")) == 1)]
        within = ([each for each in keys if f"{each}/".startswith(f"{at}/".lstrip("/"))] for at in prefixes)
        choices = next(filter(None, within), [])
        if key and not choices:
            raise no_such_key(store.name, key, keys)
        key = only_key(store.name, choices)
        source = _source_at(store, key, options.strict, borrowed)
    return Opened(source, key)


def open_zarr_text(store: Store, options: Options) -> tuple[ZarrTexts, dict[str, Any]] | None:
    """The vector of text that the key names, or that is alone under it, with its attributes."""
    key = (options.key or "").strip("/")
    keys = [] if ".." in key.split("/") else list(itertools.islice(_array_keys(store, key), 2))
    found = _array_metadata(store, keys[0]) if len(keys) == 1 else None
    texts = texts_at(store, keys[0], *found) if found else None
    return (texts, _attributes(store, keys[0])) if texts else None


def _source_at(store: Store, key: str, strict: bool, borrowed: bool) -> Any:
    """An array or a sparse matrix, or None."""

    def array(at: str) -> ZarrSource | None:
        found = _array_metadata(store, at)
        return found and ZarrSource(store, at, *found, strict, borrowed)

    if (source := array(key)) or not marked_format(attributes := _attributes(store, key)):
        return source
    name = f"{store.name}:/{key}" if key else store.name
    return matrix_in_group(name, attributes, lambda part: array(joined(key, part)))


def _json(store: Store, key: str) -> dict[str, Any] | None:
    text = read_object(store, key, most := most_metadata_bytes())
    if text is not None and len(text) > most:
        raise UnreadableError(
            f"{store.name}/{key} holds more than {format_size(most)} of metadata. If that is no damage, raise "
            "host_memory to four times its size."
        )
    try:
        return None if text is None else dict(json.loads(text))
    except (RecursionError, TypeError, ValueError) as error:
        raise UnreadableError(f"{store.name}/{key} is not valid Zarr metadata: {error}.") from error


def _array_metadata(store: Store, key: str) -> tuple[str, dict[str, Any]] | None:
    """The metadata's own key, and its contents."""
    if (metadata := _json(store, joined(key, "zarr.json"))) is not None:
        return (joined(key, "zarr.json"), metadata) if metadata.get("node_type") == "array" else None
    metadata = _json(store, joined(key, ".zarray"))
    return None if metadata is None else (joined(key, ".zarray"), metadata)


def _array_keys(store: Store, key: str) -> Iterator[str]:
    try:
        is_array = _array_metadata(store, key) is not None or bool(marked_format(_attributes(store, key)))
    except UnreadableError:  # it is listed, and says what is wrong when it is opened
        if not key:
            raise
        is_array = True
    if is_array:
        yield key
    elif key.count("/") < _DEEPEST:
        for child in store.children(key):
            yield from _array_keys(store, joined(key, child))


def _group_keys(store: Store, key: str) -> Iterator[str]:
    with contextlib.suppress(UnreadableError):
        if _array_metadata(store, key) is None and key.count("/") < _DEEPEST:
            yield key
            for child in store.children(key):
                yield from _group_keys(store, joined(key, child))


def _attributes(store: Store, key: str) -> dict[str, Any]:
    with contextlib.suppress(TypeError, ValueError):  # the values can be read without them
        own = _json(store, joined(key, ".zattrs"))
        return dict(own or (_json(store, joined(key, "zarr.json")) or {}).get("attributes") or {})
    return {}


def _dimension_keys(store: Store, key: str, metadata: dict[str, Any]) -> list[str | None]:
    names = metadata.get("dimension_names") or _attributes(store, key).get("_ARRAY_DIMENSIONS")
    if not isinstance(names, list) or len(names) != len(metadata["shape"]):
        return []
    return [name and joined(key.rpartition("/")[0], str(name)) for name in names]


def _neighbour(store: Store, key: str) -> Neighbour | None:
    attributes, found = _attributes(store, key), _array_metadata(store, key)
    if found is None:
        return Neighbour(attributes) if attributes else None
    metadata_key, metadata = found

    def values() -> np.ndarray | None:
        try:
            return numbers_of(ZarrSource(store, key, metadata_key, metadata, strict=False, borrowed=False))
        except WrongTypeError:
            texts = texts_at(store, key, metadata_key, metadata)
            return texts.whole() if texts else None

    return Neighbour(attributes, lambda: _dimension_keys(store, key, metadata), values)


def _from_the_root(store: Store, key: str) -> tuple[Store, str]:
    """The outermost group and the key in it. An array that is named by its own folder has its neighbours too."""
    if not isinstance(store, Folder):
        return store, key
    folder = own = os.path.abspath(store.name)
    while (around := os.path.dirname(folder)) != folder and is_zarr(around):
        folder, key = around, joined(os.path.basename(folder), key)
    return (store if folder == own else Folder(folder, may_change=True)), key


def _groups_around(key: str) -> list[str]:
    parts = key.split("/") if key else []
    return ["/".join(parts[:depth]) for depth in range(len(parts))]


@contextlib.contextmanager
def _parsing(name: str) -> Iterator[None]:
    """Turns what is wrong with a node's metadata into an error that names the node."""
    try:
        yield
    except (NotInstalledError, WrongTypeError) as error:
        raise type(error)(f"{name} can't be read: {error}") from None
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        reason = f"its metadata lacks or misstates {error}" if isinstance(error, KeyError) else error
        raise UnreadableError(
            f"{name} can't be read: {reason}. Write it again as a plain numeric array with Blosc, zstd or gzip."
        ) from error


class ZarrSource:
    """One array of a store, as a chunk source."""

    def __init__(
        self, store: Store, key: str, metadata_key: str, metadata: dict[str, Any], strict: bool, borrowed: bool
    ) -> None:
        self.name = f"{store.name}:/{key}" if key else store.name
        self.borrowed = borrowed
        is_format_3 = metadata_key.endswith("zarr.json")
        with _parsing(self.name):
            self._layout = (parse_format_3 if is_format_3 else parse_format_2)(metadata)
        for group in _groups_around(key) if is_format_3 else ():  # a group's extension may speak of its arrays
            if (node := _json(store, joined(group, "zarr.json"))) is not None:
                with _parsing(f"The group /{group} around {self.name}"):
                    require_understood(node)
        self.shape, self.dtype, self.chunks = self._layout.shape, self._layout.decoder.dtype, self._layout.decoder.shape
        self._store, self._key, self._strict = store, key, strict
        self._metadata_key, self._metadata = metadata_key, metadata
        self._version = store.version(metadata_key)
        if not is_format_3 and not metadata.get("dimension_separator") and self._is_nested():
            self._layout = self._layout._replace(key_separator="/")
        self._grid = ChunkGrid(store, key, self._layout, may_change=borrowed)

    def _is_nested(self) -> bool:
        """Older releases of zarr didn't record it, and every chunk would seem absent."""
        store, first = self._store, joined(self._key, ".".join("0" * len(self.shape)))
        if len(self.shape) < 2 or store.exists(first):
            return False
        if store.exists(joined(self._key, *"0" * len(self.shape))):
            return True
        with contextlib.suppress(UnreadableError):  # a server that lists nothing
            return any(map(str.isdecimal, store.children(self._key)))
        return False

    def details(self) -> Details:
        groups, (root, key) = _groups_around(self._key), _from_the_root(self._store, self._key)
        return Details(
            compression=", ".join(codec_names(self._metadata)) or None,
            attributes=_attributes(self._store, self._key),
            groups=lambda: {group: _attributes(self._store, group) for group in groups},
            all_groups=lambda: {group: _attributes(self._store, group) for group in _group_keys(self._store, "")},
            fill_value=None if self._metadata["fill_value"] is None else self._layout.fill_value,
            count_absent=self._grid.count_absent,
            key=key,
            dimensions=lambda: _dimension_keys(root, key, self._metadata),
            neighbour=functools.partial(_neighbour, root),
        )

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        try:
            stored = self._grid.stored(index)
        except Exception:  # not on Ctrl-C, after which the server must not be awaited again
            self._require_unchanged()
            raise
        self._require_unchanged()
        if stored is not None:
            within = [n - k * size for n, k, size in zip(self.shape, index, self.chunks)] if self._strict else None
            try:
                return self._layout.decoder.decode(stored, out, within)
            except Exception:
                self._grid.allow_repair(index)
                raise
        if self._strict:
            raise OSError(f"chunk {index} is absent, and strict=True forbids its fill value")
        return np.broadcast_to(self._layout.fill_value, self.chunks)

    def _require_unchanged(self) -> None:
        try:
            version = self._store.version(self._metadata_key)
        except FileNotFoundError:
            raise OSError("the store was moved or deleted after it was opened") from None
        if version != self._version and not self.borrowed:
            raise OSError("the array was replaced or resized after it was opened; open it again")
