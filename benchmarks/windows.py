"""Shuffled windows of a series and crops of a volume, against other loaders. Runs in the peers' environment."""

import collections
import concurrent.futures
import contextlib
import itertools
import shutil
import time
from functools import partial

import h5py
import numpy as np
import tensorstore
import torch
import xarray
import xbatcher
import zarr

import gpuslab
from benchmarks.loaders import CORES
from benchmarks.measure import ratio, report
from benchmarks.shuffle import entropy
from examples import fields
from gpuslab.tools.throughput import evict

HOURS, GRID, WINDOW, WINDOW_BATCH = 8760, (121, 240), 24, 32  # a year at 1.5 degrees: 1 GB
SIDE, CROP, N_CROPS, CROP_BATCH = 640, 64, 4000, 8  # 1 GB, and about four crops on each voxel
SECONDS_A_PEER = 2  # a peer's speed is the same all through an epoch; gpuslab runs whole ones
ROUNDS = 3
RANDOM = np.random.default_rng(0)


def true_batches(n_rows, size):
    return np.split(RANDOM.permutation(n_rows), range(size, n_rows, size))


def with_gpuslab(make_windows, size, **options):
    with gpuslab.batches(make_windows(), batch_size=size, seed=RANDOM.integers(1000), progress=False, **options) as b:
        for (batch,) in b:
            yield batch


def speeds(loaders):
    """Samples a second in each round, from opening the file on. A loader has several settings, and its best counts."""

    def speed(loader, seconds):
        started, count = time.perf_counter(), 0
        with contextlib.closing(loader()) as batches:
            for batch in batches:
                count += len(batch)
                if time.perf_counter() - started > seconds:
                    break
            return count / (time.perf_counter() - started)

    best = {name: max(each, key=partial(speed, seconds=1)) if each[1:] else each[0] for name, each in loaders.items()}
    seconds = {name: np.inf if name.startswith("gpuslab") else SECONDS_A_PEER for name in best}
    rounds = [[speed(loader, seconds[name]) for name, loader in best.items()] for _ in range(ROUNDS)]
    return dict(zip(best, np.transpose(rounds)))


def quality(windows, classes, size, **options):
    """The entropy of the batches' classes, as a share of a true shuffle's."""
    numbered = gpuslab.batches(np.arange(len(windows)), windows, batch_size=size, progress=False, **options)
    ours = [entropy(classes[rows]) for rows, _ in numbered]
    return f"{np.mean(ours) / np.mean([entropy(classes[rows]) for rows in true_batches(len(classes), size)]):.0%}"


class Hours:
    """xbatcher's windows, as its guide hands them to PyTorch."""

    def __init__(self, path):
        series = xarray.open_zarr(path, chunks=None, consolidated=False)["t2m"]
        sizes = {**series.sizes, "time": WINDOW}
        self.windows = xbatcher.BatchGenerator(series, sizes, input_overlap={"time": WINDOW - 1})

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, number):
        return self.windows[number].values


def with_xbatcher(path, workers):
    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"} if workers is None else {}):
        yield from torch.utils.data.DataLoader(Hours(path), WINDOW_BATCH, shuffle=True, num_workers=workers or 0)


def series(folder):
    field, rows = fields.temperatures(HOURS, GRID), []
    for hours in (1, 24):
        path, encoding = folder / f"{hours}.zarr", {"t2m": {"chunks": (hours, *GRID)}}
        dataset = xarray.Dataset({"t2m": (("time", "lat", "lon"), field)})
        dataset.to_zarr(path, encoding=encoding, consolidated=False)
        make = partial(gpuslab.windows, f"{path}:/t2m", WINDOW)
        before = gpuslab.stats().bytes_read
        collections.deque(with_gpuslab(make, WINDOW_BATCH), 0)
        decoded = (gpuslab.stats().bytes_read - before) / field.nbytes
        peer = [partial(with_xbatcher, path, workers) for workers in (None, 0, CORES)]
        found = speeds({"gpuslab": [partial(with_gpuslab, make, WINDOW_BATCH)], "xbatcher": peer})
        mixed = quality(make(), np.arange(len(make())) * 12 // HOURS, WINDOW_BATCH)
        medians = (f"{np.median(each):.0f}" for each in found.values())
        rows.append((hours, f"{decoded:.2f}", *medians, ratio(found["gpuslab"], found["xbatcher"]), mixed))
        shutil.rmtree(path)
    headers = ["hours a chunk", "decoded (1.5)", "gpuslab", "xbatcher", "ratio (3)", "entropy of the months"]
    report(f"Windows of {WINDOW} hours a second, with targets in brackets", headers, rows)


def box(corner):
    return tuple(slice(at, at + CROP) for at in corner)


def by_hand(open_volume, corners, threads):
    volume = open_volume()

    def read(rows):
        batch = np.empty((len(rows), CROP, CROP, CROP), "f4")
        for crop, corner in zip(batch, corners[rows]):
            crop[...] = volume[box(corner)]
        return batch

    if not threads:
        yield from map(read, true_batches(len(corners), CROP_BATCH))
        return
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        yield from in_flight((pool.submit(read, rows) for rows in true_batches(len(corners), CROP_BATCH)), threads + 1)


def with_tensorstore(path, corners, cache_bytes):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}, "recheck_cached_data": False}
    volume = tensorstore.open(spec, context=tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}}))
    volume = volume.result()
    stacks = (
        tensorstore.stack([volume[box(corner)].translate_to[0] for corner in corners[rows]])
        for rows in true_batches(len(corners), CROP_BATCH)
    )
    yield from in_flight((stack.read() for stack in stacks), 3)


def in_flight(futures, count):
    waiting = collections.deque(itertools.islice(futures, count))
    while waiting:
        result = waiting.popleft().result()
        waiting.extend(itertools.islice(futures, 1))
        yield result


def crops(folder):
    volume, chunks = fields.scan((SIDE,) * 3)[0], (CROP,) * 3
    np.save(folder / "flat.npy", volume)
    zarr.create_array(folder / "zstd.zarr", data=volume, chunks=chunks)
    with h5py.File(folder / "gzip.h5", "w") as file:
        file.create_dataset("x", data=volume, chunks=chunks, compression="gzip", compression_opts=1)
    del volume
    evict(folder / "flat.npy")  # so that it is cached as a file that was read, and not as one just written
    np.load(folder / "flat.npy")
    openers = {
        "zstd.zarr": lambda: zarr.open_array(folder / "zstd.zarr", mode="r"),
        "gzip.h5": lambda: h5py.File(folder / "gzip.h5", rdcc_nbytes=2**29, rdcc_nslots=10007)["x"],
        "flat.npy": lambda: np.load(folder / "flat.npy", mmap_mode="r"),
    }
    corners, size, rows = RANDOM.integers(0, SIDE - CROP + 1, (N_CROPS, 3)), (CROP,) * 3, []
    for name, opener in openers.items():
        listed, all_crops = (partial(gpuslab.windows, folder / name, size, at=at) for at in (corners, None))
        loaders = {
            "gpuslab": [partial(with_gpuslab, listed, CROP_BATCH)],
            "gpuslab, drawn": [partial(with_gpuslab, all_crops, CROP_BATCH, epoch_size=N_CROPS)],
            "loop": [partial(by_hand, opener, corners, 0)],
            "threaded loop": [partial(by_hand, opener, corners, CORES)],
        }
        if name.endswith("zarr"):  # with no cache, or with as much as gpuslab's host_memory
            loaders["tensorstore"] = [partial(with_tensorstore, folder / name, corners, n) for n in (0, 2**29)]
        found = speeds(loaders)
        best = max((found[peer] for peer in ("loop", "tensorstore") if peer in found), key=np.median)
        columns = ["gpuslab", "gpuslab, drawn", "loop", "threaded loop", "tensorstore"]
        medians = [f"{np.median(found[each]):.0f}" if each in found else "" for each in columns]
        mixed = quality(listed(), corners * 2 // (SIDE - CROP + 1) @ [4, 2, 1], CROP_BATCH)
        rows.append((name, *medians, ratio(found["gpuslab"], best), mixed))
    headers = ["file", *columns, "over the loop or tensorstore (2; flat: 1)", "entropy of the octants"]
    report(f"Crops of {CROP}^3 a second, with targets in brackets", headers, rows)


def series_and_crops(folder):
    series(folder)
    crops(folder)
