"""The memory of a private copy: address space for all of it, which is filled at its first write."""

from __future__ import annotations

import gc
import mmap
import threading
import weakref
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Protocol

import numpy as np

from gpuslab.array.operations import writes_to_first
from gpuslab.array.snapshot import Snapshot
from gpuslab.columns.kinds import column_of
from gpuslab.common.cached import cached_property
from gpuslab.common.ram import require_ram
from gpuslab.common.rows import as_slice
from gpuslab.common.sizes import MiB
from gpuslab.errors import ReadOnlyError, TooLargeError
from gpuslab.io.reads import read_samples
from gpuslab.sources.opening.large_npy import MAP_NORESERVE
from gpuslab.sources.view import View

_TRIM_BYTES = 64 * MiB
_REMEDY = "To change data that is larger than RAM, write a new file with gpuslab.create."


class Part(Protocol):
    """A private copy, or a slice of one."""

    _rows: range  # of the whole copy

    @property
    def _view(self) -> View: ...


class Borrower:
    """The mark that a part of the copy was borrowed while lazy. It lives as long as the view that was lent."""

    def __init__(self, part: Part, axes: tuple[range, ...]) -> None:
        self.part, self.axes = part, axes
        self.follow: Callable[[View], None] | None = None  # takes the real copy, once there is one


class _Loan(NamedTuple):
    """Rows that were handed out as an ndarray before the first write."""

    rows: range
    memory: weakref.ref[np.ndarray]  # lives as long as any view of the rows
    given: weakref.ref[LentRows]


class CopiedRows:
    """What a private copy and its slices share.

    Attributes:
        snapshot: Where the values are until the first write. None from then on.
        parts: The private copy and its slices, as far as they live. No other rows can be reached.
    """

    def __init__(self, view: View) -> None:
        self._loans: list[_Loan] = []
        self.snapshot: Snapshot | None = Snapshot(view)
        if (hold := self.snapshot.view.hold) and hold is not view.hold:
            hold.give_way = weakref.WeakMethod(self.make_real)
        self.parts: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()
        self.borrowers: weakref.WeakSet[Borrower] = weakref.WeakSet()
        self.name, self.row_bytes, self._shape, self._dtype = str(view), view.row_bytes, view.shape, view.dtype
        self._real: np.ndarray | None = None
        self._lent_bytes = 0
        self._lock = threading.RLock()

    def __del__(self) -> None:
        self._unlock_loans()

    @cached_property
    def _memory(self) -> mmap.mmap:
        try:
            return mmap.mmap(-1, max(1, self._shape[0] * self.row_bytes), mmap.MAP_PRIVATE | MAP_NORESERVE)
        except OSError as error:
            raise TooLargeError(f"There is no address space for a copy of {self.name}. {_REMEDY}") from error

    def array(self) -> np.ndarray:
        """The whole copy. Until it is real, each call gives a new object, which every view of it keeps alive."""
        return self._real if self._real is not None else np.ndarray(self._shape, self._dtype, self._memory)

    def lend(self, rows: range, choose: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The view that `choose` takes of the array. It lies within these consecutive rows, and is read now."""
        with self._lock:
            array = self.array()
            if self.snapshot is None:
                return choose(array)
            if self._lent_bytes > _TRIM_BYTES + len(self._loans) * mmap.PAGESIZE // 2:
                self._trim()
            require_ram(len(rows) * self.row_bytes, f"A copy of this much of {self.name}", _REMEDY)
            self._fill(array, rows)
            given = LentRows.of(choose(array), self)
            self._loans.append(_Loan(rows, weakref.ref(array), weakref.ref(given)))
            self._lent_bytes += max(mmap.PAGESIZE, len(rows) * self.row_bytes)
            return given

    def rows_in_reach(self) -> list[range]:
        """The rows of the living parts as ascending ranges: the longest, and those that reach outside it."""
        ascending = {rows if rows.step > 0 else rows[::-1] for rows in (part._rows for part in self.parts.values())}
        longest = max(ascending, key=len, default=range(0))
        is_run = longest.step == 1
        return [
            longest,
            *(r for r in ascending - {longest} if r and not (is_run and r[0] in longest and r[-1] in longest)),
        ]

    def make_real(self) -> None:
        """Reads all rows that can still be reached. From now on they may be written to."""
        with self._lock:
            if self.snapshot is None:
                return
            if not self.may_change():
                gc.collect()  # a feed that has been dropped
                self._require_no_borrower()
            runs, array = self.rows_in_reach(), self.array()
            require_ram(min(sum(map(len, runs)), len(array)) * self.row_bytes, f"Changing {self.name}", _REMEDY)
            for rows in runs:
                self._fill(array, rows)
            self._real, self.snapshot = array, None
            self._unlock_loans()
            for borrower in list(self.borrowers):
                if borrower.follow:
                    borrower.follow(borrower.part._view)

    def has_one_user(self) -> bool:
        """Whether one part is all that can still see the rows."""
        return len(self.parts) == 1 and not self.borrowers and all(loan.memory() is None for loan in self._loans)

    def may_change(self) -> bool:
        """Whether every borrower would see a write."""
        return all(borrower.follow for borrower in self.borrowers)

    def _require_no_borrower(self) -> None:
        if not self.may_change():
            raise ReadOnlyError(
                f"This copy of {self.name} was passed to a feed or to open before its first write, and they would miss "
                "the change. Write array = numpy.asarray(array) before you pass it."
            )

    def _fill(self, array: np.ndarray, rows: range) -> None:
        assert self.snapshot is not None
        column = column_of(self.snapshot.checked())
        if rows and self.row_bytes and rows.step == 1:
            read_samples(column, rows, array[as_slice(rows)])
        elif rows and self.row_bytes:
            array[as_slice(rows)] = read_samples(column, rows)

    def _unlock_loans(self) -> None:
        for loan in self._loans:
            if (given := loan.given()) is not None:
                given.flags.writeable = True
        self._loans = []

    def _trim(self) -> None:
        """Frees the rows that are no longer lent, so that a loop over a large array takes bounded memory."""
        self._loans = [loan for loan in self._loans if loan.memory() is not None]
        self._lent_bytes, start = 0, 0
        for rows in sorted([*(loan.rows for loan in self._loans), range(self._shape[0], 0)], key=lambda run: run.start):
            first, end = -(-start * self.row_bytes // mmap.PAGESIZE), rows.start * self.row_bytes // mmap.PAGESIZE
            if first < end:
                self._memory.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE)
            start = max(start, rows.stop)


class LentRows(np.ndarray):
    """The ndarray that a lazy private copy gives for some rows.

    It is flagged read-only, so that no write goes unnoticed. The usual writes make the copy real, and then go on.
    """

    _copy: weakref.ref[CopiedRows] | None = None

    @classmethod
    def of(cls, values: np.ndarray, copy: CopiedRows) -> LentRows:
        rows = values.view(cls)
        rows.flags.writeable, rows._copy = False, weakref.ref(copy)
        return rows

    def __array_finalize__(self, parent: object) -> None:
        self._copy = None if self.flags.writeable else getattr(parent, "_copy", None)

    def _unlocked(self) -> np.ndarray:
        if self._copy is not None:
            if (copy := self._copy()) is not None:
                copy.make_real()
            self.flags.writeable, self._copy = True, None
        return np.asarray(self)

    def __setitem__(self, index: object, value: object) -> None:
        self._unlocked()[index] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> object:
        if out := options.get("out"):
            options["out"] = tuple(map(_for_writing, out))
        if method == "at":
            _for_writing(inputs[0])
        if "where" in options:
            options["where"] = _plain(options["where"])
        result = getattr(ufunc, method)(*map(_plain, inputs), **options)
        return out[0] if out and len(out) == 1 else result

    def __array_function__(
        self, function: Callable[..., object], types: Iterable[type], arguments: Any, options: Mapping[str, object]
    ) -> object:
        writes = arguments and writes_to_first(function, arguments, options)
        _for_writing(arguments[0] if writes else options.get("out"))
        return super().__array_function__(function, types, arguments, options)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)


def _for_writing(array: object) -> object:
    return array._unlocked() if isinstance(array, LentRows) else array


def _plain(array: object) -> object:
    return np.asarray(array) if isinstance(array, LentRows) else array


def _writing(name: str) -> Callable[..., object]:
    return lambda self, *arguments, **options: getattr(self._unlocked(), name)(*arguments, **options)


for _name in ("fill", "partition", "put", "sort"):
    setattr(LentRows, _name, _writing(_name))
