"""Compiling a function anew, where one of its shared variables is swapped for a dataset or becomes one.

A compiled function reads a dataset through Ops that belong to that dataset, and an ordinary variable through none.
Importing this module makes `Function.copy` heed that.
"""

from __future__ import annotations

import copy
import functools
import gc
from typing import Callable, Mapping, Sequence

from gpuslab.errors import ArgumentError
from gpuslab.framework import fw
from gpuslab.framework.source_graph import attach_source
from gpuslab.graph.datasets.containers import dataset_of
from gpuslab.graph.traversal import rebuilt

_OF_THE_RESULT = ("unpack_single", "return_none", "output_keys")


def functions_on(container: fw.Container) -> list[fw.Function]:
    """All compiled functions that use this container. The frameworks keep no list of them."""
    gc.unfreeze()
    gc.collect()
    functions = [each for each in gc.get_objects() if issubclass(type(each), fw.Function) and hasattr(each, "maker")]
    return [each for each in functions if any(cell.storage is container.storage for cell in each.input_storage)]


def compile_in_place(functions: Sequence[fw.Function]) -> None:
    """Compile these functions anew in place: all of them, or none."""
    for old, new in zip(functions, [_compiled_anew(each, {}, keeps_state=True) for each in functions]):
        for name in _OF_THE_RESULT:
            for owner in (new, new.maker) if hasattr(old, name) else ():
                setattr(owner, name, getattr(old, name))
        for name in getattr(new, "__dict__", None) or new.__slots__:
            if name not in ("name", "trust_input"):
                setattr(old, name, getattr(new, name))


def _compiled_anew(
    function: fw.Function,
    swap: Mapping[fw.Variable, fw.Variable],
    delete_updates: bool = False,
    keeps_state: bool = False,
) -> fw.Function:
    """A new function from this one's source graph.

    `swap` has the variables to use in place of some containers. `keeps_state` shares the inputs that it updates.
    """
    if (source := fw.source_graph(function.maker)) is None:
        raise ArgumentError(
            f"The graph that {function.name or 'a function'} was compiled from is unknown, as in a pickled copy, "
            "so it can't be given another dataset. Compile it again with the function's givens, or use set_value."
        )
    maker = function.maker
    inputs, outputs = [copy.copy(each) for each in maker.inputs], [copy.copy(each) for each in maker.outputs]
    for spec in inputs:
        if (new := swap.get(getattr(spec.variable, "container", None))) is not None:
            is_taken = any(each.variable is new for each in inputs)
            spec.variable, spec.value = new.clone() if is_taken else new, new.container
    replacing = {root: root.type.filter_variable(spec.variable) for root, spec in zip(source.inputs, inputs)}
    results = [*source.outputs, *source.updates.values()]
    results = rebuilt(results, lambda node, given: node.clone_with_new_inputs(given).outputs, replacing)
    del outputs[len(source.outputs) :]  # those of PyTensor's copy include the updates
    for spec, result in zip(outputs, results):
        spec.variable = result
    for place, result in zip(source.updates, results[len(outputs) :]):
        if delete_updates:
            inputs[place].update, inputs[place].mutable = None, False
        elif inputs[place].update is not None:
            inputs[place].update = inputs[place].variable.type.filter_variable(result)
    storage = [
        cell if keeps_state and spec.update is not None and not spec.shared else spec.value
        for spec, cell in zip(inputs, function.input_storage)
    ]
    new_maker = type(maker)(inputs, outputs, maker.mode, profile=function.profile, on_unused_input="ignore")
    with fw.without_test_values():
        compiled = new_maker.create(storage)
    for spec, old, cell in zip(inputs, function.input_storage, compiled.input_storage):
        if not spec.shared and spec.update is None and spec.value is not None:  # as after `f["rate"] = 0.1`
            cell.storage[0] = old.storage[0]
    return compiled


def _swapping_datasets(ordinary_copy: Callable[..., fw.Function]) -> Callable[..., fw.Function]:
    @functools.wraps(ordinary_copy)
    def copy(
        function: fw.Function,
        share_memory: bool = False,
        swap: Mapping[fw.Variable, fw.Variable] | None = None,
        delete_updates: bool = False,
        name: str | None = None,
        profile: object = None,
    ) -> fw.Function:
        variables, pairs = [spec.variable for spec in function.maker.inputs], swap or {}
        swaps_a_dataset = any(map(dataset_of, [*pairs, *pairs.values()]))
        # Theano's own copy may also run the Ops that work in place too early.
        if not (swaps_a_dataset or (any(map(dataset_of, variables)) and fw.source_graph(function.maker))):
            copied = ordinary_copy(function, share_memory, swap, delete_updates, name, profile)
            attach_source(copied.maker.fgraph, fw.source_graph(function.maker), in_pickles=False)
            return copied
        containers = [variable.container for variable in variables if hasattr(variable, "container")]
        for old, new in pairs.items():
            if getattr(old, "container", None) not in containers or not hasattr(new, "container"):
                raise ArgumentError(f"swap takes a function's shared variables to others, and not {old} to {new}.")
        copied = _compiled_anew(function, {old.container: new for old, new in pairs.items()}, delete_updates)
        copied.name = name or (function.name and f"{function.name} copy")
        if fw.core.__name__ != "theano":  # whose copies give a list
            copied.unpack_single, copied.trust_input = function.unpack_single, function.trust_input
        return copied

    return copy


fw.Function.copy = _swapping_datasets(fw.Function.copy)
