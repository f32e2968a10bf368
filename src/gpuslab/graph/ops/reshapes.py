"""Choosing rows of a reshaped array from the rows of the original.

Whether a reshape keeps the row count is known only at run time, so one pair of Ops serves both cases.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from gpuslab.common.rows import as_vector, checked
from gpuslab.device.stream import gather_rows
from gpuslab.errors import ArgumentError, RowIndexError
from gpuslab.framework import fw
from gpuslab.graph.ops.slab_ops import OnDevice
from gpuslab.graph.row_steps import SliceMask, chosen_rows
from gpuslab.graph.traversal import Cell, Variables
from gpuslab.pickles import stable_name


@stable_name
@fw.runs_in_python
class SourceRows(fw.Op):
    """From the old shape, the new shape and the steps' inputs, to three vectors.

    They are: the old rows that hold the chosen new rows; where each new row starts among those rows' elements; and the
    batch's shape.
    """

    __props__ = ("forms",)

    def __init__(self, forms: tuple[SliceMask, ...]) -> None:
        self.forms = forms

    def make_node(self, *inputs: fw.Variable) -> fw.Apply:
        return fw.Apply(self, list(map(fw.T.as_tensor_variable, inputs)), [fw.T.lvector() for _ in range(3)])

    def perform(self, node: fw.Apply, inputs: list[np.ndarray], outputs: list[Cell]) -> None:
        old_shape = inputs[0].tolist()
        new_shape = resolved(old_shape, inputs[1].tolist())
        old_width, new_width = math.prod(old_shape[1:]), math.prod(new_shape[1:])
        rows = as_vector(chosen_rows(new_shape[0], self.forms, inputs[2:]))
        if len(rows) * new_width == 0:
            old_rows, starts = rows[:0], rows[:0]
        elif old_width == new_width:
            old_rows, starts = rows, np.arange(len(rows)) * new_width
        else:
            first, within = np.divmod(rows * new_width, old_width)
            last = (rows * new_width + new_width - 1) // old_width
            old_rows = np.unique(np.minimum(first[:, None] + np.arange((last - first).max() + 1), last[:, None]))
            starts = np.searchsorted(old_rows, first) * old_width + within
        for output, vector in zip(outputs, (old_rows, starts, [len(rows), *new_shape[1:]])):
            output[0] = np.array(vector, np.int64)


def resolved(old_shape: list[int], new_shape: list[int]) -> list[int]:
    """The new shape with its -1 worked out. Raises if the sizes differ."""
    size, known = math.prod(old_shape), math.prod(length for length in new_shape if length >= 0)
    unknown = sum(length < 0 for length in new_shape)
    shape = [size // known if length < 0 and known else length for length in new_shape]
    if unknown > 1 or min(shape) < 0 or math.prod(shape) != size:
        raise ArgumentError(f"Cannot reshape input of shape {tuple(old_shape)} to shape {tuple(new_shape)}")
    return shape


@stable_name
class TakeReshaped(OnDevice):
    """From the old rows and `SourceRows`'s other two vectors, to the batch."""

    __props__ = ("type", "on_gpu")
    view_map = {0: [0]}  # noqa: RUF012

    def make_node(self, block: fw.Variable, *vectors: fw.Variable) -> fw.Apply:
        if self.on_gpu:
            block = fw.core.gpuarray.basic_ops.as_gpuarray_variable(block, None)
        else:
            block = fw.T.as_tensor_variable(block)
        return fw.Apply(self, [block, *map(fw.T.as_tensor_variable, vectors)], [self.new_output()])

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        block, starts, shape = inputs[0], inputs[1], tuple(inputs[2].tolist())
        size, width = math.prod(shape), math.prod(shape[1:])
        if size == 0:
            outputs[0][0] = self.backend.empty((max(1, shape[0]), *shape[1:]), block.dtype)[: shape[0]]
            return
        elements = (block if block.flags.c_contiguous else block.copy()).reshape((block.size,))
        if (np.diff(starts) == width).all():
            outputs[0][0] = elements[int(starts[0]) : int(starts[0]) + size].reshape(shape)
            return
        unit = int(np.gcd.reduce([width, block.size, *starts]))
        units = (starts[:, None] // unit + np.arange(width // unit)).ravel()
        batch = self.backend.empty((len(units), unit), block.dtype)
        gather_rows(self.backend, batch, elements.reshape((block.size // unit, unit)), units)
        outputs[0][0] = batch.reshape(shape)


@stable_name
@fw.runs_in_python
class PointNumbers(fw.Op):
    """From some axes' lengths and an index for each, to the points' rows once those axes are merged."""

    __props__ = ()

    def make_node(self, lengths: fw.Variable, *indices: fw.Variable) -> fw.Apply:
        pattern = [all(index.broadcastable[k] for index in along) for k, along in _by_axis(indices)]
        return fw.Apply(self, [lengths, *indices], [fw.TensorType("int64", pattern)()])

    def perform(self, node: fw.Apply, inputs: list[np.ndarray], outputs: list[Cell]) -> None:
        try:
            indices = np.broadcast_arrays(*inputs[1:])
        except ValueError:
            shapes = ", ".join(str(np.shape(index)) for index in inputs[1:])
            raise RowIndexError(f"indices of the shapes {shapes} can't be broadcast together") from None
        numbers = np.zeros(indices[0].shape, np.int64)
        for index, length in zip(indices, inputs[0].tolist()):
            numbers *= length
            numbers += checked(index, length)
        outputs[0][0] = numbers

    def infer_shape(self, node: fw.Apply, shapes: Sequence[Variables]) -> list[list[fw.Variable]]:
        """The shape of the broadcast indices. As in NumPy, a length of 1 gives way to any other."""
        of, shape = dict(zip(node.inputs, shapes)), []
        for k, along in _by_axis(node.inputs[1:]):
            length = of[along[0]][k]
            for index in along[1:]:
                length = fw.T.switch(fw.T.eq(length, 1), of[index][k], length)
            shape.append(length)
        return [shape]


def _by_axis(indices: Variables) -> list[tuple[int, Variables]]:
    """Each axis of the broadcast indices, counted from the end, with those that have it."""
    ndim = max(index.ndim for index in indices)
    return [(k, [index for index in indices if index.ndim >= -k]) for k in range(-ndim, 0)]
