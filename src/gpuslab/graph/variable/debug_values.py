"""What `compute_test_value` sees of a dataset."""

from __future__ import annotations

import contextlib
from typing import Callable, Dict, Sequence, Set

import numpy as np

from gpuslab.array.lazy import LazyArray
from gpuslab.common.sizes import MiB
from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.traversal import Variables, rebuilt
from gpuslab.io.reads import read_rows
from gpuslab.pickles import stable_name
from gpuslab.runtime import owned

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
        owned(_Heads).setdefault(view.shape[0], set()).add(n_rows)
    return read_rows(view, range(n_rows))


class _Heads(Dict[int, Set[int]]):
    """By a dataset's number of rows, the numbers of rows that its test values have had."""


def _cut_to_heads(value: object) -> object:
    """A test value with no more rows than a dataset's. A model's ndarrays and small datasets have all of theirs."""
    if not isinstance(value, np.ndarray) or not value.ndim:
        return value
    shortest = {n: min(heads) for whole, heads in owned(_Heads).items() for n in (whole, *heads)}
    return value[tuple(slice(shortest.get(length)) for length in value.shape)]


def with_true_test_values(
    build: Callable[[], fw.Variable], variable: fw.Variable, indices: Sequence[object]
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
        with contextlib.suppress(fw.MissingTestValue):  # Theano reports a missing value at the next Op
            values = list(map(fw.get_test_value, inputs[1:]))
            node.outputs[0].tag.test_value = np.array(fw.perform(node, [LazyArray(variable._view), *values])[0])
        return node.outputs

    given = [each for each in (variable, *indices) if isinstance(each, fw.Variable)]
    return rebuilt([result], with_test_value, {each: each for each in given})[0]


fw.retry_test_values(_cut_to_heads)
