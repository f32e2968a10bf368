"""Twins of Theano's indexing Ops, which the pickled graphs of earlier releases have."""

from __future__ import annotations

from gpuslab.framework import fw
from gpuslab.graph.ops.lazy_ops import Indexes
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
