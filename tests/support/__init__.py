"""Files written by each format's own library, and other things that several tests need."""

import os
import shutil
import subprocess
import sys
import textwrap
import threading
import time
import traceback

import h5py
import hdf5plugin  # noqa: F401 (h5py needs its filters, and before netCDF4 offers others)
import numcodecs
import numpy as np
import pytest
import tensorstore
import zarr

import gpuslab
from gpuslab.io import workers

RUNS_ALL = bool(os.environ.get("GPUSLAB_ALL_TESTS"))


def slow(*values):
    """A case for `scripts/test --all` only. A quicker case of the same test must make the same kind of check."""
    return pytest.param(*values, marks=pytest.mark.slow)


def examples(count):
    """For a property test: all of them under `scripts/test --all`, and else a quarter."""
    return count if RUNS_ALL else count // 4


def threads_left():
    """Those that run gpuslab's code, whatever their names."""
    stacks = {ident: traceback.extract_stack(frame) for ident, frame in sys._current_frames().items()}
    ours = {ident for ident, stack in stacks.items() if any(f.filename.startswith(gpuslab.__path__[0]) for f in stack)}
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return [thread for thread in others if thread.ident in ours or thread.name.startswith("gpuslab")]


def wait_for_workers():
    while workers.is_busy():
        time.sleep(0.001)


def sample(shape, dtype="float32", seed=0):
    """Values that differ from row to row, and that every dtype holds exactly."""
    values = np.random.RandomState(seed).randint(0, 120, shape)
    if np.dtype(dtype).kind == "b":
        return values % 2 == 0
    return (values * (1 + 2j) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def read_only(array):
    """A copy, of which gpuslab may keep rows."""
    array = array.copy()
    array.flags.writeable = False
    return array


def whole_rows(array, n=7):
    return (n, *(max(1, length) for length in array.shape[1:]))


def across_rows(array):
    return (11, *(max(1, (length + 1) // 2) for length in array.shape[1:]))


def write_npy(folder, array):
    np.save(folder / "data.npy", array)
    return folder / "data.npy"


def write_hdf5(folder, array, **options):
    with h5py.File(folder / "data.h5", "w", userblock_size=options.pop("userblock_size", None)) as file:
        if options.get("chunks"):
            options["maxshape"] = (None,) * array.ndim  # lets a chunk be larger than the array
        file.create_dataset("group/x", data=array, **options)
    return folder / "data.h5"


def write_zarr2(folder, array, **options):
    options.update({"zarr_format": 2} if zarr.__version__ >= "3" else {})
    zarr.open_array(str(folder / "v2.zarr"), mode="w", shape=array.shape, dtype=array.dtype, **options)[...] = array
    return folder / "v2.zarr"


def write_zarr3(folder, array, chunks, codecs, **metadata):
    metadata.update(
        shape=array.shape,
        data_type=array.dtype.name,
        chunk_grid={"name": "regular", "configuration": {"chunk_shape": chunks}},
        codecs=codecs,
    )
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder / "v3.zarr")}, "metadata": metadata}
    tensorstore.open(spec, create=True).result().write(array).result()
    return folder / "v3.zarr"


def codec(name, **configuration):
    return {"name": name, "configuration": configuration}


LITTLE = codec("bytes", endian="little")
BLOSC = codec("blosc", cname="lz4", clevel=5, shuffle="shuffle", typesize=4)


WRITES_SHARDS = sys.version_info >= (3, 9)  # Python 3.8's last tensorstore crashes on them


def write_sharded(folder, array, location="end"):
    inner = across_rows(array)
    sharding = codec(
        "sharding_indexed",
        chunk_shape=inner,
        codecs=[LITTLE, codec("gzip", level=1)],
        index_codecs=[LITTLE, codec("crc32c")],
        index_location=location,
    )
    return write_zarr3(folder, array, [2 * length for length in inner], [sharding])


def write_npz(folder, array, save=np.savez):
    save(folder / "data.npz", x=array)
    return folder / "data.npz"


def write_zipped_zarr(folder, array):
    write_zarr2(folder, array, chunks=across_rows(array))
    return shutil.make_archive(str(folder / "store"), "zip", folder, "v2.zarr")


def write_shards(folder, array, write=write_npy):
    """Of unequal lengths, one empty."""
    (folder / "shards").mkdir()
    for number, part in zip((1, 2, 3, 10), np.split(array, [len(array) // 3] * 2 + [len(array) // 2])):
        path = write(folder, part)
        path.rename(folder / "shards" / f"part{number}{path.suffix}")
    return folder / "shards"


def strided_memmap(folder, array):
    wide = np.lib.format.open_memmap(folder / "wide.npy", "w+", array.dtype, (2 * len(array), *array.shape[1:], 3))
    wide[::-2, ..., 1] = array
    return wide[::-2, ..., 1]


def strided(array):
    wide = np.zeros((2 * len(array), *array.shape[1:]), array.dtype, order="F")
    wide[::-2] = array
    return wide[::-2]


# Each gives what a user would pass to gpuslab.
FORMATS = {
    "ndarray": lambda folder, a: a.copy(),
    "read-only ndarray": lambda folder, a: read_only(a),
    "strided ndarray": lambda folder, a: strided(a),
    "memmap": lambda folder, a: np.load(write_npy(folder, a), mmap_mode="r"),
    "npy": write_npy,
    "npy, Fortran order": lambda folder, a: write_npy(folder, np.asfortranarray(a)),
    "npy, big-endian": lambda folder, a: write_npy(folder, a.astype(a.dtype.newbyteorder(">"))),
    "strided memmap": strided_memmap,
    "npz": write_npz,
    "npz, deflated": lambda folder, a: write_npz(folder, a, np.savez_compressed),
    "npz, deflated, Fortran order": lambda folder, a: write_npz(folder, np.asfortranarray(a), np.savez_compressed),
    "shards": write_shards,
    "chunked shards": lambda folder, a: write_shards(
        folder, a, lambda f, part: write_hdf5(f, part, chunks=across_rows(a))
    ),
    "zipped zarr": write_zipped_zarr,
    "hdf5": write_hdf5,
    "hdf5, user block": lambda folder, a: write_hdf5(folder, a, userblock_size=1024),
    "hdf5, chunked": lambda folder, a: write_hdf5(folder, a, chunks=across_rows(a)),
    "hdf5, gzip": lambda folder, a: write_hdf5(folder, a, chunks=whole_rows(a), compression="gzip", shuffle=True),
    "hdf5, default chunks": lambda folder, a: write_hdf5(folder, a, compression="gzip"),
    "hdf5, lzf": lambda folder, a: write_hdf5(folder, a, chunks=across_rows(a), compression="lzf", fletcher32=True),
    "h5py dataset": lambda folder, a: h5py.File(write_hdf5(folder, a), "r")["group/x"],
    "writable h5py dataset": lambda folder, a: h5py.File(write_hdf5(folder, a), "r+")["group/x"],
    "zarr 2": lambda folder, a: write_zarr2(folder, a, chunks=whole_rows(a)),
    "zarr 2, default chunks": write_zarr2,
    "zarr 2, order F": lambda folder, a: write_zarr2(
        folder, a, chunks=across_rows(a), order="F", compressor=numcodecs.Zlib(), dimension_separator="/"
    ),
    "zarr 3, blosc": lambda folder, a: write_zarr3(folder, a, whole_rows(a), [LITTLE, BLOSC]),
    "zarr 3, zstd": lambda folder, a: write_zarr3(folder, a, whole_rows(a), [LITTLE, codec("zstd", level=1)]),
    "zarr 3, transposed": lambda folder, a: write_zarr3(
        folder,
        a,
        across_rows(a),
        [
            codec("transpose", order=np.roll(range(a.ndim), 1).tolist()),
            codec("bytes", endian="big"),
            codec("zstd", level=1),
            codec("crc32c"),
        ],
    ),
    "zarr 3, sharded": write_sharded,
    "zarr array": lambda folder, a: zarr.open_array(str(write_zarr2(folder, a, chunks=across_rows(a))), mode="r"),
    "zarr array in memory": lambda folder, a: zarr.array(a, chunks=across_rows(a)),
}
if not WRITES_SHARDS:
    del FORMATS["zarr 3, sharded"]


def assert_same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual, expected)


class Spent:
    """What gpuslab.stats() counts from now on: `spent.bytes_read`."""

    def __init__(self):
        self._before = gpuslab.stats()

    def __getattr__(self, name):
        return getattr(gpuslab.stats(), name) - getattr(self._before, name)


def python_command(program, *arguments):
    return [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]


def run_python(program, *arguments, **variables):
    """The standard output of a program that must succeed."""
    command = python_command(program, *arguments)
    # Theano refuses the GPU to the child of a process that has it.
    variables = {**os.environ, "THEANO_GPU_IS_ALREADY_ACTIVE": "", **variables}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    return done.stdout


# For programs that `run_python` runs.
PEAK_RSS = """
def peak_rss():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024
"""


def ragged(lengths, element_shape, dtype="float32"):
    return [sample((length, *element_shape), dtype, seed) + 1 for seed, length in enumerate(lengths)]


def padded(items, time_major=False):
    batch = np.zeros((len(items), max(1, *map(len, items)), *items[0].shape[1:]), items[0].dtype)
    mask = np.zeros(batch.shape[:2], "float32")
    for row, item in enumerate(items):
        batch[row, : len(item)], mask[row, : len(item)] = item, 1
    return (batch.swapaxes(0, 1), mask.T) if time_major else (batch, mask)


def command_line(*arguments, input=None, **variables):
    command = [sys.executable, "-m", "gpuslab", *map(str, arguments)]
    variables = {**os.environ, "THEANO_GPU_IS_ALREADY_ACTIVE": "", **variables}
    return subprocess.run(command, env=variables, input=input, capture_output=True, text=True, timeout=1800)


CLOCK_REALTIME_COARSE = 5


def wait_for_a_later_file_time():
    """Files get their times from a coarse clock, which lags behind the exact one."""
    now = time.time_ns()
    while time.clock_gettime_ns(CLOCK_REALTIME_COARSE) <= now:
        time.sleep(0.001)


DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64 complex128"
