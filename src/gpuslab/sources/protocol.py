"""What the columns need from a storage format. Every method may be called from several threads at once."""

from __future__ import annotations

import collections
from typing import Any, Callable, Mapping, NamedTuple, Protocol, Sequence

import numpy as np

from gpuslab.sources.regions import Region, StorageLayout


class Source(Protocol):
    """A stored array. It is a `RowSource`, a `ChunkSource`, or made of other sources."""

    name: str  # where the data is, for messages
    shape: tuple[int, ...]
    dtype: np.dtype  # as stored, byte order included
    borrowed: bool  # the user holds it too, and may write to it

    @property
    def chunks(self) -> tuple[int, ...] | None: ...


class RowSource(Source, Protocol):
    """Storage with no chunks, from which any run of rows can be read alone. A flat file also has `scatter`."""

    def layout(self) -> StorageLayout | None:
        """How its values lie in storage, or None where only whole rows can be read."""

    def read_region(self, region: Region, out: np.ndarray) -> int:
        """Fills `out`, which is of the stored dtype, and gives the bytes that it read."""


class ChunkSource(Source, Protocol):
    """Storage that is decoded a whole chunk at a time."""

    @property
    def chunks(self) -> tuple[int, ...]: ...

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray:
        """The chunk at this place in the grid; at the array's edge it may be cut short.

        `out`, where given, is C-contiguous, of the stored dtype and a whole chunk's shape. A source that can decode
        straight into it does so and returns it.
        """


class Wrapped(RowSource, Protocol):
    """The source under a wrapper that takes either kind. It has `read_chunk` if it has chunks, and else the others."""

    def read_chunk(self, index: tuple[int, ...], out: np.ndarray | None) -> np.ndarray: ...


class InMemory:
    """A source that is an ndarray, or a part of the memmap `mapping`."""

    array: np.ndarray
    mapping: np.memmap | None


def chunk_region(source: ChunkSource, index: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(i * size, min((i + 1) * size, n)) for i, size, n in zip(index, source.chunks, source.shape))


NO_ATTRIBUTES: Mapping[str, Any] = {}  # this very object stands for a format that has none


class Neighbour(NamedTuple):
    """Another array or a group of the same file."""

    attributes: Mapping[str, Any]
    dimensions: Callable[[], Sequence[str | None]] = tuple
    values: Callable[[], np.ndarray | None] = lambda: None  # all of them, which may be text


class Details(NamedTuple):
    """What a source may tell of itself through a method `details`, or through the source `inner` that it wraps."""

    compression: str | None = None
    attributes: Mapping[str, Any] = NO_ATTRIBUTES
    groups: Callable[[], Mapping[str, Mapping[str, Any]]] = dict  # the attributes of the groups around it, by key
    all_groups: Callable[[], Mapping[str, Mapping[str, Any]]] = dict  # and of all in its file
    fill_value: Any = None
    other_files: Sequence[str] = ()  # that hold its values
    count_absent: Callable[[], int | None] = lambda: 0  # chunks never written; None if too many to count
    is_transposed: bool = False  # a row's values don't lie together
    is_netcdf: bool = False  # a variable of a netCDF file
    has_known_gaps: Callable[[], bool] = lambda: False  # parts never written, where it costs little to know
    key: str = ""  # in its file, with no slash before it
    dimensions: Callable[[], Sequence[str | None]] = tuple  # for each stored axis, the key of its coordinate
    neighbour: Callable[[str], Neighbour | None] = lambda key: None


def details_of(source: Source) -> Details:
    if hasattr(source, "details"):
        return source.details()
    return details_of(source.inner) if hasattr(source, "inner") else Details()


def dtype_metadata(dtype: np.dtype) -> Mapping[str, Any]:
    """What a format has noted in a dtype, such as h5py's enum."""
    return dtype.metadata or {}


def with_classes(details: Details, classes: Sequence[str]) -> Details:
    """The first shard's details, with the classes of all shards if they have any."""
    attributes: Any = collections.ChainMap({"classes": list(classes)}, details.attributes)  # type: ignore[arg-type]
    return details._replace(attributes=attributes, key="") if classes else details
