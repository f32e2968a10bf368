import os
import pty
import shlex
import subprocess
import sys

import pytest

import gpuslab
from gpuslab.device.sharing import own_share
from tests.support import python_command, run_python

SLURM = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 8}
SRUN = {**SLURM, "SLURM_STEP_ID": 0, "SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 3, "SLURM_STEP_TASKS_PER_NODE": "2,1"}
# The variables, the shard that they mean, and the ranks on this machine.
LAUNCHERS = {
    "none": ({}, (0, 1), 1),
    "Open MPI": ({"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}, (2, 4), 2),
    "MPICH": ({"PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALNRANKS": 2}, (1, 2), 2),
    "srun": (SRUN, (1, 3), 2),
    "a batch script": (SLURM, (0, 1), 1),
    "salloc's shell": ({**SLURM, "SLURM_STEP_ID": 4294967290}, (0, 1), 1),
    "salloc's shell, signed": ({**SLURM, "SLURM_STEP_ID": -6}, (0, 1), 1),
    "a card for each task": ({**SRUN, "SLURM_GPUS_PER_TASK": 1}, (1, 3), 2),
    "torchrun under srun": ({**SRUN, "RANK": 5, "WORLD_SIZE": 12, "LOCAL_WORLD_SIZE": 4}, (5, 12), 4),
}


class Host:
    is_gpu = False

    def free_bytes(self):
        return 1200


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_launcher_tells_the_shard(monkeypatch, launcher):
    variables, shard, neighbours = LAUNCHERS[launcher]
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    ours, expected = (next(iter(gpuslab.batches(range(96), batch_size=96, shard=each))) for each in ("auto", shard))
    assert ours[0].tolist() == expected[0].tolist()
    assert own_share(Host()) == 1200 // neighbours


def share_of_a_card(**variables):
    program = """
        from types import SimpleNamespace
        from gpuslab.device.sharing import own_share
        print(own_share(SimpleNamespace(is_gpu=True, bus_id="0000:01:00.0", free_bytes=lambda: 1200)))
    """
    return int(run_python(program, **{name: str(value) for name, value in variables.items()}))


def test_ranks_share_only_their_own_card(cards):
    cards("8000 8000 0 40 1", "8000 8000 0 40 2")
    assert [share_of_a_card(RANK=0, WORLD_SIZE=8, LOCAL_WORLD_SIZE=n) for n in (2, 4)] == [1200, 600]


EIGHT = {**SLURM, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_TASKS_PER_NODE": 8}
PER_TASK = {"SLURM_TRES_BIND": "gres/gpu:per_task:1"}


@pytest.mark.parametrize(
    ("variables", "n_processes", "share"),
    [
        ({}, 1, 150),
        (PER_TASK, 1, 1200),
        ({"SLURM_GPUS_PER_TASK": "a100:1"}, 1, 1200),
        ({"SLURM_GPUS_PER_TASK": 1, "SLURM_TRES_BIND": "gres/gpu:none+gres/nic:per_task:1"}, 8, 150),
        ({"SLURM_GPUS_PER_TASK": 1, "SLURM_GPU_BIND": "none"}, 8, 150),
        ({"SLURM_TRES_BIND": "gres/gpu:single:2", "SLURM_GPUS_ON_NODE": 4}, 1, 600),
        ({"SLURM_GPUS_ON_NODE": 8}, 3, 400),
        ({**PER_TASK, "PMI_RANK": 0, "PMI_SIZE": 8}, 1, 1200),
        ({**PER_TASK, "SLURM_GPUS_ON_NODE": 8, "RANK": 0, "WORLD_SIZE": 32, "LOCAL_WORLD_SIZE": 4}, 4, 300),
    ],
)
def test_a_task_that_sees_one_card(cards, variables, n_processes, share):
    cards("8000 8000 0 40 0 denied", f"8000 8000 0 40 1 processes={n_processes}")
    assert share_of_a_card(**{**EIGHT, **variables}) == share


def test_a_task_with_its_own_card_needs_no_nvml(cards):
    assert (share_of_a_card(**EIGHT, **PER_TASK), share_of_a_card(**EIGHT)) == (1200, 150)


def test_ranks_share_only_their_own_mig_instance(cards):
    cards("8000 8000 0 40 0", "8000 0 0 40 0", "2000 900 0 40 1 mig processes=2", "2000 900 0 40 9 mig")
    ranks = {"RANK": 0, "WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3}
    assert [share_of_a_card(**ranks, CUDA_VISIBLE_DEVICES=f"MIG-0000000{k}") for k in (2, 3)] == [600, 1200]


# Starts a task as Slurm does: below a slurmstepd, in a new session, and with --pty on a terminal.
STEP_DAEMON = """
    import os, subprocess, sys
    with open("/proc/self/comm", "w") as name:
        name.write("slurmstepd")
    take_terminal = (lambda: os.open(sys.argv[1], os.O_RDWR)) if sys.argv[1] else None
    subprocess.run(sys.argv[2:], start_new_session=True, preexec_fn=take_terminal, check=True)
"""
SHARD = [sys.executable, "-c", "from gpuslab.common.ranks import *; print(launched_shard(), ranks_on_this_machine())"]


def typed(*command):
    return ["bash", "--norc", "-ic", f"{shlex.join(command)}; exit"]


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (typed(*SHARD), "(0, 1) 1"),
        (typed("setsid", "--wait", *SHARD), "(0, 1) 1"),
        (typed("env", "PMI_RANK=0", "PMI_SIZE=8", *SHARD), "(0, 1) 1"),
        ([*SHARD[:2], "import sys; sys.ps1 = '>>> '; " + SHARD[2]], "(0, 1) 1"),
        (typed("env", "PMI_RANK=1", "PMI_SIZE=2", "MPI_LOCALNRANKS=2", *SHARD), "(1, 2) 2"),
        (typed(*python_command(STEP_DAEMON, "", *SHARD)), "(0, 8) 8"),
        (SHARD, "(0, 8) 8"),
    ],
    ids=["typed", "a notebook's kernel", "srun's PMI", "Python's prompt", "mpirun", "a second srun", "the task itself"],
)
def test_srun_with_a_terminal(task, expected):
    variables = {**os.environ, **{name: str(value) for name, value in EIGHT.items()}, "SLURM_PTY_PORT": "4000"}
    ends = pty.openpty()
    command = python_command(STEP_DAEMON, os.ttyname(ends[1]), *task)
    done = subprocess.run(command, env=variables, stdin=ends[1], stdout=subprocess.PIPE, stderr=ends[1], timeout=120)
    for end in ends:
        os.close(end)
    assert done.stdout.decode().strip() == expected
