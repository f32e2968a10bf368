"""A feed's device stream, and the piece of it whose batches the feed hands out."""

from __future__ import annotations

from typing import Container, Iterator, NamedTuple, Sequence

import numpy as np

from gpuslab.columns.column import Column
from gpuslab.common.rows import Rows
from gpuslab.device.arithmetic import Widen
from gpuslab.device.backends.cpu import DeviceArray, Slots
from gpuslab.device.planner import Horizon, Reading
from gpuslab.device.route import Load, Route, Ungathered
from gpuslab.device.stream import DeviceStream, deliver, device_of
from gpuslab.epochs.reads import epoch_reads
from gpuslab.io.prefetcher import Finish
from gpuslab.sampling.crops import RandomCrop, crop_key
from gpuslab.sampling.epoch_sampler import Position, Sampler


class Cropping(NamedTuple):
    """The last stage of `augment`. It follows the first array's route, so resident rows stay whole."""

    crop: RandomCrop
    sampler: Sampler
    slots: Slots
    widen: Widen | None

    def apply(self, images: DeviceArray, epoch: int, batch: int) -> DeviceArray:
        """The crops of some batches from this one on."""
        backend, images = self.slots.backend, self.widen(images) if self.widen else images
        source, gather = images if type(images) is Ungathered else (images, None)
        with backend.context:
            crops = self.slots.claim(gather.n_rows if gather else source.shape[0])
            backend.begin()
            backend.crop(crops, source, gather, self.crop, crop_key(self.sampler, epoch, batch))
            backend.end()
        return crops


class FeedStream(DeviceStream):
    """The pieces of a feed's epochs, from a position on.

    Args:
        routes: One for each array that the graph gets.
        columns: The arrays that are read.
        on_demand: The numbers of those whose batches are read only when they are handed out.
        transform: Makes the routes' arrays from the columns'. Without it, each route has its column.
    """

    def __init__(
        self,
        routes: Sequence[Route],
        columns: Sequence[Column],
        on_demand: Container[int],
        transform: Finish | None,
        sampler: Sampler,
        position: Position,
        piece_batches: int,
        cropping: Cropping | None,
    ) -> None:
        self._cropping, self._piece_starts = cropping, _piece_starts(sampler, position, piece_batches)
        self._piece_start = position.epoch, position.batch  # of the latest, where there is a crop
        routes[0].may_skip_gather = cropping is not None and cropping.widen is None
        self.all_routes, self._batch_rows, self._has_transform = routes, sampler.batch_size, transform is not None
        self._waits = [k in on_demand and not transform for k in range(len(routes))]
        self._waiting = [route for route, waits in zip(routes, self._waits) if waits]
        self._waiting_device = device_of(self._waiting)
        streamed = [route for route, waits in zip(routes, self._waits) if not waits]
        self._read = [k for k, route in enumerate(streamed) if transform or route.needs_reading()]
        read_columns = columns if transform else [columns[routes.index(streamed[k])] for k in self._read]
        buffer_rows = sampler.batch_size * (1 if transform else piece_batches)
        requests, plan = epoch_reads(read_columns or columns, sampler, position, buffer_rows, self._has_transform)
        self.works_ahead = not (transform and on_demand)
        plan = plan if self.works_ahead else plan.with_on_demand(on_demand)
        super().__init__(
            streamed,
            requests,
            _piece_sizes(sampler, position, piece_batches),
            Reading(self._read, read_columns, plan, transform) if self._read else None,
            Horizon(position.epoch),
            self._waiting,
            sampler.batch_size,
            self.works_ahead,
        )

    @property
    def is_outdated(self) -> bool:
        """Whether a slab has lost rows, or an array needs another way of reading since it began."""
        read = [k for k, route in enumerate(self.routes) if self._has_transform or route.needs_reading()]
        return read != self._read or any(route.is_outdated for route in self.routes)

    def take(self) -> tuple[Rows, list[list[DeviceArray]], Sequence[Sequence[Load]]]:
        piece = DeviceStream.take(self)
        if self._cropping:  # after the next piece was sent, whose upload so needn't wait for this kernel
            self._piece_start = next(self._piece_starts)
            if not self._waits[0]:
                piece[1][0][0] = self._cropping.apply(piece[1][0][0], *self._piece_start)
        return piece

    def batches_now(
        self, rows: np.ndarray, arrays: list[list[DeviceArray]], loads: Sequence[Sequence[Load]], start: int, stop: int
    ) -> list[list[DeviceArray]]:
        """Each route's arrays for the batches `start` to `stop` of a piece, with those on demand read now.

        The stream may have been closed since.
        """
        part = slice(start * self._batch_rows, stop * self._batch_rows)
        wanted = loads[start] if stop - start == 1 else [route.plan(rows[part]) for route in self._waiting]
        read = deliver(self._waiting_device, self._waiting, wanted)
        if self._cropping and self._waits[0]:
            read[0][0] = self._cropping.apply(read[0][0], self._piece_start[0], self._piece_start[1] + start)
        is_all = part.start == 0 and part.stop >= rows.shape[0]  # as it always is for sequences, which are padded
        batches, n_read, n_streamed = [], 0, 0
        for waits in self._waits:
            if waits:
                batches += [read[n_read]]
                n_read += 1
            else:
                batches += [arrays[n_streamed] if is_all else [arrays[n_streamed][0][part]]]
                n_streamed += 1
        return batches


def _piece_starts(sampler: Sampler, position: Position, piece_batches: int) -> Iterator[tuple[int, int]]:
    """The epoch and the first batch of each piece."""
    for here in position.onwards():
        yield from ((here.epoch, batch) for batch in range(here.batch, sampler.n_batches(here), piece_batches))


def _piece_sizes(sampler: Sampler, position: Position, piece_batches: int) -> Iterator[int]:
    for here in position.onwards():
        rows_before, last = sampler.rows_before(here), sampler.n_batches(here)
        for batch in range(here.batch, last, piece_batches):
            yield rows_before(min(batch + piece_batches, last)) - rows_before(batch)
