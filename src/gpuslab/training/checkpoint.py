"""`gpuslab.Checkpoint`."""

from __future__ import annotations

import json
import numbers
import os
import time
import warnings
from pathlib import Path
from typing import Any, Iterable

from filelock import FileLock

from gpuslab.common.arguments import whole_number
from gpuslab.errors import ArgumentError, GpuslabWarning, UnreadableError, WriteError, WrongTypeError, warn_once
from gpuslab.loader.epochs import Epochs
from gpuslab.training import checkpoint_files
from gpuslab.training.model_state import ModelState
from gpuslab.training.termination import termination


class Checkpoint:
    """Saves and restores a run: every shared variable that the functions update, and the feed's position.

    Args:
        directory: Where the checkpoints of this one run go.
        functions: The compiled training functions.
        feed: The `Feed` or `batches` that they train on.
        every_steps, every_seconds: When `step` saves. It also saves after SIGTERM, and then ends the process.
        extra: Other shared variables, such as a learning rate.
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
            raise WrongTypeError(f"feed must be a gpuslab.Feed or gpuslab.batches, not a {type(feed).__name__}.")
        if every_seconds is not None and not (isinstance(every_seconds, numbers.Real) and every_seconds >= 0):
            raise ArgumentError(f"every_seconds={every_seconds!r} must be a number from 0.")
        self._every_steps = None if every_steps is None else whole_number(every_steps, "every_steps", 1)
        self._every_seconds = every_seconds
        self._keep = whole_number(keep, "keep", 1)
        self._model = ModelState(_listed(functions), _listed(extra))
        self._feed = feed
        self._directory = Path(directory).expanduser().absolute()
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self._directory / ".lock")
            with self._lock:  # fails now, not at the first save, if the directory can't be written to
                self._not_restored = checkpoint_files.checkpoints_in(self._directory)
        except OSError as error:
            raise WriteError(f"Checkpoints can't be kept in {self._directory}: {error}. Choose another.") from error
        self.values: dict[str, Any] = {}
        self.steps = 0
        self._saved_at = time.monotonic()
        self._is_stepped = False
        termination.hold_for(self)

    def restore(self) -> bool:
        """Go on from the newest whole checkpoint. Gives False, and does nothing, where there is none yet."""
        with self._lock:
            damaged: dict[Path, Exception] = {}
            for path in reversed(checkpoint_files.checkpoints_in(self._directory)):
                try:
                    self._load(path)
                except checkpoint_files.DamagedError as error:
                    damaged[path] = error
                    continue
                for other, reason in damaged.items():
                    other.rename(other.with_suffix(".damaged"))  # or it would count as one of those kept
                    warnings.warn(f"{reason}. Going on from {path.name}.", GpuslabWarning, stacklevel=2)
                return True
        if damaged:
            reasons = "; ".join(map(str, damaged.values()))
            raise UnreadableError(f"No checkpoint is whole: {reasons}. To start anew, use another directory.")
        return False

    def _load(self, path: Path) -> None:
        """Changes nothing unless all of it fits."""
        manifest, arrays = checkpoint_files.read(path)
        self._model.require_match(arrays, str(path))
        if self._feed is not None:
            if manifest["feed"] is None:
                raise ArgumentError(f"{path} was saved without a feed. Restore it without one.")
            self._feed.load_state_dict(manifest["feed"])
        self._model.load(arrays)
        self.values.update(manifest["values"])
        self.steps, self._saved_at, self._not_restored = manifest["steps"], time.monotonic(), []

    def step(self) -> None:
        """Call it after each training step."""
        self.steps, self._is_stepped = self.steps + 1, True
        if (
            termination.requested_at is not None
            or (self._every_steps and self.steps % self._every_steps == 0)
            or (self._every_seconds is not None and time.monotonic() - self._saved_at >= self._every_seconds)
        ):
            self.save()

    def save(self) -> None:
        """Write a checkpoint now, or inside a range of `feed.slabs()` when the next range is asked for."""
        if self._feed is None:
            self._save()
        else:
            self._feed._when_served(self._save)

    def _save(self) -> None:
        self._write()
        is_the_runs = self._is_stepped or not any(other._is_stepped for other in termination.owners)
        if termination.requested_at is not None and is_the_runs:
            termination.proceed()

    def _write(self) -> None:
        contents = {
            "steps": self.steps,
            "values": _as_json(self.values),
            "feed": None if self._feed is None else self._feed.state_dict(),
        }
        if self._not_restored:
            message = f"{self._directory} holds checkpoints of an earlier run, and restore() wasn't called. They stay."
            warn_once(message, about=message)
        try:
            with self._lock:
                checkpoint_files.write(self._directory, contents, self._model.arrays())
                for old in checkpoint_files.checkpoints_in(self._directory)[: -self._keep]:
                    if old not in self._not_restored:
                        old.unlink()
        except OSError as error:
            message = f"A checkpoint can't be written to {self._directory}: {error}. The earlier ones are whole."
            raise WriteError(message) from error
        self._saved_at = time.monotonic()


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not hasattr(given, "get_value") else [given]


def _as_json(values: dict[str, Any]) -> Any:
    try:
        return json.loads(json.dumps(values, default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise WrongTypeError(f"checkpoint.values must hold JSON values or NumPy's: {error}") from error
