"""Shuffled reading from a real S3 server on loopback, through a relay that adds latency."""

import asyncio
import collections
import contextlib
import multiprocessing
import socket
from functools import partial

import numpy as np
import s3fs
import zarr

import gpuslab
from benchmarks.measure import interleaved, once, ratio, report
from examples import photographs
from gpuslab.sampling.epoch_sampler import Position
from tests import servers

DELAY, BATCH = 0.03, 128
NAMES = ("x.npy", "x.zarr", "x.h5")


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


def with_gpuslab(url, options, epochs):
    with gpuslab.batches(url, batch_size=BATCH, storage_options=options, progress=False) as batches:
        for _ in range(epochs):
            collections.deque(batches, 0)


def with_zarr(url, options, epochs):
    """The same order, a whole window in one call, so that zarr fetches its chunks side by side."""
    sampler = gpuslab.batches(url, batch_size=BATCH, storage_options=options)._sampler
    options = {**options, "config_kwargs": {"max_pool_connections": 128}, "max_concurrency": 1}
    array = zarr.open_array(url, "r", storage_options=options)
    for epoch in range(epochs):
        for window in sampler.split(Position(epoch)).windows(0, 0, len(array)):
            stored, places = np.unique(window, return_inverse=True)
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
    gpuslab.configure(cache=folder / "cache")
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
        for name, epochs in (("x.npy", 1), ("x.h5", 1), ("x.zarr", 1), ("x.zarr", 8)):
            readers = [(with_gpuslab, near), (with_gpuslab, far), *[(with_zarr, far)] * (name == "x.zarr")]
            runs = [once(partial(read, f"s3://bucket/{name}", options, epochs)) for read, options in readers]
            none, delayed, *peer = interleaved(dict(enumerate(runs)), rounds=3).values()
            speeds = (f"{epochs * data.nbytes / np.median(each) / 1e6:.0f}" for each in (none, delayed))
            rows.append((name, epochs, *speeds, ratio(none, delayed), ratio(peer[0], delayed) if peer else ""))
    headers = ["file", "epochs", "MB/s", "with 30 ms", "share (target: 0.7)", "over zarr, with 30 ms"]
    report("251 MB, from opening to closing", headers, rows)
