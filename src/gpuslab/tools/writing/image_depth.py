"""Pixels with their depth, which says which values are black and white."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Depth(NamedTuple):
    name: str
    dtype: str  # that holds the values as they are stored
    black: float
    white: float


def depth_of(dtype: np.dtype, bits: int) -> Depth:
    if dtype.kind == "f":
        return Depth("floats", "float32", 0, 1)
    if bits > 16:  # programs save their default integers so, and no camera fills them
        return Depth(f"{bits} bits", "float32", 0, 2**16 - 1)
    if dtype.kind == "i":
        return Depth(f"{bits} signed bits", "float32", -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return Depth(f"{bits} bits", "uint8" if bits <= 8 else "uint16", 0, 2**bits - 1)


BYTES = depth_of(np.dtype("uint8"), 8)


class Picture(NamedTuple):
    pixels: np.ndarray  # height x width x channels
    depth: Depth

    def scaled_to(self, depth: Depth) -> Picture:
        """The same picture at a depth of unsigned integers."""
        if depth == self.depth:
            return self
        black, white = self.depth.black, self.depth.white
        if not black <= self.pixels.min() <= self.pixels.max() <= white:
            raise OSError(f"its values lie outside {black} to {white}, so it is not known which is white")
        values = (self.pixels.astype(np.float64) - black) * (depth.white / (white - black))
        return Picture(values.round().astype(depth.dtype), depth)
