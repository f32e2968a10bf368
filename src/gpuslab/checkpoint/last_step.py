"""The rule that tells whether a run is still as it was at its last `step()`.

It is, if the feed has handed out no batch since. An update in place leaves no trace, so without a feed nothing tells.
"""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from gpuslab.checkpoint.files import Json, as_json
from gpuslab.checkpoint.model_state import ModelState
from gpuslab.epochs.loop import Epochs
from gpuslab.sampling.epoch_sampler import Position


def has_moved(feed: Epochs[Any], position: Position) -> bool:
    """Whether the feed has handed out a batch since it was at this position."""
    return _next_batch(feed, position) != _next_batch(feed, feed._position)


def _next_batch(feed: Epochs[Any], position: Position) -> Position:
    return Position(position.epoch + 1) if position.batch >= feed._sampler.n_batches(position) else position


def _ends_its_loop(feed: Epochs[Any]) -> bool:
    """Whether the present batch is the last of its epoch, or of its `feed.steps(n)`."""
    if feed._is_stepping:
        return feed._is_last_of_steps and feed._item_start is not None
    return _next_batch(feed, feed._position).batch == 0


class LastStep:
    """A run's state at a `step()`, for saving it later.

    The code after a loop, such as a validation, belongs to no step, so what it changes must not be saved. A loop's last
    step keeps the small things, and a checksum of the rest: a copy of the model might not fit the RAM.

    Attributes:
        settings: What the small variables that no function updates held then, if the step was its loop's last.
    """

    def __init__(self, feed: Epochs[Any], model: ModelState, values: Json) -> None:
        self._feed, self._model = feed, model
        self.position = feed._settled(feed._position)
        self.settings: Mapping[str, np.ndarray] = {}
        self._checksum: int | None = None
        self._has_changed = False
        self._values: Json | None = None
        self._error: BaseException | None = None
        self._values_at_error: Json = {}
        self._is_last_of_its_loop = _ends_its_loop(feed)
        self.note_state(values)

    def note_state(self, values: Json) -> None:
        """Take the present state as the step's."""
        if self._is_last_of_its_loop:
            self.settings = self._model.copy_settings()
            self._checksum, self._has_changed = self._model.checksum(self.settings), False
            self._values = as_json(values)

    def obstacle(self) -> str | None:
        """The reason why this state can no longer be saved, if there is one."""
        if has_moved(self._feed, self.position):
            return "the feed has handed out a batch since the last step()"
        if self._checksum is not None and not self._has_changed:  # SIGTERM asks again and again
            self._has_changed = self._checksum != self._model.checksum(self.settings)
        return "the model has changed since the loop's last step()" if self._has_changed else None

    def note_handler(self, error: BaseException, values: Json) -> None:
        """Remember the values as this error's `except` block finds them."""
        if self._values is not None and error is not self._error:
            self._error, self._values_at_error = error, as_json(values)

    def values(self, present: Json, error: BaseException | None) -> Json:
        """The values to save: the step's, with what the `except` block of this error has set."""
        if self._values is None:
            return present
        if error is None or error is not self._error:
            return self._values
        found = self._values_at_error
        changed = {key: value for key, value in as_json(present).items() if key not in found or found[key] != value}
        return {**self._values, **changed}
