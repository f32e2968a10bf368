"""The Ops that find the rows which an update touches, and that write to a table."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np

from gpuslab.array.snapshot import viewing
from gpuslab.common.rows import checked
from gpuslab.errors import ArgumentError
from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.datasets.writing import fetch_to_write, write_rows, write_whole
from gpuslab.graph.estimate.forecast import forecast
from gpuslab.graph.ops.slab_ops import Fetch
from gpuslab.graph.traversal import Cell
from gpuslab.pickles import stable_name


@stable_name
@fw.runs_in_python
class DistinctRows(fw.Op):
    """From vectors of ids, to the distinct rows among them, and for each vector the places of its ids among those."""

    __props__ = ("handles",)

    def __init__(self, datasets: Sequence[Dataset]) -> None:
        self.handles = tuple(dataset.handle for dataset in datasets)

    def make_node(self, *vectors: fw.Variable) -> fw.Apply:
        return fw.Apply(self, list(vectors), [fw.T.lvector() for _ in range(len(vectors) + 1)])

    def perform(self, node: fw.Apply, inputs: list[np.ndarray], outputs: list[Cell]) -> None:
        n_rows, *others = {handle.dataset.view.shape[0] for handle in self.handles}
        if others:
            tables = " and ".join(str(handle.dataset.view) for handle in self.handles)
            raise ArgumentError(f"An update combines {tables} row by row, but they have different numbers of rows.")
        ids = np.ascontiguousarray(inputs[0], np.int64) if len(inputs) == 1 else np.concatenate(inputs, dtype=np.int64)
        outputs[0][0], places = _distinct(ids, n_rows)
        for output, vector in zip(outputs[1:], inputs):
            output[0], places = places[: len(vector)], places[len(vector) :]

    def do_constant_folding(self, *place: object) -> bool:
        return False


def _distinct(ids: np.ndarray, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    if len(ids) < 2**32 and (number_rows := _compiled()):
        rows, places = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
        if (count := number_rows(ids, rows, places, n_rows)) >= 0:
            return rows[:count], places
    return np.unique(checked(ids, n_rows), return_inverse=True)


@functools.lru_cache(maxsize=None)
def _compiled() -> Callable[[np.ndarray, np.ndarray, np.ndarray, int], int] | None:
    cell: Cell = [None]
    if fw.compiles_snippets(None):
        code = Path(__file__).with_name("distinct_rows.c").read_text()
        fw.c_thunk(code, "output = PyCFunction_New(&number_rows_definition, NULL);", None, cell)()
    return cell[0]


@stable_name
class FetchTouched(Fetch):
    """A copy of the rows that `DistinctRows` gave, of a table to which they are written back."""

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        forecast().tell_ledger()
        outputs[0][0] = fetch_to_write(self.handle.dataset, self.backend, inputs[1])


@stable_name
@fw.runs_in_python
class After(fw.Op):
    """An Op that passes its first input on, once the others have been computed."""

    __props__: tuple[str, ...] = ()
    view_map = {0: [0]}  # noqa: RUF012 (Theano's convention)

    def make_node(self, *inputs: fw.Variable) -> fw.Apply:
        return fw.Apply(self, list(inputs), [inputs[0].type()])

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        outputs[0][0] = inputs[0]

    def do_constant_folding(self, *place: object) -> bool:
        return False


@stable_name
class WriteTable(After):
    """The write of an update. Inputs: the stand-in, the values, with `by_rows` their rows, and what it waits for."""

    __props__ = ("handle", "by_rows")

    def __init__(self, dataset: Dataset, by_rows: bool) -> None:
        self.handle, self.by_rows = dataset.handle, by_rows

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        if self.by_rows:
            write_rows(self.handle.dataset, inputs[2], inputs[1])
        else:
            write_whole(self.handle.dataset, viewing(inputs[1], True, (inputs[1].dtype,)))
        outputs[0][0] = inputs[0]

    def __str__(self) -> str:
        return f"WriteTable{{{self.handle}}}"
