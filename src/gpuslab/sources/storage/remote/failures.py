"""The meaning of a request's failure, in the same terms for every client."""

from __future__ import annotations

import re
from typing import Iterator, Mapping

# Codes that say no more than their status. A HEAD has no body, and botocore then gives the status as the code.
_CODES_OF_ABSENCE = ("", "404", "NoSuchKey", "NotFound", "BlobNotFound")
_CODES_OF_DENIAL = ("", "403", "AccessDenied", "Forbidden")
_CODES_THAT_PASS = ("RequestLimitExceeded", "RequestTimeout", "SlowDown", "Throttling", "ThrottlingException")
# Classes of aiohttp and botocore, by name, since a user may have only one of the two.
_BROKEN_OFF = {
    "ClientPayloadError",
    "ConnectionClosedError",
    "ConnectionResetError",
    "ReadTimeoutError",
    "ServerDisconnectedError",
    "SocketTimeoutError",
}


class RefusedError(Exception):
    """A response that can't be used, and that another attempt would get again."""


class StatusError(Exception):
    """An HTTP status, with the code that its body names. No client knows this class, so none retries it by itself."""

    def __init__(self, status: int, code: str = "", headers: Mapping[str, str] | None = None) -> None:
        super().__init__(f"the server answers {status} ({code})" if code.isalpha() else f"the server answers {status}")
        self.status, self.code, self.headers = status, code, headers or {}
        self.may_pass = status in (408, 429) or (status >= 500 and status not in (501, 505)) or code in _CODES_THAT_PASS
        self.is_denial = status in (401, 403)
        self.is_absence = status == 404 and code in _CODES_OF_ABSENCE
        self.may_hide_absence = status == 403 and code in _CODES_OF_DENIAL


def code_in(body: bytes) -> str:
    """The code of an error's cause. S3 and its like give it in XML."""
    named = re.search(rb"<Error\b.*?<Code>(\w+)</Code>", body, re.DOTALL)
    return named[1].decode() if named else ""


def status_of(error: Exception) -> StatusError | None:
    """The server's answer that a client's error stands for, or None if there was no answer."""
    if isinstance(error, StatusError):
        return error
    response = getattr(error.__cause__, "response", None)  # s3fs raises its own errors from botocore's
    if isinstance(response, dict) and (details := response.get("ResponseMetadata")):
        code = response.get("Error", {}).get("Code") or ""
        answer = StatusError(details["HTTPStatusCode"], code, details.get("HTTPHeaders"))
        answer.is_denial |= isinstance(error, PermissionError)  # an expired token has the status 400
        return answer
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(status, int) and status >= 300:
        return StatusError(status, headers=getattr(error, "headers", None))
    if isinstance(error, (FileNotFoundError, NotADirectoryError)):
        return StatusError(404)
    return StatusError(403) if isinstance(error, PermissionError) else None


def verdict(error: BaseException) -> str | None:
    """The reason why another attempt is of no use, or None for a failure that may pass."""
    if isinstance(error, RefusedError):
        return str(error)
    if type(error).__name__ == "NoCredentialsError":
        return "no credentials were found. Give some, or storage_options={'anon': True}"
    if not isinstance(error, StatusError) or error.may_pass:
        return None
    if error.code == "InvalidObjectState":
        return "it is archived (InvalidObjectState). Restore it in the bucket first"
    if error.is_denial:
        answer = error.status if error.code in _CODES_OF_DENIAL else f"{error.status}, {error.code}"
        return f"access is denied ({answer}). Check the credentials, or storage_options="
    return "it was truncated or replaced after it was opened; open it again" if error.status == 416 else str(error)


def shows_a_server(error: BaseException) -> bool:
    """Whether a server is there, though it gave an error or broke off."""
    return isinstance(error, StatusError) or any(type(each).__name__ in _BROKEN_OFF for each in causes(error))


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that its traceback would show."""
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
