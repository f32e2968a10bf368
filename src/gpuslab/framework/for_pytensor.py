"""What gpuslab needs of PyTensor. `for_theano` has the same names, and says what they mean."""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from contextlib import nullcontext as without_test_values
from functools import partial
from types import FrameType
from typing import Any, Callable, Sequence

import pytensor as core
import pytensor.tensor as T
from pytensor.compile import Function
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.compile.sharedvalue import shared
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import GraphRewriter, copy_stack_trace, dfs_rewriter
from pytensor.graph.traversal import graph_inputs as roots_of
from pytensor.graph.traversal import toposort
from pytensor.graph.utils import MethodNotDefined, Scratchpad, add_tag_trace
from pytensor.link.basic import Container
from pytensor.link.numba.dispatch.basic import generate_fallback_impl, numba_funcify
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.io import scan_remove_unused
from pytensor.tensor import TensorType, TensorVariable
from pytensor.tensor.basic import Join, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Argmax, Dot, Min
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.sharedvar import TensorSharedVariable
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, advanced_subtensor, get_idx_list

from gpuslab.framework.scan_parts import ScanParts
from gpuslab.framework.since_aesara import (
    TYPES_HOLD_LENGTHS,
    copy_of,
    gpu_has_started,
    keep_with,
    precede_shared,
    register_shared,
    shared_array_classes,
    shared_on_host,
    source_graph,
    takes_any_rows,
    with_pattern,
)
from gpuslab.framework.since_aesara import _Keeper as _Keeper  # the pickles of earlier releases look for it here
from gpuslab.framework.source_graph import attach_source

IS_THEANO = False
PASSING_ON = (CheckAndRaise, SpecifyShape, ViewOp)
REDUCTIONS = (CAReduce, Argmax)


def infer_shape(op: Op, node: Apply, shapes: Sequence[Any]) -> Any:
    return op.infer_shape(node, shapes)


def pushes_argmax_down() -> bool:
    return False


def rewrite_first(name: str, applies: Callable[[Any], bool], rewrite: Callable[[Any], Sequence[Variable]]) -> None:
    class Rewriter(GraphRewriter):
        def apply(self, graph: Any) -> None:
            try:
                is_rewritten = applies(graph)
                attach_source(graph, copy_of(graph), in_pickles=is_rewritten)  # rewrites work in place
                if is_rewritten:
                    _drop_unused_scan_outputs(graph)
                    for place, new in enumerate(rewrite(graph)):
                        graph.change_node_input(*graph.get_output_client(place), new, reason=name)
            except AssertionError:
                raise
            except Exception as error:  # PyTensor would only log it, and compile a graph that computes on the stand-in
                raise type(type(error).__name__, (type(error), AssertionError), {})(*error.args) from error

    # Every linker includes the last tag, whatever the optimizer.
    core.compile.optdb.register(name, Rewriter(), "fast_run", "fast_compile", "minimum_compile", position=0.01)


def _drop_unused_scan_outputs(graph: Any) -> None:
    dfs_rewriter(scan_remove_unused).rewrite(graph)


class _OpReference:
    """An Op that pickles as its address in this process.

    Numba pickles what it calls back, and copies that pickle in every call. The Op's own would hold a dataset's ndarray.
    """

    def __init__(self, op: Op) -> None:
        self.perform = op.perform
        _references[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _reference_at, (id(self),)


_references: weakref.WeakValueDictionary[int, _OpReference] = weakref.WeakValueDictionary()


def _reference_at(address: int) -> _OpReference:
    return _references[address]


def runs_in_python(op: Any) -> Any:
    """A class decorator. Numba calls such an Op back, and need not warn of it."""

    @numba_funcify.register(op)
    def call_back(op: Op, node: Apply, **options: Any) -> Any:
        op.prepare_node(node, None, None, "py")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Numba keeps the node for ever, and the real one would keep its graph's datasets alive.
            inputs, outputs = ([each.type() for each in side] for side in (node.inputs, node.outputs))
            reference = _OpReference(op)
            return generate_fallback_impl(reference, Apply(reference, inputs, outputs))

    return op


def compiles_snippets(impl: str | None) -> bool:
    return False


def computes_test_values() -> bool:
    return False


def retry_test_values(cut: Callable[[Any], Any]) -> None:
    pass


def asks_for_a_test_value(frame: FrameType) -> bool:
    return False


def nodes_of(outputs: Sequence[Variable], inputs: Sequence[Variable] = ()) -> list[Apply]:
    return list(toposort(outputs, blockers=inputs))


def symbolic_shapes(outputs: Sequence[Variable]) -> Callable[[Variable], Sequence[Variable]]:
    return T.rewriting.shape.ShapeFeature().shape_tuple


def on_fewer_rows(node: Apply, inputs: Sequence[Variable]) -> Sequence[Variable]:
    """A node's outputs for a part of its inputs' rows, in types without the lengths of the whole array."""
    if isinstance(node.op, OpFromGraph):  # made for its inputs' types
        return node.op(*inputs, return_list=True)
    return inputs[:1] if isinstance(node.op, SpecifyShape) else node.op.make_node(*inputs).outputs


def is_dot(node: Apply) -> bool:
    return isinstance(getattr(node.op, "core_op", node.op), Dot)


def minimum_along(values: Variable, axes: Sequence[int]) -> Variable:
    return Min(tuple(axes))(values)


def constant_of(variable: Variable) -> Any:
    value = T.basic.get_underlying_scalar_constant_value(variable, raise_not_constant=False)
    return None if value is None or isinstance(value, Variable) else value.item()


def join_axis(node: Apply) -> int | None:
    return node.op.axis


def take_axis(op: Op, inputs: Sequence[Variable]) -> int | None:
    is_take = type(op) is AdvancedSubtensor and len(inputs) == 2 and inputs[1].ndim == 1 and inputs[1].dtype != "bool"
    return op.idx_list.index(0) if is_take else None


def advanced_entries(op: Op, inputs: Sequence[Variable]) -> list[Any] | None:
    return list(get_idx_list(inputs, op.idx_list)) if type(op) is AdvancedSubtensor else None


def index_entries(node: Apply) -> list[Any] | None:
    return list(get_idx_list(node.inputs["Inc" in type(node.op).__name__ :], node.op.idx_list))


def indexed(op: Op, array: Variable, entries: Sequence[Any]) -> Variable:
    return advanced_subtensor(array, *entries)


def perform(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    outputs: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.prepare_node(node, None, None, "py")
    node.op.perform(node, inputs, outputs)
    return [cell[0] for cell in outputs]


def expanded(node: Apply) -> Sequence[Variable] | None:
    if isinstance(node.op, OpFromGraph):
        return inline_ofg_node(node)
    if isinstance(node.op, (JoinDims, SplitDims)):
        (shape,) = node.op.infer_shape(node, [tuple(variable.shape) for variable in node.inputs])
        return [node.inputs[0].reshape(shape, ndim=len(shape))]
    return None


def runs_a_fixed_course(op: Scan) -> bool:
    return not op.info.as_while and not op.info.n_untraced_sit_sot


def inner_graph(op: Scan) -> tuple[Sequence[Variable], Sequence[Variable]]:
    graph = op.fgraph.unfreeze()
    return graph.inputs, graph.outputs


def scan_like(op: Scan, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Scan:
    info = dataclasses.replace(op.info, n_non_seqs=op.info.n_non_seqs + len(inputs) - len(op.fgraph.inputs))
    return Scan(
        inputs, outputs, info, op.mode, truncate_gradient=op.truncate_gradient, name=op.name, allow_gc=op.allow_gc
    )


def inner_outputs(op: Scan) -> Sequence[Variable]:
    return op.inner_outputs


def scan_parts(op: Scan, inputs: Sequence[Variable], unused: list[int]) -> ScanParts:
    graph = op.fgraph.unfreeze()
    _drop_unused_scan_outputs(graph)
    places = {k: k for k in range(op.n_outer_outputs)}
    return ScanParts(graph.inputs, graph.outputs, list(inputs), places, partial(scan_like, op))
