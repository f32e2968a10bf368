"""The last stage for sequences: their elements cross the bus end to end, and are padded on the device."""

from __future__ import annotations

import math

import numpy as np

from gpuslab.columns.ragged import padded_shape
from gpuslab.common.rows import Rows, as_vector
from gpuslab.device.backends.cpu import DeviceArray, Slots


class Padding:
    """The last stage that gives a padded batch and its mask."""

    is_outdated = False

    def __init__(self, lengths: np.ndarray, time_major: bool, mask_slots: Slots) -> None:
        self._lengths, self._time_major, self._mask_slots = lengths, time_major, mask_slots

    def plan(self, rows: Rows) -> np.ndarray:
        return self._lengths[as_vector(rows)]

    def apply(self, plan: np.ndarray, uploaded: DeviceArray | None, slots: Slots) -> list[DeviceArray]:
        shape = padded_shape(plan, self._time_major)
        padded = slots.claim(math.prod(shape)).reshape(shape + slots.row_shape)
        mask = self._mask_slots.claim(math.prod(shape)).reshape(shape)
        slots.backend.pad(padded, mask, slots.claim(0) if uploaded is None else uploaded, plan, self._time_major)
        return [padded, mask]
