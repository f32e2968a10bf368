"""`gpuslab convert` on a folder of images."""

from __future__ import annotations

import contextlib
import itertools
import os
from typing import TYPE_CHECKING, Iterable, Iterator, Sequence

import numpy as np
from tqdm import tqdm

from gpuslab.array.contents import arrays_in
from gpuslab.array.text import TextArray, as_text
from gpuslab.columns.casts import checked_cast
from gpuslab.common import settings
from gpuslab.common.sizes import format_size
from gpuslab.errors import ArgumentError, GpuslabError, TooLargeError, UnreadableError, warn_once
from gpuslab.sources.storage.magic import is_zarr
from gpuslab.sources.view import numeric_dtype
from gpuslab.tools.writing.image_files import ImageFiles, has_images, image_files
from gpuslab.tools.writing.output import Conversion, ImageClass, Output, Written
from gpuslab.tools.writing.shuffling import shuffled_places
from gpuslab.tools.writing.sink import TEXT

if TYPE_CHECKING:
    from gpuslab.tools.writing.image_samples import Depth, Picture

_MOST_NAMED = 5  # stray files


class _DeeperImage(Exception):
    """An image of more bits than those that are written, which makes the conversion start again."""

    def __init__(self, path: str, depth: Depth) -> None:
        self.path, self.depth = path, depth


def is_image_folder(path: str) -> bool:
    """Whether this is a folder of images. Shards stay shards, even with a picture beside them."""
    if is_zarr(path) or not has_images(path):
        return False
    try:
        if all(isinstance(each, TextArray) for each in arrays_in(path, {}).values()):
            return True
    except GpuslabError:
        return True
    warn_once(f"{path} holds arrays, so its images are left out. To convert those, give --resize.", about=path)
    return False


def convert_images(
    folder: str,
    output: Output,
    *,
    size: tuple[int, int] | None,
    skips_unreadable: bool,
    classes_from: str | None,
    dtype: str | None,
    seed: int | None,
) -> Conversion:
    files = image_files(folder, classes_from)
    if output.is_bare and files.classes:
        raise ArgumentError(f"{output.path} can hold one array, and {folder} has labels too. Write to .h5 or .zarr.")
    for path in files.paths if output.path.exists() else ():
        output.require_apart(path)
    if size and (nbytes := 3 * size[0] * size[1]) > settings.host_memory() // 4:
        raise TooLargeError(f"One image would take {format_size(nbytes)}, over a quarter of host_memory.")
    if seed is not None:
        order = np.argsort(shuffled_places(np.arange(len(files.paths)), len(files.paths), seed))
        labels = [files.labels[number] for number in order] if files.classes else []
        files = files._replace(paths=[files.paths[number] for number in order], labels=labels)
    stored_dtype, deepest = None if dtype is None else numeric_dtype(dtype), None
    while True:
        try:
            return _convert(folder, files, output, size, skips_unreadable, stored_dtype, deepest)
        except _DeeperImage as deeper:
            deepest = deeper.path, deeper.depth


def _convert(
    folder: str,
    files: ImageFiles,
    output: Output,
    size: tuple[int, int] | None,
    skips_unreadable: bool,
    dtype: np.dtype | None,
    deepest: tuple[str, Depth] | None,
) -> Conversion:
    """One attempt, at the depth of the image `deepest`, or else of the first. A deeper one raises `_DeeperImage`."""
    from gpuslab.tools.writing.image_decoding import decoded_in_order  # and Pillow

    images_key, labels_key, names_key = [""] * 3 if output.is_bare else output.keys_of(["images", "labels", "names"])
    n_rows = None if skips_unreadable else len(files.paths)
    skipped: list[str] | None = [] if skips_unreadable else None
    numbers, counts, depths = np.array(files.labels, np.int32), [0] * len(files.classes), set()
    with contextlib.closing(decoded_in_order(files.paths, size, as_bytes=dtype == "uint8")) as outcomes:
        pictures = _usable(outcomes, files.paths, skipped)
        first = next(pictures)  # so that the processes inherit no file that is being written
        shape, deepest = first[1].pixels.shape, deepest or (files.paths[first[0]], first[1].depth)
        dtype = np.dtype(deepest[1].dtype) if dtype is None else dtype
        with output.writing(), tqdm(total=len(files.paths), unit=" images", disable=None) as bar:
            images = output.add(images_key, shape, dtype, n_rows)
            labels = output.add(labels_key, (), numbers.dtype, n_rows) if files.classes else None
            names = None if output.is_bare else output.add(names_key, (), TEXT, n_rows)
            if labels:
                output.name_classes(labels_key, files.classes)
            fits = np.can_cast(deepest[1].dtype, dtype)
            for place, picture in itertools.chain([first], pictures):
                row = _at_the_depth_of(*deepest, files.paths[place], picture)[None]
                images.append(row if fits else checked_cast(row, dtype, folder, range(place, place + 1)))
                depths.add(picture.depth)
                if labels:
                    labels.append(numbers[place, None])
                    counts[files.labels[place]] += 1
                if names:
                    name = as_text(os.fsencode(files.paths[place][len(folder) :].lstrip("/")))
                    names.append(np.array([name], TEXT))
                bar.update(place + 1 - bar.n)
    count, left_out = images.n_rows, [*(skipped or ()), *_strays(files)]
    written = [Written(images_key, folder, (count, *shape), dtype.name)]
    if labels:
        written.append(Written(labels_key, f"{len(files.classes):,} folders", (count,), "int32"))
    if names:
        written.append(Written(names_key, f"the paths within {folder}", (count,), "text"))
    else:
        left_out.append("names: an npy file holds one array. Write to .h5 or .zarr to keep each row's path.")
    classes = list(map(ImageClass, files.classes, counts))
    widened = f"{deepest[0]} has {deepest[1].name}, so white is {deepest[1].white:,} in all. --dtype uint8 gives 255."
    notes = files.notes + ([widened] if len(depths) > 1 else [])
    return Conversion(str(output.path), written, left_out, classes, notes)


def _at_the_depth_of(deepest_path: str, deepest: Depth, path: str, picture: Picture) -> np.ndarray:
    """The pixels at the result's depth, so that all images have the same white."""
    if picture.depth != deepest and "float32" in (picture.depth.dtype, deepest.dtype):
        raise ArgumentError(
            f"{path} has {picture.depth.name} and {deepest_path} has {deepest.name}, so their values don't compare. "
            "Convert them apart, or give --dtype uint8 to scale all to 8 bits."
        )
    if picture.depth.white > deepest.white:
        raise _DeeperImage(path, picture.depth)
    return picture.scaled_to(deepest).pixels


def _usable(
    outcomes: Iterable[Picture | str], paths: Sequence[str], skipped: list[str] | None
) -> Iterator[tuple[int, Picture]]:
    """At least one image, each with its place in `paths`. Those that can't be read go to `skipped`, if there is one."""
    first = None
    for place, (path, picture) in enumerate(zip(paths, outcomes)):
        if isinstance(picture, str):
            if skipped is None:
                raise UnreadableError(f"{picture} Mend or remove it, or give --skip-unreadable. Nothing was written.")
            skipped.append(picture)
            continue
        shape = picture.pixels.shape
        first = first or (path, shape)
        if shape != first[1]:
            raise ArgumentError(
                f"{path} is {shape[0]}x{shape[1]} and {first[0]} is {first[1][0]}x{first[1][1]}, in height x width. "
                "Give one size for all, such as --resize 250x250."
            )
        yield place, picture
    if first is None:
        raise UnreadableError(f"None of these images can be read. {picture}")


def _strays(files: ImageFiles) -> list[str]:
    more = [f"{len(files.strays) - _MOST_NAMED:,} more such files"] if len(files.strays) > _MOST_NAMED else []
    return [f"{path}, which isn't named as an image is" for path in files.strays[:_MOST_NAMED]] + more
