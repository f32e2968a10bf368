"""A view that is reshaped, and read along one of its new axes."""

from __future__ import annotations

from gpuslab.sources.view import Derived, View


class Folded(Derived):
    """Stands for `moveaxis(view.reshape(folded_shape), axis, 0)`."""

    def __init__(self, view: View, folded_shape: tuple[int, ...], axis: int) -> None:
        shape = (folded_shape[axis], *folded_shape[:axis], *folded_shape[axis + 1 :])
        super().__init__(view.source.name, shape, view.dtype, [view])
        self.folded_shape, self.axis = folded_shape, axis
