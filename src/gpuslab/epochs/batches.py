"""Shuffled batches as NumPy arrays."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any, Callable, Sequence, Tuple, cast

import numpy as np

from gpuslab.columns.borrowed import are_as_noted
from gpuslab.columns.column import Column
from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.kinds import column_of
from gpuslab.epochs.fingerprints import Fingerprint
from gpuslab.epochs.loop import Epochs
from gpuslab.epochs.reads import epoch_reads
from gpuslab.io.prefetcher import Batch, Prefetcher
from gpuslab.pickles import stable_name
from gpuslab.sampling.crops import RandomCrop, crop_images, crop_key, cropped_shape
from gpuslab.sampling.epoch_sampler import Sampler
from gpuslab.sampling.order import Order

Arrays = Tuple[np.ndarray, ...]


@stable_name
class batches(Epochs[Arrays]):
    __doc__ = f"""Epochs of batches, each a tuple with one ndarray for each array. They are the caller's to keep.

    >>> images, labels = np.zeros((10, 784), "float32"), np.arange(10)
    >>> [x.shape for x, y in gpuslab.batches(images, labels, batch_size=4)]
    [(4, 784), (4, 784), (2, 784)]

    {Epochs.__doc__}"""

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_readers", "_changes")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_itinerary" in state:  # of the first release
            self._sampler = state["_itinerary"]
            self._columns = [getattr(column, "_column", None) or column_of(column) for column in state["_columns"]]
            views = [column.view for column in self._columns]
            self._variables = {views.index(view): variable for variable, view in state["_variables"]}
            self._fingerprints = list(map(Fingerprint, self._columns or [None] * len(self._arrays)))  # or closed
        self._sampler = dataclasses.replace(self._sampler, order=Order(*self._sampler.order))  # it may lack `draws`
        self._own_readers()

    def _take(self) -> tuple[Arrays, int]:
        epoch, changes = self._last_epoch_to_read(), self._changes
        if not are_as_noted(changes.flags):
            self._forget()
        while True:
            batch = self._reader(self._start).take(lambda latest: latest.epoch <= epoch)
            if not (changes.compared and changes.finds_change(batch.epoch, batch.number)):
                return tuple(batch.arrays), 1
            self._forget()

    def _end_epoch(self) -> None:
        super()._end_epoch()
        for reader in self._readers:
            cast(Prefetcher, reader).expect(self._position.epoch)

    def _start(self) -> Prefetcher:
        columns, finish = self._columns, self._finisher()
        if self._augment:
            finish = partial(_crop, self._augment, self._sampler, finish)
        requests, plan = epoch_reads(columns, self._sampler, self._position, self._sampler.batch_size, bool(finish))
        on_demand = self._changes.prepare(has_transform=finish is not None)
        if not all(isinstance(column, DenseColumn) for column in columns):
            finish = partial(_serve, columns, self._time_major, finish)
        return Prefetcher(columns, requests, plan.with_on_demand(on_demand), self._changes.remembering(finish))


def _crop(crop: RandomCrop, sampler: Sampler, first: Callable[[Batch], None] | None, batch: Batch) -> None:
    if first:
        first(batch)
    images, *others = batch.arrays
    batch.arrays = [np.empty((len(images), *cropped_shape(crop, images.shape[1:])), images.dtype), *others]
    crop_images(crop, crop_key(sampler, batch.epoch, batch.number), images, batch.arrays[0])


def _serve(columns: Sequence[Column], time_major: bool, then: Callable[[Batch], None] | None, batch: Batch) -> None:
    pairs = zip(columns, batch.arrays)
    batch.arrays = [array for column, values in pairs for array in column.served(values, batch.rows, time_major)]
    if then:
        then(batch)
