"""Files that can't be streamed: what each is, and what to do with it."""

from __future__ import annotations

import re

from gpuslab.errors import UnreadableError

_RESAVE = "and write the rows with numpy.save or gpuslab.create"
_PICKLE = f"a pickle, which gpuslab never loads. If you trust it, load it yourself, {_RESAVE}"
_KNOWN = {
    rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a": "an image. Give its folder to gpuslab convert, which makes arrays of it",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
    rb"/annex/objects/": "a git-annex pointer, not the data. Run git annex get",
    rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|!--|\?xml)": (
        "a web page (HTML or XML), not the data. Download the raw file"
    ),
    rb"MATLAB 5|.{124}\x00\x01IM": (
        "a MATLAB file from before version 7.3. Save it with -v7.3, or read it with scipy.io.loadmat"
    ),
    rb"CDF[\x01\x02\x05]": "a netCDF-3 file. Convert it with nccopy -k nc4, or pass a variable of netCDF4.Dataset",
    rb"\x0e\x03\x13\x01": "an HDF4 file. Convert it with h4toh5",
    rb"\x80[\x02-\x05]|\(*([dl]p\d+\n\(*)*(cnumpy|ccopy_reg|[dl]p\d+\n)": _PICKLE,
    rb"\x1f\x8b": (
        f"compressed with gzip. Unpack it; if it is a pickle (.pkl.gz) that you trust, load it yourself, {_RESAVE}"
    ),
    rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc|Rar!|(?s:.{257})ustar": "a compressed file or an archive. Unpack it",
    rb"PAR1|ARROW1": f"a Parquet or Arrow table. Read it with pyarrow, {_RESAVE}",
    rb"[^\x00-\x08\x0e-\x1f]+\Z|\xff\xfe.\x00|\xfe\xff\x00": (
        f"text, such as CSV. Read it with pandas.read_csv or numpy.loadtxt, {_RESAVE}"
    ),
}


def refusal(path: str, head: bytes) -> UnreadableError:
    if len(head) < 8:
        return UnreadableError(f"{path} is empty or truncated: it holds {len(head)} bytes. Copy or write it again.")
    unknown = (
        "not an npy, npz, HDF5 or Zarr file. Save the array as one of those. For bare values, as numpy.memmap writes "
        "them, give stored_dtype= and shape="
    )
    what = next((what for sign, what in _KNOWN.items() if re.match(sign, head)), unknown)
    return UnreadableError(f"{path} is {what}.")


def zip_refusal(path: str, names: list[str]) -> UnreadableError:
    if any(name.endswith(".pkl") for name in names):
        return UnreadableError(f"{path} is a zip file around {_PICKLE}.")
    return UnreadableError(f"{path} is a zip file with neither npy members nor a Zarr store. Unpack it.")
