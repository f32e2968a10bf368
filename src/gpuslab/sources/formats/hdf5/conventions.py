"""What MATLAB, netCDF, PyTables, AnnData and Fuel mean by their datasets."""

from __future__ import annotations

import h5py
import numpy as np

from gpuslab.common.rows import Rows, simplified
from gpuslab.errors import ArrayKeyError, UnreadableError, WrongTypeError
from gpuslab.sources.formats.ndarray import MemorySource
from gpuslab.sources.formats.sparse import marked_format
from gpuslab.sources.names import plain_text
from gpuslab.sources.protocol import Source
from gpuslab.sources.wrappers.axes import permuted

_MATLAB_DTYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "double": "float64",
    "single": "float32",
    "logical": "bool",
}


def _attribute(member: h5py.HLObject, name: str) -> str:
    return plain_text(member.attrs.get(name, ""))


def is_sparse(member: h5py.HLObject) -> bool:
    return bool(marked_format(member.attrs)) or "MATLAB_sparse" in member.attrs


def is_bookkeeping(name: str, member: h5py.HLObject) -> bool:
    is_dimension = _attribute(member, "NAME").startswith("This is a netCDF dimension but not")
    return is_dimension or name in ("#refs#", "#subsystem#") or _attribute(member, "CLASS") == "TINDEX"


def require_data(member: h5py.HLObject, name: str) -> None:
    """Refuse members that only look like an array of numbers."""
    if "MATLAB_sparse" in member.attrs or (member.name and "MATLAB_sparse" in member.parent.attrs):
        raise WrongTypeError(f"{name} is a sparse matrix, or a part of one. Save it dense, as MATLAB's full() does.")
    if isinstance(member, h5py.Dataset):
        if (kind := _attribute(member, "MATLAB_class")) not in ("", *_MATLAB_DTYPES):
            what = "text (char)" if kind == "char" else f"a {kind}"
            raise WrongTypeError(f"{name} is {what} of MATLAB's, not an array of numbers. Choose another key.")
        if is_bookkeeping("", member):
            raise WrongTypeError(f"{name} is a netCDF dimension, and holds no values. Choose another key.")


def meant_dtype(dataset: h5py.Dataset) -> np.dtype:
    """The dataset's dtype, with MATLAB's and PyTables' bools and complex numbers as such."""
    dtype = dataset.dtype
    is_bitfield = dataset.id.get_type().get_class() == h5py.h5t.BITFIELD and dtype.itemsize == 1
    if _attribute(dataset, "MATLAB_class") == "logical" or (is_bitfield and "ARRAY" in _attribute(dataset, "CLASS")):
        return np.dtype(bool)
    if dtype.names == ("real", "imag") and "MATLAB_class" in dataset.attrs:
        return np.result_type(dtype[0], np.complex64)
    return dtype


def as_meant(dataset: h5py.Dataset, source: Source) -> Source:
    """The source in the shape that MATLAB means, if that wrote it."""
    if "MATLAB_class" not in dataset.attrs:
        return source
    if dataset.attrs.get("MATLAB_empty"):  # the dataset holds the lengths
        shape, dtype = dataset[:32].ravel().tolist(), _MATLAB_DTYPES[_attribute(dataset, "MATLAB_class")]
        if 0 not in shape:
            raise UnreadableError(f"{source.name} is marked as empty, but has the shape {shape}.")
        empty = MemorySource(np.empty(shape, dtype), borrowed=False)
        empty.name = source.name
        return empty
    return permuted(source, range(len(source.shape))[::-1])


def fuel_rows(dataset: h5py.Dataset, name: str, split: str) -> Rows:
    table = dataset.file.attrs.get("split")
    if not {"split", "source", "start", "stop"} <= set(np.asarray(table).dtype.names or ()):
        raise ArrayKeyError(f"{name} has no splits: it isn't one of Fuel's files. Leave split= out.")
    has = table.dtype.names.__contains__
    entries = {
        plain_text(entry["split"]): entry
        for entry in table
        if plain_text(entry["source"]) == dataset.name.lstrip("/") and (not has("available") or entry["available"])
    }
    if not isinstance(split, str) or split not in entries:
        raise ArrayKeyError(f"{name} has no split {split!r}. Its splits: {', '.join(map(repr, entries)) or 'none'}.")
    entry = entries[split]
    if has("indices") and entry["indices"]:
        rows = simplified(np.unique(dataset.file[entry["indices"]][()]).astype(np.int64))  # sorted, as Fuel does
    else:
        rows = range(int(entry["start"]), int(entry["stop"]))
    if len(rows) and (rows[0] < 0 or rows[-1] >= len(dataset)):
        raise UnreadableError(f"The split {split!r} names rows that {name} doesn't have. Write the file again.")
    return rows
