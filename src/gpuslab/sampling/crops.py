"""Random crops of images, as a pure function of a row's position in the epochs."""

from __future__ import annotations

import dataclasses
from typing import Sequence

import numpy as np

from gpuslab.common.arguments import whole_number
from gpuslab.errors import ArgumentError
from gpuslab.pickles import stable_name
from gpuslab.sampling.epoch_sampler import Sampler
from gpuslab.sampling.permutations import advanced, key_of, random_bits


@stable_name
@dataclasses.dataclass(frozen=True, init=False)
class RandomCrop:
    """A random part of each image, for `augment=` of `Feed` and `batches`. A feed cuts it out on the device.

    Args:
        size: Of the part: a number, or (height, width).
        flip: Mirror half of the parts from left to right.
        pad: Zeros on each side of the image, before the part is chosen: a number, or (above and below, at the sides).
        channels: "last" for rows of (height, width, channels), and "first" for (channels, height, width). Rows with
            two axes have no channels, and None allows only those.

    >>> images, crop = np.zeros((10, 3, 32, 32), "uint8"), gpuslab.RandomCrop(28, flip=True, channels="first")
    >>> [x.shape for x, in gpuslab.batches(images, batch_size=8, augment=crop)]
    [(8, 3, 28, 28), (2, 3, 28, 28)]
    """

    size: tuple[int, int]
    flip: bool
    pad: tuple[int, int]
    channels: str | None

    def __init__(
        self,
        size: int | Sequence[int],
        flip: bool = False,
        pad: int | Sequence[int] = 0,
        channels: str | None = "last",
    ) -> None:
        if flip not in (True, False):
            raise ArgumentError(f"flip={flip!r} is not one of True and False.")
        if channels not in ("first", "last", None):
            raise ArgumentError(f"channels={channels!r} is not one of 'first', 'last' and None.")
        vars(self).update(size=_pair(size, "size", 1), flip=bool(flip), pad=_pair(pad, "pad", 0), channels=channels)


def _pair(given: object, name: str, least: int) -> tuple[int, int]:
    given = given.tolist() if isinstance(given, np.ndarray) else given
    pair = given if isinstance(given, (tuple, list)) else (given, given)
    if len(pair) != 2:
        raise ArgumentError(f"{name}={given!r} must be a number, or a pair for the height and the width.")
    return whole_number(pair[0], name, least), whole_number(pair[1], name, least)


def image_axes(crop: RandomCrop, row_shape: tuple[int, ...]) -> tuple[int, ...]:
    """A row as (planes, height, width, values in a pixel)."""
    if len(row_shape) == 2:
        return (1, *row_shape, 1)
    return (*row_shape, 1) if crop.channels == "first" else (1, *row_shape)


def cropped_shape(crop: RandomCrop, row_shape: tuple[int, ...]) -> tuple[int, ...]:
    """A row's shape after the crop. It is an error if such rows can't be cropped."""
    if len(row_shape) != 2 and (len(row_shape) != 3 or crop.channels is None):
        axes = {"first": "(channels, height, width) or ", "last": "(height, width, channels) or ", None: ""}
        raise ArgumentError(
            f"{crop} is for rows of {axes[crop.channels]}(height, width), but those of the first array have the "
            f"shape {row_shape}. Pass the images first, and in that shape."
        )
    first = int(len(row_shape) == 3 and crop.channels == "first")
    height, width = row_shape[first : first + 2]
    if crop.size[0] > height + 2 * crop.pad[0] or crop.size[1] > width + 2 * crop.pad[1]:
        raise ArgumentError(
            f"{crop} is larger than the images: rows of the shape {row_shape} are {height} high and {width} wide. "
            "Pass a smaller size or more pad, or other channels= if those axes are the wrong ones."
        )
    return (*row_shape[:first], *crop.size, *row_shape[first + 2 :])


def crop_key(sampler: Sampler, epoch: int, batch: int) -> int:
    """The key of the crops of this rank's rows from a batch on."""
    return advanced(key_of(sampler.order.seed, epoch, sampler.rank, "crop"), batch * sampler.batch_size)


def crop_images(
    crop: RandomCrop, key: int, images: np.ndarray, out: np.ndarray, rows: np.ndarray | None = None
) -> None:
    """Fill a C-contiguous array with the crops of these rows, or of all. The kernel `crop` draws the same ones."""
    if out.size == 0:
        return
    planes, height, width, depth = image_axes(crop, images.shape[1:])
    (out_height, out_width), (above, beside) = crop.size, crop.pad
    bits = random_bits(np.arange(len(out)), 63, key)
    tops = ((bits & 2**31 - 1) * (height + 2 * above - out_height + 1) >> 31) - above
    lefts = ((bits >> 31 & 2**31 - 1) * (width + 2 * beside - out_width + 1) >> 31) - beside
    flips = bits >> 62 & crop.flip

    if above or beside:
        out[...] = 0
    pixel = np.dtype(f"V{depth * images.itemsize}")  # or NumPy would mirror value by value
    sources = np.ascontiguousarray(images).reshape(-1).view(pixel).reshape(-1, planes, height, width)
    parts = out.reshape(-1).view(pixel).reshape(-1, planes, out_height, out_width)
    numbers = range(len(out)) if rows is None else rows.tolist()
    for row, part, top, left, flip in zip(numbers, parts, tops.tolist(), lefts.tolist(), flips.tolist()):
        inside = sources[row, :, max(0, top) : max(0, top + out_height), max(0, left) : max(0, left + out_width)]
        y, x = max(0, -top), max(0, -left)
        (part[..., ::-1] if flip else part)[:, y : y + inside.shape[1], x : x + inside.shape[2]] = inside
