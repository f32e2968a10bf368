"""What is learnt of a file beyond its source."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuslab.sources.formats.npy_header import Header
    from gpuslab.sources.storage.checksums import Checksum


@dataclasses.dataclass
class FileNotes:
    """Filled in when a file is opened. They outlive the source, since a shard is closed and opened again."""

    checksums: dict[str, Checksum] = dataclasses.field(default_factory=dict)  # of an npz file's members
    headers: list[tuple[int, Header]] | None = None  # of the arrays in an npy file, with their offsets
