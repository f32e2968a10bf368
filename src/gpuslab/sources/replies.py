"""What a server answered, as far as fsspec doesn't pass it on."""

from __future__ import annotations

import contextlib
import contextvars
from typing import Any, Iterator, Mapping


class RefusedError(Exception):
    """Another attempt would get the same answer."""


class BusyError(Exception):
    """An HTTP status that may pass. No client knows this class, so none retries it by itself."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"the server answers {status}")
        self.status, self.headers = status, headers


def may_pass(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status not in (501, 505))


class Reply:
    """What the server last answered to the calls within `listening`."""

    headers: Mapping[str, str] = {}  # whose names ignore case
    busy: BusyError | None = None
    request: Any = None  # botocore's, where that was a GET


# asyncio hands the calling thread's context to the task that runs its request.
_reply: contextvars.ContextVar[Reply] = contextvars.ContextVar("reply")


@contextlib.contextmanager
def listening() -> Iterator[Reply]:
    token = _reply.set(Reply())
    try:
        yield _reply.get()
    finally:
        _reply.reset(token)


def current_reply() -> Reply:
    return _reply.get(Reply())
