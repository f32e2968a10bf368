"""Process-wide limits: set by `configure`, else by the environment, else by default."""

from __future__ import annotations

import os
from typing import Any, Callable

from gpuslab.common.sizes import MiB, Size, parse_size
from gpuslab.errors import ArgumentError
from gpuslab.runtime import owned

DEFAULT_HOST_MEMORY = 512 * MiB
MEMORY_LIMIT = "_GPUSLAB_MEMORY_LIMIT"  # from `gpuslab run`, whose smaller budget must win over `configure` too

_UNCHANGED: Any = object()
_LOCAL_THREADS = min(max(4, 2 * (os.cpu_count() or 1)), 16)  # so that some decode while others wait for the disk
_REMOTE_THREADS = 64  # each is one request in flight


class _Configured:
    def __init__(self) -> None:
        self.values: dict[str, int | None] = {}
        self.revision = 0


def _parse_threads(count: Any, name: str) -> int:
    if not str(count).strip().isdecimal() or int(count) < 1:
        raise ArgumentError(f"{name}={count!r} is not a number of threads. Give a whole number from 1.")
    return int(count)


_PARSERS: dict[str, Callable[[Any, str], int]] = {
    "memory": parse_size,
    "host_memory": parse_size,
    "threads": _parse_threads,
}


def configure(
    *, memory: Size | None = _UNCHANGED, host_memory: Size | None = _UNCHANGED, threads: int | None = _UNCHANGED
) -> None:
    """Set limits for the whole process. An argument left out stays as it is; None restores its default.

    Args:
        memory: Device memory for all datasets together, in bytes or as text ("3GiB"). Default: GPUSLAB_MEMORY,
            else what is free at first use, less headroom for the model.
        host_memory: RAM for reading ahead and decoding. Default: GPUSLAB_HOST_MEMORY, else 512 MiB.
        threads: Worker threads. Default: GPUSLAB_THREADS, else twice the cores, from 4 to 16; 64 for URLs.

    >>> gpuslab.configure(memory="3GiB", threads=4)
    >>> gpuslab.configure(memory=None)
    """
    given = {"memory": memory, "host_memory": host_memory, "threads": threads}
    parsed = {
        name: None if value is None else _PARSERS[name](value, name)
        for name, value in given.items()
        if value is not _UNCHANGED
    }
    owned(_Configured).values.update(parsed)
    owned(_Configured).revision += 1


def revision() -> int:
    """Lets holders of memory notice a change with one comparison."""
    return owned(_Configured).revision


def _setting(name: str) -> int | None:
    variable, configured = f"GPUSLAB_{name.upper()}", owned(_Configured).values.get(name)
    if configured is None and os.environ.get(variable):
        return _PARSERS[name](os.environ[variable], variable)
    return configured


def memory() -> int | None:
    """The device budget, or None where the device is to be asked."""
    limit = os.environ.get(MEMORY_LIMIT)
    return min(filter(None, [_setting("memory"), limit and int(limit)]), default=None)  # type: ignore[return-value]


def host_memory() -> int:
    return _setting("host_memory") or DEFAULT_HOST_MEMORY


def threads(remote: bool = False) -> int:
    return _setting("threads") or (_REMOTE_THREADS if remote else _LOCAL_THREADS)
