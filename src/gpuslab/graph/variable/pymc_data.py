"""Lets `pm.Data` take a dataset. It hands its value to `shared`, which refuses every variable by itself."""

from __future__ import annotations

import functools
from typing import Any

from gpuslab.framework import fw
from gpuslab.framework.arrival import when_imported
from gpuslab.graph.datasets.containers import dataset_behind
from gpuslab.graph.variable.shared import dataset_variable


def _let_shared_take_datasets(library: str) -> None:
    ordinary = fw.core.shared

    @functools.wraps(ordinary)
    def shared(value: Any, name: str | None = None, *rest: Any, **options: Any) -> Any:
        if (dataset := dataset_behind(value)) is None:
            return ordinary(value, name, *rest, **options)
        view = dataset.view.astype(value.dtype)
        return dataset_variable(view, name, value.broadcastable, dataset.memory_limit.limit, dataset.shared_options)

    fw.core.shared = shared


when_imported(["pymc", "pymc3"], _let_shared_take_datasets)
