"""Which card a number or a name means, and what keeps Theano off it. fake_nvml.c stands in for NVIDIA's libraries."""

import json
import os
import re
from pathlib import Path

import pytest

from gpuslab.diagnosis.toolkits import GENERATIONS, card_mismatch, dotted
from tests.support import command_line, run_python

# Each card is known by its size. CUDA's order is 3000, 1000, 2000.
UNLIKE = ["1000 900 0 40 0 speed=2", "2000 1900 0 40 0 speed=1", "3000 2900 0 40 0 speed=3"]
MIG = ["1000 900 0 40 0", "40000 0 0 40 0", "5000 4000 0 40 0 mig", "10000 9000 0 40 0 mig"]
TAIL = "-0000-0000-0000-000000000000"


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("THEANO_FLAGS", f"base_compiledir={tmp_path}")
    monkeypatch.setenv("THEANORC", str(tmp_path / "theanorc"))
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)


@pytest.fixture
def libraries(cards, tmp_path, monkeypatch):
    """The folder whose CUDA libraries come before any others."""
    (folder := tmp_path / "libraries").mkdir()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")
    return folder


@pytest.fixture
def machine(cards, libraries, nvml_folder):
    """As `cards`, with a CUDA driver and NVRTC."""
    for name in ("libcuda.so.1", "libcuda.so", "libnvrtc.so"):
        (libraries / name).symlink_to(nvml_folder / "libnvidia-ml.so.1")
    return cards


def break_library(path):
    path.unlink(missing_ok=True)
    path.write_text("not a library")


def sizes(**variables):
    program = "from gpuslab.device.cards import *; print([card.total_bytes >> 20 for card in visible_cards()])"
    return json.loads(run_python(program, **variables))


def planned(*arguments, **variables):
    done = command_line("plan", "--shape", "9x9", "--json", *arguments, **variables)
    return done.stderr if done.returncode else json.loads(done.stdout)["total_bytes"] >> 20


def given_to_a_job(**variables):
    return command_line("run", "--", "printenv", "CUDA_VISIBLE_DEVICES", **variables).stdout.strip()


def findings(**variables):
    program = "import json; from gpuslab.tools.installation import *; print(json.dumps(list(cuda_findings())))"
    return "\n".join(f"{level}: {text}" for level, text in json.loads(run_python(program, **variables)))


@pytest.mark.parametrize(
    ("setting", "fastest_first", "by_bus"),
    [
        (None, [3000, 1000, 2000], [1000, 2000, 3000]),
        ("1", [1000], [2000]),
        ("2,0,-1,1", [2000, 3000], [3000, 1000]),
        ("GPU-00000001,GPU-00000000", [2000, 1000], [2000, 1000]),
        ("GPU-0000000", [], []),
        ("", [], []),
    ],
)
def test_cards_come_in_cudas_order(machine, setting, fastest_first, by_bus):
    machine(*UNLIKE)
    variables = {} if setting is None else {"CUDA_VISIBLE_DEVICES": setting}
    assert (sizes(**variables), sizes(**variables, CUDA_DEVICE_ORDER="PCI_BUS_ID")) == (fastest_first, by_bus)


def test_plan_run_and_doctor_mean_cudas_card(machine):
    machine(*UNLIKE)
    assert (planned(), planned("--device", "cuda1"), planned(CUDA_VISIBLE_DEVICES="2")) == (3000, 1000, 2000)
    assert given_to_a_job(CUDA_VISIBLE_DEVICES="1") == f"GPU-00000000{TAIL}"
    assert re.search("Card 1: .* of 1000 MiB free.* GPU 0 in nvidia-smi", findings())


def test_the_card_in_theanorc_counts(machine, tmp_path):
    machine(*UNLIKE)
    (tmp_path / "theanorc").write_text("[global]\ndevice = cuda2\n")
    assert (planned(), planned(THEANO_FLAGS="device=cuda1")) == (2000, 1000)
    assert command_line("run", "--", "printenv", "THEANO_FLAGS").stdout.endswith(",device=cuda\n")


def test_cuda_is_asked_once_and_in_another_process(machine):
    machine(*UNLIKE)
    program = """
        import ctypes, sys
        from gpuslab.device.cards import visible_cards
        started, count = [], ctypes.c_int()
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
        visible_cards(), visible_cards()
        ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count))  # 0 before cuInit
        print(len(started), count.value)
    """
    assert run_python(program) == "1 0\n"


def test_without_cuda_the_order_is_the_buses_and_doctor_says_so(cards, libraries):
    cards(*UNLIKE)
    break_library(libraries / "libcuda.so.1")
    assert sizes() == [1000, 2000, 3000]
    assert "follow the bus" in findings()
    assert "follow the bus" not in findings(CUDA_DEVICE_ORDER="PCI_BUS_ID")


def test_a_forbidden_card_has_no_number_and_an_unreadable_one_keeps_its_own(machine):
    machine("1000 900 0 40 0 denied", "2000 1900 0 40 0")
    assert sizes(CUDA_VISIBLE_DEVICES="0") == [2000]
    machine("0 0 0 40 0", "2000 1900 0 40 0")
    assert planned("--device", "cuda1") == 2000


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (f"MIG-00000003{TAIL}", [10000]),
        (f"MIG-GPU-00000001{TAIL}/3/0", [10000]),
        ("MIG-GPU-00000001/2/0", [5000]),
        (f"MIG-GPU-00000001{TAIL}/3/1", []),
        (f"MIG-00000003{TAIL},MIG-00000002{TAIL}", [10000]),
        ("MIG-0000000", []),
        ("GPU-00000001", [5000]),
        ("GPU-00000000", [1000]),
        ("0,1", [5000]),
    ],
)
def test_mig_instances(machine, setting, expected):
    machine(*MIG)
    assert sizes(CUDA_VISIBLE_DEVICES=setting) == expected


def test_a_job_may_get_any_mig_instance(machine):
    machine(*MIG)
    assert (planned(), given_to_a_job()) == (5000, f"MIG-00000003{TAIL}")
    assert given_to_a_job(CUDA_VISIBLE_DEVICES=f"MIG-GPU-00000001{TAIL}/2/0") == f"MIG-00000002{TAIL}"


def test_a_prohibited_card_is_passed_over(machine):
    machine("8000 8000 2 40 0", "2000 1900 3 40 0")
    assert (planned(), given_to_a_job()) == (2000, f"GPU-00000001{TAIL}")
    assert "prohibited" in planned("--device", "cuda0")
    assert "for ever" in command_line("run", "--wait-for", "4GiB", "--", "true").stderr
    assert "Every card is in the prohibited" in command_line("run", "--", "true", CUDA_VISIBLE_DEVICES="0").stderr
    assert "warning: Theano can't use card 0. It is in the prohibited" in findings(THEANO_FLAGS="device=cuda")
    report = findings(THEANO_FLAGS="device=cuda0")
    assert ("problem: Theano can't use card 0" in report, report.count("exclusive mode")) == (True, 1)


def test_an_exclusive_card_under_mps_takes_jobs(machine):
    machine("8000 7000 3 40 77 mps", "2000 1900 0 40 0")
    assert (planned(), given_to_a_job()) == (8000, f"GPU-00000000{TAIL}")


def test_a_taken_exclusive_card_is_passed_over(machine):
    machine(f"8000 7000 3 40 {os.getpid()}", "2000 1900 0 40 0")
    assert (planned(), given_to_a_job()) == (2000, f"GPU-00000001{TAIL}")


@pytest.mark.parametrize(
    ("capability", "nvrtc", "driver", "problem"),
    [
        (90, "11.8", "12.4", None),
        (70, "12.9", "13.0", None),
        (90, "11.7", "12.4", "NVRTC 11.7 is too old for this Hopper card"),
        (70, "13.0", "13.0", "NVRTC 13.0 is too new for this Volta card"),
        (80, "12.6", "12.4", "NVRTC 12.6 is too new for the driver"),
        (100, "13.0", "13.0", "compute capability 10 and up"),
        (120, "silent", "13.0", "compute capability 10 and up"),
    ],
)
def test_doctor_compares_nvrtc_with_the_card_and_the_driver(machine, capability, nvrtc, driver, problem):
    machine(f"8000 8000 0 40 0 cc={capability}")
    versions = {"FAKE_NVRTC": nvrtc, "FAKE_DRIVER": driver}
    problems = re.findall("problem: .*", findings(**versions, THEANO_FLAGS="device=cuda"))
    assert [problem in line for line in problems] == [True] * bool(problem)
    if problem:
        assert re.search(f"warning: .*{problem}", findings(**versions, THEANO_FLAGS="device=cpu"))


def test_doctor_names_a_library_that_doesnt_load(machine, libraries):
    machine("8000 8000 0 40 0 cc=80")
    break_library(libraries / "libnvrtc.so")
    assert re.findall(r"(\S+) doesn't load", findings()) == ["libnvrtc.so"]


def test_the_manuals_table_is_doctors():
    page = (Path(__file__).parents[2] / "docs/installing.md").read_text()
    for name, capability, first, last in GENERATIONS:
        span = f"to {last}.x" if last else "or later"
        assert re.search(rf"\| {name} \| {dotted(capability)}.*\| {dotted(first)} {span} \|", page)
        assert card_mismatch(capability, first) is None
