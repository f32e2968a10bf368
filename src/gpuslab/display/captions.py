"""The line above each picture: its row, and its label."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from gpuslab.errors import ArgumentError, UnreadableError, WrongTypeError
from gpuslab.loader.indexing import read_to_ram
from gpuslab.loader.opening import open_view
from gpuslab.sources.names import is_path
from gpuslab.sources.protocol import details_of
from gpuslab.sources.strings import open_strings
from gpuslab.sources.view import View


class Captions:
    def __init__(self, labels: Any, n_rows: int) -> None:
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

    def of(self, rows: np.ndarray, width: int) -> list[str]:
        """A label that is too long for `width` characters gets a line of its own, and loses its middle."""
        if self._labels is None:
            return [f"row {row:,}" for row in rows]
        is_view = isinstance(self._labels, View)
        labels = read_to_ram(self._labels, rows) if is_view else [self._labels[row] for row in rows.tolist()]
        captions = []
        for row, label in zip(rows, map(self._text, labels)):
            label = (
                label
                if len(label) <= width
                else f"{label[: width // 2]}\N{HORIZONTAL ELLIPSIS}{label[1 - width // 2 :]}"
            )
            one_line = f"row {row:,}: {label}"
            captions.append(one_line if len(one_line) <= width else f"row {row:,}:\n{label}")
        return captions

    def _text(self, label: Any) -> str:
        values = np.ravel(label)
        if len(values) > 1 and values.dtype.kind in "biuf" and np.count_nonzero(values) == 1 == values.sum():
            values = np.flatnonzero(values)  # one-hot
        if len(values) == 1 and values.dtype.kind in "iu" and 0 <= values[0] < len(self._classes):
            values = np.ravel(self._classes[values[0]])
        words = (
            f"{v:g}" if isinstance(v, float) else v.decode(errors="replace") if isinstance(v, bytes) else str(v)
            for v in values[:4].tolist()
        )
        return " ".join(" ".join(words).split())


def _opened(labels: Any) -> Any:
    kind = getattr(getattr(labels, "dtype", None), "kind", "")
    if isinstance(labels, (list, tuple)) or (kind and kind in "OUST"):
        return np.asarray(labels) if hasattr(labels, "iloc") else labels
    try:
        return open_view(labels)
    except (UnreadableError, WrongTypeError):
        if not is_path(labels):
            raise
    return open_strings(labels)
