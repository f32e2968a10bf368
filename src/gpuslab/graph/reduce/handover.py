"""Results with a value for each row, which a pass hands over piece by piece instead of putting them together."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from gpuslab.errors import ArgumentError, WrongTypeError
from gpuslab.framework import fw
from gpuslab.graph.datasets.containers import dataset_of
from gpuslab.graph.ops.lazy_ops import Data
from gpuslab.graph.reduce.piecewise import Piecewise
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.rewrite.scan.closures import datasets_in
from gpuslab.graph.totals import TOP
from gpuslab.graph.traversal import Cell, Variables, in_order


class RowFunction:
    """A compiled function of whole sets, whose results go to a receiver.

    Args:
        expressions: By the names that errors give them.

    Attributes:
        views: The data that it reads.
        lengths: The results' numbers of rows, where they are known before it runs.
    """

    def __init__(self, expressions: Mapping[str, fw.Variable], givens: Mapping[fw.Variable, Any]) -> None:
        self.names = list(expressions)
        self.lengths: dict[str, int] = {}
        values = [_as_rows(name, value) for name, value in expressions.items()]
        used = list(_variables_under(values, givens))
        for variable in used:
            if not (variable.owner or isinstance(variable, fw.Constant) or hasattr(variable, "container")):
                raise ArgumentError(
                    f"The input {variable} has no value. Give it a whole set, as in givens={{X: gpuslab.load(path)}}."
                )
        datasets = [*filter(None, map(dataset_of, used)), *datasets_in([x.owner for x in used if x.owner])]
        self.views = [dataset.root.view for dataset in datasets]
        self._op = HandOver(self.names, self.lengths)
        self._function = fw.core.function([], self._op(*values), givens=givens, on_unused_input="ignore")

    def run(self, receive: Callable[[str, np.ndarray, int], None]) -> None:
        """Run the function.

        `receive` gets a name, that result's next rows, which it may keep, and the number of all its rows.
        """
        errors: list[BaseException] = []

        def noting_errors(name: str, rows: np.ndarray, n_rows: int) -> None:
            try:
                receive(name, rows, n_rows)
            except BaseException as error:
                errors.append(error)
                raise

        self._op.receive = noting_errors
        try:
            self._function()
        except BaseException:
            if not errors:
                raise
        finally:
            del self._op.receive  # Theano keeps every Op for ever
        if errors:
            raise errors.pop()  # as it was: Theano adds a page on the node


def _as_rows(name: str, value: fw.Variable) -> fw.Variable:
    if not hasattr(value.type, "broadcastable") or hasattr(value.type, "format"):
        raise WrongTypeError(f"{name} is of type {value.type}, and save writes dense arrays.")
    if not value.ndim:
        raise _not_for_each_row(name)
    return fw.T.as_tensor_variable(value)


def _not_for_each_row(name: str) -> ArgumentError:
    return ArgumentError(
        f"There is no value for each row: {name} is a total, or another single result. Compute it with eval() or "
        "theano.function, and store it with numpy.save."
    )


def _variables_under(values: Variables, givens: Mapping[fw.Variable, Any]) -> Iterator[fw.Variable]:
    """All variables that the values are computed from, once `givens` have taken their places."""
    seen, stack = set(), list(values)
    while stack:
        if isinstance(variable := stack.pop(), fw.Variable) and variable not in seen:
            seen.add(variable)
            if variable in givens and givens[variable] is not variable:
                stack.append(givens[variable])
                if not (isinstance(stack[-1], fw.Variable) and variable in fw.roots_of(stack[-1:])):
                    continue
            stack += variable.owner.inputs if variable.owner else []
            yield variable


@fw.runs_in_python
class HandOver(fw.Op):
    """Marks its inputs as results for `receive`. It hands over whole any that no pass has."""

    receive: Callable[[str, np.ndarray, int], None]

    def __init__(self, names: list[str], lengths: dict[str, int]) -> None:
        self.names, self.lengths = names, lengths
        self._begun: set[str] = set()

    def hand_over(self, name: str, rows: np.ndarray, n_rows: int) -> None:
        self._begun.add(name)
        self.receive(name, rows, n_rows)

    def make_node(self, *values: fw.Variable) -> fw.Apply:
        return fw.Apply(self, list(values), [fw.T.lscalar()])

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        for name, values in zip(self.names, inputs):
            if name not in self._begun:
                self.hand_over(name, np.array(values), len(values))
        self._begun.clear()
        outputs[0][0] = np.zeros((), np.int64)

    def do_constant_folding(self, *place: object) -> bool:
        return False


class HandedOver:
    """The results of a `RowFunction` on their way through the rewrite. Any other function has none.

    Attributes:
        wanted: The function's other outputs, and then those results.
    """

    def __init__(self, outputs: Variables) -> None:
        node = outputs[0].owner if outputs else None
        self._op = node.op if node and isinstance(node.op, HandOver) else None
        # A copy is needed by nothing else, so that its pass can come last.
        results = [each.copy() for each in node.inputs] if node and self._op else []
        self.count = len(results)
        self.wanted = [*outputs[1:], *results] if results else list(outputs)

    def require_rows(self, restated: Variables) -> None:
        """Raise unless each result has its rows first. `restated` stands for `wanted`."""
        if self._op is None:
            return
        lazy = LazyVariables(restated)
        for name, result in zip(self._op.names, restated[-self.count :]):
            if result in lazy and (lazy[result].axis, lazy[result].outer_repeats) != (0, 1):
                within = ", within another axis" if lazy[result].outer_repeats > 1 else ""
                raise ArgumentError(
                    f"The rows of {name} aren't first: they lie along axis {lazy[result].axis}{within}. "
                    "Put them first with dimshuffle, before any reshape."
                )
            if result not in lazy and _is_of_totals(result, lazy):
                raise _not_for_each_row(name)
            if shape := lazy.known.shape(result):
                self._op.lengths[name] = shape[0]

    def with_receivers(self, computed: Variables) -> Variables:
        """The function's outputs, from the rewrite of `wanted`."""
        if self._op is None:
            return computed
        results = computed[-self.count :]
        for name, result in zip(self._op.names, results):
            if result.owner and isinstance(result.owner.op, Piecewise):
                work = result.owner.op.work
                work.receivers = {**work.receivers, result.index: partial(self._op.hand_over, name)}
        return [self._op(*results), *computed[: -self.count]]


def _is_of_totals(result: fw.Variable, lazy: LazyVariables) -> bool:
    """Whether the data reaches it through totals and single rows alone. The top rows of queries are no total."""

    def is_total(node: fw.Apply) -> bool:
        selection = lazy.selection(node)
        if selection and selection.row_axis is None:
            return True
        return any(lazy.total_of(output) not in (None, TOP) for output in node.outputs)

    def needs(node: fw.Apply) -> Variables:
        return [] if is_total(node) or isinstance(node.op, (fw.Shape, fw.Shape_i)) else node.inputs

    nodes = list(in_order([result], needs))
    return any(map(is_total, nodes)) and not any(isinstance(node.op, Data) for node in nodes)
