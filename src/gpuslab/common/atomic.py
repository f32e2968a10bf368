"""Files and folders that appear whole or not at all."""

from __future__ import annotations

import os
from pathlib import Path

_LEAST_BEGUN = 2**18  # bytes; the disk is better at gathering smaller writes itself


def publish(finished: Path, path: Path, aside: Path | None = None) -> None:
    """Give `finished` its name, durably: after a power cut the name is absent or stands for all the data."""
    for each in [*(finished.rglob("*") if finished.is_dir() else ()), finished]:
        _sync(each)
    if aside and (path.is_dir() or finished.is_dir()):  # a rename replaces only files
        os.rename(path, aside)
    os.replace(finished, path)
    _sync(path.parent)


def begin_sync(descriptor: int, offset: int, length: int) -> None:
    """Have the disk write these new bytes from now on, so that `publish` has few left to wait for.

    This advice makes Linux begin to write pages. It drops only those that are on the disk already.
    """
    if length >= _LEAST_BEGUN and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
