"""Sequences of different lengths, as a lazy dataset."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuslab.array.lazy import LazyArray
from gpuslab.array.opening import open_view
from gpuslab.columns.ragged import Elements, InOneArray, OneByOne, RaggedColumn
from gpuslab.common.shown import ReprMixin
from gpuslab.errors import ArgumentError, RowIndexError, WrongTypeError
from gpuslab.io.reads import read_samples
from gpuslab.pickles import stable_name
from gpuslab.sources.formats.sparse import largest_count
from gpuslab.sources.opening.detect import open_source, refuse_masks
from gpuslab.sources.options import Options
from gpuslab.sources.view import numeric_dtype

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_MEASURED_AT_ONCE = 64


@stable_name
class Sequences(ReprMixin):
    """A lazy dataset of sequences.

    An integer index reads one sequence. A slice, a vector or a mask gives sequences again, and reads nothing.
    """

    def __init__(self, elements: Elements, places: np.ndarray, lengths: np.ndarray) -> None:
        self._elements, self._places = elements, places
        self.lengths = lengths
        lengths.flags.writeable = False

    @property
    def _column(self) -> RaggedColumn:
        return RaggedColumn(self._elements, self._places, self.lengths)

    @property
    def dtype(self) -> np.dtype:
        return self._elements.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape, with None for the length."""
        return self._column.shape

    @property
    def nbytes(self) -> int:
        return self._column.nbytes

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: object) -> Any:
        try:
            places, lengths = self._places[index], self.lengths[index]
        except IndexError as error:
            raise RowIndexError(f"{error}, among {len(self)} sequences") from None
        if places.ndim > 1:
            raise RowIndexError("Index sequences by an integer, a slice, a vector or a mask.")
        if places.ndim:
            return Sequences(self._elements, places, lengths)
        return read_samples(RaggedColumn(self._elements, places.reshape(1), lengths.reshape(1)), range(1))

    def __str__(self) -> str:
        return str(self._column)

    def __repr__(self) -> str:
        return f"<gpuslab {self}>"


def sequences(
    values: Any, key: str | None = None, *, lengths: object = None, offsets: object = None, dtype: DTypeLike = None
) -> Sequences:
    """A lazy dataset of sequences, which `Feed` and `batches` serve as a padded batch and a mask.

    Args:
        values: All elements end to end, in anything that `open` takes; or an HDF5 dataset of variable length; or a
            list of arrays.
        key, dtype: As for `open`.
        lengths: Each sequence's length, as an array or a path. It saves a pass over an HDF5 dataset of variable length.
        offsets: Each sequence's first row in `values`. Alone, they begin with 0 and may close with `len(values)`.

    >>> sentences = gpuslab.sequences(np.arange(6), lengths=[2, 1, 3])
    >>> sentences[2]
    array([3, 4, 5])
    """
    is_listed = isinstance(values, (list, tuple)) or (isinstance(values, np.ndarray) and values.dtype == object)
    if is_listed and lengths is None and offsets is None:
        refuse_masks(list(values))
        return _from_list(list(map(np.asarray, values)), dtype)
    if isinstance(values, (str, os.PathLike)) or type(values).__module__.startswith("h5py"):
        source: Any = open_source(values, Options(key))[0].source
        element = (source.dtype.metadata or {}).get("vlen")
        if element is not None and offsets is None:
            return _from_hdf5(source, numeric_dtype(element if dtype is None else dtype), lengths)
    view = open_view(values, key, dtype=dtype)
    return Sequences(InOneArray(view), *_extents(view.shape[0], lengths, offsets))


def _from_list(items: list[np.ndarray], dtype: DTypeLike) -> Sequences:
    if not all(item.ndim and item.dtype.kind in "biufc" for item in items):
        raise WrongTypeError("Each item must be an array of numbers. For elements end to end, give lengths= too.")
    filled = [item for item in items if len(item)] or [np.empty(0)]
    if len(shapes := {item.shape[1:] for item in filled}) > 1:
        raise WrongTypeError(f"Sequences may differ in their first axis only, but elements have shapes {shapes}.")
    common = numeric_dtype(np.result_type(*{item.dtype for item in filled}) if dtype is None else dtype)
    lengths = np.array([len(item) for item in items], np.int64)
    return Sequences(OneByOne(items, "a list", shapes.pop(), common), np.arange(len(items)), lengths)


def _from_hdf5(source: Any, dtype: np.dtype, lengths: object) -> Sequences:
    if len(source.shape) != 1:
        raise WrongTypeError(f"{source.name} has shape {source.shape}. Store one sequence in each row.")
    if lengths is None:
        starts = range(0, source.shape[0], _MEASURED_AT_ONCE)
        lengths = np.fromiter((len(item) for at in starts for item in source.array[at : at + starts.step]), np.int64)
    source.require_unchanged()
    lengths = _vector(lengths, "lengths")
    if len(lengths) != source.shape[0]:
        raise ArgumentError(f"There are {len(lengths)} lengths for the {source.shape[0]} sequences of {source.name}.")
    return Sequences(
        OneByOne(source.array, source.name, (), dtype, source.require_unchanged), np.arange(len(lengths)), lengths
    )


def _vector(given: object, name: str) -> np.ndarray:
    values = np.asarray(LazyArray(open_view(given)))
    if values.ndim != 1 or values.dtype.kind not in "iuf" or not ((values >= 0) & (values % 1 == 0)).all():
        raise ArgumentError(f"{name}= must be a vector of whole numbers from 0; it is {values.dtype} {values.shape}.")
    return values.astype(np.int64)


def _extents(total: int, lengths: object, offsets: object) -> tuple[np.ndarray, np.ndarray]:
    """The first row and the length of each sequence."""
    if lengths is None and offsets is None:
        raise ArgumentError("Say where the sequences are in this array, with lengths= or offsets=.")
    if offsets is None:
        lengths = _vector(lengths, "lengths")
        if lengths.sum() != total:
            raise ArgumentError(f"The lengths add up to {lengths.sum():,}, but there are {total:,} elements.")
        return np.cumsum(lengths) - lengths, lengths
    starts, kind = _vector(offsets, "offsets"), open_view(offsets).dtype
    if len(starts) and total > starts.max() >= largest_count(kind):
        raise ArgumentError(
            f"offsets= were cut off at the largest {kind}, and there are {total:,} elements. Write them again."
        )
    if lengths is None:
        edges = starts if len(starts) and starts[-1] == total else np.append(starts, total)
        if edges[0] != 0 or (np.diff(edges) < 0).any():
            raise ArgumentError(f"offsets= must rise from 0 to at most {total:,}. Or else give lengths= too.")
        return edges[:-1], np.diff(edges)
    lengths = _vector(lengths, "lengths")
    if len(starts) - len(lengths) not in (0, 1):
        raise ArgumentError(f"There are {len(starts):,} offsets and {len(lengths):,} lengths.")
    starts = starts[: len(lengths)]
    if len(outside := np.flatnonzero((starts < 0) | (lengths < 0) | (lengths > total - starts))):
        raise ArgumentError(f"Sequence {outside[0]} ends past the last of the {total:,} elements.")
    return starts, lengths
