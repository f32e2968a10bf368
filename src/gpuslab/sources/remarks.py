"""What is learnt of a file beyond its source."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuslab.sources.checksums import Checksum
    from gpuslab.sources.npy_header import Header


@dataclasses.dataclass
class Remarks:
    """Filled in when a file is opened. They outlive the source, since a shard is closed and opened again."""

    checksums: dict[str, Checksum] = dataclasses.field(default_factory=dict)  # of an npz file's members
    headers: list[tuple[int, Header]] | None = None  # of the arrays in an npy file, with their offsets
