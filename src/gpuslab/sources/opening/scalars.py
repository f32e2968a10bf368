"""Arrays of no dimensions. They have no rows and can't be opened, but a copy of their file keeps them."""

from __future__ import annotations

import zipfile
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from gpuslab.sources.formats.npy_header import read_header
from gpuslab.sources.formats.zarr.array import open_zarr
from gpuslab.sources.formats.zarr.stores import Zipped
from gpuslab.sources.opening.stored import file_or_store
from gpuslab.sources.options import Options
from gpuslab.sources.protocol import details_of
from gpuslab.sources.storage.files import File
from gpuslab.sources.storage.magic import ZIP_MAGICS
from gpuslab.sources.storage.versions import Versions
from gpuslab.sources.storage.zips import Archive


class Scalar(NamedTuple):
    value: np.ndarray
    attributes: Mapping[str, Any]


def read_scalar(paths: Sequence[str], options: Options) -> Scalar | None:
    """The number that `options.key` names, if it is the same in each of these files."""
    try:
        first, *others = (_scalar_in(file_or_store(path, options, Versions()), options) for path in paths)
    except Exception:  # each format's library has its own for damage
        return None
    is_shared = first and all(other and other.value.tobytes() == first.value.tobytes() for other in others)
    return first if first and is_shared and first.value.dtype.kind in "biufc" else None


def _scalar_in(stored: Any, options: Options) -> Scalar | None:
    if isinstance(stored, File) and not stored.read(0, 4).startswith(ZIP_MAGICS):
        return _in_hdf5(stored, options.key or "")
    if isinstance(stored, File):
        if f"{options.key}.npy" in (archive := Archive(stored)).members:
            with zipfile.ZipFile(stored.stream()).open(f"{options.key}.npy") as stream:
                header = read_header(stream, stored.path)
                return None if header.shape else Scalar(np.frombuffer(stream.read(64), header.dtype).reshape(()), {})
        stored = Zipped(archive)
    source: Any = open_zarr(stored, options).source
    return None if source.shape else Scalar(np.array(source.read_chunk((), None)), details_of(source).attributes)


def _in_hdf5(stored: File, key: str) -> Scalar | None:
    from gpuslab.sources.formats.hdf5.handles import open_file
    from gpuslab.sources.formats.hdf5.streams import uncollected

    with uncollected(stored):
        dataset = open_file(stored)[key]
        is_number = dataset.shape == () and dataset.dtype.kind in "biufc"
        return Scalar(np.array(dataset[()]), dict(dataset.attrs)) if is_number else None
