"""What a release promised to keep, as programs that use the public names only.

`python -m tests.released.cases COMMIT`, run on the CPU with that release's `src` first on the path, writes its results
to `stored/COMMIT`. What is there is never written again.
"""

import hashlib
import itertools
import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import scipy.sparse
import zarr

import gpuslab
from tests.support import command_line, ragged, sample

STORED = Path(__file__).with_name("stored")
RELEASES = ["a500f96", "ae540be"]  # the commits of the first release and of the second
FOLDER_MARK = b"<folder>"  # stands in a stored pickle for the folder of its data
DATA = sample((60, 4))
LENGTHS = np.random.RandomState(0).lognormal(2.5, 0.8, 700).astype(int)


def blank_npy(folder, shape):
    np.lib.format.open_memmap(folder / "blank.npy", "w+", "uint8", shape)
    return folder / "blank.npy"


def blank_hdf5(folder, shape, **options):
    with h5py.File(folder / "blank.h5", "w") as file:
        file.create_dataset("x", shape, "uint8", **options)[-1] = 1
    return folder / "blank.h5"


def blank_zarr(folder, shape, chunks):
    options = {"zarr_format": 2} if zarr.__version__ >= "3" else {}
    zarr.open_array(str(folder / "blank.zarr"), mode="w", shape=shape, dtype="uint8", chunks=chunks, **options)
    return folder / "blank.zarr"


def blank_shards(folder, shape):
    for number in range(3):
        blank_npy(folder, (shape[0] // 3, shape[1])).rename(folder / f"part{number}.npy")
    return str(folder / "part*.npy")


# All but the first are larger than the default window, so that its size and that of the blocks decide the order.
SHAPE = (150_000, 1024)
STORAGE = {
    "one window": lambda folder: blank_npy(folder, (5000, 1024)),
    "ndarray": lambda folder: np.zeros(SHAPE, "uint8"),
    "memmap": lambda folder: np.load(blank_npy(folder, SHAPE), mmap_mode="r"),
    "npy": lambda folder: blank_npy(folder, SHAPE),
    "npy, large rows": lambda folder: blank_npy(folder, (500, 300_000)),
    "npy, tiny rows": lambda folder: blank_npy(folder, (1_200_000, 2)),
    "npy, as float32": lambda folder: gpuslab.open(blank_npy(folder, (40_000, 1024)), dtype="float32"),
    "shards": lambda folder: blank_shards(folder, SHAPE),
    "hdf5": lambda folder: blank_hdf5(folder, SHAPE),
    "hdf5, gzip": lambda folder: blank_hdf5(folder, SHAPE, chunks=(500, 1024), compression="gzip"),
    "zarr": lambda folder: blank_zarr(folder, SHAPE, (1000, 512)),
    "zarr, from inside a chunk": lambda folder: gpuslab.open(blank_zarr(folder, SHAPE, (700, 1024)))[1234:],
}


def digest(arrays):
    """Of the values, and of where each array ends."""
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(repr(array.shape).encode() + array.astype("<f8").tobytes())
    return hashed.hexdigest()[:16]


def two_epochs(batches, column=0):
    return digest(batch[column] for batch in itertools.chain(batches, batches))


def default_orders(name, folder):
    data = gpuslab.open(STORAGE[name](folder))
    rows, size = np.arange(len(data)), len(data) // 70
    variants = {"alone": {}, "a rank": {"shard": (1, 3)}, "a subset": {"rows": rows[::-2]}}
    return {
        variant: two_epochs(gpuslab.batches(rows, data, batch_size=size, seed=5, **options))
        for variant, options in variants.items()
    }


def other_orders():
    rows, points = np.arange(len(LENGTHS)), gpuslab.sequences(ragged(LENGTHS, (2,)))

    def noise(rows, *others_and_rng):
        return others_and_rng[-1].bit_generator.random_raw(len(rows)) % 2**40

    epochs = {
        "full": gpuslab.batches(np.arange(70_000), batch_size=999, shuffle="full"),
        "the transform's generator": gpuslab.batches(rows, batch_size=32, seed=3, shard=(1, 2), transform=noise),
        "the generator for sequences": gpuslab.batches(rows, points, batch_size=32, transform=noise),
        "buckets": gpuslab.batches(rows, points, batch_size=16),
        "buckets by tokens": gpuslab.batches(rows, points, max_tokens=400, seed=2),
        "buckets of a rank": gpuslab.batches(rows, points, batch_size=16, shard=(2, 3), drop_last=True),
        "sequences in order": gpuslab.batches(rows, points, batch_size=16, shuffle=False, shard=(0, 3)),
        "sequences fully shuffled": gpuslab.batches(rows, points, batch_size=16, shuffle="full"),
    }
    return {name: two_epochs(batches) for name, batches in epochs.items()}


def resumable(kind, make=None, **options):
    arrays = [np.arange(len(LENGTHS)), gpuslab.sequences(ragged(LENGTHS, (2,))) if kind == "sequences" else LENGTHS]
    sizes = {} if kind == "sequences" else {"block_rows": 5, "window_rows": 100}
    return (make or gpuslab.batches)(*arrays, batch_size=8, **sizes, **options)


def saved_state(kind):
    """From the second epoch of two ranks, and the batches with which one of three goes on."""
    before, after = resumable(kind, shard=(0, 2)), resumable(kind, shard=(1, 3))
    list(before), list(itertools.islice(before, 9))
    after.load_state_dict(before.state_dict())
    return {"state": before.state_dict(), "goes on": two_epochs(after)}


class Training:
    def __init__(self, directory):
        import theano

        self.feed, self.total = gpuslab.Feed(DATA, batch_size=8), theano.shared(np.zeros(4, "float32"), name="total")
        updates = {self.total: self.total / 2 + self.feed.batch[0][0]}
        self.step = theano.function([self.feed.index], updates=updates)
        self.checkpoint = gpuslab.Checkpoint(directory, [self.step], self.feed)

    def run(self, n_steps=None):
        for index in itertools.islice(self.feed, n_steps):
            self.step(index)
            self.checkpoint.step()
        return self.total.get_value().tolist()


def things_without_theano(folder):
    np.save(folder / "data.npy", DATA)
    unused = gpuslab.batches(DATA, batch_size=7, seed=4)
    return {
        "lazy array": gpuslab.open(folder / "data.npy", dtype="float64")[5:, 1:],
        "lazy array in RAM": gpuslab.open(DATA)[::2],
        "sequences": gpuslab.sequences(folder / "data.npy", lengths=[10, 20, 30]),
        "listed sequences": gpuslab.sequences([DATA[:2], DATA[2:5]]),
        "description": gpuslab.open(DATA).describe(),
        "plan": gpuslab.plan(shape=(1000, 10), dtype="float32", memory="1GiB"),
        "stats": type(gpuslab.stats())(bytes_read=7),
        "batches": unused,
    }


def batches_under_way(folder):
    batches = gpuslab.batches(DATA, batch_size=7, seed=4)
    next(iter(batches))
    return batches


def things_with_theano(folder):
    import theano
    import theano.tensor as T

    np.save(folder / "data.npy", DATA)
    x, i, v = gpuslab.load(folder / "data.npy", memory=10_000, name="x")[:-10], T.lscalar(), T.lvector()
    outputs = [x[i : i + 2], x[v], x.reshape((-1, 8))[i], x.shape[0], x]
    return {"variable": x, "expression": x[v], "function": theano.function([i, v], outputs, name="rows")}


def write_sources(folder):
    """The files that the derived arrays below are read from."""
    if (folder / "packed.h5").exists():  # and perhaps open
        return
    np.save(folder / "data.npy", DATA)
    np.save(folder / "part0.npy", DATA[:25]), np.save(folder / "part1.npy", DATA[25:])
    np.save(folder / "records.npy", np.rec.fromarrays([DATA[:, 0], DATA[:, 1]], names="a,b"))
    scipy.sparse.save_npz(folder / "sparse.npz", scipy.sparse.csr_matrix(DATA))
    with h5py.File(folder / "packed.h5", "w") as file:
        file.create_dataset("x", data=DATA.astype("int16")).attrs["scale_factor"] = np.float32(0.5)


def derived_arrays(folder):
    """Each beside its values."""
    write_sources(folder)
    windows = np.lib.stride_tricks.sliding_window_view(DATA, 5, axis=0).transpose(0, 2, 1)
    parts = [folder / "part0.npy", folder / "part1.npy"]
    return {
        "windows": (gpuslab.windows(folder / "data.npy", 5, step=2), windows[::2]),
        "windows of files": (gpuslab.windows(parts, 5), np.concatenate([windows[:21], windows[25:]])),
        "chosen windows": (gpuslab.windows(DATA, 5, at=[[3], [40]]), windows[[3, 40]]),
        "shards": (gpuslab.open(parts), DATA),
        "a field": (gpuslab.open(folder / "records.npy", field="b"), DATA[:, 1]),
        "a field in RAM": (gpuslab.open(np.load(folder / "records.npy"), field="a"), DATA[:, 0]),
        "a memmap": (gpuslab.open(np.load(folder / "data.npy", mmap_mode="r")[3:]), DATA[3:]),
        "sparse": (gpuslab.open(folder / "sparse.npz"), DATA),
        "sparse in RAM": (gpuslab.open(scipy.sparse.csr_matrix(DATA)), DATA),
        "unpacked": (gpuslab.open(folder / "packed.h5", unpack=True), DATA / 2),
        "packed": (gpuslab.open(folder / "packed.h5", unpack=False), DATA.astype("int16")),
    }


def derived_things(folder):
    arrays = {name: array for name, (array, _) in derived_arrays(folder).items()}
    return {"arrays": arrays, "epochs": drawn_epochs(arrays["windows"])}


def drawn_epochs(windows):
    rows, weights = np.arange(len(DATA)), np.arange(len(DATA)) % 5
    return {
        "weights": gpuslab.batches(rows, batch_size=7, weights=weights, seed=1),
        "epoch_size": gpuslab.batches(rows, batch_size=7, epoch_size=25),
        "windows": gpuslab.batches(windows, batch_size=4, block_rows=3, window_rows=12),
    }


def whole_set_things(folder):
    import theano
    import theano.tensor as T

    write_sources(folder)
    x, i = gpuslab.load(folder / "data.npy", memory=400), T.lscalar()
    feed = gpuslab.Feed(DATA, batch_size=8)
    outputs = [(x - x.mean(0))[i : i + 2], x.max(0), x.T[i], x.reshape((2, -1))[:, i : i + 3], x.sum(1)]
    return {
        "function": theano.function([i], outputs),
        "a feed's function": theano.function([feed.index], feed.batch[0]),
        "private copy": x.get_value(),
    }


def converted_files(folder):
    np.save(folder / "data.npy", DATA)
    for name in ("converted.npy", "converted.h5", "converted.zarr"):
        assert command_line("convert", folder / "data.npy", folder / name, "--shuffle", "3").returncode == 0
        yield folder / name


def write_all(folder, stored):
    import theano

    theano.config.traceback.limit = 0
    stored.mkdir()
    values = {"orders": other_orders(), "states": {kind: saved_state(kind) for kind in ("rows", "sequences")}}
    for number, name in enumerate(STORAGE):
        (folder / str(number)).mkdir()
        values.setdefault("default orders", {})[name] = default_orders(name, folder / str(number))
    values["drawn orders"] = {name: two_epochs(each) for name, each in derived_things(folder)["epochs"].items()}
    training = Training(folder / "checkpoints")
    training.run(), training.run(3)
    training.checkpoint.values["best"] = 0.25
    training.checkpoint.save()
    values["trained"] = training.run()
    shutil.copy(max((folder / "checkpoints").glob("*.npz")), stored)
    for path in converted_files(folder):
        values["converted"] = digest([gpuslab.open(path)[:]])
        shutil.move(str(path), stored)
    (stored / "values.json").write_text(json.dumps(values, indent=1) + "\n")
    for things in (things_without_theano, batches_under_way, things_with_theano, derived_things, whole_set_things):
        pickled = pickle.dumps(things(folder), protocol=0)  # text, in which a path can be replaced
        pickled = pickled.replace(bytes(STORED.parent), b"tests/released")  # errors name the line that built a graph
        (stored / f"{things.__name__}.pickle").write_bytes(pickled.replace(bytes(folder), FOLDER_MARK))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_all(Path(scratch), STORED / sys.argv[1])
