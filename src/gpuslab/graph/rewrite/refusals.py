"""Refusing, while a function is compiled, what can't be split and is known not to fit."""

from __future__ import annotations

from typing import Sequence

from gpuslab.common.sizes import format_size
from gpuslab.device.ledger import ledger
from gpuslab.device.limits import require_whole_fits, too_large_to_gather
from gpuslab.errors import TooLargeError
from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.rewrite.rowwise import splits
from gpuslab.graph.rewrite.static_shapes import StaticShapes
from gpuslab.graph.traversal import nearest_line


def named(node: fw.Apply | None) -> str:
    """The Op and the user's line."""
    if node is None:
        return ""
    name = "scan" if isinstance(node.op, fw.Scan) else str(node.op).partition("{")[0]
    name = str(node.op) if isinstance(node.op, fw.Elemwise) else name
    line = nearest_line(node.outputs[0])
    return f"{name} ({line})" if line else name


def require_known_to_fit(needed: Dataset | int | None, datasets: Sequence[Dataset], needed_by: str) -> None:
    """Raise if `needed`, one of the datasets or the bytes of a result, exceeds a limit that the user has set.

    A budget that nobody has set may still change.
    """
    limit = min(
        filter(None, (each.configured_limit for each in datasets if not each.shared_options.is_automatic)), default=None
    )
    try:
        if isinstance(needed, Dataset) and needed.configured_limit:
            require_whole_fits(
                needed.view, needed.configured_limit, [d.view for d in datasets if d is not needed], needed_by
            )
        elif isinstance(needed, int) and limit and needed > limit:
            raise too_large_to_gather(needed, limit, needed_by)
    except IndexError:  # a slice of columns that aren't there yet
        pass


def require_inputs_fit(inputs: Sequence[fw.Variable], known: StaticShapes) -> None:
    """Raise if a value that the pieces take whole, such as a random draw, can't fit.

    Such a value is made whole before the pieces take their parts of it.
    """
    for variable in inputs:
        is_computed = variable.owner and not any(hasattr(each, "container") for each in variable.owner.inputs[:1])
        if is_computed and getattr(variable, "ndim", 0):
            nbytes = known.nbytes(variable) or 0
            if nbytes > ledger().budget() and nbytes > (free := ledger().free_without_slabs()):
                raise TooLargeError(
                    f"{named(_origin(variable.owner))} can't be computed piece by piece. Its result takes "
                    f"{format_size(nbytes)}, and the device has {format_size(free)} free. Loop over batches instead."
                )


def _origin(node: fw.Apply) -> fw.Apply:
    while isinstance(node.op, fw.Reshape) or any(splits(node, with_layers=True)):
        sources = [x.owner for x in node.inputs if x.owner and not all(getattr(x, "broadcastable", ()))]
        if not sources:
            break
        node = sources[0]
    return node
