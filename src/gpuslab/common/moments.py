"""The mean and the spread of values that come in parts."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Moments(NamedTuple):
    """The spread, the mean and the count of some values. Each is a number or an array."""

    squares: Any  # the sum of squared deviations from the mean
    mean: Any
    n_values: Any

    def pooled(self, other: Moments) -> Moments:
        """The moments of both parts, by Chan's formula, which stays accurate where a sum of squares cancels."""
        n_values, shift = self.n_values + other.n_values, other.mean - self.mean
        weight, distance = other.n_values / np.maximum(n_values, 1), abs(shift)
        squares = self.squares + other.squares + distance * (self.n_values * weight) * distance
        mean = self.mean + np.where(np.isfinite(self.mean), shift * weight, other.mean)  # inf - inf is NaN
        return Moments(squares, mean, n_values)
