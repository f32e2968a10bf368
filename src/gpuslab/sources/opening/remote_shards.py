"""The shards that a pattern or a folder in a bucket stands for."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Mapping

from gpuslab.errors import MissingFileError
from gpuslab.sources.names import in_natural_order
from gpuslab.sources.opening.stored import file_or_store, one_kind_of_shards, starts_as_arrays
from gpuslab.sources.options import Options
from gpuslab.sources.storage.files import File
from gpuslab.sources.storage.remote.endpoints import Endpoint
from gpuslab.sources.storage.versions import Versions


def shards_behind(url: str, storage_options: Mapping[str, Any] | None) -> list[str]:
    """The shards under a URL that names neither a file nor a store. Empty where nothing matches, or can be listed."""
    if re.search(r"https?://|\?", url):
        return []

    def holds_arrays(each: str) -> bool:
        with contextlib.suppress(MissingFileError):
            stored = file_or_store(each, Options(storage_options=storage_options), Versions())
            return not isinstance(stored, File) or starts_as_arrays(stored)
        return False

    endpoint, is_pattern = Endpoint(url, storage_options), bool(re.search(r"[*[]", url))
    urls = endpoint.ask("", lambda client: client.urls(is_pattern)) or []
    return in_natural_order(urls) if is_pattern or not urls else one_kind_of_shards(endpoint.name, urls, holds_arrays)
