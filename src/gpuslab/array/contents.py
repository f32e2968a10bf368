"""What a file holds: `gpuslab info`."""

from __future__ import annotations

import math
import os
from typing import Any, Iterator, NamedTuple

import numpy as np

from gpuslab.array.opening import open_array
from gpuslab.array.reductions import describe
from gpuslab.array.text import TextArray
from gpuslab.columns.chunks import chunk_bytes
from gpuslab.common import settings
from gpuslab.common.arguments import require_known
from gpuslab.common.shown import as_html, as_text
from gpuslab.common.sizes import GiB, KiB, MiB, format_size
from gpuslab.errors import ArrayKeyError, GpuslabError, WrongTypeError, warn_once
from gpuslab.pickles import stable_name
from gpuslab.sources.names import is_path, is_url, without_secrets
from gpuslab.sources.opening.detect import files_and_keys
from gpuslab.sources.options import OPEN_ARGUMENTS
from gpuslab.sources.protocol import details_of
from gpuslab.sources.view import View

_SMALL = 64 * MiB  # one shuffle buffer, so no layout is slow
_WIDEST_BAND = 12 * MiB  # the largest shuffle buffer holds 16 of these
_LONG_READ = (10**6, 64 * GiB)  # chunks or bytes: minutes
_MOST_ABSENT = (10**5, 4 * GiB)  # that --stats goes through, where they outnumber those stored
_MOST_UNCOUNTED = (10**8, 2**14 * GiB)  # and where nobody knows how many are stored


@stable_name
class ArrayInfo(NamedTuple):
    key: str
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    nbytes: int | None = None
    chunks: tuple[int, ...] | None = None
    compression: str | None = None
    absent_chunks: int | None = None  # not counted behind a URL
    warnings: tuple[str, ...] = ()
    stats: dict[str, float | None] | None = None
    error: str | None = None


@stable_name
class Contents(NamedTuple):
    """What `info` found. Its attributes, and those of each array, are the keys of `gpuslab info --json`."""

    path: str
    arrays: list[ArrayInfo]

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def arrays_in(source: object, options: dict[str, Any]) -> dict[str | None, View | TextArray | GpuslabError]:
    """A file's arrays by key. One that can't be read doesn't hide the others."""
    try:
        view = open_array(source, passes_over_text=False, **options)
        return {view.key if isinstance(view, TextArray) else view.location and view.location.options.key: view}
    except ArrayKeyError as error:
        if not error.choices:
            raise
        keys = set(error.choices)
    paths, (group, *_) = files_and_keys([source] if is_path(source) else source, options.get("key"))
    for path in paths if len(paths) > 1 else ():  # a key that only some shards have is reported, not hidden
        keys.update(filter(None, arrays_in(path, {**options, "key": group or options.get("key")})))
    found: dict[str | None, View | TextArray | GpuslabError] = {}
    for key in sorted(keys):
        try:
            found[key] = open_array(paths, **{**options, "key": key})
        except GpuslabError as error:
            found[key] = error
    return found


def info(path: Any, *, stats: bool = False, **options: Any) -> Contents:
    """The arrays in a file, their layout, and what will be slow. It shows itself as a table.

    Args:
        path, options: As for `open`.
        stats: Read all values, for each array's min, max, mean, std and count of NaNs.

    >>> np.savez("data.npz", x=np.zeros((5, 3)), y=np.arange(5))
    >>> [(array.key, array.shape) for array in gpuslab.info("data.npz").arrays]
    [('x', (5, 3)), ('y', (5,))]
    """
    if not is_path(path):
        raise WrongTypeError("info takes a path or a pattern. The result of open shows itself.")
    require_known(options, "info", ["stats", *OPEN_ARGUMENTS])
    path = os.fsdecode(path)
    found = arrays_in(path, options).items()
    return Contents(without_secrets(path), [_entry(key or "", view, stats, is_url(path)) for key, view in found])


def _entry(key: str, view: View | TextArray | GpuslabError, with_stats: bool, is_remote: bool) -> ArrayInfo:
    if isinstance(view, TextArray):
        return ArrayInfo(key, view.shape, "text")
    if not isinstance(view, View):
        return ArrayInfo(key, error=str(view))
    details = details_of(view.source)
    entry = ArrayInfo(key, view.shape, view.dtype.name, view.nbytes, view.source.chunks, details.compression)
    entry = entry._replace(warnings=tuple(layout_warnings(view)))
    try:
        is_countable = not is_remote and view.location and len(view.location.paths) == 1
        entry = entry._replace(absent_chunks=details.count_absent() if is_countable else None)
        return _with_stats(entry, view) if with_stats else entry
    except (GpuslabError, OSError, ValueError) as error:
        return entry._replace(error=str(error))


def layout_warnings(view: View) -> Iterator[str]:
    source, remedy = view.source, "gpuslab convert SRC DST.zarr stores chunks of whole rows."
    band_bytes = min(view.band_rows, view.shape[0]) * view.row_bytes
    if details_of(source).is_transposed:
        yield "Fortran order, or samples along a later axis: a row lies all over the file. gpuslab convert SRC DST.npy."
    elif chunk_bytes(source) > settings.host_memory():
        yield f"One chunk is larger than host_memory. Raise GPUSLAB_HOST_MEMORY; then {remedy}"
    elif source.chunks and view.band_rows > 1 and any(c < n for c, n in zip(source.chunks[1:], source.shape[1:])):
        yield f"Chunks cut across rows, so reading one row decodes {format_size(band_bytes)}. {remedy}"
    elif source.chunks and view.band_rows > 1 and band_bytes > _WIDEST_BAND and view.nbytes > _SMALL:
        yield f"Chunks of {format_size(band_bytes)} are too large to shuffle well. {remedy}"
    elif source.chunks and chunk_bytes(source) < 16 * KiB and view.nbytes > _SMALL:
        yield f"Chunks of {format_size(chunk_bytes(source))} are slow to read. {remedy}"
    if view.dtype == np.float64:
        yield "float64 takes twice the disk and memory of float32. gpuslab convert SRC DST --dtype float32."


def _with_stats(entry: ArrayInfo, view: View) -> ArrayInfo:
    """The entry with its statistics, unless it declares more chunks than could ever be visited."""
    source, absent = view.source, entry.absent_chunks
    count = math.prod(-(-length // size) for length, size in zip(source.shape, source.chunks or ()))
    each = chunk_bytes(source) or view.nbytes

    def exceeds(n_chunks: int, bound: tuple[int, int]) -> bool:
        return n_chunks > bound[0] or n_chunks * each > bound[1]

    if exceeds(count, _MOST_UNCOUNTED) if absent is None else 2 * absent > count and exceeds(absent, _MOST_ABSENT):
        reason = f"it has {count:,} chunks" if absent is None else "most of it was never written"
        note = f"--stats is left out, since {reason}. gpuslab.open(...)[start:stop].describe() reads a part."
        return entry._replace(warnings=(*entry.warnings, note))
    if exceeds(count, _LONG_READ):
        chunks = f", in {count:,} chunks" if source.chunks else ""
        message = f"--stats reads all {format_size(view.nbytes)} of {source.name}{chunks}. That takes a while."
        warn_once(message, about=f"the statistics of {source.name}")
    return entry._replace(stats=_overall(view))


def _overall(view: View) -> dict[str, float | None]:
    """The figures of all values, with None for what JSON can't hold."""
    figures = describe(view.unchecked(), axis=None)._asdict()
    return {
        name: (int if name == "nans" else float)(value) if math.isfinite(value) else None
        for name, value in figures.items()
    }
