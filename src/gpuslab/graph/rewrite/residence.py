"""Turning an array that gpuslab.auto took back into an ordinary shared variable, where a graph needs it whole."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Collection, Sequence

import numpy as np

from gpuslab.array.indexing import read_to_ram
from gpuslab.array.opening import open_view
from gpuslab.common.ram import available_ram
from gpuslab.device.ledger import ledger
from gpuslab.errors import ArgumentError
from gpuslab.framework import fw
from gpuslab.graph.datasets.containers import DatasetContainer, empty_array, hold_array, hold_dataset
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.rewrite.analysis import LazyVariables
from gpuslab.graph.rewrite.recompiling import compile_in_place, functions_on
from gpuslab.graph.rewrite.static_shapes import datasets_under, fit_whole
from gpuslab.graph.rewrite.transposed import TransposedDataset
from gpuslab.sources.formats.ndarray import aliases_under
from gpuslab.sources.view import View

stay_resident: weakref.WeakSet[fw.Container] = weakref.WeakSet()  # containers, which a `set_value` doesn't page again


class NeededWhole(Exception):
    """Ends a rewrite, which begins again once this dataset is resident."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset


def may_become_resident(container: fw.Container) -> bool:
    """Whether gpuslab.auto took its data, and that fits where an ordinary variable has it."""
    view = container.dataset.view
    if not container.dataset.shared_options.is_automatic:
        return False
    if isinstance(container.type, fw.TensorType):
        return _own_array(view, on_host=True) is not None or view.nbytes <= available_ram()
    return view.nbytes <= ledger().free_without_slabs()


def may_all_become_resident(containers: Sequence[fw.Container]) -> bool:
    on_card = [each.dataset.view.nbytes for each in containers if not isinstance(each.type, fw.TensorType)]
    return all(map(may_become_resident, containers)) and (not on_card or sum(on_card) <= ledger().free_without_slabs())


def require_paging_suffices(lazy: LazyVariables, whole: Sequence[Dataset], movable: Collection[Dataset]) -> None:
    """Raises `NeededWhole` for one of `movable`. The graph needs all rows of the datasets in `whole` at once."""
    # A small slice can be whole in its slab. Scattered points that `with_points_as_rows` has left cost a row each.
    needed = [
        each
        for each in whole
        if each.parent is None or isinstance(each, TransposedDataset) or not fit_whole(list(whole))
    ]
    for node in lazy.nodes if movable else ():
        selection = lazy.selection(node)
        if selection and selection.steps and sum(getattr(index, "ndim", 0) > 0 for index in node.inputs[1:]) > 1:
            needed += datasets_under(node.inputs[:1]) if lazy.is_whole(node.inputs[0]) else []
    for dataset in needed:
        if dataset.root in movable:
            raise NeededWhole(dataset.root)


def make_resident(container: fw.Container) -> None:
    dataset = container.dataset
    view = dataset.view
    array = _own_array(view, isinstance(container.type, fw.TensorType))
    ledger().release_slabs()
    hold_array(container, container.type.filter(read_to_ram(view, range(view.shape[0])) if array is None else array))
    try:
        compile_in_place(functions_on(container))
    except BaseException:
        hold_dataset(container, dataset)
        raise
    dataset.swap(open_view(empty_array(container.type)))
    stay_resident.add(container)


def _own_array(view: View, on_host: bool) -> np.ndarray | None:
    """The array under the view, if it needs no copy: a card takes its own, and Theano writes to one on the host."""
    array = view.uncast_array
    if array is None or not on_host:
        return array
    is_free = view.hold is None and all(each.flags.writeable for each in (array, *aliases_under(view.source)))
    return array if is_free and array.flags.aligned else None


def _without_datasets_as_defaults(ordinary_init: Callable[..., None]) -> Callable[..., None]:
    """`In.__init__`, refusing a dataset as a default: the function would get the stand-in, where no rewrite sees it."""

    @functools.wraps(ordinary_init)
    def init(spec: Any, *arguments: object, **options: object) -> None:
        ordinary_init(spec, *arguments, **options)
        container = getattr(spec.value, "container", spec.value)
        if isinstance(container, DatasetContainer) and getattr(spec.variable, "container", None) is not container:
            if not may_become_resident(container):
                raise ArgumentError(f"A dataset can't be the default value of {spec.variable}. Pass it in givens.")
            make_resident(container)

    return init


fw.core.In.__init__ = _without_datasets_as_defaults(fw.core.In.__init__)
