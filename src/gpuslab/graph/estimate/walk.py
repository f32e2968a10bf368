"""Going through a compiled graph as Theano's virtual machine does, allocating and freeing on paper."""

from __future__ import annotations

import collections
import math
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import theano
from theano.scan_module.scan_op import Scan

from gpuslab.device.backends.choice import backend_for
from gpuslab.graph.estimate.scratch import Layouts
from gpuslab.graph.shapes import Lengths, Shapes


class Block(NamedTuple):
    """One allocation."""

    nbytes: int
    shape: Lengths
    dtype: str
    variable: theano.Variable  # that it holds, or that it is scratch for
    is_scratch: bool = False

    @classmethod
    def of(cls, shape: Lengths, dtype: str, variable: theano.Variable, is_scratch: bool = False) -> Block:
        return cls(math.prod(shape) * np.dtype(dtype).itemsize, shape, dtype, variable, is_scratch)


class Usage(NamedTuple):
    at_peak: list[Block]
    all_blocks: list[Block]  # in the order that they are allocated


def is_on_device(variable: theano.Variable) -> bool:
    return type(variable.type).__name__ == ("GpuArrayType" if backend_for().is_gpu else "TensorType")


def execution_order(graph: theano.FunctionGraph) -> list[theano.Apply]:
    """The nodes as the default machine runs them: depth first from each output, in-place prerequisites first."""
    places = {node: place for place, node in enumerate(graph.toposort())}
    prerequisites, order = graph.orderings(), {}

    def needs(node: theano.Apply) -> Iterator[theano.Apply]:
        return iter([*sorted(prerequisites.get(node, ()), key=places.__getitem__), *(x.owner for x in node.inputs)])

    stack: list[tuple[Any, Iterator[Any]]] = [(None, (output.owner for output in graph.outputs))]
    while stack:
        following = next((node for node in stack[-1][1] if node and node not in order), None)
        if following:
            stack.append((following, needs(following)))
        else:
            order[stack.pop()[0]] = True
    return list(order)[:-1]


def walk(graph: theano.FunctionGraph, order: Sequence[theano.Apply], shapes: Shapes, frees: bool) -> Usage:
    """The blocks that one call allocates. The graph's inputs are not counted."""
    layouts = Layouts(shapes)
    uses_left = collections.Counter([*graph.outputs, *(variable for node in order for variable in node.inputs)])
    owners: dict[theano.Variable, theano.Variable | None] = {}  # of the memory that each variable is in
    live: dict[theano.Variable, Block] = {}
    users: collections.Counter[theano.Variable | None] = collections.Counter()
    usage, live_bytes, peak = Usage([], []), 0, -1
    for node in order:
        shapes.infer(node)
        for place, output in enumerate(node.outputs):
            source = layouts.aliased_input(node, place)
            owners[output] = output if source is None else owners.get(source)
            users[owners[output]] += 1
            if source is None and is_on_device(output):
                live[output] = Block.of(shapes.of(output), output.dtype, output)
                live_bytes += live[output].nbytes
                usage.all_blocks.append(live[output])
        scratch = _scratch(node, layouts)
        usage.all_blocks.extend(scratch.all_blocks)
        if (now := live_bytes + sum(block.nbytes for block in scratch.at_peak)) > peak:
            peak, usage.at_peak[:] = now, [*live.values(), *scratch.at_peak]
        for variable in node.inputs if frees else ():
            uses_left[variable] -= 1
            if uses_left[variable] == 0 and (owner := owners.get(variable)) in live:
                users[owner] -= 1
                live_bytes -= 0 if users[owner] else live.pop(owner).nbytes
    return usage


def _scratch(node: theano.Apply, layouts: Layouts) -> Usage:
    if isinstance(node.op, Scan) and node in layouts.shapes.inner:
        graph = node.op.fn.maker.fgraph
        step = walk(graph, execution_order(graph), layouts.shapes.inner[node], frees=node.op.allow_gc)
        # A step's result may be made while the one from the step before is still held.
        return Usage([*step.at_peak, *sorted(step.at_peak, key=lambda block: block.nbytes)[-1:]], step.all_blocks)
    if node in layouts.shapes.inner:  # one piece of a pass
        graph = node.op.work.function.maker.fgraph
        return walk(graph, execution_order(graph), layouts.shapes.inner[node], frees=theano.config.allow_gc)
    if type(node.op).__name__.startswith("GpuDnn"):
        layouts.shapes.guessed.append(f"cuDNN's workspace for {node.op}")
    output = node.outputs[0]
    blocks = [Block.of(*each, output, is_scratch=True) for each in layouts.scratch(node) if is_on_device(output)]
    return Usage(blocks, blocks)
