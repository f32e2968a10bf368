"""The ways in which each Op can work on some rows at a time. An Op that isn't listed here is never split."""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any, Callable, Iterable, Iterator, List, NamedTuple, Sequence

from gpuslab.framework import fw
from gpuslab.graph.ops.top_rows import TopRows
from gpuslab.graph.row_steps import Matches, Step, is_all, row_numbers
from gpuslab.graph.totals import ADD, ARGMAX, DEVIATIONS, TOP
from gpuslab.graph.traversal import Variables, is_stock, scalar_name

_UFUNCS = {
    "Add": ADD,
    "Mul": "multiply",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "AND": "bitwise_and",
    "OR": "bitwise_or",
    "XOR": "bitwise_xor",
}


class Part(NamedTuple):
    """The rows that a node is rebuilt for."""

    numbers: fw.Variable
    length: fw.Variable  # of the whole axis

    @property
    def count(self) -> fw.Variable:
        return self.numbers.shape[0]

    def once(self, addend: fw.Variable) -> fw.Variable:
        """What this piece adds to a sum in which `addend` counts once."""
        is_first = fw.T.all(fw.T.eq(self.numbers[:1], 0))
        return fw.T.switch(is_first, addend, fw.T.constant(0, dtype=addend.dtype))


Build = Callable[[List[fw.Variable], Part], Variables]  # a piece's outputs, from its cut inputs


class Split(NamedTuple):
    """One way to split a node."""

    inputs: Sequence[int | None]  # the axis along which each is cut; None, or no entry, for one that is used whole
    outputs: Sequence[int | str]  # the axis that those rows are on, or the kind of `Total` that joins the pieces
    build: Build | None = None  # where the same Op on the cut inputs won't do
    stated: Sequence[int] = ()  # inputs that state the axis's length, and are given the piece's
    counter: int | None = None  # the input that numbers the rows, as in `p[arange(n), y]`
    scatters: bool = False  # its second input is used whole, and has values for some of the rows only


class OnePassReduction(fw.Op):
    """Stands for a pass that gives DEVIATIONS or LOG_SUM_EXP, in float64. It never runs itself."""

    def __init__(self, kind: str, axis: Sequence[int]) -> None:
        self.kind, self.axis = kind, axis

    def make_node(self, values: fw.Variable) -> fw.Apply:
        return fw.Apply(self, [values], [values.sum(self.axis, dtype="float64").type()])

    def perform(self, *arguments: object) -> None:
        raise NotImplementedError

    def infer_shape(self, node: fw.Apply, shapes: Sequence[Variables]) -> list[Variables]:
        return [[length for axis, length in enumerate(shapes[0]) if axis not in self.axis]]


def splits(node: fw.Apply, with_layers: bool) -> Iterator[Split]:
    """The ways to split this node. `with_layers` adds the Ops of models to those that prepare data."""
    for split in _ways(node, with_layers):
        if all(isinstance(at, str) or not out.broadcastable[at] for out, at in zip(node.outputs, split.outputs)):
            axes = [None if at is None or each.broadcastable[at] else at for each, at in zip(node.inputs, split.inputs)]
            yield split._replace(inputs=axes)


def is_softmax(node: fw.Apply) -> bool:
    return is_stock(node.op) and type(node.op).__name__ in ("Softmax", "SoftmaxWithBias")


def _ways(node: fw.Apply, with_layers: bool) -> Iterable[Split]:
    op = node.op
    if not all(isinstance(output.type, fw.TensorType) for output in node.outputs):
        return ()
    if isinstance(op, fw.PASSING_ON):
        return _along(node, range(node.outputs[0].ndim))
    if isinstance(op, (*fw.REDUCTIONS, OnePassReduction)):
        return _reduction(node)
    if isinstance(op, TopRows):
        return [Split([node.inputs[0].ndim - 1], [TOP, TOP], partial(_top_rows, op))]
    if fw.is_dot(node) and max(variable.ndim for variable in node.inputs) <= 2:
        return _dot(node)
    if not is_stock(op):
        return ()
    rule = (with_layers and _OF_LAYERS.get(type(op).__name__)) or _OF_DATA.get(type(op).__name__)
    return rule(node) if rule else ()


def reduced_axes(node: fw.Apply) -> list[int]:
    ndim, axes = node.inputs[0].ndim, node.op.axis
    return list(range(ndim)) if axes is None else sorted(a % ndim for a in ([axes] if isinstance(axes, int) else axes))


def _along(
    node: fw.Apply, axes: Iterable[int], places: Sequence[int] = (0,), build: Build | None = None
) -> list[Split]:
    """A split along each of these axes, which are the same in all outputs and in the inputs at these places."""
    inputs = range(len(node.inputs))
    return [Split([a if k in places else None for k in inputs], [a] * len(node.outputs), build) for a in axes]


def _first_axis(*places: int) -> Callable[[fw.Apply], list[Split]]:
    return lambda node: _along(node, [0], places)


def _other_axes(node: fw.Apply, axis: int | None, places: Sequence[int] = (0,)) -> list[Split]:
    ndim = node.outputs[0].ndim
    return [] if axis is None else _along(node, (other for other in range(ndim) if other != axis % ndim), places)


def _elementwise(node: fw.Apply) -> list[Split]:
    return _along(node, range(node.outputs[0].ndim), range(len(node.inputs)))


def _blockwise(node: fw.Apply) -> Iterator[Split]:
    yield from _along(node, range(n_batch := node.op.batch_ndim(node)), range(len(node.inputs)))
    if fw.is_dot(node):
        yield from (Split([n_batch, None], [n_batch]), Split([None, n_batch + 1], [n_batch + 1]))
        yield Split([n_batch + 1, n_batch], [ADD])


def _dimshuffle(node: fw.Apply) -> list[Split]:
    return [Split([source], [axis]) for axis, source in enumerate(node.op.new_order) if source != "x"]


def _dot(node: fw.Apply) -> Iterator[Split]:
    left, right = (variable.ndim for variable in node.inputs)
    if left == 2:
        yield Split([0, None], [0])
    if right == 2:
        yield Split([None, 1], [left - 1])
    yield Split([left - 1, 0], [ADD])


def _reduction(node: fw.Apply) -> Iterator[Split]:
    op, reduced = node.op, reduced_axes(node)
    kept = [axis for axis in range(node.inputs[0].ndim) if axis not in reduced]
    yield from (Split([axis], [place] * len(node.outputs)) for place, axis in enumerate(kept))
    for axis in reduced:
        if isinstance(op, OnePassReduction):
            yield Split([axis], [op.kind], partial(_deviations if op.kind == DEVIATIONS else _log_sum_exp, reduced))
        elif not isinstance(op, fw.CAReduce):
            yield Split([axis], ["maximum", ARGMAX][-len(node.outputs) :], partial(_argmax, node, reduced, axis))
        elif type(op).__name__ != "Mean" and (kind := _UFUNCS.get(scalar_name(op))):
            yield Split([axis], [kind])


def _deviations(reduced: list[int], inputs: list[fw.Variable], part: Part) -> list[fw.Variable]:
    values = inputs[0].astype("float64")
    mean, count = values.mean(reduced, keepdims=True), math.prod(values.shape[axis] for axis in reduced)
    return [(fw.T.sqr(values - mean).sum(reduced), mean.sum(reduced), count)]


def _log_sum_exp(reduced: list[int], inputs: list[fw.Variable], part: Part) -> list[fw.Variable]:
    values = inputs[0].astype("float64")
    largest = values.max(reduced, keepdims=True)
    logarithm = fw.T.log(fw.T.exp(values - largest).sum(reduced, keepdims=True)) + largest
    return [fw.T.switch(fw.T.isinf(largest), largest, logarithm).sum(reduced)]


def _argmax(node: fw.Apply, reduced: list[int], axis: int, inputs: list[fw.Variable], part: Part) -> list[fw.Variable]:
    """A piece's largest value and its position, which counts through all the reduced axes of the whole array."""
    largest, position = fw.T.max_and_argmax(inputs[0], reduced)
    row_size = math.prod(inputs[0].shape[later] for later in reduced if later > axis)
    skipped = position // (part.count * row_size) * (part.length - part.count) + part.numbers[0]
    return [largest, (position + skipped * row_size, largest)][-len(node.outputs) :]


def _top_rows(op: TopRows, inputs: list[fw.Variable], part: Part) -> list[fw.Variable]:
    values, keys = op(*inputs, part.numbers, part.length)
    return [(result, values, keys, inputs[1]) for result in (values, keys)]


def _join(node: fw.Apply) -> list[Split]:
    return _other_axes(node, fw.join_axis(node), [place for place, each in enumerate(node.inputs) if each.ndim])


def sorted_axis(node: fw.Apply) -> int | None:
    """The axis of a sort, a running sum or a split, if it is constant. It is the Op's, or its second input."""
    axis = node.op.axis if hasattr(node.op, "axis") else fw.constant_of(node.inputs[1])
    ndim = node.inputs[0].ndim
    return int(axis) % ndim if axis is not None and -ndim <= axis < ndim else None


def _along_one_axis(node: fw.Apply) -> list[Split]:
    return _other_axes(node, sorted_axis(node))


def _alloc(node: fw.Apply) -> Iterator[Split]:
    ndim = node.outputs[0].ndim
    n_values = len(node.inputs) - ndim  # AllocEmpty has none
    for axis in range(ndim):
        yield Split(
            [_from_the_end(each, axis, ndim) for each in node.inputs[:n_values]], [axis], None, [n_values + axis]
        )


def _from_the_end(variable: fw.Variable, axis: int, ndim: int) -> int | None:
    """The variable's own number for an axis that it is broadcast to."""
    return axis - ndim + variable.ndim if axis >= ndim - variable.ndim else None


def _arange(node: fw.Apply) -> list[Split]:
    dtype = node.outputs[0].dtype
    return (
        [Split([], [0], lambda inputs, part: [(inputs[0] + inputs[2] * part.numbers).astype(dtype)])]
        if "int" in dtype
        else []
    )


def write_like(node: fw.Apply, region: fw.Variable, values: fw.Variable) -> fw.Variable:
    """`set_subtensor` or `inc_subtensor`, whichever the node is."""
    return (fw.T.set_subtensor if node.op.set_instead_of_inc else fw.T.inc_subtensor)(region, values)


def _inc_subtensor(node: fw.Apply) -> Iterator[Split]:
    entries = list(fw.get_idx_list(node.inputs[1:], node.op.idx_list))
    entries += [slice(None)] * (node.inputs[0].ndim - len(entries))
    kept = [axis for axis, entry in enumerate(entries) if isinstance(entry, slice)]
    for place, axis in enumerate(kept):
        if is_all(entries[axis]):
            yield Split([axis, _from_the_end(node.inputs[1], place, len(kept))], [axis])


def _scattering(node: fw.Apply) -> Iterator[Split]:
    """The splits of a write to a slice or a position, as in the gradient of a batch of a whole set's values."""
    yield from _inc_subtensor(node)
    entries = list(fw.get_idx_list(node.inputs[1:], node.op.idx_list))
    for axis, entry in enumerate(entries):
        if not is_all(entry):
            yield Split([axis], [axis], partial(_scattered_by_slice, node, axis), scatters=True)


def _scattered_by_slice(node: fw.Apply, axis: int, inputs: list[fw.Variable], part: Part) -> Variables:
    array, entries = inputs[0], list(fw.get_idx_list(inputs[1:], node.op.idx_list))
    step = Step.of(entries[axis])
    values = fw.T.shape_padleft(inputs[1], array[tuple(entries)].ndim - inputs[1].ndim)
    if not step.form:
        values = fw.T.shape_padaxis(values, sum(isinstance(entry, slice) for entry in entries[:axis]))
    entries[axis] = slice(None)
    region, place = array[tuple(entries)], sum(isinstance(entry, slice) for entry in entries[:axis])
    order = [place, *(other for other in range(region.ndim) if other != place)]
    written = _scattered(node, region.dimshuffle(order), values.dimshuffle(order), step, part)
    written = written.dimshuffle([order.index(other) for other in range(region.ndim)])
    return [written if region is array else fw.T.set_subtensor(region, written)]


def _scattered_by_numbers(node: fw.Apply, inputs: list[fw.Variable], part: Part) -> Variables:
    array, values, index = inputs[:3]
    if index.ndim > 1:
        lengths = [array.shape[axis] for axis in range(1, array.ndim)]
        values = fw.T.alloc(values, *(index.shape[axis] for axis in range(index.ndim)), *lengths)
        values = fw.with_pattern(values.reshape([index.size, *lengths], ndim=array.ndim), array.broadcastable)
    return [_scattered(node, array, fw.T.shape_padleft(values, array.ndim - values.ndim), Step.of(index), part)]


def _scattered_by_points(node: fw.Apply, axis: int, inputs: list[fw.Variable], part: Part) -> Variables:
    """A part's rows after a write with an index for every axis, as where the scores of seen items are masked."""
    array, values, *indices = inputs
    zeros = sum(fw.T.zeros_like(index, "int64") for index in indices)
    indices = [(index.astype("int64") + zeros).flatten() for index in indices]
    places, sources = Matches()(part.numbers, row_numbers(part.length, [Step.of(indices[axis])]))
    points = array[tuple(places if k == axis else index[sources] for k, index in enumerate(indices))]
    return [write_like(node, points, fw.T.fill(zeros, values).flatten()[sources] if values.ndim else values)]


def _scattered(node: fw.Apply, rows: fw.Variable, values: fw.Variable, step: Step, part: Part) -> fw.Variable:
    """A part's rows, after those of `values` that `step` sends to them are written. Both have their rows first."""
    places, sources = Matches()(part.numbers, row_numbers(part.length, [step]))
    values = values if values.broadcastable[0] else values[sources]
    return write_like(node, rows[places], (fw.T.zeros_like(rows[places]) + values).astype(rows.dtype))


def _advanced_index(node: fw.Apply) -> Iterator[Split]:
    """The splits of a read or a write by arrays of integers."""
    writes = "Inc" in type(node.op).__name__
    entries = fw.index_entries(node)
    if entries is None or any(entry is None or getattr(entry, "dtype", "") == "bool" for entry in entries):
        return
    entries += [slice(None)] * (node.inputs[0].ndim - len(entries))
    indexed = [axis for axis, entry in enumerate(entries) if not isinstance(entry, slice)]
    sliced = [axis for axis in range(len(entries)) if axis not in indexed]
    if not indexed:
        return
    depth = max(entries[axis].ndim for axis in indexed)
    # NumPy puts the indices' axes where they stood if they are neighbours, and else first.
    first = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    places = range(2 if writes else 1, len(node.inputs))

    def split(axis: int | None, chosen: int, index_axis: int | None, **rest: Any) -> Split:
        """One split. `axis` is the array's, and `chosen` is the same axis among the chosen values."""
        values = [_from_the_end(node.inputs[1], chosen, len(sliced) + depth)] if writes else []
        indices = [
            _from_the_end(each, index_axis, depth) if index_axis is not None and hasattr(each, "ndim") else None
            for each in (node.inputs[place] for place in places)
        ]
        return Split([axis, *values, *indices], [(ADD if axis is None else axis) if writes else chosen], **rest)

    for place, axis in enumerate(sliced):
        if is_all(entries[axis]):
            yield split(axis, place + depth if place >= first else place, None)
    for axis in indexed:
        if (along := _counts_along(entries[axis])) is not None and sum(e is entries[axis] for e in entries) == 1:
            index_axis = along + depth - entries[axis].ndim
            counter = next(place for place in places if node.inputs[place] is entries[axis])
            way = split(axis, first + index_axis, index_axis, counter=counter)
            yield way._replace(build=partial(_counting_anew, node, way))
    for index_axis in range(depth):
        if not writes:
            yield split(None, first + index_axis, index_axis)
        elif not node.op.set_instead_of_inc and not getattr(node.op, "ignore_duplicates", False):
            yield split(None, first + index_axis, index_axis, build=partial(_adding_to_the_first, node))
    by_row_numbers = indexed == [0] and depth > 0 and all(map(is_all, entries[1:]))
    if writes and not getattr(node.op, "ignore_duplicates", False):
        if by_row_numbers:
            yield Split([0], [0], partial(_scattered_by_numbers, node), scatters=True)
        elif not sliced:
            for axis in (axis for axis in indexed if _counts_along(entries[axis]) is None):
                yield Split([axis], [axis], partial(_scattered_by_points, node, axis), scatters=True)


def _counts_along(index: fw.Variable) -> int | None:
    """The axis of an index that is `arange(n)`, perhaps with new axes."""
    node = index.owner
    if node and isinstance(node.op, fw.DimShuffle) and _counts_along(node.inputs[0]) == 0 and 0 in node.op.new_order:
        return list(node.op.new_order).index(0)
    is_arange = node and type(node.op).__name__ == "ARange"
    return 0 if is_arange and (fw.constant_of(node.inputs[0]), fw.constant_of(node.inputs[2])) == (0, 1) else None


def _counting_anew(node: fw.Apply, split: Split, inputs: list[fw.Variable], part: Part) -> Variables:
    """A piece's node, with an `arange` of its own.

    Theano's stable cross-entropy is found only where the count is the labels' own length.
    """
    assert split.counter is not None
    old = node.inputs[split.counter]
    cut = [k for k, axis in enumerate(split.inputs) if axis is not None and not node.inputs[k].broadcastable[axis]]
    place = max(k for k in cut if k != split.counter)
    numbers = fw.T.arange(inputs[place].shape[split.inputs[place]], dtype=old.dtype)
    order = [0 if axis == split.inputs[split.counter] else "x" for axis in range(old.ndim)]
    inputs[split.counter] = numbers.dimshuffle(order) if old.ndim > 1 else numbers
    return fw.on_fewer_rows(node, inputs)


def _adding_to_the_first(node: fw.Apply, inputs: list[fw.Variable], part: Part) -> Variables:
    return fw.on_fewer_rows(node, [part.once(inputs[0]), *inputs[1:]])


def softmax_axes(node: fw.Apply) -> list[int]:
    return reduced_axes(node) if hasattr(node.op, "axis") else [1]


def _softmax(node: fw.Apply) -> list[Split]:
    mixed = softmax_axes(node)
    return _along(node, (axis for axis in range(node.outputs[0].ndim) if axis not in mixed))


def _pooling(*places: int) -> Callable[[fw.Apply], list[Split]]:
    return lambda node: _along(node, range(node.outputs[0].ndim - node.op.ndim), places)


def _convolution(inputs: list[int | None], output: int | str) -> Callable[[fw.Apply], list[Split]]:
    def build(node: fw.Apply, pieces: list[fw.Variable], part: Part) -> Variables:
        op = copy.copy(node.op)
        op.imshp = (None, *op.imshp[1:])  # the number of images that the user has declared
        return fw.Apply(op, pieces, [node.outputs[0].type()]).outputs

    return lambda node: [Split(inputs, [output], partial(build, node))]


def _old_convolution(node: fw.Apply) -> list[Split]:
    def build(pieces: list[fw.Variable], part: Part) -> Variables:
        op = node.op
        any_batch = type(op)(op.imshp, op.kshp, op.nkern, None, op.dx, op.dy, op.out_mode)
        return [any_batch(*pieces)]

    is_plain = (node.op.imshp_logical, node.op.kshp_logical) == (node.op.imshp, node.op.kshp)
    return _along(node, [0], build=build) if is_plain else []


_OF_DATA: dict[str, Callable[[fw.Apply], Iterable[Split]]] = {
    "Elemwise": _elementwise,
    "DimShuffle": _dimshuffle,
    "Join": _join,
    "ARange": _arange,
    "IncSubtensor": _inc_subtensor,
    **dict.fromkeys(["Alloc", "AllocEmpty"], _alloc),
    **dict.fromkeys(["AdvancedSubtensor", "AdvancedSubtensor1"], _advanced_index),
}
_OF_LAYERS: dict[str, Callable[[fw.Apply], Iterable[Split]]] = {
    "Blockwise": _blockwise,
    "IncSubtensor": _scattering,
    "BatchedDot": _first_axis(0, 1),
    "IfElse": lambda node: _along(node, range(node.outputs[0].ndim), (1, 2)) if len(node.outputs) == 1 else [],
    **dict.fromkeys(["AdvancedIncSubtensor", "AdvancedIncSubtensor1"], _advanced_index),
    **dict.fromkeys(["SortOp", "ArgSortOp", "TopKOp", "CumOp", "Split"], _along_one_axis),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    "SoftmaxWithBias": _first_axis(0),
    **dict.fromkeys(["SoftmaxGrad", "CrossentropyCategorical1Hot"], _first_axis(0, 1)),
    "CrossentropyCategorical1HotGrad": _first_axis(0, 1, 2),
    "CrossentropySoftmaxArgmax1HotWithBias": _first_axis(0, 2),
    "CrossentropySoftmax1HotWithBiasDx": lambda node: _along(node, [0], (0, 1, 2) if node.inputs[0].ndim else (1, 2)),
    "Pool": _pooling(0),
    "AveragePoolGrad": _pooling(0, 1),
    **dict.fromkeys(["MaxPoolGrad", "DownsampleFactorMaxGradGrad"], _pooling(0, 1, 2)),
    **dict.fromkeys(["AbstractConv2d", "AbstractConv3d"], _convolution([0], 0)),
    **dict.fromkeys(["AbstractConv2d_gradInputs", "AbstractConv3d_gradInputs"], _convolution([None, 0], 0)),
    **dict.fromkeys(["AbstractConv2d_gradWeights", "AbstractConv3d_gradWeights"], _convolution([0, 0], ADD)),
    "ConvOp": _old_convolution,
}
