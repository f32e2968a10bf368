"""Walking and rebuilding a graph, and telling its nodes apart."""

from __future__ import annotations

import collections
import os
from typing import AbstractSet, Any, Callable, Hashable, Iterator, List, Mapping, Sequence

import gpuslab
from gpuslab.framework import fw

_LIBRARIES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (fw.core, gpuslab))
_RENAMED_IN_FORKS = {
    "ScalarMaximum": "Maximum",
    "ScalarMinimum": "Minimum",
    "Sigmoid": "ScalarSigmoid",
    "Softplus": "ScalarSoftplus",
    "TrueDivide": "TrueDiv",
}

Variables = Sequence[fw.Variable]
Cell = List[Any]  # of one element: where a compiled function keeps a variable's value
StorageMap = Mapping[fw.Variable, Cell]


def rebuilt(
    outputs: Variables,
    rule: Callable[[fw.Apply, Variables], Variables | None] = lambda node, inputs: None,
    replacing: dict[fw.Variable, fw.Variable] | None = None,
) -> list[fw.Variable]:
    """A graph in which `rule` has replaced the nodes that it gives outputs for. Unaffected nodes are shared."""
    new = dict(replacing or {})
    for node in fw.nodes_of(outputs, list(new)):
        inputs = [new.get(variable, variable) for variable in node.inputs]
        new.update(zip(node.outputs, rule(node, inputs) or with_inputs(node, inputs)))
    return [new.get(variable, variable) for variable in outputs]


def with_inputs(node: fw.Apply, inputs: Variables) -> Variables:
    unchanged = all(new is old for new, old in zip(inputs, node.inputs))
    return node.outputs if unchanged else node.clone_with_new_inputs(inputs).outputs


def in_order(
    outputs: Variables,
    needs: Callable[[fw.Apply], Variables] = lambda node: node.inputs,
    is_done: Callable[[fw.Apply], bool] = lambda node: False,
) -> Iterator[fw.Apply]:
    """The nodes that aren't done, each after those that it needs. Graphs are deeper than Python's stack."""
    seen, stack = set(), [(output.owner, False) for output in reversed(outputs)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node is not None and node not in seen and not is_done(node):
            seen.add(node)
            stack += [(node, True), *((variable.owner, False) for variable in reversed(needs(node)))]


def groups_that_share(uses: Mapping[fw.Variable, AbstractSet[Hashable]]) -> list[list[fw.Variable]]:
    """The variables in groups. Two are in one group if they use the same thing, or are linked by others that do."""
    groups: list[tuple[set[Hashable], list[fw.Variable]]] = []
    for variable, used in uses.items():
        linked = [group for group in groups if group[0] & used]
        groups = [group for group in groups if not group[0] & used]
        all_used = set(used).union(*(things for things, _ in linked))
        groups.append((all_used, [*(each for _, members in linked for each in members), variable]))
    return [members for _, members in groups]


def is_stock(op: fw.Op) -> bool:
    """Whether it is the framework's own. A user's may have any name, and may depend on more than its inputs."""
    return type(op).__module__.startswith(f"{fw.core.__name__}.") and type(op).__name__ != "FromFunctionOp"


def scalar_op_of(node: fw.Apply | None) -> str:
    """The name of what an elementwise node computes, such as "Add". Empty for any other."""
    return scalar_name(node.op) if node and isinstance(node.op, fw.Elemwise) else ""


def scalar_name(op: fw.Op) -> str:
    """Theano's name for the scalar Op of an elementwise Op or a reduction."""
    name = type(op.scalar_op).__name__
    return _RENAMED_IN_FORKS.get(name, name)


def is_argument(root: fw.Variable) -> bool:
    """Whether this root is an array that the function's caller passes."""
    return not isinstance(root, fw.Constant) and not hasattr(root, "container") and hasattr(root, "ndim")


def nearest_line(variable: fw.Variable) -> str:
    """The line of the user's code that made it. Where a rewrite dropped its trace, that of its nearest neighbour."""
    queue, seen = collections.deque([variable]), {variable}
    while queue:
        variable = queue.popleft()
        for trace in getattr(variable.tag, "trace", ()):
            for file, number, _, source in reversed(trace):
                if not file.startswith(_LIBRARIES):
                    return f"{os.path.basename(file)}:{number}: {(source or '').strip()}"
        clients = [client for client, _ in getattr(variable, "clients", ()) if client != "output"]
        made_from = variable.owner.inputs if variable.owner else []
        neighbours = [x for x in [*(out for node in clients for out in node.outputs), *made_from] if x not in seen]
        seen.update(neighbours)
        queue += neighbours
    return ""


def like(old: fw.Variable, new: fw.Variable) -> fw.Variable:
    """`new`, with the type of `old`."""
    return old.type.filter_variable(fw.with_pattern(new.astype(old.dtype), old.broadcastable))
