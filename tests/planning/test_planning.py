"""Sizes, settings and the arithmetic of budgets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuslab
from gpuslab.common import settings
from gpuslab.common.ram import cgroup_allowances
from gpuslab.planning.budget import default_budget, divide
from gpuslab.planning.slab_size import plan_slab

GiB = 2**30


@given(st.integers(0, 10**10), st.integers(1, 10**7), st.integers(0, 10**11))
def test_a_slab_keeps_its_limits_and_uses_its_budget(n_rows, row_bytes, budget):
    plan = plan_slab(n_rows, row_bytes, budget)
    assert plan.slab_bytes <= budget
    assert max(plan.rows_per_allocation, plan.stream_rows) * row_bytes < 4 * GiB
    if n_rows * row_bytes <= budget:
        assert (plan.resident_rows, plan.stream_rows) == (n_rows, 0)
    else:
        assert plan.resident_rows >= 7 / 8 * (budget // row_bytes)


@given(st.integers(0, 1000), st.lists(st.integers(0, 1000), max_size=6))
def test_shares_are_fair(budget, wants):
    shares = divide(budget, wants)
    assert sum(shares) == min(budget, sum(wants))
    assert all(share == want or want > share >= max(shares) - 1 for share, want in zip(shares, wants))


@pytest.mark.parametrize(("free", "budget"), [(GiB // 2, GiB // 4), (GiB, GiB // 2), (4 * GiB, 3 * GiB)])
def test_headroom(free, budget):
    assert default_budget(free) == budget


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [("3GiB", 3 * GiB), ("3 gi", 3 * GiB), ("4GB", 4 * 10**9), ("1.5k", 1500), (" 1234 ", 1234), (2e9, 2 * 10**9)],
)
def test_sizes(size, nbytes):
    gpuslab.configure(memory=size)
    assert settings.memory() == nbytes


@pytest.mark.parametrize("size", ["lots", "4 gallons", "-1GB", "1,5GB", "", 0, 0.5, True, float("nan")])
def test_not_a_size(size):
    with pytest.raises(gpuslab.GpuslabError, match="is not a size"):
        gpuslab.configure(memory=size)


def test_configure_wins_over_the_environment_and_keeps_what_it_is_not_given(monkeypatch):
    monkeypatch.setenv("GPUSLAB_MEMORY", "1GiB")
    monkeypatch.setenv("GPUSLAB_THREADS", "3")
    gpuslab.configure(memory="2GiB")
    gpuslab.configure(host_memory=5000)
    assert (settings.memory(), settings.host_memory(), settings.threads()) == (2 * GiB, 5000, 3)
    gpuslab.configure(memory=None)
    assert settings.memory() == GiB


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("GPUSLAB_THREADS", "0")
    with pytest.raises(ValueError, match="GPUSLAB_THREADS='0'"):
        settings.threads()


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/memory.max": "1000\n",
            "sys/fs/cgroup/job/memory.current": "700\n",
            "sys/fs/cgroup/job/memory.stat": "anon 500\ninactive_file 150\nactive_file 50\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/other\n4:memory:/not/visible/in/the/container\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_allowances(tmp_path)) == [500]


@pytest.mark.parametrize(
    ("hard", "high", "left"), [("max", 900, 200), (1000, 900, 200), (800, 900, 100), (1000, "max", 300), (1000, 600, 0)]
)
def test_the_lower_of_a_cgroups_two_limits_counts(tmp_path, hard, high, left):
    group = tmp_path / "sys/fs/cgroup/job"
    for folder in (group, tmp_path / "proc/self"):
        folder.mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job\n")
    for name, value in {"max": hard, "high": high, "current": 700, "stat": "anon 700"}.items():
        (group / f"memory.{name}").write_text(f"{value}\n")
    assert min(cgroup_allowances(tmp_path)) == left
