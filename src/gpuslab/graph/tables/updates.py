"""A function's updates of datasets: the values that the rewrite is to compute for them, and then their writes.

Every write waits for all else that the function computes. So each read sees the values from before the call, and a
call that fails earlier changes no table.
"""

from __future__ import annotations

import collections
from typing import Mapping, Sequence

from gpuslab.common.sizes import format_size
from gpuslab.errors import warn_once
from gpuslab.framework import fw
from gpuslab.graph.datasets.containers import dataset_of
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.datasets.writing import make_table
from gpuslab.graph.ops.slab_ops import DataShape, Fetch, FetchRun, FetchWhole
from gpuslab.graph.ops.table_ops import After, WriteTable
from gpuslab.graph.reduce.passes import ops_under
from gpuslab.graph.reduce.piecewise import Pass, Piecewise
from gpuslab.graph.rewrite.stock_graph import with_stock_ops
from gpuslab.graph.tables.changes import Changes
from gpuslab.graph.tables.touched_rows import on_touched_rows
from gpuslab.graph.traversal import Variables, rebuilt

_RUN, _ALL = (True, True, False), (False, False, False)


class TableUpdates:
    """The updates among a function's outputs.

    Args:
        variables: The paged variables that are updated, by the places of their new values.

    Attributes:
        of_every_row: The places of those that aren't updated by rows.
    """

    def __init__(self, outputs: Variables, variables: Mapping[int, fw.Variable]) -> None:
        self._variables, self._types = variables, [each.type for each in outputs]
        self._tables: dict[int, Dataset] = {place: dataset_of(each) for place, each in variables.items()}  # type: ignore[misc]
        outputs = [fw.T.as_tensor_variable(each) if k in variables else each for k, each in enumerate(outputs)]
        self._outputs = with_stock_ops(outputs) if variables else outputs
        self._changes = Changes(self._outputs if variables else [], set(self._tables.values()))
        self._by_rows: list[int] = []
        self.of_every_row: list[int] = []
        for place, table in self._tables.items():
            change = self._changes.get(self._outputs[place])
            if change is None or change.elsewhere is not table:
                self.of_every_row.append(place)
            elif change.steps:
                self._by_rows.append(place)

    def wanted(self) -> list[fw.Variable]:
        """The other outputs, the values and numbers of each update by rows, and last the values of the others."""
        others = [each for place, each in enumerate(self._outputs) if place not in self._tables]
        # A copy is needed by nothing else, so that its pass can come last.
        whole = [self._outputs[place].copy() for place in self.of_every_row]
        if not self._by_rows:
            return [*others, *whole]
        restated, pairs = on_touched_rows([*others, *whole], [self._outputs[k] for k in self._by_rows], self._changes)
        return [*restated[: len(others)], *(each for pair in pairs for each in pair), *restated[len(others) :]]

    def with_writes(self, computed: Variables) -> list[fw.Variable]:
        """The function's outputs, from the rewrite of `wanted`."""
        if not self._tables:
            return list(computed)
        self._prepare()
        remaining = iter(rebuilt(computed, self._copy_in_place_of_view))
        outputs = [self._variables[k] if k in self._tables else next(remaining) for k in range(len(self._outputs))]
        writes = {place: [_placed(next(remaining), self._tables[place]), next(remaining)] for place in self._by_rows}
        whole = dict(zip(self.of_every_row, remaining))
        passes = self._passes_in_place(whole)
        writes.update({place: [value] for place, value in whole.items() if value.owner not in passes})
        earlier = _arrays_among([*outputs, *(each for given in writes.values() for each in given)])
        before_the_passes = _arrays_among([*earlier, *(each for node in passes for each in node.inputs)])
        for node, places in passes.items():
            node.op.work.tables = [self._tables[place] for place in places]
            done = node.op(After()(node.inputs[0], *before_the_passes), *node.inputs[1:], return_list=True)[0]
            earlier.append(done)
            outputs[places[0]] = After()(outputs[places[0]], done)
        for place, given in writes.items():
            write = WriteTable(self._tables[place], place in self._by_rows)
            outputs[place] = write(outputs[place], *given, *(each for each in earlier if each not in given))
        for place in self._tables:
            if outputs[place].type != self._types[place]:  # PyTensor's may state lengths, which a stand-in lacks
                outputs[place] = fw.Apply(After(), [outputs[place]], [self._types[place]()]).outputs[0]
        return outputs

    def _prepare(self) -> None:
        for place in [*self._by_rows, *self.of_every_row]:
            make_table(self._tables[place])
        for place in self.of_every_row:
            view, name = self._tables[place].view, self._variables[place].name
            what, hint = f"{name!r}, {view}," if name else view, self._tables[place].shared_options.auto_skip_hint
            way_out = f" To try it whole on the card, set {hint} in the environment." if hint else ""
            warn_once(
                f"The update of {what} changes every row, so each call reads and writes {format_size(view.nbytes)}, "
                f"piece by piece. To move a batch's rows only, update those: inc_subtensor(table[ids], step).{way_out}",
                about=f"updates of {what}",
            )

    def _copy_in_place_of_view(self, node: fw.Apply, inputs: Variables) -> Variables | None:
        """A copy in place of a view of a table's rows, since the framework may read that view after the write."""
        op = node.op
        if not isinstance(op, (FetchRun, FetchWhole)) or op.handle.dataset.root not in self._tables.values():
            return None
        return [Fetch(op.handle.dataset, op.type, op.forms if isinstance(op, FetchRun) else (_ALL,))(*inputs[:-1])]

    def _passes_in_place(self, whole: Mapping[int, fw.Variable]) -> dict[fw.Apply, list[int]]:
        """The passes that can write each piece to their tables, with the places of those. Others gather a copy."""
        passes: dict[fw.Apply, list[int]] = collections.defaultdict(list)
        for place, value in sorted(whole.items(), key=lambda item: item[1].index or 0):
            if value.owner and isinstance(value.owner.op, Piecewise):
                passes[value.owner].append(place)
        in_place = {}
        for node, places in passes.items():
            tables, work = {self._tables[place] for place in places}, node.op.work
            is_for_tables = [whole[place] for place in places] == list(node.outputs)
            is_by_rows = all(result.joined_by == 0 for result in work.results)
            others = [op for other in passes if other is not node for op in _reads(other.op.work, tables)]
            if is_for_tables and is_by_rows and not others and _reads_own_piece_only(work, tables):
                in_place[node] = places
        return in_place


def _reads(work: Pass, tables: set[Dataset]) -> list[fw.Op]:
    ops = [op for op in ops_under(work.outputs) if hasattr(op, "handle") and not isinstance(op, DataShape)]
    return [op for op in ops if op.handle.dataset.root in tables]


def _reads_own_piece_only(work: Pass, tables: set[Dataset]) -> bool:
    start = work.function.maker.inputs[0].variable
    of_the_piece = [
        node
        for node in fw.nodes_of(work.outputs)
        if isinstance(node.op, FetchRun) and node.op.handle.dataset in tables and node.op.forms == (_RUN,)
        if start in fw.roots_of(node.inputs)
    ]
    return len(of_the_piece) == len(_reads(work, tables))


def _placed(values: fw.Variable, table: Dataset) -> fw.Variable:
    return fw.core.gpuarray.basic_ops.as_gpuarray_variable(values, None) if table.backend.is_gpu else values


def _arrays_among(variables: Sequence[fw.Variable]) -> list[fw.Variable]:
    """The computed arrays among them. A random stream, say, is replaced by the arrays that it is made from."""
    found = []
    for variable in variables:
        if variable.owner:
            found += [variable] if hasattr(variable, "broadcastable") else _arrays_among(variable.owner.inputs)
    return list(dict.fromkeys(found))
