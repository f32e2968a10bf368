"""This process's place among the ranks of a job, as its launcher tells it."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from gpuslab.errors import ArgumentError


class _Launcher(NamedTuple):
    """The names of a launcher's environment variables."""

    rank: str
    world: str
    ranks_here: str  # on this machine


# An inner launcher comes first: torchrun may run under mpirun or srun.
_LAUNCHERS = [
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", "SLURM_TASKS_PER_NODE"),
]
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the batch script and salloc's shell above this, or below 0
_TERMINAL = "SLURM_PTY_PORT"  # set by `srun --pty`, which gives its terminal to task 0


def _launcher() -> _Launcher | None:
    known = [each for each in _LAUNCHERS if os.environ.get(each.rank) and os.environ.get(each.world)]
    if _is_alone_in_its_allocation():
        # Slurm's variables, and the PMI ones that srun adds, then tell of tasks that don't run this program.
        known = [each for each in known if not _is_from_slurm(each)]
    return next(iter(known), None)


def _is_from_slurm(launcher: _Launcher) -> bool:
    if launcher.rank == "PMI_RANK":
        return _TERMINAL in os.environ and launcher.ranks_here not in os.environ
    return launcher.rank == "SLURM_PROCID"


def _is_alone_in_its_allocation() -> bool:
    """Whether this is a batch script or an interactive session: one process, however many tasks the job may start."""
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID")
    if step is None:
        return "SLURM_JOB_ID" in os.environ and "SLURM_STEP_NUM_TASKS" not in os.environ
    if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP:
        return True
    return _TERMINAL in os.environ and os.environ.get("SLURM_PROCID") == "0"


def launched_shard() -> tuple[int, int]:
    """This process's rank and the number of ranks, or (0, 1) where no launcher is known."""
    if (launcher := _launcher()) is None:
        return 0, 1
    rank, world = os.environ[launcher.rank], os.environ[launcher.world]
    if not (rank.isdecimal() and world.isdecimal()):
        raise ArgumentError(
            f"{launcher.rank}={rank} and {launcher.world}={world} name no rank. Pass shard=(rank, world)."
        )
    if _TERMINAL in os.environ and _is_from_slurm(launcher):
        # A second srun, typed in such a session, hands the variable on to real ranks.
        raise ArgumentError(
            f"This is task {rank} under srun --pty, whose task 0 counts as an interactive session and reads all rows. "
            f"To train as ranks, leave --pty out and unset {_TERMINAL} before srun."
        )
    return int(rank), int(world)


def ranks_on_this_machine() -> int:
    launcher = _launcher()
    return _most(launcher and (os.environ.get(launcher.ranks_here) or os.environ.get("SLURM_STEP_TASKS_PER_NODE")))


def ranks_with_the_same_cards() -> int:
    """The number of ranks on this machine that can use this rank's cards. `srun --gpus-per-task` keeps tasks apart."""
    launcher = _launcher()
    # A launcher inside a task, such as torchrun, counts its own ranks, and they all have that task's cards.
    is_a_task = launcher is not None and (launcher.rank == "SLURM_PROCID" or _repeats_slurms_rank(launcher))
    return 1 if is_a_task and _is_bound_per_task() else ranks_on_this_machine()


def cards_of_the_job() -> int | None:
    """How many cards Slurm gave this step on this machine. A task's cgroup may hide the others' from NVML."""
    count = os.environ.get("SLURM_GPUS_ON_NODE", "")
    return int(count) if count.isdecimal() else None


def _repeats_slurms_rank(launcher: _Launcher) -> bool:
    """Whether its variables only repeat Slurm's rank and world, as those of srun's MPI plug-ins and of scripts do."""
    slurms = [os.environ.get(name) for name in ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
    return [os.environ[launcher.rank], os.environ[launcher.world]] == slurms and not _is_alone_in_its_allocation()


def _is_bound_per_task() -> bool:
    bindings = re.search(r"gres[/:]gpu:([^+]*)", os.environ.get("SLURM_TRES_BIND", ""))
    if binding := bindings[1] if bindings else os.environ.get("SLURM_GPU_BIND"):
        return "per_task:" in binding  # any other binding overrides --gpus-per-task
    return bool(os.environ.get("SLURM_GPUS_PER_TASK"))


def _most(counts: str | None) -> int:
    return max([1, *map(int, re.findall(r"(?:^|,)(\d+)", counts or ""))])  # of Slurm's "4(x2),3", the most
