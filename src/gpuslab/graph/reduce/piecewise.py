"""The Op that passes over a whole set, by calling a compiled function on one piece after another."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import weakref
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from gpuslab.array.snapshot import viewing
from gpuslab.common.ram import require_ram
from gpuslab.device.backends.choice import backend_for
from gpuslab.device.limits import too_large_to_gather
from gpuslab.framework import fw
from gpuslab.graph.datasets.containers import empty_array
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.datasets.writing import write_whole, writing_on_the_host
from gpuslab.graph.estimate.forecast import forecast
from gpuslab.graph.ops.slab_ops import Fetch
from gpuslab.graph.reduce.piece_size import PieceSize
from gpuslab.graph.reduce.statistics import ResultCache
from gpuslab.graph.rewrite.static_shapes import limit_of
from gpuslab.graph.totals import total_for
from gpuslab.graph.traversal import Cell, StorageMap
from gpuslab.pickles import stable_name


def placed(variable: fw.Variable) -> fw.Variable:
    """The variable on the device if it is a float array, and else as it is.

    Weights and their gradients stay on the device. Lengths and indices are of use on the host.
    """
    is_real = isinstance(variable.type, fw.TensorType) and variable.ndim and variable.dtype.startswith("float")
    if is_real and backend_for().is_gpu:
        return fw.core.gpuarray.basic_ops.as_gpuarray_variable(variable, None)
    return variable


@stable_name
class Result(NamedTuple):
    """One output of a pass, which is made of `n_parts` outputs of each piece."""

    type: fw.TensorType
    joined_by: str | int  # a kind of `Total`, or the axis that has a value for each row
    n_parts: int
    needed_by: str = ""  # the Op that takes those rows back to the device


class _Rows:
    """A result with a value for each row, so far. Its parts are the rows, and their outer repeats.

    They go into `room`, if that is given and suits them.
    """

    def __init__(self, result: Result, share: float, limit: int, room: np.ndarray | None) -> None:
        self._result, self._share, self._limit, self._room = result, share, limit, room
        self.parts: list[np.ndarray] = []
        self._done = 0

    def add(self, parts: Sequence[Any]) -> None:
        rows, outer_repeats, axis = np.asarray(parts[0]), max(1, int(parts[1])), int(self._result.joined_by)
        if not self.parts:
            self.parts = [self._room_for(rows, axis, outer_repeats)]
        before, after, count = rows.shape[:axis], rows.shape[axis + 1 :], rows.shape[axis] // outer_repeats
        whole = self.parts[0].reshape(
            math.prod(before) * outer_repeats, self.parts[0].shape[axis] // outer_repeats, *after
        )
        whole[:, self._done : self._done + count] = rows.reshape(len(whole), count, *after)
        self._done += count

    def _room_for(self, rows: np.ndarray, axis: int, outer_repeats: int) -> np.ndarray:
        shape = [round(length / self._share) if k == axis else length for k, length in enumerate(rows.shape)]
        room = self._room
        if room is not None and list(room.shape) == shape and room.flags.c_contiguous and outer_repeats == 1:
            return room
        nbytes = math.prod(shape) * rows.itemsize
        if self._result.needed_by and nbytes > self._limit:
            raise too_large_to_gather(nbytes, self._limit, self._result.needed_by)
        require_ram(nbytes, f"A result of shape {tuple(shape)}", "Take it in slices, and store each before the next.")
        return np.empty(shape, rows.dtype)


@stable_name
class Pass:
    """The function of one piece, and how its outputs are joined.

    The function takes the piece's first and last unit, the number of units, and what is the same for all pieces.
    A unit is the smallest share of the rows that is a whole number of rows in each array.

    Attributes:
        tables: The datasets that the results are written to, piece by piece. The pass then gives empty arrays.
        receivers: By the place of each result, what takes its rows and the number of all, likewise.
    """

    tables: Sequence[Dataset] = ()
    receivers: Mapping[int, Callable[[np.ndarray, int], None]] = {}

    def __init__(
        self, inputs: list[fw.Variable], outputs: list[fw.Variable], results: list[Result], n_lengths: int
    ) -> None:
        fetches = [node.op for node in fw.nodes_of(outputs) if isinstance(node.op, Fetch)]
        self.datasets: list[Dataset] = list(dict.fromkeys(op.handle.dataset for op in fetches))
        self.outputs, self.results, self.n_lengths = outputs, results, n_lengths
        self.function = fw.core.function(inputs, outputs, on_unused_input="ignore", name="gpuslab piece")
        self.function.trust_input = True
        fw.keep_with(self.function.maker.fgraph, self.datasets)
        self.size = PieceSize(self.function, inputs, outputs, self.datasets)
        self._remembered: ResultCache | None = None

    def remember(self, sources: list[Dataset], in_a_step: bool) -> None:
        """Keep the results between calls. They must depend on these datasets alone."""
        self._remembered = ResultCache(list(dict.fromkeys(sources)), in_a_step)

    def first_piece(self, inputs: Sequence[Any]) -> list[Any]:
        """The function's arguments, from the Op's inputs or their shapes."""
        n_units = functools.reduce(math.gcd, map(int, inputs[: self.n_lengths]))
        fixed = [np.asarray(x) if isinstance(x, (np.generic, int, float)) else x for x in inputs[self.n_lengths :]]
        return [*map(_scalar, (0, self.size.units(n_units, fixed), n_units)), *fixed]

    def run(self, inputs: Sequence[Any], types: Sequence[fw.TensorType]) -> list[Any]:
        if self.tables:
            return self._write_tables(inputs, types)
        if self.receivers:
            return self._hand_over(inputs, types)
        compute = functools.partial(self._compute, inputs, types, [None] * len(types))
        return self._remembered.values(compute) if self._remembered else compute()

    def _write_tables(self, inputs: Sequence[Any], types: Sequence[fw.TensorType]) -> list[np.ndarray]:
        with contextlib.ExitStack() as stack:
            rooms = [stack.enter_context(writing_on_the_host(table)) for table in self.tables]
            for table, room, values in zip(self.tables, rooms, self._compute(inputs, types, rooms)):
                if not np.may_share_memory(room, values):
                    write_whole(table, viewing(values, True, (values.dtype,)))
        return list(map(empty_array, types))

    def _hand_over(self, inputs: Sequence[Any], types: Sequence[fw.TensorType]) -> list[np.ndarray]:
        _, size, n_units, *fixed = self.first_piece(inputs)
        for units, place, parts in self._parts(size, n_units, fixed):
            rows = np.asarray(parts[0], types[place].dtype)
            self.receivers[place](rows, len(rows) * int(n_units) // max(1, units))
            del rows
        return list(map(empty_array, types))

    def _parts(self, size: Any, n_units: Any, fixed: Sequence[Any]) -> Iterator[tuple[int, int, list[Any]]]:
        """For each piece and each result: the piece's units, the result's place, and its parts until the next."""
        for start in range(0, max(1, n_units), max(1, size)):  # no rows at all make one empty piece
            stop = int(min(start + size, n_units))
            parts = self.function(_scalar(start), _scalar(stop), n_units, *fixed)
            for place, result in enumerate(self.results):
                own = [parts.pop(0) for _ in range(result.n_parts)]
                yield stop - start, place, own
                own.clear()  # before the next piece takes its memory

    def _compute(
        self, inputs: Sequence[Any], types: Sequence[fw.TensorType], rooms: Sequence[np.ndarray | None]
    ) -> list[Any]:
        _, size, n_units, *fixed = self.first_piece(inputs)
        share, limit = size / n_units if n_units else 1, limit_of(self.datasets)
        if all(dataset.shared_options.is_automatic for dataset in self.datasets):  # plain Theano knows no budget
            limit = sys.maxsize
        joiners = [
            total_for(result.joined_by) if isinstance(result.joined_by, str) else _Rows(result, share, limit, room)
            for result, room in zip(self.results, rooms)
        ]
        for _, place, parts in self._parts(size, n_units, fixed):
            joiners[place].add(parts[:])
        values = [joiner.parts[0] for joiner in joiners]
        with np.errstate(over="ignore"):
            return list(map(_as_type, values, types))


def _as_type(value: Any, kind: fw.TensorType) -> Any:
    is_on_device = not isinstance(value, (np.ndarray, np.generic)) and value.dtype == kind.dtype
    return value if is_on_device else kind.filter(np.asarray(value).astype(kind.dtype, copy=False))


def _scalar(number: object) -> np.ndarray:
    return np.array(number, np.int64)


@stable_name
@fw.runs_in_python
class Piecewise(fw.Op):
    """The Op that runs a `Pass`.

    Inputs: the lengths of the arrays that are cut, then the values that are the same for all pieces.

    A `scan` wouldn't do: it can't give rows to the host, or end on a short piece.
    """

    def __init__(self, work: Pass) -> None:
        self._work = weakref.ref(work)  # as with `Handle`, the graph keeps it alive

    @property
    def work(self) -> Pass:
        work = self._work()
        assert work is not None
        return work

    def __reduce__(self) -> tuple[object, ...]:
        return Piecewise, (self.work,)

    def make_node(self, *inputs: fw.Variable) -> fw.Apply:
        outputs = [
            placed(result.type()).type() if isinstance(result.joined_by, str) else result.type()
            for result in self.work.results
        ]
        return fw.Apply(self, list(inputs), outputs)

    def prepare_node(self, node: fw.Apply, storage_map: StorageMap, compute_map: StorageMap, impl: str | None) -> None:
        if storage_map and hasattr(node, "fgraph"):
            forecast().watch(node.fgraph, storage_map)

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        for output, value in zip(outputs, self.work.run(inputs, [each.type for each in node.outputs])):
            output[0] = value

    def do_constant_folding(self, *place: object) -> bool:
        return False

    def __str__(self) -> str:
        return f"Piecewise{{{', '.join(map(str, self.work.datasets))}}}"
