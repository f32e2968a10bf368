"""What `batches` and `Feed` share: the arguments, the position in the epochs, and the life of the readers."""

from __future__ import annotations

import contextlib
import math
import sys
import time
import weakref
from functools import lru_cache, partial
from typing import Any, Callable, Generic, Iterator, Mapping, Protocol, Sequence, TypeVar

from gpuslab.array.opening import open_view
from gpuslab.array.sequences import Sequences
from gpuslab.columns.column import Column
from gpuslab.columns.kinds import column_of
from gpuslab.common import counters
from gpuslab.common.arguments import unnamed_in_errors, whole_number
from gpuslab.common.shown import ReprMixin
from gpuslab.epochs import state
from gpuslab.epochs.changes import ChangeGuard
from gpuslab.epochs.fingerprints import Fingerprint
from gpuslab.epochs.reads import apply_transform, require_shuffle_fits
from gpuslab.epochs.samplers import choose_sampler
from gpuslab.errors import ArgumentError, RowIndexError, WrongTypeError, warn_once
from gpuslab.io import workers
from gpuslab.io.prefetcher import Batch
from gpuslab.sampling.crops import RandomCrop, cropped_shape
from gpuslab.sampling.epoch_sampler import Position
from gpuslab.sources.opening.shard_order import require_same_shard_order
from gpuslab.sources.options import for_several_arrays

Item = TypeVar("Item")
Self = TypeVar("Self", bound="Epochs")


class Reader(Protocol):
    """A prefetcher, or something that owns one."""

    @property
    def is_abandoned(self) -> bool: ...

    def close(self) -> None: ...


@unnamed_in_errors
class Epochs(Generic[Item], ReprMixin):
    """Each pass of a `for` loop is the next epoch, or the rest of one that was left early.

    Args:
        arrays: Paths, arrays, results of `open` or `load`, or slices of those, all with the same number of rows. A
            result of `sequences` is served as two arrays: the padded batch and its mask.
        batch_size: Rows in a batch, for each rank.
        max_tokens: For sequences, the most rows times padded length in a batch. With it, `batch_size` is optional.
        time_major: Sequences and their masks have time as their first axis, as `theano.scan` wants it.
        shuffle: True reads blocks in random order and mixes their rows in a shuffle buffer. "full" is a true
            permutation at any size, and slow on disk. False keeps the stored order.
        seed: With the epoch, it fixes the order on every machine.
        drop_last: Leave out an epoch's short last batch.
        shard: (rank, world), or "auto" to ask MPI, Slurm or torchrun. Each rank gets, and reads, its own rows.
        equal_shards: True gives all ranks the same number of rows, and leaves a few out of each epoch. False gives
            every row to exactly one rank, as an evaluation needs.
        rows: Row numbers, which may repeat, or a mask. An epoch is these rows only.
        weights: A number from 0 for each row of the arrays. Each epoch draws its rows by them anew, with replacement.
        epoch_size: The rows of an epoch, for all ranks together. Without weights, the rows take turns.
        transform: Called on the worker threads as `transform(*arrays, rng)` for each batch, with a NumPy generator
            that depends on seed, epoch, rank and batch. It returns the arrays to serve, with the same number of rows.
        augment: A `RandomCrop` of the first array, after any transform. It depends on seed, epoch, rank and position.
        block_rows, window_rows: The shuffle's sizes. They default from the storage's layout.
        progress: Show a progress bar: True, False, or "auto" for only on a terminal or in Jupyter.
        unpack: As for `open`, but True leaves the arrays that declare nothing as they are.
        storage_options: For fsspec, for those arrays that are URLs.
    """

    _augment: RandomCrop | None = None  # as in older pickles
    # For checkpoints: where the item began that no loop has come back from, and whether its loop was left.
    _item_start: Position | None = None
    _was_left = False
    _epoch_told_at: Position | None = None
    _is_stepping = False  # whether the latest loop is one of `steps`
    _is_last_of_steps = False  # whether the latest item is the last that a call of `steps` gives
    _took_one_item = False  # whether the latest loop was left at its first item, as `next(iter(...))` leaves it

    def __init__(
        self,
        *arrays: Any,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        time_major: bool = False,
        shuffle: bool | str = True,
        seed: int = 0,
        drop_last: bool = False,
        shard: tuple[int, int] | str | None = None,
        equal_shards: bool = True,
        rows: object = None,
        weights: object = None,
        epoch_size: int | None = None,
        transform: Callable[..., object] | None = None,
        augment: RandomCrop | None = None,
        block_rows: int | None = None,
        window_rows: int | None = None,
        progress: bool | str = "auto",
        unpack: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if progress not in (True, False, "auto"):
            raise ArgumentError(f"progress={progress!r} is not one of True, False and 'auto'.")
        if transform is not None and not callable(transform):
            raise ArgumentError(f"transform={transform!r} must be a function of the batch's arrays and a generator.")
        if augment is not None and not isinstance(augment, RandomCrop):
            raise ArgumentError(f"augment={augment!r} must be a gpuslab.RandomCrop. Pass a function as transform=.")
        if augment and any(isinstance(array, Sequences) for array in arrays):
            raise ArgumentError("augment= is for images, and not for batches with sequences. Leave it out.")
        if any(hasattr(array, "set_value") and not hasattr(array, "_view") for array in arrays):
            raise WrongTypeError("A feed can't follow a plain shared variable. Pass its get_value(), or use load.")
        options: dict[str, Any] = {"unpack": for_several_arrays(unpack), "storage_options": storage_options}
        self._columns: Sequence[Column] = [
            a._column if isinstance(a, Sequences) else column_of(open_view(a, **options)) for a in arrays
        ]
        require_same_shard_order(column.view for column in self._columns if column.view)
        self._variables = {k: array for k, array in enumerate(arrays) if hasattr(array, "set_value")}
        if (max_tokens is not None or time_major) and not any(isinstance(array, Sequences) for array in arrays):
            raise ArgumentError("max_tokens= and time_major= are for sequences. Pass a result of gpuslab.sequences.")
        max_tokens = None if max_tokens is None else whole_number(max_tokens, "max_tokens", 1)
        self._sampler = choose_sampler(
            self._columns,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            shard=shard,
            equal_shards=equal_shards,
            rows=rows,
            weights=weights,
            storage_options=storage_options,
            epoch_size=epoch_size,
            batch_size=batch_size,
            max_tokens=max_tokens,
            block_rows=block_rows,
            window_rows=window_rows,
        )
        shuffle = "full" if shuffle == "full" else bool(shuffle)
        self._position = Position()
        self._handed_out: Position | None = None  # the position, while a loop and not a state has set it
        require_shuffle_fits(self._columns, self._sampler, self._position)
        if augment and not transform:
            cropped_shape(augment, self._columns[0].buffer_shape(0, range(0))[1:])
        self._transform, self._augment = transform, augment
        self._time_major = bool(time_major)
        self._progress = progress
        self._settings = state.settings_of(self._sampler, shuffle, max_tokens, self._columns, augment)
        self._given_sizes = [
            name for name, size in (("block_rows", block_rows), ("window_rows", window_rows)) if size is not None
        ]
        self._arrays = list(map(state.describe, self._columns))
        self._fingerprints = list(map(Fingerprint, self._columns))
        self._is_closed = False
        self._loops = 0
        self._after_item: list[Callable[[], None]] | None = None  # a list while several batches are out at once
        self._own_readers()
        self._set_up(arrays)

    def _own_readers(self) -> None:
        self._changes = ChangeGuard(self._columns, self._sampler)
        self._readers: list[Reader] = []  # at most one; a list, so that the finalizer can see it
        weakref.finalize(self, _stop, self._readers).atexit = False

    def _set_up(self, arrays: tuple[Any, ...]) -> None:
        """A subclass's part of the construction, so that it needn't repeat the arguments."""

    @property
    def epoch(self) -> int:
        """The number of epochs finished. It advances when a loop is done with an epoch's last batch."""
        if not self._was_left:
            self._epoch_told_at = self._position
        return self._resuming_at().epoch

    def __iter__(self) -> Iterator[Item]:
        # With the last loop still open, `while feed.epoch < n` was told of an epoch that an empty loop must end.
        if self._epoch_told_at is self._position and not self._was_left:
            self._handed_out = None
        return self._pass(self._take)

    def steps(self, n: int | None = None) -> Iterator[Item]:
        """The next `n` batches, across the ends of epochs. Without `n` it never ends.

        They are those that plain loops give. Reading goes on at an epoch's end, and from one call to the next.

        >>> [len(x) for x, in gpuslab.batches(np.arange(10), batch_size=4).steps(5)]
        [4, 4, 2, 4, 4]
        """
        return self._pass(self._take, math.inf if n is None else whole_number(n, "n", 0))

    def __len__(self) -> int:
        """The batches in a whole epoch, on this rank."""
        return self._sampler.n_batches(Position())

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, fit for JSON. Any rank's state serves for all ranks."""
        return self._state_at(self._resuming_at())

    def _state_at(self, position: Position, may_read: bool = True) -> dict[str, Any]:
        self._follow_set_value()
        arrays = [
            {**array, "fingerprint": each.value(may_read)} for array, each in zip(self._arrays, self._fingerprints)
        ]
        return state.saved(self._sampler, self._settled(position), self._settings, arrays)

    def _state_for_checkpoint(self, position: Position, may_read: bool) -> dict[str, Any]:
        """A state that also knows the data as it first was, since a restarted program has lost its changes in place."""
        saved = self._state_at(position, may_read)
        for array, each in zip(saved["arrays"], self._fingerprints):
            array["first_fingerprint"] = each.first
        return saved

    def _note_first_fingerprints(self) -> None:
        for column, each in zip(self._columns, self._fingerprints):
            if column.is_borrowed and each.first is None:
                each.value()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Go on from a saved position, also with another number of ranks. Reads none of the batches before it."""
        self._require_open()
        blocking = self._sampler.order.blocking
        settings = {**self._settings, **{name: getattr(blocking, name) for name in self._given_sizes}}
        columns = [
            column_of(self._variables[k]._view) if k in self._variables else c for k, c in enumerate(self._columns)
        ]
        sampler, position = state.restored(saved, self._sampler, settings, columns)
        require_shuffle_fits(self._columns, sampler, position)
        self._forget()
        self._sampler, self._position, self._item_start = sampler, position, None
        self._is_stepping = self._took_one_item = False
        self._loops += 1

    def close(self) -> None:
        """Stop the readers, and let go of memory and files. `state_dict` still works."""
        self._is_closed = True
        self._loops += 1
        self._forget()
        self._follow_set_value()
        for each in self._fingerprints:
            each.close()
        workers.dismiss()
        self._columns, self._variables, self._changes = [], {}, ChangeGuard([], self._sampler)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shapes = ", ".join(f"{array['dtype']} {array['shape']}" for array in self._arrays)
        position = f"epoch {self._position.epoch}, batch {self._position.batch} of {len(self)}"
        return f"<gpuslab {type(self).__name__} of {shapes}: {position}>"

    def _take(self) -> tuple[Item, int]:
        """What comes at the present position, and how many batches that is."""
        raise NotImplementedError

    def _pass(self, take: Callable[[], tuple[Item, int]], n_steps: float | None = None) -> Iterator[Item]:
        """One loop: the rest of the epoch, or `n_steps` items from any epochs."""
        follows_one_item = self._took_one_item
        self._begin_loop(is_stepping=n_steps is not None)
        loop, start, n_taken = self._loops, self._position, 0
        last, rows_before = self._sampler.n_batches(start), self._sampler.rows_before(start)
        progress = self._progress_bar(rows_before(min(start.batch, last)), rows_before(last), n_steps)
        try:
            while n_taken != n_steps and (done := self._position.batch) < last:
                self._require_same_data()
                item, n_batches = take()
                self._item_start, n_taken = self._position, n_taken + 1
                self._is_last_of_steps = n_taken == n_steps
                self._position = self._handed_out = Position(start.epoch, done + n_batches, start.earlier)
                if progress:
                    progress.advance(1 if n_steps else rows_before(done + n_batches) - rows_before(done))
                self._after_item = [] if n_batches > 1 else None
                yield item
                del item
                if loop != self._loops:
                    raise ArgumentError("This loop was overtaken by another, by load_state_dict or by close.")
                waiting, self._after_item, self._item_start = self._after_item, None, None
                for call in waiting or ():
                    call()
                if n_steps and self._position.batch == last:
                    self._end_epoch()
                    self._look_for_changes()
                    start, last = self._position, len(self)
        except BaseException as error:
            if loop == self._loops:
                self._was_left, self._took_one_item = True, n_taken == 1 and isinstance(error, GeneratorExit)
                # One `next(iter(...))` is a look, which should hold no memory. Two in a row are a program that takes
                # its batches that way, and would read a shuffle buffer for each. Idle threads end by themselves.
                if not (follows_one_item and self._took_one_item):
                    _stop(self._readers)
            raise
        finally:
            if self._after_item:
                warn_once("A loop over slabs() was left before a save that was due, which is left out.", about="saves")
            self._after_item = None
            if progress:
                progress.close()
        if n_steps is None:
            self._end_epoch()

    def _begin_loop(self, is_stepping: bool) -> None:
        self._require_open()
        self._require_same_data()
        self._look_for_changes()
        self._is_stepping |= is_stepping
        if self._after_the_loop() is not self._position:
            self._end_epoch()
        self._loops += 1
        self._item_start, self._was_left, self._took_one_item, self._is_stepping = None, False, False, is_stepping

    def _look_for_changes(self) -> None:
        if self._changes.begin_loop():
            self._forget()

    def _settled(self, position: Position) -> Position:
        """The position, or under `steps` the next epoch's start once the last batch is out."""
        is_over = self._is_stepping and position.batch >= self._sampler.n_batches(position)
        return Position(position.epoch + 1) if is_over else position

    def _resuming_at(self) -> Position:
        return self._after_the_loop() if self._was_left else self._position

    def _after_the_loop(self) -> Position:
        """The position once the loop is gone. One that took the last batch, as `zip` does, has ended the epoch."""
        position = self._position
        took_the_last = position is self._handed_out and position.batch >= self._sampler.n_batches(position)
        return Position(position.epoch + 1) if took_the_last else self._settled(position)

    def _last_epoch_to_read(self) -> int:
        """The last epoch that is read ahead in full. The next may never come, so one request of it is read at most."""
        return sys.maxsize if self._is_stepping else self._position.epoch

    def _end_epoch(self) -> None:
        self._position = Position(self._position.epoch + 1)

    def _when_served(self, call: Callable[[], None]) -> None:
        """Call `call` once the position is true: inside a range of `slabs`, that is ahead of the batches trained on."""
        if self._after_item is None:
            call()
        elif call not in self._after_item:
            self._after_item.append(call)

    def _progress_bar(self, rows_done: int, n_rows: int, n_steps: float | None) -> _Progress | None:
        if not self._progress:
            return None
        if n_steps is None:
            return _Progress(f"epoch {self.epoch}", "rows", rows_done, n_rows, self._progress == "auto")
        return _Progress("steps", "batches", 0, None if n_steps == math.inf else int(n_steps), self._progress == "auto")

    def _reader(self, start: Callable[[], Any]) -> Any:
        """The running reader, or a new one from the present position."""
        if self._readers and self._readers[0].is_abandoned:
            self._readers.pop().close()
        if not self._readers:
            self._readers.append(start())
        return self._readers[0]

    def _finisher(self) -> Callable[[Batch], None] | None:
        return self._transform and partial(apply_transform, self._transform, self._sampler, self._time_major)

    def _forget(self) -> None:
        """Drop all that was read ahead."""
        _stop(self._readers)

    def _require_same_data(self) -> None:
        for k, variable in self._variables.items():
            if variable._view is not self._columns[k].view:
                raise ArgumentError(f"{variable} was given other data with set_value. Make a new feed for that.")

    def _follow_set_value(self) -> None:
        """Point the fingerprints at data that `set_value` swapped in, if it has the same shape."""
        for k, variable in self._variables.items():
            with contextlib.suppress(RowIndexError):  # a slice of columns that are gone
                if variable._view is not self._columns[k].view and variable._view.shape == self._columns[k].shape:
                    self._fingerprints[k].follow(variable._view)

    def _require_open(self) -> None:
        if self._is_closed:
            raise ArgumentError("This feed is closed. Make a new one, and give it this one's state_dict().")


def _stop(readers: list[Reader]) -> None:
    if readers:
        readers.pop().close()
        workers.dismiss()


@lru_cache(maxsize=None)
def _bar_class() -> type:
    from tqdm.auto import tqdm  # takes half as long as importing NumPy

    return type("Bar", (tqdm,), {"monitor_interval": 0})  # or tqdm starts a thread that outlives the bar


class _Progress:
    """A loop's progress bar."""

    def __init__(self, title: str, unit: str, done: int, total: int | None, only_if_watched: bool) -> None:
        disable = None if only_if_watched else False  # None: shown on a terminal and in Jupyter
        self._bar = _bar_class()(desc=title, initial=done, total=total, unit=f" {unit}", disable=disable)
        self._started = time.perf_counter()
        self._waited_before = counters.totals().seconds_waiting

    def advance(self, count: int) -> None:
        if not self._bar.disable:
            share = (counters.totals().seconds_waiting - self._waited_before) / (time.perf_counter() - self._started)
            self._bar.set_postfix_str(f"{share:.0%} waiting for data", refresh=False)
            self._bar.update(count)

    def close(self) -> None:
        self._bar.close()
