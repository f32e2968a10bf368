"""Which live processes save in a directory. Each holds the lock of a small file there that says who it is."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import socket
import uuid
import weakref
from pathlib import Path
from typing import Any

from gpuslab.common.locks import NO_FLOCK
from gpuslab.common.ranks import launched_shard
from gpuslab.epochs.loop import Epochs
from gpuslab.errors import ArgumentError, WriteError

_JOB_NAMES = [
    "MASTER_ADDR",
    "MASTER_PORT",
    "OMPI_MCA_ess_base_jobid",
    "PMIX_NAMESPACE",
    "PMI_JOBID",
    "PMI_KVSNAME",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "TORCHELASTIC_RUN_ID",
]
_INNER_LAUNCHERS = {"RANK", "OMPI_COMM_WORLD_RANK", "MPI_LOCALNRANKS"}  # whose ranks may lie in several Slurm steps
_INSTANCE = uuid.uuid4().hex  # containers on one host may share a name and a process id
_claims: weakref.WeakSet[DirectoryLock] = weakref.WeakSet()


class DirectoryLock:
    """One run's right to save in a directory. It ends with this object or its process. Hold the directory's lock."""

    def __init__(self, directory: Path, feed: Epochs[Any] | None) -> None:
        self._directory = directory
        place = _place_in_a_job(feed)
        self.rank, self.is_of_a_rank = place["rank"], place["job"]["world"] > 1
        self._run = {"host": socket.gethostname(), "pid": os.getpid(), "instance": _INSTANCE, **place}
        self._path = directory / f".run-{uuid.uuid4().hex}"
        self._descriptors: list[int] = []
        weakref.finalize(self, _close, self._descriptors).atexit = False  # an exit handler may still save
        _claims.add(self)

    def rival(self) -> dict[str, Any] | None:
        """A live run that has claimed the directory, and is neither this one nor another rank of its job."""
        for path in self._directory.glob(".run-*"):
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                if _lock(file.fileno(), fcntl.LOCK_SH):
                    with contextlib.suppress(PermissionError):  # another user's, in a sticky directory
                        path.unlink()
                elif not _belong_together(self._run, run := json.load(file)):
                    return run
        return None

    def take(self) -> None:
        if self._descriptors and self._path.exists():
            return
        if rival := self.rival():
            raise WriteError(
                f"Another run saves its checkpoints in {self._directory}: process {rival['pid']} on {rival['host']}. "
                "End it first, or use another directory."
            )
        _close(self._descriptors)
        self._path = self._directory / f".run-{uuid.uuid4().hex}"  # after a fork, the old one is the parent's
        self._descriptors.append(descriptor := os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666))
        os.write(descriptor, json.dumps(self._run).encode())
        os.fsync(descriptor)  # for other machines
        _lock(descriptor, fcntl.LOCK_EX)


def _place_in_a_job(feed: Epochs[Any] | None) -> dict[str, Any]:
    """The rank, and what all ranks of the job have in common."""
    rank, world = 0, 1
    job: dict[str, Any] = {}
    with contextlib.suppress(ArgumentError):
        rank, world = launched_shard()
    if world > 1:
        job = {name: os.environ[name] for name in _JOB_NAMES if name in os.environ}
        if _INNER_LAUNCHERS.intersection(os.environ):
            job.pop("SLURM_STEP_ID", None)
        if job.get("MASTER_ADDR", "").startswith(("localhost", "127.", "0.0.0.0")):  # other machines use its name
            del job["MASTER_ADDR"]
    if feed is not None and feed._sampler.world > 1:
        job.update(seed=feed._sampler.order.seed, shards=feed._sampler.world)
        if world == 1:
            rank, world = feed._sampler.rank, feed._sampler.world
    return {"rank": rank, "job": {**job, "world": world}}


def _belong_together(one: dict[str, Any], other: dict[str, Any]) -> bool:
    if all(one[name] == other[name] for name in ("instance", "pid")):
        return True
    return one["rank"] != other["rank"] and all(other["job"].get(name, own) == own for name, own in one["job"].items())


def _lock(descriptor: int, kind: int) -> bool:
    """False if a live process holds it."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in NO_FLOCK and not isinstance(error, BlockingIOError):
            raise
        return error.errno in NO_FLOCK
    return True


def _close(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def _leave_to_the_parent() -> None:
    """A forked worker would hold the locks on after its run's death."""
    for claim in _claims:
        _close(claim._descriptors)


os.register_at_fork(after_in_child=_leave_to_the_parent)
