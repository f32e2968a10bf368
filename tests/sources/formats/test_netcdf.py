"""What netCDF's dimensions and attributes mean, in HDF5 and in Zarr. The oracles are netCDF4 and xarray."""

import base64
import functools
import pickle
import re
import struct

import h5py
import netCDF4
import numpy as np
import pytest
import xarray
import zarr

import gpuslab
from gpuslab import GpuslabError
from tests import servers
from tests.support import LITTLE, assert_same, command_line, sample, write_zarr3


@pytest.fixture
def uneven(tmp_path):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        for name, length in {"t": None, "u": None, "m": None, "k": 2}.items():
            file.createDimension(name, length)
        file.createGroup("own").createDimension("t", None)
        for key, dimensions, written, options in [
            ("group/longest", "t", (7,), {}),
            ("first", "tk", (3, 2), {"chunksizes": (2, 2), "zlib": True, "fletcher32": True, "fill_value": -1}),
            ("second", "kt", (2, 3), {"chunksizes": (1, 2)}),
            ("both", "tu", (2, 3), {"chunksizes": (3, 2), "fill_value": -1}),
            ("huge_chunks", "kt", (2, 3), {"chunksizes": (2, 2**20 + 1)}),
            ("u", "u", (2,), {}),
            ("m", "mu", (1, 4), {}),  # a coordinate variable, which has no dimension scales
            ("by_m", "m", (3,), {}),
            ("no_fill", "t", (2,), {"fill_value": False}),
            ("empty", "t", (0,), {}),
            ("own/v", "t", (2,), {}),
        ]:
            file.createVariable(key, "i2", tuple(dimensions), **options)[tuple(map(slice, written))] = sample(written)
    return tmp_path / "x.nc"


as_stored = functools.partial(gpuslab.open, unpack=False)


def test_a_variable_is_as_long_as_its_dimensions(uneven):
    with netCDF4.Dataset(uneven) as file, servers.WebServer(uneven.parent) as web:
        file.set_auto_mask(False)
        for key in [*file.variables, "group/longest", "own/v"]:
            # One by one: netCDF-C 4.9 misplaces the values of a block that is short along a later axis.
            shape = file[key].shape
            expected = np.array([file[key][index] for index in np.ndindex(shape)]).reshape(shape)
            array = as_stored(uneven, key)
            assert_same(array, expected)
            assert_same(pickle.loads(pickle.dumps(array))[[-1, 0]], expected[[-1, 0]])
            assert_same(as_stored(uneven, key, axis=-1), expected.T)
            assert_same(as_stored([uneven, uneven], key), np.concatenate([expected] * 2))
            assert_same(as_stored(f"{web.url}/x.nc", key), expected)
    with pytest.raises(GpuslabError, match="strict=True"):
        gpuslab.open(uneven, "first", strict=True)


def test_plain_dimension_scales_lengthen_nothing(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("t", data=range(5), maxshape=(None,)).make_scale()
        file.create_dataset("x", data=range(3), maxshape=(None,)).dims[0].attach_scale(file["t"])
    assert_same(gpuslab.open(tmp_path / "x.h5", "x"), np.arange(3))


def write_netcdf(path, values, **attributes):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("t", len(values))
        variable = file.createVariable("v", values.dtype, ("t",), fill_value=attributes.pop("_FillValue", None))
        variable[:] = values
        variable.setncatts(attributes)
    return path


def as_meant(data):
    """By default, with NaN in each row that is refused as a missing integer."""
    array, rows = gpuslab.open(data), []
    for row in range(len(array)):
        try:
            rows.append(array[row])
        except GpuslabError as error:
            rows.append(np.nan)
            refusal = str(error)
            assert array.dtype.kind in "iu"
            assert re.search(f"Row {row} of .* missing.*unpack=True.*unpack=False", refusal)
    np.testing.assert_array_equal(gpuslab.open(data, unpack=True), rows)
    return np.array(rows, "f8")


CASES = [
    ("i1", {"_Unsigned": "true"}),
    ("i1", {"_Unsigned": "true", "_FillValue": np.int8(-1), "valid_range": np.int8([1, -56]), "scale_factor": 0.5}),
    ("f4", {"missing_value": np.float32(1e20)}),
    ("f4", {"missing_value": np.float32([-1, 100]), "_FillValue": np.float32("-inf")}),
    ("i2", {"valid_range": np.int16([0, 100])}),
    ("f8", {"valid_min": 0.5}),
    ("i2", {"valid_max": np.int16(99), "add_offset": np.float32(273.15), "scale_factor": np.float32(0.01)}),
    ("i2", {"scale_factor": 1000.0}),
]


@pytest.mark.parametrize("format", ["netCDF", "zarr", "zarr in memory"])
@pytest.mark.parametrize(("dtype", "attributes"), CASES, ids=[" ".join(attributes) for _, attributes in CASES])
def test_the_default_is_what_netcdf4_gives(tmp_path, format, dtype, attributes):
    special = [1e20, -np.inf] if dtype == "f4" else [-32767] if dtype == "i2" and format == "netCDF" else []
    values = np.array([-100, -30, -1, 0, 1, 100, 127, *special], dtype)
    data = write_netcdf(tmp_path / "x.nc", values, **attributes)
    with netCDF4.Dataset(data) as file:
        expected = np.ma.filled(file["v"][:].astype("f8"), np.nan)
    if format != "netCDF":
        array = zarr.array(values, store=str(tmp_path / "x.zarr") if format == "zarr" else None)
        array.attrs.update({name: np.asarray(value).tolist() for name, value in attributes.items()})
        data = tmp_path / "x.zarr" if format == "zarr" else array
    np.testing.assert_allclose(as_meant(data), expected, rtol=1e-6)


def test_whole_factors_dont_overflow_and_float_bounds_are_of_the_unpacked_values(tmp_path):
    path = write_netcdf(tmp_path / "x.nc", np.int16([1, 300, 900]), scale_factor=200, valid_range=[300.5, 70_000.5])
    assert_same(as_meant(path), [np.nan, 60_000, np.nan])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "u4", "i8"])
@pytest.mark.parametrize("options", [{}, {"chunksizes": (4,)}])
@pytest.mark.parametrize("gap", [None, "masked", "unwritten"])
def test_the_default_fill_value_is_missing_where_it_occurs(tmp_path, dtype, options, gap):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("t", 6)
        length = 5 if gap == "unwritten" else 6
        values = np.ma.masked_equal(np.arange(length), 5 if gap else -1)
        file.createVariable("v", dtype, ("t",), **options)[:length] = values
    if gap:
        assert_same(as_meant(tmp_path / "x.nc").astype("f8"), [0, 1, 2, 3, 4, np.nan])
    else:
        assert_same(gpuslab.open(tmp_path / "x.nc"), np.arange(6, dtype=dtype))


def test_the_end_of_a_short_variable_is_missing(uneven):
    assert np.isnan(as_meant(f"{uneven}:/no_fill")).tolist() == [False] * 2 + [True] * 5


def test_white_pixels_and_plain_fill_values_are_not_missing(tmp_path):
    assert_same(gpuslab.open(write_netcdf(tmp_path / "x.nc", np.uint8([0, 255]))), np.uint8([0, 255]))
    zarr.save_array(str(tmp_path / "x.zarr"), np.int16([0, -1]), fill_value=-1)
    assert_same(gpuslab.open(tmp_path / "x.zarr"), np.int16([0, -1]))


def test_the_default_fill_value_in_a_copy(tmp_path):
    fill = netCDF4.default_fillvals["f4"]
    zarr.save_array(str(tmp_path / "x.zarr"), np.float32([1, fill]), fill_value=fill)
    assert_same(as_meant(tmp_path / "x.zarr"), [1, np.nan])


@pytest.mark.parametrize("fill", [-9999, 0])
def test_xarrays_fill_value_in_zarr_2(tmp_path, fill):
    encoding = {"v": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": fill}}
    xarray.Dataset({"v": ("t", [1.5, np.nan])}).to_zarr(tmp_path / "x.zarr", encoding=encoding)
    assert_same(as_meant(tmp_path / "x.zarr"), [1.5, np.nan if fill else 0])  # 0 is every Zarr array's default


def test_xarrays_fill_value_in_zarr_3(tmp_path):
    attributes = {"scale_factor": 0.5, "_FillValue": base64.b64encode(struct.pack("<d", -9999.9)).decode()}
    path = write_zarr3(tmp_path, np.float32([3, -9999.9, 0]), (3,), [LITTLE], attributes=attributes)
    assert_same(as_meant(path), [1.5, np.nan, 0])


def joined(folder, first, second):
    paths = [write_netcdf(folder / f"{n}.nc", np.int16([1, 2]), **each) for n, each in enumerate([first, second])]
    return as_stored(paths)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("units", "K", "degC"),
        ("units", "mm", "Mm"),
        ("units", "m/s", "m s"),
        ("units", "m s-1", "ms-1"),
        ("units", "1e-3 kg", "1e-6 kg"),
        ("units", "kg/(m s)", "kg/m s"),
        ("units", "days since 2000-01-01", "days since 2000-01-02"),
        ("units", "days since 2000-01-01 00:00 +01", "days since 2000-01-01 00:00 -01"),
        ("calendar", "noleap", "standard"),
        ("flag_meanings", "land sea", "sea land"),
        ("flag_values", [0, 1], [1, 2]),
        ("_Unsigned", "true", "false"),
        ("missing_value", -1, -2),
        ("valid_range", [0, 5], [0, 6]),
    ],
)
def test_shards_that_mean_different_things(tmp_path, name, first, second):
    with pytest.raises(GpuslabError, match=name):
        joined(tmp_path, {name: first}, {name: second})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"units": "K"}, {"units": "Kelvin "}),
        ({"units": "m/s"}, {"units": "m s**-1"}),
        ({"units": "days since 2000-01-01"}, {"units": "day since 2000-1-1T00:00:00Z"}),
        ({"calendar": "gregorian"}, {}),
        ({"calendar": "noleap"}, {"calendar": "365_day"}),
        ({"scale_factor": np.float32(0.1)}, {"scale_factor": 0.1, "add_offset": 0}),
        ({"scale_factor": np.float32(0.1)}, {"scale_factor": float(np.float32(0.1))}),
        ({"missing_value": -9.0, "_Unsigned": "false"}, {"missing_value": np.int16(-9)}),
        ({"valid_range": [0, 5]}, {"valid_min": 0.0, "valid_max": 5}),
    ],
)
def test_shards_that_say_the_same_in_other_ways(tmp_path, first, second):
    assert_same(joined(tmp_path, first, second), np.int16([1, 2, 1, 2]))


def test_a_part_of_a_large_row_is_read_alone(tmp_path):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("t", 2)
        file.createDimension("k", 10**6)
        file.createVariable("v", "f4", ("t", "k"))[0, :3] = 1
    assert_same(gpuslab.open(tmp_path / "x.nc")[0, :4], np.float32([1, 1, 1, np.nan]))
    assert gpuslab.stats().bytes_read < 10**5


@pytest.mark.parametrize("axis", [0, 1])
def test_parts_of_a_short_variable_with_large_rows(tmp_path, axis):
    width = 1_100_000  # HDF5 reads parts of plain chunks of over 4 MiB
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("t", None), file.createDimension("k", width)
        file.createVariable("long", "f4", ("t",))[:3] = 1
        short = file.createVariable("short", "f4", ("t", "k"), chunksizes=(1, width))
        short[:2] = sample((2, width))
    expected = np.concatenate([sample((2, width)), np.full((1, width), np.nan, "f4")])
    index = (np.s_[[2, 0, 1], 5:9], np.s_[5:9])[axis]
    assert_same(gpuslab.open(tmp_path / "x.nc", "short", axis=axis)[index], np.moveaxis(expected, axis, 0)[index])
    assert gpuslab.stats().bytes_read < 10**5


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("u1", {"valid_range": [0, 255]}),
        ("f4", {"valid_min": -(10**400), "valid_max": "inf"}),
        ("i4", {"_ARRAY_DIMENSIONS": ["n"]}),
    ],
)
def test_attributes_that_mean_nothing_change_nothing(tmp_path, dtype, attributes):
    zarr.open_array(str(tmp_path / "x.zarr"), "w", shape=3, dtype=dtype).attrs.update(attributes)
    assert_same(gpuslab.open(tmp_path / "x.zarr"), np.zeros(3, dtype))


def test_a_copy_hides_neither_other_units_nor_gaps(tmp_path):
    paths = [write_netcdf(tmp_path / f"{n}.nc", np.int16([1, 2]), units=each) for n, each in enumerate(["K", "degC"])]
    done = command_line("convert", *paths, tmp_path / "x.zarr")
    assert (bool(done.returncode), "apart" in done.stderr, (tmp_path / "x.zarr").exists()) == (True, True, False)
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("t", None)
        for name, length in (("long", 4), ("short", 2)):
            file.createVariable(name, "u2", ("t",))[:length] = 1
    assert command_line("convert", tmp_path / "x.nc", tmp_path / "x.zarr").returncode == 0
    assert_same(as_meant(f"{tmp_path}/x.zarr:/short"), [1, 1, np.nan, np.nan])
