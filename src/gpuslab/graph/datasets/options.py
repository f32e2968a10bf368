"""What the arguments of `theano.shared` settle for a variable's whole life."""

from __future__ import annotations

import dataclasses

import numpy as np

from gpuslab.errors import ArgumentError, WrongTypeError
from gpuslab.pickles import stable_name
from gpuslab.sources.view import View


@stable_name
@dataclasses.dataclass(frozen=True)
class SharedOptions:
    """The options of `theano.shared` for a dataset and its constant slices."""

    strict: bool = False
    allow_downcast: bool | None = None
    on_host: bool = False
    auto_skip_hint: str | None = None  # the setting that would have kept gpuslab.auto from making the variable

    @property
    def is_automatic(self) -> bool:
        """Whether gpuslab.auto made the variable."""
        return bool(self.auto_skip_hint)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"auto_skip_hint" if name == "exemption" else name: value for name, value in state.items()})

    def require_castable(self, value: object, view: View, dtype: str) -> None:
        """Refuse a value that would lose precision, as `TensorType.filter` does. `view` is `value`, opened."""
        is_listed = isinstance(value, (list, tuple, range)) and view.location is None
        if self.strict and (is_listed or view.dtype != dtype):
            given = f"a {type(value).__name__}" if is_listed else view
            raise WrongTypeError(f"This variable was made with strict=True, and takes arrays of {dtype}, not {given}.")
        if self.allow_downcast or view.nbytes == 0 or np.can_cast(view.dtype, dtype):
            return
        if not is_listed or not (self.allow_downcast is None or _keeps_values(np.asarray(value), dtype)):
            raise WrongTypeError(
                f"A variable of {dtype} can't take {view} without losing precision. Make the variable with "
                f"allow_downcast=True, or convert: set_value(gpuslab.open(data, dtype={dtype!r}))."
            )


def _keeps_values(values: np.ndarray, dtype: str) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(values.real.astype(dtype), values, equal_nan=values.dtype.kind in "fc")


def is_host(target: str | None) -> bool:
    if target not in ("cpu", None):
        raise ArgumentError(f"target={target!r} is not 'cpu' or None. gpuslab uses Theano's default context only.")
    return target == "cpu"
