"""The images in a folder, and their classes."""

from __future__ import annotations

import os
from typing import Iterator, NamedTuple

from gpuslab.errors import ArgumentError, UnreadableError
from gpuslab.sources.names import in_natural_order
from gpuslab.tools.writing import image_classes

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
    notes: list[str]


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        entries = {entry.name: entry for entry in os.scandir(folder) if not entry.name.startswith(_NOT_THE_USERS)}
    except OSError as error:
        raise UnreadableError(f"{folder} can't be listed: {error.strerror}.") from error
    return [entries[name] for name in in_natural_order(entries)]


def _files_under(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """In natural order. Links are followed, unless they make a loop."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in _entries(folder):
        yield from _files_under(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


def _is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_ENDINGS)


def has_images(folder: str) -> bool:
    return os.path.isdir(folder) and any(map(_is_image, _files_under(folder)))


def image_files(folder: str, classes_from: str | None) -> ImageFiles:
    """Each folder directly under this one is a class, with the images in it at any depth."""
    files = list(_files_under(folder))
    paths, strays = list(filter(_is_image, files)), [path for path in files if not _is_image(path)]
    if not paths:
        raise ArgumentError(f"{folder} holds no images. Their names end in one of {' '.join(IMAGE_ENDINGS)}.")
    places = [path[len(folder) :].lstrip("/").split("/")[:-1] for path in paths]
    with_images = list(dict.fromkeys(place[0] for place in places if place))
    if not with_images:
        if classes_from:
            raise ArgumentError(f"{folder} has no folder for each class. Leave --classes-from out.")
        return ImageFiles(paths, [], [], strays, [])
    if not all(places):
        raise ArgumentError(
            f"{paths[places.index([])]} lies beside the folders of the classes, and so has none. Move such images into "
            "a folder, or out of the way."
        )
    if classes_from:
        classes = image_classes.classes_in(classes_from)
        numbers = image_classes.numbers_of(with_images, classes, folder)
    else:
        image_classes.require_no_parts(folder, with_images)
        numbers = {name: n for n, name in enumerate(entry.name for entry in _entries(folder) if entry.is_dir())}
        classes = list(map(image_classes.class_name, numbers))
    note = image_classes.difference_from_image_folder(folder, numbers)
    return ImageFiles(paths, [numbers[place[0]] for place in places], classes, strays, [note] if note else [])
