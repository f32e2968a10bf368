"""Shuffled batches of a single-cell matrix, against annbatch. Runs in the peers' environment."""

import contextlib
import os
import time
import warnings
from functools import partial

import annbatch
import anndata
import numpy as np
import scipy.sparse
import zarr
from annbatch.io import write_sharded

import gpuslab
from benchmarks.measure import report

CELLS, GENES, TYPES = 100_000, 20_000, 10
DISTINCT_CELLS = 1000  # of each type; a repeat lies further off than any codec looks
BATCHES = (128, 4096)
SETTINGS = [(32, 512), (64, 256), (256, 64), (512, 32)]  # annbatch's chunk_size and preload_nchunks
WELL_MIXED = (64, 256)  # the blocks are the store's chunks
SECONDS_A_TRIAL = 0.7
ROUNDS, EPOCHS = 3, 2


def counts():
    """Overdispersed counts, with genes and depths that vary as in droplet data. Sorted by type: hardest to shuffle."""
    random = np.random.default_rng(0)
    common, blocks = random.lognormal(0, 2, GENES), []
    for _ in range(TYPES):
        profile = common * random.lognormal(0, 0.5, GENES)
        depths = random.lognormal(np.log(3500), 0.4, (DISTINCT_CELLS, 1))
        means = depths * profile / profile.sum()
        cells = scipy.sparse.csr_matrix(random.negative_binomial(2, 2 / (2 + means)).astype("f4"))
        blocks += [cells] * (CELLS // TYPES // DISTINCT_CELLS)
    return scipy.sparse.vstack(blocks, "csr")


def with_gpuslab(path, batch_size):
    rows, seed = np.arange(CELLS), np.random.default_rng().integers(1000)
    with gpuslab.batches(f"{path}:/X", rows, batch_size=batch_size, seed=seed, progress=False) as batches:
        for _ in range(EPOCHS):
            yield from batches


def with_annbatch(path, batch_size, setting, form):
    """`form` is "sparse", or how it is made dense: by SciPy, by SciPy into one buffer, or by torch."""
    buffer = np.empty((batch_size, GENES), "f4")
    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        loader = annbatch.Loader(
            batch_size=batch_size,
            chunk_size=setting[0],
            preload_nchunks=setting[1],
            shuffle=True,
            return_index=True,
            to="torch" if form == "torch" else None,
        )
        loader.add_dataset(anndata.io.sparse_dataset(zarr.open_group(path, mode="r")["X"]))
        for batch in (batch for _ in range(EPOCHS) for batch in loader):
            x = batch["X"]
            if form == "torch":
                x = x.to_dense()
            elif form != "sparse":
                x = x.toarray(out=buffer[: x.shape[0]] if form == "buffer" else None)
            yield x, batch["index"]


def entropy(batches):
    shares = (np.bincount(rows * TYPES // CELLS) / len(rows) for rows in batches)
    return np.mean([-(each[each > 0] * np.log(each[each > 0])).sum() for each in shares])


def run(loader, seconds=np.inf):
    """Rows a second from opening the file on, and the batches' label entropy as a share of a true shuffle's."""
    started, served = time.perf_counter(), []
    with contextlib.closing(loader()) as batches:
        for _, rows in batches:
            served.append(np.array(rows))
            if (elapsed := time.perf_counter() - started) > seconds and sum(map(len, served)) >= 2**15:
                break
    true = np.split(np.random.default_rng(0).permutation(CELLS), range(len(served[0]), CELLS, len(served[0])))
    return sum(map(len, served)) / elapsed, entropy(served) / entropy(true)


def fastest(choices):
    return max(choices, key=lambda loader: run(loader, SECONDS_A_TRIAL)[0])


def against_annbatch(folder):
    warnings.simplefilter("ignore")
    cells, store, file = anndata.AnnData(counts()), folder / "cells.zarr", folder / "cells.h5ad"
    write_sharded(zarr.open_group(store, mode="w"), cells)  # the layout that annbatch advises
    cells.write_h5ad(file)
    title = f"{CELLS:,} cells, {GENES:,} genes, {cells.X.nnz // CELLS:,} values a cell, {os.cpu_count()} cores, cached"
    del cells
    rows = []
    for size in BATCHES:
        theirs = partial(with_annbatch, store, size)
        sparse = fastest([partial(theirs, setting, form="sparse") for setting in SETTINGS])
        dense = fastest([partial(sparse, form=form) for form in ("scipy", "buffer", "torch")])
        loaders = {
            "gpuslab": partial(with_gpuslab, store, size),
            "gpuslab, h5ad": partial(with_gpuslab, file, size),
            "dense": dense,
            "mixed": partial(theirs, WELL_MIXED, **dense.keywords),
            "sparse": sparse,
        }
        runs = np.array([[run(loader) for loader in loaders.values()] for _ in range(ROUNDS)])
        cells = ["{:,.0f} ({:.0%})".format(*each) for each in np.median(runs, axis=0)]
        ratios = [f"{np.median(runs[:, 0, 0] / runs[:, other, 0]):.2f}" for other in (2, 3, 4)]
        rows.append((size, *cells, *ratios, f"{sparse.args[-1]}, {dense.keywords['form']}"))
    headers = ["batch", "gpuslab", "gpuslab, h5ad", "annbatch, dense", "dense, well mixed", "sparse"]
    report(
        f"Rows a second, with the shuffle's quality in brackets: {title}",
        [*headers, "over dense (target: 1)", "over well mixed", "over sparse", "annbatch's best"],
        rows,
    )
