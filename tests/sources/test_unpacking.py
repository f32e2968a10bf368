"""Packed and missing values. The oracles are netCDF4 and xarray."""

import json
import pickle

import h5py
import numpy as np
import pytest
import zarr
from click.testing import CliRunner

import gpuslab
from gpuslab import GpuslabError
from gpuslab.cli import data as commands
from tests.support import Spent, assert_same

xarray = pytest.importorskip("xarray")

F4, F8 = np.float32, np.float64
PACKED = {"scale_factor": F4(0.01), "add_offset": F4(273.15), "_FillValue": np.int16(-7)}
pytestmark = pytest.mark.filterwarnings("ignore:.*onsolidated metadata")


@pytest.fixture
def netcdf4():
    return pytest.importorskip("netCDF4")


def stored(dtype, shape=(23, 5, 4)):
    """Spread over the dtype's range, with -7 and 100 among them, and no default fill value."""
    random = np.random.RandomState(0)
    if np.dtype(dtype).kind == "f":
        values = random.normal(0, 300, shape).astype(dtype)
    else:
        values = random.randint(np.iinfo(dtype).min + 3, np.iinfo(dtype).max - 1, shape, np.dtype(dtype).name)
    values.flat[::7], values.flat[3::11] = np.array(-7).astype(dtype), 100
    return values.astype(dtype)


def write_netcdf(netcdf4, path, values, attributes, **options):
    attributes = dict(attributes)
    with netcdf4.Dataset(path, "w") as file:
        names = [file.createDimension(f"d{axis}", length).name for axis, length in enumerate(values.shape)]
        options.update(fill_value=attributes.pop("_FillValue", None), endian={">": "big"}.get(values.dtype.byteorder))
        variable = file.createVariable("v", values.dtype, names, **{**options, "endian": options["endian"] or "native"})
        variable[:] = values
        variable.setncatts(attributes)
    return path


def write_hdf5(path, values, attributes, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("v", data=values, **options).attrs.update(attributes)
    return path


def by_netcdf4(netcdf4, path):
    with netcdf4.Dataset(path) as file:
        values = file["v"][:]
    return np.ma.filled(values.astype(np.promote_types(values.dtype, F4)), np.nan)


def by_xarray(values, attributes):
    dimensions = [f"d{axis}" for axis in range(values.ndim)]
    return xarray.decode_cf(xarray.Dataset({"v": (dimensions, values, dict(attributes))}))["v"].values


def unpacked(*arguments, **options):
    return gpuslab.open(*arguments, unpack=True, **options)


def command(name, *arguments):
    done = CliRunner().invoke(getattr(commands, name), [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


CASES = [
    ("both", "i2", PACKED),
    ("both", ">i2", PACKED),
    ("both", "i2", {"scale_factor": -0.0017, "add_offset": 251.3, "_FillValue": np.int16(-7), "missing_value": -7}),
    ("both", "i2", {"scale_factor": 1.0, "add_offset": 0.0}),
    ("both", "u1", {"scale_factor": F4(0.4), "_FillValue": np.uint8(100)}),
    ("both", "u2", {"add_offset": 0.1}),
    ("both", "i1", {"_Unsigned": "true", "_FillValue": np.int8(-7), "scale_factor": F4(0.3)}),
    ("both", "i2", {**PACKED, "_Unsigned": "true"}),
    ("both", "i4", {"_Unsigned": "true", "_FillValue": np.int32(-7), "scale_factor": 1e-7}),
    ("both", ">i4", {**PACKED, "_FillValue": np.int32(-7)}),
    ("both", "i8", {"scale_factor": 1e-9, "missing_value": 100}),
    ("both", "i2", {"_FillValue": np.int16(-7)}),
    ("both", "i4", {"missing_value": np.int32(100)}),
    ("both", "f4", {**PACKED, "_FillValue": F4(-7)}),
    ("both", ">f8", {"_FillValue": -7.0}),
    ("both", "f4", {}),
    ("netCDF4", "f4", {"missing_value": F4([-7, 100]), "valid_min": F4(-200.5)}),
    ("netCDF4", "i2", {**PACKED, "valid_range": np.int16([-100, 20_000])}),
    ("netCDF4", "i1", {"_Unsigned": "true", "_FillValue": np.int8(-7), "valid_range": np.int8([3, -56])}),
    ("netCDF4", "u4", {"valid_max": np.uint32(3 * 10**9)}),
    ("netCDF4", "i2", {"add_offset": F4(0.1)}),
    ("netCDF4", "i4", {"scale_factor": F4(0.1)}),
    ("netCDF4", "f8", {"scale_factor": F4(0.1)}),
    ("netCDF4", "i2", {}),
    ("xarray", "i2", {"scale_factor": F4(0.1), "add_offset": 0.1}),
    ("xarray", "f4", {"scale_factor": 0.1}),
    ("xarray", "u1", {"_Unsigned": "false", "scale_factor": 0.1}),
    ("xarray", "f4", {"missing_value": 100.000001}),
]


@pytest.mark.parametrize(("oracle", "dtype", "attributes"), CASES, ids=[" ".join([a, b, *c]) for a, b, c in CASES])
def test_values_are_the_oracles_bit_for_bit(netcdf4, tmp_path, oracle, dtype, attributes):
    values = stored(dtype)
    paths = [
        write_netcdf(netcdf4, tmp_path / "flat.nc", values, attributes),
        write_netcdf(netcdf4, tmp_path / "chunked.nc", values, attributes, chunksizes=(4, 5, 4), zlib=True),
        write_hdf5(tmp_path / "flat.h5", values, attributes),
        write_hdf5(tmp_path / "chunked.h5", values, attributes, chunks=(4, 2, 3), compression="lzf"),
    ]
    expected = [by_netcdf4(netcdf4, paths[0])] if oracle != "xarray" else []
    expected += [xarray.load_dataarray(paths[0]).values] if oracle != "netCDF4" else []
    for path in paths:
        for each in expected:
            each = each.astype(each.dtype.name)
            assert_same(unpacked(path), each)
            assert np.asarray(unpacked(path)).tobytes() == each.tobytes()


@pytest.mark.parametrize("format", [2, 3] if zarr.__version__ >= "3" else [2])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": F4(0.01), "add_offset": F4(3), "_FillValue": -9999},
        {"dtype": "u1", "scale_factor": 0.5, "_FillValue": 0},
        {"dtype": "i2", "_FillValue": 0},
        {"dtype": "i1", "_Unsigned": "true", "scale_factor": 0.5, "_FillValue": -1},
        {"dtype": "f4", "_FillValue": -9999.9},
        {"dtype": "f4"},
    ],
    ids=str,
)
def test_zarr_as_xarray_writes_it(tmp_path, format, encoding):
    values = np.random.RandomState(0).uniform(1, 120, (9, 4))
    values[2:5] = np.nan
    dataset, path = xarray.Dataset({"v": (("t", "x"), values)}), tmp_path / "x.zarr"
    dataset["v"].encoding = {**encoding, "chunks": (2, 3)}
    dataset.to_zarr(path, **({"zarr_format": format} if zarr.__version__ >= "3" else {}))
    expected = xarray.open_zarr(path, chunks=None)["v"].values
    assert np.isnan(expected).sum() == 12
    if format == 2 and encoding.get("_FillValue") == 0:  # which can't be told from Zarr's default
        expected = np.nan_to_num(expected)
    assert_same(unpacked(path), expected)
    assert_same(unpacked(zarr.open_group(str(path), mode="r")["v"]), expected)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "u4", "i8", "u1"])
def test_what_was_never_written_is_nan(netcdf4, tmp_path, dtype):
    with netcdf4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("t", None)
        file.createVariable("long", "i2", ("t",))[:9] = 1
        variable = file.createVariable("v", dtype, ("t",), chunksizes=(2,))
        variable[0], variable[6] = 5, 6
    expected = by_netcdf4(netcdf4, tmp_path / "x.nc")
    assert np.isnan(expected).sum() == 7
    assert_same(unpacked(tmp_path / "x.nc", "v"), expected)


@pytest.mark.parametrize(
    ("values", "attributes"),
    [
        (np.uint8([0, 255]), {"scale_factor": F4(2)}),
        (np.int16([0, -32767]), {"scale_factor": 2.0, "_Unsigned": "true"}),
    ],
)
def test_the_default_fill_value_is_a_value_where_the_whole_range_is_used(netcdf4, tmp_path, values, attributes):
    assert_same(unpacked(write_netcdf(netcdf4, tmp_path / "x.nc", values, attributes)), by_xarray(values, attributes))


def test_absent_chunks(tmp_path):
    array = zarr.open_array(str(tmp_path / "x.zarr"), mode="w", shape=(5, 2), chunks=(2, 2), dtype="i2", fill_value=-1)
    array[:2], array.attrs["scale_factor"] = 3, 0.5
    assert_same(unpacked(tmp_path / "x.zarr"), [[1.5] * 2] * 2 + [[np.nan] * 2] * 3)
    with pytest.raises(GpuslabError, match="absent"):
        np.asarray(unpacked(tmp_path / "x.zarr", strict=True))


def test_bounds_that_are_floats(tmp_path):
    values, packing = np.int16([-3000, 100, 300]), {"scale_factor": 0.5, "add_offset": 200.0}
    path = write_hdf5(tmp_path / "x.h5", values, {**packing, "valid_range": [185.16, 331.16]})
    assert_same(unpacked(path), [np.nan, 250, np.nan])
    path = write_hdf5(tmp_path / "y.h5", values, {**packing, "valid_range": [150.0, 350.0]})
    assert_same(unpacked(path), [-1300.0, 250, 350])  # they could bound either, and xarray applies none
    path = write_hdf5(tmp_path / "z.h5", values, {**packing, "valid_min": "0", "valid_max": "260"})
    assert_same(unpacked(path), [-1300.0, 250, 350])


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 5, 4)}, {"chunks": (4, 2, 3), "compression": "gzip"}], ids=str)
def test_every_way_to_name_and_read_it(tmp_path, options):
    servers = pytest.importorskip("tests.servers")
    path, expected = write_hdf5(tmp_path / "x.h5", stored("i2"), PACKED, **options), by_xarray(stored("i2"), PACKED)
    with h5py.File(path) as file, servers.WebServer(tmp_path) as web:
        for source in (path, file["v"], f"{web.url}/x.h5"):
            for axis in (0, 2):
                array, moved = unpacked(source, axis=axis), np.moveaxis(expected, axis, 0)
                for index in (np.s_[:], np.s_[[3, 0, 3]], np.s_[::-2, 1:, 2], np.s_[1, [2, 0]], np.s_[:0]):
                    assert_same(array[index], moved[index])
                assert_same(pickle.loads(pickle.dumps(array[1:])), moved[1:])
            assert_same(unpacked(source, dtype="f2"), expected.astype("f2"))
    assert_same(unpacked(unpacked(path)[2:]), expected[2:])
    with pytest.raises(GpuslabError, match="holds"):
        np.asarray(unpacked(path, dtype="i4"))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_part_of_a_large_row_is_read_alone(tmp_path, axis):
    values = stored("i2", (3, 3, 200_000))
    array, spent = unpacked(write_hdf5(tmp_path / "x.h5", values, PACKED), axis=axis), Spent()
    expected = np.moveaxis(by_xarray(values, PACKED), axis, 0)
    for index in (np.s_[[2, 0], :, 90:5:-3], np.s_[1, 1, [7, 190_000]]):
        assert_same(array[index], expected[index])
    assert spent.bytes_read < 10**5
    assert_same(array, expected)


@pytest.fixture
def shards(tmp_path):
    packings = [
        ("i2", PACKED),
        ("u1", {"scale_factor": F4(3), "_FillValue": np.uint8(100)}),
        ("i2", {"scale_factor": 0.007, "missing_value": np.int16(100), "valid_min": np.int16(-32768)}),
        ("f4", {}),
    ]
    paths = [
        write_hdf5(tmp_path / f"part{n}.h5", stored(dtype, (300, 300)), attributes, chunks=(7, 300) if n % 2 else None)
        for n, (dtype, attributes) in enumerate(packings)
    ]
    return paths, np.concatenate([by_xarray(stored(dtype, (300, 300)), attributes) for dtype, attributes in packings])


def test_each_shard_has_its_own_packing(shards):
    paths, expected = shards
    assert_same(pickle.loads(pickle.dumps(unpacked(paths))), expected)
    assert_same(unpacked(paths[:2]), expected[:600].astype(F4))
    assert_same(unpacked(paths, dtype=F4)[::-7, 3:], expected.astype(F4)[::-7, 3:])
    assert_same(gpuslab.open(paths), expected)
    with pytest.raises(GpuslabError, match="another packing"):
        gpuslab.open(paths, unpack=False)


def test_batches_of_ranks_resume(shards):
    paths, expected = shards
    seen = []
    for rank in range(2):
        first, second = (
            gpuslab.batches(unpacked(paths), np.arange(1200), batch_size=50, shard=(rank, 2)) for _ in range(2)
        )
        with first, second:
            served = [next(iter(first))]
            second.load_state_dict(first.state_dict())
            for values, rows in [*served, *second]:
                assert_same(values, expected[rows])
                seen += rows.tolist()
    assert sorted(seen) == list(range(1200))


def test_batches_unpack_what_is_packed(shards):
    expected = np.asarray(gpuslab.open(shards[0], unpack=True))
    for rows, values in gpuslab.batches(np.arange(len(expected)), shards[0], batch_size=7, unpack=True):
        assert_same(values, expected[rows])


def test_shards_in_other_units_are_refused(tmp_path):
    paths = [
        write_hdf5(tmp_path / f"{n}.h5", stored("i2"), {**PACKED, "units": u}) for n, u in enumerate(["K", "degC"])
    ]
    with pytest.raises(GpuslabError, match=r"units.*apart"):
        unpacked(paths)


def test_other_libraries_variables_are_unpacked_once(netcdf4, tmp_path):
    attributes = {**PACKED, "valid_range": np.int16([-30_000, 100])}
    path = write_netcdf(netcdf4, tmp_path / "x.nc", stored("i2"), attributes)
    expected = by_netcdf4(netcdf4, path)
    with netcdf4.Dataset(path) as file:
        assert_same((array := unpacked(file["v"]))[[5, 1]], expected[[5, 1]])
        assert_same(unpacked(file["v"], axis=1), expected.swapaxes(0, 1))
        file.set_auto_scale(False)
        for read in (lambda: np.asarray(array), lambda: unpacked(file["v"])):
            with pytest.raises(GpuslabError, match="set_auto_maskandscale"):
                read()
    decoded = xarray.load_dataarray(path)
    assert_same(unpacked(decoded), decoded.values)
    assert_same(pickle.loads(pickle.dumps(unpacked(xarray.load_dataarray(path, mask_and_scale=False)))), expected)


def test_an_array_in_zarrs_memory_is_pickled_unpacked():
    array = zarr.array(np.int16([1, 2]))
    array.attrs["add_offset"] = 0.5
    assert_same(pickle.loads(pickle.dumps(unpacked(array))), [1.5, 2.5])


def test_refusals(tmp_path):
    np.save(tmp_path / "x.npy", stored("i2"))
    for source in (stored("i2"), tmp_path / "x.npy"):
        with pytest.raises(GpuslabError, match="no attributes"):
            unpacked(source)
    array = gpuslab.open(path := write_hdf5(tmp_path / "x.h5", stored("i2"), PACKED), unpack=False)
    for ignoring in (
        lambda: unpacked(array),
        lambda: gpuslab.batches(array[:2], batch_size=2, unpack=True),
        lambda: gpuslab.open(gpuslab.open(path), unpack=False),
    ):
        with pytest.raises(GpuslabError, match="already open"):
            ignoring()
    for number, scale in enumerate(["high", np.nan, np.inf, [0.1, 0.2], h5py.Empty("f4")]):
        with pytest.raises(GpuslabError, match="not one finite number"):
            unpacked(write_hdf5(tmp_path / f"{number}.h5", stored("i2"), {"scale_factor": scale}))


@pytest.mark.parametrize("name", ["copy.zarr", "copy.h5"])
def test_a_copy_is_not_unpacked_again_and_keeps_its_times(netcdf4, tmp_path, name):
    attributes, times = {**PACKED, "valid_min": np.int16(-100), "units": "K"}, np.arange(23, dtype="i4") + 1_600_000_001
    path, copy = write_netcdf(netcdf4, tmp_path / "x.nc", stored("i2"), attributes), tmp_path / name
    with netcdf4.Dataset(path, "a") as file:
        file.createVariable("time", "i4", ("d0",))[:] = times
    command("convert", path, copy, "--unpack", "--dtype", "float32")
    for unpack in (False, True):
        assert_same(gpuslab.open(copy, "v", unpack=unpack), by_netcdf4(netcdf4, path))
    assert_same(gpuslab.open(copy, "time"), times)
    written = zarr.open_group(str(copy), mode="r")["v"] if name == "copy.zarr" else h5py.File(copy)["v"]
    assert list(written.attrs) == ["units"]
    assert (written.fill_value if name == "copy.zarr" else written.fillvalue) != -7


def test_the_commands(shards, tmp_path):
    (paths, expected), pattern = shards, tmp_path / "part*.h5"
    np.save(tmp_path / "labels.npy", np.arange(1200))
    [entry] = command("info", pattern, "--unpack", "--stats")["arrays"]
    assert (entry["dtype"], entry["stats"]["nans"]) == ("float64", np.isnan(expected).sum())
    plan = command("plan", pattern, tmp_path / "labels.npy", "--unpack", "--memory", "4GB")
    assert (plan["dataset_bytes"], plan["code"].count("unpack=True")) == (expected.nbytes + 1200 * 8, 1)
    assert command("bench", pattern, "--unpack", "--seconds", 0)["rows_per_second"] > 0
    command("convert", *paths, tmp_path / "all.npy", "--unpack")
    assert_same(np.load(tmp_path / "all.npy"), expected)
