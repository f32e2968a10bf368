"""Shuffled reading from a real S3 server on loopback, through a relay that adds latency."""

import asyncio
import collections
import contextlib
import multiprocessing
import socket
import tempfile
from functools import partial

import numpy as np
import obstore.store
import s3fs
import zarr

import gpuslab
from benchmarks.measure import interleaved, once, ratio, report
from examples import photographs
from gpuslab.sampling.epoch_sampler import Position
from tests import servers

DELAY, BATCH = 0.03, 128
NAMES = ("x.npy", "x.zarr", "x.h5")
TOO_LITTLE_FOR_THE_FILE = "448MiB"  # of host_memory, so that the npy file is read in blocks as a larger one is


def _relay(listener, port, delay):
    async def copy(reader, writer, delay):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(2**20):
                await asyncio.sleep(delay)
                writer.write(data)
                await writer.drain()

    async def serve(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", port, limit=2**20)
        await asyncio.gather(copy(reader, requests, delay), copy(answers, writer, 0))

    async def main():
        await (await asyncio.start_server(serve, sock=listener, backlog=256)).serve_forever()

    asyncio.run(main())


def relayed(port, delay):
    listener = socket.create_server(("127.0.0.1", 0))
    multiprocessing.get_context("spawn").Process(target=_relay, args=(listener, port, delay), daemon=True).start()
    return servers.s3_options(listener.getsockname()[1])


def with_gpuslab(name, options, epochs, host_memory=None):
    gpuslab.configure(host_memory=host_memory)
    with gpuslab.batches(f"s3://bucket/{name}", batch_size=BATCH, storage_options=options, progress=False) as batches:
        for _ in range(epochs):
            collections.deque(batches, 0)


def into_an_empty_cache(folder, read, *arguments):
    gpuslab.configure(cache=tempfile.mkdtemp(dir=folder))
    read(*arguments)
    gpuslab.configure(cache=None)


def fsspec_store(name, options):
    options = {**options, "config_kwargs": {"max_pool_connections": 128}, "max_concurrency": 1}
    return zarr.storage.FsspecStore.from_url(f"s3://bucket/{name}", options, read_only=True)


def obstore_store(name, options):
    config = {"access_key_id": options["key"], "secret_access_key": options["secret"], "region": "us-east-1"}
    config["endpoint"] = options["client_kwargs"]["endpoint_url"]
    store = obstore.store.S3Store("bucket", prefix=name, config=config, client_options={"allow_http": True})
    return zarr.storage.ObjectStore(store, read_only=True)


def with_zarr(store, sampler, epochs):
    """The same order, a whole window in one call, so that zarr fetches its chunks side by side."""
    array = zarr.open_array(store, mode="r")
    for epoch in range(epochs):
        for window in sampler.split(Position(epoch)).buffers(0, 0, array.shape[0]):
            stored, places = np.unique(window, return_inverse=True)
            with zarr.config.set({"async.concurrency": 64}):
                rows = array.oindex[stored]
            for start in range(0, len(places), BATCH):
                rows[places[start : start + BATCH]]


@contextlib.contextmanager
def published(folder):
    """Gives the data, and the port of a server that has it in three formats."""
    data = np.array([row for row, _ in photographs.crops(80_000, 28, grey=True)])
    (folder / "server").mkdir()
    with servers.s3_server(folder / "server") as port:
        for name in NAMES:
            with gpuslab.create(folder / name, 784, "f4", compression="gzip" if name == "x.h5" else None) as file:
                file.append(data)
            s3fs.S3FileSystem(**servers.s3_options(port)).put(str(folder / name), f"bucket/{name}", recursive=True)
        yield data, port


def from_the_cache(folder):
    gpuslab.configure(cache=folder / "cache", host_memory=TOO_LITTLE_FOR_THE_FILE)
    with published(folder) as (data, port):
        far, rows = relayed(port, DELAY), []
        for name in NAMES:
            sources = [(f"s3://bucket/{name}", far), (folder / name, None), (folder / name, None)]
            feeds = [gpuslab.batches(at, batch_size=BATCH, storage_options=how, progress=False) for at, how in sources]
            cached, local, again = interleaved(dict(enumerate(feed.__iter__ for feed in feeds)), rounds=9).values()
            speeds = (f"{data.nbytes / np.median(each) / 1e6:.0f}" for each in (cached, local))
            rows.append((name, *speeds, ratio(local, cached), ratio(local, again)))
    headers = ["file", "MB/s from the cache", "local", "ratio (target: 0.9)", "local over itself"]
    report("Epochs after the first, 251 MB, warm", headers, rows)


def with_latency(folder):
    with published(folder) as (data, port):
        near, far, rows = relayed(port, 0), relayed(port, DELAY), []
        sampler = gpuslab.batches(folder / "x.zarr", batch_size=BATCH)._sampler
        download = {
            "a download (target: 0.7)": lambda: s3fs.S3FileSystem(**far).cat_file("bucket/x.npy", end=data.nbytes)
        }
        in_blocks = partial(with_gpuslab, "x.npy", host_memory=TOO_LITTLE_FOR_THE_FILE)
        cases = [
            ("x.npy", 1, partial(with_gpuslab, "x.npy"), download),
            ("x.npy, in blocks", 1, in_blocks, download),
            ("x.npy, in blocks, with a cache", 1, partial(into_an_empty_cache, folder, in_blocks), download),
            ("x.h5", 1, partial(with_gpuslab, "x.h5"), {}),
        ]
        for epochs in (1, 8):
            stores = {"fsspec (target: 1.5)": fsspec_store, "obstore (target: 1)": obstore_store}
            peers = {f"zarr, {k}": partial(with_zarr, of("x.zarr", far), sampler, epochs) for k, of in stores.items()}
            cases.append(("x.zarr", epochs, partial(with_gpuslab, "x.zarr"), peers))
        for label, epochs, read, peers in cases:
            ours = {"near": near, "far": far, "itself": far}
            runs = {k: partial(read, options, epochs) for k, options in ours.items()}
            seconds = interleaved({k: once(run) for k, run in {**runs, **peers}.items()}, rounds=3)
            speeds = [f"{epochs * data.nbytes / np.median(seconds[k]) / 1e6:.0f}" for k in ("near", "far")]
            rows += [(label, epochs, *speeds, k, ratio(seconds[k], seconds["far"])) for k in ("itself", *peers)]
    report("251 MB, from opening to closing", ["file", "epochs", "MB/s", "with 30 ms", "speed over", "ratio"], rows)
