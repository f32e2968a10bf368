"""What a server tells of an object's version, in a response's headers or in fsspec's `info`."""

from __future__ import annotations

import datetime
import hashlib
import re
from typing import Any, Mapping, NamedTuple

from gpuslab.sources.storage.remote.retries import seconds_of

# The first that is there counts. Google's etag and `created` also move when an object's rights change.
_TAGS = ("generation", "ETag", "etag", "sha", "blob_id", "Content-MD5", "Digest")
_TIMES = (
    *("mtime", "LastModified", "Last-Modified", "last_modified", "modificationTime", "modified", "modify"),
    *("updated", "date_time", "created"),
)


class ObjectVersion(NamedTuple):
    """None stands for what isn't known."""

    size: int | None = None
    tag: int | None = None  # a hash, to save memory; the same in every process
    is_weak: bool = False  # the tag may stay when the bytes change
    time: Any = None  # a Unix time, where the server's can be understood
    checksum: int | None = None

    @classmethod
    def of_info(cls, info: Mapping[str, Any]) -> ObjectVersion:
        tag, time = (next((info[name] for name in names if info.get(name)), None) for names in (_TAGS, _TIMES))
        return cls._of(info.get("size"), tag, time)

    @classmethod
    def of_headers(cls, headers: Mapping[str, str]) -> ObjectVersion:
        size = headers.get("content-range", "").rpartition("/")[2]
        tag = headers.get("x-goog-generation") or headers.get("etag")
        return cls._of(int(size) if size.isdecimal() else None, tag, headers.get("last-modified"))

    @classmethod
    def _of(cls, size: int | None, tag: Any, time: Any) -> ObjectVersion:
        if isinstance(time, datetime.datetime):
            time = time.timestamp()
        elif isinstance(time, str):
            time = seconds_of(time) or time
        # A server that compresses a response marks its tag so.
        bare = re.sub(r'^W/|(-gzip|-br|-zstd)?"', "", str(tag)).encode()
        digest = int.from_bytes(hashlib.blake2b(bare, digest_size=8).digest(), "little") if tag else None
        return cls(size, digest, str(tag).startswith("W/"), time)

    def contradicts(self, other: ObjectVersion) -> bool:
        """By the best evidence that both have, so that the same bytes uploaded again are no change."""
        if None not in (self.size, other.size) and self.size != other.size:
            return True
        if None not in (self.checksum, other.checksum):
            return self.checksum != other.checksum
        if None not in (self.tag, other.tag) and (self.tag != other.tag or not (self.is_weak or other.is_weak)):
            return self.tag != other.tag
        return None not in (self.time, other.time) and self.time != other.time

    @property
    def has_strong_tag(self) -> bool:
        return self.tag is not None and not self.is_weak

    def confirms(self, other: ObjectVersion) -> bool:
        """Whether more than the size says that both are the same."""
        has_evidence = (self.has_strong_tag and other.has_strong_tag) or None not in (self.time, other.time)
        return has_evidence and not self.contradicts(other)

    def completed_by(self, other: ObjectVersion) -> ObjectVersion:
        return ObjectVersion._make(theirs if own is None else own for own, theirs in zip(self, other))
