"""How a prefetcher reads its columns, and how far ahead. No choice here changes the order of rows."""

from __future__ import annotations

import enum
from typing import Container, NamedTuple, Sequence

from gpuslab.columns import chunks
from gpuslab.columns.column import Column
from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.read_jobs import prepare_scatter
from gpuslab.common import settings
from gpuslab.common.ram import require_ram
from gpuslab.common.sizes import GOOD_READ_BYTES, MiB, format_size
from gpuslab.errors import TooLargeError, warn_once
from gpuslab.io.buffer_pool import BufferPool
from gpuslab.runtime import owned
from gpuslab.sources.view import View

GROUP_BYTES = 4 * MiB  # handed to a thread at once
_GROUP_BATCHES = 64
_AHEAD_BYTES = 24 * MiB
_COMPACT_BUFFER = (0.39, 0.75)  # of host_memory: leaves room for a second buffer; for one
_SPARE = 1.15


class ReadMethod(enum.Enum):
    """How a column's rows get into batches."""

    DIRECT = enum.auto()  # each batch reads its own: rows in RAM, and large rows
    SCATTERED = enum.auto()  # a flat file's blocks go straight into all batches of a request, so a byte is copied once
    BUFFERED = enum.auto()  # batches gather from a shuffle buffer: chunks, tiny rows, windows and sparse rows
    ON_DEMAND = enum.auto()  # each batch reads its own when it is taken, since they may change until then


class ReadPlan(NamedTuple):
    """A prefetcher's methods, and its share of `host_memory`."""

    methods: Sequence[ReadMethod]
    wanted_bytes: int
    held_bytes: int
    depth: int  # groups under way at once, with the one that is being served
    group_size: int = 1  # batches that are one task
    buffer_rows: int = 0  # the most of a request, which a shuffle buffer must hold
    n_buffers: int = 1  # shuffle buffers for each column
    keeps_chunks: bool = True  # that are read directly, for the batches that want their other rows
    last_awaited_epoch: float = -1  # of a later one, the first request is read before the epoch is begun
    holds_all_rows: bool = False  # the one shuffle buffer has them all, whatever a request asks for

    def with_on_demand(self, numbers: Container[int]) -> ReadPlan:
        return self._replace(methods=[ReadMethod.ON_DEMAND if k in numbers else m for k, m in enumerate(self.methods)])


def plan_batches(columns: Sequence[Column], batch_bytes: int) -> ReadPlan:
    """The plan for requests of one batch each."""
    wanted = (2 * settings.threads(is_remote(columns)) + 1) * batch_bytes
    depth = max(1, allowance(columns, wanted) // max(1, batch_bytes) - 1)
    return ReadPlan([ReadMethod.DIRECT] * len(columns), wanted, (depth + 1) * batch_bytes, depth)


def plan_requests(
    columns: Sequence[Column],
    buffer_rows: int,
    batch_rows: int,
    shuffled: bool,
    may_scatter: bool,
    grouped: bool,
    epoch_rows: int,
) -> ReadPlan:
    """The plan for requests of up to `buffer_rows`. Without `grouped`, each batch is a task of its own."""
    row_bytes = max(1, sum(column.layout.row_bytes for column in columns))
    require_ram(batch_rows * row_bytes, "One batch", "Use a smaller batch_size.")
    methods = [_method(column, shuffled) for column in columns]
    # Scattering saves a copy, but allocates a request's batches at once.
    if may_scatter and grouped and 4 * (buffer_rows + batch_rows) * row_bytes <= settings.host_memory():
        for k, column in enumerate(columns):
            is_buffered = methods[k] is ReadMethod.BUFFERED
            if is_buffered and isinstance(column, DenseColumn) and prepare_scatter(column.view, epoch_rows):
                methods[k] = ReadMethod.SCATTERED
    holds_all = shuffled and _is_best_fetched_whole(columns, methods, epoch_rows)
    held_rows = columns[0].shape[0] if holds_all else buffer_rows
    buffer_bytes = sum(buffer_sizes(columns, methods, held_rows))
    group_bytes = min(GROUP_BYTES, settings.host_memory() // 16)
    if buffer_bytes:  # so that what is gathered ahead stays within a request
        group_bytes = min(group_bytes, buffer_rows * row_bytes // 8)
    group_size = min(max(1, group_bytes // (batch_rows * row_bytes)), _GROUP_BATCHES) if grouped else 1
    if ReadMethod.SCATTERED in methods:
        group_size = buffer_rows // batch_rows + 2
    group_bytes = min(group_size * batch_rows, buffer_rows + batch_rows) * row_bytes
    depth = max(2, min(_AHEAD_BYTES // group_bytes, 2 * settings.threads(is_remote(columns))))
    wanted = (2 - holds_all) * buffer_bytes + (depth + 1) * group_bytes
    allowed = allowance(columns, wanted)
    n_buffers = 2 if 2 * (buffer_bytes + group_bytes) <= allowed and not holds_all else 1
    depth = max(1, min(depth, (allowed - n_buffers * buffer_bytes) // group_bytes - 1))
    held = n_buffers * buffer_bytes + (depth + 1) * group_bytes
    return ReadPlan(methods, wanted, held, depth, group_size, held_rows, n_buffers, holds_all_rows=holds_all)


def _is_best_fetched_whole(columns: Sequence[Column], methods: Sequence[ReadMethod], epoch_rows: int) -> bool:
    """Whether to hold all rows. A flat file on a server then takes a few long requests, and none in later epochs."""
    buffered = [column for column, method in zip(columns, methods) if method is ReadMethod.BUFFERED]
    if not any(is_remote([column]) and column.layout.band_rows == 1 for column in buffered):
        return False
    if any(column.layout.compact or column.is_borrowed for column in buffered):
        return False
    n_rows = columns[0].shape[0]
    nbytes = sum(buffer_sizes(columns, methods, n_rows))
    return 2 * epoch_rows >= n_rows and nbytes <= min(settings.host_memory() // 2, allowance(columns, nbytes))


def require_buffer_fits(columns: Sequence[Column], buffer_rows: int) -> None:
    plain = [column for column in columns if not column.layout.compact]  # the others hold what there is room for
    nbytes = sum(buffer_sizes(plain, [_method(column, shuffled=True) for column in plain], buffer_rows))
    if nbytes > settings.host_memory():
        raise TooLargeError(
            f"A shuffle buffer of {buffer_rows:,} rows takes {format_size(nbytes)}, and host_memory is "
            f"{format_size(settings.host_memory())}. Raise that with gpuslab.configure(host_memory=...), or pass "
            f"window_rows={max(1, buffer_rows * settings.host_memory() // nbytes // 3)}, which gives another order."
        )


def _method(column: Column, shuffled: bool) -> ReadMethod:
    layout = column.layout
    if layout.compact:
        return ReadMethod.BUFFERED
    lies_in_blocks = shuffled and not layout.in_ram and layout.row_bytes < GOOD_READ_BYTES
    is_buffered = layout.band_rows > 1 if column.view and column.view.source.chunks else lies_in_blocks
    return ReadMethod.BUFFERED if is_buffered else ReadMethod.DIRECT


def buffer_sizes(columns: Sequence[Column], methods: Sequence[ReadMethod], buffer_rows: int) -> list[int]:
    """The bytes of each column's shuffle buffer."""
    layouts = [c.narrowest().layout if m is ReadMethod.BUFFERED else None for c, m in zip(columns, methods)]
    sizes = [buffer_rows * layout.row_bytes if layout and not layout.compact else 0 for layout in layouts]
    compacts = {k: layout.compact for k, layout in enumerate(layouts) if layout and layout.compact}
    # What compact rows take depends on which are drawn. A buffer's pages cost nothing until they are used.
    usual = {k: _SPARE * each.held_bytes(buffer_rows, each.block_rows, 1) + 1 for k, each in compacts.items()}
    total, in_all = settings.host_memory() - sum(sizes), sum(usual.values())
    room = max(0, min(max(in_all, total * _COMPACT_BUFFER[0]), total * _COMPACT_BUFFER[1]))
    for k, each in compacts.items():
        most = _SPARE * min(buffer_rows * each.lone_bytes, each.whole_bytes)
        sizes[k] = int(min(most, room * usual[k] / in_all))
    return sizes


def is_remote(columns: Sequence[Column]) -> bool:
    return any(column.view.is_remote for column in columns if column.view)


def allowance(columns: Sequence[Column], wanted: int, least: int = 0, owner: object = None) -> int:
    """The bytes of buffers that a prefetcher of these columns may hold."""
    largest_chunk = max((chunks.chunk_bytes(column.view.source) for column in columns if column.view), default=0)
    reserved = chunks.bytes_reserved(largest_chunk, settings.threads(is_remote(columns)))
    return owned(BufferPool).allowance(wanted, reserved, least, owner)


def part_of_band(view: View, band_rows: int, row_bytes: int, allowed: int) -> int:
    """The rows to read at once: the band, or with a warning the largest even part of it that is allowed."""
    times = -(-band_rows // max(1, allowed // row_bytes))
    if times > 1:
        band_bytes = band_rows * row_bytes
        warn_once(
            f"{view.source.name} has chunks of shape {view.source.chunks}, so its rows are decoded in bands of "
            f"{format_size(band_bytes)}. A band doesn't fit host_memory ({format_size(settings.host_memory())}), and "
            f"each chunk will be decoded {times} times a pass. Raise host_memory to {format_size(2 * band_bytes)} with "
            "gpuslab.configure, or store the array in chunks of a few whole rows.",
            about=f"repeated decoding of {view.source.name}",
        )
    return -(-band_rows // times)
