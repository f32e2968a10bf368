"""A view that is reshaped, and read along one of its new axes."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuslab.sources.view import View


class Folded:
    """Stands for `moveaxis(view.reshape(folded_shape), axis, 0)`. The readers take its rows from `view`."""

    chunks = None

    def __init__(self, view: View, folded_shape: tuple[int, ...], axis: int) -> None:
        self.view, self.folded_shape, self.axis = view, folded_shape, axis
        self.inner, self.name, self.borrowed, self.dtype = (
            view.source,
            view.source.name,
            view.source.borrowed,
            view.dtype,
        )
        self.shape = (folded_shape[axis], *folded_shape[:axis], *folded_shape[axis + 1 :])
