"""From the arguments of `batches` and `Feed` to a sampler, with their checks and warnings."""

from __future__ import annotations

import numbers
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from gpuslab.array.lazy import LazyArray
from gpuslab.array.opening import open_view
from gpuslab.columns.column import Column
from gpuslab.columns.places import places_of
from gpuslab.columns.ragged import RaggedColumn
from gpuslab.columns.windows.layout import locality_key_of
from gpuslab.common import settings
from gpuslab.common.arguments import whole_number
from gpuslab.common.ram import require_ram
from gpuslab.common.ranks import launched_shard
from gpuslab.common.rows import checked
from gpuslab.errors import ArgumentError, warn_once
from gpuslab.sampling.bucket_sampler import BucketSampler
from gpuslab.sampling.buckets import Buckets, DrawnBuckets
from gpuslab.sampling.draws import Draws
from gpuslab.sampling.epoch_sampler import Position, Sampler
from gpuslab.sampling.order import BLOCKS_NEEDED, Blocking, Order, default_blocking, leading_column
from gpuslab.sources.derived.windows import Windows
from gpuslab.sources.view import View

_LARGEST_EPOCH = 10**8
_BYTES_TO_LIST_A_ROW = 24
_SMALLER_EPOCH = "Pass a smaller epoch_size, and run through many epochs with steps()."


def choose_sampler(
    columns: Sequence[Column],
    *,
    shuffle: bool | str,
    seed: int,
    drop_last: bool,
    shard: tuple[int, int] | str | None,
    equal_shards: bool,
    rows: object,
    weights: object,
    storage_options: Mapping[str, Any] | None,
    epoch_size: int | None,
    batch_size: int | None,
    max_tokens: int | None,
    block_rows: int | None,
    window_rows: int | None,
) -> Sampler:
    if not columns:
        raise ArgumentError("No array was given. Pass one or more, before batch_size=.")
    for column in columns[1:]:
        if column.shape[0] != columns[0].shape[0]:
            raise ArgumentError(
                f"The arrays must have the same number of rows, but {columns[0]} has {columns[0].shape[0]} "
                f"and {column} has {column.shape[0]}."
            )
    if not isinstance(shuffle, (bool, np.bool_)) and shuffle != "full":
        raise ArgumentError(f"shuffle={shuffle!r} is not one of True, False and 'full'.")
    if shuffle == "full" and block_rows not in (None, 1):
        raise ArgumentError(f"shuffle='full' reads single rows. Leave block_rows={block_rows} out.")
    rank, world = _checked_shard(shard)
    n_stored = columns[0].shape[0]
    subset = None if rows is None else _checked_subset(rows, n_stored, sort=bool(shuffle))
    weights = None if weights is None else _checked_weights(weights, n_stored, storage_options)
    draws = _draws(n_stored, subset, weights, epoch_size)
    n_rows = draws.size if draws else n_stored if subset is None else len(subset)

    ragged = [column for column in columns if isinstance(column, RaggedColumn)]
    if ragged and (block_rows, window_rows) != (None, None):
        raise ArgumentError("Sequences are shuffled by length. Leave block_rows= and window_rows= out.")
    block = 1 if shuffle == "full" else block_rows if block_rows is None else whole_number(block_rows, "block_rows", 1)
    buffer_rows = None if window_rows is None else whole_number(window_rows, "window_rows", 1)
    layouts = [column.layout for column in columns]
    blocking = Blocking(1, 0, 1) if ragged else default_blocking(layouts, n_rows, world, block, buffer_rows)
    places = _places(columns) if shuffle else None
    seed = whole_number(seed, "seed", 0)
    order = Order(n_rows, subset, bool(shuffle), seed, blocking, bool(equal_shards), draws, places)
    size = whole_number(max_tokens if batch_size is None else batch_size, "batch_size", 1)
    sampler = _with_a_batch(Sampler(order, size, bool(drop_last), rank, world))
    if ragged:
        buckets = _buckets(sampler, ragged, "full" if shuffle == "full" else bool(shuffle), max_tokens)
        for column in columns if shuffle else ():
            _warn_if_chunked(column.view)
        return _with_a_batch(BucketSampler(**vars(sampler), buckets=buckets))
    if shuffle and block is None:
        _warn_if_poorly_mixed(leading_column(columns), sampler)
    return sampler


def _places(columns: Sequence[Column]) -> Callable[[np.ndarray], np.ndarray] | None:
    """The key by which a shuffle takes its blocks: that of any windows, or else the leading column's."""
    of_windows = next(filter(None, (locality_key_of(column.view) for column in columns)), None)
    return of_windows or places_of(leading_column(columns))


def _with_a_batch(sampler: Sampler) -> Sampler:
    if sampler.n_batches(Position()) == 0:
        ranks = f" for each of {sampler.world} ranks" if sampler.world > 1 else ""
        dropping = f" of {sampler.batch_size}, as drop_last=True demands" if sampler.drop_last else ""
        n_rows = sampler.order.n_rows
        raise ArgumentError(f"An epoch would have no batch: {n_rows} rows don't make one{dropping}{ranks}.")
    return sampler


def _checked_shard(shard: object) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    if isinstance(shard, str) and shard == "auto":
        shard = launched_shard()
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise ArgumentError(f"shard={shard!r} must be 'auto' or a pair: (this process's rank, the number of ranks).")
    rank, world = whole_number(shard[0], "the shard's rank", 0), whole_number(shard[1], "the number of ranks", 1)
    if rank >= world:
        raise ArgumentError(f"shard={shard!r} has no such rank. Ranks go from 0 to {world - 1}.")
    return rank, world


def _checked_subset(rows: object, n_rows: int, sort: bool) -> np.ndarray:
    index = np.asarray(range(n_rows)[rows] if isinstance(rows, slice) else rows)
    if index.ndim != 1 or (index.size and index.dtype.kind not in "biu"):
        raise ArgumentError(f"rows= must be a vector of row numbers or of bools, not {index.dtype} {index.shape}.")
    if index.dtype == bool:
        if len(index) != n_rows:
            raise ArgumentError(f"rows= is a mask of {len(index)} values, but the arrays have {n_rows} rows.")
        return np.flatnonzero(index)
    return np.sort(checked(index, n_rows)) if sort else checked(index, n_rows).copy()


def _checked_weights(given: object, n_rows: int, storage_options: Mapping[str, Any] | None) -> np.ndarray:
    """A finite number from 0 for each row."""
    stored = _opened(given, storage_options)
    if stored.shape != (n_rows,) or stored.dtype.kind not in "biuf":
        raise ArgumentError(
            f"weights= must be a vector with one real number for each of the arrays' {n_rows:,} rows, also where rows= "
            f"chooses some. It is {stored.dtype} {stored.shape}."
        )
    weights = np.asarray(stored)
    if len(faulty := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ArgumentError(
            f"weights= must be finite and not negative, but that of row {faulty[0]} is {weights[faulty[0]]}. "
            "To leave a row out, give it 0."
        )
    return weights


def _opened(given: object, storage_options: Mapping[str, Any] | None) -> LazyArray | np.ndarray:
    if type(given) is np.ndarray:
        return given
    if isinstance(given, (list, tuple, range)) and all(isinstance(each, numbers.Real) for each in given):
        try:
            return np.array(given, float)
        except OverflowError as error:
            raise ArgumentError(f"weights= must fit float64: {error}. Divide all by the same number.") from None
    try:
        return LazyArray(open_view(given, storage_options=storage_options))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"weights= must be a vector of numbers, or a file that holds one. {error}") from error


def _draws(n_rows: int, subset: np.ndarray | None, weights: np.ndarray | None, epoch_size: object) -> Draws | None:
    """The epochs' draws, or None where an epoch is one pass."""
    n_candidates = n_rows if subset is None else len(subset)
    size = n_candidates if epoch_size is None else whole_number(epoch_size, "epoch_size", 1)
    if n_candidates == 0 or (weights is None and size == n_candidates):
        return None
    if size > max(_LARGEST_EPOCH, 0 if weights is None else n_candidates):
        raise ArgumentError(
            f"An epoch's rows are listed, and epoch_size={size} is over {_LARGEST_EPOCH:,}. {_SMALLER_EPOCH}"
        )
    require_ram(size * _BYTES_TO_LIST_A_ROW, f"The list of an epoch's {size:,} rows", _SMALLER_EPOCH)
    if weights is not None:
        weights = weights if subset is None else weights[subset]
        if not weights.any():
            among = "" if subset is None else " for the rows that rows= chooses"
            raise ArgumentError(f"weights= are all zero{among}, so no row can be drawn.")
    return Draws(n_candidates, size, weights)


def _buckets(plain: Sampler, columns: Sequence[RaggedColumn], shuffle: bool | str, max_tokens: int | None) -> Buckets:
    subset = slice(None) if plain.order.subset is None else plain.order.subset
    lengths = [column.lengths[subset] for column in columns]
    if max_tokens is not None and plain.drop_last:
        raise ArgumentError("With max_tokens= batches differ in size, so none is short. Leave drop_last=True out.")
    for column, each in zip(columns, lengths):
        if max_tokens is not None and each.max() > max_tokens:
            raise ArgumentError(
                f"{(each > max_tokens).sum():,} of the {column} are longer than max_tokens={max_tokens}: number "
                f"{np.arange(len(column.lengths))[subset][each.argmax()]} has {each.max():,} elements. Raise "
                f"max_tokens, or leave them out with rows=sequences.lengths <= {max_tokens}."
            )
    arguments = lengths, shuffle, plain.batch_size, max_tokens, plain.drop_last
    return DrawnBuckets(plain.order.draws, *arguments) if plain.order.draws else Buckets(*arguments)


def _warn_if_chunked(view: View | None) -> None:
    if view and view.band_rows > 1 and view.nbytes > settings.host_memory() // 8:
        warn_once(
            f"Batches of like lengths come from all over {view}, so a chunk is decoded for each sequence. Store it "
            "as npy, or raise host_memory to eight times its size.",
            about=f"bucketing {view.source.name}",
        )


def _warn_if_poorly_mixed(column: Column, sampler: Sampler) -> None:
    view, compact = column.view, column.layout.compact
    if view is None or not (view.band_rows > 1 or compact):
        return
    blocking, buffer_rows = sampler.order.blocking, sampler.largest_buffer(Position())
    buffer_rows = blocking.window_rows if compact else buffer_rows
    # A subset has fewer rows in each block, so more blocks in a shuffle buffer.
    density = min(1.0, sampler.order.n_rows / view.shape[0])
    blocks = buffer_rows / max(1.0, blocking.block_rows * density)
    is_series = isinstance(view.source, Windows) and not sampler.order.places
    if compact and is_series and blocks < BLOCKS_NEEDED and blocking.block_rows * density > 1:
        warn_once(
            f"{view.source.name} are shuffled in blocks of {blocking.block_rows:,} that overlap, and a shuffle "
            f"buffer mixes only {max(1, round(blocks))} of them, where {BLOCKS_NEEDED} are needed. Pass "
            f"window_rows={2 * BLOCKS_NEEDED * blocking.block_rows} with enough host_memory, or a smaller block_rows, "
            "which decodes more.",
            about=f"shuffling {view.source.name}",
        )
    elif not compact and blocking.block_rows > 1 and blocks < BLOCKS_NEEDED:
        warn_once(
            f"{view.source.name} can't be shuffled well: its chunks span {view.band_rows:,} rows, so a shuffle buffer "
            f"of {buffer_rows:,} rows mixes only {max(1, round(blocks))} of them, where {BLOCKS_NEEDED} are needed. "
            f"Run gpuslab convert on it, or pass window_rows={2 * BLOCKS_NEEDED * view.band_rows} with enough "
            "host_memory, or shuffle='full', which is slow.",
            about=f"shuffling {view.source.name}",
        )
