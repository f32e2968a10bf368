"""Windows equal NumPy's `sliding_window_view`, and a shuffle of them follows the storage."""

import os
import pickle
import resource

import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuslab
from gpuslab import GpuslabError
from tests.support import (
    FORMATS,
    Spent,
    assert_same,
    examples,
    run_python,
    sample,
    write_hdf5,
    write_npy,
    write_shards,
    write_zarr2,
)
from tests.support.epochs import checked_epoch
from tests.support.windowings import VOLUME, by_numpy, slices_of, windowings


@pytest.mark.filterwarnings("ignore::gpuslab.GpuslabWarning")  # of writable chunks
@pytest.mark.parametrize("name", FORMATS)
def test_any_windows_of_any_format(tmp_path, name):
    source = FORMATS[name](tmp_path, VOLUME)

    @settings(max_examples=examples(24))
    @given(windowings(), st.data())
    def check(how, data):
        windows, expected = gpuslab.windows(source, **how), by_numpy(VOLUME, **how)
        assert_same(windows, expected)
        index = slices_of(data.draw, expected.shape)
        windows, expected = windows[index], expected[index]
        assert_same(windows, expected)
        if expected.size:
            rows = data.draw(st.lists(st.integers(0, len(expected) - 1), max_size=9))
            assert_same(windows[rows], expected[rows])
            sizes = data.draw(st.sampled_from([{}, {"block_rows": 5, "window_rows": 40}, {"shuffle": False}]))
            served = checked_epoch(windows, expected, batch_size=17, **sizes)
            assert sorted(served) == list(range(len(expected)))

    check()


@pytest.mark.parametrize("name", ["ndarray", "memmap", "npy", "npy, Fortran order", "hdf5, chunked", "shards"])
def test_large_windows(tmp_path, name):
    volume = sample((70, 80, 90))
    source = FORMATS[name](tmp_path, volume)
    for how in [{"size": 12}, {"size": (40, 40, 44), "step": 13}, {"size": 30, "step": 4, "axis": 2}]:
        checked_epoch(gpuslab.windows(source, **how), by_numpy(volume, **how), batch_size=5)


@pytest.mark.parametrize("name", ["ndarray", "npy", "zarr 2"])
def test_listed_corners_and_sources_of_different_sizes(tmp_path, name):
    arrays = [sample(shape, seed=k) for k, shape in enumerate([(9, 2, 14), (3, 2, 20), (12, 2, 5), (4, 2, 6)])]
    sources = [FORMATS[name](tmp_path_for(tmp_path, k), array) for k, array in enumerate(arrays)]
    how = {"size": (5, 4), "axis": (2, 0)}
    expected = np.concatenate([by_numpy(array, step=2, **how) for array in arrays])
    checked_epoch(gpuslab.windows(sources, step=2, **how), expected, batch_size=4, block_rows=3, window_rows=9)

    corners = [[[9, 5], [0, 0], [9, 5], [3, 1]], [], np.array([[0, 8]], "u1"), [[1, 0]]]
    expected = np.stack([a[z : z + 4, :, x : x + 5] for a, listed in zip(arrays, corners) for x, z in listed])
    assert_same(gpuslab.windows(sources, at=corners, **how), expected)
    checked_epoch(gpuslab.windows(sources, at=corners, **how)[::-1], expected[::-1], batch_size=4)
    assert_same(gpuslab.windows(sources[0], 3, at=[6, 0]), [arrays[0][6:], arrays[0][:3]])


def tmp_path_for(folder, number):
    (folder / str(number)).mkdir()
    return folder / str(number)


def test_a_list_is_several_sources_and_a_folder_is_one(tmp_path):
    series = np.arange(12)
    folder = write_shards(tmp_path, series)
    assert_same(gpuslab.windows(folder, 3), by_numpy(series, 3))
    assert gpuslab.windows([folder / "part1.npy", folder / "part10.npy"], 4)[:, 0].tolist() == [0, 6, 7, 8]
    assert gpuslab.windows([[1, 2, 3], [4], [5, 6]], 2).tolist() == [[1, 2], [2, 3], [5, 6]]
    assert gpuslab.windows([1, 2, 3], 2).tolist() == [[1, 2], [2, 3]]


def test_more_files_than_may_be_open(tmp_path):
    for number in range(150):
        np.save(tmp_path / f"{number:03}.npy", np.arange(3) + 10 * number)
    program = """
        import glob, pickle, resource, sys, numpy as np, gpuslab
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        paths = sorted(glob.glob(sys.argv[1] + "/*.npy"))
        windows = pickle.loads(pickle.dumps(gpuslab.windows(paths, 2)))
        print(sum(int(x.sum()) for x, in gpuslab.batches(windows, batch_size=32)))
        np.save(paths[70], np.zeros(3, int))
        try:
            windows[:].copy()
        except gpuslab.GpuslabError as error:
            print(error)
    """
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[1] >= 64
    total, error = run_python(program, tmp_path).splitlines()
    assert int(total) == sum(4 + 40 * number for number in range(150))
    assert "070.npy changed" in error


def test_dtypes_windows_of_windows_and_pickles(tmp_path):
    path = write_hdf5(tmp_path, VOLUME.astype("u1"), chunks=(4, 9, 7))
    expected = by_numpy(VOLUME, 5, 2)
    for windows in [
        gpuslab.windows(gpuslab.open(path, dtype="f4"), 5, 2),
        gpuslab.open(gpuslab.windows(path, 5, 2), dtype="f4"),
        gpuslab.open(gpuslab.windows(write_npy(tmp_path, VOLUME.astype("f8")), 5, 2), dtype="f4"),
        gpuslab.windows(gpuslab.open(tmp_path / "data.npy", dtype="f4"), 5, 2),
    ]:
        pickled = pickle.dumps(windows)
        assert len(pickled) < 3000
        checked_epoch(pickle.loads(pickled), expected, batch_size=3)
    assert_same(gpuslab.windows(windows, (2, 3), axis=(0, 2)), by_numpy(expected, (2, 3), axis=(0, 2)))
    with pytest.raises(ValueError, match="uint8 can't hold"):
        gpuslab.open(gpuslab.windows(np.arange(300), 4), dtype="u1")[[0, 290]]


def test_windows_behind_a_url(tmp_path):
    pytest.importorskip("s3fs")
    from tests import servers

    paths = write_npy(tmp_path, VOLUME), write_zarr2(tmp_path, VOLUME, chunks=(5, 4, 14))
    with servers.WebServer(tmp_path) as server:
        for path in paths:
            windows = gpuslab.windows(f"{server.url}/{path.name}", (6, 4), step=3)
            checked_epoch(windows, by_numpy(VOLUME, (6, 4), 3), batch_size=4)


def test_a_trillion_windows_cost_nothing(tmp_path):
    with h5py.File(tmp_path / "vast.h5", "w") as file:
        file.create_dataset("x", (10_063,) * 3, "u1", chunks=(64,) * 3)[-1, -1, -2:] = [7, 9]
    windows = gpuslab.windows(tmp_path / "vast.h5", (64,) * 3)
    assert len(windows) == 10**12
    assert windows[-1][-1, -1, -3:].tolist() == [0, 7, 9]
    assert next(iter(gpuslab.batches(windows, batch_size=2)))[0].shape == (2, 64, 64, 64)


@pytest.mark.parametrize("chunk", [1, 24, 50])
def test_a_shuffled_epoch_decodes_little_more_than_the_array(tmp_path, chunk):
    field = np.zeros((3000, 32, 256), "f4")  # 94 MiB, which is more than a shuffle's window
    field[:, 0, 0] = np.arange(len(field))
    windows = gpuslab.windows(gpuslab.open(write_zarr2(tmp_path, field, chunks=(chunk, 32, 256)))[5:], 24)
    spent, spreads = Spent(), []
    for (values,) in gpuslab.batches(windows, batch_size=32, drop_last=True):
        assert (values[:, :, 0, 0] == values[:, :1, 0, 0] + np.arange(24)).all()
        spreads.append(values[:, 0, 0, 0].std())
    assert spent.bytes_read < 1.5 * field.nbytes
    assert np.mean(spreads) > 0.9 * field[:, 0, 0].std()


@pytest.mark.parametrize("how", ["listed", "grid", "drawn"])
def test_neighbouring_crops_share_their_chunks(tmp_path, how):
    volume = np.zeros((256, 320, 320), "f4")  # 100 MiB
    volume[:, :, 0] = 1
    path, size = write_zarr2(tmp_path, volume, chunks=(32, 32, 32)), (32, 32, 32)
    corners = np.random.RandomState(0).randint(0, np.subtract(volume.shape, 31), (2500, 3))
    options = {"listed": {"at": corners}, "grid": {"step": 20}, "drawn": {}}[how]
    windows, spent = gpuslab.windows(path, size, **options), Spent()
    served = sum(len(x) for (x,) in gpuslab.batches(windows, batch_size=8, epoch_size=2500 if how == "drawn" else None))
    assert spent.bytes_read < 2 * served * 32**3 * 4  # a crop alone lies in eight chunks


def test_the_order_is_kept_and_resumes_in_another_format(tmp_path):
    def feed(source, **options):
        return gpuslab.batches(np.arange(1320), source, batch_size=4, seed=3, **options)

    first = feed(gpuslab.windows(FORMATS["zarr 2"](tmp_path, VOLUME), (4, 4, 4)), block_rows=30, window_rows=200)
    assert next(first.steps(1))[0].tolist() == [696, 897, 963, 619]
    state = first.state_dict()
    second = feed(gpuslab.windows(VOLUME, (4, 4, 4)))
    second.load_state_dict(state)
    for ours, theirs in zip(first.steps(400), second.steps(400)):
        assert_same(ours[1], theirs[1])
    with pytest.raises(ValueError, match="window_places"):
        feed(by_numpy(VOLUME, (4, 4, 4))).load_state_dict(state)


@pytest.mark.parametrize(
    ("shape", "chunks", "how", "options", "expected"),
    [
        ((8760, 121, 240), (24, 121, 240), {"size": 24}, {}, (72, 0, 1313)),
        ((8760, 64, 128), (1, 64, 128), {"size": 24, "step": 6}, {}, (9, 0, 767)),
        ((10**9,), (10**6,), {"size": 1024}, {"epoch_size": 10**6}, (3000000, 0, 50314)),
        ((640,) * 3, (64,) * 3, {"size": (64,) * 3, "step": 32}, {}, (43, 0, 587)),
        ((640,) * 3, (64,) * 3, {"size": (64,) * 3}, {"epoch_size": 4000}, (1306282, 0, 221)),
    ],
)
def test_the_default_sizes_are_kept(tmp_path, shape, chunks, how, options, expected):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", shape, "f4", chunks=chunks, compression=1)
    feed = gpuslab.batches(gpuslab.windows(tmp_path / "x.h5", **how), batch_size=8, **options)
    assert tuple(feed._sampler.order.blocking) == expected


def test_closing_reads_nothing_and_the_state_stays(tmp_path):
    windows = gpuslab.windows([write_npy(tmp_path, VOLUME)] * 2, 4)[3:, :, 1]
    state, spent = gpuslab.batches(windows, batch_size=4).state_dict(), Spent()
    with gpuslab.batches(windows, batch_size=4) as feed:
        pass
    assert spent.bytes_read == 0
    assert pickle.loads(pickle.dumps(feed)).state_dict() == state


def test_a_series_of_large_fields_warns_of_its_mix(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (8760, 181, 360), "f4", chunks=(24, 181, 360), compression=1)
    with pytest.warns(gpuslab.GpuslabWarning, match="window_rows=2304"):
        gpuslab.batches(gpuslab.windows(tmp_path / "x.h5", 24), batch_size=8)
    gpuslab.runtime.renew()
    gpuslab.batches(gpuslab.windows(tmp_path / "x.h5", 24), batch_size=8, window_rows=2304)


def test_large_chunks_in_stored_order(tmp_path):
    gpuslab.configure(host_memory="16MiB")
    field = sample((1500, 1024))
    windows, spent = gpuslab.windows(write_zarr2(tmp_path, field, chunks=(750, 256)), 24), Spent()
    checked_epoch(windows, by_numpy(field, 24), batch_size=8, shuffle=False)
    assert spent.bytes_read < 2.1 * field.nbytes
    with pytest.warns(gpuslab.GpuslabWarning, match="decodes each chunk many times"):
        assert windows[:40].max() == field[:63].max()


@pytest.mark.parametrize("mode", ["r", "r+", None])
def test_short_windows_of_a_flat_file_through_a_cast(tmp_path, mode):
    series = sample((300, 2), "f8")
    path = write_npy(tmp_path, series)
    source = gpuslab.open(np.load(path, mmap_mode=mode) if mode else path, dtype="f4")
    for index in np.s_[:, ::-1]:
        windows, expected = gpuslab.windows(source[index], 48), by_numpy(series[index], 48).astype("f4")
        checked_epoch(windows, expected, batch_size=16)
        checked_epoch(windows[:, ::-5, 1], expected[:, ::-5, 1], batch_size=16)


def test_rows_that_the_shuffle_has_no_room_for_are_read_later(tmp_path):
    gpuslab.configure(host_memory="1MiB")
    field = sample((900, 500))
    windows = gpuslab.windows(write_zarr2(tmp_path, field, chunks=(10, 500)), 8)
    checked_epoch(windows, by_numpy(field, 8), batch_size=8, rows=np.r_[:100, 100:893:5])


@pytest.mark.parametrize("name", ["ndarray", "writable h5py dataset", "zarr"])
def test_a_change_of_the_source_shows(tmp_path, name):
    array = sample((60, 3))
    source = zarr.array(array, chunks=(7, 3)) if name == "zarr" else FORMATS[name](tmp_path, array)
    windows = gpuslab.windows([array[:9].copy(), source], 4)[6:]
    for rows, values in gpuslab.batches(np.arange(57), windows, batch_size=5):
        assert_same(values, by_numpy(array, 4)[rows])
        source[...] = array = array + 1


def test_a_file_that_is_rewritten_or_open_for_writing(tmp_path):
    path = write_npy(tmp_path, VOLUME)
    sources = [gpuslab.windows(each, (4, 4)) for each in (path, np.load(path, mmap_mode="r"))]
    with open(path, "r+b"):  # so it can't be leased
        for windows in sources:
            assert_same(windows, by_numpy(VOLUME, (4, 4)))
    os.truncate(path, 200)
    for windows in sources:
        with pytest.raises(GpuslabError, match="truncated"):
            windows[[-1, 3]]


def test_a_truncation_during_an_epoch_is_an_error_and_no_crash(tmp_path):
    program = """
        import os, sys, threading, numpy as np, gpuslab
        for attempt in range(8):
            np.save(sys.argv[1], np.ones((128, 128, 128), "f4"))
            windows = gpuslab.windows(sys.argv[1], (64, 64, 64))
            try:
                for number, (x,) in enumerate(gpuslab.batches(windows, batch_size=8)):
                    if number == attempt:
                        threading.Thread(target=os.truncate, args=(sys.argv[1], 0)).start()
                    assert x[:, -1, -1, -1].all()
            except gpuslab.GpuslabError as error:
                print("truncated" in str(error))
    """
    assert run_python(program, tmp_path / "volume.npy").split() == ["True"] * 8


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (VOLUME, {"size": 24}, "doesn't fit"),
        (VOLUME, {"size": 0}, "whole number from 1"),
        (VOLUME, {"size": 2.0}, "whole number"),
        (VOLUME, {"size": ()}, "one or more"),
        (VOLUME, {"size": (2,) * 4}, "different axes"),
        (VOLUME, {"size": 2, "step": -1}, "whole number from 1"),
        (VOLUME, {"size": (2, 2), "step": (1, 2, 3)}, "one for each"),
        (VOLUME, {"size": (2, 2), "axis": 1}, "an axis for each"),
        (VOLUME, {"size": (2, 2), "axis": (2, -1)}, "different axes"),
        (VOLUME, {"size": 2, "axis": -4}, "axis=-4"),
        (VOLUME, {"size": 2, "at": [22]}, "from 0 to \\(21,\\)"),
        (VOLUME, {"size": 2, "at": [-1]}, "doesn't lie within"),
        (VOLUME, {"size": 2, "at": [0.5]}, "integers"),
        (VOLUME, {"size": (2, 2), "at": [1, 2]}, "shape \\(n, 2\\)"),
        (VOLUME, {"size": 2, "at": [0], "step": 2}, "Leave step= out"),
        ([VOLUME, VOLUME], {"size": 2, "at": [0, 1, 2]}, "each of these 2"),
        ([VOLUME, VOLUME[:, 1:]], {"size": 2}, "windowed axes only"),
        ([VOLUME, VOLUME.astype("f8")], {"size": 2}, "another dtype"),
        ([], {"size": 2}, "empty"),
    ],
)
def test_refusals(source, options, message):
    with pytest.raises(GpuslabError, match=message):
        gpuslab.windows(source, **options)


def test_a_stored_feed_of_windows_names_the_column_of_plain_rows_and_goes_on():
    series = np.arange(40)
    feed = gpuslab.batches(gpuslab.windows(series, 3), batch_size=38, shuffle=False)
    stored = pickle.dumps(feed, protocol=0).replace(b"column_of", b"DenseColumn")
    assert b"DenseColumn" in stored
    ((batch,),) = pickle.loads(stored)
    np.testing.assert_array_equal(batch, np.lib.stride_tricks.sliding_window_view(series, 3))
