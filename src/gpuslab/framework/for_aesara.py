"""What gpuslab needs of Aesara. It lies between Theano and PyTensor, and takes most names from their adapters."""

# ruff: noqa: F403, F405
# mypy: disable-error-code="no-redef, assignment"
from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Sequence

from aesara.compile import debugmode
from aesara.compile.function.types import FunctionMaker
from aesara.compile.ops import UpdatePlaceholder
from aesara.graph.basic import clone_replace
from aesara.raise_op import CheckAndRaise

from gpuslab.framework.for_theano import *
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
from gpuslab.framework.source_graph import attach_source

PASSING_ON = (CheckAndRaise, *PASSING_ON)
REDUCTIONS = (homes.Argmax, *REDUCTIONS)


def rewrite_first(name: str, applies: Callable[[Any], bool], rewrite: Callable[[Any], Sequence[Variable]]) -> None:
    """Register the rewrite by wrapping the function maker, since a mode may have no optimizer."""
    ordinary_prepare, ordinary_debug_graph = FunctionMaker.prepare_fgraph, debugmode._optcheck_fgraph

    def serve(graph: Any) -> None:
        is_rewritten = applies(graph)
        attach_source(graph, copy_of(graph), in_pickles=is_rewritten)  # rewrites work in place
        if is_rewritten:
            Rewriter(name, rewrite).after_merging(graph)

    @functools.wraps(ordinary_prepare)
    def prepare(inputs: Any, outputs: Any, updates: Any, graph: Any, *rest: Any) -> None:
        for at, place in sorted(graph.update_mapping.items(), reverse=True):
            if _is_placeholder_of_a_dataset(graph.outputs[at]):
                inputs[place].update = None
                del updates[at - len(outputs)]
                graph.remove_output(at)
        serve(graph)
        ordinary_prepare(inputs, outputs, updates, graph, *rest)

    @functools.wraps(ordinary_debug_graph)
    def debug_graph(*arguments: Any) -> Any:
        graph, updates = ordinary_debug_graph(*arguments)
        serve(graph)
        return graph, updates

    FunctionMaker.prepare_fgraph, debugmode._optcheck_fgraph = staticmethod(prepare), debug_graph


def _is_placeholder_of_a_dataset(update: Variable) -> bool:
    """Whether this is the update that an `OpFromGraph` gives a dataset, which changes nothing."""
    is_placeholder = update.owner and isinstance(update.owner.op, UpdatePlaceholder)
    return is_placeholder and hasattr(getattr(update.owner.inputs[0], "container", None), "dataset")


def on_fewer_rows(node: Apply, inputs: Sequence[Variable]) -> Sequence[Variable]:
    """A node's outputs for a part of its inputs' rows, in types without the lengths of the whole array."""
    return inputs[:1] if isinstance(node.op, SpecifyShape) else node.op.make_node(*inputs).outputs


def expanded(node: Apply) -> Sequence[Variable] | None:
    if isinstance(node.op, OpFromGraph):
        return clone_replace(node.op.inner_outputs, dict(zip(node.op.inner_inputs, node.inputs)))
    return expanded_batch_norm(node)


def runs_a_fixed_course(op: Scan) -> bool:
    return not op.info.as_while and not op.info.n_shared_outs


def inner_graph(op: Scan) -> tuple[Sequence[Variable], Sequence[Variable]]:
    """A copy of a scan's inner inputs and outputs, since the inputs of all inner graphs are the same objects."""
    return scan_utils.reconstruct_graph(op.inner_inputs, op.inner_outputs)


def inner_outputs(op: Scan) -> Sequence[Variable]:
    return op.inner_outputs


def scan_like(op: Scan, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Scan:
    return _scan_of(op, op.info, inputs, outputs)


def _scan_of(op: Scan, info: Any, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Scan:
    info = dataclasses.replace(info, n_non_seqs=info.n_non_seqs + len(inputs) - info.n_inner_inputs)
    options = {name: getattr(op, name) for name in ("mode", "truncate_gradient", "name", "profile", "allow_gc")}
    return Scan(list(inputs), list(outputs), info, **options)


def scan_parts(op: Scan, inputs: Sequence[Variable], unused: list[int]) -> ScanParts:
    _, removed = scan_utils.scan_can_remove_outs(op, unused)
    given, results, info, outer, places = scan_utils.compress_outs(op, removed, list(inputs))
    given, results = scan_utils.reconstruct_graph(given, results)
    return ScanParts(given, results, outer, places, functools.partial(_scan_of, op, info))
