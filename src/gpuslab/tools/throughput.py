"""How fast one file feeds on this machine, and what limits it."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuslab.array.lazy import LazyArray
from gpuslab.array.opening import open_view
from gpuslab.device.lookup import pygpu_context, theano_flag
from gpuslab.epochs.batches import batches
from gpuslab.errors import ArgumentError
from gpuslab.planning.slab_size import PIECE_BYTES
from gpuslab.sources.formats.sparse import SparseMatrix

_AS_FAST = 0.75  # a cold read at this share of the warm one's speed didn't wait for the disk


class Throughput(NamedTuple):
    """What `gpuslab bench` measured. The bytes are those of decoded rows."""

    rows_per_second: float
    cold_bytes_per_second: float
    warm_bytes_per_second: float
    upload_bytes_per_second: float | None
    limit: str  # "disk", "decoding" or "upload"


def measure(source: str, batch_size: int, seconds: float, device: str | None, **options: Any) -> Throughput:
    """The speeds of some shuffled batches from the disk, of the same ones from the page cache, and of an upload."""
    view = open_view(source, **options)
    if not view.nbytes:
        raise ArgumentError(f"{view} has nothing to read.")
    for path in view.location.paths if view.location else ():
        evict(path)
    cold, n_batches = _read(LazyArray(view), batch_size, seconds, None)
    warm, _ = _read(LazyArray(open_view(source, **options)), batch_size, seconds, n_batches)
    upload = _upload(device)
    stored = view.source.views[0] if isinstance(view.source, SparseMatrix) else view
    is_decoding = stored.source.chunks and cold > _AS_FAST * warm
    limit = "upload" if upload and upload < cold else "decoding" if is_decoding else "disk"
    return Throughput(min(cold, upload or cold) / max(1, view.row_bytes), cold, warm, upload, limit)


def evict(path: str | Path) -> None:
    """Drop a file, or a folder's files, from the page cache."""
    for file in [Path(path)] if os.path.isfile(path) else filter(Path.is_file, Path(path).rglob("*")):
        with open(file, "rb") as stream:
            with contextlib.suppress(OSError):  # a read-only file system, such as SquashFS, has nothing to sync
                os.fdatasync(stream)
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read(array: LazyArray, batch_size: int, seconds: float, most_batches: int | None) -> tuple[float, int]:
    """The bytes a second of a shuffled read, and its number of batches."""
    started, nbytes, count = time.perf_counter(), 0, 0
    with batches(array, batch_size=batch_size, progress=False) as epoch:
        for (batch,) in itertools.islice(epoch, most_batches):
            nbytes, count, elapsed = nbytes + batch.nbytes, count + 1, time.perf_counter() - started
            # The first batch costs a whole shuffle buffer, whose other batches are then free.
            if elapsed > seconds and count * batch_size >= epoch._sampler.order.blocking.window_rows:
                break
    return nbytes / elapsed, count


def _upload(device: str | None) -> float | None:
    """The bytes a second of an upload, or None if no device is named and none is found."""
    try:
        context = pygpu_context(device or theano_flag("device") or "cuda")
    except ArgumentError:
        if device is None:
            return None
        raise
    import pygpu

    piece, times = np.ones(PIECE_BYTES, np.uint8), []
    destination = pygpu.empty(piece.shape, piece.dtype, context=context)
    for _ in range(9):
        started = time.perf_counter()
        destination.write(piece)
        destination.sync()
        times.append(time.perf_counter() - started)
    return PIECE_BYTES / float(np.median(times))
