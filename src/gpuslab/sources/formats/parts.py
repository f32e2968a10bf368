"""Reading a part of each row, from the sources that can. A plug-in's source gives whole rows only."""

from __future__ import annotations

import bisect
import itertools
import mmap
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple, Sequence, cast

import numpy as np

from gpuslab.common.rows import Rows, as_slice, as_vector, is_run, runs_of
from gpuslab.common.sizes import KiB, MiB, c_strides
from gpuslab.sources.formats.flat import FlatRows, TransposedFile
from gpuslab.sources.formats.ndarray import MemorySource
from gpuslab.sources.formats.sliceable import SliceableSource
from gpuslab.sources.storage import mapped
from gpuslab.sources.wrappers.axes import Permuted
from gpuslab.sources.wrappers.fields import FieldSource
from gpuslab.sources.wrappers.missing import MissingCheck
from gpuslab.sources.wrappers.unpacking import Unpacked

TILE_BYTES = 4 * MiB
_INDEX_BYTES = 32  # of scratch memory for each entry of a vector

# For each axis, the positions taken, ascending. All are ranges, but for at most one vector, which may repeat.
Tile = Sequence[Rows]


class Costs(NamedTuple):
    gap_bytes: int  # a gap up to this size is cheaper to read than to skip
    skip_bytes: int  # what skipping a wider one counts for


_IN_RAM = Costs(0, 0)
_MAPPED = Costs(2 * KiB, 256)
_ON_DISK = Costs(8 * KiB, KiB)
_ON_A_SERVER = Costs(256 * KiB, TILE_BYTES)  # a tile for each request, so that all wait side by side


class PartReader(NamedTuple):
    read: Callable[[Tile, np.ndarray], int]  # fills an array of the stored dtype, and gives the bytes that it read
    strides: Sequence[int]
    item_bytes: int
    costs: Costs

    def tiles(self, selection: Tile) -> Iterator[tuple[slice, ...]]:
        """Cut a selection, in storage order, into tiles that take about `TILE_BYTES` to read. Gives their places."""
        order = sorted(range(len(selection)), key=lambda axis: -self.strides[axis])
        order = [axis for axis in order if self.strides[axis]]
        places = [slice(None)] * len(selection)
        span = cost = self.item_bytes
        while order:
            axis = order.pop()
            taken, stride = selection[axis], self.strides[axis]
            if isinstance(taken, range):
                each = max(1, int(self._added_cost(taken.step * stride - span, cost)))
                edges: Sequence[int] = range(0, len(taken), max(1, 1 + (TILE_BYTES - cost) // each))
                cost += (len(taken) - 1) * each
            else:
                added = np.maximum(self._added_cost(np.diff(taken) * stride - span, cost), _INDEX_BYTES)
                totals = np.append(0, added.cumsum())
                edges = np.flatnonzero(np.diff(totals // TILE_BYTES, prepend=-1)).tolist()
                cost += int(totals[-1])
            span += int(taken[-1] - taken[0]) * stride
            if len(edges) > 1:
                break
        for corner in itertools.product(*(range(len(selection[slower])) for slower in order)):
            for slower, at in zip(order, corner):
                places[slower] = slice(at, at + 1)
            for start, stop in zip(edges, [*edges[1:], len(taken)]):
                places[axis] = slice(start, stop)
                yield tuple(places)

    def _added_cost(self, gaps: Any, cost: int) -> Any:
        return cost + np.where(gaps <= self.costs.gap_bytes, np.maximum(gaps, 0), self.costs.skip_bytes)


def part_reader(source: Any, field: str | None = None) -> PartReader | None:
    """A reader of parts of the source's rows, or of one field's, whose own axes come last."""
    if isinstance(source, MissingCheck):
        inner = part_reader(source.inner)
        return inner and inner._replace(read=partial(_read_as, source.inner.dtype, inner))
    if isinstance(source, Unpacked):
        inner = part_reader(source.inner)
        return inner and inner._replace(read=partial(_read_unpacked, source, inner))
    if hasattr(source, "fill_value"):  # netCDF's PaddedSource, whose module would import h5py
        inner = part_reader(source.inner) if field is None else None
        return inner and inner._replace(read=partial(_read_padded, source, inner))
    if isinstance(source, FieldSource):
        return part_reader(source.inner, source.field)
    if isinstance(source, (Permuted, TransposedFile)):
        is_mapped = isinstance(source, TransposedFile)
        inner = _of_file(source.inner, field, _read_mapped, _MAPPED) if is_mapped else part_reader(source.inner, field)
        return inner and _permuted(inner, [*source.order, *range(len(source.order), len(inner.strides))])
    if isinstance(source, FlatRows):
        return _of_file(source, field, _read_stretches, _costs_of(source))
    if isinstance(source, MemorySource):
        array = source.array if field is None else source.array[field]
        strides = [max(1, abs(each)) for each in array.strides]
        if source.mapping is None:
            return PartReader(partial(_read_array, array), strides, array.itemsize, _IN_RAM)
        return PartReader(partial(_read_memmap, array, source), strides, array.itemsize, _MAPPED)
    if isinstance(source, SliceableSource) and source.chunks is None and source.takes_regions():
        strides = list(c_strides(source.shape, source.dtype.itemsize))
        if field is None:
            return PartReader(partial(_read_sliced, source), strides, source.dtype.itemsize, _IN_RAM)
        strides += [0] * source.dtype[field].ndim  # a record is read whole, so these are never cut
        return PartReader(partial(_read_records, source, field), strides, source.dtype.itemsize, _IN_RAM)
    return None


def _read_as(dtype: np.dtype, reader: PartReader, tile: Tile, out: np.ndarray) -> int:
    return reader.read(tile, out.view(dtype))


def _read_unpacked(source: Unpacked, reader: PartReader, tile: Tile, out: np.ndarray) -> int:
    stored = np.empty_like(out, source.inner.dtype)
    nbytes = reader.read(tile, stored)
    source.unpack(stored, out)
    return nbytes


def _read_padded(source: Any, reader: PartReader, tile: Tile, out: np.ndarray) -> int:
    written = [taken[: bisect.bisect_left(taken, length)] for taken, length in zip(tile, source.inner.shape)]
    out[...] = source.fill_value
    return reader.read(written, out[tuple(slice(len(taken)) for taken in written)]) if all(map(len, written)) else 0


def _permuted(inner: PartReader, order: Sequence[int]) -> PartReader:
    back = np.argsort(order).tolist()
    return inner._replace(
        read=lambda tile, out: inner.read([tile[axis] for axis in back], out.transpose(back)),
        strides=[inner.strides[axis] for axis in order],
    )


def _as_rows(array: np.ndarray, tile: Tile, out: np.ndarray) -> tuple[np.ndarray, Any, np.ndarray]:
    """The tile as `array[rows]`, and `out` to match."""
    array = array[tuple(as_slice(taken) if isinstance(taken, range) else slice(None) for taken in tile)]
    for axis, taken in enumerate(tile):
        if not isinstance(taken, range):
            return array.swapaxes(0, axis), taken, out.swapaxes(0, axis)
    return array, slice(None), out


def _read_array(array: np.ndarray, tile: Tile, out: np.ndarray) -> int:
    array, rows, out = _as_rows(array, tile, out)
    out[...] = array[rows]
    return out.nbytes


def _read_memmap(array: np.ndarray, source: MemorySource, tile: Tile, out: np.ndarray) -> int:
    nbytes = _copy_mapped(array, tile, out)
    source.require_file_unchanged()
    return nbytes


def _copy_mapped(array: np.ndarray, tile: Tile, out: np.ndarray, after: Callable[[], object] = int) -> int:
    array, rows, out = _as_rows(array, tile, out)
    block = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
    nbytes = mapped.copy_rows(array, rows, block, after, _MAPPED.gap_bytes)
    if block is not out:
        out[...] = block
    return nbytes


def _read_sliced(source: SliceableSource, tile: Tile, out: np.ndarray) -> int:
    """Rows go run by run, as they do when they are read whole."""
    for axis, taken in enumerate(tile):
        if not isinstance(taken, range) or not (axis or is_run(taken)):
            for start, stop in runs_of(as_vector(taken)):
                run, place = range(taken[start], taken[stop - 1] + 1), (*[slice(None)] * axis, slice(start, stop))
                _read_sliced(source, [*tile[:axis], run, *tile[axis + 1 :]], out[place])
            return out.nbytes
    out[...] = source.region(tuple(slice(each[0], each[-1] + 1, cast(range, each).step) for each in tile))
    return out.nbytes


def _read_records(source: SliceableSource, field: str, tile: Tile, out: np.ndarray) -> int:
    rank = len(source.shape)
    records = np.empty(out.shape[:rank], source.dtype)
    nbytes = _read_sliced(source, tile[:rank], records)
    _read_array(records[field], [*map(range, records.shape), *tile[rank:]], out)
    return nbytes


class _Strided(NamedTuple):
    """Where an array, or a field of one, lies in a file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    strides: Sequence[int]


def _costs_of(flat: FlatRows) -> Costs:
    return _ON_A_SERVER if flat.is_remote else _ON_DISK


def _of_file(flat: FlatRows, field: str | None, read: Callable[..., int], costs: Costs) -> PartReader:
    dtype, within = (flat.dtype, 0) if field is None else cast(Any, flat.dtype.fields)[field][:2]
    strides = c_strides(flat.shape, flat.dtype.itemsize) + c_strides(dtype.shape, dtype.base.itemsize)
    layout = _Strided(flat.shape + dtype.shape, dtype.base, flat.offset + within, strides)

    def read_tile(tile: Tile, out: np.ndarray) -> int:
        nbytes = read(flat, layout, tile, out)
        flat.end_read(-(-out.nbytes * flat.dtype.itemsize // dtype.itemsize))  # a field stands for its records
        return nbytes

    return PartReader(read_tile, strides, dtype.base.itemsize, costs)


def _read_mapped(flat: Any, layout: _Strided, tile: Tile, out: np.ndarray) -> int:
    flat.file.require_unchanged()
    mapping = mmap.mmap(flat.file.descriptor, 0, access=mmap.ACCESS_READ)
    stored: np.ndarray = np.ndarray(layout.shape, layout.dtype, mapping, layout.offset, layout.strides)
    return _copy_mapped(stored, tile, out, lambda: mapping.madvise(mmap.MADV_DONTNEED))


def _read_stretches(flat: FlatRows, layout: _Strided, tile: Tile, out: np.ndarray) -> int:
    """The last axes, as far as their gaps are narrow, make up a cell. Cells that lie close together share a read."""
    gap_bytes = _costs_of(flat).gap_bytes
    n_outer, span = len(tile), out.itemsize
    steps: list[int] = []
    while n_outer and isinstance(taken := tile[n_outer - 1], range):
        step = taken.step * layout.strides[n_outer - 1] if len(taken) > 1 else 0
        if step - span > gap_bytes:
            break
        n_outer, span, steps = n_outer - 1, span + (len(taken) - 1) * step, [step, *steps]
    first = layout.offset + sum(int(taken[0]) * stride for taken, stride in zip(tile, layout.strides))
    if not n_outer:
        in_place = span == out.nbytes and out.flags.c_contiguous
        buffer = out if in_place else np.empty(span, np.uint8)
        flat.read_stretches([first], [span], buffer)
        if not in_place:
            out[...] = np.ndarray(out.shape, out.dtype, buffer, 0, steps)
        return span

    cells = np.array(first)
    for taken, stride in zip(tile[:n_outer], layout.strides):
        cells = np.add.outer(cells, (as_vector(taken) - taken[0]) * stride)
    ordered = np.sort(cells, axis=None, kind="stable")  # they are in order, unless a row is repeated
    is_first = np.append(True, np.diff(ordered) - span > gap_bytes)
    starts = ordered[is_first]
    lengths = ordered[np.append(is_first[1:], True)] + span - starts
    buffer = np.empty(lengths.sum(), np.uint8)
    flat.read_stretches(starts.tolist(), lengths.tolist(), buffer)
    places = cells + (np.cumsum(lengths) - lengths - starts)[np.searchsorted(starts, cells, "right") - 1]
    shape = (len(buffer) - span + 1, *out.shape[n_outer:])
    out[...] = np.ndarray(shape, out.dtype, buffer, 0, (1, *steps))[places]  # which has a cell at each byte
    return len(buffer)
