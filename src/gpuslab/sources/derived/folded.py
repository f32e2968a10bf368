"""A view that is reshaped, and read along one of its new axes or by its points."""

from __future__ import annotations

import dataclasses
import math

from gpuslab.sources.view import Derived, View


class Folded(Derived):
    """Stands for `moveaxis(view.reshape(folded_shape), axis, 0)`."""

    def __init__(self, view: View, folded_shape: tuple[int, ...], axis: int) -> None:
        shape = (folded_shape[axis], *folded_shape[:axis], *folded_shape[axis + 1 :])
        super().__init__(view.source.name, shape, view.dtype, [view])
        self.folded_shape, self.axis = folded_shape, axis


class Merged(Derived):
    """Stands for a view with its first `n_axes` as one."""

    def __init__(self, view: View, n_axes: int) -> None:
        super().__init__(view.source.name, (math.prod(view.shape[:n_axes]), *view.shape[n_axes:]), view.dtype, [view])
        self.n_axes = n_axes


def merged(view: View, n_axes: int) -> View:
    """The view with its first `n_axes` as one."""
    n_stored, first = view.kept_axes[n_axes - 1] + 1, view.axes[0]
    lengths, stored = view.source.shape[1:n_stored], stored_points(view, n_stored)
    if stored and first.step == 1 and view.axes[1:n_stored] == tuple(map(range, lengths)):
        size = math.prod(lengths)
        return stored.sliced([slice(first.start * size, first.stop * size)])
    return View.whole(Merged(view.narrowest(), n_axes), view.location).astype(view.dtype)


def stored_points(view: View, n_stored: int) -> View | None:
    """All points of the source's first axes as rows, with the view's other slices. None unless they lie in order."""
    source = view.source
    if not hasattr(source, "merged") or (rows := source.merged(n_stored)) is None:
        return None
    dropped = frozenset(axis - n_stored + 1 for axis in view.dropped if axis >= n_stored)
    return dataclasses.replace(view, source=rows, axes=(range(rows.shape[0]), *view.axes[n_stored:]), dropped=dropped)
