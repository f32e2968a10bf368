"""Other libraries' variables under `unpack=True`. What their library has applied is not applied again."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from gpuslab.errors import ArgumentError
from gpuslab.pickles import stable_name
from gpuslab.sources.foreign import ForeignSource
from gpuslab.sources.meaning import ATTRIBUTES
from gpuslab.sources.protocol import Details


@stable_name
class VariableSource(ForeignSource):
    def __init__(self, array: Any) -> None:
        is_of_netcdf4 = hasattr(array, "set_auto_scale") and bool(array.shape)
        super().__init__(_MasksAsNan(array) if is_of_netcdf4 else array)
        if is_of_netcdf4:
            self.name = "a netCDF4 Variable"
            self.dtype = self._values((slice(0, 1),) * len(self.shape), is_probe=True).dtype

    def details(self) -> Details:
        attributes = getattr(self.array, "attrs", None)
        if not isinstance(attributes, Mapping):
            return Details()
        # xarray takes away the attributes that it applies. It leaves the bounds, which are of the stored values.
        is_stored = any(name in attributes for name in ATTRIBUTES if not name.startswith("valid_"))
        return Details(attributes=attributes if is_stored or not hasattr(self.array, "encoding") else {})


class _MasksAsNan:
    """A variable of netCDF4's, which scales and masks its values itself."""

    attrs: Mapping[str, Any] = {}

    def __init__(self, variable: Any) -> None:
        self._variable, self.shape, self.dtype = variable, variable.shape, variable.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        if not all(getattr(self._variable, switch, True) for switch in ("mask", "scale")):  # an MFDataset's lacks them
            raise ArgumentError(
                "netCDF4 unpacks its own variables, and this one has that turned off. "
                "Call its set_auto_maskandscale(True), or pass the file's path."
            )
        values = self._variable[index]
        if values.dtype.kind not in "iuf":
            return np.asarray(values)
        return np.ma.filled(values.astype(np.promote_types(values.dtype, np.float32)), np.nan)
