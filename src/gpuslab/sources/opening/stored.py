"""The way from a path or a URL to its file or store, and from that to a source of the format that it holds."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Callable

from gpuslab.errors import DeniedError, MissingFileError, UnreadableError
from gpuslab.sources.formats import npy
from gpuslab.sources.formats.file_notes import FileNotes
from gpuslab.sources.formats.plug_in import open_by_plug_in
from gpuslab.sources.names import in_natural_order, is_url
from gpuslab.sources.opening.refusals import refusal, zip_refusal
from gpuslab.sources.options import Opened, Options
from gpuslab.sources.storage.files import File, OpenFile
from gpuslab.sources.storage.magic import ZARR_METADATA, format_of, is_zarr
from gpuslab.sources.storage.versions import Versions

if TYPE_CHECKING:
    from gpuslab.sources.storage.stores import Store

_HEAD_BYTES = 4096


def open_stored(path: str, options: Options, versions: Versions, notes: FileNotes) -> Opened:
    """The array at a path or a URL. If `versions` has seen the path before, it must hold the same data."""
    stored = file_or_store(path, options, versions)
    return _open_file(stored, options, notes) if isinstance(stored, File) else _open_store(stored, options)


def file_or_store(path: str, options: Options, versions: Versions) -> File | Store:
    if is_url(path):
        return _at_url(path, options, versions)
    if os.path.isdir(path):
        from gpuslab.sources.storage.stores import Folder

        return Folder(path, versions=versions)
    if os.path.isfile(path) or not os.path.exists(path):
        return OpenFile(path, versions)
    raise UnreadableError(f"{path} is a pipe or a device, and rows are read out of order. Save it to a file.")


def _at_url(url: str, options: Options, versions: Versions) -> File | Store:
    from gpuslab.sources.formats.zarr.remote_store import RemoteStore
    from gpuslab.sources.storage.remote.endpoints import Endpoint
    from gpuslab.sources.storage.remote.files import RemoteFile

    endpoint = Endpoint(url, options.storage_options)
    store, found, denial = RemoteStore(endpoint, versions), None, None
    if endpoint.is_in_a_bucket and endpoint.name.endswith(".zarr"):  # to see that it is a folder takes two requests
        with contextlib.suppress(DeniedError):
            if store.open():
                return store
    try:
        found = endpoint.describe("")
    except DeniedError as error:  # a server may forbid a folder, and serve what is in it
        denial = error
    if (found is None or found.may_be_a_folder) and store.open():
        return store
    if found is None or not found.is_file:
        raise denial or MissingFileError(
            f"{endpoint.name} is neither a file nor a Zarr store (404). Check the URL; shards over HTTP need a list."
        )
    return RemoteFile(endpoint, found.version, versions)


def _open_store(store: Store, options: Options) -> Opened:
    from gpuslab.sources.formats.zarr.array import open_zarr

    options.refuse("split stored_dtype shape offset", f"{store.name} is a Zarr store")
    try:
        return open_zarr(store, options)
    except OSError as error:
        if isinstance(error, UnreadableError):
            raise
        raise UnreadableError(f"{store.name} can't be read: {error}.") from error


def _open_file(file: File, options: Options, notes: FileNotes) -> Opened:
    if options.stored_dtype is not None:
        options.refuse("key split", f"{file.path} is read as bare values")
        return Opened(npy.open_raw(file, options))
    options.refuse("shape offset", "Without stored_dtype=, this is not read as a file of bare values")
    head = file.read(0, _HEAD_BYTES)
    format = format_of(file, head)
    if format == "npy":
        return npy.open_npy(file, options, notes)
    if format == "zip":
        return _open_zip(file, options, notes)
    if format == "hdf5":
        from gpuslab.sources.formats.hdf5.finding import open_hdf5

        return open_hdf5(file, options)
    if not file.is_remote and (source := open_by_plug_in(file.path, options.key)) is not None:
        options.refuse("split", f"{file.path} has no splits")
        return Opened(source, options.key)
    raise refusal(file.path, head)


def _open_zip(file: File, options: Options, notes: FileNotes) -> Opened:
    from gpuslab.sources.formats.npz import open_npz
    from gpuslab.sources.storage.stores import Zipped
    from gpuslab.sources.storage.zips import Archive

    archive = Archive(file)
    if any(name.rpartition("/")[2] in ZARR_METADATA for name in archive.members):
        return _open_store(Zipped(archive), options)
    if not any(name.endswith(".npy") for name in archive.members):
        raise zip_refusal(file.path, list(archive.members))
    options.refuse("split", f"{file.path} is an npz file")
    return open_npz(archive, options.key, notes)


def shards_in(folder: str) -> list[str]:
    return one_kind_of_shards(folder, [os.path.join(folder, name) for name in os.listdir(folder)], _holds_arrays)


def one_kind_of_shards(folder: str, entries: list[str], holds_arrays: Callable[[str], bool]) -> list[str]:
    """The entries that end as its arrays do. So a README is left out, but a damaged shard is not."""
    by_ending: dict[str, list[str]] = {}
    for path in entries:
        if not (name := os.path.basename(path)).startswith((".", "_")):
            by_ending.setdefault(os.path.splitext(name)[1].lower().rstrip("0123456789"), []).append(path)
    kinds = [paths for paths in by_ending.values() if any(map(holds_arrays, paths))] or list(by_ending.values())
    if not kinds:
        raise UnreadableError(f"{folder} is a folder with neither Zarr metadata nor arrays. Check the path.")
    if len(kinds) > 1:
        raise UnreadableError(f"{folder} is a folder of several kinds of file. Name the shards: '{folder}/*.npy'.")
    return in_natural_order(kinds[0])


def _holds_arrays(path: str) -> bool:
    return starts_as_arrays(OpenFile(path)) if os.path.isfile(path) else is_zarr(path)


def starts_as_arrays(file: File) -> bool:
    return format_of(file) is not None
