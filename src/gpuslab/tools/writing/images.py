"""`gpuslab convert` on a folder of images."""

from __future__ import annotations

import math
import warnings
from typing import Any, Iterator, Sequence

import numpy as np
from tqdm import tqdm

from gpuslab.columns.casts import checked_cast
from gpuslab.common import settings
from gpuslab.common.sizes import MiB, format_size
from gpuslab.errors import ArgumentError, GpuslabError, TooLargeError, UnreadableError
from gpuslab.loader.batches import batches
from gpuslab.loader.contents import arrays_in
from gpuslab.sources.magic import is_zarr
from gpuslab.sources.view import numeric_dtype
from gpuslab.tools.writing.image_files import ImageFiles, has_images, image_files
from gpuslab.tools.writing.output import Conversion, Output, Written
from gpuslab.tools.writing.shuffling import shuffled_places

_BATCH_BYTES, _MOST_IN_A_BATCH = 2 * MiB, 64
_MOST_NAMED = 5  # stray files


def is_image_folder(path: str) -> bool:
    """Shards stay shards, even with a picture beside them."""
    if is_zarr(path) or not has_images(path):
        return False
    try:
        arrays_in(path, {})
    except GpuslabError:
        return True
    return False


def convert_images(
    folder: str, output: Output, size: Any, skips_unreadable: bool, dtype: str | None, seed: int | None
) -> Conversion:
    files, stored_dtype = image_files(folder), numeric_dtype(dtype or "uint8")
    if output.is_bare and files.classes:
        raise ArgumentError(f"{output.path} can hold one array, and {folder} has labels too. Write to .h5 or .zarr.")
    order = np.arange(len(files.paths))
    order = order if seed is None else np.argsort(shuffled_places(order, len(order), seed))
    decoder, labels = _Decoder(files.paths, size, skips_unreadable), np.array(files.labels, np.int32)
    keys = [f"{output.key or ''}/{name}".strip("/") for name in ("images", "labels")]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # of odd metadata, without a file's name
        shape, n_rows = decoder.row_shape(), None if skips_unreadable else len(order)
        output.begin()
        with output.discarded_on_failure(), tqdm(total=len(order), unit=" images", disable=None) as bar:
            appenders = [output.add(keys[0], shape, stored_dtype, n_rows)]
            if files.classes:
                appenders.append(output.add(keys[1], (), labels.dtype, n_rows))
                _name_classes(output, keys[1], files.classes)
            for images, numbers in decoder.batches(order, shape):
                fits = np.can_cast(images.dtype, stored_dtype)
                appenders[0].append(images if fits else checked_cast(images, stored_dtype, folder, numbers))
                if files.classes:
                    appenders[1].append(labels[numbers])
                bar.update(appenders[0].n_rows + len(decoder.skipped) - bar.n)
            for appender in appenders:
                appender.finish()
    output.publish()
    count = appenders[0].n_rows
    written = [Written(keys[0] * (not output.is_bare), folder, (count, *shape), stored_dtype.name)]
    written += [Written(keys[1], f"{len(files.classes):,} folders", (count,), "int32")] * bool(files.classes)
    return Conversion(str(output.path), written, [*decoder.skipped, *_strays(files)])


def _name_classes(output: Output, key: str, classes: list[str]) -> None:
    try:
        output.container.set_attribute(key, "classes", classes)
    except ValueError:
        raise ArgumentError(f"HDF5 has no room for the names of {len(classes):,} classes. Write to .zarr.") from None


def _strays(files: ImageFiles) -> list[str]:
    more = [f"{len(files.strays) - _MOST_NAMED:,} more such files"] * (len(files.strays) > _MOST_NAMED)
    return [f"{path}, which isn't named as an image is" for path in files.strays[:_MOST_NAMED]] + more


class _Decoder:
    """Decodes on the worker threads, as the transform of batches of file numbers. Pillow releases the GIL."""

    def __init__(self, paths: Sequence[str], size: tuple[int, int] | None, skips_unreadable: bool) -> None:
        self._paths, self._size, self._skips_unreadable = paths, size, skips_unreadable
        self.skipped: list[str] = []

    def _image(self, number: int) -> np.ndarray | str:
        """Or why there is none."""
        from gpuslab.tools.writing.image_decoding import decoded  # and Pillow

        try:
            return decoded(self._paths[number], self._size)
        except MemoryError:
            raise
        except Exception as error:  # each of Pillow's decoders has its own for damage
            return f"{self._paths[number]} can't be read: {str(error).rstrip('.')}."

    def _note(self, failure: str) -> None:
        if not self._skips_unreadable:
            raise UnreadableError(f"{failure} Mend or remove it, or give --skip-unreadable. Nothing was written.")

    def row_shape(self) -> tuple[int, ...]:
        """That of the first image that can be read."""
        if self._size and (nbytes := 3 * self._size[0] * self._size[1]) > settings.host_memory() // 4:
            raise TooLargeError(f"One image would take {format_size(nbytes)}, over a quarter of host_memory.")
        for number in range(len(self._paths)):
            if not isinstance(image := self._image(number), str):
                self._first = self._paths[number]
                return image.shape
            self._note(image)
        raise UnreadableError(f"None of these {len(self._paths):,} images can be read. {image}")

    def batches(self, order: np.ndarray, shape: tuple[int, ...]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Images and their numbers, less those that are skipped."""
        failures: dict[int, str] = {}

        def decode(numbers: np.ndarray, rng: object) -> tuple[np.ndarray, np.ndarray]:
            images = np.empty((len(numbers), *shape), np.uint8)
            for out, number in zip(images, numbers.tolist()):
                if isinstance(image := self._image(number), str):
                    failures[number] = image
                elif image.shape != shape:
                    sizes = ("x".join(map(str, each[:2])) for each in (image.shape, shape))
                    raise ArgumentError(
                        f"{self._paths[number]} is {next(sizes)} and {self._first} is {next(sizes)}, in height x "
                        "width. Give one size for all, such as --resize 250x250."
                    )
                else:
                    out[...] = image
            return images, numbers

        size = max(1, min(_BATCH_BYTES // math.prod(shape), _MOST_IN_A_BATCH, len(order) // (4 * settings.threads())))
        with batches(order, batch_size=size, shuffle=False, transform=decode, progress=False) as epoch:
            for images, numbers in epoch:
                is_good = np.array([number not in failures for number in numbers.tolist()])
                for number in numbers[~is_good].tolist():
                    self._note(failures[number])
                    self.skipped.append(failures[number])
                yield (images, numbers) if is_good.all() else (images[is_good], numbers[is_good])
