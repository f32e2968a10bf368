"""The check that the chunks of a Zarr array in a local folder are those that were there when it was opened."""

from __future__ import annotations

import contextlib
import math
import os
import time
from typing import Callable

from gpuslab.sources.storage.versions import ABSENT, FileVersion, Opening, Versions, changed, perhaps_changed

# Limits to the listing of a whole dataset, so that opening stays quick. Chunks beyond them are judged by their times.
_MOST_LISTED = 20_000  # which leaves most of `MOST_CHUNKS` to the chunks that are read
_SECONDS_TO_LIST = 1  # a count is not enough, since a cluster's file system may need a request for each file
_DAMAGED = FileVersion(tag=-2)  # stands for a chunk that may be replaced

Status = Callable[[str], os.stat_result]  # of a key


class FolderWatch:
    """The versions of an array's files, which are listed as it is opened so that no clock is needed to judge them.

    Of a large array it lists a part. Any other chunk is judged by its times, when it is first read.
    """

    def __init__(self, store: str, metadata_key: str, versions: Versions) -> None:
        self.prefix = metadata_key[: metadata_key.rfind("/") + 1]  # of the array's keys
        self._store, self._versions = store, versions
        if (name := f"{store}/{metadata_key}") not in versions.openings:
            versions.openings[name] = self._note_chunks()
        self._opened_at, self._noted_all = versions.openings[name]

    def _note_chunks(self) -> Opening:
        store, versions = self._store, self._versions
        opened_at, started = time.time_ns(), time.monotonic()
        deadline = started + _SECONDS_TO_LIST - versions.seconds_listed
        listed: dict[str, os.stat_result] = {}
        noted_all = False
        with contextlib.suppress(OSError):  # a folder that may not be listed, or a link to nothing
            noted_all = self._list(listed, deadline)
        newest = max(status.st_ctime_ns for status in [os.stat(f"{store}/{self.prefix}"), *listed.values()])
        is_clock_ahead = newest > time.time_ns()  # a file server's, whose times then tell nothing
        nbytes = sum(status.st_size for status in listed.values())
        # With checksums, a chunk that was only touched or copied back is no error. A large array would take too long.
        is_small = noted_all and nbytes <= versions.checksum_bytes // 2
        for key, status in listed.items():
            version = FileVersion.of(status)
            if is_small and time.monotonic() < deadline:
                with contextlib.suppress(OSError), open(f"{store}/{key}", "rb", buffering=0) as file:
                    version = FileVersion.with_checksum(file.fileno(), versions)
            versions.remember(store, key, version)
        versions.seconds_listed += time.monotonic() - started
        return Opening(math.inf if is_clock_ahead else opened_at, noted_all)

    def _list(self, listed: dict[str, os.stat_result], deadline: float) -> bool:
        """Put the status of the array's files into `listed`, and give whether those were all."""
        prefixes, room = [self.prefix], _MOST_LISTED - len(self._versions)
        while prefixes:
            with os.scandir(f"{self._store}/{(prefix := prefixes.pop())}") as entries:
                for entry in entries:
                    if len(listed) + len(prefixes) >= room or time.monotonic() > deadline:
                        return False
                    if entry.is_dir():
                        prefixes.append(f"{prefix}{entry.name}/")
                    elif entry.is_file():
                        listed[prefix + entry.name] = entry.stat()
        return True

    def check(self, key: str, descriptor: int, data: bytes, status_of: Status) -> None:
        """Raise if the chunk has changed. Call it after `data` was read from this descriptor."""
        status, known = os.fstat(descriptor), self._versions.recall(self._store, key)
        if known is ABSENT or (known is None and self._noted_all):
            raise changed(key, "created")
        if known is None:
            self._judge_by_times(key, status_of)
            version = FileVersion.of(status)
        elif known is _DAMAGED:
            version = FileVersion.of(status)
        else:
            version = known if known.describes(status) else known.confirmed(descriptor, f"{self._store}/{key}")
        if not version.is_whole and len(data) == version.size and self._versions.has_room_for(self._store, key):
            version = version.with_contents(data)
        if version is not known:
            self._versions.remember(self._store, key, version)

    def allow_repair(self, key: str) -> None:
        self._versions.remember(self._store, key, _DAMAGED)

    def check_absent(self, key: str, status_of: Status) -> None:
        known = self._versions.recall(self._store, key)
        if known is not None and known is not ABSENT:
            raise changed(key, "deleted")
        if known is None and not self._noted_all:
            self._judge_by_times(key, status_of)
            self._versions.remember(self._store, key, ABSENT)

    def _judge_by_times(self, key: str, status_of: Status) -> None:
        """Raise if the chunk, or a folder between it and the array, has a time after the opening."""
        path, is_nearest, is_in_doubt = key, True, False
        while is_nearest or len(path) > len(self.prefix):
            try:
                status = status_of(path)
            except (FileNotFoundError, NotADirectoryError):
                if len(path) <= len(self.prefix):
                    raise changed(key, "deleted") from None
            else:
                if status.st_ctime_ns > self._opened_at:
                    if is_nearest and self._opened_at < status.st_mtime_ns <= status.st_ctime_ns:
                        raise changed(key, "written or deleted")
                    is_in_doubt = True
                is_nearest = False
            path = path.rpartition("/")[0]
        if is_in_doubt:
            raise perhaps_changed(key)
