"""Telling text from other things that can't be opened as an array, since only text may be left out of a copy."""

from __future__ import annotations

import json
import pickletools
import zipfile
from typing import IO, Any, Sequence

import numpy as np

from gpuslab.sources.formats.npy_header import read_header
from gpuslab.sources.formats.zarr.stores import Zipped
from gpuslab.sources.opening.stored import file_or_store
from gpuslab.sources.options import Options
from gpuslab.sources.storage.files import File
from gpuslab.sources.storage.magic import ZIP_MAGICS
from gpuslab.sources.storage.versions import Versions
from gpuslab.sources.storage.zips import Archive

_ZARR_TEXT = {"string", "bytes", "fixed_length_utf32", "null_terminated_bytes", "variable_length_bytes"}
_ZARR_TEXT_FILTERS = {"vlen-utf8", "vlen-bytes", "categorize"}
_PICKLED_TEXT = ("UNICODE", "STRING", "BYTES", "NONE", "PUT", "GET", "MEMOIZE", "MARK", "APPEND", "FRAME")


def is_text(paths: Sequence[str], options: Options) -> bool:
    """Whether `options.key` names text, or nothing with values, in each of these files that has it. False in doubt."""
    try:
        answers = {_is_text_in(file_or_store(path, options, Versions()), options.key or "") for path in paths}
    except Exception:  # each format's library has its own for damage
        return False
    return answers - {None} == {True}


def _is_text_in(stored: Any, key: str) -> bool | None:
    if not isinstance(stored, File):
        return _in_zarr(stored, key)
    if not stored.read(0, 4).startswith(ZIP_MAGICS):
        return _in_hdf5(stored, key)
    archive = Archive(stored)
    if f"{key}.npy" not in archive.members:
        return _in_zarr(Zipped(archive), key)
    with zipfile.ZipFile(stored.stream()).open(f"{key}.npy") as stream:
        dtype = read_header(stream, key).dtype
        return _is_pickled_text(stream) if dtype.kind == "O" else _is_text_dtype(dtype)


def _is_text_dtype(dtype: np.dtype) -> bool:
    if dtype.names:
        return all(_is_text_dtype(dtype[name]) for name in dtype.names)
    metadata: Any = dtype.base.metadata or {}
    of_h5py = metadata.get("vlen")
    return dtype.base.kind in "SUT" or of_h5py is str or of_h5py is bytes


def _is_pickled_text(stream: IO[bytes]) -> bool:
    """Looks at the instructions, and runs none. An array's items are the one list in its pickle."""
    names = (instruction.name for instruction, _, _ in pickletools.genops(stream))
    if "EMPTY_LIST" not in names:
        return False
    others = (name for name in names if not any(part in name for part in _PICKLED_TEXT))
    return [next(others, None) for _ in range(3)] == ["TUPLE", "BUILD", "STOP"]


def _in_hdf5(stored: File, key: str) -> bool | None:
    import h5py

    from gpuslab.sources.formats.hdf5.handles import open_file
    from gpuslab.sources.formats.hdf5.streams import uncollected

    with uncollected(stored):
        file = open_file(stored)
        member = file.get(key)
        if member is None:
            return None if file.get(key, getlink=True) is None else False
        if not isinstance(member, h5py.Dataset):
            return False
        is_char = member.attrs.get("MATLAB_class") in (b"char", "char")
        return is_char or member.shape is None or _is_text_dtype(member.dtype)


def _in_zarr(store: Any, key: str) -> bool | None:
    if text := store.read(f"{key}/zarr.json"):
        kind = json.loads(text)["data_type"]
        return (kind if isinstance(kind, str) else kind["name"]) in _ZARR_TEXT
    if text := store.read(f"{key}/.zarray"):
        metadata = json.loads(text)
        kind = metadata["dtype"]
        if kind == "|O":
            return any(each["id"] in _ZARR_TEXT_FILTERS for each in metadata["filters"])
        return _is_text_dtype(np.dtype(kind if isinstance(kind, str) else list(map(tuple, kind))))
    return None
