"""The images in a folder, and their classes."""

from __future__ import annotations

import collections
import os
from typing import Iterator, NamedTuple

from gpuslab.errors import ArgumentError, UnreadableError, warn_once
from gpuslab.sources.names import in_natural_order

# With some that Pillow may not read, which must be named and not passed over.
IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".jp2"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".avif", ".heic", ".heif", ".jxl"),
)
_NOT_THE_USERS = (".", "__MACOSX", "@eaDir")  # hidden files, and thumbnails


class ImageFiles(NamedTuple):
    paths: list[str]
    labels: list[int]  # none, where there are no classes
    classes: list[str]
    strays: list[str]


def _files_under(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """In natural order. Links are followed, unless they make a loop."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        entries = {entry.name: entry for entry in os.scandir(folder) if not entry.name.startswith(_NOT_THE_USERS)}
    except OSError as error:
        raise UnreadableError(f"{folder} can't be listed: {error.strerror}.") from error
    for entry in map(entries.__getitem__, in_natural_order(entries)):
        yield from _files_under(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


def _is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_ENDINGS)


def has_images(folder: str) -> bool:
    return os.path.isdir(folder) and any(map(_is_image, _files_under(folder)))


def image_files(folder: str) -> ImageFiles:
    """Each folder directly under this one is a class, if it holds images at any depth."""
    files = list(_files_under(folder))
    paths, strays = list(filter(_is_image, files)), [path for path in files if not _is_image(path)]
    if not paths:
        raise ArgumentError(f"{folder} holds no images. Their names end in one of {' '.join(IMAGE_ENDINGS)}.")
    places = [path[len(folder) :].lstrip("/").split("/")[:-1] for path in paths]
    classes = list(dict.fromkeys(place[0] for place in places if place))
    if classes and not all(places):
        raise ArgumentError(
            f"{paths[places.index([])]} lies beside the folders of the classes, and so has none. Move such images into "
            "a folder, or out of the way."
        )
    inner = collections.Counter(name for _, name in {tuple(place[:2]) for place in places if len(place) > 1})
    if sum(count > 1 for count in inner.values()) > 1:
        warn_once(
            f"The classes are {', '.join(classes[:5])}, and they have folders of the same names in them. If those are "
            f"the classes that you mean, convert each part alone, such as {os.path.join(folder, classes[0])}.",
            about=f"the classes of {folder}",
        )
    numbers = {name: number for number, name in enumerate(classes)}
    names = [os.fsencode(name).decode(errors="replace") for name in classes]
    return ImageFiles(paths, [numbers[place[0]] for place in places if place], names, strays)
