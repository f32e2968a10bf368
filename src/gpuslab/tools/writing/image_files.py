"""The images in a folder, and their classes."""

from __future__ import annotations

import os
import re
import unicodedata
from typing import Iterator, NamedTuple

from gpuslab.array.contents import arrays_in
from gpuslab.errors import ArgumentError, UnreadableError
from gpuslab.sources.names import in_natural_order
from gpuslab.sources.protocol import details_of
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.annotations import class_names

# With some that Pillow may not read, which must be named and not passed over.
IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".jp2"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".avif", ".heic", ".heif", ".jxl"),
)
_NOT_THE_USERS = (".", "__MACOSX", "@eaDir")  # hidden files, and thumbnails
# What the parts of a dataset are called.
_PARTS = {
    *("train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing", "extra", "unlabeled"),
    *("images", "imgs", "img", "jpegimages", "masks", "labels", "annotations"),
}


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
    """The files in natural order. Links are followed, unless they make a loop."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in _entries(folder):
        yield from _files_under(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


def _is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_ENDINGS)


def has_images(folder: str) -> bool:
    return os.path.isdir(folder) and any(map(_is_image, _files_under(folder)))


def image_files(folder: str, classes_from: str | None) -> ImageFiles:
    """A folder's images. Each folder directly under it is a class, with the images in that at any depth."""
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
        classes = _classes_in(classes_from)
        numbers = _numbers_of(with_images, classes, folder)
    else:
        _require_no_parts(folder, with_images)
        numbers = {name: n for n, name in enumerate(entry.name for entry in _entries(folder) if entry.is_dir())}
        classes = list(map(_class_name, numbers))
    note = _difference_from_image_folder(folder, numbers)
    return ImageFiles(paths, [numbers[place[0]] for place in places], classes, strays, [note] if note else [])


def _require_no_parts(folder: str, names: list[str]) -> None:
    """Refuses subfolders that are the parts of a dataset. A class "train" among other vehicles is none."""
    words = [_PARTS.intersection(re.split(r"(?:set|data)?(?:[^a-z]+|$)", name.lower())) for name in names]
    kinds = set().union(*words)
    if len(kinds) > len(names) / 2 or (len(kinds) > 1 and all(words)):
        example = os.path.join(folder, next(name for name, found in zip(names, words) if found))
        raise ArgumentError(
            f"{folder} is one level too high: its subfolders ({', '.join(names[:5])}) are the parts of a dataset, and "
            f"no classes. Convert each part alone, such as {example}. If they are classes, rename them."
        )


def _classes_in(path: str) -> list[str]:
    """The classes of an earlier result."""
    views = [view for view in arrays_in(path, {}).values() if isinstance(view, View)]
    found = {tuple(names) for view in views if (names := class_names(details_of(view.source), path))}
    if len(found) != 1:
        raise ArgumentError(
            f"{path} has {len(found) or 'no'} lists of classes. For --classes-from, give a result of convert, or its "
            "labels: train.h5:/labels."
        )
    return list(found.pop())


def _class_name(subfolder: str) -> str:
    """A class's name, which is the same everywhere, although macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", os.fsencode(subfolder).decode(errors="replace"))


def _numbers_of(subfolders: list[str], classes: list[str], folder: str) -> dict[str, int]:
    """Each subfolder's number among the classes of an earlier result."""
    numbers = {_class_name(name): number for number, name in enumerate(classes)}
    for name in subfolders:
        if _class_name(name) not in numbers:
            raise ArgumentError(
                f"{os.path.join(folder, name)} is none of the {len(classes):,} classes of --classes-from. Rename it, "
                "or move it out of the way."
            )
    return {name: numbers[_class_name(name)] for name in subfolders}


def _difference_from_image_folder(folder: str, numbers: dict[str, int]) -> str | None:
    """A note if PyTorch would number the classes otherwise. It sorts names as text, and counts hidden folders too."""
    for theirs, name in enumerate(sorted(entry.name for entry in os.scandir(folder) if entry.is_dir())):
        if numbers.get(name, theirs) != theirs:
            return (
                f"PyTorch's ImageFolder would number the classes otherwise: {_class_name(name)} is {numbers[name]} "
                f"here, and {theirs} there."
            )
    return None
