"""A stored vector of text, such as the names of images. It is indexed and copied, and never goes to a device."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from gpuslab.array.indexing import normalised
from gpuslab.array.operations import row_numbers
from gpuslab.common.arguments import unnamed_in_errors
from gpuslab.common.rows import Rows, checked, groups, pick, split_at_edges
from gpuslab.common.sizes import MiB
from gpuslab.errors import GpuslabError, RowIndexError, UnreadableError
from gpuslab.io.reads import read_rows
from gpuslab.pickles import stable_name
from gpuslab.sources.formats.npy_header import FileNotes
from gpuslab.sources.formats.sliceable import SliceableSource
from gpuslab.sources.opening.members import is_text_dtype
from gpuslab.sources.opening.stored import by_format, file_or_store, open_stored
from gpuslab.sources.options import Location, Options
from gpuslab.sources.protocol import details_of
from gpuslab.sources.storage.stores import Store
from gpuslab.sources.storage.versions import Versions
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.composite import most_open_files

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

BLOCK_ROWS = 4096  # that are read or written together


class _Vector(NamedTuple):
    """The text in one file."""

    name: str
    key: str | None
    length: int
    block_rows: int
    read: Callable[[int, int], Sequence[str | bytes]]  # from a row to another, within one block
    attributes: Mapping[str, Any]
    other_files: Sequence[str] = ()


def _vector_at(path: str, options: Options, versions: Versions) -> _Vector | None:
    def in_a_file(file: object) -> _Vector | None:
        opened = open_stored(path, options, versions, FileNotes())
        source: Any = opened.source
        if len(getattr(source, "shape", ())) != 1 or source.dtype.names or not is_text_dtype(source.dtype):
            return None
        view, details = View(source, None, (range(source.shape[0]),), frozenset(), (source.dtype,)), details_of(source)

        def read(start: int, stop: int) -> Any:
            is_of_h5py = isinstance(source, SliceableSource)
            return source.region((slice(start, stop),)) if is_of_h5py else read_rows(view, range(start, stop))

        rows, chunk = min(BLOCK_ROWS, MiB // max(1, source.dtype.itemsize)), (source.chunks or (1,))[0]
        rows = chunk * max(1, rows // chunk)
        return _Vector(source.name, opened.key, source.shape[0], rows, read, details.attributes, details.other_files)

    def in_zarr(store: Store) -> _Vector | None:
        from gpuslab.sources.formats.zarr.array import open_zarr_text

        if (found := open_zarr_text(store, options)) is None:
            return None
        texts, attributes = found
        return _Vector(texts.name, texts.key, texts.length, texts.block_rows, texts.read, attributes)

    stored = file_or_store(path, options, versions)
    return by_format(stored, npy=in_a_file, npz=in_a_file, hdf5=in_a_file, zarr=in_zarr, other=lambda file: None)


@stable_name
class StoredText:
    """One vector of text, or one in each of several shards. It pickles as its location."""

    def __init__(self, location: Location, length: int | None = None) -> None:
        self.location = location
        paths, options, versions = location.paths, location.options, Versions()

        @functools.lru_cache(most_open_files())
        def shard(number: int) -> _Vector:
            if (vector := _vector_at(paths[number], options, versions)) is None:
                raise UnreadableError("This is no vector of text that gpuslab reads.")
            return vector

        self._shard, self.first = shard, shard(0)
        self._edges = np.cumsum([0, *(shard(number).length for number in range(len(paths)))])
        self.length = int(self._edges[-1])
        if length not in (None, self.length):
            raise UnreadableError(f"{self.first.name} had {length:,} rows when it was pickled. Open it anew.")

    def __reduce__(self) -> tuple[object, ...]:
        return StoredText, (self.location, self.length)

    def read(self, rows: Rows) -> np.ndarray:
        """These rows as str. Each block is read once."""
        texts = np.empty(len(rows), object)
        for number, in_shard, places in split_at_edges(rows, self._edges) if len(rows) else ():
            vector, in_shard, places = self._shard(number), np.asarray(in_shard), np.asarray(places)
            for _, positions in groups(in_shard // vector.block_rows) if len(in_shard) else ():
                wanted = in_shard[positions]
                start = int(wanted.min())
                try:
                    block = vector.read(start, int(wanted.max()) + 1)
                    texts[places[positions]] = [as_text(block[row]) for row in (wanted - start).tolist()]
                except (LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
                    if isinstance(error, GpuslabError):
                        raise
                    raise UnreadableError(f"The text in {vector.name} can't be read: {error}.") from error
        return texts


def as_text(value: str | bytes) -> str:
    """Bytes that are no UTF-8 are kept as `os.fsdecode` keeps them, so that a name still opens its file."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


@stable_name
@unnamed_in_errors
class TextArray:
    """A read-only vector of str that stays where it is stored.

    A slice is another one. A number gives a str, and numbers or a mask give an ndarray of them.
    """

    dtype, ndim = np.dtype(object), 1

    def __init__(self, stored: StoredText, rows: Rows) -> None:
        self._stored, self._rows = stored, rows

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def size(self) -> int:
        return len(self)

    @property
    def attrs(self) -> Mapping[str, Any]:
        return dict(self._stored.first.attributes)

    @property
    def name(self) -> str:
        return self._stored.first.name

    @property
    def key(self) -> str | None:
        return self._stored.first.key

    @property
    def files(self) -> list[str]:
        return [*self._stored.location.paths, *self._stored.first.other_files]

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<gpuslab lazy array: {self.name} (shape {self.shape}, text)>"

    def __getitem__(self, index: object) -> Any:
        entry, *more = (entry for entry in normalised(index, self.shape) if entry is not Ellipsis)
        if more:
            raise RowIndexError("A vector of text takes one index. numpy.asarray(array) gives an ndarray.")
        if isinstance(entry, slice):
            return TextArray(self._stored, self._rows[entry])
        rows = checked(np.asarray(entry), len(self))
        return self._stored.read(pick(self._rows, rows.ravel())).reshape(rows.shape)[()]

    def subset(self, rows: object) -> TextArray:
        """These rows, by their numbers or a mask, as a lazy array."""
        return TextArray(self._stored, pick(self._rows, row_numbers(rows, len(self))))

    def pieces(self) -> Iterator[np.ndarray]:
        """All rows, some thousands at a time."""
        step = max(BLOCK_ROWS, self._stored.first.block_rows)
        return (self._stored.read(self._rows[start : start + step]) for start in range(0, len(self), step))

    def __iter__(self) -> Iterator[str]:
        return (text for piece in self.pieces() for text in piece)

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray:
        return self._stored.read(self._rows).astype(object if dtype is None else dtype, copy=False)

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != other

    def tolist(self) -> list[str]:
        return list(self)


def open_text(paths: Sequence[str], options: Options) -> TextArray | None:
    """None unless `options.key` names a vector of text in each of these files."""
    try:
        stored = StoredText(Location(tuple(paths), options))
    except GpuslabError:
        return None
    return TextArray(stored, range(stored.length))
