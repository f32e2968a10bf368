"""How much RAM this process can still take."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Iterator

import psutil

from gpuslab.common.sizes import MiB, format_size
from gpuslab.errors import TooLargeError

# (mount point, limit files, usage file, the statistics that count reclaimable page cache)
# Above memory.high nothing is killed, but the kernel throttles the process.
_CGROUP_V2 = ("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))
_CGROUP_V1 = (
    "sys/fs/cgroup/memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)
_WORTH_ASKING = 64 * MiB


def available_ram() -> int:
    return min([psutil.virtual_memory().available, *cgroup_allowances(Path("/"))])


def total_ram() -> int:
    """What this process could hold if it were alone on the machine, or in its cgroup."""
    held = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().total, *(held + left for left in cgroup_allowances(Path("/")))])


def require_ram(nbytes: int, what: str, remedy: str) -> None:
    """Raise now, rather than let the kernel kill the process once the pages are touched."""
    if nbytes > _WORTH_ASKING and nbytes > (available := available_ram()):
        raise TooLargeError(f"{what} needs {format_size(nbytes)} of RAM; {format_size(available)} is free. {remedy}")


def cgroup_allowances(root: Path) -> Iterator[int]:
    """The bytes left under each memory limit on this process's cgroup and its ancestors."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_files, usage_file, cache_names = _CGROUP_V1 if controllers else _CGROUP_V2
        relative = Path(group.lstrip("/"))
        folders = (root / mount / level for level in (relative, *relative.parents))
        for folder, limit_file in itertools.product(folders, limit_files):
            try:
                limit = int((folder / limit_file).read_text())
                usage = int((folder / usage_file).read_text())
                statistics = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # not visible from this container, or "max"
                continue
            yield max(0, limit - usage + sum(int(statistics.get(name, 0)) for name in cache_names))
