"""The wait for a server whose failure may pass."""

from __future__ import annotations

import contextlib
import math
import random
import re
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, Callable, Dict, Mapping, TypeVar

from gpuslab.common import cancellation
from gpuslab.runtime import owned
from gpuslab.sources.storage.remote.clients import seconds_of
from gpuslab.sources.storage.remote.failures import StatusError, causes, shows_a_server, verdict

if TYPE_CHECKING:
    import tenacity

# In seconds.
PATIENCE = 120.0  # with an outage; gcsfs also retries a lost connection by itself, for about 30 s
BRIEF_PATIENCE = 1.0  # with what is more likely a mistake
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0
NOTICE_AFTER = 2.0

_MISTAKES = (AttributeError, IsADirectoryError, LookupError, NotImplementedError, TypeError, ValueError)

Result = TypeVar("Result")


def _retry_after(error: BaseException) -> float:
    """The seconds of the pause that the server asks for."""
    headers = error.headers if isinstance(error, StatusError) else {}
    text = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    return (seconds_of(text) or 0) - (seconds_of(headers.get("date")) or time.time())  # by the server's own clock


def _error_of(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error


class Server:
    """One server's health, as all threads and datasets know it."""

    def __init__(self) -> None:
        self._has_answered = False
        self._gave_up_at = self._told_at = -math.inf
        self._lock = threading.Lock()

    def persist(self, attempt: Callable[[], Result], name: str, describe: Callable[[BaseException], str]) -> Result:
        """The attempt's result, or its last error."""
        import tenacity

        interrupt = next((each for each in causes(sys.exc_info()[1]) if isinstance(each, KeyboardInterrupt)), None)
        started, failed_at = time.monotonic(), math.inf
        is_hopeless = started < self._gave_up_at + LONGEST_PAUSE  # or each queued read would wait in its turn

        def seconds_left(state: tenacity.RetryCallState) -> float:
            nonlocal failed_at
            failed_at = min(failed_at, time.monotonic())
            patience = BRIEF_PATIENCE if is_hopeless or not self._is_outage(_error_of(state)) else PATIENCE
            return failed_at + patience - time.monotonic()

        def pause(state: tenacity.RetryCallState) -> float:
            own = min(FIRST_PAUSE * 2 ** min(state.attempt_number - 1, 30), LONGEST_PAUSE) * random.uniform(0.5, 1)
            return max(0, min(max(own, _retry_after(_error_of(state))), seconds_left(state)))

        def before_pause(state: tenacity.RetryCallState) -> None:
            if interrupt:  # a check in a `finally` mustn't begin the wait that Ctrl-C has just ended
                raise interrupt
            if state.next_action and time.monotonic() + state.next_action.sleep - started >= NOTICE_AFTER:
                reason = describe(_error_of(state))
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
        """Whether to wait long. A server that has never answered is more likely mistyped than down."""
        return shows_a_server(error) or (self._has_answered and not isinstance(error, _MISTAKES))

    def _tell(self, message: str) -> None:
        """Print one notice for an outage. A filter could turn a warning into the error that the wait is to avoid."""
        with self._lock:
            if time.monotonic() < self._told_at + PATIENCE:
                return
            self._told_at = time.monotonic()
        with contextlib.suppress(OSError, ValueError):  # closed
            print(f"gpuslab: {message}", file=sys.stderr, flush=True)


class _Servers(Dict[int, Server]):
    def after_fork(self) -> None:
        for server in self.values():
            server._lock = threading.Lock()


def server_of(url: str, options: Mapping[str, Any]) -> Server:
    """The server of a URL. The options count, since they may name another endpoint."""
    return owned(_Servers).setdefault(hash((*url.split("/")[:3], repr(options))), Server())
