"""`gpuslab.windows`: its arguments and their checks."""

from __future__ import annotations

import math
import sys
from typing import Any, Sequence

import numpy as np

from gpuslab.array.lazy import LazyArray
from gpuslab.array.opening import open_view
from gpuslab.common.arguments import whole_number
from gpuslab.errors import ArgumentError, RowIndexError, TooLargeError, WrongTypeError
from gpuslab.sources.derived.prepared import Computed, common_steps, computed
from gpuslab.sources.derived.steps import Steps, with_operands
from gpuslab.sources.derived.windows import Corners, Grid, Windows
from gpuslab.sources.names import is_path
from gpuslab.sources.opening.open_in_turn import OpenInTurn
from gpuslab.sources.view import View


def windows(
    source: Any,
    size: int | Sequence[int],
    step: int | Sequence[int] = 1,
    axis: int | Sequence[int] | None = None,
    at: Any = None,
) -> LazyArray:
    """A lazy array whose rows are windows of the source. Every axis keeps its place, and nothing is read or listed.

    Args:
        source: What `open` takes, or a list of such arrays. Those may differ in length along the windowed axes, and no
            window crosses from one to the next. A pattern or a folder of shards is one array.
        size: A window's length along one axis, or along each of several.
        step: From one window to the next, for all those axes or for each. Windows are numbered in C order.
        axis: The windowed axes. Default: the first ones.
        at: The windows' lowest corners, in place of a grid: integers of shape (n, len(size)), or (n,) for one axis.
            For a list of sources, a list with the corners in each.

    >>> gpuslab.windows(np.arange(6), 4)[[0, 2]]
    array([[0, 1, 2, 3],
           [2, 3, 4, 5]])
    """
    is_list = isinstance(source, (list, tuple)) and (not source or is_path(source[0]) or _is_array(source[0]))
    views = OpenInTurn(map(open_view, source if is_list else [source]))
    if not views:
        raise ArgumentError("The list of sources is empty. Give one array or more.")
    sizes = _whole_numbers(size, "size", 1)
    axes, steps = _axes(axis, len(sizes), views[0]), _whole_numbers(step, "step", 1)
    steps = steps * len(sizes) if np.ndim(step) == 0 else steps
    if len(steps) != len(sizes):
        raise ArgumentError(f"step={step!r} must be one number, or one for each of size={size!r}.")
    order = np.argsort(axes)
    lengths, narrow_dtypes = _lengths(views, axes)

    corners: Grid | Corners
    if at is None:
        corners = _grid(lengths[:, order], [sizes[k] for k in order], [steps[k] for k in order], views[0])
    elif set(steps) != {1}:
        raise ArgumentError("at= gives the corners, in place of a grid. Leave step= out.")
    elif is_list and not (hasattr(at, "__len__") and len(at) == len(views)):
        raise ArgumentError(f"at= must be a list with the corners in each of these {len(views):,} sources.")
    else:
        lists = enumerate(at if is_list else [at])
        corners = Corners([_checked_corners(each, lengths[k], sizes, views, k)[:, order] for k, each in lists])
    after: Steps = ()
    if all(isinstance(view.source, Computed) for view in views):  # then the windows are cut before they are widened
        bases, common = common_steps(views)
        if all(step.operand is None or {step.operand.shape[k] for k in axes} == {1} for step in common):
            views, after = OpenInTurn(bases), with_operands(common, lambda operand: operand[None])
            narrow_dtypes = set()
    dtype = views[0].dtype
    if len(narrow_dtypes) == 1 and dtype not in narrow_dtypes:
        views = OpenInTurn(view.narrowest() for view in views)
    found = Windows(views, tuple(sorted(axes)), tuple(sizes[k] for k in order), corners)
    whole = View.whole(found).astype(dtype)
    return LazyArray(computed(whole, after) if after else whole)


def _is_array(item: object) -> bool:
    return isinstance(item, (list, tuple, range)) or bool(getattr(item, "ndim", len(getattr(item, "shape", ()) or ())))


def _whole_numbers(given: Any, name: str, least: int) -> list[int]:
    numbers = [whole_number(each, name, least) for each in (given if np.ndim(given) else [given])]
    if not numbers or max(numbers) > sys.maxsize:
        raise ArgumentError(f"{name}={given!r} must be one or more whole numbers below 2**63.")
    return numbers


def _axes(axis: object, count: int, view: View) -> list[int]:
    rank = len(view.shape)
    given = list(range(count)) if axis is None else _whole_numbers(axis, "axis", -rank)
    if len(given) != count:
        raise ArgumentError(f"axis={axis!r} must name an axis for each of the window's {count} lengths.")
    if max(given) >= rank or len({each % rank for each in given}) != count:
        raise ArgumentError(f"Windows along the axes {tuple(given)} need so many different axes in {view}.")
    return [each % rank for each in given]


def _lengths(views: Sequence[View], axes: list[int]) -> tuple[np.ndarray, set[np.dtype]]:
    """Each array's lengths along the windowed axes, and the dtypes that the arrays are narrowest in."""

    def kind(view: View) -> list[object]:
        return [view.dtype, *(None if axis in axes else length for axis, length in enumerate(view.shape))]

    first, lengths, dtypes = views[0], [], set()
    for view in views:
        if kind(view) != kind(first):
            raise WrongTypeError(
                f"{view} doesn't match {first}. Sources may differ along the windowed axes only. For another dtype, "
                "pass gpuslab.open(source, dtype=...)."
            )
        lengths.append([view.shape[axis] for axis in axes])
        dtypes.add(view.narrowest().dtype)
    return np.array(lengths, np.int64), dtypes


def _grid(lengths: np.ndarray, size: list[int], step: list[int], first: View) -> Grid:
    if sum(map(math.prod, lengths.tolist())) > sys.maxsize // 2 ** len(size):
        raise TooLargeError(f"{first} has too many windows to number. Take a slice of it.")
    if not len(grid := Grid(lengths, size, step)):
        others = ", nor any other of the sources" if len(lengths) > 1 else ""
        raise ArgumentError(f"A window of size {tuple(size)} doesn't fit {first}{others}. Check size= and axis=.")
    return grid


def _checked_corners(
    at: object, lengths: np.ndarray, size: list[int], views: Sequence[View], number: int
) -> np.ndarray:
    wanted = f"at= must hold integers of shape (n, {len(size)})" + (", for each source" if len(views) > 1 else "")
    try:
        corners = np.asarray(LazyArray(open_view(at)) if is_path(at) else at)
    except ValueError as error:
        raise ArgumentError(f"{wanted}: {error}") from error
    if corners.size == 0 or (len(size) == corners.ndim == 1):
        corners = corners.reshape(-1, len(size))
    if corners.shape[1:] != (len(size),) or (corners.size and corners.dtype.kind not in "iu"):
        raise ArgumentError(f"{wanted}, not {corners.dtype} {corners.shape}.")
    is_outside = ((corners < 0) | (corners > lengths - size)).any(1)
    if is_outside.any():
        raise RowIndexError(
            f"The window at {tuple(corners[is_outside.argmax()].tolist())} doesn't lie within {views[number]}. Corners "
            f"go from 0 to {tuple((lengths - size).tolist())}; {is_outside.sum():,} of those given don't."
        )
    return corners.astype(np.int64)
