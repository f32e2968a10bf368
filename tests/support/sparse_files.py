"""Sparse matrices, and the files that hold them."""

import h5py
import numpy as np
import scipy.sparse
import zarr

from tests.support import sample


def matrix(shape=(300, 40), dtype="float32", density=0.2, seed=0):
    """With empty rows, at both ends too."""
    is_kept = np.random.RandomState(seed).rand(*shape) < density
    is_kept[::7] = is_kept[-1:] = False
    return scipy.sparse.csr_matrix(np.where(is_kept, sample(shape, dtype, seed), np.zeros((), dtype)))


def untidy(dtype="float32", per_row=30, width=40, n_rows=100, repeats=True):
    """Unsorted, with stored zeros, and with sums that depend on their order and dtype."""
    random = np.random.RandomState(1)
    indices = np.concatenate([random.choice(width, per_row, replace=repeats) for _ in range(n_rows)])
    data = random.choice([0, 1, 100, 120] if np.dtype(dtype).kind in "biu" else [0, 0.1, 1e8, -1e8], len(indices))
    return scipy.sparse.csr_matrix((data.astype(dtype), indices, np.arange(n_rows + 1) * per_row), (n_rows, width))


def fill_group(group, values, old=False, **options):
    """As anndata writes it, or as its releases before 0.7 did."""
    create = getattr(group, "create_array", None) or group.create_dataset
    for key in ("data", "indices", "indptr"):
        array = getattr(values, key)
        create(key, shape=array.shape, dtype=array.dtype, **options)[...] = array
    shape = list(values.shape)
    marks = {"encoding-type": f"{values.format}_matrix", "encoding-version": "0.1.0", "shape": shape}
    group.attrs.update({"h5sparse_format": values.format, "h5sparse_shape": shape} if old else marks)


def write_h5ad(folder, values, key="X", name="cells.h5ad", **options):
    with h5py.File(folder / name, "w") as file:
        fill_group(file.create_group(key), values, **options)
        file["obs/label"], file["obs/_index"] = np.arange(values.shape[0]), [b"cell"] * values.shape[0]
    return f"{folder / name}:/{key}"


def write_zarr(folder, values, key="X", chunk=50, **options):
    group = zarr.open_group(str(folder / "cells.zarr"), mode="w").create_group(key)
    fill_group(group, values, chunks=(chunk,), **options)
    return f"{folder}/cells.zarr:/{key}"


def write_npz(folder, values, name="cells.npz", **options):
    scipy.sparse.save_npz(folder / name, values, **options)
    return str(folder / name)


def write_shards(folder, values):
    """Of unequal lengths and kinds, one empty."""
    (folder / "parts").mkdir()
    third, half = values.shape[0] // 3, values.shape[0] // 2
    for number, rows in enumerate([slice(third), slice(0), slice(third, half), slice(half, None)]):
        write_npz(folder / "parts", values[rows], f"{number}.npz", compressed=number % 2 == 0)
    return f"{folder}/parts/*.npz"


FILES = {
    "h5ad": write_h5ad,
    "h5ad, gzip": lambda *both: write_h5ad(*both, "layers/counts", chunks=(50,), maxshape=(None,), compression="gzip"),
    "h5ad, old": lambda *both: write_h5ad(*both, "raw.X", old=True),
    "zarr": lambda *both: write_zarr(*both, "raw/X"),
    "npz": write_npz,
    "npz, stored": lambda *both: write_npz(*both, compressed=False),
    "shards": write_shards,
}
SOURCES = {**FILES, "in RAM": lambda folder, values: values}
