"""The shards in a local folder, and those that a pattern or a folder in a bucket stands for."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any, Callable, Mapping

from gpuslab.errors import MissingFileError, UnreadableError
from gpuslab.sources.names import in_natural_order
from gpuslab.sources.opening.stored import file_or_store
from gpuslab.sources.options import Options
from gpuslab.sources.storage.files import File, OpenFile
from gpuslab.sources.storage.magic import format_of, is_zarr
from gpuslab.sources.storage.versions import Versions


def shards_in(folder: str) -> list[str]:
    return _one_kind(folder, [os.path.join(folder, name) for name in os.listdir(folder)], _holds_arrays)


def shards_behind(url: str, storage_options: Mapping[str, Any] | None) -> list[str]:
    """The shards under a URL that names neither a file nor a store. Empty where nothing matches, or can be listed."""
    from gpuslab.sources.storage.remote.endpoints import Endpoint

    if re.search(r"https?://|\?", url):
        return []

    def holds_arrays(each: str) -> bool:
        with contextlib.suppress(MissingFileError):
            stored = file_or_store(each, Options(storage_options=storage_options), Versions())
            return not isinstance(stored, File) or format_of(stored) is not None
        return False

    endpoint, is_pattern = Endpoint(url, storage_options), bool(re.search(r"[*[]", url))
    urls = endpoint.ask("", lambda client: client.urls(is_pattern)) or []
    return in_natural_order(urls) if is_pattern or not urls else _one_kind(endpoint.name, urls, holds_arrays)


def _one_kind(folder: str, entries: list[str], holds_arrays: Callable[[str], bool]) -> list[str]:
    """The entries that end as its arrays do. So a README is left out, but a damaged shard is not."""
    by_ending: dict[str, list[str]] = {}
    for path in entries:
        if not (name := os.path.basename(path)).startswith((".", "_")):
            by_ending.setdefault(os.path.splitext(name)[1].lower().rstrip("0123456789"), []).append(path)
    kinds = [paths for paths in by_ending.values() if any(map(holds_arrays, paths))] or list(by_ending.values())
    if not kinds:
        raise UnreadableError(f"{folder} is a folder with neither Zarr metadata nor arrays. Check the path.")
    if len(kinds) > 1:
        raise UnreadableError(f"{folder} is a folder of several kinds of file. Name the shards: '{folder}/*.npy'.")
    return in_natural_order(kinds[0])


def _holds_arrays(path: str) -> bool:
    return format_of(OpenFile(path)) is not None if os.path.isfile(path) else is_zarr(path)
