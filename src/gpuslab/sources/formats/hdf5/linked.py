"""Datasets whose values are in other files. HDF5 gives fill values, and no error, for any that it can't open."""

from __future__ import annotations

import os
import resource
from typing import Any, Callable

import h5py
import numpy as np
import psutil

from gpuslab.errors import UnreadableError
from gpuslab.sources.formats.hdf5.handles import is_stale, open_file, stale_error
from gpuslab.sources.formats.hdf5.library import LibrarySource
from gpuslab.sources.formats.hdf5.streams import LIBRARY_LOCK
from gpuslab.sources.protocol import Source, details_of
from gpuslab.sources.storage.files import File, OpenFile
from gpuslab.sources.storage.magic import is_hdf5
from gpuslab.sources.storage.versions import Versions

SourceFor = Callable[[h5py.Dataset, str, None, bool], Source]  # `datasets.source_for`, which checks what it opens

_SPARE_DESCRIPTORS = 8  # for the rest of the program
_MOST_KEPT_OPEN = 64


def _existing(candidates: list[str], linked: str, name: str) -> str:
    for path in filter(os.path.exists, candidates):
        return os.path.abspath(path)
    raise UnreadableError(f"{name} keeps values in {linked}, which is missing. Put it beside the file.")


def _folder_of(dataset: h5py.Dataset) -> str:
    return os.path.dirname(os.path.abspath(dataset.file.filename))


class ExternalFiles(File):
    """Stretches of plain files, end to end."""

    def __init__(self, dataset: h5py.Dataset, name: str, holder: File | None) -> None:
        self.path, self.size, self._holder = name, 0, holder
        self._parts: list[tuple[OpenFile, int, int]] = []
        folders = [os.environ.get("HDF5_EXTFILE_PREFIX", "${ORIGIN}").replace("${ORIGIN}", _folder_of(dataset)), ""]
        for linked, offset, size in dataset.external:
            if size := min(size, dataset.size * dataset.dtype.itemsize - self.size):
                path = _existing([os.path.join(folder, linked) for folder in folders], linked, name)
                file = OpenFile(path, holder.versions if holder else None)
                file.require_size(offset + size)
                self._parts.append((file, offset, size))
                self.size += size
        self.paths = [file.path for file, _, _ in self._parts]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        for file, start, size in self._parts:
            count = max(0, min(len(buffer), size - offset))
            file.read_into(buffer[:count], start + offset)
            buffer, offset = buffer[count:], max(0, offset - size)

    def require_unchanged(self) -> None:
        for file in filter(None, [self._holder, *(file for file, _, _ in self._parts)]):
            file.require_unchanged()


class VirtualSource(LibrarySource):
    """A virtual HDF5 dataset, whose source files are checked.

    Checks each source when it is opened, and before each read that they can all be opened at once.
    """

    def __init__(
        self, dataset: h5py.Dataset, name: str, file: File | None, strict: bool, source_for: SourceFor
    ) -> None:
        super().__init__(dataset, name, None, file)
        self._versions = Versions() if file is None or file.versions is None else file.versions
        self._in_use: set[str] = set()
        self._handles: list[h5py.File] = []  # on those in use, so that `is_stale` knows how old HDF5's are
        self._needs: list[list[str]] = []  # the files of each mapping
        bounds, n_mapped = [], 0
        for mapping in dataset.virtual_sources():
            is_unlimited = _is_unlimited(mapping.vspace)
            if not is_unlimited and mapping.vspace.get_select_npoints() == 0:
                continue
            bounds.append((0, len(dataset), 1, 1) if is_unlimited else _rows_of(mapping.vspace))
            n_mapped += self._check_source(mapping, is_unlimited, strict, source_for)
        if strict and n_mapped < dataset.size:
            raise UnreadableError(f"Parts of {name} have no source, and strict=True forbids their fill value.")
        self._bounds = np.array(bounds, np.int64).reshape(-1, 4).T
        self.other_files = list(dict.fromkeys(path for paths in self._needs for path in paths))

    def _check_source(self, mapping: Any, is_unlimited: bool, strict: bool, source_for: SourceFor) -> int:
        """Raises unless a mapping's source is there, and gives the number of values that it supplies."""
        linked, dataset = mapping.file_name, self.array
        if "%b" in linked + mapping.dset_name:
            raise UnreadableError(f"{self.name} names its sources by a pattern, so none can be missed. Open those.")
        linked = linked.replace("%%", "%")
        path = None if linked == "." else _existing(_virtual_candidates(linked, _folder_of(dataset)), linked, self.name)
        file = dataset.file if path is None else open_file(OpenFile(path))
        source = file.get(mapping.dset_name.replace("%%", "%"))
        if not isinstance(source, h5py.Dataset) or source == dataset:
            raise UnreadableError(f"{self.name} keeps values in {linked}:{mapping.dset_name}, which is missing.")
        holders = [os.path.abspath(source.file.filename)] if source.file != file else []  # behind an external link
        for each in (file, source.file):
            if is_stale(each):
                raise stale_error(each.filename)
        nested = details_of(source_for(source, f"{linked}:{mapping.dset_name}", None, strict)).other_files
        self._needs.append([*filter(None, [path]), *holders, *nested])
        for each in self._needs[-1]:
            self._require_source_unchanged(each)
        if is_unlimited:
            return source.size
        n_values = mapping.vspace.get_select_npoints()
        if mapping.src_space.get_select_type() == h5py.h5s.SEL_ALL:
            is_there = source.size == n_values
        else:
            last = mapping.src_space.get_select_bounds()[1]
            is_there = len(last) == source.ndim and all(at < length for at, length in zip(last, source.shape))
        if not is_there:
            raise UnreadableError(
                f"{linked}:{mapping.dset_name} has shape {source.shape}, not what {self.name} expects."
            )
        return n_values

    def _values(self, region: tuple[slice, ...]) -> np.ndarray:
        rows = region[0]
        first, last, stride, block = self._bounds
        within = (rows.start - first) % stride
        next_row = np.where(rows.start < first, first, rows.start + (within >= block) * (stride - within))
        touched = np.flatnonzero((next_row < rows.stop) & (next_row <= last))
        needed = {path for number in touched for path in self._needs[number]}
        with LIBRARY_LOCK:
            if self._make_room(needed):
                try:
                    return super()._values(region)
                finally:
                    for path in needed:
                        self._require_source_unchanged(path)
        if rows.stop - rows.start < 2:
            raise OSError(f"a row needs {len(needed)} files open at once; raise the limit with ulimit -n")
        middle = (rows.start + rows.stop) // 2
        halves = (slice(rows.start, middle), slice(middle, rows.stop))
        return np.concatenate([self._values((half, *region[1:])) for half in halves])

    def _require_source_unchanged(self, path: str) -> None:
        OpenFile(path, self._versions)  # notes the version, or compares it

    def _make_room(self, needed: set[str]) -> bool:
        """Whether these files can be open at once. HDF5 closes the others only when the virtual dataset is closed."""
        if needed <= self._in_use:
            return True
        if len(needed | self._in_use) > _MOST_KEPT_OPEN or len(needed - self._in_use) > _free_descriptors():
            file, key = self.array.file, self.array.name
            self.array, self._in_use, self._handles = None, set(), []
            self.array = file[key]
        if len(needed - self._in_use) > _free_descriptors():
            return False
        for path in needed - self._in_use:  # another process may have locked it since
            self._require_source_unchanged(path)
            if is_hdf5(source := OpenFile(path)):  # or it holds a source's bare values
                self._handles.append(open_file(source))
                if is_stale(self._handles[-1]):
                    raise stale_error(path)
        self._in_use |= needed
        return True


def _free_descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - psutil.Process().num_fds() - _SPARE_DESCRIPTORS


def _is_regular(space: h5py.h5s.SpaceID) -> bool:
    return space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()


def _rows_of(space: h5py.h5s.SpaceID) -> tuple[int, int, int, int]:
    """A selection's first and last row. Between them, it has the first `block` of each `stride` rows."""
    first, last = space.get_select_bounds()
    _, stride, _, block = space.get_regular_hyperslab() if _is_regular(space) else [(1,)] * 4
    return first[0], last[0], stride[0], block[0]


def _is_unlimited(space: h5py.h5s.SpaceID) -> bool:
    return _is_regular(space) and any(h5py.h5s.UNLIMITED in part for part in space.get_regular_hyperslab())


def _virtual_candidates(linked: str, folder: str) -> list[str]:
    """The paths that a virtual dataset's source may have, in the order in which HDF5 tries them."""
    relative = os.path.basename(linked) if os.path.isabs(linked) else linked
    prefixes = filter(None, os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(":"))
    places = [os.path.join(each, relative) for each in (*prefixes, folder, "")]
    return [linked, *places] if os.path.isabs(linked) else places
