"""Files and Zarr stores behind a URL, through fsspec. No failure ever reads as an absent chunk."""

from __future__ import annotations

import json
import os
import re
import threading
import time
from typing import Any, Callable, Iterator, Mapping

from gpuslab.errors import ArgumentError, MissingFileError, NotInstalledError, UnreadableError
from gpuslab.sources.files import File
from gpuslab.sources.magic import ZARR_METADATA
from gpuslab.sources.names import without_secrets
from gpuslab.sources.zarr_stores import joined, names_under

ATTEMPTS = 5
_SECONDS_TO_ANSWER = 30
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "Last-Modified")


class _RefusedError(Exception):
    """Another attempt would get the same answer."""


class _Endpoint:
    """A URL, with the keys under it."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        if not isinstance(storage_options or {}, Mapping):
            raise ArgumentError("storage_options= must be a dict.")
        self.name = without_secrets(url).rstrip("/")
        self._url, self._options = url, dict(storage_options or {})
        self._secrets = [*re.findall(r"(?<=://)[^/]*@|(?<=\?).+", url), *_texts_in(self._options)]
        self._connections: dict[int, tuple[Any, str]] = {}  # by process, since a client doesn't survive a fork
        self._versions: dict[str, tuple[float, Any]] = {}
        self._version_locks: dict[int, threading.Lock] = {}
        # fsspec's caches let one thread read a file that another is still downloading.
        self._locks = [threading.Lock() for _ in range(256)] if "::" in url.partition("://")[0] else []
        self._connection()

    def _connection(self) -> tuple[Any, str]:
        if os.getpid() not in self._connections:
            try:
                import fsspec
                import tenacity  # noqa: F401

                self._locks = [threading.Lock() for _ in self._locks]
                connection = fsspec.core.url_to_fs(self._url, **_with_defaults(self._url, self._options))
            except ImportError as error:
                raise NotInstalledError(f"{self.name} needs gpuslab's [remote] extra: {error}") from None
            except (TypeError, ValueError) as error:
                raise UnreadableError(f"{self.name} can't be opened: {self._redacted(error)}.") from None
            self._connections[os.getpid()] = connection
        return self._connections[os.getpid()]

    def _redacted(self, error: BaseException) -> str:
        text = re.sub(r"\w+://[^\s'\"]+", lambda url: without_secrets(url[0]), str(error) or type(error).__name__)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def ask(self, key: str, request: Callable[[Any, str], Any]) -> Any:
        """None where the server says that the key is absent."""
        import tenacity

        system, root = self._connection()
        base, mark, query = root.partition("?")
        path = f"{base.rstrip('/')}/{key}{mark}{query}" if key else root
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and _verdict(error) is None),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_random_exponential(0.2),
            reraise=True,
        )
        try:
            with self._locks[hash(key) % len(self._locks)] if self._locks else threading.Lock():
                return retrying(request, system, path)
        except Exception as error:
            verdict = _verdict(error)
            if verdict == "absent":
                return None
            reason = verdict or f"{ATTEMPTS} attempts failed, the last with: {self._redacted(_cause(error))}"
        # Raised out here, so that the original, which may hold a credential, isn't chained.
        raise UnreadableError(f"{joined(self.name, key)}: {reason}.")

    def read(self, key: str, start: int = 0, count: int | None = None) -> bytes | None:
        def request(system: Any, path: str) -> bytes:
            if count is None:
                return system.cat_file(path)
            first = max(0, system.info(path)["size"] + start) if start < 0 else start
            data = system.cat_file(path, start=first, end=first + count)
            if len(data) != count and first + len(data) != system.info(path)["size"]:
                raise OSError(f"{len(data):,} bytes came in place of {count:,}")
            return data

        return self.ask(key, request)

    def exists(self, key: str) -> bool:
        return self.ask(key, lambda system, path: system.info(path)) is not None

    def version(self, key: str) -> object:
        """As of now or later, so it vouches for all that was read before. Threads that ask together share a request."""
        now = time.monotonic()
        with self._version_locks.setdefault(os.getpid(), threading.Lock()):
            asked_at, answer = self._versions.get(key, (now, None))
            if asked_at <= now:
                asked_at = time.monotonic()
                self._connection()[0].invalidate_cache()
                try:
                    answer = self.ask(key, lambda system, path: system.info(path))
                except UnreadableError as error:
                    answer = str(error)
                self._versions[key] = asked_at, answer
        if isinstance(answer, str):
            raise UnreadableError(answer)
        if answer is None:
            raise FileNotFoundError("it was deleted after it was opened")
        return [answer.get(name) for name in _VERSION_FIELDS]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, (Mapping, list, tuple)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(each)
    elif isinstance(value, str) and len(value) > 3:
        yield value


def _cause(error: BaseException) -> BaseException:
    """fsspec's HTTP client calls every failure of `info` a missing file."""
    is_disguised = isinstance(error, FileNotFoundError) and re.match("https?://", str(error))
    return error.__cause__ if is_disguised and error.__cause__ else error


def _verdict(error: BaseException) -> str | None:
    """None for a failure that may pass."""
    error = _cause(error)
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(error, FileNotFoundError) or status == 404:
        return "absent"
    if isinstance(error, PermissionError) or status in (401, 403) or str(error).startswith("Forbidden"):
        return f"access is denied ({status or 403}). Check the credentials, or storage_options="
    if type(error).__name__ == "NoCredentialsError":
        return "no credentials were found. Give some, or storage_options={'anon': True}"
    if isinstance(error, _RefusedError):
        return str(error)
    is_final = isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
    return f"the server answers {status}" if is_final else None


async def _require_range(response: Any) -> None:
    """Before the body is read, which would be the whole file."""
    if response.status == 200 and "Range" in response.request_info.headers:
        asked = response.request_info.headers["Range"]
        if not asked.startswith("bytes=0-") or (response.content_length or 2**63) > int(asked[8:]) + 1:
            response.close()
            raise _RefusedError("the server ignores Range requests. Download the file, or use another server")
    if response.status >= 400 and response.status != 404:
        response.raise_for_status()


def _with_defaults(url: str, options: dict[str, Any]) -> dict[str, Any]:
    *layers, protocol = url.partition("://")[0].split("::")
    own = dict(options.get(protocol, {}) if layers else options)
    if protocol in ("http", "https"):
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_SECONDS_TO_ANSWER, sock_read=_SECONDS_TO_ANSWER)
        own["client_kwargs"] = {"timeout": timeout, **own.get("client_kwargs", {}), "raise_for_status": _require_range}
    elif protocol in ("s3", "s3a"):
        own["config_kwargs"] = {"max_pool_connections": 128, **own.get("config_kwargs", {})}
        own.setdefault("max_concurrency", 1)  # or it asks for each object's size first
    return {**options, protocol: own} if layers else own


class RemoteFile(File):
    is_remote = True

    def __init__(self, endpoint: _Endpoint, size: int) -> None:
        self._endpoint, self.path, self.size = endpoint, endpoint.name, size
        self._version = endpoint.version("")

    def read(self, offset: int, count: int) -> bytes:
        count = max(0, min(count, self.size - offset))
        data = self._endpoint.read("", offset, count) if count else b""
        if data is None or len(data) != count:
            raise UnreadableError(f"{self.path} was deleted or truncated after it was opened.")
        return data

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def require_unchanged(self) -> None:
        if self._endpoint.version("") != self._version:
            raise OSError("it was replaced after it was opened; open it again")


class RemoteStore(_Endpoint):
    def children(self, key: str) -> list[str]:
        if not re.search("https?://", self.name):
            entries = self.ask(key, lambda system, path: system.ls(path, detail=True)) or []
            return [entry["name"].rstrip("/").rpartition("/")[2] for entry in entries if entry["type"] == "directory"]
        # A web server needn't list folders. Consolidated metadata is trusted for the names, and for no more.
        try:
            consolidated = json.loads(self.read(".zmetadata") or self.read("zarr.json") or "{}")
            names = (consolidated.get("consolidated_metadata") or consolidated)["metadata"]
        except (AttributeError, KeyError, json.JSONDecodeError):
            message = f"{self.name} can't be listed: it lacks valid consolidated metadata. Give the key of an array."
            raise UnreadableError(message) from None
        return names_under({tuple(re.sub(r"/?\.z\w+$", "", name).split("/")) for name in names} - {("",)}, key)


def open_url(url: str, storage_options: Mapping[str, Any] | None) -> RemoteFile | RemoteStore:
    store = RemoteStore(url, storage_options)
    refusal, info = None, None
    try:
        info = store.ask("", lambda system, path: system.info(path))
    except UnreadableError as error:  # a server may forbid a folder, and serve what is in it
        if "denied" not in str(error):
            raise
        refusal = error
    may_be_a_folder = not info or info["type"] != "file" or not info["size"] or info.get("mimetype") == "text/html"
    if may_be_a_folder and any((store.read(name) or b"").lstrip().startswith(b"{") for name in ZARR_METADATA):
        return store
    if info is None or info["type"] != "file":
        raise refusal or MissingFileError(
            f"{store.name} is neither a file nor a Zarr store (404). Check the URL; for shards, give a list of them."
        )
    if info["size"] is None:
        raise UnreadableError(f"The server doesn't tell the size of {store.name}. Download the file.")
    return RemoteFile(store, info["size"])
