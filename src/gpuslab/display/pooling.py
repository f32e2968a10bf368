"""An image at the size of its panel, with a trace of every pixel."""

from __future__ import annotations

from typing import Iterable

import numpy as np

from gpuslab.display.scales import Scale


def pooled_shares(image: np.ndarray, scale: Scale, most_height: int, most_width: int) -> np.ndarray:
    """Each block's mean, or of a mask its rarest class. A block with a missing value is missing."""
    steps = [-(-image.shape[0] // most_height), -(-image.shape[1] // most_width)]
    down, across = steps if is_stretched(image) else [max(steps)] * 2
    if down == across == 1:
        return scale.shares(image)
    starts = np.arange(0, image.shape[1], across)
    bands = (scale.shares(image[top : top + down]) for top in range(0, len(image), down))  # to bound the memory
    if scale.classes:
        return _rarest(bands, starts, len(scale.classes))
    widths = np.diff(starts, append=image.shape[1]).reshape(-1, *[1] * (image.ndim - 2))
    return np.stack([np.add.reduceat(band.mean(0), starts) / widths for band in bands])


def is_stretched(image: np.ndarray) -> bool:
    return max(image.shape[:2]) > 4 * min(image.shape[:2])


def _rarest(bands: Iterable[np.ndarray], starts: np.ndarray, n_classes: int) -> np.ndarray:
    shades = np.append(np.linspace(0, 1, n_classes), np.nan)
    numbers = [np.nan_to_num(band * (n_classes - 1), nan=n_classes).round().astype(np.uint8) for band in bands]
    counts = sum(np.bincount(band.ravel(), minlength=len(shades)) for band in numbers)
    by_rarity = np.append(n_classes, np.argsort(np.asarray(counts)[:-1]))  # the missing first
    ranks = np.argsort(by_rarity)
    return np.stack([shades[by_rarity[np.minimum.reduceat(ranks[band].min(0), starts)]] for band in numbers])
