"""The Ops that stand for one end of a sort over rows."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from gpuslab.errors import ArgumentError
from gpuslab.framework import fw
from gpuslab.graph.totals import top_places
from gpuslab.graph.traversal import Cell, Variables
from gpuslab.pickles import stable_name


@stable_name
@fw.runs_in_python
class TopRows(fw.Op):
    """From scores and k, to the values that `top_places` chooses along the last axis, and their keys.

    A key is a row's number, as in a stable sort. For the largest of `topk` it is minus that, so the lower row wins.
    A piece has two more inputs: its rows' numbers, and the number of all rows.
    """

    __props__ = ("is_topk",)

    def __init__(self, is_topk: bool) -> None:
        self.is_topk = is_topk

    def make_node(self, scores: fw.Variable, k: fw.Variable, *of_a_piece: fw.Variable) -> fw.Apply:
        outputs = [fw.TensorType(dtype, (*scores.broadcastable[:-1], False))() for dtype in (scores.dtype, "int64")]
        return fw.Apply(self, [scores, k, *of_a_piece], outputs)

    def perform(self, node: fw.Apply, inputs: list[np.ndarray], outputs: list[Cell]) -> None:
        scores, k = inputs[0], int(inputs[1])
        numbers, n_rows = inputs[2:] or (np.arange(scores.shape[-1]), scores.shape[-1])
        if self.is_topk and not 0 < abs(k) <= n_rows:
            raise ArgumentError(
                f"topk can't take {k} of {n_rows} rows. Its k is from 1 to their number, or minus that."
            )
        keys = -numbers if self.is_topk and k > 0 else numbers
        places = top_places(scores, keys, k)
        outputs[0][0], outputs[1][0] = np.take_along_axis(scores, places, -1), keys[places]

    def infer_shape(self, node: fw.Apply, shapes: Sequence[Variables]) -> list[Variables]:
        *others, length = shapes[0]
        count = abs(node.inputs[1])
        return [(*others, fw.T.switch(count < length, count, length))] * 2


@stable_name
@fw.runs_in_python
class FromNearerEnd(fw.Op):
    """From some ranks in a sort and its length, to the k of the fewest `TopRows` that have them, and their places."""

    __props__ = ()

    def make_node(self, ranks: fw.Variable, length: fw.Variable) -> fw.Apply:
        return fw.Apply(self, [ranks, length], [fw.T.lscalar(), fw.T.lvector()])

    def perform(self, node: fw.Apply, inputs: list[np.ndarray], outputs: list[Cell]) -> None:
        ranks, from_the_end = inputs[0], int(inputs[1]) - 1 - inputs[0]
        n_first, n_last = ranks.max(initial=-1) + 1, from_the_end.max(initial=-1) + 1
        k, places = (-n_first, ranks.copy()) if n_first <= n_last else (n_last, from_the_end)
        outputs[0][0], outputs[1][0] = np.array(k, np.int64), places

    def infer_shape(self, node: fw.Apply, shapes: Sequence[Variables]) -> list[Variables]:
        return [(), shapes[0]]
