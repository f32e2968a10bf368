"""Shapes for the Ops that have no `infer_shape`, or a slow one."""

from __future__ import annotations

import itertools
import math
from typing import Sequence

import numpy as np
import theano
from theano.tensor.nnet import corr, corr3d
from theano.tensor.subtensor import get_idx_list

from gpuslab.errors import ArgumentError
from gpuslab.graph.shapes import Lengths, Rule, Shapes
from gpuslab.graph.totals import TOP


def like(*places: int) -> Rule:
    """The rule of an Op whose outputs have the shapes of these inputs."""
    return lambda shapes, node: [shapes.of(node.inputs[place]) for place in places]


def _elementwise(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    return [tuple(min(axis) and max(axis) for axis in zip(*map(shapes.of, node.inputs)))] * len(node.outputs)


def _dimshuffle(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    shape = shapes.of(node.inputs[0])
    return [tuple(1 if axis == "x" else shape[axis] for axis in node.op.new_order)]


def positions_taken(shapes: Shapes, node: theano.Apply) -> list[range | None]:
    """The positions that a Subtensor keeps along each axis of its input, or None where it drops the axis."""
    shape = shapes.of(node.inputs[0])
    index = [*get_idx_list(node.inputs, node.op.idx_list), *[slice(None)] * len(shape)]
    return [_sliced(shapes, n, entry) if isinstance(entry, slice) else None for n, entry in zip(shape, index)]


def _sliced(shapes: Shapes, length: int, entry: slice) -> range:
    """The positions that a slice keeps, or more of them where a bound isn't known.

    A scalar input without an example counts as 0, so a step may be 0 here, and a bound may fail.
    """

    def known(bound: theano.Variable | int | None) -> int | None:
        try:
            return shapes.integer(bound) if isinstance(bound, theano.Variable) else bound
        except Exception:  # `Unknown`, or whatever an Op makes of that 0
            return None

    return range(length)[known(entry.start) : known(entry.stop) : known(entry.step) or None]


def _subtensor(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    return [tuple(len(taken) for taken in positions_taken(shapes, node) if taken is not None)]


def _reshape(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    before, asked = shapes.of(node.inputs[0]), np.asarray(shapes.value(node.inputs[1])).tolist()
    shape = tuple(math.prod(before) // max(1, -math.prod(asked)) if length == -1 else length for length in asked)
    if math.prod(shape) != math.prod(before) and not shapes.guessed:
        raise ArgumentError(f"This function reshapes {before} to {tuple(asked)}, so it can't run on these shapes.")
    return [shape]


def _dot22(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    return [(shapes.of(node.inputs[0])[0], shapes.of(node.inputs[1])[1])]


def _convolution(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    """The shape of a convolution on the GPU, by the formula of the same Op on the CPU."""
    name = type(node.op).__name__[len("Gpu") :].replace("Corr3dMM_g", "Corr3dMMG")
    twin = getattr(corr3d if "3d" in name else corr, name)
    return shapes.by_formula(node, twin(**{prop: getattr(node.op, prop) for prop in node.op.__props__}))


def _max_and_argmax(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    return [tuple(n for axis, n in enumerate(shapes.of(node.inputs[0])) if axis not in node.op.axis)] * 2


def _softmax_and_loss(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    shape = shapes.of(node.inputs[0])
    return [shape[:1], shape, shape[:1]]


def _random_streams(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    return [shapes.of(node.inputs[0]), tuple(map(int, shapes.value(node.inputs[1])))]


def _multinomial(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    shape = shapes.of(node.inputs[0])
    return [shape[::-1] if type(node.op).__name__.startswith("GPUA") else shape]


def _larger_branch(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    branches = list(map(shapes.of, node.inputs[1:]))
    return [max(pair, key=math.prod) for pair in zip(branches, branches[len(node.outputs) :])]


def _fetch(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    n_rows, *row_shape = node.op.handle.dataset.view.shape
    assumed = shapes.rows if node.op.forms[-1] else None
    return [(_count(shapes, n_rows, node) if assumed is None else assumed, *row_shape)]


def _count(shapes: Shapes, n_rows: int, node: theano.Apply) -> int:
    """The most rows that a node's steps may choose."""
    inputs = iter(node.inputs[1:])
    for form in node.op.forms:
        if form:
            n_rows = len(_sliced(shapes, n_rows, slice(*[next(inputs) if given else None for given in form])))
        else:
            n_rows = math.prod(shapes.of(next(inputs)))  # of a mask, an upper bound
    return n_rows


def _distinct_rows(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    vectors = list(map(shapes.of, node.inputs))
    return [(min(sum(length for (length,) in vectors), node.op.handles[0].dataset.view.shape[0]),), *vectors]


def _scan(shapes: Shapes, node: theano.Apply) -> Sequence[Lengths]:
    op = node.op
    first_shared = 1 + op.n_seqs + op.n_outs
    sequences, states = node.inputs[1 : 1 + op.n_seqs], node.inputs[1 + op.n_seqs : first_shared]
    examples: list[object] = [shapes.of(sequence)[1:] for sequence in sequences]
    examples += [shapes.of(state)[1:] for state, taps in zip(states, op.tap_array) for _ in taps]
    examples += [*map(shapes.of, op.outer_shared(node)), *map(shapes.example, op.outer_non_seqs(node))]
    graph = op.fn.maker.fgraph
    step = shapes.infer_inner(node, graph, examples, shapes.rows)

    # States that are updated in place have moved to the end of the compiled step's outputs.
    results = graph.outputs[op.n_mit_mot_outs - sum(op.mitmots_preallocated) + op.n_mit_sot + op.n_sit_sot :]
    collected = [(shapes.integer(n), *step.of(result)) for n, result in zip(op.outer_nitsot(node), results)]
    return [*map(shapes.of, states), *collected, *map(shapes.of, op.outer_shared(node))]


def _piecewise(shapes: Shapes, node: theano.Apply) -> list[Lengths]:
    """The shapes of a pass's results, from those of its first piece."""
    work = node.op.work
    graph, arguments = work.function.maker.fgraph, work.first_piece(list(map(shapes.example, node.inputs)))
    piece = shapes.infer_inner(node, graph, arguments, None)
    size, n_units = map(int, arguments[1:3])
    firsts = itertools.accumulate([0, *(result.n_parts for result in work.results)])
    outputs = []
    for result, first in zip(work.results, firsts):
        shape = piece.of(graph.outputs[first])
        if result.joined_by == TOP:  # the fourth of its parts is k
            outputs.append((*shape[:-1], abs(piece.integer(graph.outputs[first + 3]))))
        else:
            scaled = (n * n_units // max(1, size) if axis == result.joined_by else n for axis, n in enumerate(shape))
            outputs.append(tuple(scaled))
    return outputs


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Elemwise", "GpuElemwise"], _elementwise),
    **dict.fromkeys(["BaseGpuCorrMM", "BaseGpuCorr3dMM"], _convolution),
    **dict.fromkeys(["GpuGemm", "GpuGemv", "GpuGer", "GpuGemmBatch", "GpuContiguous", "DeepCopyOp"], like(0)),
    **dict.fromkeys(["GpuAdvancedIncSubtensor1", "GpuAdvancedIncSubtensor1_dev20", "Print"], like(0)),
    "DimShuffle": _dimshuffle,
    "Subtensor": _subtensor,
    "Reshape": _reshape,
    "GpuDot22": _dot22,
    "GpuMaxAndArgmax": _max_and_argmax,
    "GpuCrossentropySoftmaxArgmax1HotWithBias": _softmax_and_loss,
    "GpuCrossentropySoftmax1HotWithBiasDx": like(1),
    "mrg_uniform_base": _random_streams,
    "MultinomialFromUniform": _multinomial,
    "IfElse": _larger_branch,
    "Scan": _scan,
    "Fetch": _fetch,
    "DistinctRows": _distinct_rows,
    "After": like(0),
    "Widen": lambda shapes, node: [(shapes.of(node.inputs[0])[0], *node.op.row_shape)],
    "Piecewise": _piecewise,
    "RowNumbers": lambda shapes, node: [(_count(shapes, shapes.integer(node.inputs[0]), node),)],
}
