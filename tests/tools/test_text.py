"""Vectors of text: opened, converted and saved. NumPy's array of str is the oracle."""

import os
import pickle

import h5py
import numpy as np
import pytest
import zarr
from PIL import Image

import gpuslab
from tests.support import assert_same, run_python, sample, wait_for_a_later_file_time
from tests.support.converting import converted

NAMES = np.array([f"{'é猫' * (n % 4)}/{n}.jpg" if n % 9 else "" for n in range(5000)], object)
NUMBERS = np.arange(len(NAMES))


def in_hdf5(folder, values, **options):
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("names", data=values, **options)
        file["n"] = NUMBERS
    return f"{folder}/x.h5"


def in_zarr(folder, dtype, **options):
    group = zarr.open_group(str(folder / "x.zarr"), mode="w")
    create = group.create_array if zarr.__version__ >= "3" else group.create_dataset
    create("names", shape=NAMES.shape, chunks=(700,), dtype=dtype, **options)[:] = NAMES
    group["n"] = NUMBERS
    return f"{folder}/x.zarr"


def in_npz(folder, save):
    save(folder / "x.npz", names=NAMES.astype(str), n=NUMBERS)
    return f"{folder}/x.npz"


FILES = {
    "hdf5": lambda folder: in_hdf5(folder, NAMES, dtype=h5py.string_dtype()),
    "hdf5 bytes": lambda folder: in_hdf5(folder, np.char.encode(NAMES.astype(str)), chunks=(300,), compression="gzip"),
    "zarr": lambda folder: in_zarr(folder, str),
    "zarr fixed": lambda folder: in_zarr(folder, "U20"),
    "npz": lambda folder: in_npz(folder, np.savez),
    "compressed npz": lambda folder: in_npz(folder, np.savez_compressed),
}


@pytest.mark.parametrize("kind", FILES)
def test_text_is_indexed_as_numpy_does(tmp_path, kind):
    path = FILES[kind](tmp_path)
    names = gpuslab.open(f"{path}:/names")
    for index in [
        slice(None),
        slice(4500, 10, -7),
        slice(0),
        [4999, 0, -2, 0],
        [],
        NUMBERS % 700 == 1,
        np.eye(2, dtype=int),
    ]:
        assert np.asarray(names[index]).tolist() == NAMES[index].tolist()
    assert (names[-1], names[10:][::2][3], names.shape) == (NAMES[-1], NAMES[16], NAMES.shape)
    assert list(pickle.loads(pickle.dumps(names.subset([7, 3])))) == list(NAMES[[7, 3]])
    assert list(gpuslab.open([path, path], "names")[4998:5002]) == [*NAMES[-2:], *NAMES[:2]]
    with pytest.raises(IndexError):
        names[5000]
    with pytest.raises(TypeError):
        gpuslab.batches(names, batch_size=2)
    assert_same(np.asarray(gpuslab.open(path)), NUMBERS)
    assert [(each.key, each.shape, each.error) for each in gpuslab.info(path).arrays] == [
        ("n", NAMES.shape, None),
        ("names", NAMES.shape, None),
    ]


@pytest.mark.parametrize(("kind", "name"), [("hdf5", "out.zarr"), ("zarr", "out.h5"), ("npz", "out.h5")])
def test_convert_shuffles_text_with_its_rows(tmp_path, kind, name):
    assert converted(FILES[kind](tmp_path), tmp_path / name, shuffle=3, compression="gzip").not_carried == []
    order = np.asarray(gpuslab.open(tmp_path / name, "n"))
    if name == "out.h5":
        with h5py.File(tmp_path / name) as file:
            theirs = [each.decode() if isinstance(each, bytes) else each for each in file["names"]]
    else:
        theirs = zarr.open(str(tmp_path / name), mode="r")["names"][:].tolist()
    assert theirs == list(NAMES[order]) != list(NAMES)


def test_convert_says_what_text_it_cannot_hold(tmp_path):
    np.savez(tmp_path / "x.npz", x=NUMBERS, kinds=["b", "a", "c"], odd=["a\0b"], table=[["a"]])
    report = converted(tmp_path / "x.npz", tmp_path / "x.h5", shuffle=0)
    assert sorted(each.partition(":")[0] for each in report.not_carried) == ["odd", "table"]
    assert list(gpuslab.open(tmp_path / "x.h5", "kinds")) == ["b", "a", "c"]
    assert converted(tmp_path / "x.h5", tmp_path / "x.npy").not_carried[0].startswith("kinds: it is text")
    converted(f"{tmp_path}/x.h5:/kinds", tmp_path / "kinds.npy")
    assert np.load(tmp_path / "kinds.npy").tolist() == ["b", "a", "c"]


def test_pickled_text_is_never_loaded(tmp_path):
    np.savez(tmp_path / "x.npz", x=NUMBERS, names=NAMES)
    with pytest.raises(gpuslab.GpuslabError, match="never"):
        gpuslab.open(tmp_path / "x.npz", "names")


@pytest.mark.parametrize("name", ["x.h5", "x.zarr"])
def test_text_that_was_replaced_is_an_error(tmp_path, name):
    gpuslab.save(tmp_path / name, ["a", "b"])
    names = gpuslab.open(tmp_path / name)
    wait_for_a_later_file_time()
    gpuslab.save(tmp_path / name, ["c", "d"], force=True)
    with pytest.raises(OSError, match="replaced"):
        names[0]


@pytest.mark.parametrize("name", ["out.h5", "out.zarr"])
@pytest.mark.parametrize("folders", [["cat/", "dög/deep/"], [""]], ids=["classes", "flat"])
def test_names_lead_back_to_the_images(tmp_path, name, folders):
    stems = ["plain", "猫 🐈", os.fsdecode(b"odd\xff\xfe"), "l" * 250, "line\nbreak", " e\u0301 "]
    paths = [f"{folder}{stem}.png" for folder in folders for stem in stems]
    for shade, path in enumerate(paths):
        (tmp_path / "photos" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), (shade,) * 3).save(tmp_path / "photos" / path)
    (tmp_path / "photos" / folders[0] / "broken.png").write_text("no image")
    converted(f"{tmp_path}/photos/", tmp_path / name, shuffle=1, skip_unreadable=True)
    converted(tmp_path / name, tmp_path / f"again-{name}", shuffle=2)
    for result in (tmp_path / name, tmp_path / f"again-{name}"):
        shades = gpuslab.open(result, "images" if folders[0] else None)[:, 0, 0, 0]
        assert list(gpuslab.open(result, "names")) == [paths[shade] for shade in shades]
        assert len(shades) == len(paths)


@pytest.mark.parametrize("name", ["out.h5", "out.zarr", "out.h5:/test"])
def test_save_of_stored_arrays(tmp_path, name):
    path, x = FILES["hdf5"](tmp_path), sample((len(NAMES), 3))
    arrays = {"x": x, "n": gpuslab.open(path), "names": gpuslab.open(path, "names"), "list": list(NAMES)}
    gpuslab.save(tmp_path / name, {key: each[::-2] for key, each in arrays.items()}, chunk_rows=999)
    for key, expected in {"x": x, "n": NUMBERS, "names": NAMES, "list": NAMES}.items():
        found = gpuslab.open(f"{tmp_path / name}{'/' if ':' in name else ':/'}{key}")
        assert np.asarray(found).tolist() == expected[::-2].tolist()
    gpuslab.save(tmp_path / f"none-{name}", {key: each[:0] for key, each in arrays.items()})
    assert {each.shape[0] for each in gpuslab.info(tmp_path / f"none-{name}").arrays} == {0}


@pytest.mark.parametrize("values", [["b", "a", "b"], [7, 3, 7]])
def test_save_of_a_categorical_column(tmp_path, values):
    gpuslab.save(tmp_path / "x.npy", pytest.importorskip("pandas").Series(values, dtype="category"))
    assert np.load(tmp_path / "x.npy").tolist() == values


def test_save_needs_no_framework(tmp_path):
    program = """import sys, numpy, gpuslab
gpuslab.save(sys.argv[1], numpy.array(["a", "bé"]))
print(numpy.load(sys.argv[1]).tolist() == ["a", "bé"], {"theano", "pytensor", "aesara"} & set(sys.modules))"""
    assert run_python(program, tmp_path / "x.npy").split() == ["True", "set()"]


def test_save_refuses_before_it_writes(tmp_path):
    path = FILES["hdf5"](tmp_path)
    np.save(tmp_path / "n.npy", NUMBERS)
    before, mapped = sorted(tmp_path.iterdir()), np.load(tmp_path / "n.npy", mmap_mode="r")
    for name, outputs, force, words in [
        ("x.h5", NUMBERS, False, "exists"),
        ("x.h5", gpuslab.open(path, "names"), True, "is the source"),
        ("x.h5", gpuslab.windows(gpuslab.open(path), 3), True, "is the source"),
        ("n.npy", mapped[5:], True, "is the source"),
        ("a.h5", {"a": NUMBERS, "b": NAMES[1:]}, False, "'a' has 5,000, the output 'b' has 4,999"),
        ("a.npy", {"a": NUMBERS, "b": NUMBERS}, False, "one array"),
        ("a.h5", {"a": NUMBERS, "a/b": NUMBERS}, False, "can't lie in"),
        ("a.h5", {}, False, "needs a name"),
        ("a.h5", ["a", None], False, "neither"),
        ("a.h5", {"a": NUMBERS, "accuracy": 0.9}, False, "'accuracy' is a single value"),
        ("a.h5", np.ma.array(["a", "b"], mask=[0, 1]), False, "lose its mask"),
        ("a.h5", ["a\0b"], False, "NUL"),
    ]:
        with pytest.raises(gpuslab.GpuslabError, match=words):
            gpuslab.save(tmp_path / name, outputs, force=force)
    assert sorted(tmp_path.iterdir()) == before
