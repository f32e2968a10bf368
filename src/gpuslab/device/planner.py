"""The host's side of a device stream: it cuts requests into pieces, has their rows read, and plans their loads."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
from typing import Generator, Iterator, List, Mapping, NamedTuple, Sequence, cast

import numpy as np

from gpuslab.columns.column import Column
from gpuslab.columns.dense import DenseColumn
from gpuslab.common.row_set import RowSet
from gpuslab.common.rows import Rows, as_vector
from gpuslab.device.backends.cpu import Backend, HostArray
from gpuslab.device.route import Load, Route, scan_for_device
from gpuslab.io.prefetcher import Finish, Prefetcher
from gpuslab.io.read_plan import ReadPlan
from gpuslab.sampling.request import Request

_MOST_LISTED_ROWS = 2**21  # whose numbers are worked out ahead
# Where nothing is read, pieces are planned in groups, since a thread's turn at the GIL costs as much as a short step.
_GROUP_ROWS, _GROUP_PIECES = 2**16, 64


class PiecePlan(NamedTuple):
    """One or more batches that go to the device together."""

    rows: Rows
    loads: Sequence[Load]  # for each route
    on_demand: Sequence[Sequence[Load]]  # for each batch, those of the routes that wait for it
    crosses_bus: bool
    needs_kernels: bool
    reads_in_place: bool

    @classmethod
    def of(cls, rows: Rows, loads: Sequence[Load], on_demand: Sequence[Sequence[Load]] = ()) -> PiecePlan:
        needs_kernels = any(
            e.is_kept or e.stage is not None or e.narrow is not None or (e.gathers and not e.in_place) for e in loads
        )
        crosses_bus = any(load.length for load in loads)
        return cls(rows, loads, on_demand, crosses_bus, needs_kernels, any(load.in_place for load in loads))


# Some pieces at a time, and none while the next isn't wanted yet.
Plans = Generator[List[PiecePlan], None, None]


class Reading(NamedTuple):
    """What a prefetcher reads for some of a stream's routes."""

    routes: Sequence[int]
    columns: Sequence[Column]  # one for each of those, unless `finish` makes their arrays
    plan: ReadPlan
    finish: Finish | None = None


@dataclasses.dataclass
class Horizon:
    """How far a stream of epochs may work ahead. Its consumer moves it."""

    epoch: int = 0  # the last that is sure to be wanted; of the next, one request is read at most
    crosses_epochs: bool = False  # the first pieces of that one are planned too


def plan_run(route: Route, rows: range, sizes: Iterator[int], backend: Backend) -> Plans:
    """The pieces of consecutive rows. How far they are read ahead grows with how far the scan has come."""
    start = rows.start
    if not route.needs_reading(of_runs=True):
        n_planned = 0
        while start < rows.stop:
            backend.drop_spent_buffers()
            group: list[PiecePlan] = []
            first = start
            while start < min(rows.stop, first + _GROUP_ROWS) and len(group) < min(1 + n_planned, _GROUP_PIECES):
                piece = range(start, min(start + next(sizes), rows.stop))
                group.append(PiecePlan.of(piece, [route.plan(piece)]))
                start = piece.stop
            n_planned += len(group)
            yield group
        return
    with contextlib.closing(scan_for_device(cast(DenseColumn, route.column), rows, backend.pinner)) as scan:
        while size := min(next(sizes), rows.stop - start):
            backend.drop_spent_buffers()
            scan.horizon = start + 2 * size + (start - rows.start)
            must_copy = scan.recycles and not backend.pinner
            # On the CPU a buffer of the prefetcher's is a piece as it is.
            parts = scan.read(size) if backend.is_gpu or must_copy else [next(scan.read(rows.stop - start))]
            staged = [backend.staged(values.copy() if must_copy else values) for (values,) in parts]
            piece, start = range(start, scan.position), scan.position
            yield [PiecePlan.of(piece, [route.plan(piece, None, staged)])]
            del parts, staged


def plan_pieces(
    routes: Sequence[Route],
    requests: Iterator[Request],
    sizes: Iterator[int],
    reading: Reading | None,
    horizon: Horizon,
    backend: Backend,
    on_demand: Sequence[Route] = (),
    batch_rows: int = 0,
) -> Plans:
    """The pieces of any rows. The prefetcher is asked only for those that aren't resident."""
    read = list(reading.routes) if reading else []
    # Not on the planner's thread, since Theano's may add resident rows while they are noted.
    resident = [route.present for route in routes]
    cutter = _PieceCutter(requests, sizes, resident, read, keeps_batches=bool(reading and reading.finish))
    return _plans(routes, cutter, reading, horizon, backend, on_demand, batch_rows)


def _plans(
    routes: Sequence[Route],
    cutter: _PieceCutter,
    reading: Reading | None,
    horizon: Horizon,
    backend: Backend,
    on_demand: Sequence[Route],
    batch_rows: int,
) -> Plans:
    read = list(reading.routes) if reading else []
    most_listed = max(4, min(256, _MOST_LISTED_ROWS // max(1, reading.plan.buffer_rows))) if reading else 0
    n_planned = 0

    def go_on(latest: Request) -> bool:
        return latest.epoch <= horizon.epoch and len(cutter.listed) < most_listed

    with contextlib.ExitStack() as stack:
        if reading:
            prefetcher = Prefetcher(reading.columns, cutter.requests(), reading.plan, reading.finish, backend.pinner)
            stack.callback(prefetcher.close)
        while group := cutter.next_group(1 if reading else min(1 + n_planned, _GROUP_PIECES)):
            while group.epoch > horizon.epoch + horizon.crosses_epochs:
                yield []
            backend.drop_spent_buffers()
            staged = {}
            if reading:
                prefetcher.read_ahead(go_on)
                is_read = group.masks[read[0]]
                parts = prefetcher.read(len(group.rows) if is_read is None else np.count_nonzero(is_read), go_on)
                by_route = zip(*([_staged(a, routes[k], backend) for k, a in zip(read, arrays)] for arrays in parts))
                staged = dict(zip(read, by_route))
            n_planned += len(group.edges) - 1
            yield _plans_of(group, routes, staged, on_demand, batch_rows)


def _staged(values: np.ndarray, route: Route, device: Backend) -> HostArray:
    """The values for a route. Theano must get no page-locked buffer: its upload would return before it has read it."""
    return route.backend.staged(values.copy() if device.pinner and not route.backend.is_gpu else values)


class _Group(NamedTuple):
    """Consecutive pieces of one epoch."""

    rows: np.ndarray
    masks: Sequence[np.ndarray | None]  # for each route, its absent rows; None for all
    edges: list[int]  # of the pieces
    epoch: int


class _Part(NamedTuple):
    """The rows that a piece has from one request."""

    rows: np.ndarray
    masks: Sequence[np.ndarray | None]
    epoch: int
    ends_piece: bool


def _plans_of(
    group: _Group,
    routes: Sequence[Route],
    staged: Mapping[int, Sequence[HostArray]],
    on_demand: Sequence[Route],
    batch_rows: int,
) -> list[PiecePlan]:
    rows, masks, edges, _ = group
    by_route = [
        route.plan_each(rows, edges, masks[k]) if len(edges) > 2 else [route.plan(rows, masks[k], staged.get(k))]
        for k, route in enumerate(routes)
    ]
    starts = [range(start, stop, batch_rows or stop) for start, stop in zip(edges, edges[1:])]
    batch_edges = [*itertools.chain.from_iterable(starts), len(rows)]
    by_batch = zip(*(route.plan_each(rows, batch_edges) for route in on_demand))
    return [
        PiecePlan.of(
            rows[each.start : each.stop], [loads[k] for loads in by_route], list(itertools.islice(by_batch, len(each)))
        )
        for k, each in enumerate(starts)
    ]


class _PieceCutter:
    """Cuts requests into pieces, and leaves the resident rows out of them for the prefetcher.

    Args:
        resident: For each route, the rows that are present, if any are kept.
        read: The routes that the prefetcher serves. It reads a row for all of them, or for none.
        keeps_batches: The prefetcher gets the requests as they are.
    """

    def __init__(
        self,
        requests: Iterator[Request],
        sizes: Iterator[int],
        resident: Sequence[RowSet | None],
        read: list[int],
        keeps_batches: bool,
    ) -> None:
        self._requests, self._sizes, self._read, self._keeps_batches = requests, sizes, read, keeps_batches
        # What will be present once the pieces so far have arrived.
        self._expected = [rows if rows is None or rows.is_full else rows.copy() for rows in resident]
        self._left = 0  # of the piece that the latest request ended in
        self._unfinished: list[np.ndarray] = []  # that piece's rows so far
        self._unread: collections.deque[Request] = collections.deque()
        self.listed: collections.deque[collections.deque[_Part]] = collections.deque()  # for each request

    def requests(self) -> Iterator[Request]:
        while self._unread or self._cut_next():
            yield self._unread.popleft()

    def next_group(self, most_pieces: int) -> _Group | None:
        parts: list[_Part] = []
        edges, n_rows = [0], 0
        while len(edges) <= most_pieces and edges[-1] < _GROUP_ROWS and (self.listed or self._cut_next()):
            if parts and self.listed[0][0].epoch != parts[0].epoch:
                break
            parts.append(self.listed[0].popleft())
            if not self.listed[0]:
                self.listed.popleft()
            n_rows += len(parts[-1].rows)
            if parts[-1].ends_piece:
                edges.append(n_rows)
        if not parts:
            return None
        if edges[-1] < n_rows:  # the requests have ended within a piece
            edges.append(n_rows)
        if len(parts) == 1:
            return _Group(parts[0].rows, parts[0].masks, edges, parts[0].epoch)
        masks = [None if each[0] is None else np.concatenate(each) for each in zip(*(part.masks for part in parts))]
        return _Group(np.concatenate([part.rows for part in parts]), masks, edges, parts[0].epoch)

    def _cut_next(self) -> bool:
        if (request := next(self._requests, None)) is None:
            return False
        rows = as_vector(request.rows)
        masks = self._absent(rows)
        is_read = masks[self._read[0]] if self._read else None
        self.listed.append(collections.deque())
        start, edges = 0, [0]
        while start < len(rows):
            self._left = self._left or next(self._sizes)
            part = slice(start, min(start + self._left, len(rows)))
            start, self._left = part.stop, self._left - (part.stop - start)
            own_masks = [None if mask is None else mask[part] for mask in masks]
            self.listed[-1].append(_Part(rows[part], own_masks, request.epoch, self._left == 0))
            self._expect(rows[part])
            if count := part.stop - part.start if is_read is None else np.count_nonzero(is_read[part]):
                edges.append(edges[-1] + count)
        if self._read:
            wanted = request._replace(rows=rows if is_read is None else rows[is_read], edges=edges)
            self._unread.append(request if self._keeps_batches else wanted)
        return True

    def _absent(self, rows: np.ndarray) -> list[np.ndarray | None]:
        masks = [None if expected is None else ~expected.holds(rows) for expected in self._expected]
        of_read = [mask for k in self._read if (mask := masks[k]) is not None]
        is_read = np.logical_or.reduce(of_read) if of_read and len(of_read) == len(self._read) else None
        return [is_read if k in self._read else mask for k, mask in enumerate(masks)]

    def _expect(self, rows: np.ndarray) -> None:
        """Note rows that will be resident. They are kept once their piece is put together, so for later pieces only."""
        if filling := [expected for expected in self._expected if expected and not expected.is_full]:
            self._unfinished.append(rows)
            if self._left == 0:
                for expected in filling:
                    expected.add(np.concatenate(self._unfinished))
                self._unfinished = []
