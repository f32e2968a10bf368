"""Sparse matrices as SciPy and AnnData keep them: a few arrays, of which the columns make dense rows."""

from __future__ import annotations

import copy
import math
import shlex
import sys
from typing import Any, Callable, Mapping, Sequence, cast

import numpy as np

from gpuslab.errors import UnreadableError, WrongTypeError
from gpuslab.pickles import stable_name
from gpuslab.sources.formats.ndarray import MemorySource
from gpuslab.sources.names import is_url, plain_text
from gpuslab.sources.options import Location, Options
from gpuslab.sources.protocol import Details, Source, details_of
from gpuslab.sources.view import Derived, View

# Each format's arrays, with their numbers of dimensions.
PARTS = {
    "csr": {"data": 1, "indices": 1, "indptr": 1},
    "csc": {"data": 1, "indices": 1, "indptr": 1},
    "bsr": {"data": 3, "indices": 1, "indptr": 1},
    "coo": {"data": 1, "row": 1, "col": 1},
    "dia": {"data": 2, "offsets": 1},
}
_OF_THE_ENCODING = ("encoding-type", "encoding-version", "shape", "h5sparse_format", "h5sparse_shape")


def marked_format(attributes: Mapping[str, Any]) -> str | None:
    """The format that the attributes of a group of AnnData's name, if it is a sparse matrix."""
    for name in ("encoding-type", "h5sparse_format"):
        mark = plain_text(attributes.get(name))
        if mark in ("csr_matrix", "csc_matrix", "csr", "csc"):
            return mark[:3]
    return None


def matrix_in_group(name: str, attributes: Mapping[str, Any], part: Callable[[str], Source | None]) -> SparseMatrix:
    """The matrix in a group that has a `marked_format`. `part` opens one of its members."""
    shape = attributes.get("shape", attributes.get("h5sparse_shape"))
    return SparseMatrix(name, marked_format(attributes) or "", shape, part)


@stable_name
class SparseMatrix(Derived):
    """A source made of a sparse matrix's arrays.

    Its rows can be read where `has_rows`. `gpuslab convert` reads the other formats too.
    """

    is_transposed = False

    def __init__(self, name: str, format: str, shape: object, part: Callable[[str], Source | None]) -> None:
        """`part` opens one of its arrays. `views` has them in the order of `PARTS`."""
        self.name, self.format = name, format
        self.stored_shape = self._checked_shape(shape)
        views = [_view_of(self._checked_part(key, part(key))) for key in PARTS[format]]
        super().__init__(name, self.stored_shape, views[0].dtype, views)
        self.checked_stretches: set[int] = set()  # of indptr
        self._require_lengths(views)

    @property
    def nnz(self) -> int:
        """The number of stored values."""
        return math.prod(self.views[0].shape)

    @property
    def has_rows(self) -> bool:
        return self.format == ("csc" if self.is_transposed else "csr")

    def require_rows(self) -> None:
        if not self.has_rows:
            turned = " whose columns are asked for as rows" if self.is_transposed else ""
            place = shlex.quote(self.name.rstrip("/").rstrip(":")) + (" --axis 1" if self.is_transposed else "")
            raise WrongTypeError(
                f"{self.name} is a sparse matrix in {self.format.upper()} format{turned}, so a row lies all over it. "
                f"Run gpuslab convert {place} rows.npz, which stores it by rows (CSR), in bounded memory. A name that "
                "ends in .zarr or .h5 gives dense rows."
            )

    def permuted(self, order: Sequence[int]) -> SparseMatrix:
        turned = copy.copy(self)
        turned.shape, turned.is_transposed = self.shape[::-1], not self.is_transposed
        return turned

    def details(self) -> Details:
        """The details of the group around its values."""
        data = self.views[0].source
        own = Details() if isinstance(data, MemorySource) else details_of(data)
        groups = list(own.groups().items())
        attributes = groups.pop()[1] if groups else {}
        return Details(
            compression=", ".join(filter(None, [f"sparse {self.format.upper()}", own.compression])),
            attributes={name: attributes[name] for name in _readable(attributes) if name not in _OF_THE_ENCODING},
            groups=lambda: dict(groups),
            all_groups=own.all_groups,
            other_files=own.other_files,
            key=own.key.rpartition("/")[0],
            neighbour=own.neighbour,
        )

    def damaged(self, reason: str) -> UnreadableError:
        return UnreadableError(f"{self.name} is a damaged sparse matrix: {reason}. Save it again.")

    def _checked_shape(self, shape: object) -> tuple[int, ...]:
        lengths = np.asarray(shape)
        is_numbers = lengths.ndim == 1 and lengths.dtype.kind in "iuf"
        if not (is_numbers and all(0 <= length < 2**63 and length % 1 == 0 for length in lengths.tolist())):
            raise self.damaged(f"its shape is given as {shape!r}")
        if len(lengths) != 2:
            raise WrongTypeError(
                f"{self.name} is a sparse array of shape {tuple(lengths.tolist())}, and gpuslab reads sparse matrices. "
                "Use array.reshape(array.shape[0], -1).tocsr()."
            )
        return tuple(map(int, lengths))

    def _checked_part(self, key: str, part: Source | None) -> Source:
        if part is None:
            raise self.damaged(f"it has no array {key!r}")
        if len(part.shape) != PARTS[self.format][key] or part.dtype.kind not in ("biufc" if key == "data" else "iuf"):
            raise self.damaged(f"its {key} is {part.dtype} {part.shape}")
        return part

    def _require_lengths(self, views: Sequence[View]) -> None:
        """Raises unless the arrays' lengths and dtypes suit the matrix's shape."""
        data, (n_rows, n_columns) = views[0].shape, self.stored_shape
        n_major, n_minor = (n_columns, n_rows) if self.format == "csc" else (n_rows, n_columns)
        if self.format == "bsr":
            if 0 in data[1:] or any(length % size for length, size in zip(self.stored_shape, data[1:])):
                raise self.damaged(f"blocks of shape {data[1:]} don't make up its shape {self.stored_shape}")
            n_major, n_minor = n_major // data[1], n_minor // data[2]
        highest = {"indptr": data[0], "indices": n_minor - 1, "row": n_rows - 1, "col": n_columns - 1}
        for key, part in zip(PARTS[self.format], views):
            if part.shape[0] != (due := n_major + 1 if key == "indptr" else data[0]):
                reason = f"its shape {self.stored_shape} needs" if key == "indptr" else "its data has"
                raise self.damaged(f"its {key} has {part.shape[0]:,} entries, and {reason} {due:,}")
            if key in highest and highest[key] > largest_count(part.dtype):  # a writer such as HDF5 clips it in silence
                raise self.damaged(f"its {key} must reach {highest[key]:,}, which {part.dtype} can't hold")


def largest_count(dtype: np.dtype) -> int:
    """The number up to which this dtype holds all whole numbers."""
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 2 ** (int(np.finfo(dtype).nmant) + 1)


def _view_of(part: Source) -> View:
    # The location only tells the columns of a server. A pickle names that of the matrix.
    return View.whole(part, Location(part.name, Options()) if is_url(part.name) else None)


def _readable(attributes: Mapping[str, Any]) -> list[str]:
    """The names of the attributes that can be read. h5py also lists those of types that it lacks."""
    names = []
    for name in attributes:
        try:
            attributes[name]
        except (OSError, TypeError):
            continue
        names.append(name)
    return names


def is_sparse(source: Source) -> bool:
    """Whether this is a sparse matrix, or shards that all are."""
    return getattr(source, "nnz", None) is not None


def is_scipy_sparse(data: object) -> bool:
    """`scipy.sparse.issparse` without the import: a value can't come from a library that nobody imported."""
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(data))


@stable_name
class ScipyMatrix(SparseMatrix):
    """A matrix that the user holds. Its arrays are looked up for each read, since SciPy's methods replace them."""

    def __init__(self, matrix: Any, borrowed: bool = True, is_transposed: bool = False) -> None:
        self.matrix, self._is_lent, name = matrix, borrowed, f"a SciPy {type(matrix).__name__}"
        if matrix.format not in ("csr", "csc"):
            raise _not_by_rows(name, matrix.format, "matrix")
        super().__init__(name, matrix.format, matrix.shape, self._part)
        self.shape, self.is_transposed = self.shape[:: -1 if is_transposed else 1], is_transposed

    def _part(self, key: str) -> Source:
        return MemorySource(getattr(self.matrix, key), self._is_lent)

    @property
    def views(self) -> Sequence[View]:
        matrix, (arrays, views) = self.matrix, self._latest
        if any(getattr(matrix, key) is not array for key, array in zip(PARTS[self.format], arrays)):
            views = [_view_of(self._part(key)) for key in PARTS[self.format]]
        if (matrix.shape, views[0].dtype) != (self.stored_shape, self.dtype):
            raise UnreadableError(
                f"{self.name} was {self.dtype} {self.stored_shape} when it was opened, and is {matrix.dtype} "
                f"{matrix.shape} now. Open it again."
            )
        if views is not self._latest[1]:
            self._require_lengths(views)
            self.views = views
        return views

    @views.setter
    def views(self, views: Sequence[View]) -> None:
        self._latest = [cast(MemorySource, view.source).aliases[0] for view in views], views

    def require_rows(self) -> None:
        if not self.has_rows:
            raise _not_by_rows(self.name, self.format, "matrix.T" if self.is_transposed else "matrix")

    def copied(self) -> ScipyMatrix:
        """A copy, which the user's writes don't reach."""
        return ScipyMatrix(self.matrix.copy(), False, self.is_transposed)

    def __reduce__(self) -> tuple[object, ...]:
        return ScipyMatrix, (self.matrix, self._is_lent, self.is_transposed)


def _not_by_rows(name: str, format: str, matrix: str) -> WrongTypeError:
    return WrongTypeError(
        f"{name} is in {format.upper()} format, so the rows that are asked for lie all over it. Pass {matrix}.tocsr(). "
        "If RAM can't hold that copy, save it with scipy.sparse.save_npz and run gpuslab convert SRC.npz rows.npz."
    )
