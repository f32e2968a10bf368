"""File locks that end with their process. A file system without `flock`, as some of Lustre's mounts are, has none."""

from __future__ import annotations

import errno
import fcntl
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import BaseFileLock

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # what such a file system answers


def file_lock(path: Path, timeout: float = -1, thread_local: bool = True) -> BaseFileLock | _NoLock:
    """filelock's lock, or one that does nothing where there is no `flock`.

    filelock's own stand-in is a file that outlives a killed run, and would stop all later ones.
    """
    from filelock import FileLock

    return FileLock(path, timeout, thread_local=thread_local) if _has_flock(path.parent) else _NoLock()


def _has_flock(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in NO_LOCKS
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
