"""An image file as an array of RGB bytes, the way up that a viewer shows it."""

from __future__ import annotations

import functools
import math
import os

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from gpuslab.tools.writing.image_files import IMAGE_ENDINGS

_UPRIGHT = {  # by EXIF's orientation; from 5 on, width and height change places
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@functools.lru_cache(maxsize=None)
def _formats() -> list[str]:
    """Pillow goes by the content, and for PostScript would run another program."""
    known = Image.registered_extensions()
    return list(dict.fromkeys(known[end] for end in IMAGE_ENDINGS if known.get(end) in Image.OPEN))


def decoded(path: str, size: tuple[int, int] | None) -> np.ndarray:
    """With a `size` (height, width), it is scaled to cover that, and cropped at the centre."""
    if not os.path.isfile(path):
        raise OSError("it is no plain file, or a link to nothing")
    try:
        stored = Image.open(path, formats=_formats())
    except UnidentifiedImageError:
        raise OSError("it is empty, damaged, or in a format that Pillow doesn't read") from None
    with stored:
        if size and stored.format in ("JPEG", "MPO"):  # it decodes several times as fast at a fraction of its size
            scale = max(side / length for side, length in zip(_as_stored(size, stored), stored.size))
            stored.draft(None, (math.ceil(stored.width * scale), math.ceil(stored.height * scale)))
        stored.load()
        image = _in_rgb(stored)
        if size and image.size != (wanted := _as_stored(size, stored)):
            image = ImageOps.fit(image, wanted)
        turn = _UPRIGHT.get(_orientation(stored))
        return np.asarray(image if turn is None else image.transpose(turn))


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _as_stored(size: tuple[int, int], image: Image.Image) -> tuple[int, int]:
    """The width and height before the image is turned upright."""
    return size if _orientation(image) in (5, 6, 7, 8) else (size[1], size[0])


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise OSError(f"its values lie outside 0 to {white}, so it is not known which is white")
        return Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8)).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")
