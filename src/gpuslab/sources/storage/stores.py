"""Where a Zarr store's keys lie: in a folder or in a zip file. `remote_store` has the third kind."""

from __future__ import annotations

import glob
import os
import stat
import weakref
from typing import Callable, Iterator, Protocol

from gpuslab.sources.storage.files import read_at
from gpuslab.sources.storage.folder_watch import FolderWatch
from gpuslab.sources.storage.magic import ZARR_METADATA
from gpuslab.sources.storage.versions import FileVersion, Versions
from gpuslab.sources.storage.zips import Archive


class Store(Protocol):
    """The bytes of a Zarr store, by key."""

    name: str

    def read(self, key: str, start: int = 0, count: int | None = None) -> bytes | None:
        """The key's bytes, or None where it is certainly absent. A negative `start` counts from the end.

        Raises for a chunk that has changed, vanished or appeared since it was first seen.
        """

    def exists(self, key: str) -> bool: ...

    def children(self, key: str) -> list[str]:
        """The names of the folders directly under this key, as far as they can be listed."""

    def version(self, key: str) -> FileVersion | None:
        """The version of an array's metadata, which changes if the array is replaced. Raises if it is gone."""


def joined(*parts: str) -> str:
    return "/".join(filter(None, parts))


_MOST_HELD = 32  # folders, since a program may open thousands of stores
_held: weakref.WeakSet[Folder] = weakref.WeakSet()


class Folder:
    """A store in a local folder. An array in it is watched from the first time that its `version` is asked for."""

    def __init__(self, path: str, may_change: bool = False, versions: Versions | None = None) -> None:
        self.name, self._may_change = path, may_change
        self._versions = Versions() if versions is None else versions
        self._watches: dict[str, FolderWatch] = {}  # by the key of the array's metadata
        self._descriptor, self._prefix = None, f"{path}/"
        if not may_change and len(_held) < _MOST_HELD:  # so that the folders around the store may be renamed
            around, own = os.path.split(os.path.abspath(path))
            self._descriptor, self._prefix = os.open(around, os.O_PATH), f"{own}/"
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            _held.add(self)

    def read(self, key: str, start: int = 0, count: int | None = None) -> bytes | None:
        is_metadata = key.endswith((*ZARR_METADATA, ".zattrs"))
        watches = [] if is_metadata else [watch for watch in self._watches.values() if key.startswith(watch.prefix)]
        return self._read(key, start, count, watches[0] if watches else None)

    def allow_repair(self, key: str) -> None:
        """Lets a chunk that couldn't be decoded be replaced. It gave no values, so the new one mixes with none."""
        for watch in self._watches.values():
            watch.allow_repair(key)

    def _read(self, key: str, start: int, count: int | None, watch: FolderWatch | None) -> bytes | None:
        try:
            descriptor = self._open(key, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            if self._is_a(stat.S_ISLNK, key, follow_symlinks=False):
                raise OSError(f"{self.name}/{key} is a link to nothing") from None
            if watch:
                watch.check_absent(key, self._status)
            return None
        try:  # without a file object, whose system calls each give up the GIL
            data = _part(descriptor, start, count)
            if watch:
                watch.check(key, descriptor, data, self._status)
        finally:
            os.close(descriptor)
        return data

    def _open(self, key: str, flags: int) -> int:
        return os.open(self._prefix + key, flags, dir_fd=self._descriptor)

    def _status(self, key: str, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._prefix + key, dir_fd=self._descriptor, follow_symlinks=follow_symlinks)

    def _is_a(self, kind: Callable[[int], bool], key: str, follow_symlinks: bool = True) -> bool:
        try:
            return kind(self._status(key, follow_symlinks).st_mode)
        except OSError:
            return False

    def exists(self, key: str) -> bool:
        return self._is_a(stat.S_ISREG, key)

    def children(self, key: str) -> list[str]:
        descriptor = self._open(key, os.O_RDONLY)
        try:
            return [entry.name for entry in os.scandir(descriptor) if entry.is_dir()]
        finally:
            os.close(descriptor)

    def keys_under(self, key: str, depth: int) -> Iterator[str]:
        """The keys that lie exactly `depth` levels under this key, relative to it."""
        top = joined(self.name, key)
        return (os.path.relpath(path, top) for path in glob.iglob(glob.escape(top) + "/*" * depth))

    def version(self, key: str) -> FileVersion:
        if key not in self._watches and not self._may_change:
            watch = FolderWatch(self.name, key, self._versions)
            self._read(key, 0, None, watch)  # a shard that is opened again must have the same metadata
            self._watches = {**self._watches, key: watch}
        try:
            status = os.stat(f"{self.name}/{key}")
        except FileNotFoundError:
            status = self._status(key)
        return FileVersion(status.st_ino, status.st_size, status.st_mtime_ns)  # without the ctime, which chmod moves


def _part(descriptor: int, start: int, count: int | None) -> bytes:
    """These bytes of a file, or fewer where it ends."""
    size = os.fstat(descriptor).st_size
    start = min(max(0, size + start) if start < 0 else start, size)
    count = size - start if count is None else min(count, size - start)
    return read_at(descriptor, start, count)


class Zipped:
    """A store in a zip file."""

    def __init__(self, archive: Archive) -> None:
        self.name, self._archive = archive.file.path, archive
        self._folders = {tuple(name.split("/")[:-1]) for name in archive.members}

    def read(self, key: str, start: int = 0, count: int | None = None) -> bytes | None:
        member = self._archive.members.get(key)
        return None if member is None else self._archive.read(member, start, count)

    def exists(self, key: str) -> bool:
        return key in self._archive.members

    def children(self, key: str) -> list[str]:
        return names_under(self._folders, key)

    def keys_under(self, key: str, depth: int) -> Iterator[str]:
        top = f"{key}/".lstrip("/")
        names = (name[len(top) :] for name in self._archive.members if name.startswith(top))
        return (name for name in names if name.count("/") == depth - 1)

    def version(self, key: str) -> None:
        """None, since the zip file has one version for all its members, and checks it itself."""
        self._archive.file.require_unchanged()


def names_under(paths: set[tuple[str, ...]], key: str) -> list[str]:
    """The names directly under this key, among paths that are split at their slashes."""
    above = tuple(filter(None, key.split("/")))
    return list({path[len(above)] for path in paths if path[: len(above)] == above and path != above})
