"""The header of an array in NumPy's npy format."""

from __future__ import annotations

import dataclasses
import io
import math
import re
from typing import IO, Callable, NamedTuple

import numpy as np

from gpuslab.errors import UnreadableError, WrongTypeError
from gpuslab.sources.protocol import Source, dtype_metadata
from gpuslab.sources.storage.checksums import Checksum
from gpuslab.sources.wrappers.axes import permuted

_LONGEST_HEADER = 2**16
# How NumPy describes the floats of ml_dtypes, which it can't read back.
_SMALL_FLOAT = re.compile(rb"(?<=['\"]descr['\"]: )['\"]([<>|=]?)(V[12]|f1|bfloat16|float8\w*)['\"]")


class Header(NamedTuple):
    nbytes: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool

    @property
    def end(self) -> int:
        """The offset of the values' end, counted from the header's start."""
        return self.nbytes + math.prod(self.shape) * self.dtype.itemsize

    def source(self, name: str, rows: Callable[[tuple[int, ...]], Source]) -> Source:
        """The array's source. `rows(shape)` gives that of the values after the header, in C order."""
        if self.dtype.hasobject:
            raise WrongTypeError(
                f"{name} has dtype object: it holds pickled Python objects, which gpuslab never loads. "
                "Save the data as a numeric array."
            )
        if not self.shape:
            raise WrongTypeError(f"{name} is a single value, not an array of rows. Use theano.shared for it.")
        step = -1 if self.fortran_order else 1
        return permuted(rows(self.shape[::step]), range(len(self.shape))[::step])


@dataclasses.dataclass
class FileNotes:
    """What opening has learnt of an npy or npz file. It outlives the source, as a shard is closed and opened again."""

    checksums: dict[str, Checksum] = dataclasses.field(default_factory=dict)  # of an npz file's members
    headers: list[tuple[int, Header]] | None = None  # of the arrays in an npy file, with their offsets


def read_header(stream: IO[bytes], name: str) -> Header:
    """The header at the stream's position. A float that NumPy lacks becomes a record with the one field "bits"."""
    try:
        start = stream.read(12)
        major, _ = np.lib.format.read_magic(io.BytesIO(start))
        nbytes = 10 + int.from_bytes(start[8:10], "little") if major == 1 else 12 + int.from_bytes(start[8:], "little")
        if major not in (1, 2, 3) or nbytes > _LONGEST_HEADER:
            raise ValueError(f"version {major}, {nbytes:,} bytes long")
        text = start[8:] + stream.read(max(0, nbytes - 12))
        if small := _SMALL_FLOAT.search(text):
            bits = b"'%su%d'" % (small[1], 2 if small[2] in (b"V2", b"bfloat16") else 1)
            text = text.replace(small[0], bits.ljust(len(small[0])), 1)
        parse = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = parse(io.BytesIO(text))
        if major == 3 and dtype.names:  # it differs from 2 only in the encoding of these
            dtype.names = tuple(field.encode("latin-1").decode() for field in dtype.names)
        if any(length < 0 for length in shape):
            raise ValueError(f"negative shape {shape}")
    except UnreadableError:
        raise
    except Exception as error:  # NumPy lets its tokenizer's errors through
        raise UnreadableError(f"{name} has a truncated or damaged npy header ({error}). Save it again.") from error
    if small:
        dtype = np.dtype([("bits", dtype)], metadata={"saved as": small[2].decode()})  # type: ignore[call-overload]
    return Header(nbytes, tuple(map(int, shape)), dtype, fortran_order)


def refuse_small_floats(source: Source) -> None:
    """Raises for a bfloat16 or a float8, with the expression that gives its values."""
    saved_as = dtype_metadata(source.dtype).get("saved as")
    if saved_as is None:
        return
    bits = f"numpy.asarray(gpuslab.open({source.name!r}, field='bits'))"
    if source.dtype.itemsize == 2:
        what, values = "bfloat16", f"({bits}.astype('uint32') << 16).view('float32')"
    else:
        kind = {"V1": "float8_e4m3fn", "f1": "float8_e5m2"}.get(saved_as, saved_as)
        what = f"a float8 such as {kind}" if saved_as == "V1" else kind
        values = f"{bits}.view(ml_dtypes.{kind}).astype('float32')"
    raise WrongTypeError(
        f"{source.name} has dtype {saved_as}, which is how {what} is saved, and NumPy lacks that type. Its values in "
        f"float32 are `{values}`. Save those; for a large file, take the bits in slices and use gpuslab.create."
    )
