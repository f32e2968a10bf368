"""What `compute_test_value` sees of a dataset."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuslab.common.sizes import MiB
from gpuslab.framework import fw
from gpuslab.graph.dataset import Dataset
from gpuslab.io.reads import read_rows
from gpuslab.loader.lazy import LazyArray
from gpuslab.pickles import stable_name

_WHOLE_UP_TO = 32 * MiB
_HEAD_ROWS = 1024
_HEAD_BYTES = 256 * MiB


@stable_name
class DatasetTag(fw.Scratchpad):
    """Offers a small dataset whole, and a large one's first rows. They are read only if Theano asks."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __getattr__(self, name: str) -> np.ndarray:
        if name != "test_value" or not fw.computes_test_values():
            raise AttributeError(name)
        view, limit = self._dataset.view, self._dataset.configured_limit or _HEAD_BYTES
        n_rows = view.shape[0]
        if view.nbytes > min(limit, _WHOLE_UP_TO):
            n_rows = min(n_rows, _HEAD_ROWS, max(1, min(limit, _HEAD_BYTES) // view.row_bytes))
        return read_rows(view, range(n_rows))


def set_test_value(node: fw.Apply, data: LazyArray) -> None:
    """Index the dataset itself, not its first rows."""
    if not fw.computes_test_values():
        return
    try:
        indices = [fw.core.gof.op.get_test_value(variable) for variable in node.inputs[1:]]
    except AttributeError:  # Theano reports the missing value at the next Op
        return
    value: list[Any] = [None]
    node.op.perform(node, [data, *indices], [value])
    node.outputs[0].tag.test_value = value[0]
