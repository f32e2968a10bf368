"""This process's place among the ranks of a job, as its launcher tells it."""

from __future__ import annotations

import os
import re

from gpuslab.errors import ArgumentError

# Rank, world, and the ranks on this machine. An inner launcher comes first: torchrun may run under mpirun or srun.
_LAUNCHERS = [
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_TASKS_PER_NODE"),
]


def _launcher() -> tuple[str, str, str] | None:
    # sbatch sets these for its script too, which is one process however many tasks the job may start.
    is_batch_script = "SLURM_JOB_ID" in os.environ and not {"SLURM_STEP_ID", "SLURM_STEPID"} & set(os.environ)
    known = (names for names in _LAUNCHERS if os.environ.get(names[0]) and os.environ.get(names[1]))
    return next((names for names in known if not (is_batch_script and names[1] == "SLURM_NTASKS")), None)


def launched_shard() -> tuple[int, int]:
    """(0, 1) where no launcher is known."""
    if (names := _launcher()) is None:
        return 0, 1
    rank, world = os.environ[names[0]], os.environ[names[1]]
    if not (rank.isdecimal() and world.isdecimal()):
        raise ArgumentError(f"{names[0]}={rank} and {names[1]}={world} name no rank. Pass shard=(rank, world).")
    return int(rank), int(world)


def ranks_on_this_machine() -> int:
    names = _launcher()
    counts = names and (os.environ.get(names[2]) or os.environ.get("SLURM_STEP_TASKS_PER_NODE"))
    return max([1, *map(int, re.findall(r"(?:^|,)(\d+)", counts or ""))])  # of Slurm's "4(x2),3", the most
