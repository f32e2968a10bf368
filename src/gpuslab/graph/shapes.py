"""The shapes in a graph, from the Ops' own `infer_shape`: as numbers, or as expressions.

`Shapes` gives numbers for today's data, and guesses where it must. They size memory and choose between correct graphs.
`symbolic_shapes` gives expressions that become part of a function. They must hold for every call and after every
`set_value`, so they never contain a guess or one of today's numbers.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping, Sequence, Tuple, TypeVar

import numpy as np

from gpuslab.errors import GpuslabError
from gpuslab.framework import fw
from gpuslab.graph.traversal import Variables, in_order, is_stock

Listed = TypeVar("Listed")
Lengths = Tuple[int, ...]
Rule = Callable[["Shapes", fw.Apply], Sequence[Lengths]]

_LARGEST_VALUE = 2**20  # elements; anything larger is data, not a length
_MOST_AXES = 32
_TRANSFERS = ("HostFromGpu", "GpuFromHost", "GpuToGpu", "GpuContiguous", "DeepCopyOp")
_OF_SIZES = ("DataShape", "RowNumbers", "FromNearerEnd")


class Unknown(Exception):
    """A value or a shape that only running the function would tell."""


def for_op(table: Mapping[str, Listed], op: fw.Op) -> Listed | None:
    """The table's entry for this Op. The keys are names, since the gpuarray Ops can't be imported everywhere."""
    return next((table[kind.__name__] for kind in type(op).__mro__ if kind.__name__ in table), None)


class Shapes:
    """The shapes of a graph's variables, worked out from those of its inputs.

    `given` has, for each input of the graph, an array, a shape, or None.
    """

    def __init__(self, given: Mapping[fw.Variable, Any], rules: Mapping[str, Rule], rows: int | None) -> None:
        self.rules = rules
        self.rows = rows  # of each batch from a dataset, in place of what the graph asks for
        self.guessed: list[str] = []
        self.inner: dict[fw.Apply, Shapes] = {}  # of each scan's step and each pass's piece
        self._shapes: dict[fw.Variable, Lengths] = {}
        self._values: dict[fw.Variable, Any] = {}
        for variable, example in given.items():
            if example is None:
                self.guessed.append(f"the input {variable}")
                self._shapes[variable] = (1,) * getattr(variable, "ndim", 0)
            elif isinstance(example, tuple):
                self._shapes[variable] = example
            else:
                self._shapes[variable], self._values[variable] = tuple(getattr(example, "shape", ())), example

    def of(self, variable: fw.Variable) -> Lengths:
        if variable not in self._shapes:
            if getattr(variable, "ndim", 0) == 0:
                return ()
            if variable.owner is None:
                return tuple(variable.data.shape)
            self.infer(variable.owner)
        return self._shapes[variable]

    def infer(self, node: fw.Apply) -> None:
        rule = for_op(self.rules, node.op)
        if node.outputs[0] in self._shapes or not (rule or any(getattr(out, "ndim", 0) for out in node.outputs)):
            return
        try:
            shapes = rule(self, node) if rule else self.by_formula(node, node.op)
        except GpuslabError:
            raise
        except Exception:  # an Op's own infer_shape may raise anything
            shapes = self._guess(node)
        self._shapes.update(zip(node.outputs, shapes))

    def by_formula(self, node: fw.Apply, op: fw.Op) -> list[Lengths]:
        """What `op.infer_shape` says of this node."""
        memo = self._memo_of(node)
        if memo.get("gpuslab_shapes") is None:
            with fw.without_test_values():
                shapes = list(map(_own_lengths, node.inputs))
                memo["gpuslab_shapes"] = [
                    list(map(fw.T.as_tensor_variable, shape or ())) for shape in fw.infer_shape(op, node, shapes)
                ]
        return [tuple(map(self.integer, shape)) for shape in memo["gpuslab_shapes"]]

    def infer_inner(self, node: fw.Apply, graph: Any, examples: Sequence[object], rows: int | None) -> Shapes:
        """The shapes in the compiled graph that a node runs: a scan's step, or a pass's piece."""
        inner = self.inner[node] = Shapes(dict(zip(graph.inputs, examples)), self.rules, rows)
        for each in graph.toposort():
            inner.infer(each)
        self.guessed += inner.guessed
        return inner

    def _memo_of(self, node: fw.Apply) -> dict[str, Any]:
        return vars(node.tag)

    def _guess(self, node: fw.Apply) -> list[Lengths]:
        """Shapes for outputs that no rule covers: as large as the largest input."""
        self.guessed.append(str(node.op))
        largest = max(map(self.of, node.inputs), key=math.prod, default=())
        ranks = [getattr(output, "ndim", 0) for output in node.outputs]
        return [largest if rank == len(largest) else (math.prod(largest), *[1] * rank)[:rank] for rank in ranks]

    def integer(self, variable: fw.Variable) -> int:
        return int(self.value(variable))

    def value(self, variable: fw.Variable) -> Any:
        if variable not in self._values:
            if variable.owner is not None:
                self._values.update(zip(variable.owner.outputs, self._compute(variable.owner)))
            elif isinstance(variable, fw.Constant):
                self._values[variable] = variable.data
            else:
                raise Unknown
        value = self._values[variable]
        if math.prod(getattr(value, "shape", ())) > _LARGEST_VALUE:
            raise Unknown
        return np.asarray(value) if hasattr(value, "context") else value

    def example(self, variable: fw.Variable) -> Any:
        """An inner graph's example input: the value of a known scalar or of a few integers, else the shape."""
        shape = self.of(variable)
        try:
            is_small = not shape or (len(shape) == 1 and shape[0] <= _MOST_AXES and "int" in variable.dtype)
            return np.asarray(self.value(variable)) if is_small else shape
        except Unknown:
            return shape

    def _compute(self, node: fw.Apply) -> Sequence[Any]:
        op, name = node.op, type(node.op).__name__
        if isinstance(op, (fw.Shape, fw.Shape_i)):
            shape = np.array(self.of(node.inputs[0]), np.int64)
            return [shape if isinstance(op, fw.Shape) else shape[op.i, ...]]
        if name in _TRANSFERS or isinstance(op, fw.Assert):
            return [self.value(node.inputs[0])]
        # A user's Op may have effects, and gpuslab's read data.
        runs_on_host = is_stock(op) and type(op).__module__.split(".")[1] in ("tensor", "scalar", "compile")
        if not (runs_on_host or name in _OF_SIZES) or max(math.prod(self.of(o)) for o in node.outputs) > _LARGEST_VALUE:
            raise Unknown
        inputs = [self.value(variable) for variable in node.inputs]
        if getattr(op, "destroy_map", None):
            inputs = [np.array(value) if isinstance(value, np.ndarray) else value for value in inputs]
        return fw.perform(node, inputs)


def _own_lengths(variable: fw.Variable) -> tuple[fw.Variable, ...]:
    """Its symbolic shape. PyTensor's `infer_shape` takes only a constant 1 for an axis that is broadcast."""
    flags = getattr(variable, "broadcastable", None) or (False,) * getattr(variable, "ndim", 0)
    return tuple(fw.T.constant(1, dtype="int64") if flag else fw.Shape_i(k)(variable) for k, flag in enumerate(flags))


def as_lengths(variable: fw.Variable, lengths: Sequence[fw.Variable | None]) -> list[fw.Variable]:
    """Its symbolic shape as `infer_shape` wants it, with a constant for a broadcast axis. None is its own length."""
    return [
        fw.T.constant(1, dtype="int64") if flag else variable.shape[k] if n is None else fw.T.cast(n, "int64")
        for k, (flag, n) in enumerate(zip(variable.broadcastable, lengths))
    ]


def symbolic_shapes(node: fw.Apply, input_shapes: Sequence[Variables | None]) -> list[list[fw.Variable | None]]:
    """The symbolic lengths of a node's outputs, with None for one that doesn't follow from its inputs' shapes."""
    unknown = [[None] * getattr(output, "ndim", 0) for output in node.outputs]
    try:
        shapes = fw.infer_shape(node.op, node, [shape and tuple(shape) for shape in input_shapes])
    except Exception:  # an Op may lack it, or raise anything
        return unknown
    given = [length for shape in input_shapes for length in shape or ()]
    arrays = {*node.outputs, *(x for x in node.inputs if getattr(x, "ndim", 0) and x.dtype.startswith("float"))}

    def told(length: object) -> fw.Variable | None:
        length = fw.T.as_tensor_variable(length)
        ends = {*given, *node.inputs, *node.outputs}
        used = {x for each in in_order([length], is_done=lambda each: each.outputs[0] in ends) for x in each.inputs}
        return None if used & arrays else length

    return [list(map(told, shape)) if shape else missing for shape, missing in zip(shapes, unknown)]
