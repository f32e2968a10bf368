"""NumPy's .npy files, and the same without a header."""

from __future__ import annotations

import functools
import math
import operator
import re
from typing import Callable, NamedTuple, cast

import numpy as np

from gpuslab.errors import ArgumentError, ArrayKeyError, UnreadableError
from gpuslab.sources.formats.flat import flat_source
from gpuslab.sources.formats.npy_header import FileNotes, Header, read_header
from gpuslab.sources.options import Opened, Options
from gpuslab.sources.protocol import Source
from gpuslab.sources.storage.files import File
from gpuslab.sources.storage.magic import NPY_MAGIC
from gpuslab.sources.wrappers.composite import Shards

_KEY = re.compile(r"all|(\d+)(?:-(\d+))?")


class SavedArrays(NamedTuple):
    """Arrays that lie one after another in a file, and become shards once each has its field and axis."""

    name: str
    sources: list[Source]

    @property
    def dtype(self) -> np.dtype:
        return self.sources[0].dtype

    def joined(self, arranged: Callable[[Source], Source]) -> Source:
        by_name = {source.name: arranged(source) for source in self.sources}
        shards = Shards(list(by_name), by_name.__getitem__)
        shards.name = self.name
        return shards


def open_npy(file: File, options: Options, notes: FileNotes) -> Opened:
    """An npy file's array. If further calls of `save` added others, a key must choose among them."""
    key = (options.key or "").strip("/")
    chosen = _KEY.fullmatch(key)
    options.refuse("split" if chosen else "key split", f"{file.path} is an npy file, which holds one array")
    if chosen is None:
        header = read_header(file.stream(), file.path)
        source = _array_at(file, file.path, 0, header)
        if options.is_checked and header.end < file.size and (message := _what_follows(file, header)):
            raise UnreadableError(message)
        return Opened(source)

    first, last = int(chosen[1] or 0), math.inf if key == "all" else int(chosen[2] or chosen[1])
    found = notes.headers = notes.headers or _headers(file, last)
    if first > last or (key != "all" and last >= len(found)):
        raise ArrayKeyError(
            f"{file.path} has no array {key!r}. Its arrays are numbered from 0, and up to {len(found) - 1}."
        )
    sources = [_array_at(file, f"{file.path}:/{number}", *found[number]) for number in range(first, len(found))]
    return Opened(sources[0] if len(sources) == 1 else cast(Source, SavedArrays(f"{file.path}:/{key}", sources)), key)


def _array_at(file: File, name: str, start: int, header: Header) -> Source:
    return header.source(name, functools.partial(flat_source, file, name, start + header.nbytes, dtype=header.dtype))


def _headers(file: File, last: float) -> list[tuple[int, Header]]:
    """The offset and header of each array, up to that of this number."""
    found: list[tuple[int, Header]] = []
    start, stream = 0, file.stream()
    while start < file.size and len(found) <= last:
        name = f"{file.path}:/{len(found)}"
        stream.seek(start)
        try:
            if not NPY_MAGIC.startswith(stream.read(len(NPY_MAGIC))):
                raise UnreadableError(f"{file.path} ends in {file.size - start:,} bytes that are no npy array.")
            stream.seek(start)
            header = read_header(stream, name)
            if header.dtype.hasobject:
                raise UnreadableError(f"{name} holds pickled Python objects, which gpuslab never loads.")
            file.require_size(start + header.end)
        except UnreadableError as error:
            if not found:
                raise
            whole = f"{file.path}:/0-{len(found) - 1}"
            raise UnreadableError(f"{error} For the whole arrays before that, name {whole!r}.") from error
        found.append((start, header))
        start += header.end
    return found


def _what_follows(file: File, first: Header) -> str | None:
    """A message on the bytes after the first array, or None for padding. Of many arrays, only the next is read."""
    path, rest = file.path, file.size - first.end
    said = f"{path} holds {rest:,} bytes after its array of shape {first.shape}."
    alone = f"For the first array alone, name {path + ':/0'!r}."
    if file.read(first.end, len(NPY_MAGIC)) == NPY_MAGIC:
        try:
            second = read_header(file.stream(first.end), path)
        except UnreadableError:
            return f"{said} They begin another array, whose header is cut off or damaged. {alone}"
        said += f" numpy.save was called on it more than once, next with {second.dtype} {second.shape}."
        if (second.shape[1:], second.dtype.name) == (first.shape[1:], first.dtype.name) and second.shape:
            return f"{said} For the rows of all its arrays, name {path + ':/all'!r}. {alone}"
        return f"{said} For that array, name {path + ':/1'!r}, and so on. {alone}"
    row_bytes = math.prod(first.shape[1:]) * first.dtype.itemsize
    if rest < max(row_bytes, 1) and not file.read(first.end, min(rest, 4096)).strip(b"\0 \r\n\x1a"):  # padding
        return None
    if row_bytes and rest >= row_bytes and not (first.fortran_order or first.dtype.names):
        shape = (first.shape[0] + rest // row_bytes, *first.shape[1:])
        said += (
            " If they are rows that were appended without updating the header, open it with "
            f"stored_dtype={first.dtype.str!r}, shape={shape}, offset={first.nbytes}."
        )
    return f"{said} {alone}"


def open_raw(file: File, options: Options) -> Source:
    """A file of bare values, as `numpy.memmap` and `tofile` write it."""
    try:
        dtype, offset = np.dtype(options.stored_dtype), operator.index(options.offset)
        shape = [operator.index(length) for length in np.atleast_1d(-1 if options.shape is None else options.shape)]
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if dtype.hasobject or offset < 0 or shape[0] < -1 or min(shape[1:], default=1) < 1 or row_bytes == 0:
            raise ValueError("only the first length may be -1, and nothing else may be negative or empty")
    except (IndexError, TypeError, ValueError) as error:
        raise ArgumentError(f"stored_dtype=, shape= and offset= don't describe an array: {error}.") from error
    if offset == 0 and file.read(0, len(NPY_MAGIC)) == NPY_MAGIC:
        raise ArgumentError(f"{file.path} is an npy file, which describes itself. Leave stored_dtype= out.")
    file.require_size(offset)
    if shape[0] == -1:
        shape[0], rest = divmod(file.size - offset, row_bytes)
        if rest:
            raise UnreadableError(
                f"{file.path} holds {shape[0]:,} rows of {row_bytes:,} bytes, and {rest:,} bytes more. It is "
                "truncated, or stored_dtype=, shape= or offset= is wrong."
            )
    return flat_source(file, file.path, offset, (*shape, *dtype.shape), dtype.base)
