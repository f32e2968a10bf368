"""`gpuslab.Checkpoint`."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import threading
import time
import warnings
import weakref
from pathlib import Path
from typing import Any, Iterable, Iterator

from gpuslab.checkpoint import files
from gpuslab.checkpoint.directory_lock import DirectoryLock
from gpuslab.checkpoint.model_state import ModelState
from gpuslab.checkpoint.step_watch import SavePoint, StepWatch
from gpuslab.checkpoint.termination import termination
from gpuslab.checkpoint.values import as_json, noted
from gpuslab.common.arguments import kind_of, whole_number
from gpuslab.common.locks import file_lock
from gpuslab.epochs.loop import Epochs
from gpuslab.errors import (
    ArgumentError,
    GpuslabError,
    GpuslabWarning,
    UnreadableError,
    WriteError,
    WrongTypeError,
)

_DEFAULT_SECONDS = 600

# Of each directory. A notebook may keep an earlier one alive, whose state SIGTERM must not save as the newest.
_stepped_last: weakref.WeakValueDictionary[Path, Checkpoint] = weakref.WeakValueDictionary()


class _ChangedMeanwhileError(Exception):
    """The model was written to while it was being saved."""


class Checkpoint:
    """Saves and restores a run: the shared variables that the functions update, small ones they read, and the feed.

    Args:
        directory: Where the checkpoints of this one run go. While it lives, no other run may save there.
        functions: The compiled training functions.
        feed: The `Feed` or `batches` that they train on.
        every_steps, every_seconds: When `step` saves; by default every ten minutes. After SIGTERM it saves and exits.
        extra: Other shared variables, such as the best parameters so far.
        keep: How many checkpoints stay on disk.

    Attributes:
        values: A dict for your own JSON values, which is saved and restored too.
        steps: The calls of `step` so far, those of earlier runs included.

    >>> count = theano.shared(0)
    >>> train = theano.function([], updates={count: count + 1})
    >>> checkpoint = gpuslab.Checkpoint("run", [train], every_steps=100)
    >>> checkpoint.restore()
    False
    >>> _ = train(), checkpoint.step()
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        functions: Any,
        feed: Epochs[Any] | None = None,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        extra: Iterable[Any] = (),
        keep: int = 3,
    ) -> None:
        if feed is not None and not isinstance(feed, Epochs):
            raise WrongTypeError(f"feed must be a gpuslab.Feed or gpuslab.batches, not a {kind_of(feed)}.")
        if every_seconds is not None and not (isinstance(every_seconds, numbers.Real) and every_seconds >= 0):
            raise ArgumentError(f"every_seconds={every_seconds!r} must be a number from 0.")
        self._every_steps = None if every_steps is None else whole_number(every_steps, "every_steps", 1)
        self._expects_steps = every_steps is not None or every_seconds is not None
        self._every_seconds = every_seconds if self._expects_steps else _DEFAULT_SECONDS
        self._keep = whole_number(keep, "keep", 1)
        functions = _listed(functions)
        self._model = ModelState(functions, _listed(extra))
        self._feed = feed
        self._directory = Path(directory).expanduser().absolute()
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._lock = file_lock(self._directory / ".lock")
            with self._lock:  # fails now, not at the first save, if the directory can't be written to
                self._there_at_first = files.checkpoints_in(self._directory)
        except OSError as error:
            raise WriteError(f"Checkpoints can't be kept in {self._directory}: {error}. Choose another.") from error
        self._there_at_restore: list[Path] = []
        self._has_claimed = False
        self._values: dict[str, Any] = {}
        self._values_at_the_error: tuple[SavePoint, Any] | None = None
        self.steps = 0
        self._claim = DirectoryLock(self._directory, feed)
        self._watch = StepWatch(self._model, functions, feed)
        self._saved_at, self._saved_steps = time.monotonic(), 0
        self._is_stepped = self._is_retired = self._is_busy = self._is_due = False
        self._thread = threading.current_thread()
        termination.hold_for(self)

    @property
    def values(self) -> dict[str, Any]:
        # What an except block adds is saved too, though the state is that of the last step.
        last = self._watch.last_exact() if self._watch.is_handling_an_error() else None
        if last and (self._values_at_the_error is None or self._values_at_the_error[0] is not last):
            self._values_at_the_error = last, noted(self._values)
        return self._values

    @values.setter
    def values(self, values: dict[str, Any]) -> None:
        self._values = values

    def restore(self) -> bool:
        """Go on from the newest whole checkpoint. Gives False, and does nothing, where there is none yet."""
        if self._feed is not None:
            self._feed._note_first_fingerprints()
        was_half_restored, self._watch.is_half_restored = self._watch.is_half_restored, True
        try:
            with self._locked():
                is_restored = self._load_newest()
        except GpuslabError:  # raised before anything has changed
            self._watch.is_half_restored = was_half_restored
            raise
        self._watch.is_half_restored = was_half_restored and not is_restored
        return is_restored

    def _load_newest(self) -> bool:
        damaged: dict[Path, Exception] = {}
        for path in reversed(files.checkpoints_in(self._directory)):
            try:
                self._load(path)
            except files.DamagedError as error:
                damaged[path] = error
                continue
            self._there_at_restore = files.checkpoints_in(self._directory)
            for other, reason in damaged.items():
                if not self._claim.rival():
                    other.rename(other.with_suffix(".damaged"))  # or it would count as one of those kept
                warnings.warn(f"{reason}. Going on from {path.name}.", GpuslabWarning, stacklevel=3)
            return True
        if damaged:
            reasons = "; ".join(map(str, damaged.values()))
            raise UnreadableError(f"No checkpoint is whole: {reasons}. To start anew, use another directory.")
        return False

    def _load(self, path: Path) -> None:
        """Changes nothing unless all of it fits."""
        manifest, arrays = files.read(path)
        self._model.require_match(arrays, manifest["first_shapes"], str(path))
        if self._feed is not None:
            if manifest["feed"] is None:
                raise ArgumentError(f"{path} was saved without a feed. Restore it without one.")
            self._feed.load_state_dict(manifest["feed"])
        self._model.load(arrays)
        self._values.update(manifest["values"])
        self.steps = self._saved_steps = manifest["steps"]
        self._saved_at = time.monotonic()
        self._watch.end_restore(self.steps, self._values)

    def step(self) -> None:
        """Call it after each training step. The first call fails if the directory is another run's."""
        self._expects_steps = True
        if not self._is_stepped or self._is_retired:
            with self._writing():
                self._take_the_directory()
            if earlier := _stepped_last.get(self._directory):
                earlier._is_retired = True
            _stepped_last[self._directory], self._is_retired = self, False
            if self._feed is not None:
                self._feed.state_dict()  # reads the data's fingerprint, which a signal's handler must not wait for
        self.steps, self._is_stepped, self._thread = self.steps + 1, True, threading.current_thread()
        self._watch.end_step(self.steps, self._values)
        if (
            termination.requested_at is not None
            or self._is_due
            or (self._every_steps and self.steps % self._every_steps == 0)
            or (self._every_seconds is not None and time.monotonic() - self._saved_at >= self._every_seconds)
        ):
            self.save()

    def _take_the_directory(self) -> None:
        """A checkpoint that doesn't continue the newest one would hide it from the next run, and then prune it."""
        if not self._has_claimed and self._not_restored() and not self._claim.rival():
            raise WriteError(
                f"{self._directory} holds checkpoints that this run hasn't restored, up to "
                f"{self._not_restored()[-1].name}. Call restore() before training, or use another directory."
            )
        self._claim.take()
        self._has_claimed = True

    def _not_restored(self) -> list[Path]:
        """Another run's checkpoints. In a job with ranks, those that appear after its start are its own."""
        there = files.checkpoints_in(self._directory)
        of_others = [path for path in there if path in self._there_at_first or not self._claim.is_of_a_rank]
        return [path for path in of_others if path not in self._there_at_restore]

    def save(self) -> None:
        """Write a checkpoint now, or inside a range of `feed.slabs()` when the next range is asked for.

        After an exception it holds the state of the last `step`. Where no state would resume exactly, because a step
        was cut off, it warns and writes nothing.
        """
        if self._feed is None or self._watch.is_handling_an_error():
            self._save()
        else:
            self._feed._when_served(self._save)

    def _save(self) -> None:
        has_failed, n_writes = self._watch.is_handling_an_error(), self._watch.n_writes
        moment = None if has_failed and self._is_stepped else self._watch.present(self.steps, self._values)
        if has_failed and not self._is_stepped:
            if not self._has_claimed and not self._watch.has_trained and self._not_restored():
                moment = None  # the exception came before restore()
            elif self._watch.has_trained and self._may_lack_a_step():
                moment = None
        if moment and not has_failed and self._feed is not None and moment.position is self._feed._position:
            moment.position = self._feed._resuming_at()
        try:
            if moment:
                self._write(moment, n_writes)
                self._watch.note(self.steps, self._values, moment.position)
            elif self._is_stepped and (moment := self._watch.last_exact()):
                self._write(moment, n_writes)
            else:
                self._keep_the_last("a step or restore() was cut off, and the present state might not resume exactly")
        except _ChangedMeanwhileError:
            self._keep_the_last("another thread changed the model meanwhile, so the next step() saves")
        termination.proceed(self)

    def _may_lack_a_step(self) -> bool:
        """Whether the first `step` may be owed. A program that goes on to a second batch without one has none."""
        return self._expects_steps or self.steps > 0 or not self._watch.is_past_the_first_batch

    def _seconds_to_a_clear_state(self) -> float | None:
        return None if self._last_step() else self._watch.step_seconds if self._is_stepped else math.inf

    def _last_step(self) -> SavePoint | None:
        trains_meanwhile = self._thread is not threading.current_thread() and self._thread.is_alive()
        return None if trains_meanwhile else self._watch.last_exact()

    def _save_last_step(self) -> None:
        """After SIGTERM. One that is never stepped, such as that of the best model, saves only when it is told to."""
        if not self._is_stepped and not self._last_step():
            self._keep_the_last("after SIGTERM neither step() nor save() came")
        if not self._is_stepped or self._is_retired or self.steps == self._saved_steps:
            return
        if moment := self._last_step():
            self._write(moment, self._watch.n_writes, may_read=False)
            if self._feed is not None and self._save in (waiting := self._feed._after_item or []):
                waiting.remove(self._save)
        else:
            self._keep_the_last("after SIGTERM no step() came, and the model has changed since the last one")

    def _keep_the_last(self, reason: str) -> None:
        self._is_due = True
        kept = "".join(f" {path} stays the newest." for path in files.checkpoints_in(self._directory)[-1:])
        warnings.warn(f"No checkpoint is written: {reason}.{kept}", GpuslabWarning, stacklevel=4)

    def _write(self, moment: SavePoint, n_writes: int, may_read: bool = True) -> None:
        with self._writing():
            contents = {
                "steps": moment.steps,
                "values": {**as_json(moment.values), **self._values_set_since_the_error(moment)},
                "feed": None
                if self._feed is None or moment.position is None
                else self._feed._state_for_checkpoint(moment.position, may_read),
                "first_shapes": self._model.first_shapes,
            }
            self._take_the_directory()
            arrays = self._unchanged_arrays(moment, n_writes)
            files.write(self._directory, contents, arrays, self._claim.rank)
            self._saved_at, self._saved_steps, self._is_due = time.monotonic(), moment.steps, False
            for old in files.checkpoints_in(self._directory)[: -self._keep]:
                old.unlink(missing_ok=True)

    def _unchanged_arrays(self, moment: SavePoint, n_writes: int) -> Iterator[tuple[str, Any]]:
        yield from self._model.arrays(moment.overwritten)
        if self._watch.n_writes != n_writes:
            raise _ChangedMeanwhileError

    def _values_set_since_the_error(self, moment: SavePoint) -> dict[str, Any]:
        if self._values_at_the_error is None or self._values_at_the_error[0] is not moment:
            return {}
        then = as_json(self._values_at_the_error[1])
        return {key: value for key, value in as_json(self._values).items() if key not in then or then[key] != value}

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._is_busy = True
            with self._lock:
                yield
        finally:
            self._is_busy = False

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._locked():
                yield
        except GpuslabError:
            raise
        except OSError as error:
            message = f"A checkpoint can't be written to {self._directory}: {error}. The earlier ones are whole."
            raise WriteError(message) from error


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not hasattr(given, "get_value") else [given]
