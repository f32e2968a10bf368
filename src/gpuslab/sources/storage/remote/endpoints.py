"""Requests to a URL and the keys under it: tried again, and with no credential in their errors."""

from __future__ import annotations

import concurrent.futures
import copy
import os
import re
import threading
import time
from typing import Any, Callable, Iterator, Mapping

from gpuslab.common import cancellation
from gpuslab.errors import ArgumentError, DeniedError, NotInstalledError, UnreadableError
from gpuslab.sources.formats.zarr.stores import joined
from gpuslab.sources.names import without_secrets, without_secrets_in
from gpuslab.sources.secrets import WITHHELD
from gpuslab.sources.storage.remote import clients, replies, retries


class Endpoint:
    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        if not isinstance(storage_options or {}, Mapping):
            raise ArgumentError("storage_options= must be a dict.")
        self.name = without_secrets(url).rstrip("/")
        if url.endswith(WITHHELD):
            raise UnreadableError(f"The query of {self.name} was left out of the pickle, since it may be a credential.")
        self.shows_headers = url.partition("://")[0] in clients.SHOW_HEADERS
        self.lead: float | None = None  # of the server's clock over ours, where it has told its time
        self.url, self._options = url, dict(storage_options or {})
        self.hides_absent_keys = bool(self._options.pop("hides_absent_keys", False))
        self._has_found_any = False  # until then, a missing bucket is a mistyped name
        self._secrets = [*re.findall(r"(?<=://)[^/]*@|(?<=\?).+", url), *_texts_in(self._options)]
        self._server = retries.server_of(url, self._options)
        self._connections: dict[int, tuple[Any, str]] = {}  # by process, since a client doesn't survive a fork
        self._infos: dict[str, tuple[float, Any]] = {}
        self._info_locks: dict[int, threading.Lock] = {}
        # fsspec's caches let one thread read a file that another is still downloading.
        self._locks = [threading.Lock() for _ in range(256)] if "::" in url.partition("://")[0] else []
        self._connection()

    def _connection(self) -> tuple[Any, str]:
        if os.getpid() not in self._connections:
            try:
                import tenacity  # noqa: F401

                self._locks = [threading.Lock() for _ in self._locks]
                self._connections[os.getpid()] = clients.connect(self.url, self._options)
            except ImportError as error:
                raise NotInstalledError(f"{self.name} needs gpuslab's [remote] extra: {error}") from None
            except Exception as error:
                raise UnreadableError(f"{self.name} can't be opened: {self._redacted(error)}.") from None
        return self._connections[os.getpid()]

    def _redacted(self, error: BaseException) -> str:
        error = retries.cause(error)
        text = without_secrets_in(str(error) or type(error).__name__)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text.rstrip(".")

    def ask(self, key: str, request: Callable[[Any, str], Any]) -> Any:
        """What `request` gives for the file system and the key's path. None where the server says that it is absent."""
        system, root = self._connection()
        base, mark, query = root.partition("?")
        path = f"{base.rstrip('/')}/{key}{mark}{query}" if key else root
        lock, started = self._locks[hash(key) % len(self._locks)] if self._locks else threading.Lock(), time.monotonic()

        def attempt() -> Any:
            with lock, clients.discarding_partial_download(system, path), replies.listening() as reply:
                result = request(system, path)
            self._has_found_any = True
            if date := retries.seconds_of(reply.headers.get("date")):
                age = reply.headers.get("age", "")  # for which a cache has held the response
                lead = date + (int(age) if age.isdecimal() else 0) - time.time()
                self.lead = lead if self.lead is None else max(lead, self.lead)
            return result

        try:
            with cancellation.job.awaiting_server():
                return self._server.persist(attempt, self.name, self._redacted)
        except concurrent.futures.CancelledError:
            raise
        except Exception as error:
            reason = retries.verdict(error)
            if reason == retries.ABSENT or (retries.is_not_found(error) and not self._has_found_any):
                return None
            seconds = time.monotonic() - started
            reason = reason or f"all attempts failed for {seconds:.0f} s, the last with: {self._redacted(error)}"
            message = f"{joined(self.name, key)}: {reason}."
            failure = DeniedError(message) if retries.is_denial(error) else UnreadableError(message)
            if isinstance(failure, DeniedError):
                failure.may_mean_absent = retries.is_plain_403(error)
        raise failure  # out here, so that the original, which may hold a credential, isn't chained

    def info(self, key: str) -> dict[str, Any] | None:
        """As of now or later, so it vouches for all that was read before. Threads that ask together share a request."""
        now, lock = time.monotonic(), self._info_locks.setdefault(os.getpid(), threading.Lock())
        with cancellation.job.awaiting_server(), cancellation.holding(lock):
            asked_at, answer = self._infos.get(key, (now, None))
            if asked_at <= now:
                asked_at = time.monotonic()
                try:
                    answer = self.ask(key, clients.fresh_info)
                except UnreadableError as error:
                    asked_at, answer = time.monotonic(), copy.copy(error)  # those who waited needn't wait as long again
                self._infos[key] = asked_at, answer
        if isinstance(answer, UnreadableError):
            raise copy.copy(answer)  # each thread gives its own a traceback
        return answer


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, (Mapping, list, tuple)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(each)
    elif isinstance(value, str) and len(value) > 3:
        yield value
