"""Stored arrays that are no datasets: text and single numbers. A copy and a caption need them."""

from __future__ import annotations

import contextlib
import json
import pickletools
from typing import IO, TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, NoReturn, Sequence, cast

import numpy as np

from gpuslab.common.sizes import MiB, format_size
from gpuslab.errors import TooLargeError, WrongTypeError
from gpuslab.sources.formats.npy_header import read_header
from gpuslab.sources.names import resolve
from gpuslab.sources.opening.stored import by_format, file_or_store
from gpuslab.sources.opening.views import view_of
from gpuslab.sources.options import AS_MEANT, Options
from gpuslab.sources.protocol import ChunkSource, details_of, dtype_metadata
from gpuslab.sources.storage.files import File
from gpuslab.sources.storage.versions import Versions

if TYPE_CHECKING:
    from gpuslab.sources.storage.stores import Store
    from gpuslab.sources.storage.zips import Archive

_PICKLED_TEXT = ("UNICODE", "STRING", "BYTES", "NONE", "PUT", "GET", "MEMOIZE", "MARK", "APPEND", "FRAME")
_MOST_TEXT_BYTES = 256 * MiB  # of a text file, which is read whole


class Scalar(NamedTuple):
    """A stored single number."""

    value: np.ndarray
    attributes: Mapping[str, Any]


class _Member(NamedTuple):
    """The two questions about a stored array, each answered when it is asked."""

    is_text: Callable[[], bool] = lambda: False  # or it has no values at all
    scalar: Callable[[], Scalar | None] = lambda: None


def is_text(paths: Sequence[str], options: Options) -> bool:
    """Whether `options.key` names text, or nothing with values, in each of these files that has it. False in doubt."""
    try:
        return {member.is_text() for path in paths if (member := _member(path, options))} == {True}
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
    """What `options.key` names in this file, or None if it has nothing by that key."""
    key = options.key or ""
    return by_format(
        file_or_store(path, options, Versions()),
        npy=lambda file: _Member(),
        npz=lambda archive: _in_npz(archive, key),
        hdf5=lambda file: _in_hdf5(file, key),
        zarr=lambda store: _in_zarr(store, options),
        other=lambda file: _Member(),
    )


def _in_npz(archive: Archive, key: str) -> _Member | None:
    if f"{key}.npy" not in archive.members:
        return None
    stream = archive.directory.open(f"{key}.npy")
    header = read_header(stream, key)
    if header.dtype.kind == "O":
        return _Member(lambda: _is_pickled_text(stream))
    if header.shape or header.dtype.kind not in "biufc":
        return _Member(lambda: is_text_dtype(header.dtype))
    return _Member(scalar=lambda: Scalar(np.frombuffer(stream.read(64), header.dtype).reshape(()), {}))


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
        holds_text = is_char or dataset.shape is None or is_text_dtype(dataset.dtype)
        return _Member(lambda: holds_text, scalar)


def _in_zarr(store: Store, options: Options) -> _Member | None:
    from gpuslab.sources.formats.zarr.array import open_zarr
    from gpuslab.sources.formats.zarr.codecs import TEXT_CODECS
    from gpuslab.sources.formats.zarr.extensions import TEXT_TYPES, name_of

    def scalar() -> Scalar | None:
        source = cast(ChunkSource, open_zarr(store, options).source)
        return None if source.shape else Scalar(np.array(source.read_chunk((), None)), details_of(source).attributes)

    if text := store.read(f"{options.key or ''}/zarr.json"):
        kind = json.loads(text)["data_type"]
        return _Member(lambda: name_of(kind) in TEXT_TYPES, scalar)
    if text := store.read(f"{options.key or ''}/.zarray"):
        metadata = json.loads(text)
        kind = metadata["dtype"]
        if kind == "|O":
            return _Member(lambda: any(each["id"] in (*TEXT_CODECS, "categorize") for each in metadata["filters"]))
        dtype = np.dtype(kind if isinstance(kind, str) else list(map(tuple, kind)))
        return _Member(lambda: is_text_dtype(dtype), scalar)
    return None


def is_text_dtype(dtype: np.dtype) -> bool:
    if dtype.names:
        return all(is_text_dtype(dtype[name]) for name in dtype.names)
    of_h5py = dtype_metadata(dtype.base).get("vlen")
    return dtype.base.kind in "SUT" or of_h5py is str or of_h5py is bytes


def _is_pickled_text(stream: IO[bytes]) -> bool:
    """Whether a pickled array's items, which are its one list, are all text. No instruction is run."""
    names = (instruction.name for instruction, _, _ in pickletools.genops(stream))
    if "EMPTY_LIST" not in names:
        return False
    others = (name for name in names if not any(part in name for part in _PICKLED_TEXT))
    return [next(others, None) for _ in range(3)] == ["TUPLE", "BUILD", "STOP"]


def open_strings(name: object) -> list[str]:
    """The lines of a text file. A file of arrays is an error here, since `open` reads a vector of text."""

    def refuse(stored: object) -> NoReturn:
        with contextlib.suppress(WrongTypeError):
            view_of(name, Options(is_checked=True, unpack=AS_MEANT))  # which says what is wrong with a damaged one
        raise WrongTypeError(f"{name} is not a vector of text or numbers. Save it as numpy.array(labels, str).")

    path, _ = resolve(name)
    if not isinstance(path, str):
        raise WrongTypeError(f"{name} is a pattern, and text is read from one file. Pass a list of the labels.")
    stored = file_or_store(path, Options(), Versions())
    return by_format(stored, npy=refuse, npz=refuse, hdf5=refuse, zarr=refuse, other=_lines)


def _lines(file: File) -> list[str]:
    import charset_normalizer

    if file.size > _MOST_TEXT_BYTES:
        raise TooLargeError(
            f"{file.path} holds over {format_size(_MOST_TEXT_BYTES)} of text. Store it in HDF5, or pass an array."
        )
    encodings = ["utf_8", "utf_16", "utf_32", "cp1252"]
    text = charset_normalizer.from_bytes(file.read(0, file.size), cp_isolation=encodings, threshold=1).best()
    if text is None:
        raise WrongTypeError(f"{file.path} holds neither an array nor lines of text. Save it as UTF-8.")
    return [line.strip() for line in str(text).rstrip("\x1a").rstrip().splitlines()]
