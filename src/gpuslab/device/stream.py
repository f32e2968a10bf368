"""The only way onto the device: requests go in, and pieces come out.

A piece is one or more batches. They share it since each transfer has its latency, and each piece costs some Python.
"""

from __future__ import annotations

import time
from typing import Iterator, Sequence

import numpy as np

from gpuslab.common import counters, settings
from gpuslab.common.rows import Rows
from gpuslab.common.sizes import MiB
from gpuslab.device.backends.cpu import CPU, Backend, DeviceArray, Fence, Gather
from gpuslab.device.planner import Horizon, PiecePlan, Plans, Reading, plan_pieces, plan_run
from gpuslab.device.route import Load, Route
from gpuslab.io.lookahead import Lookahead
from gpuslab.runtime import owned
from gpuslab.sampling.request import Request

_MOST_PLANNED, _MOST_PLANNED_BYTES = 32, 96 * MiB  # of pieces that are read
_MOST_PLANNED_GROUPS = 2  # of others


class DeviceStream:
    """The pieces of some requests, on the device. A thread plans them, so Theano's only queues copies and kernels.

    After an error or an interrupt, close it.

    Args:
        sizes: The rows of each piece.
        reading: For the routes that need it. Without it, one request of consecutive rows is scanned.
        on_demand: More routes, whose rows are only planned: in batches of `batch_rows`, for `deliver`.
        plans_ahead: False where reading a piece must wait until it is taken.

    Attributes:
        sends_ahead: The next piece crosses the bus while the kernels work on this one.
    """

    def __init__(
        self,
        routes: Sequence[Route],
        requests: Iterator[Request] | range,
        sizes: Iterator[int],
        reading: Reading | None = None,
        horizon: Horizon | None = None,
        on_demand: Sequence[Route] = (),
        batch_rows: int = 0,
        plans_ahead: bool = True,
    ) -> None:
        self.routes, self.horizon, self.sends_ahead = routes, horizon or Horizon(), False
        self._backend = backend = device_of([*routes, *on_demand])
        self._counters = owned(counters.Counters)
        plans: Plans
        if isinstance(requests, range):
            plans = plan_run(routes[0], requests, sizes, backend)
        else:
            plans = plan_pieces(routes, requests, sizes, reading, self.horizon, backend, on_demand, batch_rows)
        piece_bytes = sum(route.slots.capacity * route.row_bytes for route in routes)
        depth = _MOST_PLANNED_GROUPS
        if reading or (isinstance(requests, range) and routes[0].needs_reading(of_runs=True)):
            planned_bytes = min(_MOST_PLANNED_BYTES, settings.host_memory() // 16)
            depth = min(_MOST_PLANNED, max(1, planned_bytes // max(1, piece_bytes)))
        # On the CPU a planning thread would take its time from the model.
        self._plans = Lookahead(plans, depth if plans_ahead and backend.is_gpu else 0)
        self._planned: list[PiecePlan] = []
        self._sent: tuple[PiecePlan, list[DeviceArray], Fence] | None = None
        self._error: Exception | None = None  # of the piece that was to be sent ahead

    @property
    def is_abandoned(self) -> bool:
        return self._plans.is_abandoned

    def prepare(self) -> None:
        """Begin to read now, though the first piece is taken later."""
        self._plans.lengthen_lead()

    def take(self) -> tuple[Rows, list[list[DeviceArray]], Sequence[Sequence[Load]]]:
        """The next piece, which must exist: its rows, each route's arrays, and each batch's loads on demand.

        Let go of the previous piece first, and its slots are used again.
        """
        if self._error:
            raise self._error
        backend = self._backend
        with backend.context:
            while self._sent is None:
                self._send(ahead=False)
            (plan, uploaded, fence), self._sent = self._sent, None
            if fence:
                backend.wait(fence)
            arrays = []
            if plan.needs_kernels:
                backend.begin()
                for route, load in zip(self.routes, plan.loads):
                    arrays += [route.complete(load, uploaded[0])]
                    del uploaded[0]
                backend.end()
            for array in uploaded:
                arrays += [[array]]
            if self.sends_ahead:
                try:
                    self._send(ahead=True)
                except Exception as error:  # it belongs to the next piece
                    self._error = error
            if plan.reads_in_place:  # the user may make the array writable as soon as this returns
                backend.finish(fence)
        return plan.rows, arrays, plan.on_demand

    def close(self) -> None:
        self._plans.close()
        self._planned, self._sent, self._error = [], None, None

    def _send(self, ahead: bool) -> None:
        if not self._planned:
            group = self._plans.take()
            assert ahead or group is not None
            if not group:
                return
            self._planned = group
        plan = self._planned[0]
        del self._planned[0]
        started = time.perf_counter() if self._counters.recorders else 0
        uploaded, fence = [], 0
        if plan.crosses_bus:
            self._backend.begin(ahead)
        for route, load in zip(self.routes, plan.loads):
            uploaded += [route.send(load) if load.length else None]
        if plan.crosses_bus:
            fence = self._backend.end()
        self._sent = plan, uploaded, fence
        if started:
            counters.spent("uploading", started)


def deliver(
    backend: Backend, routes: Sequence[Route], loads: Sequence[Load], into: DeviceArray | None = None
) -> list[list[DeviceArray]]:
    """A stream of one request, for a miss or a batch on demand. The user's arrays have been read when it returns."""
    arrays, reads_in_place = [], False
    started = time.perf_counter() if routes[0].counters.recorders else 0
    with backend.context:
        backend.begin()
        for route, load in zip(routes, loads):
            arrays += [route.complete(load, route.send(load, into))]
            reads_in_place |= load.in_place
        fence = backend.end()
        if reads_in_place:
            backend.finish(fence)
    backend.drop_spent_buffers()
    if started:
        counters.spent("uploading", started)
    return arrays


def gather_rows(backend: Backend, destination: DeviceArray, source: DeviceArray, rows: np.ndarray) -> None:
    """`destination[...] = source[rows]`, for C-contiguous arrays on the device."""
    with backend.context:
        backend.begin()
        backend.copy_rows(destination, Gather(backend.indices(rows), 0, len(rows)), source, source)
        backend.end()
    backend.drop_spent_buffers()


def device_of(routes: Sequence[Route]) -> Backend:
    """The back end that their transfers are queued on. The CPU's need none."""
    return next((route.backend for route in routes if route.backend.is_gpu), CPU)
