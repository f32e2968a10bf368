"""gpuslab convert beside h5repack, Dask and a pool of processes, as whole commands on warm files."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import skimage.data
from PIL import Image

from benchmarks.measure import interleaved, once, ratio, report
from examples import photographs

DASK = """
import sys, dask.array, h5py
dask.array.from_array(h5py.File(sys.argv[1])["x"], (334, 784)).to_zarr(sys.argv[2])
"""
POOL = """
import glob, multiprocessing, sys, h5py, numpy
from PIL import Image, ImageOps

side, paths = int(sys.argv[3]), sorted(glob.glob(sys.argv[1] + "/*"))

def decode(path):
    return numpy.asarray(ImageOps.fit(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), (side, side)))

with multiprocessing.Pool() as pool, h5py.File(sys.argv[2], "w") as file:
    images = file.create_dataset("images", (len(paths), side, side, 3), "uint8")
    for row, image in enumerate(pool.imap(decode, paths, 16)):
        images[row] = image
"""


def images_against_a_pool(folder):
    rows, originals = [], [Image.fromarray(getattr(skimage.data, name)()) for name in photographs.NAMES]
    for count, size, ending, side in [
        (150, (3000, 2000), "jpg", 250),
        (1500, (500, 375), "jpg", 250),
        (10_000, (32, 32), "png", 32),
    ]:
        (photos := folder / str(count)).mkdir()
        for number in range(count):
            if number < len(originals):
                originals[number].resize(size).save(photos / f"{number}.{ending}", quality=90)
            else:
                shutil.copy(photos / f"{number % len(originals)}.{ending}", photos / f"{number}.{ending}")
        ours = [sys.executable, "-m", "gpuslab", "convert", photos, folder / "x.h5", "--resize", str(side)]
        commands = [ours, ours, [sys.executable, "-c", POOL, photos, folder / "x.h5", str(side)]]
        runs = [once(functools.partial(subprocess.run, each, check=True, capture_output=True)) for each in commands]
        seconds = interleaved(dict(enumerate(runs)), 3, before=lambda: (folder / "x.h5").unlink(missing_ok=True))
        speed, label = f"{count / np.median(seconds[0]):,.0f}", f"{count:,} {ending}, {size[0]}x{size[1]}"
        rows.append((label, side, speed, ratio(seconds[2], seconds[0]), ratio(seconds[1], seconds[0])))
    report("A folder of images", ["images", "side", "a second", "speed-up (target: 1)", "over itself"], rows)


def against_h5repack_and_dask(folder):
    source, rows = folder / "source.h5", []
    with h5py.File(source, "w") as file:
        file["x"] = np.array([row for row, _ in photographs.crops(160_000, 28, grey=True)])
    ours = [sys.executable, "-m", "gpuslab", "convert", "--chunk-rows=334", source]
    repack = ["h5repack", "-l", "CHUNK=334x784"]
    jobs = {
        "chunked HDF5, h5repack": ("h5", ours, [*repack, source]),
        "gzip HDF5, h5repack": ("h5", [*ours, "--compression=gzip"], [*repack, "-f", "SHUF", "-f", "GZIP=1", source]),
        "lz4 Zarr, Dask": ("zarr", ours, [sys.executable, "-c", DASK, source]),
    }
    for name, (ending, *commands) in jobs.items():
        output, sizes = folder / "output", {}

        def clear(output=output):
            shutil.rmtree(output, ignore_errors=True)
            output.mkdir()

        def run(who, command, path=output / f"x.{ending}", sizes=sizes):
            subprocess.run([*command, path], check=True, capture_output=True)
            sizes[who] = sum(file.stat().st_size for file in filter(Path.is_file, path.parent.rglob("*")))
            yield

        runs = {who: functools.partial(run, who, command) for who, command in enumerate(commands)}
        seconds = interleaved(runs, rounds=3, before=clear)
        rows.append((name, f"{np.median(seconds[0]):.2f}", ratio(seconds[1], seconds[0]), f"{sizes[0] / sizes[1]:.2f}"))
    report(
        "Converting 502 MB of contiguous HDF5",
        ["to, beside", "seconds", "speed-up (target: 1)", "size over theirs"],
        rows,
    )
