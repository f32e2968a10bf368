import pytest

import gpuslab
from gpuslab.device.sharing import own_share
from tests.support import run_python

SLURM = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 8}
SRUN = {**SLURM, "SLURM_STEP_ID": 0, "SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 3, "SLURM_STEP_TASKS_PER_NODE": "2,1"}
TERMINAL = {**SRUN, "SLURM_PROCID": 0, "SLURM_PTY_PORT": 4000}
# The variables, the shard that they mean, and the ranks on this machine.
LAUNCHERS = {
    "none": ({}, (0, 1), 1),
    "Open MPI": ({"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}, (2, 4), 2),
    "MPICH": ({"PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALNRANKS": 2}, (1, 2), 2),
    "srun": (SRUN, (1, 3), 2),
    "a batch script": (SLURM, (0, 1), 1),
    "salloc's shell": ({**SLURM, "SLURM_STEP_ID": 4294967290}, (0, 1), 1),
    "salloc's shell, signed": ({**SLURM, "SLURM_STEP_ID": -6}, (0, 1), 1),
    "srun --pty": (TERMINAL, (0, 1), 1),
    "srun --pty with its PMI": ({**TERMINAL, "PMI_RANK": 0, "PMI_SIZE": 3}, (0, 1), 1),
    "mpirun under srun --pty": ({**TERMINAL, "PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALNRANKS": 2}, (1, 2), 2),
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


@pytest.mark.parametrize("more", [{}, {"PMI_RANK": 1, "PMI_SIZE": 3}])
def test_the_other_tasks_of_srun_with_a_terminal_are_refused(monkeypatch, more):
    for name, value in {**TERMINAL, "SLURM_PROCID": 1, **more}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ValueError, match="unset SLURM_PTY_PORT"):
        gpuslab.batches(range(96), batch_size=96, shard="auto")
    monkeypatch.delenv("SLURM_PTY_PORT")
    assert len(gpuslab.batches(range(96), batch_size=1, shard="auto")) == 32
