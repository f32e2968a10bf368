"""Sources whose rows are worked out from other views. Each kind has its reader in `columns`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

import numpy as np

if TYPE_CHECKING:
    from gpuslab.sources.view import View


class Derived:
    chunks = None

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype, views: Sequence[View]) -> None:
        self.name, self.shape, self.dtype, self.views = name, shape, dtype, views
        self.borrowed_sources, self.is_remote, self.in_ram = [], False, True
        for view in views:
            self.borrowed_sources += [view.source] * view.source.borrowed
            self.is_remote |= view.is_remote
            self.in_ram &= view.in_ram
        self.borrowed = bool(self.borrowed_sources)
