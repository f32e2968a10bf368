"""From what the user passed to the source that reads it."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from typing import Any, Iterable

import numpy as np

from gpuslab.common.arguments import kind_of
from gpuslab.errors import ArgumentError, ArrayKeyError, MissingFileError, NoKeysError, UnreadableError, WrongTypeError
from gpuslab.sources.formats.foreign import ForeignSource, is_array_like
from gpuslab.sources.formats.keys import listing, no_such_key
from gpuslab.sources.formats.ndarray import MemorySource
from gpuslab.sources.formats.npy import SavedArrays
from gpuslab.sources.formats.npy_header import FileNotes, refuse_small_floats
from gpuslab.sources.formats.sliceable import SliceableSource
from gpuslab.sources.formats.sparse import ScipyMatrix, SparseMatrix, is_scipy_sparse, marked_format, matrix_in_group
from gpuslab.sources.formats.variables import VariableSource
from gpuslab.sources.names import is_path, is_url, resolve, without_secrets_in
from gpuslab.sources.opening.shards import shards_behind, shards_in
from gpuslab.sources.opening.stored import open_stored
from gpuslab.sources.options import WHERE_PACKED, Location, Opened, Options
from gpuslab.sources.protocol import Source
from gpuslab.sources.storage.magic import is_zarr
from gpuslab.sources.storage.versions import Versions
from gpuslab.sources.wrappers.axes import permuted
from gpuslab.sources.wrappers.composite import Picked, Shards
from gpuslab.sources.wrappers.fields import FieldSource
from gpuslab.sources.wrappers.relabelling import Classes
from gpuslab.sources.wrappers.shard_check import ShardCheck
from gpuslab.sources.wrappers.unpacking import is_unpacked, unpacked


def open_source(data: Any, options: Options) -> tuple[Opened, Location | None]:
    """The source of paths or of an array, and where it can be opened again if it is a stored one."""
    if is_path(data) or (isinstance(data, (list, tuple)) and data and all(map(is_path, data))):
        return _open_named([data] if is_path(data) else data, options)
    if type(data).__module__.startswith("anndata") and hasattr(data, "group"):  # a backed sparse matrix
        data = data.group
    if _is_instance(data, "h5py", "Group") and options.key is None:
        from gpuslab.sources.formats.hdf5.conventions import require_data

        require_data(data, f"{without_secrets_in(data.file.filename)}:{data.name}")
    is_group = _is_instance(data, "h5py", "Group") or _is_instance(data, "zarr", "Group")
    if is_group and not (options.key is None and marked_format(data.attrs)):
        if options.key is None:
            raise ArrayKeyError(f"{data} is a group, and no array. Choose one with key=: {listing(list(data))}.")
        if options.key not in data:
            raise no_such_key(str(data), options.key, list(data))
        return open_source(data[options.key], dataclasses.replace(options, key=None))
    opened, path = _adopt(data, options)
    return _arranged(opened, options), Location(path, dataclasses.replace(options, key=opened.key)) if path else None


def files_and_keys(names: Any, key: str | None) -> tuple[list[str], set[str | None]]:
    """The files or stores that paths, patterns and folders stand for, and the keys after their colons."""
    paths: list[str] = []
    resolved = list(map(resolve, names))
    for found, own_key in resolved:
        paths += _files_of(found, own_key or key) if isinstance(found, str) else found
    return paths, {own_key for _, own_key in resolved}


def _open_named(names: Iterable[object], options: Options) -> tuple[Opened, Location]:
    if not isinstance(options.key, (str, type(None))):
        raise ArgumentError(f"key={options.key!r} is no str. Give an array's name, such as 'x', or '0' in an npy file.")
    paths, keys = files_and_keys(names, options.key)
    if keys != {None}:
        if len(keys) > 1 or options.key is not None:
            kind = ArgumentError if len(keys) > 1 else NoKeysError
            raise kind("More than one key is given. Give one: after the colon, or as key=.")
        options = dataclasses.replace(options, key=keys.pop())
    try:
        return _open_paths(paths, options)
    except MissingFileError:
        if len(paths) > 1 or not is_url(paths[0]):
            raise
        if not (paths := shards_behind(paths[0], options.storage_options)):
            raise
    return _open_paths(paths, options)


def _open_paths(paths: list[str], options: Options) -> tuple[Opened, Location]:
    if len(paths) > 1:
        return _open_shards(paths, options)
    opened = _arranged(open_stored(paths[0], options, Versions(), FileNotes()), options)
    return opened, Location(paths[0], dataclasses.replace(options, key=opened.key or None))


def _open_shards(paths: list[str], options: Options) -> tuple[Opened, Location]:
    versions, notes = Versions(), {path: FileNotes() for path in paths}
    first = open_stored(paths[0], options, versions, notes[paths[0]])
    key, name, check = first.key, first.source.name, _check_of(first.source, options)
    classes, checked = Classes(), {paths[0]}
    del first

    def open_shard(path: str) -> Source:
        opened = open_stored(path, options, versions, notes[path])
        if re.sub(r"\d+", "0", opened.key or "") != re.sub(r"\d+", "0", key or ""):  # shards may be numbered inside too
            raise UnreadableError(
                f"{opened.source.name} is no shard of the same array as {name}: it has another name. Open them apart."
            )
        if options.is_checked and path not in checked:
            other = _check_of(opened.source, options)
            check.require_same_labels(other)
            if not options.unpack:
                check.require_same_packing(other)
            checked.add(path)
        if options.is_checked:
            opened = opened._replace(source=classes.relabelled(opened.source))
        source, _, rows = _arranged(opened, options)
        return source if rows is None else Picked(source, rows)

    def may_widen(source: Source) -> bool:
        return options.unpack in (True, WHERE_PACKED) or is_unpacked(source) or bool(classes.names)

    shards = Shards(paths, open_shard, may_widen)
    shards.classes = classes.names
    is_shared = key and not re.search(r"\d", key)
    return Opened(shards), Location(tuple(paths), dataclasses.replace(options, key=key) if is_shared else options)


def _axis_of(source: Source, options: Options) -> int:
    """The samples' axis, counted from the first."""
    rank = len(source.shape)
    if not isinstance(options.axis, (int, np.integer)) or (rank and not -rank <= options.axis < rank):
        raise ArgumentError(f"axis={options.axis!r} is not an axis of {source.name}, which has shape {source.shape}.")
    return int(options.axis % (rank or 1))


def _check_of(source: Source, options: Options) -> ShardCheck:
    """The check of a shard that has not yet been given its field and axis."""
    source = source.sources[0] if isinstance(source, SavedArrays) else source
    return ShardCheck(source, _axis_of(_chosen_field(source, options), options))


def _chosen_field(source: Source, options: Options) -> Source:
    return source if options.field is None else FieldSource(source, options.field)


def _files_of(path: str, key: str | None) -> list[str]:
    is_store = is_zarr(path) or (key and is_zarr(f"{path}/{key}"))  # a group may lack metadata of its own
    return shards_in(path) if os.path.isdir(path) and not is_store else [path]


def _arranged(opened: Opened, options: Options) -> Opened:
    """The stored array after `field`, `axis` and `unpack`."""
    source = opened.source
    if isinstance(source, SavedArrays):
        return opened._replace(source=source.joined(lambda each: _arranged(Opened(each), options).source))
    if not source.shape:
        raise WrongTypeError(f"{source.name} is a single value, not an array of rows. Use theano.shared for it.")
    source = _chosen_field(source, options)
    refuse_small_floats(source)
    rank = len(source.shape)
    axis = _axis_of(source, options)
    if axis and opened.rows is not None:
        raise ArgumentError("A split is of the first axis. Leave axis= out.")
    source = permuted(source, [axis, *(k for k in range(rank) if k != axis)])
    if isinstance(source, SparseMatrix):
        if options.unpack is True:
            options.refuse("unpack", f"{source.name} is a sparse matrix, which is never packed; dtype= gives floats")
        if not options.any_sparse_format:
            source.require_rows()
        return opened._replace(source=source)
    return opened._replace(source=unpacked(source, options.unpack))


def _adopt(data: object, options: Options) -> tuple[Opened, str | None]:
    """The source of an array that the user holds, and its path if it is a stored one."""
    options.refuse("key stored_dtype shape offset", f"This {kind_of(data)} is an array")
    if _is_instance(data, "h5py", "Dataset") or _is_instance(data, "h5py", "Group"):
        from gpuslab.sources.formats.hdf5.finding import adopt_dataset

        return adopt_dataset(data, options)
    options.refuse("split", f"This {kind_of(data)} is an array")
    if _is_instance(data, "zarr", "Array"):
        return _adopt_zarr(data, options)
    if _is_instance(data, "zarr", "Group"):
        return _adopt_zarr_matrix(data, options)
    if is_scipy_sparse(data):
        return Opened(ScipyMatrix(data)), None
    refuse_masks(data)
    if isinstance(data, np.ndarray):
        return Opened(MemorySource(data)), None
    if is_array_like(data):
        return Opened(VariableSource(data, options.unpack) if options.unpack else ForeignSource(data)), None
    if isinstance(data, (list, tuple, range)) or hasattr(data, "__array__"):
        try:
            return Opened(MemorySource(np.asarray(data))), None
        except ValueError as error:
            raise WrongTypeError(f"This {kind_of(data)} is not a rectangular array: {error}") from error
    raise WrongTypeError(f"A {kind_of(data)} can't be read. Pass an array, or the path of a file of arrays.")


def refuse_masks(data: object, is_item: bool = False) -> None:
    """Raises for a masked array. One in a list passes if nothing is masked, since netCDF4 gives such arrays."""
    if isinstance(data, np.ma.MaskedArray) and (not is_item or np.ma.is_masked(data)):
        raise WrongTypeError("A masked array would lose its mask. Pass array.filled(value).")
    for item in data if isinstance(data, (list, tuple)) else ():
        if isinstance(item, (list, tuple, np.ma.MaskedArray)):
            refuse_masks(item, is_item=True)


def is_stored_array(value: object) -> bool:
    return _is_instance(value, "h5py", "Dataset") or _is_instance(value, "zarr", "Array")


def _is_instance(value: object, module: str, class_name: str) -> bool:
    """`isinstance` without the import: a value can't come from a library that nobody imported."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _adopt_zarr_matrix(group: Any, options: Options) -> tuple[Opened, str | None]:
    folders = []

    def part(key: str) -> Source | None:
        if not _is_instance(array := group.get(key), "zarr", "Array"):
            return None
        opened, folder = _adopt_zarr(array, options)
        folders.append(folder)
        return opened.source

    matrix = matrix_in_group(f"the zarr group /{group.path}", group.attrs, part)
    return Opened(matrix), os.path.dirname(str(folders[0])) if all(folders) else None


def _adopt_zarr(array: Any, options: Options) -> tuple[Opened, str | None]:
    from gpuslab.sources.formats.zarr.array import open_zarr
    from gpuslab.sources.formats.zarr.codecs import OBJECT_CODECS
    from gpuslab.sources.storage.stores import Folder

    store, name = getattr(array, "chunk_store", array.store), f"the zarr array /{array.path}"
    is_local_fsspec = type(getattr(store, "fs", None)).__name__ == "LocalFileSystem"
    place = "path" if is_local_fsspec else {"DirectoryStore": "path", "LocalStore": "root"}.get(type(store).__name__)
    if place and is_zarr(folder := os.path.abspath(os.path.join(getattr(store, place), array.path))):
        try:
            opened = open_zarr(Folder(folder, not array.read_only), options, borrowed=not array.read_only)
        except UnreadableError:
            pass  # zarr-python may know a codec that gpuslab doesn't
        else:
            if opened.source.shape != array.shape:
                raise UnreadableError(
                    f"{name} says that its shape is {array.shape}, but it is {opened.source.shape} in the store: its "
                    "metadata is stale, or consolidated too early. Pass the path."
                )
            if opened.source.chunks == array.chunks:  # a seed's order follows the chunks that zarr names
                return opened, folder
    options.refuse("strict", f"zarr reads {name} itself, and fills absent chunks")
    codecs = [*(array.filters or ()), *(getattr(array, "compressors", None) or [getattr(array, "_compressor", None)])]
    if any(getattr(codec, "codec_id", None) in OBJECT_CODECS for codec in codecs):
        raise WrongTypeError("This zarr array stores Python objects, which gpuslab never loads. Save it as numbers.")
    return Opened(SliceableSource(array, name, array.chunks, not array.read_only)), None
