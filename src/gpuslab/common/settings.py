"""Process-wide limits: set by `configure`, else by the environment, else by default."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable

from gpuslab.common.sizes import MiB, Size, parse_size
from gpuslab.errors import ArgumentError
from gpuslab.runtime import owned, tell_parts

DEFAULT_HOST_MEMORY = 512 * MiB
MEMORY_LIMIT = "_GPUSLAB_MEMORY_LIMIT"  # from `gpuslab run`, whose smaller budget must win over `configure` too

_DEFAULT_CACHE_SIZE = 10**10
_UNCHANGED: Any = object()
_LOCAL_THREADS = min(max(4, 2 * (os.cpu_count() or 1)), 16)  # so that some decode while others wait for the disk
_REMOTE_THREADS = 64  # each is one request in flight


class _Configured:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.revision = 0


def _parse_threads(count: Any, name: str) -> int:
    if not str(count).strip().isdecimal() or int(count) < 1:
        raise ArgumentError(f"{name}={count!r} is not a number of threads. Give a whole number from 1.")
    return int(count)


def _parse_folder(folder: object, name: str) -> str:
    if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder) or "://" in os.fsdecode(folder):
        raise ArgumentError(f"{name}={folder!r} is not the path of a local folder. Give one such as '~/.cache/data'.")
    return os.path.abspath(os.path.expanduser(os.fsdecode(folder)))


_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "cache": _parse_folder,
    "cache_size": parse_size,
    "memory": parse_size,
    "host_memory": parse_size,
    "threads": _parse_threads,
}


def configure(
    *,
    memory: Size | None = _UNCHANGED,
    host_memory: Size | None = _UNCHANGED,
    threads: int | None = _UNCHANGED,
    cache: str | os.PathLike[str] | None = _UNCHANGED,
    cache_size: Size | None = _UNCHANGED,
) -> None:
    """Set limits for the whole process. An argument left out stays as it is; None restores its default.

    Args:
        memory: Device memory for all datasets together, in bytes or as text ("3GiB"). Default: GPUSLAB_MEMORY,
            else what is free at first use, less headroom for the model.
        host_memory: RAM for reading ahead and decoding. Default: GPUSLAB_HOST_MEMORY, else 512 MiB.
        threads: Worker threads. Default: GPUSLAB_THREADS, else twice the cores, from 4 to 16; 64 for URLs.
        cache: A local folder that keeps what is fetched from URLs. Default: GPUSLAB_CACHE, else none.
        cache_size: The most that it holds. Default: GPUSLAB_CACHE_SIZE, else 10 GB.

    >>> gpuslab.configure(memory="3GiB", threads=4)
    >>> gpuslab.configure(memory=None)
    """
    given = {"memory": memory, "host_memory": host_memory, "threads": threads, "cache": cache, "cache_size": cache_size}
    parsed = {
        name: None if value is None else _PARSERS[name](value, name)
        for name, value in given.items()
        if value is not _UNCHANGED
    }
    owned(_Configured).values.update(parsed)
    owned(_Configured).revision += 1
    tell_parts("after_configure")


def revision() -> int:
    """The number of calls of `configure`, by which holders of memory notice a change with one comparison."""
    return owned(_Configured).revision


def _setting(name: str) -> Any:
    variable, configured = f"GPUSLAB_{name.upper()}", owned(_Configured).values.get(name)
    if configured is None and os.environ.get(variable):
        text = os.environ[variable]
        return _parse_folder(text, variable) if name == "cache" else _parsed_number(name, text, variable)
    return configured


@functools.lru_cache(maxsize=None)  # parsing a size takes as long as a short step
def _parsed_number(name: str, text: str, variable: str) -> int:
    return _PARSERS[name](text, variable)


def memory() -> int | None:
    """The device budget, or None where the device is to be asked."""
    budget, limit = _setting("memory"), os.environ.get(MEMORY_LIMIT)
    if not limit:
        return budget
    return int(limit) if budget is None else min(budget, int(limit))


def host_memory() -> int:
    return _setting("host_memory") or DEFAULT_HOST_MEMORY


def threads(remote: bool = False) -> int:
    return _setting("threads") or (_REMOTE_THREADS if remote else _LOCAL_THREADS)


def cache() -> str | None:
    return _setting("cache")


def cache_size() -> int:
    return _setting("cache_size") or _DEFAULT_CACHE_SIZE
