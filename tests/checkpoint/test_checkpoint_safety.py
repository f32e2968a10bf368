"""Checkpoints among other runs, signals and exceptions: what is on disk resumes exactly."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pytest

import gpuslab
from tests.support import python_command, sample, slow
from tests.support.framework import DEVICE, T, theano

pytestmark = [pytest.mark.graph, pytest.mark.any_device]

DATA = sample((40, 3)) / 120
# Quick to compile, and with its updates in Python. Some of the device's Ops exist in C only.
IN_PYTHON = theano.compile.mode.Mode("py" if DEVICE == "cpu" else "vm", "fast_compile")


class Run:
    """Two functions to a step, a history, and a validation that changes the learning rate and then the model."""

    def __init__(self, directory, mode=None, **options):
        self.feed = gpuslab.Feed(DATA, batch_size=8)
        self.a, self.b = (theano.shared(np.zeros(3, "float32"), name=name) for name in "ab")
        self.rate, batch = theano.shared(np.float32(0.5)), self.feed.batch[0]
        first = [(self.a, self.a * self.rate + batch.sum(0)), (self.b, self.b + self.a)]
        self.first = theano.function([self.feed.index], updates=first, mode=mode)
        self.second = theano.function([], updates=[(self.b, self.b * self.rate)], mode=mode)
        self.checkpoint = gpuslab.Checkpoint(directory, [self.first, self.second], self.feed, **options)

    def finish(self, at=lambda place: None, slabs=False, stepped=True):
        while self.feed.epoch < 2:
            for indices in self.feed.slabs() if slabs else self.feed:
                for index in indices if slabs else [indices]:
                    at(f"before {index}")
                    self.first(index)
                    at(f"between {index}")
                    self.second()
                    at(f"trained {index}")
                    if stepped:
                        self.checkpoint.step()
                    at(f"stepped {index}")
            self.checkpoint.values.setdefault("validated", []).append(self.feed.epoch)
            self.rate.set_value(self.rate.get_value() * np.float32(0.9))
            at(f"validation {self.feed.epoch}")
            if self.feed.epoch == 1:
                self.b.set_value(self.b.get_value() + 1)
                at("changed")
        at("end")
        return self.a.get_value().tolist(), self.b.get_value().tolist(), self.checkpoint.values


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("unbroken")).finish()


def resumed(directory):
    """The number of batches that a directory's checkpoint has behind it, and the run's result from there."""
    run = Run(directory)
    run.checkpoint.restore()
    return run.feed.epoch * 5 + run.feed.state_dict()["batch"], run.finish(stepped=False)


def interrupt(*arguments):
    raise KeyboardInterrupt


@contextlib.contextmanager
def warnings_given():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gpuslab.GpuslabWarning)
        yield lambda: any("No checkpoint is written" in str(each.message) for each in caught)


# Where the exception comes, when save() is called, how the loop runs, and the batches on disk. None: a refusal.
INTERRUPTS = [
    ("stepped 7", "except", {}, 8),
    ("stepped 7", "later", {}, 8),  # as after a break
    ("before 0", "except", {}, None),
    ("before 7", "except", {}, None),
    ("before 7", "later", {}, None),
    ("between 7", "except", {}, None),
    ("between 7", "later", {}, None),
    ("trained 0", "except", {}, None),
    ("trained 7", "except", {}, None),
    ("trained 7", "later", {}, None),
    ("validation 1", "except", {}, 5),
    ("changed", "except", {}, None),
    ("validation 1", "except", {"slabs": True}, 5),
    ("changed", "except", {"slabs": True}, None),
    ("stepped 7", "except", {"slabs": True}, None),
    ("stepped 7", "later", {"slabs": True}, None),
    ("trained 7", "later", {"slabs": True, "stepped": False}, None),
    ("between 7", "except", {"stepped": False}, None),
    ("trained 7", "later", {"stepped": False}, 8),
]


@pytest.mark.parametrize(("place", "when", "loop", "n_batches"), INTERRUPTS)
def test_a_save_after_an_interrupt(tmp_path, unbroken, place, when, loop, n_batches):
    run = Run(tmp_path)
    with warnings_given() as was_refused:
        try:
            run.finish(lambda here: here == place and interrupt(), **loop)
        except KeyboardInterrupt:
            if when == "except":
                run.checkpoint.save()
        if when == "later":
            run.checkpoint.save()
    assert was_refused() == (n_batches is None) == (not list(tmp_path.glob("*.npz")))
    assert resumed(tmp_path) == (n_batches or 0, unbroken)


@pytest.mark.filterwarnings("ignore:Exception ignored.*ZipFile")
@pytest.mark.parametrize("every", [41, slow(7)])
def test_an_interrupt_at_any_line(tmp_path, every):
    """Of restore(), a step, Theano's own update loop, and a save."""
    run, mode = Run(tmp_path / "first", every_steps=3), IN_PYTHON
    with pytest.raises(KeyboardInterrupt):
        run.finish(lambda here: here == "stepped 2" and interrupt())
    run = Run(tmp_path / "first", mode)
    expected = (run.checkpoint.restore(), run.finish())[1]
    stored, n_lines = (tmp_path / "first" / "checkpoint-00000001.npz").read_bytes(), 0

    def trace(frame, event, argument):
        nonlocal n_lines
        n_lines -= event == "line"
        if n_lines == 0:
            interrupt()
        is_followed = "gpuslab.checkpoint" in frame.f_globals.get("__name__", "") or frame.f_code.co_name == "__call__"
        return trace if is_followed and frame.f_code.co_name != "_writing" else None

    def three_calls():
        checkpoint.restore()
        for index in run.feed:
            run.first(index), run.second(), checkpoint.step()
            break

    for line in range(1, 10**6, every):
        (directory := tmp_path / str(line)).mkdir()
        (directory / "checkpoint-00000001.npz").write_bytes(stored)
        checkpoint = gpuslab.Checkpoint(directory, [run.first, run.second], run.feed, every_steps=1)
        n_lines, run.checkpoint = line, checkpoint
        with warnings_given():
            try:
                sys.settrace(trace)
                three_calls()
                break
            except KeyboardInterrupt:
                checkpoint.save()
            finally:
                sys.settrace(None)
        checkpoint.restore()
        assert run.finish(stepped=False) == expected, line
    assert line > 300


@pytest.mark.parametrize(
    ("place", "stepped", "waits"),
    [("stepped 7", True, False), ("before 7", True, True), ("between 7", True, True), ("trained 7", False, False)],
)
def test_a_save_in_the_loops_body_waits_for_the_batchs_step(tmp_path, unbroken, place, stepped, waits):
    run = Run(tmp_path)
    with warnings_given() as was_refused:
        run.finish(lambda here: here == place and run.checkpoint.save(), stepped=stepped)
    assert (was_refused(), resumed(tmp_path)) == (waits, (8, unbroken))


def save_after_an_interrupt(checkpoint):
    """Whether it wrote a checkpoint."""
    with warnings_given() as was_refused:
        try:
            interrupt()
        except KeyboardInterrupt:
            checkpoint.save()
    return not was_refused()


def counter(directory, feed=None):
    """Its function fails for a negative argument."""
    count, x = theano.shared(0.0), T.dscalar()
    train = theano.function([x], updates=[(count, count + T.arange(1.0)[T.cast(T.lt(x, 0), "int64")] + x)])
    return count, train, gpuslab.Checkpoint(directory, train, feed)


@pytest.mark.parametrize("n_batches", [2, 4])
def test_batches_as_the_feed(tmp_path, n_batches):
    def run(is_interrupted):
        feed = gpuslab.batches(np.arange(4.0), batch_size=1)
        count, train, checkpoint = counter(tmp_path, feed)
        assert checkpoint.restore() != is_interrupted
        for (x,) in itertools.islice(feed, n_batches if is_interrupted else None):
            train(x[0]), checkpoint.step()
        assert save_after_an_interrupt(checkpoint) if is_interrupted else count.get_value() == 6

    run(is_interrupted=True)
    run(is_interrupted=False)


@pytest.mark.parametrize("feed", [None, "unused"])
def test_only_a_feed_that_is_used_tells_that_no_step_is_under_way(tmp_path, feed):
    _, train, checkpoint = counter(tmp_path, feed and gpuslab.batches([1], batch_size=1))
    train(1), checkpoint.step(), train(1)
    assert not save_after_an_interrupt(checkpoint)
    assert not list(tmp_path.glob("*.npz"))
    checkpoint.step()
    assert (checkpoint.restore(), checkpoint.steps) == (True, 2)


def test_a_function_that_was_cut_off_stops_a_later_save(tmp_path):
    _, train, checkpoint = counter(tmp_path)
    with pytest.raises(IndexError):
        train(-1)
    with pytest.warns(gpuslab.GpuslabWarning, match="hasn't returned"):
        checkpoint.save()
    assert not list(tmp_path.glob("*.npz"))
    checkpoint.step()
    assert list(tmp_path.glob("*.npz"))


def test_a_restore_that_was_cut_off_stops_a_later_save(tmp_path, monkeypatch):
    count, _, checkpoint = counter(tmp_path)
    checkpoint.save()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(count, "set_value", lambda value, borrow: interrupt())
        checkpoint.restore()
    with pytest.raises(gpuslab.GpuslabError, match="hasn't restored"):
        checkpoint.save()


def test_the_framework_is_left_as_it_is(tmp_path):
    count, train, _ = counter(tmp_path)
    assert not any(hasattr(method, "__wrapped__") for method in (type(train).__call__, type(count).set_value))


def test_between_epochs_values_are_those_of_the_last_step_and_of_the_handler(tmp_path):
    checkpoint = gpuslab.Checkpoint(tmp_path, [], feed := gpuslab.batches([1, 2], batch_size=1))
    checkpoint.values.update(losses=list(range(20_000)), counts={"seen": 1})
    for _ in feed:
        checkpoint.step()
    try:
        checkpoint.values["losses"].clear()
        checkpoint.values["counts"]["seen"] += 1
        interrupt()
    except KeyboardInterrupt:
        checkpoint.values["why"] = "interrupted"
        checkpoint.save()
    checkpoint = gpuslab.Checkpoint(tmp_path, [])
    checkpoint.restore()
    assert checkpoint.values == {"losses": list(range(20_000)), "counts": {"seen": 1}, "why": "interrupted"}


@pytest.mark.parametrize("n", [3, 5])
@pytest.mark.parametrize("changed", ["rate", "b"])
def test_a_validation_between_two_calls_of_steps_is_not_saved(tmp_path, n, changed):
    run = Run(tmp_path)
    for index in run.feed.steps(n):
        run.first(index), run.second(), run.checkpoint.step()
    variable = getattr(run, changed)
    variable.set_value(variable.get_value() * np.float32(2))
    assert save_after_an_interrupt(run.checkpoint) == (changed == "rate")
    restored = Run(tmp_path)
    assert (restored.checkpoint.restore(), restored.rate.get_value()) == (changed == "rate", 0.5)


@pytest.mark.parametrize(("size", "is_saved"), [(1, True), (10_000, False)])
def test_a_small_variable_in_extra_may_change_between_epochs(tmp_path, size, is_saved):
    rate, feed = theano.shared(np.ones(size)), gpuslab.batches([1, 2], batch_size=1)
    checkpoint = gpuslab.Checkpoint(tmp_path, [], feed, extra=[rate])
    for _ in feed:
        checkpoint.step()
    rate.set_value(np.zeros(size))
    assert save_after_an_interrupt(checkpoint) == checkpoint.restore() == is_saved
    assert rate.get_value()[0] == is_saved


def test_each_checkpoint_of_a_feed_learns_of_a_ranges_end(tmp_path):
    feed = gpuslab.Feed(DATA, batch_size=8)
    checkpoints = [gpuslab.Checkpoint(tmp_path / name, [], feed) for name in "ab"]
    for _ in feed.slabs():
        for checkpoint in checkpoints:
            checkpoint.step()
    assert list(map(save_after_an_interrupt, checkpoints)) == [True, True]


@pytest.mark.parametrize("place", ["before 0", "trained 0"])
def test_the_first_step_replaces_a_save_that_took_its_batch_as_trained(tmp_path, unbroken, place):
    run = Run(tmp_path)
    run.finish(lambda here: here == place and run.checkpoint.save())
    assert (run.checkpoint.restore(), run.checkpoint.steps) == (True, 1)
    assert resumed(tmp_path) == (1, unbroken)


@pytest.mark.parametrize("loop", [iter, lambda feed: feed.steps(3)], ids=["epoch", "steps"])
def test_a_save_of_the_last_step_does_not_undo_a_later_save(tmp_path, loop):
    run = Run(tmp_path)
    for index in loop(run.feed):
        run.first(index), run.second(), run.checkpoint.step()
        run.checkpoint.values["index"] = index
        run.checkpoint.save()
    run.checkpoint.values["index"] = "validating"
    assert save_after_an_interrupt(run.checkpoint)
    assert (run.checkpoint.restore(), run.checkpoint.values) == (True, {"index": index})


class TestOrdinarySavesWriteThePresentState:
    @pytest.fixture
    def run(self, tmp_path):
        yield (run := Run(tmp_path, IN_PYTHON))
        restored = Run(tmp_path, IN_PYTHON)
        assert restored.checkpoint.restore()
        states = [(r.feed.state_dict(), r.b.get_value().tolist(), r.rate.get_value()) for r in (run, restored)]
        assert states[0] == states[1]

    def test_in_a_handler_of_stop_iteration(self, run):
        for index in run.feed:
            run.first(index), run.second(), run.checkpoint.step()
        try:
            raise StopIteration
        except StopIteration:
            run.b.set_value(np.ones(3, "float32"))
            run.checkpoint.save()

    def test_in_a_run_that_lies_inside_a_handler(self, run):
        try:
            raise LookupError
        except LookupError:
            run.finish()
            run.checkpoint.save()

    def test_where_a_function_runs_in_some_steps_only(self, run):
        for index in itertools.islice(run.feed, 4):
            run.first(index), index % 2 or run.second()
        run.checkpoint.save()

    def test_after_a_call_whose_error_was_caught(self, run):
        for index in run.feed:
            with contextlib.suppress(AssertionError):
                run.first(index if index < 4 else 99), run.second()
            run.checkpoint.step()
        run.checkpoint.save()


def test_a_save_that_another_threads_step_overtakes(tmp_path, monkeypatch):
    run, write = Run(tmp_path, IN_PYTHON), np.lib.format.write_array
    with monkeypatch.context() as patch, pytest.warns(gpuslab.GpuslabWarning, match="another thread"):
        patch.setattr(
            np.lib.format, "write_array", lambda *given, **more: (write(*given, **more), next(iter(run.feed), 0))
        )
        run.checkpoint.save()
    assert not list(tmp_path.glob("*.npz"))
    run.checkpoint.step()
    assert list(tmp_path.glob("*.npz"))


def test_a_range_that_was_left_at_an_unknown_batch_is_not_saved(tmp_path):
    feed, total = gpuslab.Feed(DATA, batch_size=8), theano.shared(np.float32(0))
    train = theano.function([row := T.lscalar()], updates=[(total, total + feed.slab[0][row].sum())])
    checkpoint = gpuslab.Checkpoint(tmp_path, train, feed)
    for _ in feed.slabs():
        train(0), checkpoint.step(), train(8), checkpoint.step()
        break
    with pytest.warns(gpuslab.GpuslabWarning, match="No checkpoint is written"):
        checkpoint.save()


def started(program, *arguments, **variables):
    variables = {**os.environ, "THEANO_GPU_IS_ALREADY_ACTIVE": "", **variables}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(python_command(program, *arguments), text=True, env=variables, **pipes)


TERMINATED = """
    import signal, sys, threading
    from gpuslab.checkpoint import termination
    from tests.checkpoint.test_checkpoint_safety import Run
    directory, place, slabs = sys.argv[1:]
    termination._WAIT_FOR_A_STEP, termination._LONGEST_WAIT = 3600 if place == "end" else 0, 0
    def at(here):
        if here == place:
            signal.raise_signal(signal.SIGTERM)
            if here != "end":
                threading.Event().wait()
    Run(directory).finish(at, slabs == "True")
    print("ran on")
"""


@pytest.mark.parametrize(
    ("place", "slabs", "n_batches"),
    [
        ("validation 1", False, 5),
        slow("end", False, 10),
        slow("stepped 7", False, 8),
        slow("validation 1", True, 5),
        slow("changed", False, 0),
        slow("between 7", False, 0),
    ],
)
def test_sigterm_where_no_step_follows(tmp_path, unbroken, place, slabs, n_batches):
    with started(TERMINATED, tmp_path, place, slabs) as job:
        output, errors = job.communicate()
    assert (job.returncode, output) == ((0, "ran on\n") if place == "end" else (143, ""))
    assert ("GpuslabWarning" in errors) == (n_batches == 0)
    assert resumed(tmp_path) == (n_batches, unbroken)


def test_sigterm_ends_a_job_that_swallows_the_exit_and_saves_its_latest_checkpoint_only(tmp_path):
    program = """
        import signal, sys, threading, gpuslab
        from gpuslab.checkpoint import termination
        termination._WAIT_FOR_A_STEP = termination._WAIT_FOR_THE_EXIT = 0
        feed = gpuslab.batches([1], batch_size=1)
        checkpoints = [gpuslab.Checkpoint(sys.argv[1], [], feed) for _ in range(3)]
        for _ in feed:
            for checkpoint in checkpoints:
                checkpoint.step()
        try:
            signal.raise_signal(signal.SIGTERM)
            threading.Event().wait()
        except SystemExit:
            threading.Event().wait()
    """
    with started(program, tmp_path) as job:
        assert job.communicate()[0] == ""
    assert (job.returncode, len(list(tmp_path.glob("*.npz")))) == (-signal.SIGTERM, 1)


def test_sigterm_waits_for_each_stepped_checkpoint(tmp_path):
    program = """
        import signal, sys, gpuslab
        from gpuslab.checkpoint import termination
        termination._WAIT_FOR_A_STEP = 3600
        checkpoints = [gpuslab.Checkpoint(f"{sys.argv[1]}/{name}", []) for name in "ab"]
        for count in range(9):
            if count == 3:
                signal.raise_signal(signal.SIGTERM)
            for checkpoint in checkpoints:
                checkpoint.step()
    """
    with started(program, tmp_path) as job:
        assert "GpuslabWarning" not in job.communicate()[1]
    assert job.returncode == 143
    for name in "ab":
        checkpoint = gpuslab.Checkpoint(tmp_path / name, [])
        assert (checkpoint.restore(), checkpoint.steps) == (True, 4)


HOLDER = """
    import os, sys, gpuslab
    feed = gpuslab.batches([1, 2, 3, 4], batch_size=1, shard=eval(sys.argv[2]))
    checkpoint = gpuslab.Checkpoint(sys.argv[1], [], feed)
    checkpoint.save(), checkpoint.save()
    if os.fork():
        print(flush=True)
    sys.stdin.read()
"""


def may_step(directory, shard=None):
    checkpoint = gpuslab.Checkpoint(directory, [], gpuslab.batches([1, 2, 3, 4], batch_size=1, shard=shard))
    try:
        checkpoint.restore()
        checkpoint.step()
    except OSError as error:
        assert re.search(r"Another run .*: process \d+ on", str(error))
        return False
    return True


def test_a_live_run_keeps_its_directory_and_a_dead_one_does_not(tmp_path):
    with started(HOLDER, tmp_path, (0, 2)) as holder:
        assert holder.stdout.readline()
        assert [may_step(tmp_path, shard) for shard in (None, (0, 2), (1, 3), (1, 2))] == [False, False, False, True]
        (damaged := tmp_path / "checkpoint-00000002.npz").write_bytes(b"")
        with pytest.warns(gpuslab.GpuslabWarning, match="damaged"):
            assert gpuslab.Checkpoint(tmp_path, []).restore()
        assert damaged.exists()
        holder.send_signal(signal.SIGKILL)
        holder.wait()  # its fork lives on
        with pytest.warns(gpuslab.GpuslabWarning, match="damaged"):
            (first := gpuslab.Checkpoint(tmp_path, [])).restore()
        first.step()
        assert may_step(tmp_path)  # a cell that is run again
        first.step()


def test_a_run_whose_directory_was_deleted_leaves_it_to_the_next(tmp_path):
    (checkpoint := gpuslab.Checkpoint(directory := tmp_path / "run", [])).step()
    shutil.rmtree(directory)
    with started(HOLDER, directory, None) as holder:
        assert holder.stdout.readline()
        with pytest.raises(OSError, match="Another run"):
            checkpoint.save()


def test_a_launchers_ranks_share_a_directory(tmp_path, monkeypatch):
    with started(HOLDER, tmp_path, None, RANK="0", WORLD_SIZE="2") as holder:
        assert holder.stdout.readline()
        for rank, world, is_allowed in [("0", "2", False), ("1", "3", False), ("1", "2", True)]:
            monkeypatch.setenv("RANK", rank), monkeypatch.setenv("WORLD_SIZE", world)
            assert may_step(tmp_path) == is_allowed


def test_jobs_with_other_seeds_are_told_apart(tmp_path):
    with started(HOLDER, tmp_path, (0, 2)) as holder:
        assert holder.stdout.readline()
        for path in tmp_path.glob("*.npz"):
            path.unlink()
        feed = gpuslab.batches([1, 2, 3, 4], batch_size=1, shard=(1, 2), seed=1)
        with pytest.raises(OSError, match="Another run"):
            gpuslab.Checkpoint(tmp_path, [], feed).step()


# A state's first shape and its update. The layer is frozen, so only the state tells its size.
STATES = {
    "rows": (lambda width: (16, width), lambda state, new: T.tanh(new + state[: new.shape[0]])),
    "columns": (lambda width: (width, 16), lambda state, new: new.T),
    "starts empty": (lambda width: (0, width), lambda state, new: T.concatenate([state, new])),
    "grows": (lambda width: (1, width), lambda state, new: T.concatenate([state, new.sum(0, keepdims=True)])),
}


def recurrent(directory, kind, width=5):
    feed, (shape, update) = gpuslab.Feed(DATA, batch_size=16), STATES[kind]
    layer, state = theano.shared(np.ones((3, width), "float32")), theano.shared(np.zeros(shape(width), "float32"))
    updates = [(state, update(state, T.dot(feed.batch[0], layer)))]
    train = theano.function([feed.index], updates=updates, mode=IN_PYTHON)
    return feed, state, train, gpuslab.Checkpoint(directory, train, feed)


def as_version_1(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = {**json.loads(members["checkpoint.json"]), "version": 1}
    del manifest["first_shapes"]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {**members, "checkpoint.json": json.dumps(manifest)}.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("kind", STATES)
def test_a_states_shape_may_follow_the_batch_but_not_the_layer(tmp_path, kind):
    feed, state, train, checkpoint = recurrent(tmp_path, kind)
    for index in feed:
        train(index)
    checkpoint.save()
    for change in (str, as_version_1):
        change(tmp_path / "checkpoint-00000001.npz")
        with pytest.raises(ValueError, match="another model"):
            recurrent(tmp_path, kind, width=7)[-1].restore()
        _, restored, _, checkpoint = recurrent(tmp_path, kind)
        assert checkpoint.restore()
        np.testing.assert_array_equal(restored.get_value(), state.get_value())


def test_a_weight_whose_gradient_has_the_inputs_shape_is_still_checked(tmp_path):
    def checkpoint(width):
        x, weights = T.fmatrix(), theano.shared(np.ones((width, 2), "float32"))
        updates = [(weights, -T.grad(T.dot(x, weights).sum(), weights) + weights)]
        return gpuslab.Checkpoint(tmp_path, theano.function([x], updates=updates, mode=IN_PYTHON))

    checkpoint(3).save()
    with pytest.raises(ValueError, match="another model"):
        checkpoint(4).restore()
