"""What a pickle may hold of a URL and of its storage options: only what is known to be no credential."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
from typing import Any, Mapping

import numpy as np

from gpuslab.sources.names import is_url, without_secrets

WITHHELD = "?withheld-from-the-pickle"  # without its query, a URL might name other data

_PUBLIC_PARAMETERS = {"alt", "dl", "download", "generation", "raw", "ref", "version", "versionId"}
_PUBLIC_OPTIONS = {
    *("account_name", "addressing_style", "anon", "endpoint_url", "hides_absent_keys", "host", "port"),
    *("profile", "project", "region_name", "requester_pays", "signature_version", "use_ssl", "verify", "version_aware"),
    *("asynchronous", "auto_mkdir"),
}
_WAYS_TO_FIND_A_TOKEN = ("anon", "cache", "cloud", "google_default")  # gcsfs's


def public_url(name: str) -> str:
    if not is_url(name) or not (query := name.partition("?")[2]):
        return without_secrets(name)
    is_public = {parameter.partition("=")[0] for parameter in query.split("&")} <= _PUBLIC_PARAMETERS
    return without_secrets(name) + (f"?{query}" if is_public else WITHHELD)


def public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            if name not in ("headers", "cookies", "params", "token") and (inner := public_options(value)):
                kept[name] = inner
        elif name in _PUBLIC_OPTIONS or (name == "token" and value in _WAYS_TO_FIND_A_TOKEN):
            kept[name] = without_secrets(value) if isinstance(value, str) else value
    return kept


def may_hold_secrets(array: object) -> bool:
    """Whether the pickle of another library's array would have an fsspec client's credentials, or a signed URL."""
    found = []

    class Scanner(pickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            if isinstance(part, sys.modules["fsspec"].AbstractFileSystem):
                options = {name: value for name, value in part.storage_options.items() if value}
                found.append(public_options(options) != options)
            elif isinstance(part, str):
                found.append(public_url(part) != part)
            return 0 if isinstance(part, (bytes, np.ndarray)) else None  # which needn't be written

    if "fsspec" in sys.modules:
        with contextlib.suppress(Exception):  # another pickler may manage, and what was seen until then counts
            Scanner(io.BytesIO()).dump(array)
    return any(found)
