"""File locks that end with their process. A file system without `flock`, as some of Lustre's mounts are, has none."""

from __future__ import annotations

import errno
import fcntl
import os
from pathlib import Path
from typing import Any

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def file_lock(path: Path, **options: Any) -> Any:
    """filelock's own stand-in for `flock` is a file that outlives a killed run, and would stop all later ones."""
    from filelock import FileLock

    return FileLock(path, **options) if _has_flock(path.parent) else _NoLock()


def _has_flock(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in NO_FLOCK
    finally:
        os.close(descriptor)
    return True


class _NoLock:
    def acquire(self, timeout: float | None = None) -> _NoLock:
        return self

    __enter__ = acquire

    def release(self, *exception: object) -> None:
        pass

    __exit__ = release
