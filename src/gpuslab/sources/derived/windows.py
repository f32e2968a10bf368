"""The source whose rows are windows of other arrays."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from gpuslab.pickles import stable_name
from gpuslab.sources.view import Derived, View


@stable_name
class Grid:
    """Corners at even steps: array after array, and in C order within each. None is stored."""

    def __init__(self, lengths: np.ndarray, size: Sequence[int], step: Sequence[int]) -> None:
        """`lengths` has a line for each array, with its lengths along the windowed axes."""
        self.step = np.array(step)
        self.counts = np.maximum((lengths - size) // self.step + 1, 0)
        self._edges = np.append(0, self.counts.prod(1).cumsum())

    def __len__(self) -> int:
        return int(self._edges[-1])

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of each window's array, and its corner there."""
        numbers = np.searchsorted(self._edges, rows, "right") - 1
        rest, corners = rows - self._edges[numbers], np.empty((len(rows), len(self.step)), np.int64)
        for axis in range(len(self.step) - 1, 0, -1):
            rest, corners[:, axis] = np.divmod(rest, self.counts[numbers, axis])
        corners[:, 0] = rest
        return numbers, corners * self.step


@stable_name
class Corners:
    """Corners that were listed for each array."""

    def __init__(self, lists: Sequence[np.ndarray]) -> None:
        self._numbers = np.repeat(np.arange(len(lists)), list(map(len, lists)))
        self._corners = np.concatenate(lists)

    def __len__(self) -> int:
        return len(self._numbers)

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._numbers[rows], self._corners[rows]


@stable_name
class Windows(Derived):
    """A source whose rows are windows of some views.

    Each row has the shape of the arrays, but with `size` along `axes`, which ascend.
    """

    def __init__(
        self, views: Sequence[View], axes: tuple[int, ...], size: tuple[int, ...], corners: Grid | Corners
    ) -> None:
        first, sizes = views[0], dict(zip(axes, size))
        shape = (len(corners), *(sizes.get(axis, length) for axis, length in enumerate(first.shape)))
        name = f"windows of {first.source.name}" + (f" and {len(views) - 1:,} more" if len(views) > 1 else "")
        super().__init__(name, shape, first.dtype, views)
        self.axes, self.size, self.corners = axes, size, corners

    def __reduce__(self) -> tuple[object, ...]:
        return Windows, (self.views, self.axes, self.size, self.corners)
