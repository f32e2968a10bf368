"""A zip file's members. zipfile reads the directory only: its reads share one file position, also across a fork."""

from __future__ import annotations

import io
import struct
import zipfile
from typing import Iterator

from isal import isal_zlib

from gpuslab.common.sizes import MiB
from gpuslab.errors import UnreadableError
from gpuslab.sources.storage.checksums import Checksum
from gpuslab.sources.storage.files import File
from gpuslab.sources.storage.magic import ZIP_MAGICS

_LOCAL_HEADER = struct.Struct("<4s22x2H")
_PIECE_BYTES = 4 * MiB


class Archive:
    """A zip file, whose members several threads may read at once."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._checksums: dict[str, Checksum] = {}  # of stored members that are read in parts, as Zarr's shards are
        try:
            self.directory = zipfile.ZipFile(file.stream())
        except UnreadableError:
            raise
        except Exception as error:
            raise UnreadableError(
                f"{file.path} is a truncated or damaged zip file ({error}). Copy it again."
            ) from error
        listed = self.directory.infolist()  # of two members of one name, the later counts
        self.members = {m.filename: m for m in listed if not m.is_dir() and not m.filename.startswith("__MACOSX/")}

    def offset_of(self, member: zipfile.ZipInfo) -> int:
        """Where the member's stored bytes begin."""
        name = f"{member.filename} in {self.file.path}"
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnreadableError(f"{name} is encrypted, or compressed by other means than deflate. Unpack it.")
        header = self.file.read(max(0, member.header_offset), _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
        magic, *lengths = _LOCAL_HEADER.unpack(header)
        most = member.compress_size * (1032 if member.compress_type else 1)  # deflate's highest ratio
        if magic != ZIP_MAGICS[0] or member.file_size > most:
            raise UnreadableError(f"{name} is damaged. Copy the file again.")
        offset = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        self.file.require_size(offset + member.compress_size)
        return offset

    def read(self, member: zipfile.ZipInfo, start: int = 0, count: int | None = None) -> bytes:
        """A member or a part of it; a negative `start` counts from the end. Holds little more than that part.

        The checksum is checked wherever the whole member is gone through, as a deflated one always is.
        """
        part = range(member.file_size)[start:][:count]
        if not member.compress_type:
            offset, size = self.offset_of(member), member.file_size
            data = self.file.read(offset + part.start, len(part))
            if len(part) < size:
                in_parts = self._checksums.setdefault(member.filename, Checksum(offset, size, member.CRC, size))
                in_parts.note(offset + part.start, data)
                in_parts.count(self.file, len(part))
            checksum = isal_zlib.crc32(data) if len(part) == member.file_size else member.CRC
        else:
            kept, position, checksum = io.BytesIO(), 0, 0
            for piece in self._inflated(member):
                kept.write(memoryview(piece)[max(0, part.start - position) : max(0, part.stop - position)])
                position, checksum = position + len(piece), isal_zlib.crc32(piece, checksum)
                if position > member.file_size:
                    raise OSError(f"{member.filename} is damaged: it holds more than the zip file says")
            data = kept.getvalue()
        if len(part) == member.file_size or member.compress_type:
            self.file.require_unchanged()
        if checksum != member.CRC:
            raise OSError(f"the checksum of {member.filename} doesn't match")
        return data

    def _inflated(self, member: zipfile.ZipInfo) -> Iterator[bytes]:
        stream, offset = isal_zlib.decompressobj(-15), self.offset_of(member)
        for done in range(0, member.compress_size, _PIECE_BYTES):
            stored = self.file.read(offset + done, min(_PIECE_BYTES, member.compress_size - done))
            try:
                while not stream.eof and (piece := stream.decompress(stored, _PIECE_BYTES)):
                    stored = stream.unconsumed_tail
                    yield piece
            except isal_zlib.error as error:  # type: ignore[misc]
                raise OSError(f"{member.filename} is damaged ({error})") from error
