"""Shards are joined only if they mean the same, and AnnData's missing labels are never served."""

import json
import pickle

import h5py
import numcodecs
import numpy as np
import pytest

import gpuslab
from gpuslab import GpuslabError
from tests.support import assert_same, command_line, sample

X = sample((40, 3))


class Tree:
    """Writes groups and arrays as HDF5 or as Zarr 2."""

    def __init__(self, path):
        self.path = path

    def add(self, key, values=None, **attributes):
        attributes = {name.replace("encoding_", "encoding-"): value for name, value in attributes.items()}
        is_text = values is not None and np.asarray(values).dtype.kind == "U"
        if self.path.suffix == ".h5":
            with h5py.File(self.path, "a") as file:
                data = np.array(values, h5py.string_dtype()) if is_text else values
                member = file.require_group(key) if values is None else file.create_dataset(key, data=data)
                member.attrs.update(attributes)
                for axis, name in enumerate(attributes.get("_ARRAY_DIMENSIONS", ())):
                    member.dims[axis].label = name
            return self
        (folder := self.path / key).mkdir(parents=True, exist_ok=True)
        (self.path / ".zgroup").write_text('{"zarr_format": 2}')
        (folder / ".zattrs").write_text(json.dumps(attributes))
        if values is not None:
            values, zlib = np.asarray(values, object if is_text else None), numcodecs.Zlib()
            layout = {"shape": values.shape, "chunks": values.shape, "dtype": values.dtype.str, "order": "C"}
            codecs = {"compressor": zlib.get_config(), "filters": [{"id": "vlen-utf8"}] if is_text else None}
            (folder / ".zarray").write_text(json.dumps({"zarr_format": 2, "fill_value": None, **layout, **codecs}))
            encoded = zlib.encode(numcodecs.VLenUTF8().encode(values) if is_text else values)
            (folder / ".".join("0" * values.ndim)).write_bytes(encoded)
        return self

    def categorical(self, codes, names):
        self.add("obs/kind", encoding_type="categorical").add("obs/kind/categories", names)
        return self.add("obs/kind/codes", np.int8(codes))


@pytest.fixture(params=[".h5", ".zarr"])
def trees(request, tmp_path):
    return [Tree(tmp_path / f"part{number}{request.param}") for number in range(2)]


def paths(trees):
    return [tree.path for tree in trees]


def test_codes_are_mapped_to_the_union_of_their_names(trees, tmp_path):
    many = [f"n{number}" for number in range(127)]
    trees[0].categorical([0, 1, 126], many), trees[1].categorical([0, 1, 2], ["new", "n1", "newer"])
    codes, expected = gpuslab.open(paths(trees), "obs/kind/codes"), ["n0", "n1", "n126", "new", "n1", "newer"]
    joined = gpuslab.open([gpuslab.open(path, "obs/kind/codes") for path in paths(trees)])
    done = command_line("convert", *(f"{path}:/obs/kind/codes" for path in paths(trees)), f"{tmp_path}/out.h5:/y")
    assert done.returncode == 0, done.stderr
    for each in (codes, pickle.loads(pickle.dumps(codes)), joined, gpuslab.open(tmp_path / "out.h5", "y")):
        assert [each.attrs["classes"][code] for code in each] == expected


def test_gpuslabs_own_classes_are_mapped_too(trees):
    trees[0].add("labels", [0, 1], classes=["cat", "dog"]), trees[1].add("labels", [0, 1], classes=["ant", "cat"])
    trees[0].add("others", [0, 1], classes=["cat", "dog"]), trees[1].add("others", [0, 1])
    assert_same(gpuslab.open(paths(trees), "labels"), [0, 1, 2, 0])
    with pytest.raises(GpuslabError, match="numbers its classes otherwise"):
        gpuslab.open([gpuslab.open(path, "labels")[1:] for path in paths(trees)])
    with pytest.raises(GpuslabError, match="names its classes"):
        gpuslab.open(paths(trees), "others")


@pytest.mark.parametrize("kind", ["category", "nullable integer", "nullable bool"])
def test_a_missing_label_is_an_error_for_its_own_row_only(trees, tmp_path, kind):
    tree, key, stored = trees[0], "obs/kind/codes", np.int8([1, -1, 0])
    if kind == "category":
        tree.categorical(stored, ["a", "b"])
    else:
        key, stored = "obs/n/values", np.array([1, 1, 0], "i4" if "integer" in kind else bool)
        tree.add("obs/n", encoding_type="nullable-integer").add(key, stored).add("obs/n/mask", [False, True, False])
    labels = gpuslab.open(tree.path, key)
    assert_same(labels[[2, 0]], stored[[2, 0]])
    feed = gpuslab.batches(labels, batch_size=2, shuffle=False, rows=[0, 2])
    assert feed.state_dict()
    assert_same(np.squeeze(list(feed)), stored[::2])
    with pytest.raises(GpuslabError, match=r"Row 1 of.*unpack=True.*unpack=False"):
        np.asarray(labels)
    assert_same(gpuslab.open(tree.path, key, unpack=False), stored)
    np.testing.assert_array_equal(gpuslab.open(tree.path, key, unpack=True), [1, np.nan, 0])
    assert command_line("convert", tree.path, tmp_path / "copy.h5").returncode == 0
    np.testing.assert_array_equal(gpuslab.open(tmp_path / "copy.h5", key, unpack=True), [1, np.nan, 0])


@pytest.mark.parametrize("key", ["X", "layers/counts"])
def test_genes_must_agree(trees, key):
    for tree, genes in zip(trees, (["a", "b", "c"], ["a", "c", "b"])):
        tree.add("var", _index="gene").add("var/gene", genes).add(key, X).add("obsm/pca", X)
    assert gpuslab.open(paths(trees), "obsm/pca").shape == (80, 3)
    for data in ([f"{path}:/{key}" for path in paths(trees)], [gpuslab.open(path, key)[5:] for path in paths(trees)]):
        with pytest.raises(GpuslabError, match="names in var: entry 1 is 'c' against 'b'"):
            gpuslab.open(data)


@pytest.mark.parametrize(
    ("order", "latitudes", "message"),
    [
        ("tyx", np.float32([0.1, 2]), None),
        ("txy", [0.1, 2], "order of the dimensions"),
        ("tyx", [2, 0.1], "coordinate y"),
    ],
)
def test_dimensions_and_coordinates_must_agree(trees, order, latitudes, message):
    for number, (tree, names, y) in enumerate(zip(trees, ("tyx", order), ([0.1, 2], latitudes))):
        tree.add("v", np.zeros((1, 2, 2)), _ARRAY_DIMENSIONS=list(names))
        tree.add("y", y, _ARRAY_DIMENSIONS=["y"]).add("t", [number], _ARRAY_DIMENSIONS=["t"])
    if message:
        with pytest.raises(GpuslabError, match=message):
            gpuslab.open(paths(trees), "v")
    else:
        assert gpuslab.open(paths(trees), "v").shape == (2, 2, 2)


@pytest.mark.parametrize(
    ("values", "attributes"),
    [([5.4e6 + 1, 5.4e6 + 2], {}), ([5.4e6, 5.4e6 + 1], {"units": "km"}), ([5.4e6, 5.4e6 + 1], {"scale_factor": 2})],
)
def test_coordinates_that_only_look_alike(trees, values, attributes):
    for tree, y, more in zip(trees, ([5.4e6, 5.4e6 + 1], values), ({}, attributes)):
        tree.add("v", np.zeros((1, 2)), _ARRAY_DIMENSIONS=["t", "y"]).add("y", y, _ARRAY_DIMENSIONS=["y"], **more)
    with pytest.raises(GpuslabError, match="coordinate y"):
        gpuslab.open(paths(trees), "v")


def test_chosen_columns_must_be_the_same_genes(trees):
    for tree, genes in zip(trees, (["a", "b", "c"], ["c", "a", "b"])):
        tree.add("var", _index="gene").add("var/gene", genes).add("X", X)
    first, second = (gpuslab.open(path, "X") for path in paths(trees))
    assert gpuslab.open([first[:, :2], second[:, 1:]]).shape == (80, 2)
    with pytest.raises(GpuslabError, match="names in var"):
        gpuslab.open([first[:, :2], second[:, :2]])


def test_only_codes_of_distinct_names_are_mapped(trees):
    for tree, names in zip(trees, (["crane", "dog"], ["dog", "crane"])):
        tree.add("soft", [[0.25, 0.75]], classes=names).add("differing", [0, 1, 2], classes=[*names, "crane"])
        tree.add("same", [0, 1, 2], classes=["crane", "dog", "crane"])
    assert_same(gpuslab.open(paths(trees), "same"), [0, 1, 2] * 2)
    for key, message in [("soft", "a value for each class"), ("differing", "occurs twice")]:
        with pytest.raises(GpuslabError, match=message):
            gpuslab.open(paths(trees), key)


@pytest.mark.parametrize("axis", [1, -1])
def test_shards_along_an_axis_of_a_field(tmp_path, axis):
    records = np.zeros(len(X), [("flag", "u1"), ("x", X.dtype, 3)])
    records["x"] = X
    trees = [Tree(tmp_path / f"{number}.h5").add("v", records, _ARRAY_DIMENSIONS=["t"]) for number in range(2)]
    parts = [gpuslab.open(path, field="x", axis=axis)[1:] for path in paths(trees)]
    assert_same(gpuslab.open(paths(trees), field="x", axis=axis), np.concatenate([X.T, X.T]))
    assert_same(gpuslab.open(parts), np.concatenate([X.T[1:], X.T[1:]]))


def test_enums_must_agree(tmp_path):
    for number in range(2):
        kind = h5py.enum_dtype({"cat": number, "dog": 1 - number})
        Tree(tmp_path / f"{number}.h5").add("y", np.array([0, 1], kind))
    with pytest.raises(GpuslabError, match="its enum"):
        gpuslab.open(tmp_path / "*.h5")


def test_converted_codes_keep_their_names(trees, tmp_path):
    trees[0].categorical([0, 1], [10, 20]), trees[1].categorical([0, 1], [10, 30])
    assert command_line("convert", f"{trees[1].path}:/obs/kind/codes", tmp_path / "one.h5").returncode == 0
    assert list(gpuslab.open(tmp_path / "one.h5").attrs["classes"]) == ["10", "30"]
    assert command_line("convert", *paths(trees), tmp_path / "both.h5").returncode == 0
    codes = gpuslab.open(tmp_path / "both.h5")  # and no categories end to end
    assert [codes.attrs["classes"][code] for code in codes] == ["10", "20", "10", "30"]


@pytest.mark.parametrize("sparse", [False, True])
def test_anndatas_own_zarr_stores(tmp_path, sparse):
    anndata, scipy_sparse = pytest.importorskip("anndata"), pytest.importorskip("scipy.sparse")
    for name, genes in [("a", "xyz"), ("b", "xyz"), ("c", "xzy")]:
        data = anndata.AnnData(scipy_sparse.csr_matrix(X) if sparse else X)
        data.var_names, data.obs["kind"] = list(genes), [name, None] * 20
        data.obs["kind"] = data.obs["kind"].astype("category")
        data.write_zarr(tmp_path / f"{name}.zarr")
    for mark in (":/", "/"):  # by a key, and by the array's own folder
        assert_same(gpuslab.open([f"{tmp_path}/{name}.zarr{mark}X" for name in "ab"]), np.concatenate([X, X]))
        with pytest.raises(GpuslabError, match="names in var"):
            gpuslab.open([f"{tmp_path}/{name}.zarr{mark}X" for name in "ac"])
        with pytest.raises(GpuslabError, match="missing value"):
            gpuslab.open(f"{tmp_path}/a.zarr{mark}obs/kind/codes")[1]


def test_lazy_arrays_are_joined_and_not_read(tmp_path):
    np.save(tmp_path / "x.npy", X)
    a, expected = gpuslab.open(tmp_path / "x.npy"), np.concatenate([X[:10], X[30:], X[::-2]])
    joined = gpuslab.open([a[:10], a[30:], gpuslab.open(X)[::-2]])
    assert gpuslab.stats().bytes_read == 0
    for each in (joined, pickle.loads(pickle.dumps(joined))):
        assert_same(each, expected)
        assert_same(each[5:, 1], expected[5:, 1])
        assert_same(each[[35, 0, 12], ::-2], expected[[35, 0, 12], ::-2])
    rows = np.concatenate([batch for (batch,) in gpuslab.batches(joined, batch_size=7)])
    assert_same(np.sort(rows, 0), np.sort(expected, 0))
    with pytest.raises(GpuslabError, match="row shape"):
        gpuslab.open([a, a[:, :2]])


def test_a_list_loses_no_mask():
    masked, plain = np.ma.masked_equal([1.0, -9], -9), np.ma.masked_equal([3.0, 4], -9)
    for attempt in (lambda: gpuslab.open([[plain], [masked]]), lambda: gpuslab.sequences([plain, masked])):
        with pytest.raises(GpuslabError, match="lose its mask"):
            attempt()
    assert_same(gpuslab.open([plain, plain]), [[3.0, 4]] * 2)


def test_a_copy_in_another_dtype_means_the_same(trees, tmp_path):
    trees[0].add("v", np.int8([1, 100, -56]), _Unsigned="true", scale_factor=0.5)
    arguments = ["convert", trees[0].path, tmp_path / "copy.h5", "--dtype", "float32"]
    assert "wouldn't fit" in command_line(*arguments, "--no-unpack").stderr
    assert command_line(*arguments).returncode == 0
    assert_same(gpuslab.open(tmp_path / "copy.h5"), np.float32([0.5, 50, 100]))


def test_sequences_of_variable_length_notice_a_changed_file(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (2,), h5py.vlen_dtype("i4"))[:] = [np.arange(3), np.arange(5)]
    sentences = gpuslab.sequences(tmp_path / "x.h5")
    with open(tmp_path / "x.h5", "ab") as file:
        file.write(b"more")
    with pytest.raises(GpuslabError, match="changed after it was opened"):
        sentences[1]


def test_offsets_that_were_cut_off_are_refused():
    with pytest.raises(GpuslabError, match="cut off"):
        gpuslab.sequences(np.arange(300), offsets=np.uint8([0, 200, 255, 255]))
