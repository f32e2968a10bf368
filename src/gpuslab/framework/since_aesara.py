"""The parts of the adapters that Aesara and PyTensor share, where both differ from Theano."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Callable, Sequence

from gpuslab.framework import choose
from gpuslab.framework.source_graph import SourceGraph, attached_source

core: Any = importlib.import_module(choose("A dataset variable"))
T = core.tensor
_shape = importlib.import_module(f"{core.__name__}.tensor.shape")
TYPES_HOLD_LENGTHS = True


def gpu_has_started() -> bool:
    return False


def shared_on_host(array: object, name: str) -> Any:
    return core.compile.sharedvalue.shared(array, name=name, borrow=True)


def register_shared(kind: type, convert: Callable[..., Any]) -> None:
    core.compile.sharedvalue.shared_constructor.register(kind)(convert)
    T._as_tensor_variable.register(kind)(
        lambda value, *rest, **options: T._as_tensor_variable(value.copy(), *rest, **options)
    )


def precede_shared(take: Callable[..., Any]) -> None:
    ordinary = core.compile.sharedvalue.shared_constructor

    @functools.wraps(ordinary)  # with its `register`; one of those would lose to a later one for the same class
    def constructor(value: object, **options: Any) -> Any:
        variable = take(value, **options)
        return ordinary(value, **options) if variable is None else variable

    core.compile.sharedvalue.shared_constructor = constructor


def shared_array_classes() -> list[Any]:
    return [core.compile.SharedVariable]


def takes_any_rows(kind: Any) -> bool:
    return isinstance(kind, T.TensorType) and set(kind.shape) <= {None, 1}


def source_graph(maker: Any) -> SourceGraph | None:
    return attached_source(maker.fgraph)


def copy_of(graph: Any) -> SourceGraph:
    inputs, results = core.graph.basic.clone(graph.inputs, graph.outputs, copy_inputs=False)
    updates = {place: results[at] for at, place in (graph.update_mapping or {}).items()}
    return SourceGraph(inputs, results[: len(results) - len(updates)], updates)


def keep_with(graph: Any, kept: object) -> None:
    graph.attach_feature(_Keeper(kept))


class _Keeper(core.graph.features.Feature):
    """A feature that keeps an object alive through the tags of a graph's nodes, which a copy inherits.

    The inputs won't do: they are the user's own, which other functions share.
    """

    def __init__(self, kept: object) -> None:
        self._kept = kept

    def on_attach(self, graph: Any) -> None:
        for node in graph.apply_nodes:
            self.on_import(graph, node, None)

    def on_import(self, graph: Any, node: Any, reason: Any) -> None:
        node.tag.gpuslab_kept = self._kept


def with_pattern(variable: Any, pattern: Sequence[bool]) -> Any:
    axes = [axis for axis, flag in enumerate(pattern) if flag and not variable.broadcastable[axis]]
    return _shape.specify_broadcastable(variable, *axes) if axes else variable
