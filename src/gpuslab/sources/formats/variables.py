"""Variables of netCDF4 and xarray, whose unpacking must not be applied twice."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from gpuslab.errors import ArgumentError
from gpuslab.pickles import stable_name
from gpuslab.sources.formats.foreign import ForeignSource
from gpuslab.sources.options import WHERE_PACKED
from gpuslab.sources.protocol import Details
from gpuslab.sources.wrappers.cf_encoding import ATTRIBUTES


@stable_name
class VariableSource(ForeignSource):
    """Another library's array, with the attributes that its library has not applied."""

    def __init__(self, array: Any, unpack: bool | str) -> None:
        is_of_netcdf4 = hasattr(array, "set_auto_scale") and bool(array.shape)
        super().__init__(_Netcdf4Variable(array, unpack) if is_of_netcdf4 else array)
        if is_of_netcdf4:
            self.name = "a netCDF4 Variable"
            self.dtype = self._values((slice(0, 1),) * len(self.shape), is_probe=True).dtype

    def _unmasked(self, values: Any) -> np.ndarray:
        if values.dtype.kind not in "fc":
            raise ArgumentError(
                f"{self.name} masks some values, and integers have no NaN. Open it with unpack=True for floats with "
                "NaN, or with unpack=False for what is stored."
            )
        return np.ma.filled(values, np.nan)

    def details(self) -> Details:
        attributes = getattr(self.array, "attrs", None)
        if not isinstance(attributes, Mapping):
            return Details()
        # xarray takes away the attributes that it applies. It leaves the bounds, which are of the stored values.
        is_stored = any(name in attributes for name in ATTRIBUTES if not name.startswith("valid_"))
        return Details(attributes=attributes if is_stored or not hasattr(self.array, "encoding") else {})


class _Netcdf4Variable:
    """A variable of netCDF4's, which scales and masks its values itself."""

    attrs: Mapping[str, Any] = {}

    def __init__(self, variable: Any, unpack: bool | str) -> None:
        self._variable, self.shape, self.dtype = variable, variable.shape, variable.dtype
        self._has_meaning = bool(set(ATTRIBUTES).intersection(variable.ncattrs()))
        self._gives_floats = unpack is True or (unpack == WHERE_PACKED and self._has_meaning)

    def __getitem__(self, index: object) -> np.ndarray:
        is_on = all(getattr(self._variable, switch, True) for switch in ("mask", "scale"))  # an MFDataset's lacks them
        if not is_on and (self._has_meaning or self._gives_floats):
            raise ArgumentError(
                "netCDF4 unpacks its own variables, and this one has that turned off. "
                "Call its set_auto_maskandscale(True), pass the file's path, or pass unpack=False."
            )
        values = self._variable[index]
        is_widened = self._gives_floats and values.dtype.kind in "iuf"
        return values.astype(np.promote_types(values.dtype, np.float32)) if is_widened else values
