"""From the text that names data to files and a key."""

from __future__ import annotations

import glob
import os
import re
from typing import Any, Iterable

from gpuslab.errors import MissingFileError

FSSPEC_CACHE = re.compile(r"(?:^|(?<=::))(?:simple|file|block)cache(?:://)?::")


def is_path(data: object) -> bool:
    return isinstance(data, (str, bytes, os.PathLike))


def is_url(text: str) -> bool:
    return bool(re.match(r"(\w+::)*[a-z][a-z\d+]+://", text))


def without_secrets(name: str) -> str:
    """A URL less its password and its query, which may each be a secret. Any other name stays."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", name) if is_url(name) else name


def without_secrets_in(text: str) -> str:
    """The text with each URL in it less its secrets."""
    return re.sub(r"\w+://[^\s'\"]+", lambda url: without_secrets(url[0]), text)


def in_natural_order(paths: Iterable[str]) -> list[str]:
    from natsort import natsorted

    return natsorted(sorted(paths))


def resolve(name: Any) -> tuple[str | list[str], str | None]:
    """A path, or a pattern's paths, and the key after any colon. A colon may be part of a name: what exists decides."""
    text = os.path.expanduser(re.sub(r"^(\w+::)*(file|local)://", "", os.fsdecode(name)))
    if is_url(text):
        match = re.fullmatch(r"(.*://[^/]*/[^?]*?):/(?!/)([^?]*)(\?.*)?", text)
        return (match[1] + (match[3] or ""), match[2]) if match else (text, None)
    colons = [at for at, character in enumerate(text) if character == ":"][::-1]
    readings = [(text, None), *((text[:at], text[at + 1 :]) for at in colons)]
    for path, key in readings:
        if os.path.exists(path):
            return os.path.abspath(path), key
    for pattern, key in readings:
        if matches := glob.glob(pattern, recursive=True):
            return in_natural_order(map(os.path.abspath, matches)), key
    where = "" if os.path.isabs(text) else f" in {os.getcwd()}"
    raise MissingFileError(f"{text} does not exist{where}. Check the path.")


def plain_text(value: Any) -> str:
    """The text of an attribute or a label, which may be bytes, or an array of one value as R writes it."""
    value = value.item() if getattr(value, "size", 0) == 1 else value
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
