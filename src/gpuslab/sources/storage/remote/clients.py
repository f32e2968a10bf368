"""fsspec's clients, set up to leave retries to gpuslab and to show the headers that fsspec drops."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, Iterator, Mapping

from gpuslab.sources.storage.remote.replies import (
    BusyError,
    NamedError,
    RefusedError,
    current_reply,
    may_pass,
    raise_if_named,
)

SHOW_HEADERS = ("http", "https", "s3", "s3a", "gs", "gcs")  # protocols
_SECONDS_TO_ANSWER = 30
_ENCODING_HEADERS = ("content-encoding", "x-goog-stored-content-encoding")


def connect(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """A file system, and the URL's path in it."""
    import fsspec

    *layers, protocol = url.partition("://")[0].split("::")
    own = _with_defaults(protocol, dict(options.get(protocol, {}) if layers else options))
    system, root = fsspec.core.url_to_fs(url, **({**options, protocol: own} if layers else own))
    if protocol in ("s3", "s3a"):
        _behind_cache(system).retries = 1
        system = system if layers else _s3_objects(system, os.getpid())
    return system, root


@functools.lru_cache(16)  # shards share their connections, as they share fsspec's client
def _s3_objects(system: Any, process: int) -> Any:
    from gpuslab.sources.storage.remote.s3_objects import S3Objects

    return S3Objects(system)


def _is_cache(system: Any) -> bool:
    return hasattr(system, "hash_name")


def _behind_cache(system: Any) -> Any:
    return system.fs if _is_cache(system) else system


def fresh_info(system: Any, path: str) -> dict[str, Any]:
    system = _behind_cache(system)
    system.invalidate_cache()  # of listings, from which `info` would answer
    return system.info(path)


@contextlib.contextmanager
def discarding_partial_download(system: Any, path: str) -> Iterator[None]:
    """fsspec's caches would take what is left of a download that was cut off for the whole object."""
    cached = os.path.join(system.storage[-1], system.hash_name(path)) if _is_cache(system) else ""
    is_new = cached and not os.path.exists(cached)
    try:
        yield
    except BaseException:
        if is_new and os.path.exists(cached):
            os.remove(cached)
        raise


def _with_defaults(protocol: str, own: dict[str, Any]) -> dict[str, Any]:
    if protocol in ("http", "https"):
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_SECONDS_TO_ANSWER, sock_read=_SECONDS_TO_ANSWER)
        given = own.get("client_kwargs", {})
        traces = [*given.get("trace_configs", ()), _gate(), _uncompressed_ranges()]
        hooks = {"raise_for_status": _check_response, "trace_configs": traces}
        own["client_kwargs"] = {"timeout": timeout, "trust_env": True, **given, **hooks}
    elif protocol in ("gs", "gcs"):
        given = own.get("session_kwargs", {})
        traces = [*given.get("trace_configs", ()), _uncompressed_ranges()]
        hooks = {"raise_for_status": _note_response, "trace_configs": traces}
        own["session_kwargs"] = {"trust_env": True, **given, **hooks}
    elif protocol in ("s3", "s3a"):
        defaults = {"max_pool_connections": 128, "retries": {"total_max_attempts": 1}}
        own["config_kwargs"] = {**defaults, **own.get("config_kwargs", {})}
        own.setdefault("max_concurrency", 1)  # or it asks for each object's size first
    return own


def is_encoded(headers: Mapping[str, str]) -> bool:
    """Whether the body is compressed on its way or in the bucket, so that its size isn't the object's."""
    return any(headers.get(name, "identity") not in ("", "identity") for name in _ENCODING_HEADERS)


async def _note_response(response: Any) -> None:
    reply = current_reply()
    reply.headers = response.headers
    if may_pass(response.status):
        response.release()
        reply.busy = BusyError(response.status, response.headers)
        raise reply.busy
    if response.status in (403, 404):
        raise_if_named(response.status, await response.read())
    if response.status == 403:  # gcsfs would raise a bare OSError
        raise NamedError(403, "Forbidden")
    if "Range" in response.request_info.headers and is_encoded(response.headers) and response.status < 300:
        response.close()
        raise RefusedError("it is served compressed as a whole, so no part of it can be read. Download it")


async def _check_response(response: Any) -> None:
    """Before the body is read, which would be the whole file if the range is ignored."""
    await _note_response(response)
    if response.status == 200 and "Range" in response.request_info.headers:
        asked = response.request_info.headers["Range"]
        if not asked.startswith("bytes=0-") or (response.content_length or 2**63) > int(asked[8:]) + 1:
            response.close()
            raise RefusedError("the server ignores Range requests. Download the file, or use another server")
    if response.status >= 400 and response.status != 404:
        response.raise_for_status()


@functools.lru_cache(None)  # fsspec shares a client between equal options only
def _gate() -> Any:
    """Stops the GET that fsspec sends right after a failed HEAD, where the server has asked for a pause."""
    import aiohttp

    async def stop_if_busy(*_: Any) -> None:
        if (busy := current_reply().busy) and "Retry-After" in busy.headers:
            raise busy

    trace = aiohttp.TraceConfig()
    trace.on_request_start.append(stop_if_busy)
    return trace


@functools.lru_cache(None)
def _uncompressed_ranges() -> Any:
    """A server that may compress its answer ignores the range, or takes it from the compressed bytes."""
    import aiohttp

    async def ask_for_identity(session: Any, context: Any, request: Any) -> None:
        if "Range" in request.headers:
            request.headers["Accept-Encoding"] = "identity"

    trace = aiohttp.TraceConfig()
    trace.on_request_start.append(ask_for_identity)
    return trace
