"""The classes of a folder of images, and their numbers."""

from __future__ import annotations

import os
import re
import unicodedata

from gpuslab.array.contents import arrays_in
from gpuslab.errors import ArgumentError
from gpuslab.sources.protocol import details_of
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.annotations import class_names

# What the parts of a dataset are called.
_PARTS = {
    *("train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing", "extra", "unlabeled"),
    *("images", "imgs", "img", "jpegimages", "masks", "labels", "annotations"),
}


def require_no_parts(folder: str, names: list[str]) -> None:
    """Refuses subfolders that are the parts of a dataset. A class "train" among other vehicles is none."""
    words = [_PARTS.intersection(re.split(r"(?:set|data)?(?:[^a-z]+|$)", name.lower())) for name in names]
    kinds = set().union(*words)
    if len(kinds) > len(names) / 2 or (len(kinds) > 1 and all(words)):
        example = os.path.join(folder, next(name for name, found in zip(names, words) if found))
        raise ArgumentError(
            f"{folder} is one level too high: its subfolders ({', '.join(names[:5])}) are the parts of a dataset, and "
            f"no classes. Convert each part alone, such as {example}. If they are classes, rename them."
        )


def classes_in(path: str) -> list[str]:
    """The classes of an earlier result."""
    views = [view for view in arrays_in(path, {}).values() if isinstance(view, View)]
    found = {tuple(names) for view in views if (names := class_names(details_of(view.source), path))}
    if len(found) != 1:
        raise ArgumentError(
            f"{path} has {len(found) or 'no'} lists of classes. For --classes-from, give a result of convert, or its "
            "labels: train.h5:/labels."
        )
    return list(found.pop())


def class_name(subfolder: str) -> str:
    """macOS stores accents apart from their letters, and the same class must have one name everywhere."""
    return unicodedata.normalize("NFC", os.fsencode(subfolder).decode(errors="replace"))


def numbers_of(subfolders: list[str], classes: list[str], folder: str) -> dict[str, int]:
    """Each subfolder's number among the classes of an earlier result."""
    numbers = {class_name(name): number for number, name in enumerate(classes)}
    for name in subfolders:
        if class_name(name) not in numbers:
            raise ArgumentError(
                f"{os.path.join(folder, name)} is none of the {len(classes):,} classes of --classes-from. Rename it, "
                "or move it out of the way."
            )
    return {name: numbers[class_name(name)] for name in subfolders}


def difference_from_image_folder(folder: str, numbers: dict[str, int]) -> str | None:
    """PyTorch sorts names as text, and counts hidden folders too."""
    for theirs, name in enumerate(sorted(entry.name for entry in os.scandir(folder) if entry.is_dir())):
        if numbers.get(name, theirs) != theirs:
            return (
                f"PyTorch's ImageFolder would number the classes otherwise: {class_name(name)} is {numbers[name]} "
                f"here, and {theirs} there."
            )
    return None
