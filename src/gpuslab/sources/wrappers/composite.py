"""Sources whose rows lie in other sources. The columns ask `split_by_shard` where, and read there."""

from __future__ import annotations

import functools
import resource
from typing import Callable, Iterator, NamedTuple, Sequence

import numpy as np

from gpuslab.common.rows import Rows, pick, split_at_edges
from gpuslab.errors import UnreadableError
from gpuslab.pickles import stable_name
from gpuslab.sources.protocol import Details, Source, details_of, with_classes


class ShardRead(NamedTuple):
    """The rows of a request that lie in one shard."""

    source: Callable[[], Source]  # may open a file, so it is for a worker thread to call
    rows: Rows
    positions: Rows  # among the rows asked for


class Composite:
    """A source whose rows lie in others. Its bands are taken to be those of `inner`; where not, it costs time only."""

    def __init__(self, inner: Source, name: str, n_rows: int) -> None:
        self.inner, self.name, self.shape = inner, name, (n_rows, *inner.shape[1:])
        self.dtype, self.chunks, self.borrowed = inner.dtype, inner.chunks, inner.borrowed

    def split_by_shard(self, rows: Rows) -> Iterator[ShardRead]:
        raise NotImplementedError


@stable_name
class Picked(Composite):
    """Some rows of a source, such as those of a split."""

    def __init__(self, inner: Source, rows: Rows) -> None:
        super().__init__(inner, inner.name, len(rows))
        self._rows = rows

    def split_by_shard(self, rows: Rows) -> Iterator[ShardRead]:
        yield ShardRead(lambda: self.inner, pick(self._rows, rows), range(len(rows)))


def most_open_files() -> int:
    """The number of files that one dataset may keep open."""
    return min(max(2, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 32), 64)


class Shards(Composite):
    """Files as one array. A few are open at a time.

    They may differ in dtype from the first one on for which `may_widen` holds. The array's then holds all values.
    """

    classes: Sequence[str] = ()  # that their codes stand for
    nnz: int | None = None  # the number of stored values, if all are sparse matrices
    has_rows = True  # none is a sparse matrix that is stored otherwise

    def __init__(
        self, paths: Sequence[str], open_one: Callable[[str], Source], may_widen: Callable[[Source], bool] | None = None
    ) -> None:
        @functools.lru_cache(most_open_files())
        def shard(number: int) -> Source:
            return open_one(paths[number])

        first, lengths, counts = shard(0), [], []
        dtype, widens = first.dtype, False
        for source in map(shard, range(len(paths))):
            widens = widens or bool(may_widen and may_widen(source))
            is_widened = widens and {dtype.kind, source.dtype.kind} <= set("iuf")
            if source.shape[1:] != first.shape[1:] or not (is_widened or source.dtype.name == dtype.name):
                raise UnreadableError(
                    f"{first.name} is {first.dtype.name} {first.shape} and {source.name} is {source.dtype.name} "
                    f"{source.shape}. Shards must agree in dtype and row shape: name only those of one array."
                )
            dtype = np.promote_types(dtype, source.dtype) if is_widened else dtype
            lengths.append(source.shape[0])
            if (nnz := getattr(source, "nnz", None)) is not None:
                counts.append(nnz)
                self.has_rows &= getattr(source, "has_rows", True)
        if len(counts) == len(paths):
            self.nnz = sum(counts)
        super().__init__(first, f"{first.name} and {len(paths) - 1:,} more", sum(lengths))
        self.dtype, self._shard, self.edges = dtype, shard, np.cumsum([0, *lengths])

    def details(self) -> Details:
        return with_classes(details_of(self.inner), self.classes)

    def split_by_shard(self, rows: Rows) -> Iterator[ShardRead]:
        for number, own_rows, positions in split_at_edges(rows, self.edges):
            yield ShardRead(functools.partial(self._shard, number), own_rows, positions)
