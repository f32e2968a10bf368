import json
import os
import random
import resource
import signal
import subprocess
import time
import warnings
import zipfile

import numpy as np
import pytest
import theano
import theano.tensor as T
from theano.sandbox.rng_mrg import MRG_RandomStreams
from theano.tensor.shared_randomstreams import RandomStreams

import gpuslab
from tests.support import command_line, python_command, run_python, sample, slow

DATA = sample((100, 6)) / 120


class Run:
    """Dropout, NumPy's noise, momentum and a learning rate that changes."""

    def __init__(self, directory, width=5, **options):
        self.feed = gpuslab.Feed(DATA, batch_size=8)
        self.weights = theano.shared(sample((6, width)) / 120, name="weights")
        velocity, self.rate = theano.shared(np.zeros((6, width), "float32")), theano.shared(np.float32(0.1))
        hidden = T.dot(self.feed.batch[0], self.weights) + RandomStreams(1).normal((), dtype="float32")
        loss = T.sqr(hidden * MRG_RandomStreams(2).binomial(hidden.shape, dtype="float32", nstreams=8)).mean()
        step = np.float32(0.9) * velocity - self.rate * T.grad(loss, self.weights)
        self.train = theano.function([self.feed.index], updates=[(velocity, step), (self.weights, self.weights + step)])
        self.checkpoint = gpuslab.Checkpoint(directory, [self.train], self.feed, extra=[self.rate], **options)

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
    with pytest.warns(gpuslab.GpuslabWarning, match="lacks the changes"):
        assert checkpoint_on(DATA).restore()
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


PROGRAM = """
    import json, sys, gpuslab
    from tests.graph.test_checkpoint import Run
    run = Run(sys.argv[1], every_steps=int(sys.argv[2]))
    run.checkpoint.restore()
    best = gpuslab.Checkpoint(sys.argv[1] + "/best", [run.train])  # must not take SIGTERM
    print(json.dumps(run.finish(int(sys.argv[3]), lambda: print(run.checkpoint.steps, flush=True))))
"""


def start(*arguments, **variables):
    variables = {**os.environ, "THEANO_GPU_IS_ALREADY_ACTIVE": "", **variables}
    return subprocess.Popen(python_command(PROGRAM, *arguments), stdout=subprocess.PIPE, text=True, env=variables)


@pytest.mark.parametrize("n_kills", [2, slow(20)] if theano.config.device == "cpu" else [2])
def test_kills(tmp_path, n_kills):
    moments = random.Random(0)
    for _ in range(n_kills):
        with start(tmp_path / "killed", 1, 100) as job:  # saving at every step, so most kills land in a save
            job.stdout.readline()
            time.sleep(moments.uniform(0, 0.03))
            job.kill()
        assert job.returncode == -signal.SIGKILL
    result = run_python(PROGRAM, tmp_path / "killed", 50, 100).splitlines()[-1]
    assert json.loads(result) == Run(tmp_path / "whole").finish(100)


def test_sigterm_saves_at_the_next_step(tmp_path):
    with start(tmp_path, 10**9, 10**9) as job:
        job.stdout.readline()
        job.terminate()
        steps = 1 + len(job.stdout.readlines())
    run = Run(tmp_path)
    assert (job.returncode, run.checkpoint.restore(), run.checkpoint.steps) == (143, True, steps + 1)


def test_a_save_on_the_last_batch_resumes_before_the_validation(saved, unbroken):
    run = Run(saved[0].parent)
    assert run.checkpoint.restore()
    assert run.checkpoint.values == {"validated": [1, 2]}
    assert run.finish() == unbroken


def test_it_loads_on_another_device_and_budget(saved):
    program = (
        "import sys; from tests.graph.test_checkpoint import Run\nrun = Run(sys.argv[1]); run.checkpoint.restore()"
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


def test_the_last_few_are_kept_and_an_earlier_runs_stay(saved):
    with pytest.warns(gpuslab.GpuslabWarning, match="restore"):
        Run(saved[0].parent, every_seconds=0, keep=2).finish(1)
    assert [path.stem[-2:] for path in sorted(saved[0].parent.glob("*.npz"))] == ["01", "02", "03", "15", "16"]


def test_inside_a_slab_the_save_waits_for_its_end(tmp_path):
    run = Run(tmp_path, every_steps=5)
    for indices in run.feed.slabs():
        for _ in indices:
            run.checkpoint.save()
            assert not list(tmp_path.glob("*.npz"))
            run.checkpoint.step()
    assert run.checkpoint.restore()
    assert run.checkpoint.steps == run.feed.state_dict()["batch"] == 13


def test_run_resumes_a_job_with_a_smaller_slab(tmp_path, unbroken):
    program = """
        import json, os, sys, gpuslab
        from tests.graph.test_checkpoint import Run
        from tests.test_diagnosis import ALLOC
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
