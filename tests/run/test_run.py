import json
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

import gpuslab
from gpuslab.common.sizes import MiB, format_size
from gpuslab.diagnosis.ending import fatal_part
from tests.support import command_line, python_command
from tests.support.failure_logs import ALLOC, CASES, raised

# Fails with the given log the first few times, and records each start.
JOB = """
    import json, os, sys
    record, log, failures = sys.argv[1:]
    with open(record, "a") as file:
        print(json.dumps(dict(os.environ)), file=file)
    if len(open(record).readlines()) <= int(failures):
        print(log, file=sys.stderr)
        sys.exit(7)
"""
WAITING = "import os, sys; print(os.environ.get('CUDA_VISIBLE_DEVICES'), os.environ['THEANO_FLAGS']); sys.stdin.read()"


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("THEANO_FLAGS", f"base_compiledir={tmp_path}")


def started(program, *options, **streams):
    command = [sys.executable, "-m", "gpuslab", "run", *options, "--", *python_command(program)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, text=True, **{**pipes, **streams})


def run_job(folder, case, failures, **variables):
    job = python_command(JOB, folder / "starts", CASES[case][0], failures)
    done = command_line("run", "--pause", 0.01, "--restarts", 3, "--", *job, **variables)
    return done, list(map(json.loads, (folder / "starts").read_text().splitlines()))


@pytest.mark.parametrize("case", ["launch failure", "exclusive", "alloc"])
def test_restarts(tmp_path, case):
    done, starts = run_job(tmp_path, case, 2)
    assert (done.returncode, len(starts)) == (0, 3)
    assert CASES[case][1] in done.stderr


@pytest.mark.parametrize("case", ["assertion", "upload", "old fragments", "NumPy", "no library", "wrong shapes"])
def test_stops(tmp_path, case):
    done, starts = run_job(tmp_path, case, 2)
    assert (done.returncode, len(starts)) == (7, 1)


def test_restarts_are_bounded_and_back_off(tmp_path):
    done, starts = run_job(tmp_path, "alloc", 99, GPUSLAB_MEMORY="8000")
    assert (done.returncode, [start["GPUSLAB_MEMORY"] for start in starts]) == (7, ["8000", "4000", "2000", "1000"])
    assert "restart 3 of 3 in 0.04 s" in done.stderr


def test_output_and_status_pass_through():
    done = command_line("run", "--", "sh", "-c", "printf 'a $b'; printf c >&2; cat", input="d")
    assert (done.returncode, done.stdout, done.stderr) == (0, "a $bd", "c")
    assert command_line("run", "--", "sh", "-c", "kill -9 $$").returncode == 137
    assert command_line("run", "--", "no-such-command").returncode == 2


def test_merged_output_keeps_its_order_and_a_grandchild_holds_nothing_up():
    script = "for n in 1 2 3; do echo o$n; echo e$n >&2; done; (while sleep 0.01 && echo more; do :; done) &"
    job = started(f"import os; os.system({script!r})", stderr=subprocess.STDOUT)
    assert job.communicate()[0].split()[:6] == ["o1", "e1", "o2", "e2", "o3", "e3"]


def test_a_terminal_stays_a_terminal():
    ours, theirs = pty.openpty()
    started("import sys; print(sys.stdout.isatty(), sys.stderr.isatty())", stdout=theirs).communicate()
    assert os.read(ours, 99).split() == [b"True", b"False"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_reaches_the_job_and_ends_the_restarts(number):
    job = started(f"""
        import signal, sys, threading
        signal.signal({number:d}, lambda *_: sys.exit("unspecified launch failure"))
        print("ready")
        threading.Event().wait()
    """)
    assert job.stdout.readline() == "ready\n"
    job.send_signal(number)
    assert (job.communicate(), job.returncode) == (("", "unspecified launch failure\n"), 1)


def test_jobs_take_different_cards_and_compile_directories(cards):
    cards("8000 3000 0 40 0", "8000 7000 0 40 0")
    jobs = [started(WAITING) for _ in range(2)]
    places = [job.stdout.readline().split() for job in jobs]
    assert [len(set(each)) for each in zip(*places)] == [2, 2]
    third = started(WAITING)
    assert "waiting for a card" in third.stderr.readline()
    jobs[0].communicate()
    assert third.stdout.readline().split()[0] == places[0][0]
    for job in (jobs[1], third):
        job.communicate()
    card, flags = started(WAITING).communicate()[0].split()
    assert card.startswith("GPU-00000001")
    assert flags == min(flags for _, flags in places)


def test_it_waits_for_memory(cards):
    cards("8000 1000 0 40 77")
    job = started(WAITING, "--wait-for", "50%")
    assert "waiting for a card" in job.stderr.readline()
    cards("8000 7000 0 40 0")
    assert "running on" in (said := job.stderr.readline())
    assert f"{format_size(7000 * MiB)} free" in said
    assert job.communicate()[0].startswith("GPU-")
    assert "for ever" in command_line("run", "--wait-for", "9GiB", "--", "true").stderr


PROGRESS = "".join(f"step {k}, loss 0.25\n" for k in range(5))
LOST, BUG = raised("main", "RuntimeError: unspecified launch failure"), raised("main", "KeyError: 'rate'")
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"
ENDINGS = {
    "a bug": (ALLOC + PROGRESS + BUG, "unknown"),
    "a bug at once": (ALLOC + BUG, "unknown"),
    "a bug after a message": ("CUDA out of memory, trying again\n" + BUG, "unknown"),
    "a silent exit": (ALLOC + PROGRESS, "unknown"),
    "much other output": (ALLOC + "working\n" * 300, "unknown"),
    "another failure": (ALLOC + PROGRESS + LOST, "context-lost"),
    "another failure at once": (ALLOC + LOST, "context-lost"),
    "another failure's message": (ALLOC + "unspecified launch failure\n", "context-lost"),
    "after one that never restarts": (CASES["NumPy"][0] + "\n" + PROGRESS + ALLOC, "workspace-too-large"),
    "a failed handler": (PROGRESS + ALLOC + CHAINED + BUG, "workspace-too-large"),
    "a failed destructor": (ALLOC + "Exception ignored in: <function>\n" + LOST, "workspace-too-large"),
    "a launcher": (ALLOC + raised("launch", "errors.ChildFailedError:"), "workspace-too-large"),
    "a last report": (LOST + "stopped at step 7\n", "context-lost"),
}


@pytest.mark.parametrize("case", ENDINGS)
def test_only_the_failure_that_ended_the_job_counts(case):
    output, kind = ENDINGS[case]
    assert gpuslab.diagnose(fatal_part(output)).kind == kind


@pytest.mark.parametrize(
    "case", sorted(set(CASES) - {"the first is the cause", "a thread after the failure", "a later Op is not its Op"})
)
def test_a_jobs_only_failure_reads_as_in_doctor(case):
    found, expected = gpuslab.diagnose(fatal_part(PROGRESS + CASES[case][0])), gpuslab.diagnose(CASES[case][0])
    assert (found.summary, found.repeats) == (expected.summary, expected.repeats)


def test_a_survived_failure_causes_no_restart(tmp_path):
    done = command_line("run", "--pause", 0, "--", *python_command(JOB, tmp_path / "starts", ALLOC + BUG, 9))
    assert (done.returncode, len((tmp_path / "starts").read_text().splitlines())) == (7, 1)


def test_output_that_drains_slowly_is_whole():
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    program = """
        import os
        ended, alive = os.pipe()
        if os.fork() == 0:
            os.close(alive), os.read(ended, 1)
            os.execlp("head", "head", "-c", "5000000", "/dev/zero")
    """
    job = started(program, stdout=theirs)
    os.close(theirs)
    with open(ours, "rb") as output:
        assert len(output.read()) == 5000000
    assert job.communicate()[1] == ""


@pytest.mark.parametrize(
    ("victim", "number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (0, signal.SIGTERM), (0, signal.SIGUSR1)]
)
def test_a_shells_command_may_save_and_is_not_left_running(tmp_path, victim, number):
    program = """
        import os, signal, sys, threading

        def save(*_):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            with open(sys.argv[1] + "/fifo") as fifo, open(sys.argv[1] + "/saved", "w") as saved:
                saved.write(fifo.read())
            os._exit(0)

        signal.signal(signal.SIGTERM, save)
        print(os.getpid())
        threading.Event().wait()
    """
    command = ["sh", "-c", '"$@"; true', "sh", *python_command(program, tmp_path)]
    os.mkfifo(tmp_path / "fifo")
    with subprocess.Popen([sys.executable, "-m", "gpuslab", "run", *command], stdout=subprocess.PIPE) as run:
        job = psutil.Process(int(run.stdout.readline()))
        [run, *psutil.Process(run.pid).children()][victim].send_signal(number)
        (tmp_path / "fifo").write_text("model")  # the save lasts until now
        run.stdout.read()
    assert (tmp_path / "saved").read_text() == "model"
    assert not job.is_running()
