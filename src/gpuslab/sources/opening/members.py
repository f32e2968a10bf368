"""Stored arrays that are no datasets: text and single numbers. A copy and a caption need them."""

from __future__ import annotations

import json
import pickletools
import zipfile
from typing import IO, Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from gpuslab.common.sizes import MiB, format_size
from gpuslab.errors import TooLargeError, WrongTypeError
from gpuslab.sources.formats.keys import no_such_key, only_key
from gpuslab.sources.formats.npy_header import read_header
from gpuslab.sources.names import resolve
from gpuslab.sources.opening.stored import file_or_store
from gpuslab.sources.options import Options
from gpuslab.sources.protocol import details_of
from gpuslab.sources.storage.files import File
from gpuslab.sources.storage.magic import format_of
from gpuslab.sources.storage.versions import Versions

_ZARR_TEXT = {"string", "bytes", "fixed_length_utf32", "null_terminated_bytes", "variable_length_bytes"}
_ZARR_TEXT_FILTERS = {"vlen-utf8", "vlen-bytes", "categorize"}
_PICKLED_TEXT = ("UNICODE", "STRING", "BYTES", "NONE", "PUT", "GET", "MEMOIZE", "MARK", "APPEND", "FRAME")
_MOST_BYTES = 256 * MiB  # of what is read whole


class Scalar(NamedTuple):
    value: np.ndarray
    attributes: Mapping[str, Any]


class _Member(NamedTuple):
    is_text: bool = False  # or it has no values at all
    scalar: Callable[[], Scalar | None] = lambda: None


def is_text(paths: Sequence[str], options: Options) -> bool:
    """Whether `options.key` names text, or nothing with values, in each of these files that has it. False in doubt."""
    try:
        return {member.is_text for path in paths if (member := _member(path, options))} == {True}
    except Exception:  # each format's library has its own for damage
        return False


def read_scalar(paths: Sequence[str], options: Options) -> Scalar | None:
    """The number that `options.key` names, if it is the same in each of these files."""
    try:
        first, *others = ((_member(path, options) or _Member()).scalar() for path in paths)
    except Exception:
        return None
    is_shared = first and all(other and other.value.tobytes() == first.value.tobytes() for other in others)
    return first if first and is_shared and first.value.dtype.kind in "biufc" else None


def _member(path: str, options: Options) -> _Member | None:
    """None where the file has nothing by that key."""
    from gpuslab.sources.storage.stores import Zipped
    from gpuslab.sources.storage.zips import Archive

    stored, key = file_or_store(path, options, Versions()), options.key or ""
    if not isinstance(stored, File):
        return _in_zarr(stored, options)
    if format_of(stored) != "zip":
        return _in_hdf5(stored, key)
    archive = Archive(stored)
    return _in_npz(stored, key) if f"{key}.npy" in archive.members else _in_zarr(Zipped(archive), options)


def _in_npz(file: File, key: str) -> _Member:
    with zipfile.ZipFile(file.stream()).open(f"{key}.npy") as stream:
        header = read_header(stream, key)
        if header.dtype.kind == "O":
            return _Member(_is_pickled_text(stream))
        if header.shape or header.dtype.kind not in "biufc":
            return _Member(_is_text_dtype(header.dtype))
        value = np.frombuffer(stream.read(64), header.dtype).reshape(())
        return _Member(scalar=lambda: Scalar(value, {}))


def _in_hdf5(file: File, key: str) -> _Member | None:
    import h5py

    from gpuslab.sources.formats.hdf5.handles import open_file
    from gpuslab.sources.formats.hdf5.streams import uncollected

    def scalar() -> Scalar | None:
        with uncollected(file):
            is_number = dataset.shape == () and dataset.dtype.kind in "biufc"
            return Scalar(np.array(dataset[()]), dict(dataset.attrs)) if is_number else None

    with uncollected(file):
        handle = open_file(file)
        if not isinstance(dataset := handle.get(key), h5py.Dataset):
            return None if handle.get(key, getlink=True) is None else _Member()
        is_char = dataset.attrs.get("MATLAB_class") in (b"char", "char")
        return _Member(is_char or dataset.shape is None or _is_text_dtype(dataset.dtype), scalar)


def _in_zarr(store: Any, options: Options) -> _Member | None:
    from gpuslab.sources.formats.zarr.array import open_zarr

    def scalar() -> Scalar | None:
        source: Any = open_zarr(store, options).source
        return None if source.shape else Scalar(np.array(source.read_chunk((), None)), details_of(source).attributes)

    if text := store.read(f"{options.key or ''}/zarr.json"):
        kind = json.loads(text)["data_type"]
        return _Member((kind if isinstance(kind, str) else kind["name"]) in _ZARR_TEXT, scalar)
    if text := store.read(f"{options.key or ''}/.zarray"):
        metadata = json.loads(text)
        kind = metadata["dtype"]
        if kind == "|O":
            return _Member(any(each["id"] in _ZARR_TEXT_FILTERS for each in metadata["filters"]))
        return _Member(_is_text_dtype(np.dtype(kind if isinstance(kind, str) else list(map(tuple, kind)))), scalar)
    return None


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


def open_strings(name: object) -> Sequence[Any]:
    """The entries of a vector of text in npy, npz or HDF5, or the lines of a text file."""
    path, key = resolve(name)
    if not isinstance(path, str):
        raise WrongTypeError(f"{name} is a pattern, and text is read from one file. Pass a list of the labels.")
    stored = file_or_store(path, Options(), Versions())
    if not isinstance(stored, File):
        raise WrongTypeError(f"{stored.name} gives no numbers here. For text in Zarr, pass the array that zarr opens.")
    if (format := format_of(stored)) is None:
        return _lines(stored)
    if format == "npy":
        return _vector_in_npy(stored.stream(), stored.path)
    if format == "zip":
        archive = zipfile.ZipFile(stored.stream())
        keys = [member[:-4] for member in archive.namelist() if member.endswith(".npy")]
        if (key := (key or only_key(stored.path, keys)).strip("/")) not in keys:
            raise no_such_key(stored.path, key, keys)
        return _vector_in_npy(archive.open(f"{key}.npy"), stored.path)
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


def _vector_in_npy(stream: Any, name: str) -> Any:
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
