"""The file lock by which one run claims a directory of checkpoints."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import weakref
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from gpuslab.common.locks import NO_LOCKS
from gpuslab.common.ranks import launched_shard
from gpuslab.epochs.loop import Epochs
from gpuslab.errors import ArgumentError, WriteError

_MOST_RANKS, _N_STRETCHES = 2**20, 2000  # which keeps a lock's offset within 31 bits


class Member(NamedTuple):
    """A process's place in its job. Two jobs with the same `world` and `seed` collide at their equal ranks."""

    rank: int = 0
    world: int = 1
    seed: int | None = None  # of a sharded feed

    @classmethod
    def of(cls, feed: Epochs[Any] | None) -> Member:
        if feed is not None and feed._sampler.world > 1:
            return cls(feed._sampler.rank, feed._sampler.world, feed._sampler.order.seed)
        with contextlib.suppress(ArgumentError):
            return cls(*launched_shard())
        return cls()


class DirectoryLock:
    """A POSIX record lock on `.lock`. It ends with this object or its process, and a forked worker doesn't inherit it.

    Closing any descriptor of the file would end it too, so a process has one for each directory: use `of`.
    """

    def __init__(self, path: Path) -> None:
        self._directory = path.parent
        self._descriptor = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # an exit handler may still save

    @classmethod
    def of(cls, directory: Path) -> DirectoryLock:
        path = directory / ".lock"
        path.touch()
        status = path.stat()
        key = status.st_dev, status.st_ino
        lock = _locks[key] = _locks.get(key) or cls(path)
        return lock

    def take(self, member: Member) -> None:
        """Claim the directory for the member's job.

        Each job has a stretch of the file, with a byte for each rank. A rank locks its own byte for itself, and shares
        the lock of all other jobs' stretches. So only the other ranks of its job can lock theirs.
        """
        start = (1 + zlib.crc32(f"{member.world} {member.seed}".encode()) % _N_STRETCHES) * _MOST_RANKS
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, start + member.rank)
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, start, 0)
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 0, start + _MOST_RANKS)  # to the end
        except (BlockingIOError, PermissionError):
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
            raise WriteError(self.refusal()) from None
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
        os.pwrite(self._descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode(), 0)

    def is_held_elsewhere(self) -> bool:
        """Whether another live process has claimed the directory."""
        try:
            os.lockf(self._descriptor, os.F_TEST, 0)
        except OSError as error:
            return error.errno not in NO_LOCKS
        return False

    def refusal(self) -> str:
        """The message for a run that finds the directory claimed."""
        holder = os.pread(self._descriptor, 512, 0).decode(errors="replace").partition("\n")[0]
        return f"Another run saves its checkpoints in {self._directory}: {holder}. End it, or use another directory."


_locks: weakref.WeakValueDictionary[tuple[int, int], DirectoryLock] = weakref.WeakValueDictionary()
