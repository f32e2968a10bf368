"""Zarr arrays of numbers or of text, in formats 2 and 3.

Read here rather than through zarr-python, whose releases for the Pythons that run Theano don't know format 3.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from typing import Any, Iterator

import numpy as np

from gpuslab.errors import GpuslabError, NoKeysError, NotInstalledError, UnreadableError, WrongTypeError
from gpuslab.sources.formats.keys import no_such_key, only_key
from gpuslab.sources.formats.sparse import marked_format, matrix_in_group
from gpuslab.sources.formats.zarr import nodes
from gpuslab.sources.formats.zarr.extensions import require_understood
from gpuslab.sources.formats.zarr.grid import ChunkGrid
from gpuslab.sources.formats.zarr.metadata import ZarrLayout, codec_names, layout_of_numbers, layout_of_text
from gpuslab.sources.formats.zarr.nodes import ArrayNode
from gpuslab.sources.options import Opened, Options
from gpuslab.sources.protocol import Details, Neighbour, Source, chunk_region
from gpuslab.sources.storage.magic import is_zarr
from gpuslab.sources.storage.stores import Folder, Store, joined


def open_zarr(store: Store, options: Options, borrowed: bool = False) -> Opened:
    """The array of numbers or the sparse matrix that the key names, or that is alone under it."""
    key = (options.key or "").strip("/")
    source = None if ".." in key.split("/") else _source_at(store, key, options.strict, borrowed)
    if source is None:
        key = _only_key_under(store, key)
        source = _source_at(store, key, options.strict, borrowed)
    if source is None:
        raise no_such_key(store.name, key, list(nodes.array_keys(store, "")))
    return Opened(source, key)


def open_zarr_text(store: Store, options: Options) -> tuple[ZarrTexts, dict[str, Any]] | None:
    """The vector of text that the key names, or that is alone under it, with its attributes."""
    key = (options.key or "").strip("/")
    keys = [] if ".." in key.split("/") else list(itertools.islice(nodes.array_keys(store, key), 2))
    node = nodes.array_at(store, keys[0]) if len(keys) == 1 else None
    source = _text_in(node) if node else None
    if source is None or len(source.shape) != 1:
        return None
    return ZarrTexts(source, keys[0]), nodes.attributes_at(store, keys[0])


def _only_key_under(store: Store, key: str) -> str:
    if key and nodes.array_at(store, "") is not None:
        raise NoKeysError(f"{store.name} has no array {key!r}: it is itself one array. Leave key= out.")
    keys, prefixes = list(nodes.array_keys(store, "")), [key]
    if len(tops := store.children("")) == 1:  # the store may have been zipped together with its folder
        prefixes.append(joined(tops[0], key))
    for prefix in prefixes:
        if choices := [each for each in keys if not prefix or f"{each}/".startswith(f"{prefix}/")]:
            return only_key(store.name, choices)
    if key:
        raise no_such_key(store.name, key, keys)
    return only_key(store.name, keys)


def _source_at(store: Store, key: str, strict: bool, borrowed: bool) -> Source | None:
    """The array of numbers or the sparse matrix at this key."""

    def array(at: str) -> ZarrSource | None:
        node = nodes.array_at(store, at)
        return _numbers_in(node, strict, borrowed) if node else None

    if (source := array(key)) or not marked_format(attributes := nodes.attributes_at(store, key)):
        return source
    return matrix_in_group(nodes.name_at(store, key), attributes, lambda part: array(joined(key, part)))


def _numbers_in(node: ArrayNode, strict: bool = False, borrowed: bool = False) -> ZarrSource:
    with _parsing(node.name):
        layout = layout_of_numbers(node.metadata, node.is_format_3)
    return ZarrSource(node, layout, strict, borrowed)


def _text_in(node: ArrayNode) -> ZarrSource | None:
    """The array as a source of text. None if it is no text, or is stored in a way that isn't known here."""
    try:
        with _parsing(node.name):
            layout = layout_of_text(node.metadata, node.is_format_3)
    except GpuslabError:
        return None
    return ZarrSource(node, layout, strict=False, borrowed=False)


def _neighbour(store: Store, key: str) -> Neighbour | None:
    attributes, node = nodes.attributes_at(store, key), nodes.array_at(store, key)
    if node is None:
        return Neighbour(attributes) if attributes else None
    return Neighbour(attributes, node.dimension_keys, functools.partial(_all_values, node))


def _all_values(node: ArrayNode) -> np.ndarray | None:
    """A small array read whole, such as a coordinate or a mask. None if it holds neither numbers nor text."""
    source: ZarrSource | None
    try:
        source = _numbers_in(node)
    except WrongTypeError:
        source = _text_in(node)
    if source is None:
        return None
    values = np.empty(source.shape, source.dtype)
    for index in np.ndindex(*(-(-length // size) for length, size in zip(source.shape, source.chunks))):
        region = chunk_region(source, index)
        values[region] = _chunk_of(source, index)[tuple(slice(part.stop - part.start) for part in region)]
    return values


def _chunk_of(source: ZarrSource, index: tuple[int, ...]) -> np.ndarray:
    """One chunk, for a reader that isn't a column and so doesn't name the array in its errors."""
    try:
        return source.read_chunk(index, None)
    except MemoryError:
        raise
    except Exception as error:  # each codec has its own for damage
        raise UnreadableError(f"Can't read chunk {index} of {source.name}: {error}") from error


def _from_the_root(node: ArrayNode) -> ArrayNode:
    """The array as a member of the outermost group. One that is named by its own folder has its neighbours too."""
    if not isinstance(node.store, Folder):
        return node
    folder = own = os.path.abspath(node.store.name)
    above = ""
    while (around := os.path.dirname(folder)) != folder and is_zarr(around):
        folder, above = around, joined(os.path.basename(folder), above)
    if folder == own:
        return node
    root = Folder(folder, may_change=True)
    return ArrayNode(root, joined(above, node.key), joined(above, node.metadata_key), node.metadata)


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


class ZarrTexts:
    """A vector of text, whose entries are str or bytes. A block is a chunk."""

    def __init__(self, source: ZarrSource, key: str) -> None:
        self._source, self.name, self.key = source, source.name, key
        self.length, self.block_rows = source.shape[0], source.chunks[0]

    def read(self, start: int, stop: int) -> list[str | bytes]:
        """The entries from one row to another, within one block."""
        number, offset = divmod(start, self.block_rows)
        return _chunk_of(self._source, (number,))[offset : offset + stop - start].tolist()


class ZarrSource:
    """One array of a store, as a chunk source."""

    def __init__(self, node: ArrayNode, layout: ZarrLayout, strict: bool, borrowed: bool) -> None:
        self.name, self.borrowed = node.name, borrowed
        self.shape, self.dtype, self.chunks = layout.shape, layout.decoder.dtype, layout.decoder.shape
        self._node, self._store, self._key, self._strict = node, node.store, node.key, strict
        if node.is_format_3:
            self._require_understood_groups()
        self._version = node.store.version(node.metadata_key)
        if not node.is_format_3 and not node.metadata.get("dimension_separator") and self._is_nested():
            layout = layout._replace(key_separator="/")
        self._layout, self._grid = layout, ChunkGrid(node.store, node.key, layout, may_change=borrowed)

    def _require_understood_groups(self) -> None:
        """Raises for an unknown extension of a group around the array, since it may speak of the array."""
        for group in nodes.groups_around(self._key):
            if (metadata := nodes.json_at(self._store, joined(group, "zarr.json"))) is not None:
                with _parsing(f"The group /{group} around {self.name}"):
                    require_understood(metadata)

    def _is_nested(self) -> bool:
        """Whether chunks lie in folders. Older releases of zarr didn't record it, and all would seem absent."""
        store, first = self._store, joined(self._key, ".".join("0" * len(self.shape)))
        if len(self.shape) < 2 or store.exists(first):
            return False
        if store.exists(joined(self._key, *"0" * len(self.shape))):
            return True
        with contextlib.suppress(UnreadableError):  # a server that lists nothing
            return any(map(str.isdecimal, store.children(self._key)))
        return False

    def details(self) -> Details:
        store, metadata, from_the_root = self._store, self._node.metadata, _from_the_root(self._node)
        return Details(
            compression=", ".join(codec_names(metadata)) or None,
            attributes=nodes.attributes_at(store, self._key),
            groups=lambda: {group: nodes.attributes_at(store, group) for group in nodes.groups_around(self._key)},
            all_groups=lambda: dict(nodes.groups_under(store, "")),
            fill_value=None if metadata["fill_value"] is None else self._layout.fill_value,
            count_absent=self._grid.count_absent,
            key=from_the_root.key,
            dimensions=from_the_root.dimension_keys,
            neighbour=functools.partial(_neighbour, from_the_root.store),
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
            version = self._store.version(self._node.metadata_key)
        except FileNotFoundError:
            raise OSError("the store was moved or deleted after it was opened") from None
        if version != self._version and not self.borrowed:
            raise OSError("the array was replaced or resized after it was opened; open it again")
