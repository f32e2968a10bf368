"""The input through which a feed's function is told its batch."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuslab.framework import fw
from gpuslab.pickles import stable_name


def index_variable() -> fw.TensorVariable:
    """An `lscalar` that takes an int without the framework's checks, which cost more than the rest of a feed's step."""
    own_type = fw.TensorType("int64", ())  # a subclass wouldn't equal lscalar
    own_type.filter = filter_index
    return own_type("index")


@stable_name
def filter_index(value: object, strict: bool = False, allow_downcast: bool | None = None) -> Any:
    if type(value) is int and not strict:
        return np.array(value, np.int64)
    return fw.T.lscalar.filter(value, strict, allow_downcast)
