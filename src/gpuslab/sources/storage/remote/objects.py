"""Files and Zarr stores behind a URL, through fsspec. No failure ever reads as an absent chunk."""

from __future__ import annotations

import functools
import json
import re
import time
from typing import Any, Callable, Mapping, Sequence

from isal import isal_zlib

from gpuslab.errors import DeniedError, MissingFileError, UnreadableError, warn_once
from gpuslab.sources.formats.zarr.stores import joined, names_under
from gpuslab.sources.storage.files import File
from gpuslab.sources.storage.magic import ZARR_METADATA
from gpuslab.sources.storage.remote import replies
from gpuslab.sources.storage.remote.cached_file import CachedFile
from gpuslab.sources.storage.remote.clients import fresh_info, is_encoded
from gpuslab.sources.storage.remote.disk_cache import DiskCache, disk_cache
from gpuslab.sources.storage.remote.endpoints import Endpoint
from gpuslab.sources.storage.remote.object_version import ObjectVersion
from gpuslab.sources.storage.targets import Run, Targets
from gpuslab.sources.storage.versions import Versions, changed

_METADATA = (*ZARR_METADATA, ".zattrs", ".zmetadata")
_BUCKETS = ("s3://", "s3a://", "gs://", "gcs://")
_NO_SUCH_KEY = "gpuslab-absent-key"
_IF_IT_HIDES_KEYS = (
    "This server answers so for absent keys too. If no chunk is forbidden, storage_options={'hides_absent_keys': True} "
    "gives such chunks the fill value."
)
_CLOCK_SLACK = 2  # seconds, since HTTP dates have whole ones
_ABSENT = ObjectVersion(size=-1)


def _part(system: Any, path: str, start: int, count: int) -> bytes:
    data = system.cat_file(path, start=start, end=start + count)
    if len(data) != count and start + len(data) < fresh_info(system, path)["size"]:
        raise OSError(f"{len(data):,} bytes came in place of {count:,}")
    if len(data) > count:
        raise replies.RefusedError("the server ignores Range requests. Download the file, or use another server")
    return data


class RemoteFile(File):
    is_remote = True

    def __init__(self, endpoint: Endpoint, version: ObjectVersion) -> None:
        self._endpoint, self.path, self.size, self._version = endpoint, endpoint.name, version.size or 0, version
        # Tokens for the latest fetch that didn't show the object's version, and for the latest that was checked since.
        self._doubtful = self._checked = object()
        self._shows_its_version = False  # whether a response has, in the terms in which it was opened

    def read(self, offset: int, count: int) -> bytes:
        count = max(0, min(count, self.size - offset))
        if count and _cache_for(self._endpoint, self._version) is None:
            return self._fetch(offset, count)
        return super().read(offset, count)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if offset + len(buffer) > self.size:
            raise OSError(f"the file is truncated: it ends before byte {offset + len(buffer):,}")
        if buffer and (cached := self._cached()):
            cached.read_into(buffer, offset)
        elif buffer:
            buffer[:] = self._fetch(offset, len(buffer))

    def prepare_scatter(self, start: int, stop: int, wanted_bytes: int) -> bool:
        """It fetches all bytes around those that are wanted, and makes few requests at a time."""
        cached = self._cached()
        return cached is not None and 2 * wanted_bytes >= stop - start and cached.reserve(start, stop)

    def scatter(self, runs: Sequence[Run], targets: Targets) -> None:
        cached = self._cached()
        super().scatter(cached.try_scatter(runs, targets) if cached else runs, targets)

    def _cached(self) -> CachedFile | None:
        cache = _cache_for(self._endpoint, self._version)
        return CachedFile(cache, self._endpoint.url, self._version, self._fetch_for_the_cache) if cache else None

    def _fetch_for_the_cache(self, offset: int, count: int) -> bytes:
        data = self._fetch(offset, count)
        try:
            self.require_unchanged()  # or another object's bytes would be kept under this version
        except UnreadableError:
            raise
        except OSError as error:
            raise UnreadableError(f"{error}.") from None
        return data

    def _fetch(self, offset: int, count: int) -> bytes:
        def request(system: Any, path: str) -> tuple[bytes, ObjectVersion]:
            with replies.listening() as reply:
                return _part(system, path, offset, count), ObjectVersion.of_headers(reply.headers)

        data, shown = self._endpoint.ask("", request) or (b"", None)
        if len(data) != count:
            raise UnreadableError(f"{self.path} was deleted or truncated after it was opened.")
        if self._endpoint.shows_headers and shown and shown.confirms(self._version):
            self._shows_its_version = True
        elif self._shows_its_version and shown and shown.contradicts(self._version):  # it may be put back at once
            raise UnreadableError(f"{changed(self.path, 'replaced')}.")
        else:
            self._doubtful = object()
        return data

    def require_unchanged(self) -> None:
        if (doubtful := self._doubtful) is not self._checked:
            info = self._endpoint.info("")
            if info is None or self._version.contradicts(ObjectVersion.of_info(info)):
                raise changed(self.path, "replaced" if info else "deleted")
            self._checked = doubtful


def _cache_for(endpoint: Endpoint, version: ObjectVersion) -> DiskCache | None:
    """None also where a later run couldn't tell this version from the next."""
    if (cache := disk_cache()) is None or version.has_strong_tag:
        return cache
    if isinstance(version.time, (int, float)):  # a change within the same second wouldn't show
        return cache if version.time < time.time() + (endpoint.lead or 0) - _CLOCK_SLACK else None
    message = f"{endpoint.name} isn't cached, since its server tells neither an ETag nor a time. Download it instead."
    warn_once(message, about=f"caching {endpoint.name}")
    return None


class RemoteStore:
    """A Zarr store. Each chunk's version is noted from the response that brings it."""

    def __init__(self, endpoint: Endpoint, versions: Versions) -> None:
        self._endpoint, self._versions = endpoint, versions
        self.name, self._url = endpoint.name, endpoint.url  # the name lacks the query, which may tell two apart
        self._watched: set[str] = set()  # the keys of arrays' metadata
        self._latest_doubt = object()  # a token for the latest chunk that might be another array's
        self._metadata: dict[str, bytes | None] = {}  # opening asks for some keys several times
        self._answers: dict[str, tuple[object, Any]] = {}  # of `version`, with the token of their time
        self._witness = ""  # a key that is known to be readable
        self._hides_metadata = self._hides_chunks = False  # it answers 403 where they are absent

    def find_metadata(self) -> bool:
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
                self._endpoint.ask(_NO_SUCH_KEY, lambda system, path: system.cat_file(path))
            except UnreadableError as error:
                self._hides_chunks = isinstance(error, DeniedError) and error.may_mean_absent
        return bool(self._witness)

    def _ask(self, key: str, request: Callable[[Any, str], Any]) -> Any:
        """A 403 means an absent key only if it lies between two requests that the same credentials got through."""
        is_metadata, known = key.endswith(_METADATA), self._versions.recall(self._url, key)
        for _ in range(2):
            try:
                return self._endpoint.ask(key, request)
            except DeniedError as error:
                is_hidden = (self._hides_metadata if is_metadata else self._hides_chunks) and error.may_mean_absent
                if not is_hidden or known not in (None, _ABSENT):
                    raise
                if not (is_metadata or self._endpoint.hides_absent_keys):
                    raise UnreadableError(f"{error} {_IF_IT_HIDES_KEYS}") from None
            if known == _ABSENT:
                return None
            self._info(next(iter(self._watched), self._witness))
        return None

    def read(self, key: str, start: int = 0, count: int | None = None) -> bytes | None:
        if key.endswith(_METADATA):
            if key not in self._metadata:
                self._metadata[key] = self._ask(key, lambda system, path: system.cat_file(path))
            return (text := self._metadata[key]) and text[start:][:count]
        if (cached := self._cached(key, start, count)) is not None:
            return cached
        known, found = self._versions.recall(self._url, key), None
        try:
            found = self._ask(key, lambda system, path: self._fetch(system, path, start, count, known))
        finally:
            if not (found and all(map(self._predates_opening, found[1]))):
                self._latest_doubt = object()
        data, versions = found or (None, [_ABSENT])
        for version in versions:
            self._note(key, version)
        if data is not None:
            version = functools.reduce(ObjectVersion.completed_by, versions[::-1]).completed_by(known or versions[0])
            is_one_version = not versions[0].contradicts(versions[-1])
            if is_one_version and (cache := _cache_for(self._endpoint, version)):
                cache.remember(self._url, (key, start, count), version, data)
        return data

    def _cached(self, key: str, start: int, count: int | None) -> bytes | None:
        """The server is asked for the object's version once for each dataset."""
        cache = disk_cache()
        if not (found := cache and cache.recall(self._url, (key, start, count))):
            return None
        if (known := self._versions.recall(self._url, key)) is None:
            info = self._ask(key, fresh_info)
            known = ObjectVersion.of_info(info) if info else _ABSENT
            if not self._predates_opening(known):
                self._latest_doubt = object()
            self._note(key, known)
        return found[1] if found[0].confirms(known) else None

    def _fetch(
        self, system: Any, path: str, start: int, count: int | None, known: ObjectVersion | None
    ) -> tuple[bytes, list[ObjectVersion]]:
        """The bytes, and the versions that the object was seen to have around then."""
        versions = []
        if start < 0 or (count is not None and known is None and not self._endpoint.shows_headers):
            versions.append(ObjectVersion.of_info(fresh_info(system, path)))
            start = max(0, (versions[0].size or 0) + start) if start < 0 else start
        with replies.listening() as reply:
            data = system.cat_file(path) if count is None else _part(system, path, start, count)
        if self._endpoint.shows_headers and reply.headers:
            version = ObjectVersion.of_headers(reply.headers)
        elif count is None and known and known.checksum is not None:
            version = ObjectVersion()
        else:
            version = ObjectVersion.of_info(fresh_info(system, path))
        if count is None:
            version = version._replace(
                size=None if is_encoded(reply.headers) else len(data), checksum=isal_zlib.crc32(data)
            )
        return data, [*versions, version]

    def _note(self, key: str, version: ObjectVersion) -> None:
        known = self._versions.recall(self._url, key)
        if known is None:
            self._judge_by_time(key, version)
        elif (known == _ABSENT) != (version == _ABSENT):
            raise changed(key, "created" if known == _ABSENT else "deleted")
        elif known.contradicts(version):
            raise changed(key, "replaced")
        self._versions.remember(self._url, key, known.completed_by(version) if known else version)

    def _predates_opening(self, version: ObjectVersion) -> bool:
        """Only a bucket's times can tell: a web server's file keeps its own when it takes another's place."""
        opened_at, lead = self._versions.files[self._url]
        if lead is None or not isinstance(version.time, (int, float)) or not self._url.startswith(_BUCKETS):
            return False
        return version.time < opened_at - _CLOCK_SLACK

    def _judge_by_time(self, key: str, version: ObjectVersion) -> None:
        """Raises if a chunk's first sight dates it after the opening. A time in the future is of another clock."""
        opened_at, lead = self._versions.files[self._url]
        if not isinstance(version.time, (int, float)):
            return
        if lead is None:  # the server doesn't tell its time
            if opened_at < version.time <= time.time():
                raise changed(key, "written, unless the server's clock is ahead")
        elif opened_at < int(version.time) <= time.time() + lead + _CLOCK_SLACK:
            raise changed(key, "written")

    def exists(self, key: str) -> bool:
        return self._ask(key, fresh_info) is not None

    def version(self, key: str) -> object:
        latest, (answered_after, version) = self._latest_doubt, self._answers.get(key, (None, None))
        if answered_after is latest:  # all that was read since is known to be this array's
            return version
        # With its time, even where the tag stays: a store that is written again has the same metadata.
        version = ObjectVersion.of_info(self._info(key))
        if key not in self._watched:
            if self._versions.files.setdefault(joined(self._url, key), version) != version:
                raise changed(self.name, "replaced")
            self._watched = self._watched | {key}
        self._answers[key] = latest, version
        return version

    def _info(self, key: str) -> dict[str, Any]:
        if (info := self._endpoint.info(key)) is None:
            raise FileNotFoundError("it was deleted after it was opened")
        return info

    def children(self, key: str) -> list[str]:
        if not re.search("https?://", self.name):
            try:
                entries = self._endpoint.ask(key, lambda system, path: system.ls(path, detail=True)) or []
            except DeniedError as error:
                if not error.may_mean_absent:
                    raise
            else:
                return [each["name"].rstrip("/").rpartition("/")[2] for each in entries if each["type"] == "directory"]
        # A server needn't list folders. Consolidated metadata is trusted for the names, and for no more.
        try:
            consolidated = json.loads(self.read(".zmetadata") or self.read("zarr.json") or "{}")
            names = (consolidated.get("consolidated_metadata") or consolidated)["metadata"]
        except (AttributeError, KeyError, json.JSONDecodeError):
            message = f"{self.name} can't be listed: it lacks valid consolidated metadata. Give the key of an array."
            raise UnreadableError(message) from None
        return names_under({tuple(re.sub(r"/?\.z\w+$", "", name).split("/")) for name in names} - {("",)}, key)


def _unless_denied(ask: Callable[[], Any]) -> tuple[Any, UnreadableError | None]:
    try:
        return ask(), None
    except DeniedError as error:
        return None, error


def open_url(url: str, storage_options: Mapping[str, Any] | None, versions: Versions) -> RemoteFile | RemoteStore:
    endpoint = Endpoint(url, storage_options)
    store, is_store, refusal, info = RemoteStore(endpoint, versions), False, None, None
    if url.startswith(_BUCKETS) and endpoint.name.endswith(".zarr"):  # to see that it is a folder takes two requests
        is_store, _ = _unless_denied(store.find_metadata)
    if not is_store:  # a server may forbid a folder, and serve what is in it
        info, refusal = _unless_denied(lambda: endpoint.info(""))
    may_be_a_folder = not info or info["type"] != "file" or not info["size"] or info.get("mimetype") == "text/html"
    if is_store or (may_be_a_folder and store.find_metadata()):
        versions.files.setdefault(url, (time.time() + (endpoint.lead or 0), endpoint.lead))
        return store
    if info is None or info["type"] != "file":
        raise refusal or MissingFileError(
            f"{endpoint.name} is neither a file nor a Zarr store (404). Check the URL; shards over HTTP need a list."
        )
    if info["size"] is None:
        raise UnreadableError(f"The server doesn't tell the size of {endpoint.name}. Download the file.")
    version = ObjectVersion.of_info(info)
    if versions.files.setdefault(url, version).contradicts(version):
        raise changed(endpoint.name, "replaced")
    return RemoteFile(endpoint, version)
