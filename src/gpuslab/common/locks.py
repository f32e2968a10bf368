"""Locks that belong to one process: between its threads, and on files."""

from __future__ import annotations

import errno
import fcntl
import os
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Generic, TypeVar

if TYPE_CHECKING:
    from filelock import BaseFileLock

Lock = TypeVar("Lock")

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # from a file system without `flock`, as some of Lustre's are


class LockPerProcess(Generic[Lock]):
    """A lock for each process's threads. A fork may copy one that is held, and the child would wait for ever."""

    def __init__(self, make: Callable[[], Lock]) -> None:
        self._make = make
        self._locks: dict[int, Lock] = {}

    def own(self) -> Lock:
        return self._locks.setdefault(os.getpid(), self._make())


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
