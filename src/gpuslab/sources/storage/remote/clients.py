"""fsspec's file systems, set up to leave retries to gpuslab and to show the headers that fsspec drops.

obstore takes less CPU time. But version 0.11 gives bytes that fail S3's checksum, and hangs in a child that is forked
after a request. It also hides Retry-After, and the Date by which a chunk that was written after the opening is known.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import datetime
import email.utils
import functools
import hashlib
import re
from typing import TYPE_CHECKING, Any, Iterator, Mapping, NamedTuple

from gpuslab.sources.storage.remote.failures import RefusedError, StatusError, code_in
from gpuslab.sources.storage.versions import FileVersion

if TYPE_CHECKING:
    import aiohttp
    from botocore.awsrequest import AWSResponse

HTTP, S3, GOOGLE = ("http", "https"), ("s3", "s3a"), ("gs", "gcs")  # the protocols whose headers are shown
_SECONDS_TO_ANSWER = 30
_ENCODING_HEADERS = ("content-encoding", "x-goog-stored-content-encoding")
_IGNORES_RANGES = "the server ignores Range requests. Download the file, or use another server"
# Fields of fsspec's `info`, of which the first that is there counts. Google's etag and `created` also move when an
# object's rights change.
_TAGS = ("generation", "ETag", "etag", "sha", "blob_id", "Content-MD5", "Digest")
_TIMES = (
    *("mtime", "LastModified", "Last-Modified", "last_modified", "modificationTime", "modified", "modify"),
    *("updated", "date_time", "created"),
)


class Description(NamedTuple):
    """What a server says of a key, without its bytes."""

    version: FileVersion
    is_file: bool
    may_be_a_folder: bool  # a web server shows one as a page, and a bucket may mark it with an empty file


class Fetched(NamedTuple):
    """Some bytes, and the version that their own response showed."""

    data: bytes
    version: FileVersion | None
    is_encoded: bool  # they came compressed, so the server's size of the object isn't theirs


class Client:
    """One attempt at each kind of request, for a URL and the keys under it. Call them within `listening`.

    The key "" is the URL itself.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import fsspec

        self._url, self._protocol = url, url.partition("://")[0]
        self._system, self._root = fsspec.core.url_to_fs(url, **_with_defaults(self._protocol, options))
        if self._protocol in S3:
            self._system.retries = 1
            self._system.connect().meta.events.register("after-call.s3", _note_s3_response, unique_id="gpuslab")

    def _path(self, key: str) -> str:
        base, mark, query = self._root.partition("?")
        return f"{base.rstrip('/')}/{key}{mark}{query}" if key else self._root

    def fetch(self, key: str, start: int = 0, count: int | None = None) -> Fetched:
        """All of an object, or `count` bytes from `start`. Those are fewer only where it ends."""
        span = {} if count is None else {"start": start, "end": start + count}
        data = self._system.cat_file(self._path(key), **span)
        headers = _reply.get().headers
        if count is not None and len(data) > count:
            raise RefusedError(_IGNORES_RANGES)
        if count is not None and len(data) < count and start + len(data) < self.describe(key).version.size:
            raise OSError(f"{len(data):,} bytes came in place of {count:,}")
        return Fetched(data, self._version_in(headers), _is_encoded(headers))

    def _version_in(self, headers: Mapping[str, str]) -> FileVersion | None:
        """The version that a response shows, if that is in the terms of `describe`."""
        if self._protocol in GOOGLE and (generation := headers.get("x-goog-generation")):
            return _version_in_headers(headers, generation)
        if self._protocol in (*HTTP, *S3) and headers:
            return _version_in_headers(headers, headers.get("etag"))
        return None

    def describe(self, key: str) -> Description:
        info = self._info(key)
        tag, time = (next((info[name] for name in names if info.get(name)), None) for names in (_TAGS, _TIMES))
        is_file = info["type"] == "file"
        may_be_a_folder = not is_file or not info["size"] or info.get("mimetype") == "text/html"
        return Description(_version(info.get("size"), tag, time), is_file, may_be_a_folder)

    def _info(self, key: str) -> Mapping[str, Any]:
        self._system.invalidate_cache()  # of listings, from which `info` would answer
        try:
            return self._system.info(self._path(key))
        except FileNotFoundError as error:
            if error.__cause__ is None or not (self._protocol in HTTP or _is_a_failed_request(error.__cause__)):
                raise
            cause = error.__cause__  # fsspec's HTTP client calls every failure a missing file
        raise cause

    def folders(self, key: str) -> list[str]:
        """The names of the folders directly under this key."""
        entries = self._system.ls(self._path(key), detail=True)
        return [each["name"].rstrip("/").rpartition("/")[2] for each in entries if each["type"] == "directory"]

    def urls(self, is_pattern: bool) -> list[str]:
        """The URLs that match the client's own, or that lie directly under it."""
        self._system.invalidate_cache()
        found = self._system.glob(self._root) if is_pattern else self._system.ls(self._root, detail=False)
        url, path = self._url.rstrip("/"), self._root.rstrip("/")
        before = url[: -len(path)] if path and url.endswith(path) else f"{self._protocol}://"
        return [before + name for name in {each.rstrip("/") for each in found} - {path}]


def _is_a_failed_request(error: BaseException) -> bool:
    """Whether this is an HTTP client's failure. That client may lie under another file system."""
    import aiohttp

    return isinstance(error, (aiohttp.ClientError, asyncio.TimeoutError, OSError))


def _version_in_headers(headers: Mapping[str, str], tag: str | None) -> FileVersion:
    size = headers.get("content-range", "").rpartition("/")[2]
    return _version(int(size) if size.isdecimal() else None, tag, headers.get("last-modified"))


def _version(size: int | None, tag: object, time: object) -> FileVersion:
    if isinstance(time, datetime.datetime):
        time = time.timestamp()
    elif isinstance(time, str):
        time = seconds_of(time) or time
    bare = re.sub(r'^W/|(-gzip|-br|-zstd)?"', "", str(tag or ""))  # a server that compresses a response marks its tag
    revision = None if str(tag).startswith("W/") else _digest(bare)
    size = -1 if size is None else size
    if isinstance(time, (int, float)):
        return FileVersion(_digest(bare), size, round(time * 1e9), revision)
    return FileVersion(_digest(bare + str(time or "")), size, None, revision)  # such a time can only be compared


def _digest(text: str) -> int | None:
    """A hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") if text else None


def seconds_of(date: str | None) -> float | None:
    """An HTTP date as a Unix time."""
    parts = email.utils.parsedate_tz(date or "")
    with contextlib.suppress(OverflowError, ValueError):
        return email.utils.mktime_tz(parts) if parts else None
    return None


def _is_encoded(headers: Mapping[str, str]) -> bool:
    return any(headers.get(name, "identity") not in ("", "identity") for name in _ENCODING_HEADERS)


class Reply:
    """The last response to the calls within `listening`."""

    headers: Mapping[str, str] = {}  # whose names ignore case
    pause: StatusError | None = None  # a response that asked for one


# asyncio hands the calling thread's context to the task that runs its request.
_reply: contextvars.ContextVar[Reply] = contextvars.ContextVar("reply")


@contextlib.contextmanager
def listening() -> Iterator[Reply]:
    token = _reply.set(Reply())
    try:
        yield _reply.get()
    finally:
        # The event loop keeps this context, and the error's traceback would keep an HDF5 file open past Python's end.
        _reply.get().pause = None
        _reply.reset(token)


def _with_defaults(protocol: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The user's options, with gpuslab's defaults and hooks."""
    if protocol in HTTP:
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_SECONDS_TO_ANSWER, sock_read=_SECONDS_TO_ANSWER)
        session = _session_options({"timeout": timeout, **options.get("client_kwargs", {})})
        return {**options, "client_kwargs": {**session, "raise_for_status": _check_http_response}}
    if protocol in GOOGLE:
        session = _session_options(options.get("session_kwargs", {}))
        return {**options, "session_kwargs": {**session, "raise_for_status": _check_response}}
    if protocol in S3:
        config = {"max_pool_connections": 128, "retries": {"total_max_attempts": 1}, **options.get("config_kwargs", {})}
        # With more concurrency, s3fs asks for each object's size first.
        return {"max_concurrency": 1, **options, "config_kwargs": config}
    return dict(options)


def _session_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return {"trust_env": True, **given, "trace_configs": [*given.get("trace_configs", ()), _trace()]}


@functools.lru_cache(None)  # fsspec shares a file system between equal options only
def _trace() -> aiohttp.TraceConfig:
    import aiohttp

    trace = aiohttp.TraceConfig()
    trace.on_request_start.append(_before_request)
    return trace


async def _before_request(session: object, context: object, request: aiohttp.TraceRequestStartParams) -> None:
    if pause := _reply.get(Reply()).pause:  # fsspec sends a GET right after a failed HEAD
        raise pause
    if "Range" in request.headers:  # a server that compresses ignores the range, or takes it from the compressed bytes
        request.headers["Accept-Encoding"] = "identity"


def _note_s3_response(http_response: AWSResponse, **_: object) -> None:
    _reply.get(Reply()).headers = http_response.headers


async def _check_response(response: aiohttp.ClientResponse) -> None:
    """Note the headers, and raise for the answers that gcsfs would retry by itself or would blur."""
    reply, status = _reply.get(Reply()), response.status
    reply.headers = response.headers
    if status >= 400:
        code = code_in(await response.read()) if status in (403, 404) else ""
        answer = StatusError(status, code, response.headers)
        if answer.may_pass and "Retry-After" in response.headers:
            reply.pause = answer
        if answer.may_pass or code or status == 403:
            response.release()
            raise answer
    elif status < 300 and "Range" in response.request_info.headers and _is_encoded(response.headers):
        response.close()
        raise RefusedError("it is served compressed as a whole, so no part of it can be read. Download it")


async def _check_http_response(response: aiohttp.ClientResponse) -> None:
    """Also raise for any other error, and for an ignored range before the whole file is read as its body."""
    await _check_response(response)
    if response.status >= 400 and response.status != 404:
        response.raise_for_status()
    if response.status == 200 and (asked := response.request_info.headers.get("Range")):
        is_all_asked_for = asked.startswith("bytes=0-") and (response.content_length or 2**63) <= int(asked[8:]) + 1
        if not is_all_asked_for:
            response.close()
            raise RefusedError(_IGNORES_RANGES)
