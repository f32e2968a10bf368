"""The container of a shared variable that is paged. It has a dataset, and in its storage an empty stand-in."""

from __future__ import annotations

import copy
from typing import Any

from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.datasets.values import assign, empty_array, value_of
from gpuslab.pickles import stable_name


@stable_name
class DatasetContainer(fw.Container):
    """The container of a paged variable.

    Compiled functions share its `storage`, and never read it. Its `value` is the dataset's.
    """

    dataset: Dataset

    @property
    def value(self) -> Any:
        return value_of(self.dataset, borrow=True)

    @value.setter
    def value(self, new_value: object) -> None:
        assign(self.dataset, self.type, new_value, borrow=True)

    data = value

    def __deepcopy__(self, memo: dict[int, Any]) -> DatasetContainer:
        copied = super().__deepcopy__(memo)
        copied.dataset = copy.deepcopy(self.dataset, memo)
        return copied


def dataset_of(variable: Any) -> Dataset | None:
    """The dataset of a shared variable that is paged. None for anything else."""
    return getattr(getattr(variable, "container", None), "dataset", None)


def hold_dataset(container: Any, dataset: Dataset) -> None:
    """Changes the container in place, since a variable's clones share it."""
    container.storage[0] = container.type.filter(empty_array(container.type))
    container.__class__, container.dataset = DatasetContainer, dataset


def hold_array(container: Any, array: Any) -> None:
    """Makes it an ordinary container again. `array` is of its type."""
    container.storage[0] = array
    container.__class__ = fw.Container
    del container.dataset
