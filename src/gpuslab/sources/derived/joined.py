"""Views end to end."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from gpuslab.pickles import stable_name
from gpuslab.sources.protocol import Details, details_of
from gpuslab.sources.view import Derived, View


@stable_name
class Joined(Derived):
    """Stands for `concatenate(views)`."""

    def __init__(self, views: Sequence[View]) -> None:
        self.edges = np.cumsum([0, *(view.shape[0] for view in views)])
        first = views[0]
        super().__init__(first.source.name, (int(self.edges[-1]), *first.shape[1:]), first.dtype, views)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.views,)

    def details(self) -> Details:
        return Details(attributes=details_of(self.views[0].source).attributes)
