"""The symbolic lengths of a node's outputs, without the node."""

from __future__ import annotations

from typing import Any, Sequence

from gpuslab.framework import fw
from gpuslab.graph.rewrite.analysis import in_order


def inferred_shapes(node: fw.Apply, input_shapes: Sequence[Any]) -> list[list[Any]]:
    """What `infer_shape` says, with None for a length that it can't tell from the inputs' shapes."""
    unknown = [[None] * getattr(output, "ndim", 0) for output in node.outputs]
    try:
        shapes = node.op.infer_shape(node, [shape and tuple(shape) for shape in input_shapes])
    except Exception:  # an Op may lack it, or raise anything
        return unknown
    given = [length for shape in input_shapes for length in shape or ()]
    arrays = {*node.outputs, *(x for x in node.inputs if getattr(x, "ndim", 0) and x.dtype.startswith("float"))}

    def told(length: Any) -> Any:
        length = fw.T.as_tensor_variable(length)
        ends = {*given, *node.inputs, *node.outputs}
        used = {
            x for each in in_order([length], lambda n: n.inputs, lambda n: n.outputs[0] in ends) for x in each.inputs
        }
        return None if used & arrays else length

    return [list(map(told, shape)) if shape else missing for shape, missing in zip(shapes, unknown)]
