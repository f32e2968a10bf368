"""What an Op allocates beside its outputs. Much of it depends on how its inputs lie in memory."""

from __future__ import annotations

import math
from typing import Callable, Iterator

import numpy as np
import theano
import theano.tensor as T

from gpuslab.common.sizes import c_strides
from gpuslab.graph.estimate.rules import positions_taken
from gpuslab.graph.row_steps import are_runs
from gpuslab.graph.shapes import Lengths, Shapes, for_op
from gpuslab.sources.derived.bus import for_the_bus

Scratch = Iterator["tuple[Lengths, str]"]  # shapes and dtypes


class Layouts:
    """Strides, in elements, of the variables that aren't C-contiguous."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self._strides: dict[theano.Variable, Lengths] = {}

    def strides(self, variable: theano.Variable) -> Lengths:
        return self._strides.get(variable) or c_strides(self.shapes.of(variable))

    def is_contiguous(self, variable: theano.Variable) -> bool:
        shape = self.shapes.of(variable)
        return all(n < 2 or a == b for n, a, b in zip(shape, self.strides(variable), c_strides(shape)))

    def suits_blas(self, variable: theano.Variable) -> bool:
        strides = [stride for n, stride in zip(self.shapes.of(variable), self.strides(variable)) if n > 1]
        return len(strides) < 2 or (min(strides) > 0 and 1 in strides[-2:])

    def aliased_input(self, node: theano.Apply, place: int) -> theano.Variable | None:
        """The input whose memory this output uses, if any."""
        op, output = node.op, node.outputs[place]
        places = getattr(op, "view_map", {}).get(place) or getattr(op, "destroy_map", {}).get(place)
        if not places or type(op).__name__ == "FetchRun":  # whose rows may have to be uploaded
            return None
        source = node.inputs[places[0]]
        if isinstance(op, T.Subtensor) and hasattr(source.tag, "gpuslab_stand_in"):
            return None  # a feed's batch counts as a dataset's does, since the piece that it lies in grows with it
        if isinstance(op, T.Reshape) or type(op).__name__ in ("GpuContiguous", "CpuContiguous"):
            return source if self.is_contiguous(source) else None
        strides = self.strides(source)
        if isinstance(op, T.DimShuffle):
            self._strides[output] = tuple(0 if axis == "x" else strides[axis] for axis in op.new_order)
        elif isinstance(op, T.Subtensor):
            pairs = zip(positions_taken(self.shapes, node), strides)
            self._strides[output] = tuple(taken.step * stride for taken, stride in pairs if taken is not None)
        elif self.shapes.of(output) == self.shapes.of(source):
            self._strides[output] = strides
        return source

    def scratch(self, node: theano.Apply) -> Scratch:
        rule = for_op(_SCRATCH, node.op)
        return rule(self, node) if rule else iter(())


def _copies_unless(is_usable: Callable[[Layouts, theano.Variable], bool]) -> Callable[[Layouts, theano.Apply], Scratch]:
    return lambda layouts, node: ((layouts.shapes.of(x), x.dtype) for x in node.inputs if not is_usable(layouts, x))


def _product(layouts: Layouts, node: theano.Apply) -> Scratch:
    """The scratch of a Gemm. Without a BLAS library, NumPy makes the product apart before it is added."""
    if not theano.config.blas.ldflags:
        yield layouts.shapes.of(node.outputs[0]), node.outputs[0].dtype
    yield from _copies_unless(Layouts.suits_blas)(layouts, node)


def _columns(layouts: Layouts, node: theano.Apply) -> Scratch:
    """The scratch of a convolution, which unfolds one image at a time: each of its patches becomes a column."""
    name, of, output = type(node.op).__name__, layouts.shapes.of, node.outputs[0]
    places = (0, 2, 1) if "Weights" in name else (2, 0, 1) if "Inputs" in name else (0, 1, 2)
    image, kernel, result = ([*node.inputs[:2], output][place] for place in places)
    window = of(kernel)[2 - image.ndim :]
    threads = theano.config.openmp and not name.startswith("Gpu") and theano.misc.cpucount.cpuCount()
    yield (threads or 1, of(image)[1] * math.prod(window), math.prod(of(result)[2:])), output.dtype
    if "Weights" in name and not name.startswith("Gpu"):
        yield (threads or 1, *of(kernel)), output.dtype
    yield from _copies_unless(Layouts.is_contiguous)(layouts, node)


def _accumulator(layouts: Layouts, node: theano.Apply) -> Scratch:
    dtype = getattr(node.op, "acc_dtype", None)
    if dtype and np.dtype(dtype) != node.outputs[0].dtype:
        yield layouts.shapes.of(node.outputs[0]), dtype


def _staged_rows(layouts: Layouts, node: theano.Apply) -> Scratch:
    """The scratch of a fetch. Rows arrive in their stored dtype, and scattered ones pass through a second array."""
    shape, stored = layouts.shapes.of(node.outputs[0]), for_the_bus(node.op.handle.dataset.view)[0].dtype.name
    if stored != node.outputs[0].dtype:
        yield shape, stored
    if not are_runs(node.op.forms):
        yield from [(shape, stored), ((2, shape[0]), "int64")]


_SCRATCH = {
    **dict.fromkeys(["BlasOp", "GemmRelated", "Gemv", "Ger", "BatchedDot"], _copies_unless(Layouts.suits_blas)),
    **dict.fromkeys(["BaseGpuCorrMM", "BaseGpuCorr3dMM", "BaseCorrMM", "BaseCorr3dMM"], _columns),
    "Gemm": _product,
    "AdvancedSubtensor1": _copies_unless(Layouts.is_contiguous),
    "CAReduce": _accumulator,
    "Fetch": _staged_rows,
}
