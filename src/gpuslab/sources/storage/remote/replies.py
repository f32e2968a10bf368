"""What a server answered, as far as fsspec doesn't pass it on."""

from __future__ import annotations

import contextlib
import contextvars
import re
from typing import Any, Iterator, Mapping


class RefusedError(Exception):
    """Another attempt would get the same answer."""


class BusyError(Exception):
    """An HTTP status that may pass. No client knows this class, so none retries it by itself."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"the server answers {status}")
        self.status, self.headers = status, headers


class NamedError(Exception):
    """A 403 or a 404 whose body names its cause."""

    def __init__(self, status: int, name: str) -> None:
        super().__init__(f"the server answers {status} ({name})")
        self.status, self.name = status, name


def raise_if_named(status: int, body: bytes) -> None:
    """S3 and its like name a cause in XML. Google's JSON tells a missing bucket from a missing object in words only."""
    if named := re.search(rb"<Error\b.*?<Code>(\w+)</Code>", body, re.DOTALL):
        raise NamedError(status, named[1].decode())
    if b"The specified bucket does not exist" in body:
        raise NamedError(status, "NoSuchBucket")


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
