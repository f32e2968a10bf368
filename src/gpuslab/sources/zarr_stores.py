"""Where a Zarr store's keys lie: in a folder or in a zip file. `remote` has the third kind."""

from __future__ import annotations

import glob
import os
import time
from typing import Iterator, Protocol

from gpuslab.sources.files import stamp
from gpuslab.sources.magic import ZARR_METADATA
from gpuslab.sources.zips import Archive


class Store(Protocol):
    name: str

    def read(self, key: str, start: int = 0, count: int | None = None) -> bytes | None:
        """None only where the key is certainly absent. A negative `start` counts from the end."""

    def exists(self, key: str) -> bool: ...

    def children(self, key: str) -> list[str]:
        """The names of the folders directly under this key, as far as they can be listed."""

    def version(self, key: str) -> object:
        """Changes if the store is replaced. Raises if it is gone."""


def joined(*parts: str) -> str:
    return "/".join(filter(None, parts))


class Folder:
    def __init__(self, path: str, may_change: bool = False) -> None:
        self.name = path
        self._opened_at = float("inf") if may_change else time.time_ns()

    def read(self, key: str, start: int = 0, count: int | None = None) -> bytes | None:
        path = f"{self.name}/{key}"
        try:
            with open(path, "rb", buffering=0) as file:
                data = file.readall() if count is None else _part(file.fileno(), start, count)
                status = os.fstat(file.fileno())
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(path):
                raise OSError(f"{path} is a link to nothing") from None
            while not os.path.exists(path):
                path = os.path.dirname(path)
            data, status = None, os.stat(path)
        is_metadata = key.endswith((*ZARR_METADATA, ".zattrs"))
        # A time in the future tells of another machine's clock, not of a change.
        if self._opened_at < status.st_mtime_ns <= time.time_ns() and not is_metadata:
            raise OSError(f"{key} was written or deleted after the store was opened; open it again")
        return data

    def exists(self, key: str) -> bool:
        return os.path.isfile(f"{self.name}/{key}")

    def children(self, key: str) -> list[str]:
        return [entry.name for entry in os.scandir(f"{self.name}/{key}") if entry.is_dir()]

    def keys_under(self, key: str, depth: int) -> Iterator[str]:
        """What lies exactly `depth` levels under this key, relative to it."""
        top = joined(self.name, key)
        return (os.path.relpath(path, top) for path in glob.iglob(glob.escape(top) + "/*" * depth))

    def version(self, key: str) -> object:
        return stamp(f"{self.name}/{key}")


def _part(descriptor: int, start: int, count: int) -> bytes:
    size = os.fstat(descriptor).st_size
    start = min(max(0, size + start) if start < 0 else start, size)
    return os.pread(descriptor, min(count, size - start), start)


class Zipped:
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

    def version(self, key: str) -> object:
        self._archive.file.require_unchanged()
        return None


def names_under(paths: set[tuple[str, ...]], key: str) -> list[str]:
    above = tuple(filter(None, key.split("/")))
    return list({path[len(above)] for path in paths if path[: len(above)] == above and path != above})
