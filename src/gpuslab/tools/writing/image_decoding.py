"""Image files as arrays of RGB values, the way up that a viewer shows them.

They are decoded in a process for each core. On the worker threads, Pillow's Python would wait for the GIL.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import logging
import math
import multiprocessing
import os
import signal
import threading
import warnings
from typing import Any, BinaryIO, Generator, Sequence, Union

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from gpuslab.common import settings
from gpuslab.common.sizes import MiB
from gpuslab.errors import UnreadableError
from gpuslab.tools.writing.image_files import IMAGE_ENDINGS
from gpuslab.tools.writing.image_samples import BYTES, Picture, deep_samples, is_tiff, tiff_samples

Outcome = Union[Picture, str]  # an image, or why there is none

_JOB_BYTES, _MOST_IN_A_JOB = MiB, 128


@functools.lru_cache(maxsize=None)
def _formats() -> list[str]:
    """The formats that Pillow may try. It goes by the content, and for PostScript would run another program."""
    known = Image.registered_extensions()
    return list(dict.fromkeys(known[end] for end in IMAGE_ENDINGS if known.get(end) in Image.OPEN))


def _decoded(path: str, size: tuple[int, int] | None, as_bytes: bool) -> Picture:
    """A file's picture. With a `size` (height, width), it is scaled to cover that, and cropped at the centre."""
    if not os.path.isfile(path):
        raise OSError("it is no plain file, or a link to nothing")
    with open(path, "rb") as file:  # given a name, Pillow maps a turned TIFF with its sides swapped
        stored = tiff_samples(file) if is_tiff(file) else None
        picture, orientation = (_fitted(*stored, size), stored[1]) if stored else _by_pillow(file, size)
    pixels, depth = picture.scaled_to(BYTES) if as_bytes else picture
    return Picture(_upright(pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2), orientation), depth)


def _by_pillow(file: BinaryIO, size: tuple[int, int] | None) -> tuple[Picture, int]:
    try:
        stored = Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        raise OSError("it is empty, damaged, or in a format that Pillow doesn't read") from None
    if size and stored.format in ("JPEG", "MPO"):  # it decodes several times as fast at a fraction of its size
        scale = max(side / length for side, length in zip(_as_stored(size, _orientation(stored)), stored.size))
        stored.draft(None, (math.ceil(stored.width * scale), math.ceil(stored.height * scale)))
    deep = deep_samples(file, stored.format)
    if deep:
        return _fitted(deep, _orientation(stored), size), _orientation(stored)
    stored.load()  # which turns a TIFF upright
    image, orientation = _in_rgb(stored), _orientation(stored)
    if size and image.size != (wanted := _as_stored(size, orientation)):
        image = ImageOps.fit(image, wanted)
    return Picture(np.asarray(image), BYTES), orientation


def _orientation(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # a malformed EXIF block gives none, and the pixels are whole
        return int(image.getexif()[ExifTags.Base.Orientation])
    return 1


def _as_stored(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """The width and height before the image is turned upright."""
    return size if orientation in (5, 6, 7, 8) else (size[1], size[0])


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    pixels = pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
    return pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels


def _fitted(picture: Picture, orientation: int, size: tuple[int, int] | None) -> Picture:
    """The picture at this size. Pillow resizes more than 8 bits only as floats, a channel at a time."""
    pixels, depth = picture
    if size is None or pixels.shape[1::-1] == (wanted := _as_stored(size, orientation)):
        return picture
    channels = [Image.fromarray(channel.astype(np.float32)) for channel in np.moveaxis(pixels, 2, 0)]
    values = np.dstack([np.asarray(ImageOps.fit(channel, wanted)) for channel in channels])
    values = values.clip(np.nanmin(pixels), np.nanmax(pixels))  # the filter overshoots at edges
    return Picture(values if depth.dtype == "float32" else values.round().astype(depth.dtype), depth)


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        raise OSError("it has more than 8 bits, in a format where they can't be kept. Save it as a TIFF")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _begin() -> None:
    """Prepare a decoding process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the run
    warnings.simplefilter("ignore")  # Pillow's are about odd metadata, and name no file
    logging.disable()  # and so are tifffile's
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 256 * MiB  # editors leave megabytes of XMP
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()  # if that is killed


def _outcome(path: str, size: tuple[int, int] | None, as_bytes: bool) -> Outcome:
    try:
        return _decoded(path, size, as_bytes)
    except Exception as error:  # each decoder has its own for damage
        return f"{path} can't be read: {str(error).rstrip('.') or type(error).__name__}."


def _outcomes(paths: Sequence[str], size: tuple[int, int] | None, as_bytes: bool) -> list[Outcome]:
    return [_outcome(path, size, as_bytes) for path in paths]


def decoded_in_order(
    paths: Sequence[str], size: tuple[int, int] | None, as_bytes: bool
) -> Generator[Outcome, None, None]:
    """Each file's outcome. A job has one file until an image's bytes are known, and then each core has a few jobs."""
    cores, per_job, depth, start = len(os.sched_getaffinity(0)), 1, 1, 0
    jobs: collections.deque[tuple[str, concurrent.futures.Future[list[Outcome]]]] = collections.deque()
    pool = concurrent.futures.ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _begin)
    with pool, contextlib.ExitStack() as stack:
        stack.callback(lambda: [job.cancel() for _, job in jobs])
        while jobs or start < len(paths):
            try:
                while len(jobs) < depth and start < len(paths):
                    jobs.append((paths[start], pool.submit(_outcomes, paths[start : start + per_job], size, as_bytes)))
                    start += per_job
                outcomes = jobs[0][1].result()
            except concurrent.futures.BrokenExecutor:
                near = jobs[0][0] if jobs else paths[start]
                raise UnreadableError(f"Decoding crashed or ran out of RAM, at {near} or soon after it.") from None
            jobs.popleft()
            if nbytes := max(0 if isinstance(outcome, str) else outcome.pixels.nbytes for outcome in outcomes):
                per_job = max(1, min(_JOB_BYTES // nbytes, _MOST_IN_A_JOB, len(paths) // (8 * cores)))
                depth = max(1, min(3 * cores, settings.host_memory() // (2 * per_job * nbytes)))
            yield from outcomes
