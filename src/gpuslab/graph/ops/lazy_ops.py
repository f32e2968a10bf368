"""The Ops that stand for a dataset and for its constant slice. The rewrite replaces them all.

They run only in a function that an earlier release compiled with no optimizer, and pickled. There, if every client of
a dataset is an `Indexes`, what flows between them is the lazy array and not its values.
"""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from gpuslab.array.lazy import LazyArray
from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.traversal import Cell, Variables
from gpuslab.pickles import stable_name


class Indexes:
    """A stock Op's twin that also takes a lazy array as its first input."""

    def c_code(self, *arguments: object) -> str:
        raise fw.MethodNotDefined("c_code")

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        outputs[0][0] = np.array(inputs[0][self.index(inputs)])

    def index(self, inputs: list[Any]) -> tuple[Any, ...]:
        return tuple(inputs[1:])

    def stock(self) -> fw.Op:
        raise NotImplementedError


@stable_name
class LazySubtensor(Indexes, fw.Subtensor):
    def index(self, inputs: list[Any]) -> tuple[Any, ...]:
        return fw.get_idx_list(inputs, self.idx_list)

    def stock(self) -> fw.Op:
        return fw.Subtensor(self.idx_list)


@stable_name
class Data(fw.Op):
    """A dataset's values.

    The input is a token, whose value nothing reads. It makes the dataset's readers wait for a `SetReshape`.
    """

    __props__ = ("dataset", "type")

    def __init__(self, dataset: Dataset, type: fw.TensorType) -> None:
        self.dataset = dataset
        self.type = type

    def make_node(self, token: fw.Variable) -> fw.Apply:
        return fw.Apply(self, [token], [self.type()])

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        outputs[0][0] = _for_clients(node, LazyArray(self.dataset.view), self.dataset)

    def do_constant_folding(self, *place: object) -> bool:
        return False

    def connection_pattern(self, node: fw.Apply) -> list[list[bool]]:
        return [[False]]

    def grad(self, inputs: Variables, output_grads: Variables) -> list[fw.Variable]:
        return [fw.core.gradient.DisconnectedType()()]

    def R_op(self, inputs: Variables, eval_points: Sequence[fw.Variable | None]) -> list[None]:
        return [None]

    def __str__(self) -> str:
        return f"Data{{{self.dataset}}}"


def data_of(dataset: Dataset, kind: fw.TensorType) -> fw.Variable:
    """A dataset's values, as a tensor with the dtype and the broadcast pattern of the type `kind`."""
    tensor_type = kind if isinstance(kind, fw.TensorType) else fw.TensorType(kind.dtype, kind.broadcastable)
    return Data(dataset, tensor_type)(fw.T.constant(0, dtype="int64"))


@stable_name
class ConstantSlice(LazySubtensor):
    """A slice with constant bounds, which is a dataset again."""

    __props__ = ("idx_list", "dataset")

    def __init__(self, idx_list: Sequence[Any], dataset: Dataset) -> None:
        super().__init__(idx_list)
        self.dataset = dataset

    def __hash__(self) -> int:
        return hash(self.dataset)

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        own = self.dataset.own_view
        outputs[0][0] = _for_clients(node, LazyArray(own) if own else inputs[0][self.index(inputs)], self.dataset)

    def do_constant_folding(self, *place: object) -> bool:
        return False

    def R_op(self, inputs: Variables, eval_points: Sequence[fw.Variable | None]) -> list[Any]:
        return self.stock().R_op(inputs, eval_points)


def _for_clients(node: fw.Apply, values: LazyArray | np.ndarray, dataset: Dataset) -> LazyArray | np.ndarray:
    if not isinstance(values, LazyArray):
        return values.copy()
    clients = getattr(node.outputs[0], "clients", ())
    if clients and all(place == 0 and isinstance(getattr(user, "op", None), Indexes) for user, place in clients):
        return values
    return dataset.whole_on_host(values._view)
