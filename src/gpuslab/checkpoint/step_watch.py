"""Knowing which state of a run resumes exactly: the present one, the one after the last step, or none."""

from __future__ import annotations

import dataclasses
import sys
import time
import weakref
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from gpuslab.checkpoint import writes
from gpuslab.checkpoint.feed_place import FeedPlace
from gpuslab.checkpoint.model_state import ModelState, as_array
from gpuslab.checkpoint.values import is_intact, noted
from gpuslab.epochs.loop import Epochs
from gpuslab.sampling.epoch_sampler import Position

_LONGEST_PATTERN = _MOST_PATTERNS = 64
_MOST_KEPT_BYTES = 2**16  # of a variable that is copied before a write, while an epoch runs


@dataclasses.dataclass
class SavePoint:
    """A state that can be saved."""

    position: Position | None
    steps: int
    values: Any
    overwritten: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # what variables held then
    is_lost: bool = False  # a variable was written to, and not copied first
    open_range: Position | None = None  # the start of a range of `slabs` that may not have been trained to its end


class Writer(NamedTuple):
    """A function that updates some of the model's variables, or `set_value` on one of them."""

    names: tuple[str, ...]
    trains: bool  # it is one of the checkpoint's functions
    index_place: int | None  # of the feed's index among its arguments
    identity: int


class StepWatch:
    """Follows the writes to a model, and the feed. A pattern is the writers of one step, in their order."""

    def __init__(self, model: ModelState, functions: Sequence[Any], feed: Epochs[Any] | None) -> None:
        self._model, self._feed, self._place = model, feed, FeedPlace(feed)
        # By container, which a copied function shares though its variables are others.
        self._names = {variable.container: name for name, variable in model.variables.items()}
        self._writers: weakref.WeakKeyDictionary[Any, Writer] = weakref.WeakKeyDictionary()
        for function in functions:
            self._writers[function.maker] = self._described(function, trains=True)
        self._trainers = {writer for writer in self._writers.values() if writer.names}
        self._patterns: set[tuple[Writer, ...]] = set()
        self._pattern: list[Writer] = []  # so far
        self._cut_off: set[Writer] = set()  # begun, and not ended
        self._batch: Position | None = None  # the position after the batch that the pattern is of
        self._stepped_at: Position | None = None
        self._handled = self._error_at_last_batch = sys.exc_info()[1]  # a whole run may lie inside an except block
        self._began_at: float | None = None
        self.step_seconds, self.n_writes = 0.0, 0
        self._first_trained: Position | None = None
        self._n_trainings = 0
        self.is_half_restored = False
        self.note(0, {})
        writes.listen(self, model.variables.values())

    def note(self, steps: int, values: dict[str, Any], position: Position | None = None) -> None:
        """The present state is exact, and is the one to fall back on."""
        is_open = position is None and not self._place.is_known()
        open_range = self._feed._item_start if self._feed is not None and is_open else None
        self._last = SavePoint(position or self._place.position(), steps, noted(values), open_range=open_range)

    def end_step(self, steps: int, values: dict[str, Any]) -> None:
        if self._cut_off and self.is_handling_an_error():
            return
        position = self._place.position()
        self.note(steps, values)
        self._learn(self._pattern if self._batch == position else [])
        self._pattern, self._cut_off, self._stepped_at, self.is_half_restored = [], set(), position, False
        self._handled = sys.exc_info()[1]
        if self._began_at is not None:
            self.step_seconds, self._began_at = time.monotonic() - self._began_at, None

    def end_restore(self, steps: int, values: dict[str, Any]) -> None:
        self._pattern, self._cut_off, self._stepped_at = [], set(), None
        self._handled = sys.exc_info()[1]
        self.note(steps, values)
        self.is_half_restored = False

    @property
    def has_trained(self) -> bool:
        return self._n_trainings > 0

    @property
    def is_past_the_first_batch(self) -> bool:
        if self._feed is None:
            return self._n_trainings > len(self._trainers)
        return self._first_trained not in (None, self._place.position())

    def is_handling_an_error(self) -> bool:
        error = sys.exc_info()[1]
        return error not in (None, self._handled) and not isinstance(error, StopIteration)

    def last_exact(self) -> SavePoint | None:
        """The state at the last step, save or restore, if it can still be had."""
        last = self._last
        is_open = self._feed is not None and last.open_range is not None and last.open_range is self._feed._item_start
        return None if last.is_lost or is_open or self.is_half_restored or not is_intact(last.values) else last

    def present(self, steps: int, values: dict[str, Any]) -> SavePoint | None:
        """The state as it is, unless a step was cut off."""
        position, has_failed, feed = self._place.position(), self.is_handling_an_error(), self._feed
        if (self._cut_off and self._batch == position) or self.is_half_restored:  # else the loop has gone on from it
            return None
        pattern = self._pattern if self._batch == position else []
        has_trained = any(writer.trains for writer in pattern)
        if feed is None:
            is_unclear = has_failed and has_trained and len(self._trainers) > 1
            if is_unclear or (has_trained and self._is_part_of_a_step(pattern, has_failed, has_failed)):
                return None
        elif (has_failed or feed._was_left) and self._place.is_lost_in_a_range():
            return None
        elif feed._item_start is not None and position != self._stepped_at:
            if has_failed and not (has_trained and self._place.is_known()) and (pattern or not self._trainers):
                return None
            if pattern and self._is_part_of_a_step(pattern, has_failed, has_failed or feed._was_left):
                return None
            if not has_trained and self._trainers and all(self._trainers.intersection(p) for p in self._patterns):
                position = feed._item_start  # the batch was handed out, and no more
        return SavePoint(position, steps, values)

    def before_write(self, source: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> None:
        writer = self._writer(source)
        if not writer.names:
            return
        self.n_writes += 1
        if isinstance(error := sys.exc_info()[1], Exception) and not self._cut_off:
            self._handled = error  # the program answers it with a change, as in early stopping
        if hasattr(source, "maker"):  # set_value is all or nothing
            self._cut_off.add(writer)
        if not self._last.is_lost:
            self._keep_old_values(writer)
        if writer.trains:
            place = writer.index_place
            index = None if place is None else arguments[place] if place < len(arguments) else named.get("index")
            self._place.follow(writer, index)
        if (position := self._place.position()) != self._batch:
            if self._pattern and self._batch != self._stepped_at and self._batch and self._batch.batch:
                self._learn(self._pattern)  # of a batch with no step() after it
            self._batch, self._pattern = position, []
            if error is self._error_at_last_batch:  # the run goes on, so it is dealt with
                self._handled = error
            self._error_at_last_batch = error
        if len(self._pattern) < _LONGEST_PATTERN:
            self._pattern.append(writer)
        if writer.trains and self._began_at is None:
            self._began_at = time.monotonic()

    def after_write(self, source: Any) -> None:
        writer = self._writer(source)
        self._cut_off.discard(writer)
        if writer.trains and writer.names and not self.is_handling_an_error():
            self._cut_off.clear()  # the run goes on from whatever was left
            self.is_half_restored, self._n_trainings = False, self._n_trainings + 1
            self._first_trained = self._first_trained or self._batch

    def _writer(self, source: Any) -> Writer:
        if not hasattr(source, "maker"):
            return self._described(source, trains=False)
        if (writer := self._writers.get(source.maker)) is None:
            writer = self._described(source, trains=False)
            original = (each for each in self._trainers if set(each.names) == set(writer.names))  # if it is a copy
            writer = self._writers[source.maker] = next(original, writer)
        return writer

    def _described(self, source: Any, trains: bool) -> Writer:
        names = tuple(self._names[each] for each in writes.containers_written_by(source) if each in self._names)
        inputs, index = source.maker.inputs if hasattr(source, "maker") else (), getattr(self._feed, "index", None)
        place = next((k for k, each in enumerate(inputs) if each.variable is index), None)
        return Writer(names, trains, place, id(getattr(source, "maker", source)))

    def _keep_old_values(self, writer: Writer) -> None:
        """Copy where that costs little: once an epoch or a call of `steps`, or a learning rate."""
        last, feed = self._last, self._feed
        is_between_loops = feed is not None and (
            feed._item_start is None
            if feed._is_stepping
            else last.position and feed._position == Position(last.position.epoch + 1)
        )
        for name in writer.names:
            variable = self._model.variables[name]
            held = variable.container.storage[0]
            is_small = isinstance(held, (np.ndarray, np.generic)) and held.nbytes <= _MOST_KEPT_BYTES
            if name in last.overwritten or self._model.has_become_data(name):
                continue
            if self.is_half_restored or not (is_between_loops or (is_small and not writer.trains)):
                last.is_lost, last.overwritten = True, {}
                return
            last.overwritten[name] = np.array(as_array(variable))

    def _learn(self, pattern: list[Writer]) -> None:
        if len(self._patterns) < _MOST_PATTERNS:
            self._patterns.add(tuple(pattern))

    def _is_part_of_a_step(self, so_far: list[Writer], has_failed: bool, was_left: bool) -> bool:
        """Whether earlier steps went on from here. A program that chose this moment is trusted more than an error."""
        done = tuple(so_far)
        if not self._patterns:
            return was_left and bool(self._trainers & set(done)) and not self._trainers <= set(done)
        rests = [set(pattern[len(done) :]) for pattern in self._patterns if pattern[: len(done)] == done]
        if done in self._patterns:  # some steps end here, and others don't
            return has_failed and any(rest & self._trainers for rest in rests)
        if has_failed:
            return any(rests)
        if was_left:
            return any(rest & self._trainers for rest in rests)
        return bool(self._trainers & set(done)) and any(rest & self._trainers - set(done) for rest in rests)
