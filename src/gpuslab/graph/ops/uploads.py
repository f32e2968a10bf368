"""The wait at a function's end for the card's copies from a writable array. Importing this registers its rewrite.

Such a copy is queued when its batch is fetched, and runs while the host queues the kernels. It must have ended before
the user's code can write to the array again.
"""

from __future__ import annotations

from typing import Any, Sequence

from gpuslab.device.backends.choice import backend_for
from gpuslab.framework import fw
from gpuslab.graph.traversal import Cell, StorageMap, Variables
from gpuslab.pickles import stable_name

_AWAIT = """
PyObject *result = PyObject_CallObject(PyTuple_GET_ITEM(input, 0), NULL);
if (result) {
  Py_DECREF(result);
  output = PyList_GET_ITEM(PyTuple_GET_ITEM(input, 1), 0);
  Py_INCREF(output);
}
"""


@stable_name
class AwaitUploads(fw.Op):
    """An Op that passes its input on once the card has read the users' arrays."""

    __props__ = ()
    view_map = {0: [0]}  # noqa: RUF012 (Theano's convention)

    def make_node(self, value: fw.Variable) -> fw.Apply:
        return fw.Apply(self, [value], [value.type()])

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        backend_for().upload_waiter()()
        outputs[0][0] = inputs[0]

    def make_thunk(
        self,
        node: fw.Apply,
        storage_map: StorageMap,
        compute_map: StorageMap,
        no_recycling: Variables,
        impl: str | None = None,
    ) -> Any:
        if not fw.compiles_snippets(impl):
            return super().make_thunk(node, storage_map, compute_map, no_recycling, impl)
        argument = backend_for().upload_waiter(), storage_map[node.inputs[0]]
        return fw.c_thunk("", _AWAIT, argument, storage_map[node.outputs[0]], compute_map[node.outputs[0]])

    def infer_shape(self, node: fw.Apply, shapes: Sequence[Variables]) -> Sequence[Variables]:
        return shapes


def awaits_uploads(node: fw.Apply) -> bool:
    """Whether the function that this node is part of ends with the wait."""
    graph = getattr(node, "fgraph", None)
    return graph is not None and any(isinstance(each.op, AwaitUploads) for each in graph.apply_nodes)


def _await_in_outputs(graph: Any) -> list[fw.Variable] | None:
    """The outputs with a wait in each that follows from a run of rows, since a call may ask for only some."""
    fetches = [node for node in graph.apply_nodes if hasattr(node.op, "reads_writable_array")]
    if not any(node.op.reads_writable_array() for node in fetches):
        return None
    following = {node.outputs[0] for node in fetches}
    for node in graph.toposort():
        if following.intersection(node.inputs):
            following.update(node.outputs)
    waits = {output: AwaitUploads()(output) for output in graph.outputs if output in following}
    return [waits.get(output, output) for output in graph.outputs]


if fw.IS_THEANO:
    fw.rewrite_last("gpuslab_await_uploads", _await_in_outputs)
