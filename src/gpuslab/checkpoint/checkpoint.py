"""`gpuslab.Checkpoint`: when a run is saved, and which state of it."""

from __future__ import annotations

import contextlib
import numbers
import os
import sys
import time
import warnings
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, Iterator, Mapping, cast

import numpy as np

from gpuslab.checkpoint import files
from gpuslab.checkpoint.directory_lock import DirectoryLock, Member
from gpuslab.checkpoint.last_step import LastStep, has_moved
from gpuslab.checkpoint.model_state import CompiledFunction, ModelState, listed
from gpuslab.checkpoint.roles import SharedVariable
from gpuslab.checkpoint.termination import termination
from gpuslab.common.arguments import kind_of, whole_number
from gpuslab.epochs.loop import Epochs
from gpuslab.errors import ArgumentError, GpuslabError, GpuslabWarning, WriteError, WrongTypeError
from gpuslab.sampling.epoch_sampler import Position

if TYPE_CHECKING:
    from gpuslab.graph.feed.feed import Feed

_DEFAULT_SECONDS = 600
_NO_POSITION = Position()  # of a run without a feed

# A notebook may keep a directory's earlier checkpoint alive, whose state SIGTERM must not save as the newest.
_stepped_last: weakref.WeakValueDictionary[Path, Checkpoint] = weakref.WeakValueDictionary()


class _NotExactError(Exception):
    """The state at hand might not resume exactly. The message gives the reason."""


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
        functions: CompiledFunction | Iterable[CompiledFunction],
        feed: Epochs[Any] | None = None,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        extra: SharedVariable | Iterable[SharedVariable] = (),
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
        self._model = ModelState(listed(functions), listed(extra))
        self._feed, self._member = feed, Member.of(feed)
        self._directory = Path(directory).expanduser().absolute()
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._lock = DirectoryLock.of(self._directory)  # fails now, not at the first save, if it is read-only
            self._there_at_first = files.checkpoints_in(self._directory)
        except OSError as error:
            raise WriteError(f"Checkpoints can't be kept in {self._directory}: {error}. Choose another.") from error
        self._there_at_restore: list[Path] = []
        self._values: files.Json = {}
        self.steps = 0
        self._last_step: LastStep | None = None
        self._has_claimed = self._is_stepped = self._is_busy = False
        self._mark_whole()
        self._mark_saved(self._position())
        termination.hold_for(self)

    @property
    def values(self) -> dict[str, Any]:
        if self._last_step and (error := self._new_error()):
            self._last_step.note_handler(error, self._values)
        return self._values

    @values.setter
    def values(self, values: dict[str, Any]) -> None:
        self._values = values

    def restore(self) -> bool:
        """Go on from the newest whole checkpoint. Gives False, and does nothing, where there is none yet."""
        if self._feed is not None:
            self._feed._note_first_fingerprints()
        if (newest := files.newest_whole(self._directory)) is None:
            return False
        self._load(newest.path, newest.manifest, newest.arrays)
        for path in newest.damaged:
            if not self._lock.is_held_elsewhere():
                files.set_aside(path)
        newest.warn_of_damage()
        self._there_at_restore = newest.there
        return True

    def _load(self, path: Path, manifest: files.Json, arrays: Mapping[str, np.ndarray]) -> None:
        """Load one checkpoint. The model and the feed stay as they are unless all of it fits."""
        self._model.require_match(arrays, manifest["first_shapes"], str(path))
        if self._feed is not None and manifest["feed"] is None:
            raise ArgumentError(f"{path} was saved without a feed. Restore it without one.")
        # A run whose restore() is cut off counts as one that hasn't restored, and so can't save.
        self._last_step, self._has_claimed, self._there_at_restore = None, False, []
        self._there_at_first.append(path)
        if self._feed is not None:
            self._feed.load_state_dict(manifest["feed"])
        self._model.load(arrays)
        self._model.forget_cut_off_calls()
        self._values.update(manifest["values"])
        self.steps = manifest["steps"]
        self._mark_whole()
        self._mark_saved(self._position())

    def step(self) -> None:
        """Count a step, and save if that is due. Call it when all work on a batch is done.

        The first call fails if the directory is another run's.
        """
        self._expects_steps, self._last_step = True, None
        if _stepped_last.get(self._directory) is not self or not self._has_claimed:
            with self._writing():
                self._claim_directory()
            if self._feed is not None:
                self._feed.state_dict()  # reads the data's fingerprint, which a signal's handler must not wait for
            _stepped_last[self._directory] = self
        if not self._new_error():
            self._model.forget_cut_off_calls()  # the run has gone on from whatever they left
        if not self._is_stepped and self._feed is not None and self._feed._item_start is not None:
            self._is_due |= self._saved_position is self._position()  # that save took this batch as trained on
        self.steps, self._is_stepped, self._known_error = self.steps + 1, True, sys.exc_info()[1]
        if self._feed is not None and self._feed._after_item is not None:  # inside a range of `slabs`
            cast("Feed", self._feed)._at_range_end.add(self._end_step)
        else:
            self._end_step()
        if (
            self._is_due
            or termination.waits_for(self)
            or (self._every_steps and self.steps % self._every_steps == 0)
            or (self._every_seconds is not None and time.monotonic() - self._saved_at >= self._every_seconds)
        ):
            self.save()

    def _end_step(self) -> None:
        follows_a_batch = self._position() is not self._whole_at  # or the feed doesn't tell when a step begins
        self._mark_whole()
        if self._feed is not None and follows_a_batch:
            self._last_step = LastStep(self._feed, self._model, self._values)

    def save(self) -> None:
        """Write a checkpoint now, or inside a range of `feed.slabs()` when the next range is asked for.

        In an `except` block it holds the state of the last `step`, if the feed has handed out no batch since. Where
        the run may be in the middle of a step, it warns and writes nothing, and the next `step` saves.
        """
        if self._feed is None or self._new_error():
            self._save()
        else:
            self._feed._when_served(self._save)

    def _save(self) -> None:
        try:
            if self._new_error():
                self._write_last_step(may_read=True)
            else:
                self._write_present()
        except _NotExactError as reason:
            self._keep_the_last(str(reason))
        else:
            termination.proceed(self)

    def _save_before_exit(self, is_last_chance: bool) -> bool:
        is_replaced = self._is_stepped and _stepped_last.get(self._directory) is not self
        if is_replaced or (self._feed is not None and self._is_at(self._saved_steps, self._saved_position)):
            return True
        try:
            self._write_last_step(may_read=False)
        except _NotExactError as reason:
            if is_last_chance:
                self._keep_the_last(f"SIGTERM can't wait longer, and {reason}")
            return False
        return True

    def _write_present(self) -> None:
        feed = self._feed
        if feed is not None and feed._item_start is not None and feed._position is not self._whole_at:
            if feed._position.batch - feed._item_start.batch > 1:
                raise _NotExactError("a loop over slabs() was left inside a range. Save a range before you leave")
            if self._expects_steps or self.steps:  # else save() is the program's only word that a batch is done
                raise _NotExactError("the feed's last batch has had no step() yet. Call step() before save() or break")
        self._write(_NO_POSITION if feed is None else feed._resuming_at(), self._values, {}, may_read=True)
        if self._position() is not self._whole_at:
            self._mark_whole()
        elif last := self._last_step:
            self._last_step = None  # in case this is interrupted
            last.note_state(self._values)  # or a later save of that step would undo this one
            self._last_step = last

    def _write_last_step(self, may_read: bool) -> None:
        if self._feed is None:
            raise _NotExactError("without a feed, nothing tells whether a step is under way")
        if (last := self._last_step) is None:
            raise _NotExactError("the latest work on the model hasn't ended with a step() on a batch of the feed")
        if obstacle := last.obstacle():
            raise _NotExactError(obstacle)
        self._write(last.position, last.values(self._values, self._new_error()), last.settings, may_read)

    def _write(self, position: Position, values: files.Json, instead: Mapping[str, np.ndarray], may_read: bool) -> None:
        """Write the model, with the arrays `instead` in place of those variables' own."""
        if self._is_busy:
            raise _NotExactError("another save is under way")
        with self._writing():
            contents: files.Json = {
                "steps": self.steps,
                "values": files.as_json(values),
                "feed": None if self._feed is None else self._feed._state_for_checkpoint(position, may_read),
                "first_shapes": self._model.first_shapes,
                "roles": self._model.roles,
            }
            self._claim_directory()
            arrays = self._whole_arrays(instead, contents["steps"], position)
            files.write(self._directory, contents, arrays, self._member.rank)
            self._mark_saved(position)
            files.prune(self._directory, self._keep)

    def _whole_arrays(
        self, instead: Mapping[str, np.ndarray], steps: int, position: Position
    ) -> Iterator[tuple[str, np.ndarray]]:
        """The model's arrays, ending in an error unless all of them are of this step."""
        if self._model.has_unfinished_call():
            raise _NotExactError("a call of a training function hasn't returned, so its updates may be half done")
        yield from self._model.arrays(instead)
        if self._model.has_unfinished_call() or not self._is_at(steps, position):
            raise _NotExactError("another thread has trained meanwhile")

    def _keep_the_last(self, reason: str) -> None:
        """Warn that nothing is written, and have the next `step` save."""
        self._is_due = True
        kept = "".join(f" {path} stays the newest." for path in files.checkpoints_in(self._directory)[-1:])
        warnings.warn(f"No checkpoint is written: {reason}.{kept}", GpuslabWarning, stacklevel=4)

    def _claim_directory(self) -> None:
        """Take the lock, unless a new checkpoint would hide another run's from the next run, and then prune them."""
        self._lock = DirectoryLock.of(self._directory)  # another, if the directory was deleted and made again
        there = files.checkpoints_in(self._directory)
        if self._member.world > 1:  # those that have appeared since are the other ranks'
            there = [path for path in there if path in self._there_at_first]
        if not self._has_claimed and (unrestored := [path for path in there if path not in self._there_at_restore]):
            if self._member.world == 1 and self._lock.is_held_elsewhere():
                raise WriteError(self._lock.refusal())
            raise WriteError(
                f"{self._directory} holds checkpoints that this run hasn't restored, up to {unrestored[-1].name}. "
                "Call restore() before training, or use another directory."
            )
        self._lock.take(self._member)
        self._has_claimed = True

    def _position(self) -> Position:
        """The feed's position, which is a new object after each batch."""
        return _NO_POSITION if self._feed is None else self._feed._position

    def _is_at(self, steps: int, position: Position) -> bool:
        """Whether there has been neither a step nor a batch since this state."""
        return self.steps == steps and (self._feed is None or not has_moved(self._feed, position))

    def _mark_whole(self) -> None:
        """Note that no step is under way, and that an error in flight is no news: a run may lie in an `except`."""
        self._last_step, self._whole_at, self._known_error = None, self._position(), sys.exc_info()[1]

    def _mark_saved(self, position: Position) -> None:
        self._saved_steps, self._saved_position = self.steps, position
        self._saved_at, self._is_due = time.monotonic(), False

    def _new_error(self) -> BaseException | None:
        """The exception that the caller is handling, if it may have cut a step off."""
        error = sys.exc_info()[1]
        return None if error is self._known_error or isinstance(error, StopIteration) else error

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._is_busy = True
            yield
        except GpuslabError:
            raise
        except OSError as error:
            message = f"A checkpoint can't be written to {self._directory}: {error}. The earlier ones are whole."
            raise WriteError(message) from error
        finally:
            self._is_busy = False
