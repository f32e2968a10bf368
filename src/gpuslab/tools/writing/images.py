"""`gpuslab convert` on a folder of images."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Iterable, Iterator, Sequence

import numpy as np
from tqdm import tqdm

from gpuslab.columns.casts import checked_cast
from gpuslab.common import settings
from gpuslab.common.sizes import format_size
from gpuslab.errors import ArgumentError, GpuslabError, TooLargeError, UnreadableError, warn_once
from gpuslab.loader.contents import arrays_in
from gpuslab.sources.magic import is_zarr
from gpuslab.sources.view import numeric_dtype
from gpuslab.tools.writing.image_files import ImageFiles, has_images, image_files
from gpuslab.tools.writing.output import Conversion, Output, Written
from gpuslab.tools.writing.shuffling import shuffled_places

_DARK = 16  # what 12 bits in a file of 16 come to
_MOST_NAMED = 5  # stray files


def is_image_folder(path: str) -> bool:
    """Shards stay shards, even with a picture beside them."""
    if is_zarr(path) or not has_images(path):
        return False
    try:
        arrays_in(path, {})
    except GpuslabError:
        return True
    warn_once(f"{path} holds arrays, so its images are left out. To convert those, give --resize.", about=path)
    return False


def convert_images(
    folder: str, output: Output, size: Any, skips_unreadable: bool, dtype: str | None, seed: int | None
) -> Conversion:
    from gpuslab.tools.writing.image_pool import decoded_in_order  # and Pillow

    files, stored_dtype = image_files(folder), numeric_dtype(dtype or "uint8")
    if output.is_bare and files.classes:
        raise ArgumentError(f"{output.path} can hold one array, and {folder} has labels too. Write to .h5 or .zarr.")
    for path in files.paths if output.path.exists() else ():
        output.require_apart(path)
    if size and (nbytes := 3 * size[0] * size[1]) > settings.host_memory() // 4:
        raise TooLargeError(f"One image would take {format_size(nbytes)}, over a quarter of host_memory.")
    order = np.arange(len(files.paths))
    order = order if seed is None else np.argsort(shuffled_places(order, len(order), seed))
    paths, labels = [files.paths[number] for number in order], np.array(files.labels, np.int32)
    keys = [f"{output.key or ''}/{name}".strip("/") for name in ("images", "labels")]
    n_rows = None if skips_unreadable else len(paths)
    skipped: list[str] | None = [] if skips_unreadable else None
    with contextlib.closing(decoded_in_order(paths, size)) as outcomes:
        images = _usable(outcomes, paths, skipped)
        first = next(images)  # so that the processes inherit no file that is being written
        shape = first[1].shape
        output.begin()
        with output.discarded_on_failure(), tqdm(total=len(paths), unit=" images", disable=None) as bar:
            appenders = [output.add(keys[0], shape, stored_dtype, n_rows)]
            if files.classes:
                appenders.append(output.add(keys[1], (), labels.dtype, n_rows))
                _name_classes(output, keys[1], files.classes)
            brightest, fits = 0, np.can_cast(np.uint8, stored_dtype)
            for place, image in itertools.chain([first], images):
                appenders[0].append(
                    image[None] if fits else checked_cast(image[None], stored_dtype, folder, range(place, place + 1))
                )
                if files.classes:
                    appenders[1].append(labels[order[place], None])
                brightest = brightest if brightest > _DARK else max(brightest, image.max())
                bar.update(place + 1 - bar.n)
            for appender in appenders:
                appender.finish()
    output.publish()
    if brightest <= _DARK:
        message = f"These images are nearly black: no value is over {brightest}. In one of 16 bits, 65,535 is white."
        warn_once(message, about=f"the brightness of {folder}")
    count = appenders[0].n_rows
    written = [Written(keys[0] * (not output.is_bare), folder, (count, *shape), stored_dtype.name)]
    written += [Written(keys[1], f"{len(files.classes):,} folders", (count,), "int32")] * bool(files.classes)
    return Conversion(str(output.path), written, [*(skipped or ()), *_strays(files)])


def _usable(
    outcomes: Iterable[np.ndarray | str], paths: Sequence[str], skipped: list[str] | None
) -> Iterator[tuple[int, np.ndarray]]:
    """At least one image, each with its place in `paths`. Those that can't be read go to `skipped`, if there is one."""
    first = None
    for place, (path, image) in enumerate(zip(paths, outcomes)):
        if isinstance(image, str):
            if skipped is None:
                raise UnreadableError(f"{image} Mend or remove it, or give --skip-unreadable. Nothing was written.")
            skipped.append(image)
            continue
        first = first or (path, image.shape)
        if image.shape != first[1]:
            raise ArgumentError(
                f"{path} is {image.shape[0]}x{image.shape[1]} and {first[0]} is {first[1][0]}x{first[1][1]}, in height "
                "x width. Give one size for all, such as --resize 250x250."
            )
        yield place, image
    if first is None:
        raise UnreadableError(f"None of these images can be read. {image}")


def _name_classes(output: Output, key: str, classes: list[str]) -> None:
    try:
        output.container.set_attribute(key, "classes", classes)
    except ValueError:
        raise ArgumentError(f"HDF5 has no room for the names of {len(classes):,} classes. Write to .zarr.") from None


def _strays(files: ImageFiles) -> list[str]:
    more = [f"{len(files.strays) - _MOST_NAMED:,} more such files"] * (len(files.strays) > _MOST_NAMED)
    return [f"{path}, which isn't named as an image is" for path in files.strays[:_MOST_NAMED]] + more
