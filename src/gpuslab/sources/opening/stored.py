"""The way from a path or a URL to its file or store, and from that to a source of the format that it holds."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Callable, TypeVar

from gpuslab.errors import DeniedError, MissingFileError, UnreadableError
from gpuslab.sources.formats.npy import open_npy, open_raw
from gpuslab.sources.formats.npy_header import FileNotes
from gpuslab.sources.formats.plug_in import open_by_plug_in
from gpuslab.sources.names import is_url
from gpuslab.sources.opening.refusals import refusal, zip_refusal
from gpuslab.sources.options import Opened, Options
from gpuslab.sources.storage.files import File, OpenFile
from gpuslab.sources.storage.magic import ZARR_METADATA, format_of
from gpuslab.sources.storage.versions import Versions

if TYPE_CHECKING:
    from gpuslab.sources.storage.stores import Store
    from gpuslab.sources.storage.zips import Archive

_HEAD_BYTES = 4096

Result = TypeVar("Result")


def open_stored(path: str, options: Options, versions: Versions, notes: FileNotes) -> Opened:
    """The array at a path or a URL. If `versions` has seen the path before, it must hold the same data."""
    stored = file_or_store(path, options, versions)
    if isinstance(stored, File):
        if options.stored_dtype is not None:
            options.refuse("key split", f"{stored.path} is read as bare values")
            return Opened(open_raw(stored, options))
        options.refuse("shape offset", "Without stored_dtype=, this is not read as a file of bare values")
    return by_format(
        stored,
        npy=lambda file: open_npy(file, options, notes),
        npz=lambda archive: _open_npz(archive, options, notes),
        hdf5=lambda file: _open_hdf5(file, options),
        zarr=lambda store: _open_zarr(store, options),
        other=lambda file: _open_other(file, options),
    )


def by_format(
    stored: File | Store,
    *,
    npy: Callable[[File], Result],
    npz: Callable[[Archive], Result],
    hdf5: Callable[[File], Result],
    zarr: Callable[[Store], Result],
    other: Callable[[File], Result],
) -> Result:
    """The result of the function for the format that `stored` holds. Arrays, text and scalars are all found by it."""
    if not isinstance(stored, File):
        return zarr(stored)
    format = format_of(stored, stored.read(0, _HEAD_BYTES))
    if format != "zip":
        return {"npy": npy, "hdf5": hdf5, None: other}[format](stored)

    from gpuslab.sources.storage.stores import Zipped
    from gpuslab.sources.storage.zips import Archive

    archive = Archive(stored)
    if any(name.rpartition("/")[2] in ZARR_METADATA for name in archive.members):
        return zarr(Zipped(archive))
    if any(name.endswith(".npy") for name in archive.members):
        return npz(archive)
    raise zip_refusal(stored.path, list(archive.members))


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


def _open_zarr(store: Store, options: Options) -> Opened:
    from gpuslab.sources.formats.zarr.array import open_zarr

    options.refuse("split stored_dtype shape offset", f"{store.name} is a Zarr store")
    try:
        return open_zarr(store, options)
    except OSError as error:
        if isinstance(error, UnreadableError):
            raise
        raise UnreadableError(f"{store.name} can't be read: {error}.") from error


def _open_npz(archive: Archive, options: Options, notes: FileNotes) -> Opened:
    from gpuslab.sources.formats.npz import open_npz

    options.refuse("split", f"{archive.file.path} is an npz file")
    return open_npz(archive, options.key, notes)


def _open_hdf5(file: File, options: Options) -> Opened:
    from gpuslab.sources.formats.hdf5.finding import open_hdf5

    return open_hdf5(file, options)


def _open_other(file: File, options: Options) -> Opened:
    if file.is_remote or (source := open_by_plug_in(file.path, options.key)) is None:
        raise refusal(file.path, file.read(0, _HEAD_BYTES))
    options.refuse("split", f"{file.path} has no splits")
    return Opened(source, options.key)
