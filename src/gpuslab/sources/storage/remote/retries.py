"""What a server's failure means, and waiting for one that may pass."""

from __future__ import annotations

import contextlib
import email.utils
import math
import random
import re
import sys
import threading
import time
from typing import Any, Callable, Dict, Iterator, Mapping

from gpuslab.common import cancellation
from gpuslab.runtime import owned
from gpuslab.sources.storage.remote.replies import NamedError, RefusedError, may_pass

# In seconds.
PATIENCE = 120.0  # with an outage
BRIEF_PATIENCE = 1.0  # with what is more likely a mistake
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0
NOTICE_AFTER = 2.0

ABSENT = "absent"
# What a body may name without saying more than its status. A HEAD has no body, and botocore then names the status.
_NAMES_OF_ABSENCE = ("", "404", "NoSuchKey", "NotFound", "BlobNotFound")
_NAMES_OF_DENIAL = ("", "403", "AccessDenied", "Forbidden")
_S3_CODES_THAT_PASS = ("RequestLimitExceeded", "RequestTimeout", "SlowDown", "Throttling", "ThrottlingException")
# A server is there, though it broke off. By name, since the clients are optional.
_BROKEN_OFF = {
    "ClientPayloadError",
    "ConnectionClosedError",
    "ConnectionResetError",
    "ReadTimeoutError",
    "ServerDisconnectedError",
    "SocketTimeoutError",
}
_MISTAKES = (AttributeError, IsADirectoryError, LookupError, NotImplementedError, TypeError, ValueError)


def cause(error: BaseException) -> BaseException:
    """fsspec's HTTP client calls every failure of `info` a missing file."""
    is_disguised = isinstance(error, FileNotFoundError) and re.match("https?://", str(error))
    return error.__cause__ if is_disguised and error.__cause__ else error


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _from_s3(error: BaseException, part: str) -> dict[str, Any]:
    response = getattr(error.__cause__, "response", None)  # of botocore's error, which s3fs translates
    return response.get(part, {}) if isinstance(response, dict) else {}


def _response(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The HTTP status and headers behind a failure."""
    error = cause(error)
    if details := _from_s3(error, "ResponseMetadata"):
        is_throttled = _from_s3(error, "Error").get("Code") in _S3_CODES_THAT_PASS
        return 503 if is_throttled else details.get("HTTPStatusCode"), details.get("HTTPHeaders", {})
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) and status >= 300 else None, getattr(error, "headers", None) or {}


def is_not_found(error: BaseException) -> bool:
    """Whether the key, or the bucket, or something else isn't there."""
    return isinstance(cause(error), (FileNotFoundError, NotADirectoryError)) or _response(error)[0] == 404


def _name(error: BaseException) -> str:
    """The cause that the response's body names."""
    error = cause(error)
    return error.name if isinstance(error, NamedError) else _from_s3(error, "Error").get("Code") or ""


def is_denial(error: BaseException) -> bool:
    return isinstance(cause(error), PermissionError) or _response(error)[0] in (401, 403)


def is_plain_403(error: BaseException) -> bool:
    return is_denial(error) and _response(error)[0] != 401 and _name(error) in _NAMES_OF_DENIAL


def verdict(error: BaseException) -> str | None:
    """`ABSENT`, or why another attempt is of no use. None for a failure that may pass."""
    status, name, error = _response(error)[0], _name(error), cause(error)
    if status and may_pass(status):
        return None
    if is_not_found(error) and name in _NAMES_OF_ABSENCE:
        return ABSENT
    if name == "InvalidObjectState":
        return "it is archived (InvalidObjectState). Restore it in the bucket first"
    if is_denial(error):
        answer = f"{status or 403}" if name in _NAMES_OF_DENIAL else f"{status or 403}, {name}"
        return f"access is denied ({answer}). Check the credentials, or storage_options="
    if type(error).__name__ == "NoCredentialsError":
        return "no credentials were found. Give some, or storage_options={'anon': True}"
    if isinstance(error, RefusedError):
        return str(error)
    if status == 416:
        return "it was truncated or replaced after it was opened; open it again"
    return f"the server answers {status}{f' ({name})' if name.isalpha() else ''}" if status else None


def seconds_of(date: str | None) -> float | None:
    """An HTTP date as a Unix time."""
    parts = email.utils.parsedate_tz(date or "")
    with contextlib.suppress(OverflowError, ValueError):
        return email.utils.mktime_tz(parts) if parts else None
    return None


def _retry_after(error: BaseException) -> float:
    headers = _response(error)[1]
    text = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    return (seconds_of(text) or 0) - (seconds_of(headers.get("date")) or time.time())  # by the server's own clock


class Server:
    """What all threads and datasets know of one server's health."""

    def __init__(self) -> None:
        self._has_answered = False
        self._gave_up_at = self._told_at = -math.inf
        self._lock = threading.Lock()

    def persist(self, attempt: Callable[[], Any], name: str, describe: Callable[[BaseException], str]) -> Any:
        """The attempt's result, or its last error."""
        import tenacity

        interrupt = next((each for each in _chain(sys.exc_info()[1]) if isinstance(each, KeyboardInterrupt)), None)
        started, failed_at = time.monotonic(), math.inf
        is_hopeless = started < self._gave_up_at + LONGEST_PAUSE  # or each queued read would wait in its turn

        def seconds_left(state: Any) -> float:
            nonlocal failed_at
            failed_at = min(failed_at, time.monotonic())
            patience = BRIEF_PATIENCE if is_hopeless or not self._is_outage(state.outcome.exception()) else PATIENCE
            return failed_at + patience - time.monotonic()

        def pause(state: Any) -> float:
            own = min(FIRST_PAUSE * 2 ** min(state.attempt_number - 1, 30), LONGEST_PAUSE) * random.uniform(0.5, 1)
            return max(0, min(max(own, _retry_after(state.outcome.exception())), seconds_left(state)))

        def before_pause(state: Any) -> None:
            if interrupt:  # a check in a `finally` mustn't begin the wait that Ctrl-C has just ended
                raise interrupt
            if time.monotonic() + state.next_action.sleep - started >= NOTICE_AFTER:
                reason = describe(state.outcome.exception())
                self._tell(f"waiting for {name}: {reason}. Trying again for up to {seconds_left(state):.0f} s.")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and verdict(error) is None),
            stop=lambda state: seconds_left(state) <= 0,
            wait=pause,
            before_sleep=before_pause,
            sleep=cancellation.sleep,
            reraise=True,
        )
        try:
            result = retrying(attempt)
        except Exception:
            if time.monotonic() >= failed_at + PATIENCE:
                self._gave_up_at = time.monotonic()
            raise
        self._has_answered = True
        return result

    def _is_outage(self, error: BaseException) -> bool:
        """A server that has never answered is more likely mistyped than down."""
        if _response(error)[0] or any(type(each).__name__ in _BROKEN_OFF for each in _chain(error)):
            return True
        return self._has_answered and not isinstance(cause(error), _MISTAKES)

    def _tell(self, message: str) -> None:
        """Not a warning, which a filter may turn into the error that the wait is to avoid."""
        with self._lock:
            if time.monotonic() < self._told_at + PATIENCE:
                return
            self._told_at = time.monotonic()
        with contextlib.suppress(OSError, ValueError):  # closed
            print(f"gpuslab: {message}", file=sys.stderr, flush=True)


class _Servers(Dict[Any, Server]):
    def after_fork(self) -> None:
        for server in self.values():
            server._lock = threading.Lock()


def server_of(url: str, options: Mapping[str, Any]) -> Server:
    """The options count, since they may name another endpoint."""
    return owned(_Servers).setdefault(hash((*url.split("/")[:3], repr(options))), Server())
