import copy
import errno
import json
import os
import resource
import signal
import subprocess
import time
import warnings
import zipfile

import numpy as np
import pytest

import gpuslab
from gpuslab.checkpoint import files
from tests.support import command_line, python_command, run_python, sample, slow
from tests.support.framework import IS_PYTENSOR, T, mrg_stream, numpy_stream, theano

if IS_PYTENSOR:
    pytest.skip("PyTensor has no MRG streams", allow_module_level=True)
pytestmark = [pytest.mark.graph, pytest.mark.any_device]

DATA = sample((100, 6)) / 120


class Run:
    """Dropout, NumPy's noise, momentum and a learning rate that changes."""

    def __init__(self, directory, width=5, **options):
        self.feed = gpuslab.Feed(DATA, batch_size=8)
        self.weights = theano.shared(sample((6, width)) / 120, name="weights")
        velocity, self.rate = theano.shared(np.zeros((6, width), "float32")), theano.shared(np.float32(0.1))
        hidden = T.dot(self.feed.batch[0], self.weights) + numpy_stream(1).normal(size=(), dtype="float32")
        loss = T.sqr(hidden * mrg_stream(2).binomial(hidden.shape, dtype="float32", nstreams=8)).mean()
        step = np.float32(0.9) * velocity - self.rate * T.grad(loss, self.weights)
        self.train = theano.function([self.feed.index], updates=[(velocity, step), (self.weights, self.weights + step)])
        self.checkpoint = gpuslab.Checkpoint(directory, [self.train], self.feed, **options)

    def finish(self, epochs=3, after_step=lambda: None):
        while self.feed.epoch < epochs:
            for index in self.feed:
                self.train(index)
                self.checkpoint.step()
                after_step()
            self.checkpoint.values.setdefault("validated", []).append(self.feed.epoch)
            self.rate.set_value(self.rate.get_value() * np.float32(0.99))
        return [self.weights.get_value().tobytes().hex(), self.checkpoint.values]


def test_a_run_that_changes_its_data_in_place(tmp_path):
    def checkpoint_on(data):
        feed, total = gpuslab.Feed(data, batch_size=8), theano.shared(np.float32(0), name="total")
        return gpuslab.Checkpoint(tmp_path, [], feed, extra=[total])

    checkpoint = checkpoint_on(data := DATA.copy())
    checkpoint.restore()
    data[3] += 1
    checkpoint.save()
    assert checkpoint_on(data).restore()
    with pytest.raises(gpuslab.GpuslabError, match="lacks the changes"):
        checkpoint_on(DATA).restore()
    with pytest.raises(gpuslab.GpuslabError, match="holds other values"):
        checkpoint_on(DATA + 1).restore()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("unbroken")).finish()


@pytest.fixture
def saved(tmp_path):
    """The newest of three checkpoints is on the last batch of the third epoch."""
    Run(tmp_path, every_steps=13).finish()
    return sorted(tmp_path.glob("*.npz"))


def status_of(program, *arguments, **variables):
    variables = {**os.environ, "THEANO_GPU_IS_ALREADY_ACTIVE": "", **variables}
    return subprocess.run(python_command(program, *arguments), env=variables).returncode


KILLED = """
    import itertools, os, signal, sys
    from gpuslab.checkpoint import files
    from gpuslab.common import atomic
    from tests.checkpoint.test_checkpoint import Run
    run, lines = Run(sys.argv[1], every_steps=1, keep=1), itertools.count()
    run.checkpoint.restore()

    def trace(frame, event, argument):
        if frame.f_code in (files.write.__code__, atomic.publish.__code__, files.prune.__code__):
            return signal.raise_signal(signal.SIGKILL) if next(lines) == int(sys.argv[2]) else trace

    run.finish(3, lambda: sys.settrace(trace))
"""


@pytest.mark.parametrize("lines", [[12], slow(range(3, 60, 13))] if theano.config.device == "cpu" else [[12]])
def test_a_kill_inside_a_save(tmp_path, unbroken, lines):
    for line in lines:
        assert status_of(KILLED, tmp_path, line) == -signal.SIGKILL
    run = Run(tmp_path)
    assert run.checkpoint.restore()
    assert run.finish() == unbroken


@pytest.mark.parametrize("thread", ["main", slow("another")] if theano.config.device == "cpu" else ["main"])
def test_sigterm_saves_at_the_next_step(tmp_path, unbroken, thread):
    program = """
        import signal, sys, threading, gpuslab
        from gpuslab.checkpoint import termination
        from tests.checkpoint.test_checkpoint import Run
        termination._WAIT_FOR_A_STEP = 3600
        run = Run(sys.argv[1])
        best = gpuslab.Checkpoint(sys.argv[1] + "/best", [run.train])  # must not take SIGTERM
        if sys.argv[2] == "main":
            run.finish(3, lambda: run.checkpoint.steps == 5 and signal.raise_signal(signal.SIGTERM))
        for index in run.feed.steps(5):
            run.train(index), run.checkpoint.step()
        signal.raise_signal(signal.SIGTERM)
        (thread := threading.Thread(target=run.finish)).start()
        thread.join()
    """
    assert status_of(program, tmp_path, thread) == 143
    run = Run(tmp_path)
    assert (run.checkpoint.restore(), run.checkpoint.steps, run.finish()) == (True, 6, unbroken)


def test_a_save_on_the_last_batch_resumes_before_the_validation(saved, unbroken):
    run = Run(saved[0].parent)
    assert run.checkpoint.restore()
    assert run.checkpoint.values == {"validated": [1, 2]}
    assert run.finish() == unbroken


def test_it_loads_on_another_device_and_budget(saved):
    program = (
        "import sys; from tests.checkpoint.test_checkpoint import Run\nrun = Run(sys.argv[1]); run.checkpoint.restore()"
    )
    flags = os.environ["THEANO_FLAGS"] + ",device=cpu"
    there = run_python(program + "; print(run.finish()[0])", saved[0].parent, THEANO_FLAGS=flags, GPUSLAB_MEMORY="800")
    assert there.strip() == np.load(saved[-1])["0.npy"].tobytes().hex()


def test_any_damage_falls_back_or_is_harmless(saved, unbroken):
    whole, run, fallbacks = saved[-1].read_bytes(), Run(saved[0].parent), 0
    for at in range(0, len(whole), 211):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]):
            saved[-1].write_bytes(damaged)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", gpuslab.GpuslabWarning)
                run.checkpoint.restore()
            assert run.checkpoint.steps == (26 if caught else 39)
            fallbacks += len(caught)
            assert run.finish() == unbroken
    assert fallbacks > len(whole) // 211


def test_all_damaged_is_an_error(saved):
    for path in saved:
        path.write_bytes(b"")
    with pytest.raises(gpuslab.GpuslabError, match="No checkpoint is whole"):
        Run(saved[0].parent).checkpoint.restore()


def test_a_failed_write_leaves_the_others_whole(saved, unbroken):
    run, limits = Run(saved[0].parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    run.checkpoint.restore()
    (saved[0].parent / ".partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left.*earlier ones are whole"):
        run.checkpoint.save()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # and one that fails midway
    try:
        with pytest.raises(gpuslab.GpuslabError):
            run.checkpoint.save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(saved[0].parent.glob("[!.]*")) == saved
    assert run.checkpoint.restore()
    assert run.finish() == unbroken


def test_a_changed_model_and_a_later_version_are_refused(saved):
    run = Run(saved[0].parent, width=7)
    with pytest.raises(ValueError, match=r"weights #1 was float32 \(6, 5\) and is float32 \(6, 7\)"):
        run.checkpoint.restore()
    assert run.feed.epoch == 0
    with zipfile.ZipFile(saved[-1], "w") as archive:
        archive.writestr("checkpoint.json", '{"version": 3}')
    with pytest.raises(ValueError, match="Upgrade"):
        run.checkpoint.restore()


def test_the_last_few_are_kept(saved):
    run = Run(saved[0].parent, every_seconds=0, keep=2)
    run.checkpoint.restore()
    run.finish(4)
    assert [path.stem[-2:] for path in sorted(saved[0].parent.glob("*.npz"))] == ["15", "16"]


@pytest.mark.parametrize("action", ["step", "save"])
def test_a_trial_cannot_hide_another_runs_checkpoints(tmp_path, action):
    early = Run(tmp_path)
    assert not early.checkpoint.restore()
    Run(tmp_path, every_steps=13).finish()
    before = sorted(tmp_path.glob("*.npz"))
    for trial in (early, Run(tmp_path, every_steps=1)):
        with pytest.raises(gpuslab.GpuslabError, match="hasn't restored"):
            getattr(trial.checkpoint, action)()
    assert sorted(tmp_path.glob("*.npz")) == before


def test_a_step_saves_every_ten_minutes_by_default(tmp_path, monkeypatch):
    checkpoint, now = gpuslab.Checkpoint(tmp_path, []), time.monotonic()
    for seconds, n_files in [(590, 0), (601, 1), (1190, 1), (1202, 2)]:
        monkeypatch.setattr(time, "monotonic", lambda seconds=seconds: now + seconds)
        checkpoint.step()
        assert len(list(tmp_path.glob("*.npz"))) == n_files


def test_what_is_only_read_is_restored_unless_it_is_data(tmp_path):
    def model(names=("rate",), seed=0):
        rates, total = [theano.shared(1.0, name) for name in names], theano.shared(0.0)
        x, y = theano.shared(np.zeros((500, 100))), theano.shared(np.random.RandomState(seed).rand(500))
        train = theano.function([], updates={total: total + sum(rates) + x[0, 0] + y[0]})
        return gpuslab.Checkpoint(tmp_path, [train]), rates, y

    checkpoint, (rate,), _ = model()
    rate.set_value(0.25)
    checkpoint.save()
    checkpoint, rates, y = model(["decay", "rate"], seed=1)
    assert checkpoint.restore()
    assert [each.get_value() for each in rates] == [1, 0.25]
    np.testing.assert_array_equal(y.get_value(), np.random.RandomState(1).rand(500))
    with pytest.raises(gpuslab.GpuslabError, match=r"rate #2 \(read\) was absent"):
        model(["rate", "rate"])[0].restore()


def test_copies_of_one_setting_keep_their_own_values(tmp_path):
    def model():
        rate, total = theano.shared(0.0), theano.shared(0.0)
        rates = [copy.deepcopy(rate) for _ in range(8)]
        train = theano.function([], updates={total: total + sum(rates)}, mode=theano.compile.Mode("py", None))
        return gpuslab.Checkpoint(tmp_path, [train]), rates

    checkpoint, rates = model()
    for value, rate in enumerate(rates):
        rate.set_value(float(value))
    checkpoint.save()
    checkpoint, rates = model()
    assert checkpoint.restore()
    assert [each.get_value() for each in rates] == list(range(8))


def test_a_feeds_own_variables_are_not_saved(saved):
    names = json.loads(zipfile.ZipFile(saved[-1]).read("checkpoint.json"))["variables"]
    assert [name for name in names if name.endswith("(read)")] == ["unnamed #1 (read)"]  # the rate


def test_a_small_array_is_restored_only_if_the_run_changed_it(tmp_path):
    def model(value):
        data, gate, total = theano.shared(np.full((9, 4), value)), theano.shared(np.ones(4)), theano.shared(0.0)
        train = theano.function([], updates={total: total + (data * gate).sum()})
        return gpuslab.Checkpoint(tmp_path, [train]), data, gate

    checkpoint, _, gate = model(1.0)
    gate.set_value(np.zeros(4))
    checkpoint.save()
    checkpoint, data, gate = model(2.0)
    assert (checkpoint.restore(), data.get_value().mean(), gate.get_value().mean()) == (True, 2, 0)


def test_a_save_after_a_loop_that_was_left_on_its_last_batch(tmp_path):
    run = Run(tmp_path)
    for _, index in zip(range(len(run.feed)), run.feed):
        run.train(index), run.checkpoint.step()
    run.checkpoint.save()
    (run := Run(tmp_path)).checkpoint.restore()
    assert (run.feed.epoch, len(list(run.feed))) == (1, 13)


@pytest.mark.parametrize("n_failures", [1, 99])
def test_a_read_error_is_no_damage(saved, monkeypatch, n_failures):
    run, read, failures = Run(saved[0].parent), zipfile.ZipFile.read, iter(range(n_failures))

    def failing(archive, name):
        if next(failures, None) is not None:
            raise OSError(errno.EIO, "Input/output error")
        return read(archive, name)

    monkeypatch.setattr(zipfile.ZipFile, "read", failing)
    monkeypatch.setattr(files, "_PAUSES", (0, 0, 0))
    if n_failures == 1:
        assert (run.checkpoint.restore(), run.checkpoint.steps) == (True, 39)
    else:
        with pytest.raises(gpuslab.GpuslabError, match="try again"):
            run.checkpoint.restore()
    assert sorted(saved[0].parent.glob("[!.]*")) == saved


def test_a_checkpoint_that_a_live_run_prunes_during_a_restore(saved, monkeypatch):
    live, reader, read = Run(saved[0].parent, keep=1), Run(saved[0].parent), files.read
    live.checkpoint.restore()

    def overtaken(path):
        if path == saved[-1]:
            live.checkpoint.step(), live.checkpoint.save()
        return read(path)

    monkeypatch.setattr(files, "read", overtaken)
    assert (reader.checkpoint.restore(), reader.checkpoint.steps) == (True, 40)


@pytest.mark.slow
@pytest.mark.versions
def test_a_killed_save_stops_no_later_run_where_there_is_no_flock(tmp_path):
    program = """
        import errno, fcntl, os, sys, zipfile, gpuslab

        def flock(*arguments):
            raise OSError(errno.ENOSYS, "Function not implemented")

        fcntl.flock = fcntl.lockf = os.lockf = flock
        checkpoint = gpuslab.Checkpoint(sys.argv[1], [])
        with gpuslab.create(sys.argv[1] + "/x.npy", (), "int8") as writer:
            writer.append([1, 2])
            if sys.argv[2] == "killed":
                zipfile.ZipFile.writestr = lambda *arguments: os._exit(9)
            checkpoint.save()
    """
    assert [status_of(program, tmp_path, fate) for fate in ("killed", "whole")] == [9, 0]
    assert gpuslab.Checkpoint(tmp_path, []).restore()
    assert np.load(tmp_path / "x.npy").tolist() == [1, 2]


@pytest.mark.parametrize(("n_trained", "every_steps"), [(1, None), (2, 9)])
def test_an_interrupt_before_the_first_step_adds_no_step(tmp_path, n_trained, every_steps):
    def train(directory, is_interrupted=False):
        run = Run(tmp_path / directory, every_steps=every_steps)
        run.checkpoint.restore()
        try:
            for count, index in enumerate(run.feed.steps(n_trained * (3 - run.checkpoint.steps)), 1):
                run.train(index)
                if count % n_trained == 0:
                    if is_interrupted:
                        raise KeyboardInterrupt
                    run.checkpoint.step()
        except KeyboardInterrupt:
            with pytest.warns(gpuslab.GpuslabWarning, match="No checkpoint is written"):
                run.checkpoint.save()
        return run.weights.get_value()

    train("resumed", is_interrupted=True)
    np.testing.assert_array_equal(train("resumed"), train("unbroken"))


def test_under_open_mpi_sigterm_saves_without_waiting_for_a_step(tmp_path):
    program = """
        import signal, sys, threading, gpuslab
        from gpuslab.checkpoint import termination
        termination._WAIT_FOR_A_STEP = 3600
        checkpoint = gpuslab.Checkpoint(sys.argv[1], [], feed := gpuslab.batches([1, 2], batch_size=1))
        for _ in feed:
            checkpoint.step()
        signal.raise_signal(signal.SIGTERM)
        threading.Event().wait()
    """
    assert status_of(program, tmp_path, OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="1") == 143
    assert len(list(tmp_path.glob("*.npz"))) == 1


def test_inside_a_slab_the_save_waits_for_its_end(tmp_path):
    run = Run(tmp_path, every_steps=5)
    for indices in run.feed.slabs():
        for _ in indices:
            run.checkpoint.save()
            assert not list(tmp_path.glob("*.npz"))
            run.checkpoint.step()
    assert run.checkpoint.restore()
    assert run.checkpoint.steps == run.feed.state_dict()["batch"] == 13


@pytest.mark.slow
@pytest.mark.versions
def test_run_resumes_a_job_with_a_smaller_slab(tmp_path, unbroken):
    program = """
        import json, os, sys, gpuslab
        from tests.checkpoint.test_checkpoint import Run
        from tests.support.failure_logs import ALLOC
        gpuslab.configure(memory="1MiB")
        run = Run(sys.argv[1], every_steps=4)
        is_first = not run.checkpoint.restore()
        def fail():
            if is_first and run.checkpoint.steps == 18:
                print(gpuslab.stats().slab_bytes_peak)
                sys.exit(ALLOC)
        print(json.dumps([run.finish(3, fail), gpuslab.stats().slab_bytes_peak]))
    """
    # With the tests' own compile directory, which is warm.
    job = ["env", f"THEANO_FLAGS={os.environ['THEANO_FLAGS']}", *python_command(program, tmp_path)]
    first_peak, (result, peak) = map(json.loads, command_line("run", "--pause", 0, *job).stdout.splitlines())
    assert result == unbroken
    assert peak <= first_peak // 2
