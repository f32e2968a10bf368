"""Requests to a URL and the keys under it: tried again, and with no credential in their errors."""

from __future__ import annotations

import concurrent.futures
import copy
import os
import re
import threading
import time
from typing import Any, Callable, Iterator, Mapping, TypeVar

from gpuslab.common import cancellation
from gpuslab.common.locks import LockPerProcess
from gpuslab.errors import ArgumentError, DeniedError, NotInstalledError, UnreadableError, warn_once
from gpuslab.sources.names import FSSPEC_CACHE, without_secrets, without_secrets_in
from gpuslab.sources.secrets import WITHHELD
from gpuslab.sources.storage.remote import retries
from gpuslab.sources.storage.remote.clients import GOOGLE, HTTP, S3, Client, Description, listening, seconds_of
from gpuslab.sources.storage.remote.disk_cache import DiskCache, disk_cache
from gpuslab.sources.storage.remote.failures import StatusError, status_of, verdict
from gpuslab.sources.storage.versions import FileVersion

CLOCK_SLACK = 2 * 10**9  # in nanoseconds, since HTTP dates have whole seconds

Result = TypeVar("Result")


class Endpoint:
    """A URL with its options, and what has been learnt of its server."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        if not isinstance(storage_options or {}, Mapping):
            raise ArgumentError("storage_options= must be a dict.")
        self.name, protocol = without_secrets(url).rstrip("/"), url.partition("://")[0]
        if url.endswith(WITHHELD):
            raise UnreadableError(f"The query of {self.name} was left out of the pickle, since it may be a credential.")
        # fsspec's caches serve a download that is unfinished, or was cut off, as the whole object.
        if cache := FSSPEC_CACHE.search(url):
            raise UnreadableError(
                f"{self.name} can't be read through fsspec's caches. Leave out '{cache[0]}', and "
                "call gpuslab.configure(cache=FOLDER)."
            )
        self.is_in_a_bucket = protocol in (*S3, *GOOGLE)
        self.shows_headers = self.is_in_a_bucket or protocol in HTTP
        self.url, self._options = url, dict(storage_options or {})
        self.hides_absent_keys = bool(self._options.pop("hides_absent_keys", False))
        self._lead: float | None = None  # the seconds that the server's clock is ahead, once it has told its time
        self._has_found_any = False  # until then, a missing bucket is a mistyped name
        self._secrets = [*re.findall(r"(?<=://)[^/]*@|(?<=\?).+", url), *_texts_in(self._options)]
        self._server = retries.server_of(url, self._options)
        self._clients: dict[int, Client] = {}  # by process, since a client doesn't survive a fork
        self._descriptions: dict[str, tuple[float, Description | UnreadableError | None]] = {}  # with their times
        self._description_locks = LockPerProcess(threading.Lock)
        self._client()

    def _client(self) -> Client:
        if os.getpid() not in self._clients:
            try:
                import tenacity  # noqa: F401

                self._clients[os.getpid()] = Client(self.url, self._options)
            except ImportError as error:
                raise NotInstalledError(f"{self.name} needs gpuslab's [remote] extra: {error}") from None
            except Exception as error:
                raise UnreadableError(f"{self.name} can't be opened: {self._redacted(error)}.") from None
        return self._clients[os.getpid()]

    def ask(self, key: str, request: Callable[[Client], Result]) -> Result | None:
        """The result of a request about this key, or None where the server says that the key is absent."""
        client, started = self._client(), time.monotonic()
        try:
            with cancellation.job.awaiting_server():
                return self._server.persist(lambda: self._attempt(client, request), self.name, self._redacted)
        except concurrent.futures.CancelledError:
            raise
        except Exception as error:
            if isinstance(error, StatusError) and error.status == 404 and (error.is_absence or not self._has_found_any):
                return None
            failure = self._failure(key, error, time.monotonic() - started)
        raise failure  # out here, so that the original, which may hold a credential, isn't chained

    def _attempt(self, client: Client, request: Callable[[Client], Result]) -> Result:
        try:
            with listening() as reply:
                result = request(client)
        except Exception as error:
            if answer := status_of(error):
                raise answer from None
            raise
        self._has_found_any = True
        if date := seconds_of(reply.headers.get("date")):
            age = reply.headers.get("age", "")  # for which a cache has held the response
            lead = date + (int(age) if age.isdecimal() else 0) - time.time()
            self._lead = lead if self._lead is None else max(lead, self._lead)
        return result

    def _failure(self, key: str, error: Exception, seconds: float) -> UnreadableError:
        reason = verdict(error) or f"all attempts failed for {seconds:.0f} s, the last with: {self._redacted(error)}"
        message = f"{self.name}/{key}: {reason}." if key else f"{self.name}: {reason}."
        if not (isinstance(error, StatusError) and error.is_denial):
            return UnreadableError(message)
        denial = DeniedError(message)
        denial.may_mean_absent = error.may_hide_absence
        return denial

    def _redacted(self, error: BaseException) -> str:
        text = without_secrets_in(str(error) or type(error).__name__)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text.rstrip(".")

    def describe(self, key: str) -> Description | None:
        """The key as of now or later, which vouches for all that was read before. Threads share a request."""
        now, lock = time.monotonic(), self._description_locks.own()
        with cancellation.job.awaiting_server(), cancellation.holding(lock):
            asked_at, answer = self._descriptions.get(key, (now, None))
            if asked_at <= now:
                asked_at = time.monotonic()
                try:
                    answer = self.ask(key, lambda client: client.describe(key))
                except UnreadableError as error:
                    asked_at, answer = time.monotonic(), copy.copy(error)  # those who waited needn't wait as long again
                self._descriptions[key] = asked_at, answer
        if isinstance(answer, UnreadableError):
            raise copy.copy(answer)  # each thread gives its own a traceback
        return answer

    @property
    def tells_its_time(self) -> bool:
        return self._lead is not None

    def now(self) -> float:
        """The time in nanoseconds, by the server's clock if it tells that."""
        return (time.time() + (self._lead or 0)) * 1e9

    def cache_for(self, version: FileVersion, asked_at: float) -> DiskCache | None:
        """The disk cache, if one is set and a later run could tell the bytes that were asked for then from the next."""
        if (cache := disk_cache()) is None or version.revision is not None:
            return cache
        if version.modified is not None:  # a change within the same second wouldn't show
            return cache if version.modified < asked_at - CLOCK_SLACK else None
        message = f"{self.name} isn't cached, since its server tells neither a strong ETag nor a time. Download it."
        warn_once(message, about=f"caching {self.name}")
        return None


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, (Mapping, list, tuple)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(each)
    elif isinstance(value, str) and len(value) > 3:
        yield value
