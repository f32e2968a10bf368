"""A Zarr store behind a URL. No failure ever reads as an absent chunk."""

from __future__ import annotations

import functools
import json
import re
from typing import Callable, TypeVar

from gpuslab.errors import DeniedError, UnreadableError
from gpuslab.sources.storage.magic import ZARR_METADATA
from gpuslab.sources.storage.remote.clients import Client
from gpuslab.sources.storage.remote.disk_cache import disk_cache
from gpuslab.sources.storage.remote.endpoints import CLOCK_SLACK, Endpoint
from gpuslab.sources.storage.stores import joined, names_under
from gpuslab.sources.storage.versions import ABSENT, FileVersion, Opening, Versions, changed

_METADATA = (*ZARR_METADATA, ".zattrs", ".zmetadata")
_NO_SUCH_KEY = "gpuslab-absent-key"
_IF_IT_HIDES_KEYS = (
    "This server answers so for absent keys too. If no chunk is forbidden, storage_options={'hides_absent_keys': True} "
    "gives such chunks the fill value."
)

Result = TypeVar("Result")


class RemoteStore:
    """A store on a server. Each chunk's version is noted from the response that brings it.

    Before that, a chunk can be judged only by its time. So it passes if it was deleted, or replaced by an older one.
    An absent chunk counts only if `version` then finds the array's metadata: Google's 404 may mean a missing bucket.
    """

    def __init__(self, endpoint: Endpoint, versions: Versions) -> None:
        self._endpoint, self._versions = endpoint, versions
        self.name, self._url = endpoint.name, endpoint.url  # the name lacks the query, which may tell two apart
        self._watched: set[str] = set()  # the keys of arrays' metadata
        self._latest_doubt = object()  # a token for the latest chunk that might be another array's
        self._metadata: dict[str, bytes | None] = {}  # opening asks for some keys several times
        self._answers: dict[str, tuple[object, FileVersion]] = {}  # of `version`, with the token of their time
        self._witness = ""  # a key that is known to be readable
        self._hides_metadata = self._hides_chunks = False  # it answers 403 where they are absent

    def open(self) -> bool:
        """Whether this is a store. Also learns how it answers for an absent key, while the credentials are good."""
        denial, has_404 = None, False
        for name in ZARR_METADATA:
            try:
                text = self.read(name)
            except DeniedError as error:
                if not error.may_mean_absent:
                    raise
                denial = error
            else:
                has_404 = has_404 or text is None
                if (text or b"").lstrip().startswith(b"{"):
                    self._witness = self._witness or name
            if self._witness and (denial or has_404):
                break
        if denial and not self._witness:
            raise denial
        if denial:
            self._hides_metadata = not has_404
            try:  # a server may forbid only the names that begin with a dot
                self._endpoint.ask(_NO_SUCH_KEY, lambda client: client.fetch(_NO_SUCH_KEY))
            except UnreadableError as error:
                self._hides_chunks = isinstance(error, DeniedError) and error.may_mean_absent
        if self._witness:
            self._versions.openings.setdefault(self._url, Opening(self._endpoint.now()))
        return bool(self._witness)

    def read(self, key: str, start: int = 0, count: int | None = None) -> bytes | None:
        if key.endswith(_METADATA):
            if key not in self._metadata:
                self._metadata[key] = self._ask(key, lambda client: client.fetch(key).data)
            return (text := self._metadata[key]) and text[start:][:count]
        if (cached := self._cached(key, start, count)) is not None:
            return cached
        known, found, asked_at = self._versions.recall(self._url, key), None, self._endpoint.now()
        try:
            found = self._ask(key, lambda client: self._fetch(client, key, start, count, known))
        finally:
            if not (found and all(map(self._predates_opening, found[1]))):
                self._latest_doubt = object()
        data, versions = found or (None, [ABSENT])
        for version in versions:
            self._note(key, version)
        if data is not None and not versions[0].contradicts(versions[-1]):
            version = functools.reduce(FileVersion.completed_by, [*versions[::-1], known or FileVersion()])
            if cache := self._endpoint.cache_for(version, asked_at):
                cache.write(self._url, (key, start, count), version, len(data), memoryview(data))
        return data

    def exists(self, key: str) -> bool:
        return self._ask(key, lambda client: client.describe(key)) is not None

    def children(self, key: str) -> list[str]:
        if not re.search("https?://", self.name):
            try:
                return self._endpoint.ask(key, lambda client: client.folders(key)) or []
            except DeniedError as error:
                if not error.may_mean_absent:
                    raise
        # A server needn't list folders. Consolidated metadata is trusted for the names, and for no more.
        try:
            consolidated = json.loads(self.read(".zmetadata") or self.read("zarr.json") or "{}")
            names = (consolidated.get("consolidated_metadata") or consolidated)["metadata"]
        except (AttributeError, KeyError, json.JSONDecodeError):
            message = f"{self.name} can't be listed: it lacks valid consolidated metadata. Give the key of an array."
            raise UnreadableError(message) from None
        return names_under({tuple(re.sub(r"/?\.z\w+$", "", name).split("/")) for name in names} - {("",)}, key)

    def version(self, key: str) -> FileVersion:
        latest, answer = self._latest_doubt, self._answers.get(key)
        if answer and answer[0] is latest:  # all that was read since is known to be this array's
            return answer[1]
        # With its time, even where the tag stays: a store that is written again has the same metadata.
        version = self._version_now(key)
        if key not in self._watched:
            if self._versions.files.setdefault(joined(self._url, key), version) != version:
                raise changed(self.name, "replaced")
            self._watched = self._watched | {key}
        self._answers[key] = latest, version
        return version

    def _version_now(self, key: str) -> FileVersion:
        if (found := self._endpoint.describe(key)) is None:
            raise FileNotFoundError("it was deleted after it was opened")
        return found.version

    def _ask(self, key: str, request: Callable[[Client], Result]) -> Result | None:
        """The request's result, or None for an absent key.

        A 403 means that only if it comes twice, around a request that the same credentials got through.
        """
        is_metadata, known = key.endswith(_METADATA), self._versions.recall(self._url, key)
        for _ in range(2):
            try:
                return self._endpoint.ask(key, request)
            except DeniedError as error:
                is_hidden = (self._hides_metadata if is_metadata else self._hides_chunks) and error.may_mean_absent
                if not is_hidden or known not in (None, ABSENT):
                    raise
                if not (is_metadata or self._endpoint.hides_absent_keys):
                    raise UnreadableError(f"{error} {_IF_IT_HIDES_KEYS}") from None
            if known == ABSENT:
                return None
            self._version_now(next(iter(self._watched), self._witness))
        return None

    def _cached(self, key: str, start: int, count: int | None) -> bytes | None:
        """These bytes from the disk cache. The server is asked for the object's version once for each dataset."""
        if (cache := disk_cache()) is None:
            return None
        part, known = (key, start, count), self._versions.recall(self._url, key)
        if known is None and cache.bytes_of(self._url, part):
            known = self._ask(key, lambda client: client.describe(key).version) or ABSENT
            if not self._predates_opening(known):
                self._latest_doubt = object()
            self._note(key, known)
        return None if known is None else cache.read_whole(self._url, part, known)

    def _fetch(
        self, client: Client, key: str, start: int, count: int | None, known: FileVersion | None
    ) -> tuple[bytes, list[FileVersion]]:
        """The bytes, and the versions that the object was seen to have around then."""
        before = []
        needs_exact_version = count is not None or disk_cache() is not None  # no checksum will show a mix-up then
        if start < 0 or (needs_exact_version and known is None and not self._endpoint.shows_headers):
            before.append(client.describe(key).version)
            start = max(0, before[0].size + start) if start < 0 else start
        data, version, is_encoded = client.fetch(key, start, count)
        if version is None:
            has_checksum = count is None and known is not None and known.is_whole
            version = FileVersion() if has_checksum else client.describe(key).version
        if count is None:
            version = version.with_contents(data)._replace(size=-1 if is_encoded else len(data))
        return data, [*before, version]

    def _note(self, key: str, version: FileVersion) -> None:
        """Remember a chunk's version, and raise if it has changed."""
        known = self._versions.recall(self._url, key)
        if known is None:
            self._judge_by_time(key, version)
        elif (known == ABSENT) != (version == ABSENT):
            raise changed(key, "created" if known == ABSENT else "deleted")
        elif known.contradicts(version):
            raise changed(key, "replaced")
        self._versions.remember(self._url, key, known.completed_by(version) if known else version)

    def _predates_opening(self, version: FileVersion) -> bool:
        """Whether a bucket dates it so. A web server's file keeps its own time when it takes another's place."""
        if version.modified is None or not (self._endpoint.is_in_a_bucket and self._endpoint.tells_its_time):
            return False
        return version.modified < self._versions.openings[self._url].time - CLOCK_SLACK

    def _judge_by_time(self, key: str, version: FileVersion) -> None:
        """Raise if a chunk's first sight dates it after the opening. A time in the future is of another clock."""
        if version.modified is None:
            return
        opened_at, now = self._versions.openings[self._url].time, self._endpoint.now()
        if not self._endpoint.tells_its_time:
            if opened_at < version.modified <= now:
                raise changed(key, "written, unless the server's clock is ahead")
        elif opened_at < version.modified // 10**9 * 10**9 <= now + CLOCK_SLACK:  # its clock tells whole seconds
            raise changed(key, "written")
