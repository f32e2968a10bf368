"""What `compute_test_value` sees of a dataset."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

import numpy as np

from gpuslab.array.lazy import LazyArray
from gpuslab.common.sizes import MiB
from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.traversal import Variables, rebuilt
from gpuslab.io.reads import read_rows
from gpuslab.pickles import stable_name

_WHOLE_UP_TO = 32 * MiB  # so that a small set has the test values of a shared variable
_HEAD_ROWS = 1024  # a count and not a size, so that the heads of images and of their labels match
_HEAD_BYTES = 256 * MiB  # Theano keeps a test value for every variable that is computed from it
_INDEXING = ("Shape", "Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1", "AdvancedBooleanSubtensor")


@stable_name
class DatasetTag(fw.Scratchpad):
    """The tag of a constant slice, whose test value is read only if Theano asks."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __getattr__(self, name: str) -> np.ndarray:
        if name != "test_value" or not fw.computes_test_values():
            raise AttributeError(name)
        return first_rows(self._dataset)


def first_rows(dataset: Dataset) -> np.ndarray:
    """A small dataset whole, and a large one's first rows."""
    view, limit = dataset.view, dataset.configured_limit or _HEAD_BYTES
    n_rows = view.shape[0]
    if view.nbytes > min(limit, _WHOLE_UP_TO):
        n_rows = min(n_rows, _HEAD_ROWS, max(1, min(limit, _HEAD_BYTES) // view.row_bytes))
    return read_rows(view, range(n_rows))


def with_true_test_values(
    build: Callable[[], fw.Variable], variable: fw.Variable, indices: Sequence[Any]
) -> fw.Variable:
    """The result of `build`, which indexes `variable`, with the test value of the dataset and not of its first rows."""
    if not fw.computes_test_values():
        return build()
    with fw.without_test_values():
        result = build()
    on_host = {variable}

    def with_test_value(node: fw.Apply, inputs: Variables) -> Variables:
        reads_it = bool(inputs) and inputs[0] in on_host
        if reads_it and type(node.op).__name__ == "HostFromGpu":
            on_host.update(outputs := node.op(*inputs, return_list=True))
            return outputs
        if not (reads_it and type(node.op).__name__ in _INDEXING):
            return node.op(*inputs, return_list=True)
        node = node.clone_with_new_inputs(inputs)
        with contextlib.suppress(AttributeError):  # Theano reports a missing value at the next Op
            values = list(map(fw.core.gof.op.get_test_value, inputs[1:]))
            node.outputs[0].tag.test_value = np.array(fw.perform(node, [LazyArray(variable._view), *values])[0])
        return node.outputs

    given = [each for each in (variable, *indices) if isinstance(each, fw.Variable)]
    return rebuilt([result], with_test_value, {each: each for each in given})[0]
