"""Views end to end."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from gpuslab.sources.derived import Derived
from gpuslab.sources.view import View


class Joined(Derived):
    """Stands for `concatenate(views)`."""

    def __init__(self, views: Sequence[View]) -> None:
        self.edges = np.cumsum([0, *(view.shape[0] for view in views)])
        first = views[0]
        super().__init__(first.source.name, (int(self.edges[-1]), *first.shape[1:]), first.dtype, views)
