"""The crops that `augment=` must give, by NumPy's padding and slicing, at offsets from plain integers."""

import numpy as np

from gpuslab.sampling.permutations import key_of


def drawn(seed, epoch, rank, position):
    """SplitMix64."""
    bits = (key_of(seed, epoch, rank, "crop") + position * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def crops_of(images, crop, epoch, position, seed=0, rank=0):
    is_first = images.ndim == 4 and crop.channels == "first"
    parts = []
    for k, image in enumerate(np.moveaxis(images, 1, 3) if is_first else images):
        image = np.pad(image, [(n, n) for n in crop.pad] + [(0, 0)] * (image.ndim - 2))
        bits, (height, width) = drawn(seed, epoch, rank, position + k), crop.size
        top = bits % 2**31 * (image.shape[0] - height + 1) // 2**31
        left = (bits >> 31) % 2**31 * (image.shape[1] - width + 1) // 2**31
        part = image[top : top + height, left : left + width]
        parts.append(part[:, ::-1] if crop.flip and bits >> 62 & 1 else part)
    return np.moveaxis(np.array(parts), 3, 1) if is_first else np.array(parts)
