"""The line above each picture: its row, and its label."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Sequence

import numpy as np

from gpuslab.array.indexing import read_to_ram
from gpuslab.array.opening import open_array
from gpuslab.array.text import TextArray
from gpuslab.errors import ArgumentError, UnreadableError, WrongTypeError
from gpuslab.sources.names import is_path, plain_text
from gpuslab.sources.opening.members import open_strings
from gpuslab.sources.protocol import details_of
from gpuslab.sources.view import View

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_MOST_VALUES = 4  # of a label


class Captions:
    """The captions of an array's rows. `labels` has one for each row: a list, an array, a path, or None."""

    def __init__(self, labels: object, n_rows: int) -> None:
        self._labels, self._classes = None if labels is None else _opened(labels), []
        if isinstance(self._labels, View):
            with contextlib.suppress(OSError, TypeError):  # of a type that h5py can't read
                self._classes = np.ravel(details_of(self._labels.source).attributes.get("classes", [])).tolist()
        if self._labels is not None:
            count = self._labels.shape[0] if isinstance(self._labels, View) else len(self._labels)
            if count != n_rows:
                raise ArgumentError(
                    f"There are {count:,} labels for {n_rows:,} rows. Give one for each, and no header."
                )

    def labels_of(self, rows: np.ndarray) -> list[str] | None:
        if self._labels is None:
            return None
        if isinstance(self._labels, View):
            values = [np.ravel(label) for label in read_to_ram(self._labels, rows)]
        else:
            values = [np.ravel(self._labels[row]) for row in rows.tolist()]
        return list(map(self._text, map(np.flatnonzero, values) if all(map(_is_one_hot, values)) else values))

    def of(self, rows: np.ndarray, stored_rows: Sequence[int], width: int) -> list[str]:
        """A caption for each row. A label that is too long for `width` gets a line of its own, and loses its middle."""
        if (labels := self.labels_of(rows)) is None:
            return [f"row {row:,}" for row in stored_rows]
        captions = []
        for row, label in zip(stored_rows, labels):
            if len(label) > width:
                label = f"{label[: width // 2]}\N{HORIZONTAL ELLIPSIS}{label[1 - width // 2 :]}"
            one_line = f"row {row:,}: {label}"
            captions.append(one_line if len(one_line) <= width else f"row {row:,}:\n{label}")
        return captions

    def _text(self, values: np.ndarray) -> str:
        entries = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values[:_MOST_VALUES].tolist()]
        if len(values) == 1 and isinstance(entries[0], int) and 0 <= entries[0] < len(self._classes):
            entries = [self._classes[entries[0]]]
        words = [f"{v:g}" if isinstance(v, float) else plain_text(v) for v in entries]
        return " ".join(" ".join(words).split()) + (" \N{HORIZONTAL ELLIPSIS}" if len(values) > _MOST_VALUES else "")


def _is_one_hot(values: np.ndarray) -> bool:
    return len(values) > 1 and values.dtype.kind in "biuf" and np.count_nonzero(values) == 1 == values.sum()


def _opened(labels: Any) -> View | TextArray | Sequence[ArrayLike] | np.ndarray:
    kind = getattr(getattr(labels, "dtype", None), "kind", "")
    if isinstance(labels, (list, tuple)) or (kind and kind in "OUST"):
        return np.asarray(labels) if hasattr(labels, "iloc") else labels
    try:
        array = open_array(labels)
        return array.unchecked() if isinstance(array, View) else array
    except (UnreadableError, WrongTypeError):
        if not is_path(labels):
            raise
    return open_strings(labels)
