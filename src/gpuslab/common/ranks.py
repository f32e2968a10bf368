"""This process's place among the ranks of a job, as its launcher tells it."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from pathlib import Path

from gpuslab.errors import ArgumentError

# Rank, world, and the ranks on this machine. An inner launcher comes first: torchrun may run under mpirun or srun.
_LAUNCHERS = [
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_TASKS_PER_NODE"),
]
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the batch script and salloc's shell above this, or below 0


def _launcher() -> tuple[str, str, str] | None:
    known = [names for names in _LAUNCHERS if os.environ.get(names[0]) and os.environ.get(names[1])]
    if known and _is_alone_in_its_allocation():
        # Slurm's variables, and the PMI ones that srun adds, then tell of tasks that don't run this program.
        known = [names for names in known if not _is_from_slurm(names)]
    return next(iter(known), None)


def _is_from_slurm(names: tuple[str, str, str]) -> bool:
    if names[0] == "PMI_RANK":
        return "SLURM_PTY_PORT" in os.environ and names[2] not in os.environ
    return names[0] == "SLURM_PROCID"


def _is_alone_in_its_allocation() -> bool:
    """A batch script or an interactive session: one process, however many tasks the job may start."""
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID")
    if step is None:
        return "SLURM_JOB_ID" in os.environ and "SLURM_STEP_NUM_TASKS" not in os.environ
    if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP:
        return True
    # The variable alone doesn't tell: a second srun, typed in that session, hands it on to real ranks.
    return "SLURM_PTY_PORT" in os.environ and ((hasattr(sys, "ps1") and os.isatty(0)) or _was_typed_in_a_shell())


def _was_typed_in_a_shell() -> bool:
    """An interactive shell gives each command a process group of its own, on the shell's terminal."""
    pid = os.getpid()
    with contextlib.suppress(OSError):  # an ancestor may have ended, or be hidden
        while pid:
            name, _, fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
            if name.endswith(b"(slurmstepd"):
                break
            pid, group, session, terminal = map(int, fields.split()[1:5])
            if terminal and group != session:
                return True
    return False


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
    return _most(names and (os.environ.get(names[2]) or os.environ.get("SLURM_STEP_TASKS_PER_NODE")))


def ranks_with_the_same_cards() -> int:
    """The number of ranks on this machine that can use this rank's cards. `srun --gpus-per-task` keeps tasks apart."""
    names = _launcher()
    # A launcher inside a task, such as torchrun, counts its own ranks, and they all have that task's cards.
    is_a_task = names is not None and (names[0] == "SLURM_PROCID" or _is_the_same_rank(names[:2]))
    return 1 if is_a_task and _is_bound_per_task() else ranks_on_this_machine()


def cards_of_the_job() -> int | None:
    """How many cards Slurm gave this step on this machine. A task's cgroup may hide the others' from NVML."""
    count = os.environ.get("SLURM_GPUS_ON_NODE", "")
    return int(count) if count.isdecimal() else None


def _is_the_same_rank(names: tuple[str, str]) -> bool:
    """srun's MPI plug-ins, and many job scripts, repeat Slurm's rank and world under other names."""
    slurms = [os.environ.get(name) for name in ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
    return [os.environ[name] for name in names] == slurms and not _is_alone_in_its_allocation()


def _is_bound_per_task() -> bool:
    bindings = re.search(r"gres[/:]gpu:([^+]*)", os.environ.get("SLURM_TRES_BIND", ""))
    if binding := bindings[1] if bindings else os.environ.get("SLURM_GPU_BIND"):
        return "per_task:" in binding  # any other binding overrides --gpus-per-task
    return bool(os.environ.get("SLURM_GPUS_PER_TASK"))


def _most(counts: str | None) -> int:
    return max([1, *map(int, re.findall(r"(?:^|,)(\d+)", counts or ""))])  # of Slurm's "4(x2),3", the most
