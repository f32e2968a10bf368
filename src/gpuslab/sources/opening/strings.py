"""Reading some entries of a stored array of text. Datasets are numbers, but their captions needn't be."""

from __future__ import annotations

import zipfile
from typing import Any, Sequence

import numpy as np

from gpuslab.common.sizes import MiB, format_size
from gpuslab.errors import TooLargeError, WrongTypeError
from gpuslab.sources.formats.npy_header import read_header
from gpuslab.sources.names import resolve
from gpuslab.sources.opening.keys import no_such_key, only_key
from gpuslab.sources.opening.stored import file_or_store, starts_as_arrays
from gpuslab.sources.options import Options
from gpuslab.sources.storage.files import File
from gpuslab.sources.storage.magic import NPY_MAGIC, ZIP_MAGICS
from gpuslab.sources.storage.versions import Versions

_MOST_BYTES = 256 * MiB  # of what is read whole


def open_strings(name: Any) -> Sequence[Any]:
    """From npy, npz, HDF5, or a text file with one on each line."""
    path, key = resolve(name)
    if not isinstance(path, str):
        raise WrongTypeError(f"{name} is a pattern, and text is read from one file. Pass a list of the labels.")
    stored = file_or_store(path, Options(), Versions())
    if not isinstance(stored, File):
        raise WrongTypeError(f"{stored.name} gives no numbers here. For text in Zarr, pass the array that zarr opens.")
    if not starts_as_arrays(stored):
        return _lines(stored)
    if stored.read(0, 8).startswith(NPY_MAGIC):
        return _in_npy(stored.stream(), stored.path)
    if stored.read(0, 4).startswith(ZIP_MAGICS):
        archive = zipfile.ZipFile(stored.stream())
        keys = [member[:-4] for member in archive.namelist() if member.endswith(".npy")]
        if (key := (key or only_key(stored.path, keys)).strip("/")) not in keys:
            raise no_such_key(stored.path, key, keys)
        return _in_npy(archive.open(f"{key}.npy"), stored.path)
    from gpuslab.sources.formats.hdf5.handles import open_file

    file = open_file(stored)
    dataset = file.get(key := key or only_key(stored.path, list(file)))
    if not getattr(dataset, "shape", None):
        raise no_such_key(stored.path, key, list(file))
    return dataset


def _require_small(name: str, nbytes: int) -> None:
    if nbytes > _MOST_BYTES:
        raise TooLargeError(
            f"{name} holds over {format_size(_MOST_BYTES)} of text. Store it in HDF5, or pass an array."
        )


def _in_npy(stream: Any, name: str) -> Any:
    header = read_header(stream, name)
    if header.dtype.hasobject or len(header.shape) != 1:
        raise WrongTypeError(f"{name} is not a vector of text or numbers. Save it as numpy.array(labels, str).")
    _require_small(name, nbytes := header.shape[0] * header.dtype.itemsize)
    data = stream.read(nbytes)
    return np.frombuffer(data, header.dtype, len(data) // max(1, header.dtype.itemsize))


def _lines(file: File) -> list[str]:
    import charset_normalizer

    _require_small(file.path, file.size)
    encodings = ["utf_8", "utf_16", "utf_32", "cp1252"]
    if (
        text := charset_normalizer.from_bytes(file.read(0, file.size), cp_isolation=encodings, threshold=1).best()
    ) is None:
        raise WrongTypeError(f"{file.path} holds neither an array nor lines of text. Save it as UTF-8.")
    return [line.strip() for line in str(text).rstrip("\x1a").rstrip().splitlines()]
