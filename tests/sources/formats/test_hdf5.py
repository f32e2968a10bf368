"""However HDF5 stores a dataset, gpuslab gives what h5py gives, or an error."""

import bz2
import contextlib
import ctypes
import gc
import itertools
import os
import shutil
import sys
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p, h5z
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import gpuslab
from gpuslab import GpuslabError
from tests.support import PEAK_RSS, assert_same, examples, run_python, sample, wait_for_a_later_file_time

HDF5 = ctypes.PyDLL(h5p.__file__)
INDEXES = ["B-tree 1", "single", "implicit", "fixed array", "extensible array", "B-tree 2"]  # in HDF5's order
FILTERS = {
    "gzip": lambda plist: plist.set_deflate(1),
    "shuffle": lambda plist: plist.set_shuffle(),
    "fletcher32": lambda plist: plist.set_fletcher32(),
    "lzf": lambda plist: plist.set_filter(h5z.FILTER_LZF, h5z.FLAG_OPTIONAL),
    "zstd": lambda plist: plist.set_filter(hdf5plugin.ZSTD_ID, h5z.FLAG_OPTIONAL),
}
X = sample((60, 4))


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    pytest.importorskip("s3fs")
    from tests.servers import WebServer

    with WebServer(tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture(scope="module", params=["local", "remote"])
def name_of(request):
    """From a path to what gpuslab is given."""
    if request.param == "local":
        return str
    web = request.getfixturevalue("web")
    return lambda path: f"{web.url}/{path.relative_to(web.folder)}"


def create(file, shape, dtype, plist, maxshape=None):
    space = h5py.h5s.create_simple(shape, tuple(n or h5py.h5s.UNLIMITED for n in maxshape or shape))
    return h5py.Dataset(h5d.create(file.id, b"x", h5py.h5t.py_create(np.dtype(dtype), logical=True), space, plist))


def leave_edges_unfiltered(plist):
    assert HDF5.H5Pset_chunk_opts(ctypes.c_int64(plist.id), 2) >= 0


def write_drawn(path, layout, random):
    rank, plist = random.choice([1, 2, 2, 3, 4]), h5p.create(h5p.DATASET_CREATE)
    dtype = np.dtype(random.choice(["u1", "<i2", ">i4", "<f4", ">f8", "<c8", "f2"]))
    shape = tuple(random.randint(1, 9 if rank < 3 else 4) for _ in range(rank))
    maxshape = [n + random.choice([0, 0, 3]) if layout in INDEXES else n for n in shape]
    unlimited = {"B-tree 1": random.randint(0, rank), "extensible array": 1, "B-tree 2": random.randint(2, 4)}
    for axis in random.sample(range(rank), min(rank, unlimited.get(layout, 0))):
        maxshape[axis] = None
    chunks, filters = shape, []
    if layout in INDEXES:
        chunks = tuple(maxshape if layout == "single" else (random.randint(1 + (n > 4), n) for n in shape))
        shape = chunks if layout == "single" else shape
        plist.set_chunk(chunks)
        names = [*FILTERS, "gzip", "shuffle"]
        filters = [] if layout == "implicit" else list(dict.fromkeys(random.sample(names, random.randint(0, 3))))
        for name in filters:
            FILTERS[name](plist)
    elif layout == "compact":
        plist.set_layout(h5d.COMPACT)
    has_plain_edges = layout in INDEXES[1:] and random.random() < 0.4
    if has_plain_edges:
        leave_edges_unfiltered(plist)
    if random.random() < 0.5:
        plist.set_fill_value(np.array(-7 if dtype.kind == "f" else 7, dtype))
    plist.set_fill_time(random.choice([h5d.FILL_TIME_IFSET, h5d.FILL_TIME_ALLOC, h5d.FILL_TIME_NEVER]))
    times = [h5d.ALLOC_TIME_EARLY, h5d.ALLOC_TIME_LATE, h5d.ALLOC_TIME_INCR, h5d.ALLOC_TIME_INCR]
    plist.set_alloc_time(h5d.ALLOC_TIME_EARLY if layout in ("compact", "implicit") else random.choice(times))

    libver = "earliest" if layout == "B-tree 1" else "latest"
    with h5py.File(path, "w", libver=libver, userblock_size=random.choice([0, 0, 512, 2048])) as file:
        create(file, shape, dtype, plist, maxshape)
    turns = random.choice([0, 1, 1, 1, 2, 2])
    for turn in range(turns):
        with h5py.File(path, "r+", libver=libver) as file:
            dataset = file["x"]
            if turn and layout in INDEXES:
                dataset.resize([random.randint(1, most or n + 4) for n, most in zip(shape, maxshape)])
            values = sample(dataset.shape, dtype, seed=turn)
            for corner in corners(dataset.shape, chunks):
                region = tuple(slice(at, at + size) for at, size in zip(corner, chunks))
                how = random.choice(["skip", "mask", "write", "write", "write"])
                # HDF5 itself damages a masked chunk that it rewrites.
                if how == "mask" and filters and turns == 1 and values[region].shape == chunks:
                    stored, mask = values[region].tobytes(), 2 ** len(filters) - 1
                    if "gzip" in filters and random.random() < 0.5:
                        stored, mask = zlib.compress(stored), mask - 2 ** filters.index("gzip")
                    dataset.id.write_direct_chunk(corner, stored, mask)
                elif how != "skip":
                    dataset[region] = values[region]


def corners(shape, chunks):
    return itertools.product(*(range(0, n, size) for n, size in zip(shape, chunks)))


def count_absent(dataset):
    def is_absent(corner):
        with contextlib.suppress(Exception):  # h5py raises all kinds
            return not dataset.id.read_direct_chunk(corner)[1]
        return True

    return sum(map(is_absent, corners(dataset.shape, dataset.chunks)))


@pytest.mark.parametrize("layout", ["compact", "contiguous", *INDEXES])
@settings(max_examples=examples(int(os.environ.get("HDF5_EXAMPLES", 40))))
@given(random=st.randoms(use_true_random=True))
def test_any_layout_reads_as_with_h5py(tmp_path_factory, name_of, layout, random):
    try:
        write_drawn(path := tmp_path_factory.mktemp("drawn") / "x.h5", layout, random)
        with h5py.File(path, "r") as file:
            expected, absent = file["x"][...], file["x"].chunks and count_absent(file["x"])
    except OSError:  # HDF5 writes a few files that it can't read back
        reject()
    expected = expected.astype(expected.dtype.newbyteorder("="))
    rows = [random.randrange(len(expected)) for _ in range(3)]
    array = gpuslab.open(name_of(path))
    assert_same(array[rows], expected[rows])
    assert_same(array, expected)
    if name_of is str:
        assert absent in (None, gpuslab.info(str(path), stats=False).arrays[0].absent_chunks)
        with h5py.File(shutil.copy(path, path.with_name("copy.h5")), "r+") as file:
            array = gpuslab.open(file["x"])
            file["x"][0] = 99  # still in HDF5's cache
            assert_same(array, file["x"][...].astype(expected.dtype))


@pytest.mark.parametrize("maxshape", [(6, None, 4), (9, 5, None), (None, 5, 4), (6, None, None)])
def test_an_unlimited_axis_anywhere(tmp_path, name_of, maxshape):
    with h5py.File(tmp_path / "x.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=sample((6, 5, 4)), chunks=(2, 2, 3), maxshape=maxshape)
    assert_same(gpuslab.open(name_of(tmp_path / "x.h5")), sample((6, 5, 4)))


def test_edge_chunks_that_are_not_filtered(tmp_path, name_of):
    plist = h5p.create(h5p.DATASET_CREATE)
    plist.set_chunk((25, 3))
    plist.set_shuffle()
    leave_edges_unfiltered(plist)
    with h5py.File(tmp_path / "x.h5", "w", libver="latest") as file:
        create(file, X.shape, X.dtype, plist)[...] = X
    assert_same(gpuslab.open(name_of(tmp_path / "x.h5")), X)


def test_a_wrong_checksum(tmp_path, name_of):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", data=X, chunks=X.shape, fletcher32=True)
        dataset.id.write_direct_chunk((0, 0), b"oops" + dataset.id.read_direct_chunk((0, 0))[1][4:])
    with pytest.raises(GpuslabError, match="rows 0 to 59"):
        np.asarray(gpuslab.open(name_of(tmp_path / "x.h5")))


COMPRESSORS = {
    "gzip": {"compression": "gzip"},
    "gzip, checksummed": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "gzip, records": {"compression": "gzip", "dtype": [("a", "u1")]},
    "blosc": hdf5plugin.Blosc(),
    "bitshuffle": hdf5plugin.Bitshuffle(),
    "bzip2": hdf5plugin.BZip2(),
    "lz4": hdf5plugin.LZ4(),
    "zstd": hdf5plugin.Zstd(),
}


@pytest.mark.parametrize("held", [1024, 2**20])
@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_a_chunk_of_another_size_is_refused(tmp_path, name_of, compressor, held):
    options = {"dtype": "u1", **COMPRESSORS[compressor]}
    with h5py.File(tmp_path / "x.h5", "w") as file:
        other, dataset = (file.create_dataset(f"x{n}", (2 * n,), chunks=(n,), **options) for n in (held, 2048))
        other[:held], dataset[:2048] = np.ones(held, other.dtype), np.ones(2048, other.dtype)
        dataset.id.write_direct_chunk((2048,), other.id.read_direct_chunk((0,))[1])
    array = gpuslab.open(name_of(tmp_path / "x.h5"), "x2048", field="a" if "records" in compressor else None)
    assert_same(array[:2048], np.ones(2048, "u1"))
    with pytest.raises(GpuslabError, match=r"damaged: it holds .* bytes where 2,048 belong"):
        array[3000]


def test_a_chunk_is_not_inflated_far_past_its_size(tmp_path):
    # A stream may repeat a block that ends on a byte boundary.
    deflater = zlib.compressobj()
    first, block = (deflater.compress(bytes(2**20)) + deflater.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for key, options, stored in [
            ("long", {"compression": "gzip"}, first + block * 600),
            ("gzip", {"compression": "gzip"}, first + block * 60),
            ("scaled", {"compression": "gzip", "scaleoffset": 0}, first + block * 60),
            ("bzip2", hdf5plugin.BZip2(), bz2.compress(bytes(2**20))),
        ]:
            file.create_dataset(key, (512,), "u1", chunks=(512,), **options).id.write_direct_chunk((0,), stored)
    program = f"""{PEAK_RSS}
import sys, h5py, hdf5plugin, numcodecs, gpuslab
for mode in "r", "r+":
    with h5py.File(sys.argv[1], mode) as file:
        for key in file:
            array, before = gpuslab.open(file[key]), peak_rss()
            try:
                array[0]
            except gpuslab.GpuslabError as error:
                print("where 512 belong" in str(error) and peak_rss() - before < 20e6)
    del array
    import gc; gc.collect()"""
    assert run_python(program, tmp_path / "x.h5").split() == ["True"] * 8


@pytest.mark.parametrize(
    ("libver", "maxshape", "row", "absent"),
    [
        ("earliest", None, 10**12 - 1, 10**12 - 1),
        ("latest", (None, None), 10**12 - 1, 10**12 - 1),
        ("latest", (None, 4), 5, 10**12 - 1),
        ("latest", (None, 4), 4 * 10**9, None),  # HDF5 would visit every place before it
    ],
)
def test_info_on_a_vast_empty_dataset(tmp_path, libver, maxshape, row, absent):
    with h5py.File(tmp_path / "x.h5", "w", libver=libver) as file:
        file.create_dataset("x", (10**12, 4), "f4", chunks=(1, 4), maxshape=maxshape)[row] = 1
    [entry] = gpuslab.info(str(tmp_path / "x.h5"), stats=False).arrays
    assert (entry.absent_chunks, entry.error) == (absent, None)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_row_among_many_remote_chunks_needs_no_list_of_them(tmp_path, web, libver):
    data = sample((15_000, 4))
    with h5py.File(path := tmp_path / "x.h5", "w", libver=libver) as file:
        file.create_dataset("x", data=data, chunks=(1, 1), maxshape=(None, 4))
    before = web.sent
    assert_same(gpuslab.open(f"{web.url}/{path.relative_to(web.folder)}")[12_345], data[12_345])
    assert web.sent - before < path.stat().st_size / 2
    assert gc.isenabled()


def test_a_remote_link_is_not_followed_to_a_local_file(tmp_path, web, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("other.h5", "w") as other, h5py.File("x.h5", "w") as file:
        other["x"], file["x"], file["y"] = X, -X, h5py.ExternalLink("other.h5", "x")
    with pytest.raises(GpuslabError, match="is a link"):
        gpuslab.open(f"{web.url}/{tmp_path.relative_to(web.folder)}/x.h5", "y")


def write_values(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)


def write_holder(folder, kind):
    """What gpuslab is given for the values of values.h5, whose contiguous dataset is its last bytes."""
    path, values = folder / "holder.h5", str(folder / "values.h5")
    if kind.startswith("h5py"):
        return h5py.File(values, "r", driver="stdio" if "stdio" in kind else None)["x"]
    with h5py.File(path, "w") as file:
        if kind.startswith("virtual"):
            file["link"], layout = h5py.ExternalLink(values, "x"), h5py.VirtualLayout(X.shape, X.dtype)
            layout[:] = h5py.VirtualSource(*((".", "link") if "link" in kind else (values, "x")), X.shape)
            file.create_virtual_dataset("x", layout)
        elif kind == "link":
            file["x"] = h5py.ExternalLink(values, "x")
        else:
            shape, dtype = (X.shape[:1], ("f4", 4)) if "arrays" in kind else (X.shape, "f4")
            file.create_dataset("x", shape, dtype, external=[(values, os.path.getsize(values) - X.nbytes, X.nbytes)])
    return f"{path}:/x"


@pytest.mark.parametrize("change", ["replaced", "rewritten", "rewritten at the same time"])
@pytest.mark.parametrize(
    "kind", ["virtual", "virtual, by a link", "link", "external", "external, of arrays", "h5py", "h5py, stdio"]
)
def test_a_file_behind_a_dataset_changes_and_keeps_an_old_time(tmp_path, kind, change):
    path, new = tmp_path / "values.h5", tmp_path / "new.h5"
    write_values(path, X)
    write_values(new, -X)
    array, was = gpuslab.open(write_holder(tmp_path, kind)), path.stat().st_mtime_ns
    assert_same(array[:5], X[:5])
    wait_for_a_later_file_time()
    os.replace(new, path) if change == "replaced" else path.write_bytes(new.read_bytes())
    os.utime(path, ns=(was, was if change != "rewritten" else 10**18))
    with pytest.raises(GpuslabError, match="after it was opened"):
        np.asarray(array[30:])


def test_a_handle_is_watched_after_the_working_directory_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_values("x.h5", X)
    dataset = h5py.File("x.h5", "r")["x"]
    monkeypatch.chdir(sys.prefix)
    array = gpuslab.open(dataset)
    write_values(tmp_path / "new.h5", -X)
    wait_for_a_later_file_time()
    shutil.copy2(tmp_path / "new.h5", tmp_path / "x.h5")
    with pytest.raises(GpuslabError, match="after it was opened"):
        np.asarray(array)


@pytest.mark.parametrize("kind", ["path", "virtual", "link", "h5py"])
def test_a_rewritten_file_is_not_read_with_what_hdf5_remembers_of_it(tmp_path, kind):
    path = tmp_path / "values.h5"
    write_values(path, X)
    with h5py.File(tmp_path / "new.h5", "w") as file:
        file["first"], file["x"] = X * 2, -X
    name = path if kind == "path" else write_holder(tmp_path, kind)
    old = gpuslab.open(name)
    assert_same(old, X)
    wait_for_a_later_file_time()
    shutil.copy2(tmp_path / "new.h5", path)
    if kind != "path":
        with pytest.raises(GpuslabError, match="Delete the arrays"):
            gpuslab.open(name)
        del old
        name = path if kind == "h5py" else name
        gc.collect()
    assert_same(gpuslab.open(name, "x" if name == path else None), -X)


@pytest.mark.parametrize("kind", ["virtual", "link", "external"])
def test_a_file_behind_a_shard_changes_while_the_shard_is_closed(tmp_path, kind):
    write_values(tmp_path / "values.h5", X)
    write_values(tmp_path / "new.h5", -X)
    others = [shutil.copy(tmp_path / "values.h5", tmp_path / f"{number}.h5") for number in range(70)]
    array = gpuslab.open([others[0], write_holder(tmp_path, kind)[:-3], *others[1:]], "x")
    os.replace(tmp_path / "new.h5", tmp_path / "values.h5")
    with pytest.raises(GpuslabError, match="after it was opened"):
        array[len(X)]
