"""The stand-in for data that a pickle names, and that can't be opened."""

from __future__ import annotations

import numpy as np

from gpuslab.errors import AbsentDataError
from gpuslab.pickles import stable_name
from gpuslab.sources.regions import Region


class AbsentSource:
    """A source with the shape and dtype of missing data, which raises when it is read. `recipe` is its pickle."""

    chunks = None
    borrowed = False

    def __init__(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype, reason: Exception, recipe: tuple[object, ...] = ()
    ) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype
        self.reason, self._recipe = str(reason), recipe

    def layout(self) -> None:
        return None

    def read_region(self, region: Region, out: np.ndarray) -> int:
        raise AbsentDataError(
            f"The data of {self.name} couldn't be opened when its pickle was loaded: {self.reason} "
            "Give the variable its data with set_value(new_path), or put the file back and load the pickle again."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return self._recipe


@stable_name
def withheld(name: str, shape: tuple[int, ...], dtype: np.dtype) -> AbsentSource:
    """The stand-in for an array that a pickle left out."""
    reason = ValueError("It was left out of the pickle, since it may hold credentials.")
    return AbsentSource(name, shape, dtype, reason, (withheld, (name, shape, dtype)))
