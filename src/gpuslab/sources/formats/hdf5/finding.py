"""Opening an HDF5 file, and finding a dataset in it."""

from __future__ import annotations

import contextlib
import os
from typing import Callable, Iterator

import h5py

from gpuslab.errors import ArgumentError, GpuslabError, UnreadableError
from gpuslab.sources.formats.hdf5 import conventions, netcdf
from gpuslab.sources.formats.hdf5.datasets import source_for
from gpuslab.sources.formats.hdf5.handles import descriptor_path, is_stale, open_file, stale_error
from gpuslab.sources.formats.hdf5.streams import Stream, uncollected
from gpuslab.sources.formats.keys import no_such_key, only_key
from gpuslab.sources.formats.sparse import marked_format, matrix_in_group
from gpuslab.sources.names import without_secrets_in
from gpuslab.sources.options import Opened, Options
from gpuslab.sources.protocol import Source
from gpuslab.sources.storage.files import File, OpenFile
from gpuslab.sources.storage.versions import Versions


def open_hdf5(stored: File, options: Options) -> Opened:
    def plain_file(dataset: h5py.Dataset) -> File | None:
        if was_rewritten and (dataset.file != file or dataset.is_virtual or dataset.external):
            raise stale_error(stored.path)
        return stored if file.mode == "r" and dataset.file == file else _plain_file(dataset.file, stored.versions)

    with uncollected(stored):
        file = open_file(stored)
        if was_rewritten := is_stale(file):  # a handle on a file object shares nothing with the older ones
            file = h5py.File(Stream(stored), "r")
        try:
            found, key = _find(file, stored, options.key)
            return _opened(found, f"{stored.path}:/{key}", plain_file, options)._replace(key=key)
        except BaseException as error:
            file.close()  # the traceback would keep it open, and locked against a repair
            if isinstance(error, (GpuslabError, MemoryError)) or not isinstance(error, Exception):
                raise
            raise UnreadableError(f"{stored.path}:/{options.key or ''} is damaged or unusual: {error}.") from error


def adopt_dataset(dataset: h5py.Dataset | h5py.Group, options: Options) -> tuple[Opened, str | None]:
    """A source that outlives the user's `with h5py.File(...)`, and the file's path where it has one."""
    if not dataset:
        raise ArgumentError("This h5py dataset's file is closed. Pass the path and key=, or a dataset that is open.")
    file = dataset.file
    own = dataset if dataset.name is None else h5py.File(file.id.reopen())[dataset.name]
    opened = _opened(
        own, f"{without_secrets_in(file.filename)}:{dataset.name}", lambda each: _plain_file(each.file), options
    )
    return opened._replace(key=dataset.name), _path_of(file) if dataset.name else None


def _opened(
    dataset: h5py.Dataset | h5py.Group, name: str, plain_file: Callable[[h5py.Dataset], File | None], options: Options
) -> Opened:
    """The source of a dataset, or of a sparse matrix's group."""

    def part(key: str) -> Source | None:
        member = dataset.get(key)
        is_there = isinstance(member, h5py.Dataset)
        return source_for(member, f"{name}/{key}", plain_file(member), options.strict) if is_there else None

    if isinstance(dataset, h5py.Group):
        options.refuse("split", f"{name} is a sparse matrix")
        return Opened(matrix_in_group(name, dataset.attrs, part))
    plain = plain_file(dataset)
    conventions.require_data(dataset, name)
    source = conventions.as_meant(dataset, source_for(dataset, name, plain, options.strict))
    if netcdf.is_variable(dataset):
        source = netcdf.at_full_length(dataset, source, options.strict)
    return Opened(source, rows=None if options.split is None else conventions.fuel_rows(dataset, name, options.split))


def _find(file: h5py.File, stored: File, key: str | None) -> tuple[h5py.Dataset | h5py.Group, str]:
    path = stored.path
    found, key = file.get(key or "/"), (key or "").strip("/")
    if isinstance(found, h5py.Group) and not marked_format(found.attrs):
        conventions.require_data(found, f"{path}:/{key}")
        key = only_key(path, [f"{key}/{name}".lstrip("/") for name in _dataset_keys(found)])
        if isinstance(found := file.get(key), h5py.Group):
            conventions.require_data(found, f"{path}:/{key}")
    group, _, name = key.rpartition("/")
    found = file.get(f"{group}/_nc4_non_coord_{name}", found)  # netCDF's name for a variable that a dimension hides
    is_matrix = isinstance(found, h5py.Group) and marked_format(found.attrs)
    if not (is_matrix or isinstance(found, h5py.Dataset)):
        if isinstance(link := key and file.get(key, getlink=True), h5py.ExternalLink):
            raise UnreadableError(f"{path}:/{key} is a link to {link.filename}, which is missing. Put it beside it.")
        raise no_such_key(path, key, list(_dataset_keys(file)))
    members = [found, *filter(None, found.values() if is_matrix else ())]
    if stored.is_remote and any(each.file != file for each in members):  # HDF5 has looked here, not on the server
        raise UnreadableError(f"{path}:/{key} is a link to another file. Open that file's URL.")
    return found, key


def _dataset_keys(group: h5py.Group, above: tuple[object, ...] = ()) -> Iterator[str]:
    """The keys of the datasets and sparse matrices, and of broken links, so that asking for one says what it is."""
    for name in group:
        member = group.get(name)  # None for a broken link
        if member is not None and conventions.is_bookkeeping(name, member):
            continue
        if member is None or isinstance(member, h5py.Dataset) or conventions.is_sparse(member):
            yield name
        elif isinstance(member, h5py.Group) and member not in (*above, group):
            yield from (f"{name}/{key}" for key in _dataset_keys(member, (*above, group)))


def _plain_file(file: h5py.File, versions: Versions | None = None) -> OpenFile | None:
    """The file behind a handle that gpuslab didn't open, if nothing in this process can write to it."""
    if is_stale(file):
        raise stale_error(file.filename)
    if file.mode != "r":
        return None
    # One that has lost its name is still watched for writes.
    path = _path_of(file) or descriptor_path(file)
    return OpenFile(path, versions) if path else None


def _path_of(file: h5py.File) -> str | None:
    """Where the open file lies now. It may have been moved or replaced, or the working directory changed."""
    if own := descriptor_path(file):
        for path in (os.path.abspath(file.filename), os.path.realpath(own)):
            with contextlib.suppress(OSError):
                if os.path.samefile(own, path):
                    return path
    return None
