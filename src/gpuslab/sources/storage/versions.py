"""The version of a stored file, on a disk or on a server, and a dataset's memory of those that it has seen."""

from __future__ import annotations

import os
from typing import NamedTuple

from isal import isal_zlib

from gpuslab.common.sizes import KiB, MiB

MOST_CHUNKS = 100_000  # that a dataset remembers, at about 300 bytes each
_PAGE = 4 * KiB
# Times miss a write within one tick of the clock, and can't tell a write with its time put back from a chmod. A
# checksum does both. Opening must stay quick, so a large file's is of a few pages, from the first to the last.
_SAMPLED_PAGES = 16


class FileVersion(NamedTuple):
    """The evidence of which bytes a file or a chunk holds. None stands for what isn't known.

    Pickles of closed feeds hold these fields as a tuple, so their order stays.
    """

    tag: int | None = None  # the inode, or a hash of the ETag: it may stay when the bytes change
    size: int = -1  # where a server doesn't tell it
    modified: int | None = None  # in nanoseconds
    revision: int | None = None  # the ctime, or a hash of a strong ETag: every write changes it
    rights: int | None = None  # a hash of what else moves the ctime
    checksum: int | None = None
    is_whole: bool = False  # the checksum is of all the bytes, and not of a sample

    @classmethod
    def of(cls, status: os.stat_result, checksum: int | None = None, is_whole: bool = False) -> FileVersion:
        rights = hash((status.st_mode, status.st_uid, status.st_gid, status.st_nlink))
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, rights, checksum, is_whole)

    @classmethod
    def with_checksum(cls, descriptor: int, versions: Versions) -> FileVersion:
        """The version with a checksum: of the whole file if `versions` may read twice that, and else of a sample."""
        status, sample_bytes = os.fstat(descriptor), _SAMPLED_PAGES * _PAGE
        if versions.checksum_bytes <= 0:
            return cls.of(status)
        # Half of what is left, so that the first shard leaves some for the others.
        is_whole = status.st_size <= max(sample_bytes, versions.checksum_bytes // 2)
        # A tiny file costs a page too, which limits the number of files that are read.
        versions.checksum_bytes -= max(_PAGE, status.st_size if is_whole else sample_bytes)
        return cls.of(status, _checksum(descriptor, status.st_size, is_whole), is_whole)

    def with_contents(self, data: bytes) -> FileVersion:
        """The version with the checksum of `data`, which is all of the file."""
        return self._replace(checksum=isal_zlib.crc32(data), is_whole=True)

    def completed_by(self, other: FileVersion) -> FileVersion:
        """The version with what only `other` knows."""
        fields = zip(self, other, FileVersion())
        return FileVersion._make(theirs if own == unknown else own for own, theirs, unknown in fields)

    def contradicts(self, other: FileVersion) -> bool:
        """Whether they differ by the best evidence that both have. So the same bytes uploaded again are no change."""
        if min(self.size, other.size) >= 0 and self.size != other.size:
            return True
        if self.is_whole and other.is_whole:
            return self.checksum != other.checksum
        if None not in (self.revision, other.revision):
            return self.revision != other.revision
        pairs = (self.tag, other.tag), (self.modified, other.modified)
        return any(None not in pair and pair[0] != pair[1] for pair in pairs)

    def confirms(self, other: FileVersion) -> bool:
        """Whether a revision or a time says that they are the same."""
        has_evidence = None not in (self.revision, other.revision) or None not in (self.modified, other.modified)
        return has_evidence and not self.contradicts(other)

    def describes(self, status: os.stat_result) -> bool:
        return self[:4] == (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def confirmed(self, descriptor: int, path: str, was_renamed: bool = False) -> FileVersion:
        """A local file's version now. Raises unless only its status has changed, as by chmod, a link or a rename."""
        now = FileVersion.of(os.fstat(descriptor), self.checksum, self.is_whole)
        is_same_inode = now.tag == self.tag
        if now.size < self.size and is_same_inode:
            raise changed(path, f"truncated from {self.size:,} to {now.size:,} bytes")
        if (now.size, now.modified) != (self.size, self.modified) or (
            self.checksum is not None and self.checksum != _checksum(descriptor, self.size, self.is_whole)
        ):
            raise changed(path, "written to" if is_same_inode else "replaced")
        if self.is_whole or (is_same_inode and (was_renamed or now.rights != self.rights)):
            return now
        if now.revision != self.revision:
            raise perhaps_changed(path) if is_same_inode else changed(path, "replaced")
        return now  # FUSE may give a new number to the same file


ABSENT = FileVersion(tag=-1)  # stands for a chunk that wasn't there


class Opening(NamedTuple):
    """The moment when a store's array was opened, by which a chunk that wasn't noted then is judged."""

    time: float  # in nanoseconds, by the store's clock
    noted_all: bool = False  # so any other chunk is new


class Versions:
    """One dataset's memory of its files. Shards share it, so it outlives one that is closed and opened again.

    Once it is full it keeps what it has, since eviction by age never hits under repeated epochs.
    """

    def __init__(self, checksum_bytes: int = 8 * MiB) -> None:
        self.files: dict[str, FileVersion] = {}  # as many as the user named
        self.openings: dict[str, Opening] = {}
        self.checksum_bytes = checksum_bytes  # that opening may still read
        self.seconds_listed = 0.0
        self._chunks: dict[int, FileVersion] = {}

    def __len__(self) -> int:
        return len(self._chunks)

    def recall(self, store: str, key: str) -> FileVersion | None:
        return self._chunks.get(hash((store, key)))

    def has_room_for(self, store: str, key: str) -> bool:
        return len(self._chunks) < MOST_CHUNKS or hash((store, key)) in self._chunks

    def remember(self, store: str, key: str, version: FileVersion) -> None:
        if self.has_room_for(store, key):
            self._chunks[hash((store, key))] = version


def _checksum(descriptor: int, size: int, is_whole: bool) -> int:
    if is_whole:
        return isal_zlib.crc32(os.pread(descriptor, size, 0))
    offsets = (k * (size - _PAGE) // (_SAMPLED_PAGES - 1) for k in range(_SAMPLED_PAGES))
    return isal_zlib.crc32(b"".join(os.pread(descriptor, _PAGE, offset) for offset in offsets))


def changed(name: str, how: str) -> OSError:
    return OSError(f"{name} changed after it was opened: it was {how}; open it again")


def perhaps_changed(name: str) -> OSError:
    return changed(name, "rewritten with its old time put back, or had its status set, which looks the same")
