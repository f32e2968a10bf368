"""The questions that users ask of a compiled function."""

from __future__ import annotations

import functools
import numbers
from typing import Any, Callable, Sequence

import numpy as np
import theano

from gpuslab.common.arguments import kind_of
from gpuslab.common.sizes import Size, format_size, parse_size
from gpuslab.device.backends.choice import backend_for
from gpuslab.device.ledger import ledger
from gpuslab.errors import ArgumentError, TooLargeError, WrongTypeError
from gpuslab.graph.estimate.report import Estimate, report
from gpuslab.graph.estimate.rules import RULES
from gpuslab.graph.estimate.walk import Block, execution_order, is_on_device, walk
from gpuslab.graph.shapes import Shapes
from gpuslab.planning.budget import with_margin

_LARGEST_BATCH = 2**40


def estimate(fn: theano.compile.Function, *examples: object) -> Estimate:
    """The peak device memory of one call of a compiled Theano function. Runs nothing and allocates nothing.

    Args:
        fn: What `theano.function` gave.
        examples: An example value, or a shape as a tuple, for each input. Scalar inputs at the end may be left out,
            and count as 0. A function on a `Feed` is taken at the feed's largest batch.

    >>> x = theano.tensor.fmatrix()
    >>> gram = theano.function([x], x.dot(x.T))
    >>> gpuslab.estimate(gram, (1000, 10)).largest_bytes
    4000000
    """
    return estimate_call(fn, examples)


def max_batch_size(fn: theano.compile.Function, *examples: object, memory: Size | None = None) -> int:
    """The most rows in a batch with which `fn` fits.

    Args:
        fn, examples: As for `estimate`. None in a shape marks the batch's axis; without one, it is the first axis of
            each array. Slices of datasets and a feed's batches count as having that many rows.
        memory: The device memory for the function, its shared variables included. Default: what the device has.

    >>> x = theano.tensor.fmatrix()
    >>> gram = theano.function([x], x.dot(x.T))
    >>> 900 < gpuslab.max_batch_size(gram, (None, 10), memory="4MB") < 1000
    True
    """
    at = functools.partial(estimate_with_rows, fn, examples)
    fits = fit_test(memory)
    if not fits(smallest := at(1)):
        raise TooLargeError(f"This function doesn't fit even with one row. Make the model smaller.\n\n{smallest}")
    if fits(at(_LARGEST_BATCH)):
        raise ArgumentError("This function's memory doesn't depend on the batch. Mark the batch's axis with None.")
    return largest_with(lambda rows: fits(at(rows)), 1, _LARGEST_BATCH)


def reserve(room: object, *examples: object) -> None:
    """Keep the slabs out of the device memory that a function needs. Of several reservations the largest counts.

    Args:
        room: A size such as "1GiB", or a compiled function.
        examples: For a function, as for `estimate`.

    >>> gpuslab.reserve("400MiB")
    """
    if isinstance(room, (str, numbers.Real)):
        ledger().reserve(parse_size(room, "room"))  # type: ignore[arg-type]
    else:
        ledger().reserve(room_for(estimate(room, *examples)))


def room_for(estimated: Estimate) -> int:
    """The bytes that must stay free. A CUDA card has its shared variables deducted already; OpenCL can't count."""
    return with_margin(estimated.peak_bytes - (estimated.shared_bytes if backend_for().counts_allocations else 0))


def fit_test(memory: Size | None) -> Callable[..., bool]:
    """A function that tells whether an estimate fits, with some bytes beside it."""
    if memory is not None:
        limit = parse_size(memory, "memory")
        return lambda estimated, beside=0: estimated.peak_bytes + beside <= limit
    free, largest = ledger().free_without_slabs(), backend_for().largest_array()
    return lambda estimated, beside=0: room_for(estimated) + beside <= free and estimated.largest_bytes <= largest


def describe_memory(memory: Size | None) -> str:
    if memory is not None:
        return f"memory is {format_size(parse_size(memory, 'memory'))}"
    free, largest = ledger().free_without_slabs(), backend_for().largest_array()
    return f"the device has {format_size(free)} free" + (
        f", {format_size(largest)} in one piece" if largest < free else ""
    )


def largest_with(holds: Callable[[int], bool], true_at: int, false_at: int, within: float = 0) -> int:
    """The largest number for which `holds` is true, by bisection, to a relative error of `within`."""
    while false_at - true_at > max(1, true_at * within):
        middle = min((true_at + false_at) // 2, 16 * true_at)
        true_at, false_at = (middle, false_at) if holds(middle) else (true_at, middle)
    return true_at


def estimate_with_rows(fn: theano.compile.Function, examples: Sequence[object], rows: int) -> Estimate:
    is_marked = any(isinstance(example, tuple) and None in example for example in examples)
    return estimate_call(fn, [_with_rows(example, rows, is_marked) for example in examples], rows)


def _with_rows(example: object, rows: int, is_marked: bool) -> object:
    if is_marked:
        return tuple(rows if n is None else n for n in example) if isinstance(example, tuple) else example
    shape = example if isinstance(example, tuple) else _shape_of(example)
    return (rows, *shape[1:]) if shape else example


def _shape_of(example: Any) -> tuple[int, ...]:
    return tuple(example.shape) if hasattr(example, "shape") else np.shape(example)


def estimate_call(
    fn: theano.compile.Function, examples: Sequence[object], rows: int | None = None, lengths: Sequence[int] = ()
) -> Estimate:
    """The estimate of one call. `rows` and the sequences' `lengths` replace those of a feed's largest batch."""
    if not isinstance(fn, theano.compile.function_module.Function):
        raise WrongTypeError(f"A {kind_of(fn)} is not a compiled function. Pass what theano.function gave.")
    graph, is_explicit = fn.maker.fgraph, [not each.implicit for each in fn.maker.inputs]
    if len(examples) > sum(is_explicit):
        raise ArgumentError(f"This function has {sum(is_explicit)} inputs, and {len(examples)} examples were given.")
    values, remaining = [], list(examples)
    for variable, container, explicit in zip(graph.inputs, fn.input_storage, is_explicit):
        values.append(_checked(variable, remaining.pop(0)) if explicit and remaining else container.storage[0])
        if values[-1] is None and getattr(variable, "ndim", 0) > 0:
            raise ArgumentError(f"The input {variable} needs an example, or a shape of {variable.ndim} numbers.")
    is_lazy = type(fn.fn).__name__ in ("CVM", "Stack")
    order = execution_order(graph) if is_lazy else graph.toposort()
    return estimate_graph(graph, order, values, getattr(fn.fn, "allow_gc", True), rows, lengths)


def _checked(variable: theano.Variable, example: object) -> np.ndarray | tuple[int, ...]:
    shape = example if isinstance(example, tuple) else _shape_of(example)
    if len(shape) != variable.ndim or not all(isinstance(n, (int, np.integer)) and n >= 0 for n in shape):
        raise ArgumentError(f"The input {variable} has {variable.ndim} dimensions, so {shape} can't be its shape.")
    if isinstance(example, (numbers.Number, list, np.generic)):
        return np.asarray(example, variable.dtype)
    return example if isinstance(example, np.ndarray) else tuple(map(int, shape))


def estimate_graph(
    graph: theano.FunctionGraph,
    order: Sequence[theano.Apply],
    values: Sequence[object],
    frees: bool,
    rows: int | None = None,
    lengths: Sequence[int] = (),
) -> Estimate:
    given, shared = {}, []
    for variable, value in zip(graph.inputs, values):
        if value is None and getattr(variable, "ndim", None) == 0:
            value = np.zeros((), variable.dtype)
        stand_in = getattr(variable.tag, "gpuslab_stand_in", None)  # a feed's variables change from batch to batch
        given[variable] = stand_in(rows, lengths) if stand_in else value
    shapes = Shapes(given, RULES, rows)
    constants = {x: None for node in order for x in node.inputs if isinstance(x, theano.Constant)}
    for variable in (*graph.inputs, *constants):
        if is_on_device(variable) and not hasattr(variable.tag, "gpuslab_stand_in"):
            shared.append(Block.of(shapes.of(variable), variable.dtype, variable))
    return report(shared, walk(graph, order, shapes, frees), shapes.guessed)
