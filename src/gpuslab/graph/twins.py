"""Twins of Theano's indexing Ops, which let a graph run with no optimizer. PyTensor always runs gpuslab's rewrite."""

from __future__ import annotations

from gpuslab.framework import fw
from gpuslab.graph.lazy_ops import Indexes, LazySubtensor
from gpuslab.pickles import stable_name


@stable_name
class LazyShape(Indexes, fw.Shape):
    perform = fw.Shape.perform

    def stock(self) -> fw.Op:
        return fw.Shape()


@stable_name
class LazyTake(Indexes, fw.AdvancedSubtensor1):
    def stock(self) -> fw.Op:
        return fw.AdvancedSubtensor1()


@stable_name
class LazyAdvancedSubtensor(Indexes, fw.AdvancedSubtensor):
    def stock(self) -> fw.Op:
        return fw.AdvancedSubtensor()


@stable_name
class LazyBooleanSubtensor(Indexes, fw.AdvancedBooleanSubtensor):
    def stock(self) -> fw.Op:
        return fw.AdvancedBooleanSubtensor()


def lazy_twin(op: fw.Op) -> Indexes | None:
    if type(op) is fw.Subtensor:
        return LazySubtensor(op.idx_list)
    twins = (LazyShape(), LazyTake(), LazyAdvancedSubtensor(), LazyBooleanSubtensor())
    return next((twin for twin in twins if type(twin.stock()) is type(op)), None)
