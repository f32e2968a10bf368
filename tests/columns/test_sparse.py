"""Sparse matrices give the rows of SciPy's `toarray`."""

import json
import pickle
import shlex
import types

import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr

import gpuslab
from gpuslab import GpuslabError
from tests.support import PEAK_RSS, Spent, assert_same, command_line, run_python, wait_for_workers
from tests.support.converting import converted
from tests.support.epochs import checked_epoch
from tests.support.sparse_files import FILES, SOURCES, fill_group, matrix, untidy, write_h5ad, write_npz, write_zarr

M = matrix()
SMALL = {"batch_size": 32, "block_rows": 7, "window_rows": 70}


def assert_epoch(source, dense, **options):
    return checked_epoch(source, dense, **{**SMALL, **options})


def assert_reads(source, dense):
    array, rows = gpuslab.open(source), np.random.RandomState(0).randint(len(dense), size=50)
    assert_same(array, dense)
    assert_same(array[rows], dense[rows])
    assert sorted(assert_epoch(array, dense)) == list(range(len(dense)))


@pytest.mark.parametrize("name", SOURCES)
def test_every_way_of_reading(tmp_path, name):
    source, dense = SOURCES[name](tmp_path, M), M.toarray()
    assert_reads(source, dense)
    array = gpuslab.open(source)
    for index in np.s_[::-3, 5:30], np.s_[20:, ::-7], np.s_[:, 3], np.s_[:, 5:5]:
        assert_same(array[index], dense[index])
        assert_epoch(array[index], dense[index])
    for index in 8, np.s_[8, 3], np.s_[[9, 2], [3, 1]], np.s_[:0]:
        assert_same(array[index], dense[index])
    for dtype in ("uint8", "float64"):
        assert_reads(gpuslab.open(source, dtype=dtype), dense.astype(dtype))
    for options in (
        {"shuffle": False},
        {"shuffle": "full", "block_rows": None, "window_rows": None},
        {"shard": (1, 3)},
        {"rows": np.arange(300) // 2 * 2},
    ):
        assert_epoch(source, dense, **options)
    assert_same(pickle.loads(pickle.dumps(array[3:])), dense[3:])
    assert gpuslab.plan(source, memory="1GB").dataset_bytes == dense.nbytes
    assert "sparse CSR" in array._repr_html_()


@pytest.mark.parametrize("name", ["h5ad, gzip", "zarr", "npz, stored", "in RAM"])
@pytest.mark.parametrize(
    "values",
    [
        *(untidy(dtype) for dtype in ("float32", "int8", "bool", "complex64")),
        untidy(repeats=False),
        untidy(per_row=1500, width=70_000, n_rows=20),
        untidy(per_row=1500, width=2000, n_rows=20, repeats=False),
        matrix(density=0),
    ],
    ids=["repeats", "int8", "bool", "complex", "unsorted", "long repeats", "long", "no values"],
)
def test_untidy_matrices_give_what_scipy_gives(tmp_path, name, values):
    options = {"chunk": 5000} if name == "zarr" else {}
    source, before = write_zarr(tmp_path, values, **options) if options else SOURCES[name](tmp_path, values), values.nnz
    assert_reads(source, values.toarray())
    assert_same(gpuslab.open(source, dtype="complex128")[:, 3::2], values.toarray()[:, 3::2].astype("complex128"))
    assert values.nnz == before


def parts_of(values, **changes):
    """Unlike SciPy's matrices, it may be anything."""
    names = ("data", "indices", "indptr", "shape", "format")
    return types.SimpleNamespace(**{name: changes.get(name, getattr(values, name)) for name in names})


@pytest.mark.parametrize("dtype", ["int64", "uint16", "uint64", ">i4", "float64"])
def test_any_dtype_of_indices(tmp_path, dtype):
    values = parts_of(M, data=M.data.astype(">f4"), indices=M.indices.astype(dtype), indptr=M.indptr.astype(dtype))
    assert_reads(write_h5ad(tmp_path, values), M.toarray())


def with_entry(array, place, value):
    changed = array.astype(np.result_type(array, np.min_scalar_type(value)))
    changed[place] = value
    return changed


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"indices": with_entry(M.indices, 99, 40)}, "index 40 in its indices is out of range"),
        ({"indices": with_entry(M.indices, 99, -1)}, "index -1 in its indices is out of range"),
        ({"indices": with_entry(M.indices, 99, 2**32 + 1)}, "out of range"),
        ({"indices": with_entry(M.indices.astype("i1"), 99, -128), "shape": (300, 128)}, "index -128"),
        ({"indices": M.indices.astype("i1"), "shape": (300, 200)}, "indices must reach 199"),
        ({"indptr": M.indptr.clip(0, 255).astype("u1")}, "indptr must reach"),
        ({"indices": with_entry(M.indices, 99, 0.5)}, "no position"),
        ({"indices": M.indices[1:]}, "its indices has"),
        ({"indptr": M.indptr[1:]}, "its indptr has 300 entries"),
        ({"indptr": with_entry(M.indptr, slice(2), 1)}, r"indptr\[0\] is 1"),
        ({"indptr": with_entry(M.indptr, slice(100, 200), 0)}, r"indptr\[99\]"),
        ({"indptr": with_entry(M.indptr, -1, M.nnz + 1)}, r"indptr\[299\]"),
        ({"shape": (300, -1)}, "shape"),
        ({"data": M.data[:, None]}, "its data is"),
    ],
)
def test_damage_is_named(tmp_path, changes, words):
    path = write_h5ad(tmp_path, parts_of(M, **changes))
    for read in (
        lambda: gpuslab.open(path)[[150, *range(30)]],
        lambda: list(gpuslab.batches(path, **SMALL)),
        lambda: converted(path, tmp_path / "out.npz"),
    ):
        with pytest.raises(GpuslabError, match=f"cells.h5ad:/X is a damaged sparse matrix: .*{words}"):
            read()
    assert [each.name for each in tmp_path.iterdir()] == ["cells.h5ad"]


def test_a_cast_that_loses_a_value_names_its_row(tmp_path):
    values = M.copy()
    values.data[values.indptr[200]] = 0.5
    for read in (
        lambda source: np.asarray(gpuslab.open(source, dtype="i2")),
        lambda source: converted(source, tmp_path / "out.npz", dtype="i2", shuffle=0),
    ):
        with pytest.raises(GpuslabError, match=r"Row 200 .* holds 0\.5"):
            read(write_npz(tmp_path, values))


def test_windows_and_unpack(tmp_path):
    path, dense = write_h5ad(tmp_path, M), M.toarray()
    assert_reads(gpuslab.windows(path, 4), np.stack([dense[k : k + 4] for k in range(297)]))
    assert gpuslab.plan(path, unpack=True, memory="1GB").dataset_bytes == dense.nbytes
    with pytest.raises(GpuslabError, match="never packed"):
        gpuslab.open(path, unpack=True)


def test_open_groups(tmp_path):
    write_h5ad(tmp_path, M), write_zarr(tmp_path, M)
    in_ram = zarr.group()
    fill_group(in_ram.create_group("X"), M)
    with h5py.File(tmp_path / "cells.h5ad", "r") as file:
        groups = [file, zarr.open_group(str(tmp_path / "cells.zarr"), mode="r"), in_ram]
        arrays = [array for group in groups for array in (gpuslab.open(group, "X"), gpuslab.open(group["X"]))]
    for array in [*arrays, gpuslab.open(tmp_path / "cells.zarr"), gpuslab.open(tmp_path / "cells.zarr/X")]:
        assert_reads(pickle.loads(pickle.dumps(array)), M.toarray())
        assert_same(array, M.toarray())
    for name in ("cells.h5ad", "cells.zarr"):
        assert_same(gpuslab.open(tmp_path / name, "X/indices"), M.indices)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_what_anndata_writes(tmp_path, name):
    anndata = pytest.importorskip("anndata")
    cells = anndata.AnnData(M, layers={"twice": 2 * M, "by_gene": M.tocsc()}, obsm={"few": M[:, :5]})
    cells.raw, cells.obs["kind"], path = cells.copy(), ["a", "b"] * 150, tmp_path / name
    cells.write_zarr(path) if name == "cells.zarr" else cells.write_h5ad(path, compression="gzip")
    expected = {"X": M, "raw/X": M, "layers/twice": 2 * M, "obsm/few": M[:, :5]}
    converted(path, tmp_path / "out.zarr")
    for key, values in expected.items():
        assert_reads(f"{path}:/{key}", values.toarray())
    assert_reads(f"{tmp_path}/out.zarr:/layers/by_gene", M.toarray())
    backed = anndata.read_h5ad(path, "r").X if name == "cells.h5ad" else anndata.io.sparse_dataset(zarr.open(path)["X"])
    assert_reads(backed, M.toarray())


@pytest.mark.parametrize("name", ["h5ad", "h5ad, gzip", "zarr", "npz", "npz, stored"])
def test_urls(tmp_path, name):
    pytest.importorskip("s3fs")
    from tests.servers import WebServer

    values = M[:60]
    with WebServer(tmp_path) as web:
        array = gpuslab.open(FILES[name](tmp_path, values).replace(str(tmp_path), web.url))
        assert array._view.is_remote
        assert_reads(array, values.toarray())


def test_draws_behind_a_url_share_their_requests(tmp_path):
    pytest.importorskip("s3fs")
    from tests.servers import WebServer

    cells = scipy.sparse.random(600, 400, 0.2, "csr", "f4", random_state=0)
    scipy.sparse.save_npz(tmp_path / "rows.npz", cells, compressed=False)
    with WebServer(tmp_path) as server:
        assert_epoch(f"{server.url}/rows.npz", cells.toarray(), weights=np.ones(600), block_rows=None, window_rows=None)
        assert len(server.requests) < 60


def test_a_graph_among_other_arrays_is_not_made_dense(tmp_path):
    with h5py.File(tmp_path / "cells.h5ad", "w") as file:
        file["X"] = np.zeros((20_000, 2))
        fill_group(file.create_group("obsp/distances"), scipy.sparse.identity(20_000, "f4", "csr"))
    done = command_line("convert", tmp_path / "cells.h5ad", tmp_path / "all.h5")
    assert done.returncode == 2 and "would take 1.49 GiB as dense rows" in done.stderr


def test_a_matrix_in_ram_is_borrowed():
    values = scipy.sparse.csr_array(untidy())
    array, epochs = (
        gpuslab.open(values),
        gpuslab.batches(np.arange(100), values, batch_size=8, transform=lambda *all: all[:2]),
    )
    changes = [values.sum_duplicates, lambda: setattr(values, "data", values.data * 2), lambda: values.data.fill(3)]
    for change, (rows, batch) in zip([*changes, int], epochs):
        assert_same(batch, values.toarray()[rows])
        wait_for_workers()
        change()
        assert_same(array, values.toarray())
    values.resize((100, 20))
    with pytest.raises(GpuslabError, match="Open it again"):
        array[0]


def test_other_formats_in_ram_name_their_cure():
    for values in (M.tocsc(), M.tocoo(), M.tolil(), M.todok()):
        with pytest.raises(GpuslabError, match=r"matrix\.tocsr\(\).*gpuslab convert"):
            gpuslab.open(values)
    assert_reads(pickle.loads(pickle.dumps(gpuslab.open(M.tocsc(), axis=1))), M.toarray().T)


def test_an_npz_file_is_never_unpickled(tmp_path):
    parts = {"format": "csr", "shape": M.shape, "data": M.data, "indices": M.indices, "indptr": M.indptr}
    np.savez(tmp_path / "x.npz", **parts)
    assert_same(gpuslab.open(tmp_path / "x.npz"), M.toarray())
    for key in parts:
        np.savez(tmp_path / "x.npz", **{**parts, key: np.array(parts[key], object)})
        with pytest.raises(GpuslabError):
            gpuslab.open(tmp_path / "x.npz")


def test_info_and_opening_read_no_values(tmp_path):
    write_h5ad(tmp_path, M, compression="gzip")
    with h5py.File(tmp_path / "cells.h5ad", "a") as file:
        fill_group(file.create_group("layers/by_gene"), M.tocsc())
    spent = Spent()
    entries = {entry.key: entry for entry in gpuslab.info(str(tmp_path / "cells.h5ad"), stats=False).arrays}
    assert (entries["X"].shape, entries["X"].compression, spent.bytes_read) == (M.shape, "sparse CSR, gzip", 0)
    assert "gpuslab convert" in entries["layers/by_gene"].error
    assert gpuslab.info(write_zarr(tmp_path, M), stats=True).arrays[0].stats["max"] == M.max()


def long_and_wide(n_rows, per_row, width):
    indices = (np.arange(n_rows)[:, None] % 7 + np.arange(per_row) * 7).ravel()
    data = np.arange(len(indices), dtype="f4") % 251 + 1
    return scipy.sparse.csr_matrix((data, indices, np.arange(n_rows + 1) * per_row), (n_rows, width))


def test_a_window_holds_sparse_rows_and_decodes_them_once(tmp_path):
    values = long_and_wide(4000, 100, 25_000)  # 400 MB when dense
    path, spent = write_h5ad(tmp_path, values, chunks=(1000,), compression="lzf"), Spent()
    gpuslab.configure(host_memory="16MiB")
    for rows, batch in gpuslab.batches(np.arange(4000), path, batch_size=16):
        assert_same(batch[:, :800], values[rows, :800].toarray())
    assert spent.bytes_read < 1.2 * values.nnz * 8


def test_chunks_that_are_too_large_name_their_cure(tmp_path):
    gpuslab.configure(host_memory="32MiB")
    with pytest.warns(gpuslab.GpuslabWarning, match="gpuslab convert"):
        assert_same(gpuslab.open(write_zarr(tmp_path, M, chunk=2**20)), M.toarray())


def test_rows_that_a_window_has_no_room_for(tmp_path):
    values = scipy.sparse.vstack([matrix((30, 400), density=1), matrix((600, 400), density=0.001)], "csr")
    for name in ("zarr", "shards"):
        assert_epoch(gpuslab.open(FILES[name](tmp_path, values))[::-1], values.toarray()[::-1], block_rows=30)


@pytest.mark.parametrize(
    ("chunk", "index", "expected"),
    [
        (None, "i4", (87, 22192, 488656, 854403, 241895)),
        (10**5, "i4", (1592, 66576, 796682, 49124, 977766)),
        (10**5, "i8", (1592, 66576, 796682, 49124, 977766)),
        (10**6, "i4", (2069, 66576, 398568, 699583, 943116)),
    ],
)
def test_the_order_for_a_seed_stays(tmp_path, chunk, index, expected):
    """It follows from the shape, the dtype, the number of values and the chunks, so no values are needed."""
    with h5py.File(tmp_path / "x.h5ad", "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": (10**6, 1000)})
        group.create_dataset("indptr", (10**6 + 1,), "i4")
        for key, dtype in {"data": "f4", "indices": index}.items():
            group.create_dataset(key, (5 * 10**8,), dtype, chunks=chunk and (chunk,))
    with gpuslab.batches(np.arange(10**6), tmp_path / "x.h5ad", batch_size=3, seed=5) as epochs:
        block_rows, _, window_rows = epochs._sampler.order.blocking
        assert (block_rows, window_rows, *next(iter(epochs))[0].tolist()) == expected


def test_a_state_resumes_in_a_dense_copy(tmp_path):
    first = gpuslab.batches(write_npz(tmp_path, M), **SMALL)
    next(served := iter(first))
    resumed = gpuslab.batches(M.toarray(), **SMALL)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert_same(np.concatenate([x for (x,) in resumed]), np.concatenate([x for (x,) in served]))


UNTIDY = untidy("int8")
BY_COLUMNS = scipy.sparse.csc_matrix((UNTIDY.data, UNTIDY.indices, UNTIDY.indptr), UNTIDY.shape[::-1])
OTHERS = {
    "csc": BY_COLUMNS,
    "coo": UNTIDY.tocoo(),
    "bsr": M.tobsr((3, 4)),
    "dia": scipy.sparse.dia_matrix((M[1:6].toarray() + 1, [-50, 0, 3, 39, 45]), (60, 44)),
    "empty": matrix(density=0).tocsc(),
}


@pytest.mark.parametrize(
    ("name", "format"), [*((name, "csc") for name in FILES), *(("npz", format) for format in list(OTHERS)[1:])]
)
def test_convert_cures_other_formats(tmp_path, name, format):
    values = OTHERS[format]
    path, dense = FILES[name](tmp_path, values), values.toarray()
    with pytest.raises(GpuslabError, match=f"{values.format.upper()} format.*gpuslab convert"):
        gpuslab.open(path)
    gpuslab.configure(host_memory="128KiB")  # for several buckets
    assert converted(path, tmp_path / "rows.npz").not_carried == []
    rows = scipy.sparse.load_npz(tmp_path / "rows.npz")
    assert rows.format == "csr" and rows.has_canonical_format
    assert_same(rows.toarray(), dense)
    assert_reads(tmp_path / "rows.npz", dense)
    gpuslab.configure(host_memory="1MiB")
    converted(path, tmp_path / "rows.npy", dtype="float64")
    assert_same(np.load(tmp_path / "rows.npy"), dense.astype("float64"))


def test_the_command_in_the_message_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(GpuslabError) as caught:
        gpuslab.open(write_h5ad(tmp_path, M, name="my cells.h5ad"), axis=1)
    done = command_line(*shlex.split(str(caught.value).partition("Run gpuslab")[2].partition(", which")[0]))
    assert done.returncode == 0, done.stderr
    assert_same(gpuslab.open("rows.npz"), M.toarray().T)


@pytest.mark.parametrize("format", ["csr", "csc"])
@pytest.mark.parametrize("seed", [None, 3])
def test_a_converted_file_keeps_rows_and_labels_together(tmp_path, format, seed):
    path = write_h5ad(tmp_path, M.asformat(format))
    result = converted(tmp_path / "cells.h5ad", tmp_path / "out.h5", shuffle=seed)
    assert result.not_carried == []
    names, order = gpuslab.open(tmp_path / "cells.h5ad", "obs/_index"), gpuslab.open(tmp_path / "out.h5", "obs/label")
    assert list(gpuslab.open(tmp_path / "out.h5", "obs/_index")) == list(names[np.asarray(order)])
    converted(path, tmp_path / "out.npz", shuffle=seed)
    with h5py.File(tmp_path / "out.h5") as file:
        assert not file["X"].attrs
        for rows in (file["X"], scipy.sparse.load_npz(tmp_path / "out.npz").toarray()):
            assert_same(rows, M.toarray()[file["obs/label"][:]])


def test_dense_rows_are_not_written_to_npz(tmp_path):
    np.save(tmp_path / "x.npy", M.toarray())
    for write in (lambda to: converted(tmp_path / "x.npy", to), lambda to: gpuslab.create(to, 3, "f4")):
        with pytest.raises(GpuslabError, match="Only a converted sparse matrix"):
            write(tmp_path / "out.npz")
    assert [each.name for each in tmp_path.iterdir()] == ["x.npy"]


def test_convert_takes_bounded_memory_and_no_scipy(tmp_path):
    values = long_and_wide(6000, 1000, 8000)  # 48 MB
    program = """
import sys
from gpuslab.tools.writing.conversion import convert

before = peak_rss()
convert(sys.argv[1:2], sys.argv[2], dtype=None, chunk_rows=None, compression=None, shuffle=None, force=False)
print(peak_rss() - before, "scipy" in sys.modules)
"""
    path = write_npz(tmp_path, values.T, compressed=False)
    grown, has_scipy = run_python(PEAK_RSS + program, path, tmp_path / "out.npz", GPUSLAB_HOST_MEMORY="16MiB").split()
    assert (int(grown) < 20 * 2**20, has_scipy) == (True, "False")
    assert (scipy.sparse.load_npz(tmp_path / "out.npz") != values.T).nnz == 0
